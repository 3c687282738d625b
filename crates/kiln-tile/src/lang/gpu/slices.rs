//! Changing the layout of a block: it passes through shared memory, a slice at a time.

use super::{
    Cube, opaque,
    shared::{Axis, Form, Role, Slab},
};
use crate::lang::{
    emit::{Cond, Ix, stepped, sync},
    extent::Shape,
    kernel::Kernel,
    lanes::Lanes,
    lowering::{Lowering, Point, Storage},
    node::Node,
};

/// The most values in the slices that common buffers hold at once.
const COMMON_VALUES: usize = 1024;

impl Cube {
    /// [`Lowering::cells`], in another layout than the blocks have.
    pub(super) fn cells_by_slices(
        &self,
        nodes: &[&'static Node],
        width: usize,
        visit: &mut dyn FnMut(Point, &[Lanes]),
    ) {
        let [rows, cols] = nodes[0].shape.lens();
        let storages: Vec<_> = nodes.iter().map(|node| node.force()).collect();
        let (axis, slabs) = self.slabs_in_spent_ring(nodes, width).unwrap_or_else(|| {
            let (axis, sides) = self.slicing(nodes[0].shape, width, COMMON_VALUES / nodes.len());
            let slab = |at: usize| self.common_slab(Role::Slice(at), nodes[at].elem, sides, false);
            (axis, (0..nodes.len()).map(slab).collect())
        });
        let sides = slabs[0].form.sides;
        let in_row = sides[1] / width;
        stepped(0, axis.of([rows, cols]), axis.of(sides), |first| {
            sync();
            storages
                .iter()
                .zip(&slabs)
                .for_each(|(&from, slab)| self.write_slice(slab, from, axis, first, None));
            sync();
            stepped(Ix::unit(), opaque(sides[0] * in_row), self.layout.units, |at| {
                let own = [at / in_row, at % in_row * width];
                let [row, col] = axis.shift(own, first);
                (row.lt(rows) & col.lt(cols)).then(|| {
                    let values: Vec<_> = slabs.iter().map(|slab| slab.read(own, width)).collect();
                    visit(Point::new(row, col, width), &values);
                });
            });
        });
    }

    /// Slabs for `nodes` in the ring of a loop that has ended. They are larger than common ones, and take no more memory.
    fn slabs_in_spent_ring(&self, nodes: &[&Node], width: usize) -> Option<(Axis, Vec<Slab>)> {
        let (memory, bytes) = self.spent.get().filter(|_| Kernel::get().innermost_loop().is_none())?;
        let each = bytes / size_of::<f32>() / nodes.len();
        let (axis, sides) = self.slicing(nodes[0].shape, width, each / 4 * 3);
        let form = |node: &Node| Form::padded(node.elem, sides, false);
        let stride = form(nodes[0]).stride();
        let slab = |(at, node): (usize, &&Node)| Slab {
            memory: memory.reinterpret(node.elem, 1, nodes.len() * stride),
            start: (at * stride).into(),
            form: form(node),
        };
        (stride <= each && each * nodes.len() >= COMMON_VALUES)
            .then(|| (axis, nodes.iter().enumerate().map(slab).collect()))
    }

    /// How to cut a block of `shape` into slices of at most `values`: the axis that is sliced, and a slice's sides.
    fn slicing(&self, shape: Shape, width: usize, values: usize) -> (Axis, [usize; 2]) {
        let [rows, cols] = shape.sizes("a block that changes its layout");
        let cols = cols.next_multiple_of(width.max(self.layout.lanes));
        match values / cols {
            0 => (Axis::Cols, [rows, (values / rows / width).max(1) * width]),
            most => (Axis::Rows, [rows.min(1 << most.ilog2()), cols]),
        }
    }

    pub(super) fn transpose_by_slices(&self, to: Storage, from: Storage) {
        let (axis, sides) = self.slicing(from.shape, 1, COMMON_VALUES);
        let slab = self.common_slab(Role::Slice(0), from.elem, sides, false);
        stepped(0, axis.of(from.shape.lens()), axis.of(sides), |first| {
            sync();
            self.write_slice(&slab, from, axis, first, None);
            sync();
            self.sweep(to.shape, &mut |point| {
                let old = self.read(to, point);
                let lane = |lane: usize| {
                    let at = axis.shift([point.col + lane, point.row], Ix::ZERO - first);
                    let inside = at[0].lt(sides[0]) & at[1].lt(sides[1]);
                    slab.read(at.map(|at| inside.select(at, 0)), 1).or(inside, old.lane(lane))
                };
                self.write(to, point, Lanes::join(&(0..point.width).map(lane).collect::<Vec<_>>()));
            });
        });
    }

    /// Writes the slice of `from` that starts at `first` along `axis` to `slab`, which is not transposed. With an `end`, the
    /// elements from there on along that axis are zero.
    pub(super) fn write_slice(&self, slab: &Slab, from: Storage, axis: Axis, first: Ix, end: Option<Ix>) {
        let (layout, sides, covered) = (self.layout, slab.form.sides, self.layout.covered(from.shape));
        let (own, zero) = (|at: [Ix; 2]| axis.shift(at, Ix::ZERO - first), Lanes::zeros(from.elem, 1));
        let inside = |dim: usize, at: [Ix; 2]| match dim != axis as usize && covered[dim] <= sides[dim] {
            true => Cond::Known(true),
            false => own(at)[dim].lt(sides[dim]),
        };
        let mut write = |point: Point| {
            inside(1, [point.row, point.col]).then(|| {
                let values = self.read(from, point);
                let values = match (end, axis) {
                    (None, _) => values,
                    (Some(end), Axis::Rows) => values.or(point.row.lt(end), zero.splat(point.width)),
                    (Some(end), Axis::Cols) => values.first(end.saturating_sub(point.col), zero),
                };
                slab.memory.store(slab.place(own([point.row, point.col])), values.convert(slab.form.elem));
            });
        };
        for slot in 0..layout.own_rows(from.shape) {
            let row = from.shape.rows.map_or(Ix::ZERO, |_| layout.row(slot));
            (layout.is_first_holder(from.shape) & inside(0, [row, Ix::ZERO]))
                .then(|| layout.sweep_row(from.shape, slot, &mut write));
        }
    }
}
