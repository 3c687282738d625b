//! Which operator takes which type, found by asking it.

use std::fmt::Write;

use kiln_launch::{Case, Context, DType, Fill, Operator};

/// Every type, in the order of the table.
pub(crate) const TYPES: [DType; 10] = [
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::F64,
    DType::I8,
    DType::I32,
    DType::I64,
    DType::U8,
    DType::U32,
    DType::Bool,
];

/// The first of the operator's `f32` cases that it also takes as `dtype`, and that has a result.
pub(crate) fn retyped(operator: &Operator, context: &Context, dtype: DType) -> Option<Case> {
    let retype = |mut case: Case| {
        for input in case.inputs.iter_mut().filter(|input| input.dtype == DType::F32) {
            (input.dtype, input.fill) = (dtype, Fill::Uniform(5.0));
        }
        case
    };
    let is_taken =
        |case: &Case| operator.blank(context, case).is_ok_and(|call| call.outputs()[0].1.numel() > 0);
    (operator.cases)(DType::F32)
        .into_iter()
        .filter(|case| case.inputs[0].dtype == DType::F32)
        .map(retype)
        .find(is_taken)
}

/// A Markdown table of the types that each operator takes on each backend. `floats` stands for [`DType::FLOATS`].
#[doc(hidden)]
pub fn support_table(operators: &[Operator], backends: &[(&str, &Context)]) -> String {
    let names: Vec<_> = backends.iter().map(|(name, _)| *name).collect();
    let mut table = format!("| operator | {} |\n|---|{}\n", names.join(" | "), "---|".repeat(names.len()));
    for operator in operators {
        let cell = |(_, context): &(&str, &Context)| {
            let types: Vec<_> = TYPES
                .iter()
                .filter(|&&dtype| retyped(operator, context, dtype).is_some())
                .map(DType::to_string)
                .collect();
            if types.len() == TYPES.len() {
                "all".into()
            } else {
                types.join(", ").replace("f32, f16, bf16", "floats")
            }
        };
        let _ = writeln!(
            table,
            "| `{}` | {} |",
            operator.name,
            backends.iter().map(cell).collect::<Vec<_>>().join(" | ")
        );
    }
    table
}
