//! Softmax and its logarithm, from the values less their greatest.

use kiln::ops::{Binary, Reduction, Unary};

use super::Rewriter;
use crate::node::{Op, Value};

/// `exp(x - max(x)) / sum(exp(x - max(x)))`.
pub(super) fn softmax(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let [powers, total] = rewriter.binary(root, Binary::Div)?;
    let (summed, dim) = rewriter.reduced(rewriter.used(rewriter.statistic(total), 1)?, Reduction::Sum)?;
    let shifted = rewriter.unary(rewriter.used(powers, 2).filter(|&powers| powers == summed)?, Unary::Exp)?;
    let x = unshifted(rewriter, rewriter.used(shifted, 1)?, dim)?;
    rewriter.graph.softmax(x, dim, false).ok()
}

/// `x - max(x) - log(sum(exp(x - max(x))))`.
pub(super) fn log_softmax(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let [shifted, logarithm] = rewriter.binary(root, Binary::Sub)?;
    let total = rewriter.unary(rewriter.used(rewriter.statistic(logarithm), 1)?, Unary::Log)?;
    let (powers, dim) = rewriter.reduced(rewriter.used(total, 1)?, Reduction::Sum)?;
    let exponents = rewriter.unary(rewriter.used(powers, 1)?, Unary::Exp)?;
    let x = unshifted(rewriter, rewriter.used(shifted, 2).filter(|&shifted| shifted == exponents)?, dim)?;
    rewriter.graph.softmax(x, dim, true).ok()
}

/// A softmax of halves that is done in f32, as kiln's is anyway.
pub(super) fn narrowed(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let wide = &rewriter.graph[rewriter.used(rewriter.float_cast(root)?, 1)?];
    let Op::Softmax { dim, log } = wide.op else { return None };
    rewriter.graph.softmax(rewriter.unwidened(wide.operands[0]), dim, log).ok()
}

/// The `x` of `x - max(x)` along `dim`.
fn unshifted(rewriter: &Rewriter, shifted: Value, dim: usize) -> Option<Value> {
    let [x, greatest] = rewriter.binary(shifted, Binary::Sub)?;
    (rewriter.reduced(rewriter.statistic(greatest), Reduction::Max)? == (x, dim)).then_some(x)
}
