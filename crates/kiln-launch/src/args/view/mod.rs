//! How kernels reach tensors: any offset and strides, in vectors, with a ragged end.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]
#![allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]

mod any;
mod arg;
mod bounds;
mod make;
mod writable;

pub use any::{AnyView, AnyViewArg, AnyViewExpand, AnyViewMut};
pub(crate) use arg::{Operand, check_type};
pub use arg::{ViewArg, ViewMutArg};
use bounds::{Bounds, BoundsClass};
use cubecl::{frontend::comptime::hardware_properties, prelude::*};
pub use writable::{ViewMut, ViewMutExpand};

use super::conversion::convert;

/// The widest vector of a GPU, where picking a lane at run time would move it out of the registers.
const GPU_LANES: usize = 8;

/// How the elements of a row lie, which decides the code that loads a vector of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Every row is whole vectors of this width, so the buffer is bound as vectors.
    Aligned(usize),
    /// Side by side, from any start and to any length. LLVM merges the lanes into one load.
    Dense,
    /// Any distance apart.
    Strided,
    /// All in one place.
    Repeated,
}

/// What a kernel is compiled for, of each view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub(crate) access: Access,
    /// The number of its listed dimensions.
    listed: usize,
    pub(crate) bounds: Option<BoundsClass>,
}

/// A tensor that a kernel reads: a list of rows, or of matrices. To write one, take a [`ViewMut`].
///
/// An element's address has two parts. `row` comes from [`start`](Self::start), plus a multiple of
/// [`pitch`](Self::pitch) for a matrix; `col` counts along the row. In a checked kernel any other address reads nothing,
/// and fails the call.
///
/// ```compile_fail,E0599
/// # use {cubecl::prelude::*, kiln_launch::View};
/// #[cube]
/// fn clear(x: &mut View<f32>) {
///     x.set::<f32>(0usize, 0usize, 0.0f32);
/// }
/// ```
#[derive(CubeType)]
pub struct View<E: Numeric> {
    /// Holds vectors, whatever its type here says, when `access` is `Aligned`.
    data: Box<[E]>,
    offset: usize,
    /// The lengths and strides of the listed dimensions, innermost first. The outermost needs no
    /// length.
    dims: Sequence<usize>,
    strides: Sequence<usize>,
    step: usize,
    /// The distance between the rows of a matrix.
    pub pitch: usize,
    /// The number of elements in a row.
    pub len: usize,
    bounds: ComptimeOption<Bounds>,
    #[cube(comptime)]
    access: Access,
}

#[cube]
impl<E: Numeric> View<E> {
    /// Where row or matrix number `index` starts.
    pub fn start(&self, index: usize) -> usize {
        let inner = self.dims.len();
        let mut address = self.offset;
        let mut rest = index;
        #[unroll]
        for dim in 0..inner {
            address += rest % self.dims[dim] * self.strides[dim];
            rest /= self.dims[dim];
        }
        settled(address + rest * self.strides[inner])
    }

    /// The buffer that addresses count from, for a prefetch. Its elements may really be vectors.
    pub fn buffer(&self) -> &[E] {
        &self.data
    }

    /// One element, as `T`. The view must have been made [`scalar`](ViewArg::scalar).
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        // SAFETY: the address is tested, unless the launch is unchecked.
        unsafe {
            #[comptime]
            match &self.bounds {
                ComptimeOption::None => self.get_unchecked::<T>(row, col),
                ComptimeOption::Some(bounds) => {
                    let mut value = T::from_int(0);
                    if bounds.verify(row, col, self.step, 1usize) {
                        value = self.get_unchecked::<T>(row, col);
                    }
                    value
                }
            }
        }
    }

    /// [`get`](Self::get), with no test even in a checked kernel.
    ///
    /// # Safety
    ///
    /// A row must start at `row`, and have a column `col`.
    pub unsafe fn get_unchecked<T: Numeric>(&self, row: usize, col: usize) -> T {
        // SAFETY: the caller vouches for the address.
        let value = Vector::<E, Const<1>>::new(unsafe { *self.data.get_unchecked(self.address(row, col)) });
        convert::<E, T, Const<1>>(value).extract(0usize)
    }

    /// The elements from `col` on, as `T`. Lanes past the end of the row hold `fill`.
    ///
    /// `col` must be a multiple of `N` inside the row.
    pub fn load_or<T: Numeric, N: Size>(&self, row: usize, col: usize, fill: T) -> Vector<T, N> {
        // SAFETY: the address is tested, unless the launch is unchecked.
        unsafe {
            #[comptime]
            match &self.bounds {
                ComptimeOption::None => self.load_unchecked::<T, N>(row, col, fill),
                ComptimeOption::Some(bounds) => {
                    let mut value = Vector::<T, N>::new(fill);
                    let lanes = N::value();
                    if bounds.verify(row, col, self.step, lanes) {
                        value = self.load_unchecked::<T, N>(row, col, fill);
                    }
                    value
                }
            }
        }
    }

    /// [`load_or`](Self::load_or), with no test even in a checked kernel.
    ///
    /// # Safety
    ///
    /// A row must start at `row`, and have a column `col`.
    pub unsafe fn load_unchecked<T: Numeric, N: Size>(
        &self,
        row: usize,
        col: usize,
        fill: T,
    ) -> Vector<T, N> {
        let lanes = N::value();
        // SAFETY: each lane is in the row. An aligned view's buffer is declared as these vectors.
        unsafe {
            if comptime!(self.access == Access::Aligned(lanes)) {
                let vectors = self.data.downcast_unchecked::<Vector<E, N>>();
                convert::<E, T, N>(*vectors.get_unchecked(row / lanes + col / lanes))
            } else {
                let mut result = Vector::<T, N>::new(fill);
                if col + lanes <= self.len {
                    if comptime!(self.access == Access::Repeated) {
                        result = Vector::new(self.get_unchecked::<T>(row, 0usize));
                    } else {
                        let mut stored = Vector::<E, N>::empty();
                        #[unroll]
                        for lane in 0..lanes {
                            stored.insert(lane, *self.data.get_unchecked(self.address(row, col + lane)));
                        }
                        result = convert::<E, T, N>(stored);
                    }
                } else if comptime!(lanes <= GPU_LANES) {
                    #[unroll]
                    for lane in 0..comptime!(lanes - 1) {
                        if col + lane < self.len {
                            result.insert(lane, self.get_unchecked::<T>(row, col + lane));
                        }
                    }
                } else {
                    // In memory, where LLVM can copy the lanes in runs.
                    let mut staged = Array::<Vector<T, N>>::new(1usize);
                    staged[0usize] = result;
                    let cells = staged.with_vector_size_mut::<Const<1>>();
                    for lane in 0..self.len - col {
                        *cells.get_unchecked_mut(lane) =
                            Vector::new(self.get_unchecked::<T>(row, col + lane));
                    }
                    result = staged[0usize];
                }
                result
            }
        }
    }

    /// [`load_or`](Self::load_or) as `f32`, with zeros past the end of the row.
    pub fn load<N: Size>(&self, row: usize, col: usize) -> Vector<f32, N> {
        self.load_or::<f32, N>(row, col, 0.0f32)
    }

    /// Whether an access may be made. A checked kernel reports one that may not.
    fn verify(&self, row: usize, col: usize, #[comptime] lanes: usize) -> bool {
        #[comptime]
        match &self.bounds {
            ComptimeOption::Some(bounds) => bounds.verify(row, col, self.step, lanes),
            ComptimeOption::None => true.runtime(),
        }
    }

    fn address(&self, row: usize, col: usize) -> usize {
        comptime! {
            assert!(
                !matches!(self.access, Access::Aligned(_)),
                "a view that is bound as vectors is used with another width; make it with `launch.rows_of(tensor, lanes)`, \
                 or call `scalar()` on it to reach single elements"
            );
        }
        if comptime!(matches!(self.access, Access::Strided | Access::Repeated)) {
            row + col * self.step
        } else {
            row + col
        }
    }
}

impl<E: Numeric> ViewExpand<E> {
    /// How the elements of a row lie.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The distance between two of them.
    pub fn step(&self) -> NativeExpand<usize> {
        self.step
    }
}

/// `value`, for an address or a bound of a hot loop. If that comes from a division, LLVM may divide anew in each
/// turn on a CPU, and spill the loop's registers to do so. It cannot see through this. A GPU gets `value` itself.
#[cube]
pub fn settled(value: usize) -> usize {
    let hardware = hardware_properties();
    if comptime!(hardware.num_cpu_cores.is_some()) { value ^ (CUBE_COUNT_X >> 31) as usize } else { value }
}
