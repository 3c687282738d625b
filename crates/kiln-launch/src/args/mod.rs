//! Kernel arguments, and the [`Launch`] that makes them of tensors.

mod conversion;
mod fault;
mod launch;
pub mod lend;
mod plan;
mod reads_as;
mod scratch;
mod sizes;
pub mod tensor_map;
mod view;

pub use conversion::convert;
pub use fault::IndexFault;
pub use launch::Launch;
pub(crate) use launch::accesses;
pub use plan::{Grid, Plan};
pub use scratch::{Scratch, ScratchArg};
pub use view::{Access, AnyView, AnyViewArg, AnyViewMut, View, ViewArg, ViewMut, ViewMutArg, settled};
