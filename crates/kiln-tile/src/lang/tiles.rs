//! Loops whose turns are shared among the teams, and the extents that a cut makes.

use cubecl::{ir::Scope, prelude::*, unexpanded};

use super::{
    cut::{Cut, CutExpand},
    deferred::DeferredStore,
    emit::{Ix, scope, tick, within},
    extent::{ALIGNED, Extent, ExtentExpand},
    kernel::Kernel,
    steps::{Steps, StepsExpand},
};

/// One tile of a result.
#[derive(CubeType, Clone, Copy)]
pub struct At {
    /// The number of its matrix, counted over all dimensions but the last two. `load` and `store` use it.
    pub matrix: usize,
    /// Its rows.
    pub rows: Extent,
    /// Its columns: all of them, if the cut has no `cols`.
    pub cols: Extent,
}

/// This team's share of the tiles of some matrices.
pub struct Tiles(());

/// [`Tiles`] while a kernel expands.
#[derive(Clone, Copy)]
pub struct TilesExpand {
    pub(super) matrices: Ix,
    pub(super) lens: [Ix; 2],
}

opaque_type!([] Tiles => TilesExpand);

impl IntoMut for TilesExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl Iterator for Tiles {
    type Item = At;

    fn next(&mut self) -> Option<At> {
        unexpanded!()
    }
}

impl Iterable for TilesExpand {
    type Item = AtExpand;

    fn expand(self, outer: &Scope, body: &mut dyn FnMut(&Scope, AtExpand)) {
        within(outer, || {
            let (kernel, Self { matrices, lens: [rows, cols] }) = (Kernel::get(), self);
            let most = [kernel.sizes.rows, kernel.sizes.cols];
            let [(height, row_grain), (width, col_grain)] = kernel.lowering.tile(matrices, self.lens, most);
            let down = rows.div_ceil(height);
            let across = if most[1] == 0 { cols.min(1) } else { cols.div_ceil(width) };
            let extent = |number: Ix, side: Ix, size: usize, end: Ix, grain: usize| ExtentExpand {
                start: number * side,
                len: (end - number * side).min(side),
                size: Some(size),
                grain: 1 << grain.trailing_zeros(),
                matrix: Ix::ZERO,
                time: tick(),
            };
            let first_loop = kernel.first_loop.replace(Some(kernel.entry()));
            kernel.lowering.tasks(matrices * down * across, &mut |task| {
                // Lavapipe may run the body once more, with a task past the last.
                let (down, across) = (down.max(1), across.max(1));
                let (matrix, own) = (task / (down * across), task % (down * across));
                let [row, col] =
                    if most[1] == 0 { [own, Ix::ZERO] } else { kernel.lowering.place(own, down, across) };
                // Where rows take steps, the last may take the most, as under a causal mask. So those go first.
                let number = if kernel.sizes.depth > 0 { down - 1 - row } else { row };
                let rows = extent(number, height, most[0], rows, row_grain);
                let cols = match most[1] {
                    0 => ExtentExpand::whole(cols),
                    size => extent(col, width, size, cols, col_grain),
                };
                let outer = kernel.matrix.replace(matrix);
                body(scope(), AtExpand { matrix: matrix.expand(), rows, cols });
                DeferredStore::flush();
                kernel.matrix.set(outer);
            });
            kernel.first_loop.set(first_loop);
        });
    }

    fn expand_unroll(self, scope: &Scope, body: &mut dyn FnMut(&Scope, AtExpand)) {
        self.expand(scope, body);
    }
}

#[allow(unused_variables, reason = "only the expansions run")]
impl Cut {
    /// This team's tiles of `matrices` matrices of `rows` by `cols`. [`MapBlocks::tiles`](super::MapBlocks::tiles) gives
    /// those of a map.
    pub fn tiles(&self, matrices: usize, rows: usize, cols: usize) -> Tiles {
        unexpanded!()
    }

    /// The extents of `depth` indices that cover `0..end`.
    pub fn steps(&self, end: usize) -> Steps {
        unexpanded!()
    }

    /// The extents of one index that cover `0..end`, for an outer loop of a long sum.
    pub fn single_steps(&self, end: usize) -> Steps {
        unexpanded!()
    }

    /// The extent `0..len`, cut off at `size`, which is known at compile time. It suits the features of a head.
    pub fn first(&self, size: usize, len: usize) -> Extent {
        unexpanded!()
    }
}

#[doc(hidden)]
impl CutExpand {
    pub fn __expand_tiles_method(
        &self,
        scope: &Scope,
        matrices: NativeExpand<usize>,
        rows: NativeExpand<usize>,
        cols: NativeExpand<usize>,
    ) -> TilesExpand {
        within(scope, || TilesExpand { matrices: matrices.into(), lens: [rows.into(), cols.into()] })
    }

    pub fn __expand_steps_method(&self, scope: &Scope, end: NativeExpand<usize>) -> StepsExpand {
        let depth = self.sizes.depth;
        assert!(depth > 0, "`cut.steps` needs the length of a step; give each entry of `cuts!` a `depth`");
        StepsExpand { depth, ..self.__expand_single_steps_method(scope, end) }
    }

    pub fn __expand_single_steps_method(&self, scope: &Scope, end: NativeExpand<usize>) -> StepsExpand {
        within(scope, || StepsExpand {
            origin: Ix::ZERO,
            first: Ix::ZERO,
            end: end.into(),
            depth: 1,
            matrices: None,
        })
    }

    pub fn __expand_first_method(
        &self,
        scope: &Scope,
        size: usize,
        len: NativeExpand<usize>,
    ) -> ExtentExpand {
        within(scope, || ExtentExpand::within(Ix::ZERO, size.max(1), Ix::from(len).min(size), ALIGNED))
    }
}
