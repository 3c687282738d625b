//! GELU and the sigmoid. Their pieces would fuse anyway, but kiln's own forms are shorter and more exact in the tails.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use kiln::ops::{Binary, Unary};

use super::Rewriter;
use crate::node::{Value, is_narrow_float};

/// `x / 2 * (1 + erf(x / sqrt(2)))`, or the same with `tanh`, with its factors in any order.
pub(super) fn gelu(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let (dtype, whole) = (rewriter.graph.dtype(root), rewriter.product(root));
    if whole.scale != 0.5 || !is_narrow_float(dtype) {
        return None;
    }
    let gate = |(at, &factor): (usize, &Value)| {
        let (curve, _) = rewriter.with_constant(factor, Binary::Add).filter(|&(_, one)| one == 1.0)?;
        let (function, inner) =
            [Unary::Erf, Unary::Tanh].into_iter().find_map(|own| Some((own, rewriter.unary(curve, own)?)))?;
        rewriter
            .used(factor, 1)
            .and(rewriter.used(curve, 1))
            .map(|_| (whole.factors[1 - at], function, inner))
    };
    let (x, function, inner) =
        (whole.factors.len() == 2).then(|| whole.factors.iter().enumerate().find_map(gate))??;
    let inner = rewriter.product(inner);
    let &[argument] = &inner.factors[..] else { return None };
    let function = if function == Unary::Erf {
        (argument == x && Rewriter::is_near(inner.scale, FRAC_1_SQRT_2, dtype)).then_some(Unary::Gelu)?
    } else {
        let [_, cube] = rewriter.either(argument, Binary::Add).find(|&[linear, _]| linear == x)?;
        let cube = rewriter.product(cube);
        let fits = cube.factors[..] == [x; 3]
            && Rewriter::is_near(cube.scale, 0.044715, dtype)
            && Rewriter::is_near(inner.scale, FRAC_2_PI.sqrt(), dtype);
        fits.then_some(Unary::GeluTanh)?
    };
    rewriter.graph.unary(function, x).ok()
}

/// `exp(-log(exp(-x) + 1))`.
pub(super) fn sigmoid(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let negated = |value: Value| {
        let product = rewriter.scaled(value).filter(|&(_, scale)| scale == -1.0).map(|(x, _)| x);
        rewriter.unary(value, Unary::Neg).or(product)
    };
    let sum = rewriter.unary(negated(rewriter.unary(root, Unary::Exp)?)?, Unary::Log)?;
    let (power, _) = rewriter.with_constant(sum, Binary::Add).filter(|&(_, one)| one == 1.0)?;
    let x = negated(rewriter.unary(power, Unary::Exp)?)?;
    rewriter.graph.unary(Unary::Sigmoid, x).ok()
}
