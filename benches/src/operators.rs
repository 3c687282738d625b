//! The rows of the operators.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result};
use kiln::{DType, Outputs, Session, Tensor, ops};
use kiln_check::Tolerance;
use kiln_launch::{Call, Case, Cost, Operator};

use crate::{
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

/// The most FLOPs for which the host computes a reference: about a minute's worth.
const MOST_HOST_FLOPS: usize = 1 << 35;

/// The most FLOPs of a CPU's matmul whose rows are all checked.
const MOST_FLOPS_OF_ALL_ROWS: usize = 1 << 32;

/// The variant that stands in for a reference that would take longer. Only products and attention are so large.
const BASELINE: &str = "tiles";

/// The label of one of an operator's benchmarks.
pub fn label(operator: &Operator, case: &Case) -> Label {
    Label { op: operator.name, problem: case.to_string(), dtype: case.inputs[0].dtype }
}

/// The first guess for `case` among the proven variants. With `unproven` it is the first of all, if that
/// is an unproven one.
pub fn first_guess(
    session: &Session,
    operator: &Operator,
    case: &Case,
    unproven: bool,
) -> Result<Option<&'static str>> {
    let variants = operator.blank(session.context(), case)?.variants(session.device());
    let looked_at = variants.into_iter().take(if unproven { 1 } else { usize::MAX });
    Ok({ looked_at }.find(|variant| (operator.is_proven)(variant, session.device()) != unproven))
}

/// Checks `variant` on `case`, and then times it.
pub fn measure(
    session: &Session,
    operator: &Operator,
    case: &Case,
    variant: &'static str,
    peers: &Peers,
) -> Result<Row> {
    let inputs = kiln_check::dense_inputs(session.context(), case, 0)?;
    measure_on(session, operator, case, inputs, variant, peers)
}

/// Like [`measure`], with the attributes of `case` and these tensors.
pub fn measure_on(
    session: &Session,
    operator: &Operator,
    case: &Case,
    mut inputs: BTreeMap<String, Tensor>,
    variant: &'static str,
    peers: &Peers,
) -> Result<Row> {
    let context = session.context();
    if inputs.contains_key("lse") {
        save_forward(session, operator, case, &mut inputs)?;
    }
    let call = operator.call(inputs.clone(), case.attrs.clone())?;
    let results = call.run(context, &[], Some(variant))?;
    // A result that is named after an input replaces it, as it does in the peers.
    let state = inputs.clone();
    let (out, outs): (_, Vec<_>) =
        (results.first(), results.iter().map(|(name, out)| state.get(name).unwrap_or(out)).collect());
    let is_long = call.cost().flops > MOST_FLOPS_OF_ALL_ROWS && !session.device().is_large();
    match is_long && operator.name == "matmul" && !case.attrs.contains_key("transpose_a") {
        true => verify_some_rows(operator, case, inputs.clone(), out),
        false => verify(session, operator, &*call, variant, &results),
    }
    .context("the result is wrong")?;

    let task = Task { op: operator.name, attrs: case.attrs.clone().into(), inputs, expected: out.clone() };
    let run = call.prepare(context, &outs, variant)?;
    let ours = timing::local(|| Ok(run()?), || Ok(session.sync()?));
    // No peer has a quantized layer by itself.
    let rivals = if task.inputs.contains_key("blocks") { Vec::new() } else { peers.enter(&task)? };
    // The cost counts the blocks that an expression masks, so a rate would claim work that is skipped.
    let cost = if case.attrs.contains_key("mask_mod") { Cost::default() } else { call.cost() };
    let row = Row::measure(label(operator, case), session, variant, cost, ours, rivals)?;
    // A launch that failed would have been quick.
    outs[0].to_bytes()?;
    Ok(row)
}

/// Gives attention's gradient the true result and `lse` of its forward pass.
fn save_forward(
    session: &Session,
    backward: &Operator,
    case: &Case,
    inputs: &mut BTreeMap<String, Tensor>,
) -> Result<()> {
    let forward = ops::ALL.iter().find(|op| backward.name.strip_suffix("_backward") == Some(op.name));
    let (mut own, mut attrs) = (inputs.clone(), case.attrs.clone());
    own.retain(|name, _| !["grad", "result", "lse"].contains(&name.as_str()));
    attrs.insert("lse".into(), true.into());
    let results =
        forward.context("it has no forward operator")?.call(own, attrs)?.run(session.context(), &[], None)?;
    inputs.extend(
        ["result", "lse"].into_iter().zip(results.iter()).map(|(name, (_, own))| (name.into(), own.clone())),
    );
    Ok(())
}

/// Checks rows of a matmul that are a prime apart, and so meet every place in a tile and every block.
fn verify_some_rows(
    operator: &Operator,
    case: &Case,
    mut inputs: BTreeMap<String, Tensor>,
    out: &Tensor,
) -> Result<()> {
    const APART: usize = 17;
    let some = |all: &Tensor| {
        all.as_strided([all.shape()[0].div_ceil(APART), all.shape()[1]], [APART * all.shape()[1], 1], 0)
    };
    inputs.insert("a".into(), some(&inputs["a"])?);
    let (want, tolerance) = (
        operator.call(inputs, case.attrs.clone())?.reference()?,
        Tolerance { floor: operator.error_floor, extra_tolerance: 0.0 },
    );
    kiln_check::compare(&some(out)?.to_f64()?, &want, out.dtype(), tolerance).map_err(Error::msg)
}

fn verify(
    session: &Session,
    operator: &Operator,
    call: &dyn Call,
    variant: &str,
    results: &Outputs,
) -> Result<()> {
    let mut tolerance = Tolerance {
        floor: operator.error_floor,
        extra_tolerance: call.extra_tolerance(session.device(), variant)?,
    };
    let want = if call.cost().flops <= MOST_HOST_FLOPS {
        call.rounded_reference(session.device(), variant)?
            .map_or_else(|| call.reference().map(Into::into), Ok)?
    } else {
        // The baseline's result is rounded too.
        let want = call.run(session.context(), &[], Some(BASELINE))?.first().to_f64()?;
        let rounding = match results.first().dtype() {
            DType::BF16 => 2f64.powi(-8),
            DType::F16 => 2f64.powi(-11),
            _ => 2f64.powi(-24),
        };
        tolerance.extra_tolerance +=
            rounding * want.iter().fold(0.0, |largest, value| value.abs().max(largest));
        want.into()
    };
    kiln_check::compare_all(results, &want, tolerance).map_err(|reason| Error::msg(reason.to_string()))
}
