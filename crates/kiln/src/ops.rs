#![doc = include_str!("ops.md")]

pub use kiln_array::*;
use kiln_launch::Operator;
pub use kiln_linalg::*;
pub use kiln_nn::*;
pub use kiln_sparse::{Diagonal, Ilu0, Sddmm, Spmm, SpmmBackward, TriangularSolve};

/// The one list of operators. Whatever is here is tested, benchmarked and replayed.
pub const ALL: &[Operator] = &[
    Operator::of::<AdamW>(),
    Operator::of::<Add>(),
    Operator::of::<ArgMax>(),
    Operator::of::<Attention>(),
    Operator::of::<AttentionBackward>(),
    Operator::of::<Cast>(),
    Operator::of::<Concat>(),
    Operator::of::<Conv>(),
    Operator::of::<ConvBackward>(),
    Operator::of::<CrossEntropy>(),
    Operator::of::<CrossEntropyBackward>(),
    Operator::of::<Cumsum>(),
    Operator::of::<Diagonal>(),
    Operator::of::<Embedding>(),
    Operator::of::<Gather>(),
    Operator::of::<GradNorm>(),
    Operator::of::<GroupNorm>(),
    Operator::of::<GroupNormBackward>(),
    Operator::of::<Ilu0>(),
    Operator::of::<IndexSelect>(),
    Operator::of::<LayerNorm>(),
    Operator::of::<NormBackward<true>>(),
    Operator::of::<Linear>(),
    Operator::of::<LinearBackward>(),
    Operator::of::<Map>(),
    Operator::of::<Matmul>(),
    Operator::of::<Pad>(),
    Operator::of::<PagedAppend>(),
    Operator::of::<PagedAttention>(),
    Operator::of::<Pool>(),
    Operator::of::<PoolBackward>(),
    Operator::of::<Reduce>(),
    Operator::of::<RmsNorm>(),
    Operator::of::<NormBackward<false>>(),
    Operator::of::<Rope>(),
    Operator::of::<RopeBackward>(),
    Operator::of::<Sample>(),
    Operator::of::<ScatterAdd>(),
    Operator::of::<Sddmm>(),
    Operator::of::<SearchSorted>(),
    Operator::of::<Softmax>(),
    Operator::of::<SoftmaxBackward>(),
    Operator::of::<Sort>(),
    Operator::of::<Spmm>(),
    Operator::of::<SpmmBackward>(),
    Operator::of::<SwiGlu>(),
    Operator::of::<SwiGluBackward>(),
    Operator::of::<TriangularSolve>(),
    Operator::of::<UnaryBackward>(),
];

#[cfg(test)]
mod tests {
    #[test]
    fn every_operator_has_an_example() {
        let examples: String = include_str!("ops.md").split("```").skip(1).step_by(2).collect();
        for operator in super::ALL {
            let named = examples.lines().filter_map(|line| line.strip_prefix("// "));
            assert!(
                named.flat_map(|line| line.split([',', ':', ' '])).any(|word| word == operator.name),
                "{}",
                operator.name
            );
        }
    }
}
