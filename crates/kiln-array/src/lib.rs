//! kiln's elementwise, reduction, scan, sort and indexing operators.

mod add;
mod argmax;
mod cast;
mod concat;
mod cumsum;
mod gather;
mod index_select;
mod map;
mod pad;
mod reduce;
mod scatter;
mod search;
mod sort;
mod unary_backward;

pub use add::Add;
pub use argmax::ArgMax;
pub use cast::Cast;
pub use concat::Concat;
pub use cumsum::Cumsum;
pub use gather::Gather;
pub use index_select::IndexSelect;
pub use kiln_tile::expr::{Binary, Expr, MAX_STEPS, MAX_TENSORS, Unary};
pub use map::Map;
pub use pad::Pad;
pub use reduce::{Reduce, Reduction};
pub use scatter::ScatterAdd;
pub use search::SearchSorted;
pub use sort::Sort;
pub use unary_backward::UnaryBackward;

use kiln_launch::DType;

/// The types that some operators take beside [`DType::FLOATS`]. They are tested along with `F32`.
fn other_types(tested: DType) -> impl Iterator<Item = DType> {
    [DType::F64, DType::I32, DType::I64].into_iter().filter(move |_| tested == DType::F32)
}
