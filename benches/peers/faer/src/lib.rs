//! faer's matmul behind a C interface.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use rayon::prelude::*;

/// A list of matrices of `f32`. Its strides count elements.
#[repr(C)]
pub struct Matrices {
    address: usize,
    shape: [usize; 3],
    strides: [isize; 3],
}

impl Matrices {
    fn start(&self, index: usize) -> *mut f32 {
        std::ptr::with_exposed_provenance_mut::<f32>(self.address)
            .wrapping_offset(index as isize * self.strides[0])
    }
}

/// Writes the products of the second list with the third to the first. A batch is shared out among the threads.
///
/// # Safety
///
/// All three must describe memory that is alive, and the first must overlap nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn multiply([out, a, b]: &[Matrices; 3], threads: usize) {
    // SAFETY: the caller vouches for the memory, and each index is taken once.
    let one = |index: usize, par: Par| unsafe {
        let [a, b] = [a, b].map(|x| {
            MatRef::from_raw_parts(x.start(index), x.shape[1], x.shape[2], x.strides[1], x.strides[2])
        });
        let (shape, strides) = (out.shape, out.strides);
        let out = MatMut::from_raw_parts_mut(out.start(index), shape[1], shape[2], strides[1], strides[2]);
        matmul(out, Accum::Replace, a, b, 1.0, par);
    };
    match out.shape[0] {
        1 => one(0, Par::rayon(threads)),
        count => (0..count).into_par_iter().for_each(|index| one(index, Par::Seq)),
    }
}
