//! Reducing the rows of a block: first in each unit, then by shuffles, and then through shared memory.

use super::{Cube, layout::SQUARE, opaque, shared::Role};
use crate::{
    lang::{
        emit::{Ix, stepped, sync},
        lanes::{F32, Lanes},
        lowering::{Point, Storage},
        memory::{Local, Total},
        node::Node,
    },
    math::Fold,
    plane::WARP,
    sum::RUN,
};

impl Cube {
    /// [`Lowering::reduce`](crate::lang::lowering::Lowering::reduce).
    pub(super) fn reduce_rows(
        &self,
        nodes: &[(&'static Node, Storage)],
        fold: Fold,
        visit: &dyn Fn(Point, Lanes),
    ) {
        let (operands, layout): (Vec<_>, _) = (nodes.iter().map(|&(node, _)| node).collect(), self.layout);
        let mut own = match layout.is_for_products && operands[0].shape.is_bounded() {
            true => self.fold_held(&operands, fold, visit),
            false => self.fold_swept(&operands, fold, visit),
        };
        self.across(fold, &mut own, layout.across);
        let first = Ix::unit() - layout.warp_corner()[1] / SQUARE * WARP;
        self.exchange(fold, &mut own, first, WARP, layout.warps_across);
        for (slot, values) in own.chunks(nodes.len()).enumerate() {
            nodes.iter().zip(values).for_each(|((_, to), &value)| to.memory.store(slot, value));
        }
    }

    /// The fold of this unit's elements in each of its rows, of each of `nodes` in turn.
    fn fold_swept(&self, nodes: &[&'static Node], fold: Fold, visit: &dyn Fn(Point, Lanes)) -> Vec<Lanes> {
        let (&Node { shape, elem, .. }, layout) = (nodes[0], self.layout);
        let (identity, cols) = (Lanes::identity(fold, elem, 1), shape.lens()[1]);
        let is_compensated = fold == Fold::Sum && elem == F32 && !shape.is_bounded();
        let own_row = |slot: usize| {
            let totals: Vec<_> =
                nodes.iter().map(|_| Total::new(fold, identity.splat(layout.lanes))).collect();
            layout.sweep_row(shape, slot, &mut |point| {
                let (values, count) =
                    (Node::all_at(nodes.iter().copied(), point), cols.saturating_sub(point.col));
                visit(point, values[0]);
                totals
                    .iter()
                    .zip(values)
                    .for_each(|(total, values)| total.add(values.first(count, identity)));
                if is_compensated {
                    let turn = point.col / layout.slot_sides()[1];
                    ((turn + 1) % RUN).is_zero().then(|| totals.iter().for_each(Total::carry));
                }
            });
            totals.into_iter().map(|total| total.finish(is_compensated))
        };
        (0..layout.own_rows(shape)).flat_map(own_row).collect()
    }

    /// The same in a loop of products, where few steps meet an edge. Those fold their values again, and the others test nothing.
    fn fold_held(&self, nodes: &[&'static Node], fold: Fold, visit: &dyn Fn(Point, Lanes)) -> Vec<Lanes> {
        let (&Node { shape, elem, .. }, layout) = (nodes[0], self.layout);
        let mut rows = vec![Vec::new(); layout.own_rows(shape) * nodes.len()];
        layout.sweep(shape, &mut |point| {
            let values = Node::all_at(nodes.iter().copied(), point);
            visit(point, values[0]);
            rows[point.slot[0] * nodes.len()..]
                .iter_mut()
                .zip(values)
                .for_each(|(row, values)| row.push(values));
        });
        let total = |row: &[Lanes], end: Option<Ix>| {
            let kept = |(slot, &values): (usize, &Lanes)| {
                let kept = |end: Ix| {
                    values.first(end.saturating_sub(layout.col(slot)), Lanes::identity(fold, elem, 1))
                };
                end.map_or(values, kept)
            };
            let pair = row.iter().enumerate().map(kept).reduce(|all, values| all.combine(fold, values));
            let pair = pair.expect("a row has a slot");
            pair.lane(0).combine(fold, pair.lane(1))
        };
        let (totals, cols): (Vec<_>, _) =
            (rows.iter().map(|row| Local::new(total(row, None))).collect(), shape.lens()[1]);
        cols.lt(layout.covered(shape)[1])
            .seldom(|| totals.iter().zip(&rows).for_each(|(own, row)| own.set(total(row, Some(cols)))));
        totals.into_iter().map(Local::get).collect()
    }

    /// Combines `own` among each run of `count` neighbouring units. All of them get the result.
    pub(super) fn across(&self, fold: Fold, own: &mut [Lanes], count: usize) {
        let by_shuffles = self.gpu.plane.map_or(1, |plane| plane.min.min(count));
        for value in own.iter_mut() {
            *value = (0..by_shuffles.ilog2())
                .fold(*value, |value, level| value.combine(fold, value.shuffle_xor(1 << level)));
        }
        self.exchange(fold, own, Ix::unit() / count * count, by_shuffles, count / by_shuffles);
    }

    /// Replaces `own` by its fold among `count` units, which lie `apart` from unit `first` on.
    fn exchange(&self, fold: Fold, own: &mut [Lanes], first: Ix, apart: usize, count: usize) {
        for value in own.iter_mut().filter(|_| count > 1) {
            let slots = self.common(Role::Exchange, value.elem, self.layout.units);
            sync();
            slots.store(Ix::unit(), *value);
            sync();
            let total = Local::new(Lanes::identity(fold, value.elem, 1));
            stepped(0, opaque(count * apart), apart, |at| {
                total.set(total.get().combine(fold, slots.load(first + at, 1)))
            });
            *value = total.get();
        }
    }
}
