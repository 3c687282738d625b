//! Kernel arguments, and the [`Launch`] that makes them of tensors.

mod fault;
mod launch;
pub mod lend;
mod plan;
mod scratch;
mod sizes;
pub mod tensor_map;
mod view;

pub use fault::IndexFault;
pub use launch::Launch;
pub(crate) use launch::accesses;
pub use plan::{Grid, Plan};
pub use scratch::Scratch;
pub use view::{AnyView, AnyViewArg, View, ViewArg, convert, settled};
