//! Lending a host struct to kernels.
//!
//! A loan copies the struct to the device once. Scalars travel with each launch, the contents of all
//! slices in one buffer, and tensors stay where they are. Kernels never touch the host's memory, so a
//! leaked [`Loan`] is safe: it only never writes back.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

mod fields;
mod loan;
mod view;
mod wire;

use cubecl::prelude::CubeType;
pub use fields::Plain;
pub use kiln_derive::Lend;
pub use loan::{Lent, Loan};
pub use view::{LentView, SliceRef, ViewRef};
#[doc(hidden)]
pub use wire::{Expander, LentArg, Outline, Packer, Unpacker};

use crate::Result;

/// A host value that kernels can use, under the same field names. Derive it: for a struct `Name`,
/// that also declares the kernel's types: `NameLent`, which it can write, and `NameRef`, which it cannot.
///
/// | on the host | in `NameLent` | in `NameRef` | written back |
/// |---|---|---|---|
/// | a [`Plain`] number, `usize`, `bool` | the same; each unit has its own copy | the same | no |
/// | `Vec` or boxed slice of [`Plain`] numbers | a slice that all units share | [`SliceRef`] | yes |
/// | `Option<T>` | `ComptimeOption`: each case is compiled apart | the same | as `T` |
/// | [`Tensor`](crate::Tensor) | [`LentView`] | [`ViewRef`] | it is written in place |
/// | a struct that derives `Lend` | its `Lent` type | its `Ref` type | as its fields |
pub trait Lend: 'static {
    /// The type as which kernels write it.
    type Device: CubeType;

    /// The type as which kernels only read it.
    type ReadOnly: CubeType;

    #[doc(hidden)]
    fn pack<'host>(&'host self, packer: &mut Packer<'host>) -> Result<()>;

    #[doc(hidden)]
    fn unpack(&mut self, _unpacker: &mut Unpacker) {}

    #[doc(hidden)]
    fn expand(expander: &mut Expander) -> <Self::Device as CubeType>::ExpandType;

    #[doc(hidden)]
    fn read_only(lent: <Self::Device as CubeType>::ExpandType) -> <Self::ReadOnly as CubeType>::ExpandType;
}
