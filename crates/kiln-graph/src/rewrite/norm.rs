//! RMSNorm and LayerNorm along the last dimension, and the weight and the bias that follow one.

use kiln::ops::{Binary, Reduction, Unary};

use super::Rewriter;
use crate::node::{Op, Value};

/// `y / sqrt(mean(y^2) + eps)` or `y * rsqrt(..)`, where `y` may be `x - mean(x)`.
pub(super) fn normalized(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let root_of = |value: Value| rewriter.unary(rewriter.statistic(value), Unary::Sqrt);
    let inverse_root_of = |value: Value| {
        let value = rewriter.statistic(value);
        let quotient =
            rewriter.binary(value, Binary::Div).filter(|&[one, _]| rewriter.constant(one) == Some(1.0));
        rewriter.unary(value, Unary::Rsqrt).or_else(|| root_of(quotient?[1]))
    };
    let (y, sum) = match rewriter.binary(root, Binary::Div) {
        Some([y, divisor]) => (y, root_of(divisor)?),
        None => {
            rewriter.either(root, Binary::Mul).find_map(|[y, factor]| Some((y, inverse_root_of(factor)?)))?
        }
    };
    let (square, eps) = rewriter.with_constant(rewriter.used(sum, 1)?, Binary::Add)?;
    let (square, exact) = (rewriter.used(rewriter.statistic(square), 1)?, rewriter.unwidened(y));
    let is_mean_of = |mean: Value, x: Value| {
        averaged(rewriter, rewriter.statistic(mean))
            .is_some_and(|own| rewriter.unwidened(own) == rewriter.unwidened(x))
    };
    let centered = rewriter.binary(y, Binary::Sub).filter(|&[x, mean]| is_mean_of(mean, x)).map(|[x, _]| x);
    // The uses of `y` by these pieces.
    let uses = if let Some(varied) = last(rewriter, square, Reduction::Var) {
        centered.filter(|&x| rewriter.unwidened(x) == rewriter.unwidened(varied)).map(|_| 1)?
    } else {
        let squares = rewriter.used(averaged(rewriter, square)?, 1)?;
        let power =
            rewriter.binary(squares, Binary::Pow).filter(|&[_, two]| rewriter.constant(two) == Some(2.0));
        let factors = rewriter.binary(squares, Binary::Mul).or(power.map(|[base, _]| [base; 2]))?;
        factors.iter().all(|&factor| rewriter.unwidened(factor) == exact).then_some(())?;
        if power.is_some() || factors[0] != y { 2 } else { 3 }
    };
    match centered.filter(|_| rewriter.used(y, uses).is_some()) {
        Some(x) => rewriter.graph.layer_norm(x, eps as f32).ok(),
        None if uses > 1 => rewriter.graph.rms_norm(y, eps as f32).ok(),
        None => None,
    }
}

/// A norm times a row, or a weighted LayerNorm plus a row.
pub(super) fn affine(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let is_bias = rewriter.binary(root, Binary::Add).is_some();
    let ((centered, eps), mut operands) =
        rewriter.either(root, if is_bias { Binary::Add } else { Binary::Mul }).find_map(|[norm, row]| {
            let (norm, shape) = (&rewriter.graph[rewriter.used(norm, 1)?], rewriter.graph.shape(row));
            let Op::Norm { centered, eps } = norm.op else { return None };
            let is_row =
                shape.last() == norm.shape.last() && shape.last() == Some(&rewriter.graph[row].numel());
            let is_next = norm.operands.len() == 1 + usize::from(is_bias) && (centered || !is_bias);
            (is_row && is_next).then(|| ((centered, eps), [&norm.operands[..], &[row]].concat()))
        })?;
    let row = operands.last_mut()?;
    *row = rewriter.graph.reshape(*row, &[rewriter.graph[*row].numel()]).ok()?;
    rewriter.graph.norm(centered, eps, &operands).ok()
}

/// A norm of halves that is done in f32, as kiln's is anyway.
pub(super) fn narrowed(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let wide = &rewriter.graph[rewriter.used(rewriter.float_cast(root)?, 1)?];
    let Op::Norm { centered, eps } = wide.op else { return None };
    let mut operands = wide.operands.clone();
    operands[0] = rewriter.unwidened(operands[0]);
    rewriter.graph.norm(centered, eps, &operands).ok()
}

/// The operand of a `reduction` along the last dimension.
fn last(rewriter: &Rewriter, value: Value, reduction: Reduction) -> Option<Value> {
    rewriter.reduced(value, reduction).filter(|&(x, dim)| dim + 1 == rewriter.graph[x].rank()).map(|(x, _)| x)
}

/// That of a mean along it, which may be a sum over the length.
fn averaged(rewriter: &Rewriter, value: Value) -> Option<Value> {
    last(rewriter, value, Reduction::Mean).or_else(|| {
        let (sum, scale) = rewriter.scaled(value)?;
        let x = last(rewriter, sum, Reduction::Sum)?;
        ((scale * *rewriter.graph.shape(x).last()? as f64 - 1.0).abs() < 3e-7).then_some(x)
    })
}
