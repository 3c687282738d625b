//! A copy in which each dimension's indices are mirrored, clamped or wrapped around.
//!
//! A piece's source row is worked out once. Along a row, a vector that meets no border is one load.

use cubecl::prelude::*;
use kiln_launch::{Launch, Layout, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    cpu::{Cache, prefetch},
    elementwise::{copy_piece, piece, pieces, row_count},
    spread::Spread,
};

/// The bytes that a core asks for ahead of each read.
const AHEAD: usize = 4096;

/// Where an index of the result leads, along one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    Same,
    Reverse,
    Reflect,
    Replicate,
    Circular,
}

/// The source of index `at`, among `len` that start at index `before`. A border is no wider than those, or for `Reflect`
/// narrower.
#[cube]
fn source(at: usize, before: usize, len: usize, #[comptime] rule: Rule) -> usize {
    let last = len - 1;
    if comptime!(rule == Rule::Same) {
        at
    } else if comptime!(rule == Rule::Reverse) {
        last - at
    } else if comptime!(rule == Rule::Reflect) {
        let distance = max(at, before) - min(at, before);
        min(distance, 2 * last - distance)
    } else if comptime!(rule == Rule::Replicate) {
        min(max(at, before) - before, last)
    } else {
        (at + len - before) % len
    }
}

/// For each element of a result of `shape`, the row-major position of its source in `x`. `rules` has each dimension's,
/// and the width of its first border.
pub(crate) fn sources(x: &Tensor, shape: &[usize], rules: &[(Rule, usize)]) -> Result<Vec<usize>> {
    let (layout, mut positions) = (Layout::contiguous(x.shape())?, vec![0]);
    for (dim, &(rule, before)) in rules.iter().enumerate() {
        let len = x.shape()[dim] as isize;
        let own = |at: usize| {
            let at = at as isize - before as isize;
            let index = match rule {
                Rule::Same => at,
                Rule::Reverse => len - 1 - at,
                Rule::Reflect if at >= len => 2 * (len - 1) - at,
                Rule::Reflect => at.abs(),
                Rule::Replicate => at.clamp(0, len - 1),
                Rule::Circular => at.rem_euclid(len),
            };
            index as usize * layout.strides()[dim]
        };
        positions =
            positions.iter().flat_map(|start| (0..shape[dim]).map(move |at| start + own(at))).collect();
    }
    Ok(positions)
}

/// Queues the copy of `x` into `out`, by the `rules` of [`sources`].
pub(crate) fn remap(launch: &mut Launch, x: &Tensor, out: &Tensor, rules: &[(Rule, usize)]) -> Result<()> {
    // The last dimensions that stay as they are make one row, if the strides allow.
    let kept = rules.iter().rposition(|(rule, _)| *rule != Rule::Same).map_or(0, |dim| dim + 1);
    let width: usize = x.shape()[kept..].iter().product();
    let merged = |tensor: &Tensor| {
        tensor.reshape([&tensor.shape()[..kept], &[width][..usize::from(width > 1 || kept == 0)]].concat())
    };
    let (x, out) = merged(x).and_then(|x| Ok((x, merged(out)?))).unwrap_or((x.clone(), out.clone()));
    let rule = |dim: usize| rules.get(dim).copied().unwrap_or((Rule::Same, 0));
    let dim = |dim: usize| DimLaunch::new(out.shape()[dim], x.shape()[dim], rule(dim).1, rule(dim).0);
    let (last, plan) = (x.rank() - 1, Spread::plan(out.numel(), launch.device().lanes(), launch.device()));
    let first = (0..last).find(|&dim| rule(dim).0 != Rule::Same).unwrap_or(last);
    launch.replan(&plan)?;
    // SAFETY: each rule gives an index of `x`, as the borders have been checked.
    unsafe {
        launch!(
            launch,
            remap_kernel::launch_unchecked,
            plan.lanes,
            if rule(last).0 == Rule::Same { launch.rows(&x) } else { launch.rows(&x).scalar() },
            launch.rows_mut(&out)?,
            (first..last).rev().map(dim).collect(),
            dim(last),
            row_count(&out),
            plan.variant,
            launch.elem(&x)?,
        );
    }
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
struct Dim {
    out_len: usize,
    len: usize,
    before: usize,
    #[cube(comptime)]
    rule: Rule,
}

/// `outer` has the dimensions from the last but one back to the first with a rule. If the rows are reversed, the last is
/// made first, so that the reads go up through memory, as a processor foresees.
#[cube(launch_unchecked, address_type = "dynamic")]
fn remap_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    out: &mut ViewMut<E>,
    outer: &Sequence<Dim>,
    last: &Dim,
    rows: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let (items, lanes, rule) = (pieces::<N>(rows, out.len, spread), N::value(), comptime!(last.rule));
    for item in range_stepped(items.start, items.end, items.step) {
        let mut piece = piece::<N>(item, out.len, spread);
        let dims = outer.len();
        if comptime!(dims > 0) {
            let dim = &outer[0usize];
            if comptime!(dim.rule == Rule::Reverse) {
                piece.row = rows - 1 - piece.row;
            }
        }
        let (mut rest, mut row, mut below) = (piece.row, 0usize.runtime(), 1usize.runtime());
        #[unroll]
        for number in 0..outer.len() {
            let dim = &outer[number];
            row += source(rest % dim.out_len, dim.before, dim.len, dim.rule) * below;
            rest /= dim.out_len;
            below *= dim.len;
        }
        let from = x.start(row + rest * below);
        if comptime!(rule == Rule::Same) {
            copy_piece::<E, E, N>(x, from, out, &piece);
        } else {
            let to = out.start(piece.row);
            for col in range_stepped(piece.start, piece.end, lanes) {
                if comptime!(rule != Rule::Reverse) {
                    let size = E::size();
                    prefetch::<E>(
                        x.buffer(),
                        (from + col) * size + AHEAD,
                        comptime!(lanes * size),
                        Cache::Once,
                    );
                }
                let mut values = Vector::<E, N>::new(E::from_int(0));
                if col >= last.before && col + lanes <= last.before + x.len {
                    let first = if comptime!(rule == Rule::Reverse) {
                        x.len - lanes - col
                    } else {
                        col - last.before
                    };
                    #[unroll]
                    for lane in 0..lanes {
                        let place = comptime!(if rule == Rule::Reverse { lanes - 1 - lane } else { lane });
                        values.insert(place, x.get::<E>(from, first + lane));
                    }
                } else {
                    #[unroll]
                    for lane in 0..lanes {
                        values.insert(
                            lane,
                            x.get::<E>(from, source(min(col + lane, out.len - 1), last.before, x.len, rule)),
                        );
                    }
                }
                out.store::<E, N>(to, col, values);
            }
        }
    }
}
