#![doc = include_str!("ops.md")]

pub use kiln_array::*;
use kiln_launch::{Check, DynOp, Error, Operator, Result, Tensor};
pub use kiln_linalg::*;
pub use kiln_nn::*;
pub use kiln_sparse::{Diagonal, Ilu0, Sddmm, Spmm, SpmmBackward, TriangularSolve};
use serde_json::Value;
use std::collections::BTreeMap;

/// The one list of operators. Whatever is here is tested, benchmarked and replayed.
pub const ALL: &[Operator] = &[
    Operator::of::<AdamW>(),
    Operator::of::<Add>(),
    Operator::of::<ArgMax>(),
    Operator::of::<Attention>(),
    Operator::of::<AttentionBackward>(),
    Operator::of::<BatchNorm>(),
    Operator::of::<BatchNormBackward>(),
    Operator::of::<Cast>(),
    Operator::of::<Concat>(),
    Operator::of::<Conv>(),
    Operator::of::<ConvBackward>(),
    Operator::of::<CrossEntropy>(),
    Operator::of::<CrossEntropyBackward>(),
    Operator::of::<Cumprod>(),
    Operator::of::<Cumsum>(),
    Operator::of::<Diagonal>(),
    Operator::of::<Embedding>(),
    Operator::of::<Flip>(),
    Operator::of::<Gather>(),
    Operator::of::<GradNorm>(),
    Operator::of::<GridSample>(),
    Operator::of::<GridSampleBackward>(),
    Operator::of::<GroupNorm>(),
    Operator::of::<GroupNormBackward>(),
    Operator::of::<Ilu0>(),
    Operator::of::<IndexSelect>(),
    Operator::of::<Resize>(),
    Operator::of::<ResizeBackward>(),
    Operator::of::<LayerNorm>(),
    Operator::of::<NormBackward<true>>(),
    Operator::of::<Linear>(),
    Operator::of::<LinearBackward>(),
    Operator::of::<LinearCrossEntropy>(),
    Operator::of::<LinearCrossEntropyBackward>(),
    Operator::of::<LinearScan>(),
    Operator::of::<LinearScanBackward>(),
    Operator::of::<Map>(),
    Operator::of::<MapBackward>(),
    Operator::of::<Matmul>(),
    Operator::of::<Pad>(),
    Operator::of::<PadBackward>(),
    Operator::of::<PagedAppend>(),
    Operator::of::<PagedAttention>(),
    Operator::of::<Pool>(),
    Operator::of::<PoolBackward>(),
    Operator::of::<RaggedAttention>(),
    Operator::of::<RaggedAttentionBackward>(),
    Operator::of::<Reduce>(),
    Operator::of::<RmsNorm>(),
    Operator::of::<NormBackward<false>>(),
    Operator::of::<Rope>(),
    Operator::of::<RopeBackward>(),
    Operator::of::<Sample>(),
    Operator::of::<Scatter>(),
    Operator::of::<ScatterAdd>(),
    Operator::of::<ScatterBackward>(),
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

/// The operator called `name`, on `tensors` and with `attributes`, all named as in case files. The attributes are a
/// JSON object, or null.
///
/// ```
/// # let session = kiln::Session::auto()?;
/// let x = session.tensor(&[0.0f32; 4], [2, 2])?;
/// let op = kiln::ops::named("softmax", &[("x", &x)], kiln::json!({ "dim": -1 }))?;
/// assert_eq!(session.run(&op)?.to_vec::<f32>()?, [0.5; 4]);
/// # Ok::<(), kiln::Error>(())
/// ```
pub fn named(name: &str, tensors: &[(&str, &Tensor)], attributes: Value) -> Result<Box<dyn DynOp>> {
    let refusal = |reason| Error::Argument { op: "call", reason };
    let mut attributes = match attributes {
        Value::Object(attributes) => attributes,
        Value::Null => Default::default(),
        other => return Err(refusal(format!("the attributes are `{other}`, but must be an object"))),
    };
    let by_name: BTreeMap<_, _> =
        tensors.iter().map(|&(name, tensor)| (name.to_string(), tensor.clone())).collect();
    if by_name.len() < tensors.len() {
        return Err(refusal("two tensors have the same name".into()));
    }
    Ok(find(name, &mut attributes)?.call(by_name, attributes)?.into_op())
}

/// The operator that has `name`, or that alias. An alias becomes the attribute `function`.
#[doc(hidden)]
pub fn find(name: &str, attributes: &mut serde_json::Map<String, Value>) -> Result<&'static Operator> {
    if let Some(operator) = ALL.iter().find(|operator| operator.name == name) {
        return Ok(operator);
    }
    let operator = ALL.iter().find(|operator| operator.aliases.contains(&name)).ok_or_else(|| {
        let names: Vec<_> = ALL.iter().map(|operator| operator.name).collect();
        Error::Argument {
            op: "call",
            reason: format!("kiln has no operator `{name}`; choose from {}", names.join(", ")),
        }
    })?;
    let is_new = attributes.insert("function".into(), name.into()).is_none();
    Check(operator.name).argument(is_new, || "there is no argument `function`".into())?;
    Ok(operator)
}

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
