//! The row of a language model's head and loss in training, with the memory that it takes.

use anyhow::{Result, ensure};
use kiln::{
    DType, Session,
    ops::{CrossEntropy, Linear, LinearCrossEntropy},
};
use kiln_launch::{Case, Cost, Fill};
use serde_json::json;

use crate::{
    model::{TOLERANCE, distance},
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

const TOKENS: usize = 4096;
const INPUTS: usize = 1024;
const CLASSES: usize = 128_256;

/// The last tokens, which are also put through the separate operators.
const CHECKED: usize = 16;

/// Its label.
pub fn label() -> Label {
    Label {
        op: "fused_loss",
        problem: format!("x={TOKENS}x{INPUTS} weight={CLASSES}x{INPUTS}"),
        dtype: DType::F32,
    }
}

/// Checks and times the losses with both gradients. It opens a session of its own, which has kept no memory yet.
pub fn measure(backend: &str, peers: &Peers) -> Result<Row> {
    let session = Session::named(backend)?;
    let case = Case::new()
        .random("x", DType::F32, [TOKENS, INPUTS])
        .filled("weight", DType::F32, [CLASSES, INPUTS], Fill::Uniform(0.1))
        .filled("target", DType::I64, [TOKENS], Fill::Below(CLASSES))
        .random("grad", DType::F32, [TOKENS]);
    let inputs = kiln_check::dense_inputs(session.context(), &case, 0)?;
    let [x, weight, target, grad] = ["x", "weight", "target", "grad"].map(|name| inputs[name].clone());
    let op = LinearCrossEntropy::new(&x, &weight, &target).backward(&grad);
    let [grad_x, grad_weight, loss] =
        [&x, &weight, &grad].map(|like| session.empty(like.shape(), DType::F32));
    let outs = [&grad_x?, &grad_weight?, &loss?];
    let reserved =
        || session.sync().and_then(|()| session.context().memory_usage()).map(|usage| usage.bytes_reserved);
    let run = || anyhow::Ok(session.run_all(&op, &outs).map(drop)?);
    let before = reserved()?;
    run()?;
    let taken = reserved()?.saturating_sub(before);

    let [x, target, grad, ours] =
        [&x, &target, &grad, outs[0]].map(|all| all.slice(0, TOKENS - CHECKED..TOKENS));
    let logits = session.run(&Linear::new(&x?, &weight))?;
    let slopes = session.run(&CrossEntropy::new(&logits, &target?).backward(&grad?))?;
    let moved = distance(&session.matmul(&slopes, &weight)?.to_f64()?, &ours?.to_f64()?);
    ensure!(moved <= TOLERANCE, "the result is wrong: it is {moved:e} from that of the separate operators");

    let rivals = peers.enter(&Task {
        op: "linear_cross_entropy_backward",
        attrs: json!({}),
        inputs,
        expected: outs[0].clone(),
    })?;
    let cost = Cost { flops: 6 * TOKENS * INPUTS * CLASSES, bytes: 2 * weight.bytes() };
    let mut row =
        Row::measure(label(), &session, "default", cost, timing::local(run, || Ok(session.sync()?)), rivals)?;
    row.counts.extend([
        ("MB-taken", taken / 1_000_000),
        ("MB-of-logits", (4 * TOKENS * CLASSES / 1_000_000) as u64),
    ]);
    Ok(row)
}
