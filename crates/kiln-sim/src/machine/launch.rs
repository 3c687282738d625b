//! Runs a grid. Clusters start in a random order, as many at a time as there are multiprocessors for, and their warps
//! take random turns. A copy that an mbarrier tracks ends only when its cluster has nothing else to do.

use std::collections::BTreeSet;

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::{
    Cluster, LANES, Lanes, Memory, Place, Row, SharedAddress, Step, Traffic, WarpState,
    cluster::RESERVED_BYTES, place::unflatten, warp::Control,
};
use crate::{
    Fault, Gpu, Kernel,
    fault::{Result, ensure, fault},
    ptx::Preset,
};

/// The instructions after which a kernel is taken to hang, if no thread has stored, copied or exited.
const MAX_IDLE_INSTRUCTIONS: u64 = 1 << 28;

/// The arguments of `cuLaunchKernel`.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The blocks along each axis.
    pub grid: [u32; 3],
    /// The threads of a block along each axis.
    pub block: [u32; 3],
    /// The dynamic shared memory of a block.
    pub shared_bytes: usize,
    /// The bytes of each parameter.
    pub parameters: Vec<Vec<u8>>,
}

/// A cluster that has started.
struct Resident<'k> {
    cluster: Cluster<'k>,
    /// The warps that have not exited, each with its block's coordinates.
    warps: Vec<(Control, WarpState, [u32; 3])>,
}

impl Kernel {
    /// Runs it to its end. The order of all that happens depends on `seed` alone.
    pub fn run(
        &self,
        gpu: Gpu,
        launch: &Launch,
        memory: &mut Memory,
        seed: u64,
    ) -> std::result::Result<(), Fault> {
        self.run_counting(gpu, launch, memory, seed, None)
    }

    /// The same, adding to any `traffic`.
    pub fn run_counting(
        &self,
        gpu: Gpu,
        launch: &Launch,
        memory: &mut Memory,
        seed: u64,
        traffic: Option<&mut Traffic>,
    ) -> std::result::Result<(), Fault> {
        let outcome = self.check(gpu, launch).and_then(|()| self.execute(launch, memory, seed, traffic));
        memory.end_kernel();
        outcome.map_err(|fault| Fault { reason: format!("in {}, {}", self.name, fault.reason), ..*fault })
    }

    /// Refuses what the driver would.
    pub(crate) fn check(
        &self,
        gpu: Gpu,
        Launch { grid, block, shared_bytes, parameters }: &Launch,
    ) -> Result<()> {
        let fits = |sides: &[u32; 3], limits: [u32; 3]| {
            sides.iter().zip(limits).all(|(side, limit)| (1..=limit).contains(side))
        };
        let (cluster, shared_bytes) = (self.cluster_dim(), self.static_shared_bytes + shared_bytes);
        ensure!(
            self.capability <= gpu.capability,
            Invalid,
            "PTX for sm_{} on sm_{}",
            self.capability,
            gpu.capability
        );
        ensure!(fits(grid, Gpu::MAX_GRID), Invalid, "a grid of {grid:?}");
        let most_threads = self.max_threads.unwrap_or(u32::MAX).min(Gpu::MAX_THREADS);
        ensure!(
            fits(block, Gpu::MAX_BLOCK) && block.iter().product::<u32>() <= most_threads,
            Invalid,
            "a block of {block:?}"
        );
        ensure!(
            shared_bytes <= gpu.shared_bytes,
            Invalid,
            "{shared_bytes} bytes of shared memory, of {}",
            gpu.shared_bytes
        );
        let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
        ensure!(
            divides && cluster.iter().product::<u32>() <= Gpu::MAX_CLUSTER,
            Invalid,
            "clusters of {cluster:?} in a grid of {grid:?}"
        );
        let sizes = self.parameters.iter().map(ExactSizeIterator::len);
        ensure!(
            sizes.eq(parameters.iter().map(Vec::len)),
            Invalid,
            "the parameters have other sizes than the kernel's"
        );
        Ok(())
    }

    fn cluster_dim(&self) -> [u32; 3] {
        self.cluster.unwrap_or([1; 3])
    }

    fn execute(
        &self,
        launch: &Launch,
        memory: &mut Memory,
        seed: u64,
        mut traffic: Option<&mut Traffic>,
    ) -> Result<()> {
        let (rng, mut constants) = (&mut SmallRng::seed_from_u64(seed), self.constants.clone());
        for (range, bytes) in self.parameters.iter().zip(&launch.parameters) {
            constants[range.clone()].copy_from_slice(bytes);
        }
        let clusters = [0, 1, 2].map(|axis| launch.grid[axis] / self.cluster_dim()[axis]);
        let mut waiting = shuffled(clusters.iter().map(|&side| u64::from(side)).product(), rng);
        let room = (Gpu::MULTIPROCESSORS / self.cluster_dim().iter().product::<u32>() as usize).max(1);
        let (mut residents, mut spare_files, mut time, mut progress) = (Vec::new(), Vec::new(), 0, 0);
        loop {
            for index in waiting.by_ref().take(room - residents.len()) {
                residents.push(self.start(launch, unflatten(index, clusters), &mut spare_files));
            }
            if residents.is_empty() {
                return Ok(());
            }
            let chosen = rng.random_range(..residents.len());
            let Resident { cluster, warps } = &mut residents[chosen];
            let first = rng.random_range(..warps.len());
            let runnable =
                (first..warps.len()).chain(0..first).find(|&at| warps[at].0.can_run(cluster.wakeups));
            // A warp that spins must not hold a copy up for good.
            if (runnable.is_none() || rng.random_ratio(1, 1 << 12)) && cluster.finish_awaited(rng)? {
                continue;
            }
            let Some(at) = runnable.filter(|_| time - progress < MAX_IDLE_INSTRUCTIONS) else {
                let cause = if runnable.is_some() { "the kernel spins" } else { "no thread can go on" };
                return Err(fault!(Deadlock, "{cause}: {}", self.positions(&residents[chosen])));
            };
            let (control, warp, block) = &mut warps[at];
            let mut step = Step {
                warp,
                cluster,
                memory,
                constants: &constants,
                rng,
                lanes: Lanes::ALL,
                pc: 0,
                time,
                progress,
                traffic: traffic.as_deref_mut(),
            };
            control.take_turn(&mut step).map_err(|mut fault| {
                let (warp, line) = (step.warp.index, self.quote(step.pc as usize));
                fault.reason = format!("block {block:?}, warp {warp}, {line}: {}", fault.reason);
                fault
            })?;
            (time, progress) = (step.time, step.progress);
            if warp.live.0 == 0 {
                spare_files.push(warps.swap_remove(at).1.registers);
            }
            if warps.is_empty() {
                residents.swap_remove(chosen);
            }
        }
    }

    fn start(&self, launch: &Launch, position: [u32; 3], spare_files: &mut Vec<Vec<Row>>) -> Resident<'_> {
        let (cluster_dim, threads) = (self.cluster_dim(), launch.block.iter().product::<u32>() as usize);
        let (blocks, warps_in_block) =
            (cluster_dim.iter().product::<u32>() as usize, threads.div_ceil(LANES));
        let dynamic_start = self.static_shared_bytes.next_multiple_of(self.dynamic_shared_align);
        let warp = |number: usize| {
            let (rank, index) = (number / warps_in_block, number % warps_in_block);
            let within = unflatten(rank as u64, cluster_dim);
            let block = [0, 1, 2].map(|axis| position[axis] * cluster_dim[axis] + within[axis]);
            let live = Lanes(u32::MAX >> (LANES - (threads - index * LANES).min(LANES)));
            let fresh = WarpState::new(self, spare_files.pop().unwrap_or_default());
            let mut warp = WarpState { rank, index, first_thread: number * LANES, live, ..fresh };
            let shared =
                |offset: usize| [SharedAddress { rank, offset: RESERVED_BYTES + offset }.bits(); LANES];
            let place = |lane: usize| Place {
                thread: (index * LANES + lane) as u32,
                block_dim: launch.block,
                block,
                grid: launch.grid,
                cluster_dim,
                rank: rank as u32,
            };
            for &(register, preset) in &self.presets {
                warp.registers[register.0 as usize] = match preset {
                    Preset::Constant(bits) => [bits; LANES],
                    Preset::Shared(offset) => shared(offset),
                    Preset::DynamicShared => shared(dynamic_start),
                    Preset::Special(read, axis) => {
                        std::array::from_fn(|lane| read(&place(lane), axis).into())
                    }
                };
            }
            (Control::new(live), warp, block)
        };
        let shared_bytes = if launch.shared_bytes > 0 {
            dynamic_start + launch.shared_bytes
        } else {
            self.static_shared_bytes
        };
        let warps = (0..blocks * warps_in_block).map(warp).collect();
        Resident { cluster: Cluster::new(self, blocks, threads, shared_bytes), warps }
    }

    /// Where the threads of a cluster are.
    fn positions(&self, Resident { warps, .. }: &Resident) -> String {
        let groups = || warps.iter().flat_map(|(control, ..)| control.positions());
        let describe = |pc: usize| {
            let threads: u32 =
                groups().filter(|group| group.0 == pc).map(|(_, lanes)| lanes.0.count_ones()).sum();
            format!("{threads} threads at {}", self.quote(pc))
        };
        let places: BTreeSet<_> = groups().map(|(pc, _)| pc).collect();
        format!(
            "block {:?} and its cluster have {}",
            warps[0].2,
            places.into_iter().map(describe).collect::<Vec<_>>().join("; ")
        )
    }
}

/// The numbers below `count` in a random order, by a stride that is coprime to it.
fn shuffled(count: u64, rng: &mut SmallRng) -> impl Iterator<Item = u64> + use<> {
    let is_coprime = |&stride: &u64| {
        let (mut a, mut b) = (stride, count);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a == 1
    };
    let (start, stride) =
        (rng.random_range(..count), (rng.random_range(1..=count)..).find(is_coprime).unwrap_or(1));
    std::iter::successors(Some(start), move |last| Some((last + stride) % count)).take(count as usize)
}
