//! The rows of the operators.

use anyhow::{Context, Error, Result};
use kiln::Session;
use kiln_check::Allowance;
use kiln_launch::{Case, Operator};

use crate::{
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

/// The label of one of an operator's benchmarks.
pub fn label(operator: &Operator, case: &Case) -> Label {
    Label { op: operator.name, problem: case.to_string(), dtype: case.inputs[0].dtype }
}

/// Checks the best guess for `case` against the operator's reference, and then times it.
pub fn measure(session: &Session, operator: &Operator, case: &Case, peers: &Peers) -> Result<Row> {
    let context = session.context();
    let inputs = kiln_check::dense_inputs(context, case, 0)?;
    let call = operator.call(inputs.clone(), case.attrs.clone())?;
    let variant = *call.variants(session.device()).first().context("it has no plan")?;
    let out = call.run(context, None, None)?;
    let allowance = Allowance { floor: operator.error_floor, slack: call.slack(session.device(), variant)? };
    let verdict = kiln_check::compare(&out.to_f64()?, &call.reference()?, out.dtype(), allowance);
    verdict.map_err(Error::msg).context("the result is wrong")?;

    let task = Task { op: operator.name, attrs: case.attrs.clone().into(), inputs, expected: out.clone() };
    let ours = timing::local(|| Ok(call.run(context, Some(&out), None).map(drop)?), || Ok(session.sync()?));
    let row = Row::measure(label(operator, case), session, variant, call.cost(), ours, peers.enter(&task)?)?;
    // A launch that failed would have been quick.
    out.to_bytes()?;
    Ok(row)
}
