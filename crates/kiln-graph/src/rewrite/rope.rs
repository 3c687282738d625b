//! Rotary position embeddings, in three spellings.
//!
//! kiln's operator takes one cosine and one sine for each pair. Where a graph has a table entry for each feature, nothing
//! says that the two of a pair are equal. Each side of the pairs then becomes one elementwise chain, written into its place.

use kiln::ops::{Binary, Pairing, Reduction, Rope, Unary};

use super::Rewriter;
use crate::{
    Graph,
    node::{Op, Placement, Slice, Value},
};

/// `concat(a * cos - b * sin, b * cos + a * sin)`, where `a` and `b` are the two sides of the pairs of one tensor.
pub(super) fn pairs(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let node = &rewriter.graph[root];
    let (&Op::Concat(dim), &[first, second]) = (&node.op, &node.operands[..]) else { return None };
    let unstacked =
        |side: Value| rewriter.operand(side, |op| matches!(op, Op::Reshape)).filter(|_| node.shape[dim] == 2);
    let [first, second] = [first, second].map(|side| rewriter.used(unstacked(side).unwrap_or(side), 1));
    let [kept, lost] = rewriter.binary(first?, Binary::Sub)?;
    let is_product = |value: Value, factors: [Value; 2]| {
        rewriter.either(value, Binary::Mul).any(|own| {
            own.map(|factor| unshaped(rewriter, factor)) == factors.map(|factor| unshaped(rewriter, factor))
        })
    };
    let terms = rewriter
        .either(kept, Binary::Mul)
        .flat_map(|kept| rewriter.either(lost, Binary::Mul).map(move |lost| (kept, lost)));
    let (x, pairing, tables) = terms.into_iter().find_map(|([a, cos], [b, sin])| {
        let (x, pairing) = sides_of(rewriter, a, b)?;
        let is_rotation = rewriter
            .either(second?, Binary::Add)
            .any(|[p, q]| is_product(p, [b, cos]) && is_product(q, [a, sin]));
        let stacked = [rewriter.graph.shape(a), &[2]].concat();
        let result = if pairing == Pairing::Interleaved { &stacked } else { rewriter.graph.shape(x) };
        let is_in_order = dim + 1 == node.rank() && *node.shape == *result;
        (is_rotation && is_in_order && rewriter.graph[a].shape == rewriter.graph[kept].shape).then_some((
            x,
            pairing,
            [cos, sin],
        ))
    })?;
    let shape = node.shape.clone();
    let rotated = rope(rewriter.graph, x, tables, pairing)?;
    rewriter.graph.reshape(rotated, &shape).ok()
}

/// `x * cos + concat(-b, a) * sin`, where `a` and `b` are the halves of `x`.
pub(super) fn rotate_half(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let (x, [a, b], cos, sin) = rewriter.either(root, Binary::Add).find_map(|[kept, turned]| {
        rewriter.either(rewriter.used(turned, 1)?, Binary::Mul).find_map(|[swapped, sin]| {
            let [negated, a] = halves(rewriter, rewriter.used(swapped, 1)?)?;
            let b = rewriter
                .unary(negated, Unary::Neg)
                .or(rewriter.scaled(negated).filter(|own| own.1 == -1.0).map(|own| own.0))?;
            let (x, _) = sides_of(rewriter, a, b).filter(|(_, pairing)| *pairing == Pairing::Halves)?;
            let [_, cos] =
                rewriter.either(rewriter.used(kept, 1)?, Binary::Mul).find(|&[own, _]| own == x)?;
            Some((x, [a, b], cos, sin))
        })
    })?;
    let undoubled = |table: Value| {
        let [half, _] =
            halves(rewriter, unshaped(rewriter, table)).filter(|[first, second]| first == second)?;
        (rewriter.graph.shape(half).last() == rewriter.graph.shape(a).last()).then_some(half)
    };
    let has_rows = |table: Value| is_table(rewriter.graph.shape(table), rewriter.graph.shape(x));
    let tables = undoubled(cos).zip(undoubled(sin)).filter(|_| has_rows(cos) && has_rows(sin));
    let graph = &mut *rewriter.graph;
    let (dim, pairs) = (graph[x].rank() - 1, *graph.shape(a).last()?);
    if let Some((cos, sin)) = tables {
        let mut table = |half: Value| graph.reshape(half, &[graph[half].numel() / pairs, pairs]).ok();
        let tables = [table(cos)?, table(sin)?];
        return rope(graph, x, tables, Pairing::Halves);
    }
    let mut side = |at: usize, own: Value, other: Value, sum: Binary| {
        let mut term = |side: Value, table: Value| {
            let table = Some(table).filter(|&table| graph.shape(table).last() == Some(&(2 * pairs)))?;
            let table = graph.narrow(table, graph[table].rank() - 1, at * pairs..(at + 1) * pairs).ok()?;
            graph.binary(Binary::Mul, side, table).ok()
        };
        let terms = (term(own, cos)?, term(other, sin)?);
        graph.binary(sum, terms.0, terms.1).ok()
    };
    let sides = [side(0, a, b, Binary::Sub)?, side(1, b, a, Binary::Add)?];
    graph.concat(&sides, dim).ok()
}

/// Burn's: pairs times a matrix of 2 by 4, times a table of [.., features, 2], summed over the last dimension.
pub(super) fn by_matmul(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let (terms, dim) = rewriter.reduced(root, Reduction::Sum)?;
    let (product, table) =
        rewriter.either(rewriter.used(terms, 1)?, Binary::Mul).find_map(|[mixed, table]| {
            let product = rewriter.operand(rewriter.used(mixed, 1)?, |op| matches!(op, Op::Reshape))?;
            (rewriter.graph[mixed].shape == rewriter.graph[terms].shape)
                .then_some((rewriter.used(product, 1)?, table))
        })?;
    let graph = &mut *rewriter.graph;
    let (Op::Matmul, &[x, signs]) = (&graph[product].op, &graph[product].operands[..]) else { return None };
    let (&[batch, length, pairs, 2], &[1, table_length, features, 2]) = (graph.shape(x), graph.shape(table))
    else {
        return None;
    };
    let fits = graph.shape(signs).ends_with(&[2, 4]) && graph[signs].numel() == 8 && features == 2 * pairs;
    if !fits || dim != 3 || graph.shape(terms) != [batch, length, features, 2] {
        return None;
    }
    let (signs, table) =
        (graph.reshape(signs, &[8]).ok()?, graph.reshape(table, &[1, table_length, pairs, 4]).ok()?);
    let [a, b] = [graph.narrow(x, 3, 0..1).ok()?, graph.narrow(x, 3, 1..2).ok()?];
    let mut term = |column: usize| {
        let mut signed = |side: Value, at: usize| {
            graph.narrow(signs, 0, at..at + 1).and_then(|sign| graph.binary(Binary::Mul, side, sign))
        };
        let (a, b) = (signed(a, column)?, signed(b, 4 + column)?);
        let (mixed, factor) = (graph.binary(Binary::Add, a, b)?, graph.narrow(table, 3, column..column + 1)?);
        graph.binary(Binary::Mul, mixed, factor)
    };
    let terms = [term(0).ok()?, term(1).ok()?, term(2).ok()?, term(3).ok()?];
    let sides = [
        graph.binary(Binary::Add, terms[0], terms[1]).ok()?,
        graph.binary(Binary::Add, terms[2], terms[3]).ok()?,
    ];
    let rotated = graph.concat(&sides, 3).ok()?;
    graph.reshape(rotated, &[batch, length, features, 1]).ok()
}

/// kiln's operator on `x`, if the tables have a row for each of its tokens.
fn rope(graph: &mut Graph, x: Value, tables: [Value; 2], pairing: Pairing) -> Option<Value> {
    let shape = graph[x].shape.clone();
    let rows = shape.last_chunk::<2>().map(|&[length, features]| [length, features / 2])?;
    let mut table =
        |table: Value| is_table(graph.shape(table), &rows).then(|| graph.reshape(table, &rows).ok())?;
    let operands = [table(tables[0])?, table(tables[1])?, graph.with_rank(x, 4).ok()?];
    let rotated = graph.call(&operands, Placement::New, move |tensors| {
        Ok(Rope::in_order(&tensors[2], &tensors[0], &tensors[1]).pairing(pairing))
    });
    graph.reshape(rotated.ok()?, &shape).ok()
}

/// Whether `table` is one matrix like the last of `like`.
fn is_table(table: &[usize], like: &[usize]) -> bool {
    table
        .split_last_chunk::<2>()
        .is_some_and(|(batch, matrix)| like.ends_with(matrix) && batch.iter().all(|&len| len == 1))
}

/// What `value` is, but for leading dimensions of one element.
fn unshaped(rewriter: &Rewriter, value: Value) -> Value {
    let source = rewriter.operand(value, |op| matches!(op, Op::Reshape));
    source
        .filter(|&source| rewriter.graph.shape(value).ends_with(rewriter.graph.shape(source)))
        .unwrap_or(value)
}

/// The two parts of a concatenation along the last dimension.
fn halves(rewriter: &Rewriter, value: Value) -> Option<[Value; 2]> {
    let node = &rewriter.graph[value];
    matches!(node.op, Op::Concat(dim) if dim + 1 == node.rank()).then(|| node.operands[..].try_into().ok())?
}

/// The tensor of whose pairs `a` and `b` are the first and the second sides.
fn sides_of(rewriter: &Rewriter, a: Value, b: Value) -> Option<(Value, Pairing)> {
    let side = |value: Value| {
        let node = &rewriter.graph[value];
        let (Op::Slice(slices), &[x]) = (&node.op, &node.operands[..]) else { return None };
        let (features, others) = slices.split_last()?;
        (rewriter.graph.shape(x) == [&node.shape[..others.len()], &[2 * features.len]].concat())
            .then_some((x, *features))
    };
    let ((x, first), (other, second)) = (side(a)?, side(b)?);
    let pairing = match (first, second) {
        (Slice { start: 0, step: 1, len }, Slice { start, step: 1, .. }) if start == len => Pairing::Halves,
        (Slice { start: 0, step: 2, .. }, Slice { start: 1, step: 2, .. }) => Pairing::Interleaved,
        _ => return None,
    };
    (x == other).then_some((x, pairing))
}
