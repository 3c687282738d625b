//! Attention, from two matmuls with a softmax between them.
//!
//! The scores may be scaled, then get a bias, and then be filled where a mask says. A row of scores that are all minus
//! infinity gives NaN in the pieces and zeros in kiln's kernel. So NaN is put back, unless the graph zeroes such rows too.

use kiln::{
    DType, Tensor,
    ops::{Attention, Binary, Expr, Reduction, Unary},
};

use super::Rewriter;
use crate::node::{Dims, Op, Placement, Value};

/// `where(mask, value, x)`, or with the sides swapped.
#[derive(Clone, Copy, PartialEq)]
struct Fill {
    mask: Value,
    fills_where: bool,
    value: f64,
}

impl Fill {
    fn zeroes(self, other: Self) -> bool {
        self == Self { value: 0.0, ..other } && other.value == f64::NEG_INFINITY
    }
}

struct Pieces {
    /// The matmul of the queries and the transposed keys.
    product: Value,
    values: Value,
    /// That of the scores at the softmax.
    shape: Dims,
    scale: f64,
    bias: Option<Value>,
    fill: Option<Fill>,
    zeroes_hidden_rows: bool,
}

pub(super) fn attention(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let Pieces { product, values, shape, scale, bias, fill, zeroes_hidden_rows } = pieces(rewriter, root)?;
    let [queries, keys] = [0, 1].map(|at| rewriter.graph[product].operands[at]);
    let mut heads = |x: Value, of: Value| in_heads(rewriter, x, of, &shape);
    let (q, k, v) = (heads(queries, product)?, heads(keys, product)?, heads(values, root)?);
    let k = rewriter.graph.transpose(k, 2, 3).ok()?;
    let grouped = ungrouped(rewriter, k).zip(ungrouped(rewriter, v));
    let (k, v) = grouped
        .filter(|(k, v)| k[1] == v[1])
        .map_or(Some((k, v)), |_| regroup(rewriter, k).zip(regroup(rewriter, v)))?;
    let (graph, result) = (&mut *rewriter.graph, root);

    let mut operands = vec![q, k, v];
    operands.extend(bias.map(|bias| graph.with_rank(bias, 4)).transpose().ok()?);
    if let Some(Fill { mask, fills_where, .. }) = fill {
        let visible = if fills_where { graph.unary(Unary::BitwiseNot, mask).ok()? } else { mask };
        operands.push(graph.with_rank(visible, 4).ok()?);
    }
    let hidden_score = fill.map(|fill| fill.value);
    let op = move |tensors: &[Tensor]| {
        let attention = Attention::new(&tensors[0], &tensors[1], &tensors[2]).scale(scale as f32);
        match (&tensors[3..], hidden_score) {
            ([mask], None | Some(f64::NEG_INFINITY)) => attention.mask(mask),
            ([bias @ .., visible], Some(hidden)) => attention.score_mod(|score, _| {
                Expr::from(visible).select(bias.iter().fold(score, |score, bias| score + bias), hidden)
            }),
            _ => attention,
        }
    };
    let may_hide_rows = bias.is_some() || hidden_score == Some(f64::NEG_INFINITY);
    let out = if may_hide_rows && !zeroes_hidden_rows {
        let [out, lse] =
            graph.call_all(&operands, Placement::New, move |tensors| Ok(op(tensors).log_sum_exp())).ok()?;
        let lse = graph.reshape(lse, &[graph.shape(lse), &[1]].concat()).ok()?;
        let is_hidden = graph.binary_scalar(Binary::Eq, lse, f64::NEG_INFINITY).ok()?;
        let nan = graph.scalar(f64::NAN, graph.dtype(out)).ok()?;
        graph.select(is_hidden, nan, out).ok()?
    } else {
        graph.call(&operands, Placement::New, move |tensors| Ok(op(tensors))).ok()?
    };
    graph.reshape(out, &graph[result].shape.clone()).ok()
}

fn pieces(rewriter: &Rewriter, root: Value) -> Option<Pieces> {
    let graph = &*rewriter.graph;
    let [weights, values] = [0, 1].map(|at| graph[root].operands[at]);
    let weights = same_matrices(rewriter, weights)?;
    let (weights, zeroed) = filled(rewriter, weights).map_or((weights, None), |(x, fill)| (x, Some(fill)));
    let weights = &graph[same_matrices(rewriter, weights)?];
    if !matches!(weights.op, Op::Softmax { dim, log: false } if dim + 1 == weights.rank())
        || weights.rank() > 4
    {
        return None;
    }
    let shape = weights.shape.clone();
    let step = |value: Value| same_matrices(rewriter, value);
    let is_full = |value: &Value| graph[*value].shape == shape;
    let mut scores = step(weights.operands[0])?;

    // Some graphs keep NaN out of the softmax of a hidden row, which is zeroed afterwards anyway.
    if let Some(((x, rows), zeroed)) = filled(rewriter, scores).zip(zeroed)
        && rewriter.reduced(rows.mask, Reduction::Min) == Some((zeroed.mask, shape.len() - 1))
        && rows.fills_where
        && zeroed.fills_where
    {
        scores = step(x)?;
    }
    let fill = Some(scores).filter(is_full).and_then(|scores| filled(rewriter, scores));
    scores = fill.map_or(Some(scores), |(x, _)| step(x))?;
    let leads_to_product = |value: Value| product(rewriter, value).is_some();
    let biased = rewriter.either(scores, Binary::Add).find(|&[x, _]| is_full(&scores) && leads_to_product(x));
    let (product, scale) = product(rewriter, biased.map_or(scores, |[x, _]| x))?;

    let (fill, bias) = (fill.map(|(_, fill)| fill), biased.map(|[_, bias]| bias));
    let count = shape.iter().product::<usize>();
    let rows = count / shape.last()? * graph.shape(root).last()?;
    let fits = graph[product].numel() == count
        && graph[root].numel() == rows
        && graph.dtype(product) == graph.dtype(root);
    let is_zeroed_right =
        zeroed.is_none_or(|zeroed| bias.is_none() && fill.is_some_and(|fill| zeroed.zeroes(fill)));
    let fills_with_number = fill.is_none_or(|fill| fill.value < f64::INFINITY);
    (fits && is_zeroed_right && fills_with_number && scale > 0.0).then_some(Pieces {
        product,
        values,
        shape,
        scale,
        bias,
        fill,
        zeroes_hidden_rows: zeroed.is_some(),
    })
}

/// The matmul that `value` is a multiple of, and that multiple.
fn product(rewriter: &Rewriter, value: Value) -> Option<(Value, f64)> {
    let (mut value, mut scale) = (same_matrices(rewriter, value)?, 1.0);
    while let Some((x, factor)) = rewriter.scaled(value) {
        (value, scale) = (same_matrices(rewriter, x)?, scale * factor);
    }
    matches!(rewriter.graph[value].op, Op::Matmul).then_some((value, scale))
}

/// What `value` is, but for its float type and the shape of its batch, if each node on the way has one user.
fn same_matrices(rewriter: &Rewriter, mut value: Value) -> Option<Value> {
    loop {
        let matrix = |value: Value| rewriter.graph.shape(value).last_chunk::<2>();
        let reshaped = rewriter.operand(rewriter.used(value, 1)?, |op| matches!(op, Op::Reshape));
        match reshaped.filter(|&x| matrix(x) == matrix(value)).or(rewriter.float_cast(value)) {
            Some(x) => value = x,
            None => return Some(value),
        }
    }
}

/// The tensor that `value` fills with a constant, and how.
fn filled(rewriter: &Rewriter, value: Value) -> Option<(Value, Fill)> {
    let node = &rewriter.graph[value];
    let (Op::Select, &[mask, a, b]) = (&node.op, &node.operands[..]) else { return None };
    let side = |x: Value, constant: Value, fills_where: bool| {
        let value = if node.dtype == DType::F64 { None } else { rewriter.constant(constant) };
        Some((x, Fill { mask, fills_where, value: node.dtype.round(value?) }))
    };
    side(b, a, true).or(side(a, b, false)).filter(|&(x, _)| rewriter.graph[x].shape == node.shape)
}

/// `x`, an operand of the matmul `of`, with the batch of `scores` as [batch, heads].
fn in_heads(rewriter: &mut Rewriter, x: Value, of: Value, scores: &[usize]) -> Option<Value> {
    let graph = &mut *rewriter.graph;
    let (matrix, batch) = (*graph.shape(x).last_chunk::<2>()?, graph.shape(of).split_last_chunk::<2>()?.0);
    let x = graph.broadcast(x, &[batch, &matrix].concat()).ok()?;
    let ones = &[1, 1][..4usize.checked_sub(scores.len())?.min(2)];
    graph.reshape(x, &[ones, scores.split_last_chunk::<2>()?.0, &matrix].concat()).ok()
}

/// The shape of the keys or values that `x` repeats for groups of heads.
fn ungrouped(rewriter: &Rewriter, x: Value) -> Option<[usize; 4]> {
    let repeated = rewriter.operand(x, |op| matches!(op, Op::Reshape))?;
    let source = rewriter.operand(repeated, |op| matches!(op, Op::Broadcast))?;
    let graph = &*rewriter.graph;
    let (&[batch, heads, 1, length, dim], &[_, _, group, _, _]) =
        (graph.shape(source), graph.shape(repeated))
    else {
        return None;
    };
    (graph.shape(x) == [batch, heads * group, length, dim]).then_some([batch, heads, length, dim])
}

/// Those keys or values.
fn regroup(rewriter: &mut Rewriter, x: Value) -> Option<Value> {
    let (shape, repeated) = (ungrouped(rewriter, x)?, rewriter.graph[x].operands[0]);
    rewriter.graph.reshape(rewriter.graph[repeated].operands[0], &shape).ok()
}
