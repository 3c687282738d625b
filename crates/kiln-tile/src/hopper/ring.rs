//! The ring of boxes between a producer and its consumers, and the way out for results.
//!
//! Steps are numbered through the whole kernel, and take the stages in turn. Each stage has two barriers:
//! *full* counts the bytes that TMA brings, and *empty* the warps that have finished with them, in every
//! cube of the cluster. Beside the ring a kernel has boxes of its own, behind one more barrier.

use cubecl::{intrinsic, prelude::*, seq};
use kiln_launch::{Grid, TileMap, TileMapMut, convert, tensor_map::Form};
use serde::{Deserialize, Serialize};

use super::{
    GROUP, SIDE,
    layout::{BOX_BYTES, sum_col, sum_row},
    wgmma::half_name,
};
use crate::{
    cuda::{asm, instruction, ptx, shared_address, statement, take_all_registers, words},
    plane::{self, WARP},
    spread::Span,
    tile::{
        copy_out, expect, init_barrier, position, show_to_tma, starts_inside, tma_load, tma_store, wait_for,
    },
};

const BOX: usize = SIDE * SIDE;

/// How a cube is divided, and what its shared memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Staging {
    /// The number of consumers.
    pub consumers: usize,
    /// The number of cubes that share [broadcast](Ring::broadcast) boxes.
    pub cluster: usize,
    /// The number of stages.
    pub stages: usize,
    /// The boxes in a stage.
    pub stage_boxes: usize,
    /// The number of the kernel's own boxes.
    pub own_boxes: usize,
}

impl Staging {
    /// The number of the first of the kernel's own boxes, which follow the stages.
    pub fn own_start(&self) -> usize {
        self.stages * self.stage_boxes
    }

    /// The grid of this many clusters.
    pub fn grid(&self, clusters: usize) -> Grid {
        let groups = self.consumers + 1;
        Grid { cubes: clusters * self.cluster, units: groups * GROUP }
    }
}

/// A cube's boxes and barriers.
#[derive(CubeType)]
pub struct Ring<E: Numeric> {
    boxes: Shared<[E]>,
    /// The address of the first box.
    pub(super) base: u32,
    barriers: u32,
    /// This unit's consumer. The producer's group has the number past the last.
    pub consumer: usize,
    #[cube(comptime)]
    pub staging: Staging,
}

#[cube]
impl<E: Numeric> Ring<E> {
    /// Sets up the barriers. Every unit must call it, and [`close`](Self::close) too.
    ///
    /// # Safety
    ///
    /// The ring's methods and `wgmma` work on raw addresses in shared memory, which nothing checks. Every box and operand that
    /// they are given must lie within `staging`.
    pub unsafe fn new(#[comptime] staging: Staging) -> Ring<E> {
        // `setmaxnreg` shares out the registers that the kernel starts with, so their number must be stated.
        take_all_registers();
        let count = comptime!(staging.own_start() + staging.own_boxes);
        let boxes = Shared::<[E]>::new_aligned_slice(comptime!(count * BOX), 1024usize);
        let count = comptime!(2 * staging.stages + 1);
        let base = shared_address::<E>(&boxes);
        let barriers = shared_address::<u64>(&Shared::<[u64]>::new_slice(count));
        // This shows the compiler that a warp agrees on it, so that it keeps descriptors in one place.
        let consumer = plane::first(UNIT_POS / GROUP as u32) as usize;
        if (UNIT_POS as usize) < count {
            let warps = comptime!((staging.cluster * staging.consumers * GROUP / WARP) as u32);
            let arrivals = select(UNIT_POS.is_multiple_of(2), 1u32, warps);
            init_barrier(barriers + 8 * UNIT_POS, arrivals);
        }
        sync_cluster();
        Ring::<E> { boxes, base, barriers, consumer, staging }
    }

    /// Whether this unit is in the producer's group.
    pub fn produces(&self) -> bool {
        self.consumer == comptime!(self.staging.consumers)
    }

    /// Gives up the registers of the producer's group, and says whether this unit is the producer.
    pub fn become_producer(&self) -> bool {
        instruction("setmaxnreg.dec.sync.aligned.u32 40;");
        UNIT_POS.is_multiple_of(GROUP as u32)
    }

    /// Takes those registers.
    pub fn become_consumer(&self) {
        instruction("setmaxnreg.inc.sync.aligned.u32 232;");
    }

    /// This cube's place in its cluster.
    pub fn rank(&self) -> usize {
        CUBE_POS % comptime!(self.staging.cluster)
    }

    /// The number of the first box of `step`.
    pub fn stage(&self, step: u32) -> usize {
        step as usize % comptime!(self.staging.stages) * comptime!(self.staging.stage_boxes)
    }

    /// The producer waits until the stage of `step` is free. It must then load every box of it.
    pub fn acquire(&self, step: u32) {
        wait_for(self.full(step) + 8, self.parity(step) ^ 1);
        expect(self.full(step), comptime!(self.staging.stage_boxes * BOX_BYTES as usize));
    }

    /// Loads box number `index` of `step`.
    pub fn load(&mut self, step: u32, index: usize, map: &TileMap<E>, at: Sequence<i32>) {
        let (to, barrier) = (self.stage(step) + index, self.full(step));
        self.fill(to, barrier, map, at, 1usize);
    }

    /// Loads a box that the whole cluster wants. Its cubes take turns to bring it to all.
    pub fn broadcast(&mut self, step: u32, index: usize, map: &TileMap<E>, at: Sequence<i32>) {
        let (to, barrier, cluster) =
            (self.stage(step) + index, self.full(step), comptime!(self.staging.cluster));
        if index % cluster == self.rank() {
            self.fill(to, barrier, map, at, cluster);
        }
    }

    /// Loads the kernel's own box number `index`. The producer must load them all, in order and once.
    pub fn load_own(&mut self, #[comptime] index: usize, map: &TileMap<E>, at: Sequence<i32>) {
        let barrier = self.own_barrier();
        if comptime!(index == 0) {
            expect(barrier, comptime!(self.staging.own_boxes * BOX_BYTES as usize));
        }
        self.fill(comptime!(self.staging.own_start() + index).runtime(), barrier, map, at, 1usize);
    }

    /// A consumer waits for the boxes of `step`.
    pub fn wait(&self, step: u32) {
        wait_for(self.full(step), self.parity(step))
    }

    /// A consumer waits for the kernel's own boxes.
    pub fn wait_own(&self) {
        wait_for(self.own_barrier(), 0u32)
    }

    /// A consumer has finished with the boxes of `step`.
    pub fn release(&self, step: u32) {
        let cube = UNIT_POS % WARP as u32;
        if cube < comptime!(self.staging.cluster as u32) {
            let text = comptime! {
                ".reg .u32 there; mapa.shared::cluster.u32 there, %0, %1; \
                 mbarrier.arrive.shared::cluster.b64 _, [there];".to_string()
            };
            ptx(text, seq![self.full(step) + 8, cube]);
        }
    }

    /// Zeros the rows from `first` on of box number `to`, which has `form` and has arrived. All consumers must call it, and then
    /// [`publish`](Self::publish).
    pub fn clear_rows(&mut self, to: usize, first: usize, #[comptime] form: Form) {
        for at in
            range_stepped(first * SIDE + UNIT_POS as usize, BOX, comptime!(self.staging.consumers * GROUP))
        {
            self.boxes[to * BOX + position(at / SIDE, at % SIDE, form)] = E::from_int(0);
        }
    }

    /// Shows each consumer's writes to the `wgmma` of all.
    pub fn publish(&self) {
        show_to_tma();
        let consumers = comptime!(self.staging.consumers);
        ptx(comptime!(format!("bar.sync {}, {};", consumers + 1, consumers * GROUP)), Sequence::<u32>::new());
    }

    /// A consumer waits until it may write to a box that is not the one it last stored.
    pub fn reserve(&self) {
        instruction("cp.async.bulk.wait_group.read 1;");
        self.sync_consumer();
    }

    /// Writes the accumulators `index` and `index + 1` of this unit into box number `to`, which has `form`.
    pub fn put(&mut self, to: usize, index: usize, pair: Vector<f32, Const<2>>, #[comptime] form: Form) {
        let unit = UNIT_POS as usize % GROUP;
        let (row, col) = (sum_row(unit, index), sum_col(unit, index));
        if comptime!(!form.transposed) {
            let address = self.base + 2 * (to * BOX + position(row, col, form)) as u32;
            store_pair::<E>(address, pair.extract(0usize), pair.extract(1usize));
        } else {
            let pair = convert::<f32, E, Const<2>>(pair);
            #[unroll]
            for lane in 0..2usize {
                self.boxes[to * BOX + position(row, col + lane, form)] = pair.extract(lane);
            }
        }
    }

    /// A consumer starts to store its box number `from`.
    pub fn store(&self, from: usize, map: &mut TileMapMut<E>, at: Sequence<i32>) {
        let (unit, values) = (UNIT_POS as usize % GROUP, &self.boxes[from * BOX..from * BOX + BOX]);
        if comptime!(map.form.hardware) {
            show_to_tma();
            self.sync_consumer();
            if unit == 0 {
                if starts_inside(&at) {
                    tma_store::<E>(&*map, &at, self.base + from as u32 * BOX_BYTES);
                }
                instruction("cp.async.bulk.commit_group;");
            }
        } else {
            self.sync_consumer();
            let vectors = comptime!(BOX / map.form.lanes).runtime();
            copy_out::<E>(map, &at, values, Span { start: unit, end: vectors, step: GROUP.runtime() });
        }
    }

    /// Keeps this cube's memory until its stores, and the rest of its cluster, have finished with it.
    pub fn close(&self) {
        instruction("cp.async.bulk.wait_group 0;");
        if comptime!(self.staging.cluster > 1) {
            sync_cluster();
        }
    }

    fn sync_consumer(&self) {
        ptx(comptime!(format!("bar.sync %0, {GROUP};")), seq![self.consumer as u32 + 1]);
    }

    fn fill(
        &mut self,
        to: usize,
        barrier: u32,
        map: &TileMap<E>,
        at: Sequence<i32>,
        #[comptime] cubes: usize,
    ) {
        tma_load::<E>(map, &at, self.base + to as u32 * BOX_BYTES, barrier, cubes);
    }

    /// The address of the full barrier of `step`. The empty one follows it.
    fn full(&self, step: u32) -> u32 {
        self.barriers + step % comptime!(self.staging.stages as u32) * 16
    }

    fn parity(&self, step: u32) -> u32 {
        step / comptime!(self.staging.stages as u32) % 2
    }

    fn own_barrier(&self) -> u32 {
        self.barriers + comptime!(self.staging.stages as u32 * 16)
    }
}

#[cube]
fn sync_cluster() {
    instruction("barrier.cluster.arrive; barrier.cluster.wait;");
}

/// Rounds two values to `E`, and writes them to `address` as one word.
#[cube]
#[allow(unused_variables, clippy::extra_unused_type_parameters, reason = "only the expansion uses them")]
fn store_pair<E: Numeric>(address: u32, first: f32, second: f32) {
    intrinsic!(|scope| {
        let half = half_name(E::elem_type(scope));
        let text = format!(".reg .b32 pair; cvt.rn.{half}x2.f32 pair, %2, %1; st.shared.b32 [%0], pair;");
        let read = [words(0..1), [1, 2].map(|index| format!(r#""f"(${index})"#)).into()].concat();
        let operands = vec![address.read_value(scope), first.read_value(scope), second.read_value(scope)];
        statement(scope, asm(&text, &[], &read), operands)
    })
}
