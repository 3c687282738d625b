//! kiln's elementwise, reduction and indexing operators.

mod add;
mod argmax;
mod cast;
mod index_select;

pub use add::Add;
pub use argmax::ArgMax;
pub use cast::Cast;
pub use index_select::IndexSelect;
