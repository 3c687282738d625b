//! TensorMap inputs: tensors that kernels load and store a box at a time.
//!
//! A [`TensorMapBuilder`] describes the box, and becomes a [`TileMap`] inside the kernel. Every load has
//! the meaning of NVIDIA's TMA: a box at a coordinate, with zeros past the tensor's edges. It is done by
//! TMA where the device has it and the layout allows, and by an equivalent copy elsewhere.
//! `kiln_tile::tile::Tile` holds a box, and does the loads and stores.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

mod arg;
mod builder;
mod form;
mod rules;

pub use arg::TileMapArg;
pub use builder::{TensorMapBuilder, Transfer};
use cubecl::prelude::*;
pub use form::{Form, Slide, Swizzle};
use kiln_runtime::checked::Argument;

use super::reads_as::reads_as;
use crate::{View, ViewMut};

/// A tensor inside a kernel, as a source of boxes.
#[derive(CubeType)]
pub struct TileMap<E: Numeric> {
    /// The length of each dimension. A [transposed](Form::transposed) map has the last two swapped.
    pub shape: Sequence<usize>,
    pub route: Route<E>,
    #[cube(comptime)]
    pub form: Form,
    /// Its name in a checked kernel's errors.
    #[cube(comptime)]
    pub argument: Option<Argument>,
}

/// A [`TileMap`] that boxes can be stored to. Make its argument with [`TensorMapBuilder::build_mut`].
#[derive(CubeType)]
pub struct TileMapMut<E: Numeric> {
    map: TileMap<E>,
    /// [`Strided::row`], if boxes travel by the copy.
    pub row: ComptimeOption<ViewMut<E>>,
}

reads_as!([E: Numeric] map: TileMapMut<E> => TileMap<E>, TileMapMutExpand<E> => TileMapExpand<E>);

/// How a map's boxes travel.
#[derive(CubeType)]
#[allow(clippy::large_enum_variant, reason = "it exists only while a kernel expands")]
pub enum Route<E: Numeric> {
    Copy(Strided<E>),
    Tiled(TensorMap<E, Tiled>),
    Im2col(TensorMap<E, Im2col>),
}

/// A map's memory, for the copy.
#[derive(CubeType)]
pub struct Strided<E: Numeric> {
    /// One row, which starts at the tensor's first element.
    pub row: View<E>,
    /// The strides of the other dimensions, in [`Form::order`].
    pub strides: Sequence<usize>,
}

/// The two inputs of a product, or of any kernel that pairs tiles.
#[derive(CubeType, CubeLaunch)]
pub struct TensorMapInputs<E: Numeric, R: Numeric = E> {
    pub lhs: TileMap<E>,
    pub rhs: TileMap<R>,
}

#[cube]
impl<E: Numeric> TileMap<E> {
    /// The length of the last dimension but one, in the tensor as it was given.
    pub fn rows(&self) -> usize {
        self.shape[comptime!(self.form.rank - 2 + usize::from(self.form.transposed))]
    }

    /// The length of the last dimension, in the tensor as it was given.
    pub fn cols(&self) -> usize {
        self.shape[comptime!(self.form.rank - 1 - usize::from(self.form.transposed))]
    }

    /// The coordinate of `row` and `col` in matrix number `index`, counting over all the other
    /// dimensions. A map of rank 2 has one matrix for every `index`.
    pub fn matrix(&self, index: usize, row: usize, col: usize) -> Sequence<i32> {
        let mut at = Sequence::<i32>::new();
        at.push(col as i32);
        at.push(row as i32);
        let mut rest = index;
        #[unroll]
        for back in 2..comptime!(self.form.rank) {
            let dim = comptime!(self.form.rank - 1 - back);
            if comptime!(dim > 0) {
                at.push((rest % self.shape[dim]) as i32);
                rest /= self.shape[dim];
            } else {
                at.push(rest as i32);
            }
        }
        at.reversed()
    }
}
