//! The operators. Pass one to [`Session::run`](crate::Session::run).

pub use kiln_array::{Add, ArgMax, Cast, IndexSelect};
use kiln_launch::Operator;
pub use kiln_linalg::{Activation, Linear, Matmul, Precision, Weight};
pub use kiln_nn::{Attention, MAX_HEAD_DIM, Pairing, RmsNorm, Rope, Softmax, SwiGlu};

/// The one list of operators. Whatever is here is tested, benchmarked and replayed.
pub const ALL: &[Operator] = &[
    Operator::of::<Add>(),
    Operator::of::<ArgMax>(),
    Operator::of::<Attention>(),
    Operator::of::<Cast>(),
    Operator::of::<IndexSelect>(),
    Operator::of::<Linear>(),
    Operator::of::<Matmul>(),
    Operator::of::<RmsNorm>(),
    Operator::of::<Rope>(),
    Operator::of::<Softmax>(),
    Operator::of::<SwiGlu>(),
];
