//! Any tensor cores' multiply-add: a plane multiplies square fragments of padded [`Tile`]s.
//!
//! Which unit holds which element of a fragment is the device's secret, so accumulators are reached through a
//! [`StagingTile`] in shared memory.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    intrinsic,
    prelude::*,
};
use kiln_launch::{Fragment, tensor_map::Swizzle};

pub use crate::cuda::take_all_registers;
use crate::tile::{Tile, position};

/// The fragment of an operand A that starts at `row` and `k`. `M` is `E`, or tf32 for an `f32`.
#[cube]
pub fn lhs<E: Numeric, M: Numeric>(
    tile: &Tile<E>,
    row: usize,
    k: usize,
    #[comptime] fragment: Fragment,
) -> Matrix<M> {
    operand::<E, M>(tile, row, k, MatrixIdent::A, fragment)
}

/// The fragment of an operand B that starts at `k` and `col`.
#[cube]
pub fn rhs<E: Numeric, M: Numeric>(
    tile: &Tile<E>,
    k: usize,
    col: usize,
    #[comptime] fragment: Fragment,
) -> Matrix<M> {
    operand::<E, M>(tile, k, col, MatrixIdent::B, fragment)
}

#[cube]
fn operand<E: Numeric, M: Numeric>(
    tile: &Tile<E>,
    row: usize,
    col: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] fragment: Fragment,
) -> Matrix<M> {
    let form = comptime!(tile.form);
    comptime!(assert!(form.swizzle == Swizzle::None, "fragments are loaded from evenly spaced lines"));
    let layout = comptime!(if form.transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor });
    let (side, k_len) = comptime!((fragment.side, fragment.k_len));
    // SAFETY: it is loaded at once.
    let mut matrix = unsafe { Matrix::<M>::uninitialized(ident, side, side, k_len, layout) };
    let contents = tile.contents();
    cmma::load(
        &mut matrix,
        &contents[position(row, col, form)..contents.len()],
        comptime!(form.pitch as u32),
    );
    matrix
}

/// `count` fragments of accumulators, all zero.
#[cube]
pub fn zeros<S: Numeric>(#[comptime] count: usize, #[comptime] fragment: Fragment) -> Sequence<Matrix<S>> {
    let (side, k_len) = comptime!((fragment.side, fragment.k_len));
    let mut acc = Sequence::<Matrix<S>>::new();
    #[unroll]
    for _ in 0..count {
        acc.push(Matrix::<S>::from_value(
            MatrixIdent::Accumulator,
            side,
            side,
            k_len,
            MatrixLayout::Undefined,
            S::from_int(0),
        ));
    }
    acc
}

/// `sums += left * rhs`.
#[cube]
pub fn multiply_add<M: Numeric, S: Numeric>(acc: &Matrix<S>, lhs: &Matrix<M>, rhs: &Matrix<M>) {
    cmma::execute(lhs, rhs, acc, acc);
}

/// Shows each unit of a plane the writes of the others.
///
/// Lavapipe runs a plane in lockstep and needs no barrier. It must not get one either: it counts a plane's
/// barrier as the cube's, and drops the work of planes that meet more of them than the rest.
#[cube]
pub fn sync() {
    intrinsic!(|scope| {
        let properties = scope.state().device_properties.clone();
        if !properties.is_some_and(|device| device.identity.name.starts_with("llvmpipe")) {
            sync_plane::expand(scope);
        }
    })
}

/// For each plane, a row of fragments of accumulators in shared memory. Call [`sync()`] between writing and reading.
#[derive(CubeType)]
pub struct StagingTile<S: Numeric> {
    values: Shared<[S]>,
    #[cube(comptime)]
    side: usize,
    #[cube(comptime)]
    pitch: usize,
}

/// The bytes of a [`StagingTile`] of `count` fragments.
pub fn staging_bytes(planes: usize, count: usize, side: usize) -> usize {
    planes * side * (count * side + 4) * 4
}

#[cube]
impl<S: Numeric> StagingTile<S> {
    /// Room for `count` fragments in each of `planes` planes.
    pub fn new(
        #[comptime] planes: usize,
        #[comptime] count: usize,
        #[comptime] side: usize,
    ) -> StagingTile<S> {
        let len = comptime!(staging_bytes(planes, count, side) / 4);
        StagingTile::<S> {
            values: Shared::<[S]>::new_aligned_slice(len, 128usize),
            side,
            pitch: comptime!(len / planes / side),
        }
    }

    /// Makes `acc` fragment number `index`.
    pub fn put(&mut self, index: usize, acc: &Matrix<S>) {
        let (start, end) = (self.offset(0usize, index * self.side), self.values.len());
        cmma::store(&mut self.values[start..end], acc, comptime!(self.pitch as u32), MatrixLayout::RowMajor);
    }

    /// Reads fragment number `index` into `acc`.
    pub fn take(&self, index: usize, acc: &mut Matrix<S>) {
        let (start, end) = (self.offset(0usize, index * self.side), self.values.len());
        cmma::load_with_layout(
            acc,
            &self.values[start..end],
            comptime!(self.pitch as u32),
            MatrixLayout::RowMajor,
        );
    }

    /// The accumulators of `row` from `col` on.
    pub fn get<N: Size>(&self, row: usize, col: usize) -> Vector<S, N> {
        let mut acc = Vector::<S, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            acc.insert(lane, self.values[self.offset(row, col) + lane]);
        }
        acc
    }

    /// Writes one sum.
    pub fn set(&mut self, row: usize, col: usize, value: S) {
        let offset = self.offset(row, col);
        self.values[offset] = value;
    }

    fn offset(&self, row: usize, col: usize) -> usize {
        (PLANE_POS as usize * self.side + row) * self.pitch + col
    }
}
