//! The tile language: a kernel says what happens to [`Block`]s, and this module picks the instructions, the layouts and who
//! does what.
//!
//! ```
//! use cubecl::prelude::*;
//! use kiln_launch::{TensorMapInputs, TileMapMut};
//! use kiln_tile::lang::*;
//!
//! #[cube(launch, address_type = "dynamic")]
//! fn matmul<E: Numeric>(inputs: &TensorMapInputs<E>, out: &mut TileMapMut<E>, cut: &Cut, #[define(E)] _elem: ElemType) {
//!     for at in out.tiles(cut) {
//!         let mut sum = Block::zeros(at.rows, at.cols);
//!         for k in cut.steps(inputs.lhs.cols()) {
//!             sum += inputs.lhs.load(at.rows, k).dot(inputs.rhs.load(k, at.cols));
//!         }
//!         out.store(at.rows, at.cols, sum);
//!     }
//! }
//! # fn main() {}
//! ```
//!
//! A team runs the body for each of its tiles: a core on a CPU, and a cube on a GPU. All of its units must take the same
//! branches wherever blocks are used.
//!
//! | | a block lives in | `load` | `dot` |
//! |---|---|---|---|
//! | CPU | the core's workspace, in panels | packs a panel | the SIMD micro-kernel |
//! | any GPU | registers | a cooperative copy to shared memory | FMA, or the device's matrix fragments |
//! | CUDA | the same | `cp.async` from Ampere on | `ldmatrix` and `mma`, or on Hopper `wgmma` |

/// Makes `$expand` what `$type` is while a kernel expands. It has no value in the IR.
macro_rules! opaque_type {
    ([$($generic:tt)*] $type:ty => $expand:ty) => {
        impl<$($generic)*> CubeType for $type {
            type ExpandType = $expand;
        }

        impl<$($generic)*> IntoExpand for $expand {
            type Expand = Self;

            fn into_expand(self, _: &Scope) -> Self {
                self
            }
        }

        impl<$($generic)*> ExpandTypeClone for $expand {
            fn clone_unchecked(&self) -> Self {
                Clone::clone(self)
            }
        }

        impl<$($generic)*> CubeDebug for $expand {}

        impl<$($generic)*> AsRefExpand for $expand {
            fn __expand_ref_method(&self, _: &Scope) -> &Self {
                self
            }
        }

        impl<$($generic)*> AsMutExpand for $expand {
            fn __expand_ref_mut_method(&mut self, _: &Scope) -> &mut Self {
                self
            }
        }
    };
}

mod block;
mod cells;
mod cpu;
mod cut;
mod decode;
mod deferred;
mod emit;
mod extent;
mod gpu;
mod kernel;
mod lanes;
mod lowering;
mod maps;
mod memory;
mod node;
mod source;
mod steps;
mod tiles;
mod variable;

pub use block::{Block, Kind, Number};
pub use cells::{Cell, Cells};
pub use cut::{Cut, CutArg, Hardware, MAX_TENSOR_CORE_TERMS, TileSizes};
pub use extent::Extent;
pub use maps::{MapBlocks, MapBlocksExpand, StoreBlocks, StoreBlocksExpand};
pub use steps::Steps as StepExtents;
pub use tiles::{At, Tiles};
