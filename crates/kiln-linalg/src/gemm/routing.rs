//! The rows of a GEMM whose matrices are experts, sorted by expert on the device.
//!
//! A *pair* is a token and one of its experts, and so a row of the result. Each expert's pairs fill *blocks* of one height,
//! in their order; its last block may be short. To the kernels a block is a matrix of a batch, whose rows are *slots*.
//!
//! No atomics are needed: a task counts one expert's pairs in one chunk, and a second kernel then places them.

use cubecl::{intrinsic, prelude::*};
use kiln_launch::{DType, DeviceKind, IndexFault, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    elementwise::{copy_piece, piece, pieces},
    spread::{Spread, in_bounds, share},
};

/// On a GPU, the most chunks, and the fewest pairs in one.
const MAX_CHUNKS: usize = 32;
const LEAST_CHUNK: usize = 64;

/// The choice of experts, on the host.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    /// The expert of each pair.
    pub experts: Tensor,
    pub count: usize,
    /// The sorted pairs, once they are queued.
    pub table: Option<Table>,
}

/// A list of `i32`: the number of blocks, the expert and the rows of each block, the first slot and the pairs of each expert,
/// and the pair in each slot.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    words: Tensor,
    pub height: usize,
    /// The most blocks that there can be.
    pub blocks: usize,
}

impl Choice {
    /// Queues the sort into blocks of `height`.
    pub fn sorted(&self, launch: &mut Launch, height: usize) -> Result<Self> {
        let (pairs, count) = (self.experts.numel(), self.count);
        let blocks = pairs.min(count + pairs / height);
        let chunks = match launch.device().kind {
            DeviceKind::Cpu(_) => 1,
            DeviceKind::Gpu(_) => pairs.div_ceil(LEAST_CHUNK).min(MAX_CHUNKS),
        };
        let words = launch.temporary(&[1 + 2 * (blocks + count) + blocks * height], DType::I32)?;
        launch.scope(|launch| {
            let experts = match self.experts.reshape([pairs]) {
                Ok(list) => list,
                Err(_) => {
                    kiln_array::Cast::dense(launch, &self.experts, self.experts.dtype())?.reshape([pairs])?
                }
            };
            let (counts, fault) =
                (launch.temporary(&[count * chunks], DType::I32)?, launch.index_fault("experts", count)?);
            let spread = Spread::tasks(launch, count * chunks, count * pairs, 1)?;
            let (list, elem) = (launch.rows(&experts).scalar(), launch.elem(&experts)?);
            let (written, read) = (launch.rows_mut(&counts)?.scalar(), launch.rows(&counts).scalar());
            // SAFETY: `fault` keeps each expert below `count`, and so the table has room for all their blocks.
            unsafe {
                launch!(
                    launch,
                    count_kernel::launch_unchecked,
                    list.clone(),
                    written,
                    fault.clone(),
                    count,
                    chunks,
                    spread,
                    elem
                );
                let table = launch.rows_mut(&words)?.scalar();
                launch!(
                    launch,
                    place_kernel::launch_unchecked,
                    list,
                    read,
                    table,
                    fault,
                    count,
                    chunks,
                    height,
                    blocks,
                    spread,
                    elem
                );
            }
            Ok(())
        })?;
        Ok(Self { table: Some(Table { words, height, blocks }), ..self.clone() })
    }

    /// Queues a copy of `rows`, which has one for each pair, as [block, slot, column]. Empty slots get zeros.
    pub fn gather(&self, launch: &mut Launch, rows: &Tensor) -> Result<Tensor> {
        let (blocks, height) = self.table.as_ref().map_or((0, 0), |table| (table.blocks, table.height));
        let sorted = launch.temporary(&[blocks, height, rows.shape()[rows.rank() - 1]], rows.dtype())?;
        launch.scope(|launch| {
            let plan = Spread::plan(sorted.numel(), launch.device().lanes_of(rows.dtype()), launch.device());
            launch.replan(&plan)?;
            let (from, to, routing) =
                (launch.rows(rows), launch.rows_mut(&sorted)?, routing(launch, Some(self)));
            // SAFETY: the table has these blocks, and its pairs are rows.
            unsafe {
                launch!(
                    launch,
                    gather_kernel::launch_unchecked,
                    plan.lanes,
                    from,
                    to,
                    routing,
                    blocks,
                    height,
                    plan.variant,
                    launch.elem(rows)?
                );
            }
            Ok(())
        })?;
        Ok(sorted)
    }
}

/// The launch argument of the rows of a GEMM that has this choice, or none.
pub(crate) fn routing(launch: &Launch, choice: Option<&Choice>) -> RoutingLaunch {
    let routes = |choice: &Choice| {
        let Table { words, height, blocks } = choice.table.as_ref()?;
        let experts_at = 1 + 2 * blocks;
        Some(RoutesLaunch::new(
            launch.rows_of(words, 1).scalar(),
            *height,
            experts_at,
            experts_at + 2 * choice.count,
        ))
    };
    RoutingLaunch::new(choice.and_then(routes).into())
}

#[cube]
fn word(list: &View<i32>, at: usize) -> usize {
    list.get::<i32>(list.start(0usize), in_bounds(at, list.len)) as usize
}

#[cube]
fn put(list: &mut ViewMut<i32>, at: usize, value: usize) {
    let start = list.start(0usize);
    list.set::<i32>(start, at, value as i32);
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn count_kernel<I: Numeric>(
    experts: &View<I>,
    counts: &mut ViewMut<i32>,
    fault: &mut IndexFault,
    count: usize,
    chunks: usize,
    #[comptime] spread: Spread,
    #[define(I)] _elem: ElemType,
) {
    let (tasks, chunk, start) =
        (share(count * chunks, spread), experts.len.div_ceil(chunks), experts.start(0usize));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (expert, first) = (task / chunks, task % chunks * chunk);
        let mut own = 0usize;
        for pair in first..min(first + chunk, experts.len) {
            own += usize::cast_from(
                fault.checked::<I>(experts.get::<I>(start, in_bounds(pair, experts.len)), pair) == expert,
            );
        }
        put(counts, task, own);
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn place_kernel<I: Numeric>(
    experts: &View<I>,
    counts: &View<i32>,
    table: &mut ViewMut<i32>,
    fault: &mut IndexFault,
    count: usize,
    chunks: usize,
    height: usize,
    blocks: usize,
    #[comptime] spread: Spread,
    #[define(I)] _elem: ElemType,
) {
    let (tasks, chunk, start) =
        (share(count * chunks, spread), experts.len.div_ceil(chunks), experts.start(0usize));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (expert, number) = (task / chunks, task % chunks);
        let (pairs, is_last) = (total(counts, expert * chunks, chunks), expert + 1 == count);
        let mut first_block = 0usize;
        for other in 0..select(pairs > 0 || is_last, expert, 0usize) {
            let theirs = total(counts, other * chunks, chunks);
            if theirs > 0 {
                first_block += theirs.div_ceil(height);
            }
        }
        if number == 0 {
            for block in 0..pairs.div_ceil(height) {
                put(table, 1 + 2 * (first_block + block), expert);
                put(table, 2 + 2 * (first_block + block), min(height, pairs - block * height));
            }
            put(table, 1 + 2 * (blocks + expert), first_block * height);
            put(table, 2 + 2 * (blocks + expert), pairs);
            if is_last {
                put(table, 0usize, first_block + pairs.div_ceil(height));
            }
        }
        let mut at = 1 + 2 * (blocks + count) + first_block * height + total(counts, expert * chunks, number);
        for pair in number * chunk..select(pairs > 0, min(number * chunk + chunk, experts.len), 0usize) {
            if fault.checked::<I>(experts.get::<I>(start, in_bounds(pair, experts.len)), pair) == expert {
                put(table, at, pair);
                at += 1;
            }
        }
    }
}

#[cube]
fn total(counts: &View<i32>, first: usize, len: usize) -> usize {
    let mut sum = 0usize;
    for at in first..first + len {
        sum += word(counts, at);
    }
    sum
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn gather_kernel<E: Numeric, N: Size>(
    rows: &View<E>,
    sorted: &mut ViewMut<E>,
    routing: &Routing,
    blocks: usize,
    height: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let items = pieces::<N>(blocks * height, rows.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, rows.len, spread);
        let block = piece.row / height;
        if block < routing.batch(blocks) && routing.has(block, piece.row % height) {
            copy_piece::<E, E, N>(rows, rows.start(routing.row(piece.row)), sorted, &piece);
        } else {
            let to = sorted.start(piece.row);
            for col in range_stepped(piece.start, piece.end, N::value()) {
                sorted.store::<f32, N>(to, col, Vector::new(0.0f32));
            }
        }
    }
}

/// A [`Table`], and where its last two parts start.
#[derive(CubeType, CubeLaunch)]
pub struct Routes {
    words: View<i32>,
    height: usize,
    experts_at: usize,
    pairs_at: usize,
}

/// Where the rows of a batch come from and go. Without experts it leaves no code.
#[derive(CubeType, CubeLaunch)]
pub struct Routing {
    routes: ComptimeOption<Routes>,
}

#[cube]
impl Routing {
    /// The number of blocks, which is at most `batch`.
    pub fn batch(&self, batch: usize) -> usize {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => word(&routes.words, 0usize),
            ComptimeOption::None => batch,
        }
    }

    /// The matrix of B that a block takes.
    pub fn matrix(&self, block: usize) -> usize {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => word(&routes.words, 1 + 2 * in_bounds(block, self.batch(0usize))),
            ComptimeOption::None => block,
        }
    }

    /// The same, where B has only one matrix unless they are experts.
    pub fn expert(&self, block: usize) -> usize {
        if self.is_routed() { self.matrix(block) } else { 0usize.runtime() }
    }

    pub fn is_routed(&self) -> comptime_type!(bool) {
        intrinsic!(|_| matches!(self.routes, ComptimeOptionExpand::Some(_)))
    }

    /// Whether a block has the row of this number, which is below the greatest height.
    pub fn has(&self, block: usize, row: usize) -> bool {
        if self.is_routed() { row < self.height(block, 0usize) } else { true.runtime() }
    }

    /// The rows of a block, which are at most `m`.
    pub fn height(&self, block: usize, m: usize) -> usize {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => word(&routes.words, 2 + 2 * in_bounds(block, self.batch(0usize))),
            ComptimeOption::None => m,
        }
    }

    /// The row of A and of the result that a slot has. It is below the height of its block.
    pub fn row(&self, slot: usize) -> usize {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => word(&routes.words, routes.pairs_at + slot),
            ComptimeOption::None => slot,
        }
    }

    /// The expert of a slot, or else zero.
    pub fn expert_of(&self, slot: usize) -> usize {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => self.matrix(slot / routes.height),
            ComptimeOption::None => 0usize.runtime(),
        }
    }

    /// The first slot of an expert, and the one after its last.
    pub fn slots(&self, expert: usize) -> (usize, usize) {
        #[comptime]
        match &self.routes {
            ComptimeOption::Some(routes) => {
                let first = word(&routes.words, routes.experts_at + 2 * expert);
                (first, first + word(&routes.words, routes.experts_at + 2 * expert + 1))
            }
            ComptimeOption::None => (expert, expert),
        }
    }
}
