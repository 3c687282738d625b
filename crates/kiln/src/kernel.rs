//! All that the author of an operator needs: `use kiln::kernel::*`. The manual's page "Writing a kernel" is a tutorial.
//!
//! | for | see |
//! |---|---|
//! | the host's side | [`Op`], [`Summary`], [`Check`], [`Launch`], [`launch!`] |
//! | a kernel in blocks | [`Block`], [`Cut`], [`cuts!`], [`MapBlocks`], [`StoreBlocks`] |
//! | a kernel by hand | [`View`], [`ViewMut`], [`Tile`], [`Team`], and the rest of [`parts`] |
//! | a host struct | [`Lend`](trait@Lend) |
//! | tests | [`Listed`], and `kiln_check::tests!` |
//!
//! It holds CubeCL's prelude too.

pub use cubecl::{self, prelude::*};
#[doc(hidden)]
pub use kiln_launch;
pub use kiln_launch::{
    AnyView, AnyViewMut, Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Error, Fill, Grid,
    IndexFault, Launch, Lend, Lent, Listed, Op, OpLaunch, Output, Plan, Result, Rounded, Scratch, Setting,
    Steps, Summary, Tensor, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, TileMap, TileMapMut,
    Variant, View, ViewMut, Wanted, fields, inputs, launch, only,
    tensor_map::{Slide, Swizzle, Transfer},
    variants,
};
/// What kiln's own kernels are built from.
pub use kiln_tile as parts;
pub use kiln_tile::{
    cuts,
    lang::*,
    math::minus_infinity,
    team::{self, Team, Tiling},
    tile::Tile,
};
