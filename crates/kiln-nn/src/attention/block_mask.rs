//! Which squares of scores a mask leaves anything of. A kernel finds that out first, once for all the heads and sequences that
//! share the mask, and the forward kernels skip the rest.

use cubecl::prelude::*;
use kiln_launch::{DType, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    expr::Formula,
    math::{Fold, counting},
    team::{self, Team},
};

use super::{
    Attention, Problem,
    mask::{Sizes, is_hidden},
    mods::{BATCH, HEAD},
};

/// The least side of a square, and the most squares along a sequence. That keeps the flags of one mask within 16 MiB.
const SIDE: usize = 32;
const MAX_SQUARES: usize = 2048;

/// The most keys for which a launch costs more than it could save.
const FEW_KEYS: usize = 128;

/// Where the flag of each square is: they are [sequences, key heads, down, across], with one of either if they share the mask.
#[derive(CubeType, CubeLaunch)]
pub struct Squares {
    side: usize,
    sequences: usize,
    key_heads: usize,
    down: usize,
    across: usize,
}

#[derive(CubeType, CubeLaunch)]
pub struct BlockMask {
    flags: View<i32>,
    squares: Squares,
}

#[cube]
impl BlockMask {
    /// Whether one of the queries from `top` to `bottom` may see one of the keys from `first` up to `end`.
    pub fn is_live(
        &self,
        sequence: usize,
        key_head: usize,
        top: usize,
        bottom: usize,
        first: usize,
        end: usize,
    ) -> bool {
        let squares = &self.squares;
        let matrix = sequence % squares.sequences * squares.key_heads + key_head % squares.key_heads;
        let mut live = 0i32;
        for row in top / squares.side..bottom / squares.side + 1 {
            let start = self.flags.start(matrix * squares.down + row);
            for col in first / squares.side..end.div_ceil(squares.side) {
                live |= self.flags.get::<i32>(start, col);
            }
        }
        live != 0
    }
}

impl Attention {
    /// Queues the kernel that makes the block mask, if the problem [has one](Problem::skips).
    pub(super) fn block_mask(
        &self,
        launch: &mut Launch,
        problem: &Problem,
    ) -> Result<Option<BlockMaskLaunch>> {
        if !problem.skips() {
            return Ok(None);
        }
        let mask =
            self.mods.as_ref().map_or(Ok(None), |mods| mods.mask_alone())?.map(|mask| Formula::new([&mask]));
        let shape = problem.scores();
        let tensor = self.mask.as_ref().map(|mask| mask.broadcast_to(shape)).transpose()?;
        let differs = |dim: usize| {
            mask.as_ref().is_some_and(|mask| mask.depends_on(dim))
                || tensor.as_ref().is_some_and(|mask: &Tensor| mask.layout().strides()[dim] != 0)
        };
        let sequences = if differs(BATCH) || problem.ragged { shape[0] } else { 1 };
        let [key_heads, heads] =
            if differs(HEAD) { [shape[1] / problem.group, problem.group] } else { [1, 1] };
        let side = problem.queries.max(problem.keys).div_ceil(MAX_SQUARES).next_multiple_of(SIDE);
        let [down, across] = [problem.queries, problem.keys].map(|len| len.div_ceil(side));
        let squares = || SquaresLaunch::new(side, sequences, key_heads, down, across);
        let flags = launch.temporary(&[sequences * key_heads * down, across], DType::I32)?;
        let mut plan = Team::plans(flags.numel(), side * SIDE, launch.device()).swap_remove(0);
        plan.lanes = if plan.variant == Team::Core { plan.lanes } else { 1 };
        launch.scope(|launch| {
            launch.replan(&plan)?;
            let sizes = self.sizes_with(
                launch,
                &Problem { options: problem.options.hiding(), ..problem.clone() },
                mask.as_ref(),
                None,
            )?;
            // SAFETY: `flags` has the shape of `squares`, and the kernel stays inside the queries and keys of `sizes`.
            unsafe {
                let flags = launch.rows_mut_of(&flags, 1)?;
                launch!(
                    launch,
                    block_mask_kernel::launch_unchecked,
                    plan.lanes,
                    flags,
                    squares(),
                    sizes,
                    heads,
                    plan.variant
                );
            }
            Ok(())
        })?;
        Ok(Some(BlockMaskLaunch::new(launch.rows_of(&flags, 1), squares())))
    }
}

impl Problem {
    /// Whether the forward kernels get a block mask.
    fn skips(&self) -> bool {
        (self.masked || self.has_mask_mod) && self.keys > FEW_KEYS && self.output.numel() > 0
    }
}

/// A team takes a square, for `heads` query heads. Each member stops at the first row in which it sees a key.
#[cube(launch_unchecked, address_type = "dynamic")]
fn block_mask_kernel<N: Size>(
    flags: &mut ViewMut<i32>,
    squares: &Squares,
    sizes: &mut Sizes,
    heads: usize,
    #[comptime] team: Team,
) {
    let (side, matrices) = (squares.side, squares.sequences * squares.key_heads);
    let (tasks, cols) =
        (team::rows(matrices * squares.down * squares.across, team), team::columns::<N>(side, team));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (line, first) = (task / squares.across, task % squares.across * side);
        let (matrix, top) = (line / squares.down, line % squares.down * side);
        let key_head = matrix / squares.key_heads * (sizes.heads / sizes.group) + matrix % squares.key_heads;
        let rows = min(side, sizes.queries - top) * heads;
        let mut live = 0.0f32;
        let mut row = 0usize;
        while row < rows && live == 0.0f32 {
            let (head, position) = (key_head * sizes.group + row % heads, top + row / heads);
            let visible = sizes.visible(key_head, position, head * sizes.queries + position);
            let (yes, no) = (Vector::<f32, N>::new(1.0f32), Vector::<f32, N>::new(0.0f32));
            let mut seen = no;
            for key in range_stepped(first + cols.start, min(first + side, visible.seen), cols.step) {
                let counts = counting::<N>(key).less_than(&Vector::new(visible.seen as u32));
                let own = select_many(is_hidden::<N>(sizes.adjusted::<N>(no, &visible, key)), no, yes);
                seen = max(seen, select_many(counts, own, no));
            }
            live = kiln_tile::math::fold_lanes::<f32, N>(seen, Fold::Max);
            row += 1;
        }
        let live = team::reduce::<f32, Const<1>>(Vector::new(live), Fold::Max, team);
        if team::member(team) == 0 {
            flags.set::<f32>(flags.start(line), task % squares.across, live);
        }
    }
}
