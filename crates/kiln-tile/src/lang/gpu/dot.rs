//! A cube's product of two blocks: the choice of hardware, the operands' way through shared memory, and the FMA loop.

use cubecl::ir::ElemType;
use kiln_launch::MmaInput;

use super::{
    Cube,
    fragments::Grid,
    shared::{Axis, Purpose, Role, Slab},
};
use crate::{
    cuda::TURING,
    lang::{
        emit::{Ix, each, now, stepped, sync},
        extent::{ExtentExpand, Shape},
        kernel::Kernel,
        lowering::Storage,
        node::{Node, Op},
        variable::Variable,
    },
};

/// The K of a slice of an operand that has no room of its own, and what the K of every operand is padded to.
const SLICE: usize = 16;

/// What multiplies.
#[derive(Clone, Copy)]
enum Engine {
    Fma,
    /// NVIDIA's `mma` or `wgmma`, on a half type.
    Mma(ElemType),
    Fragments(Grid),
}

/// An operand, from K of `first` on.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Shared {
        slab: Slab,
        first: Ix,
        /// Whether it is from before the loop at hand, and so the same in each step.
        is_fixed: bool,
    },
    /// Only A, and only for `mma`. It is to be taken as zero from `end` on.
    Registers { storage: Storage, first: usize, end: Ix },
}

impl Operand {
    pub fn slab(self) -> (Slab, Ix) {
        let Self::Shared { slab, first, .. } = self else { unreachable!("only `mma` takes registers") };
        (slab, first)
    }
}

impl Cube {
    fn engine(&self, to: Shape, [a, b]: [&Node; 2]) -> Engine {
        let Some(input) = a.input.filter(|_| a.input == b.input) else { return Engine::Fma };
        let Some(fragment) = self.gpu.fragments[input as usize] else { return Engine::Fma };
        if self.gpu.capability >= Some(TURING) && matches!(input, MmaInput::F16 | MmaInput::BF16) {
            return Engine::Mma(input.elems()[0]);
        }
        let grid = self
            .gpu
            .plane
            .and_then(|plane| Grid::new(fragment, plane, self.layout.units, self.layout.covered(to)));
        grid.map_or(Engine::Fma, Engine::Fragments)
    }

    /// Adds the product of `operands` to `to`.
    pub(super) fn multiply(
        &self,
        to: Storage,
        operands: [&'static Node; 2],
        variable: Option<&'static Variable>,
    ) {
        assert!(
            self.layout.is_for_products,
            "`dot` needs a cut with a `depth`; give each entry of `cuts!` one"
        );
        let (engine, depth) = (self.engine(to.shape, operands), Node::depth(operands));
        let (grain, held) = match engine {
            Engine::Fma => (SLICE, to.elem),
            Engine::Mma(elem) => (SLICE, elem),
            Engine::Fragments(grid) => (grid.fragment.k_len.max(SLICE), grid.stored()),
        };
        let ([rows, cols], whole) =
            (self.layout.covered(to.shape), depth.size.unwrap_or(0).next_multiple_of(grain));
        let sides = |k: usize| [[rows, k], [k, cols.next_multiple_of(SLICE)]];
        let staged = [0, 1].map(|at| self.stage(operands[at], sides(whole)[at], Purpose::Operand));
        let is_in_registers = matches!(engine, Engine::Mma(_))
            && self.layout.warps_across == 1
            && staged[0].is_none()
            && operands[0].as_load().is_none();
        let before =
            Kernel::get().innermost_loop().map(|steps| steps.before.time).filter(|&before| before < now());
        let slice =
            if (staged[0].is_some() || is_in_registers) && staged[1].is_some() { whole } else { grain };
        // What was rounded to the type that it is held in is rounded on its way there.
        let unrounded = |node: &'static Node| match node.op {
            Op::Cast(elem, exact)
                if elem == held && exact.elem == node.elem && node.storage.get().is_none() =>
            {
                exact
            }
            _ => node,
        };
        let stored = [0, 1].map(|at| {
            (staged[at].is_none() && operands[at].as_load().is_none())
                .then(|| unrounded(operands[at]).force())
        });
        variable.inspect(|variable| variable.is_on_tensor_cores.set(!matches!(engine, Engine::Fma)));
        let fragments = if let Engine::Fragments(grid) = engine {
            Some(self.accumulators(grid, to, variable))
        } else {
            None
        };

        let step = |first: Ix| {
            let is_fixed = |at: usize| slice == whole && before > Some(operands[at].place.time);
            let mut sliced = [0, 1]
                .map(|at| staged[at].map(|slab| Operand::Shared { slab, first, is_fixed: is_fixed(at) }));
            if let (true, Some(storage), Ix::Known(first)) = (is_in_registers, stored[0], first) {
                sliced[0] = Some(Operand::Registers { storage, first, end: depth.len });
            }
            let is_copied = sliced.iter().any(Option::is_none);
            is_copied.then(sync);
            let [a, b] = [(0, Axis::Cols), (1, Axis::Rows)].map(|(at, axis)| {
                sliced[at].unwrap_or_else(|| {
                    let (node, sides) = (operands[at], sides(slice)[at]);
                    let slab = match (stored[at], node.as_load()) {
                        (Some(storage), _) => {
                            let slab = self.common_slab(Role::Slice(at), held, sides, false);
                            self.write_slice(&slab, storage, axis, first, Some(depth.len));
                            slab
                        }
                        (None, load) => {
                            let load = load.expect("what is not stored is a load");
                            let slab = self.common_slab(
                                Role::Slice(at),
                                load.source.memory.elem,
                                sides,
                                load.transposed,
                            );
                            self.transfer(load, slice_of(node.shape, axis, first, slice), slab).run();
                            slab
                        }
                    };
                    Operand::Shared { slab, first: Ix::ZERO, is_fixed: false }
                })
            });
            is_copied.then(sync);
            match (engine, &fragments) {
                (Engine::Mma(elem), _) => self.mma(to, elem, a, b.slab(), slice),
                (_, Some(fragments)) => fragments.multiply(a.slab(), b.slab(), slice),
                _ => self.fma(to, a.slab(), b.slab(), depth.len.saturating_sub(first).min(slice)),
            }
        };
        if is_in_registers || slice == whole {
            (0..whole).step_by(slice).for_each(|first| step(first.into()));
        } else {
            stepped(0, depth.len, slice, step);
        }
        fragments.inspect(|fragments| self.settle(fragments, variable));
    }

    /// Adds `len` steps of K by multiply-adds. A unit reads a value for each of its rows, and a vector for each of its slots
    /// in a row.
    fn fma(&self, to: Storage, (a, a_first): (Slab, Ix), (b, b_first): (Slab, Ix), len: Ix) {
        let (layout, [rows, cols]) = (self.layout, self.layout.slots(to.shape));
        each(len, |k| {
            let lhs = (0..rows)
                .map(|slot| a.read([layout.row(slot), a_first + k], 1).convert(to.elem).splat(layout.lanes));
            let rhs =
                (0..cols).map(|slot| b.read([b_first + k, layout.col(slot)], layout.lanes).convert(to.elem));
            let (lhs, rhs): (Vec<_>, Vec<_>) = (lhs.collect(), rhs.collect());
            for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
                let at = layout.register(to.shape, [row, col]);
                to.memory.store(at, lhs[row].fma(rhs[col], to.memory.load(at, layout.lanes)));
            }
        });
    }
}

/// The part of `shape` that has `len` from `first` on along `axis`.
fn slice_of(shape: Shape, axis: Axis, first: Ix, len: usize) -> Shape {
    let extents = [shape.rows, shape.cols];
    let part = axis.of(extents).map(|all| {
        ExtentExpand::within(all.start + first, len, all.end(), 1 << (all.grain | len).trailing_zeros())
    });
    let [rows, cols] = axis.with(extents, part);
    Shape { rows, cols }
}
