//! kiln's elementwise, reduction, scan, sort and indexing operators.

mod add;
mod argmax;
mod cast;
mod concat;
mod flip;
mod gather;
mod index_select;
mod map;
mod pad;
mod reduce;
mod remap;
mod scan;
mod scatter;
mod search;
mod sort;

pub use add::Add;
pub use argmax::ArgMax;
pub use cast::Cast;
pub use concat::Concat;
pub use flip::Flip;
pub use gather::Gather;
pub use index_select::IndexSelect;
pub use kiln_tile::expr::{Binary, Expr, MAX_STEPS, MAX_TENSORS, Unary};
pub use map::{Map, MapBackward, UnaryBackward};
#[doc(hidden)]
pub use map::{reference_gradient, sum_to};
pub use pad::{Pad, PadBackward, Padding};
pub use reduce::{Reduce, Reduction};
pub use scan::{Cumprod, Cumsum, LinearScan, LinearScanBackward};
pub use scatter::{Scatter, ScatterAdd, ScatterBackward};
pub use search::SearchSorted;
pub use sort::Sort;

use kiln_launch::{Args, DType, Result};

/// Takes the attribute `dim`, which is one dimension or a list.
fn dims_from_args(args: &mut Args) -> Result<Vec<isize>> {
    #[derive(serde::Deserialize)]
    #[serde(untagged)]
    enum Dims {
        One(isize),
        Several(Vec<isize>),
    }
    Ok(match args.attr("dim")? {
        Dims::One(dim) => vec![dim],
        Dims::Several(dims) => dims,
    })
}

/// The types that some operators take beside [`DType::FLOATS`]. They are tested along with `F32`.
fn other_types(tested: DType) -> impl Iterator<Item = DType> {
    [DType::F64, DType::I32, DType::I64].into_iter().filter(move |_| tested == DType::F32)
}
