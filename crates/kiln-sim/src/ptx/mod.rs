//! From the text of a module to a kernel that can run.

mod builder;
mod kernel;
mod operands;
mod syntax;
mod tokens;

pub use kernel::Kernel;
pub(crate) use kernel::{Action, Flow, Gather, Instruction, Kind, Preset, Register};
pub(crate) use operands::{Address, Operands, Type};
