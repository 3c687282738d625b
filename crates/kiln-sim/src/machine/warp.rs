//! A warp, and the turns that its lanes take.
//!
//! Lanes at one instruction form a group. A group splits at a branch, and now and then for no reason. Groups mostly
//! rejoin as soon as they can, which is quick to simulate. But in a kernel that could tell, by `activemask`, they part
//! only at branches, and rejoin only where an instruction makes them.

use std::collections::VecDeque;

use rand::Rng;

use super::{Load, POISON, Step, Store};
use crate::{
    Kernel,
    fault::{Result, fault},
    isa::Wgmma,
    ptx::{Flow, Gather, Instruction, Kind},
};

pub(crate) const LANES: usize = 32;

/// One register of each lane.
pub(crate) type Row = [u64; LANES];

/// A set of a warp's lanes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Lanes(pub u32);

impl Lanes {
    pub const ALL: Self = Self(u32::MAX);

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lane = (rest != 0).then_some(rest.trailing_zeros() as usize % LANES);
            rest &= rest.wrapping_sub(1);
            lane
        })
    }

    pub fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    pub fn has(self, lane: usize) -> bool {
        self.0 >> lane & 1 == 1
    }

    /// Those in which a predicate is true.
    #[inline]
    pub fn of(row: &Row) -> Self {
        Self(row.iter().rev().fold(0, |lanes, value| lanes << 1 | (*value as u32 & 1)))
    }
}

/// Asynchronous operations in the order of their groups. The last group is open.
pub(crate) struct Groups<T>(pub VecDeque<Vec<T>>);

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Groups<T> {
    pub fn open(&mut self) -> &mut Vec<T> {
        if self.0.is_empty() {
            self.0.push_back(Vec::new());
        }
        self.0.back_mut().expect("there is one")
    }

    pub fn commit(&mut self) {
        self.open();
        self.0.push_back(Vec::new());
    }

    /// The number of committed groups beyond the `pending` newest.
    pub fn due(&self, pending: usize) -> usize {
        self.0.len().saturating_sub(pending + 1)
    }

    /// Removes those, and gives their operations.
    pub fn take_due(&mut self, pending: usize) -> Vec<T> {
        self.0.drain(..self.due(pending)).flatten().collect()
    }
}

/// What instructions see of a warp.
#[derive(Default)]
pub(crate) struct WarpState {
    pub registers: Vec<Row>,
    pub local: Vec<u8>,
    /// Its block's number in the cluster, its own in the block, and its first lane's in the cluster.
    pub rank: usize,
    pub index: usize,
    pub first_thread: usize,
    /// The lanes that have not exited.
    pub live: Lanes,
    /// The generation of a block's barrier at which it last arrived, and that of the cluster's.
    pub generation: u32,
    pub cluster_generation: u32,
    /// Each lane's `cp.async` operations and bulk stores.
    pub loads: [Groups<Load>; LANES],
    pub stores: [Groups<Store>; LANES],
    pub wgmma: Wgmma,
    /// The registers of each lane, once `setmaxnreg` has changed them.
    pub register_count: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    /// It waits for other lanes of its warp.
    Gathering,
    /// It waits until its cluster has had more wakeups than these.
    Blocked(u64),
}

#[derive(Clone, Copy)]
struct Group {
    pc: usize,
    lanes: Lanes,
    state: State,
}

/// Where the lanes of a warp are.
pub(super) struct Control(Vec<Group>);

impl WarpState {
    /// A warp in the register file of an earlier one.
    pub fn new(kernel: &Kernel, mut registers: Vec<Row>) -> Self {
        if kernel.has_wgmma {
            // They may carry its tags.
            registers.clear();
        }
        registers.resize(kernel.registers, [u64::MAX; LANES]);
        Self { registers, local: vec![POISON; kernel.local_bytes * LANES], ..Self::default() }
    }
}

impl Group {
    fn can_run(&self, wakeups: u64) -> bool {
        self.state != State::Gathering && self.state != State::Blocked(wakeups)
    }
}

impl Control {
    pub fn new(lanes: Lanes) -> Self {
        Self(vec![Group { pc: 0, lanes, state: State::Ready }])
    }

    pub fn can_run(&self, wakeups: u64) -> bool {
        self.0.iter().any(|group| group.can_run(wakeups))
    }

    /// The instruction and the lanes of each group.
    pub fn positions(&self) -> impl Iterator<Item = (usize, Lanes)> {
        self.0.iter().map(|group| (group.pc, group.lanes))
    }

    /// Runs one group for a random number of instructions, or until it must wait.
    pub fn take_turn(&mut self, step: &mut Step) -> Result<()> {
        let (kernel, mut group) = (step.cluster.kernel, self.choose(step));
        let mut next_ahead = self.next_ahead(group.pc);
        for _ in 0..1u32 << step.rng.random_range(0..11) {
            let instruction = &kernel.instructions[group.pc];
            let guarded = |lanes: Lanes, step: &Step| match instruction.guard {
                Some((predicate, true)) => Lanes(lanes.0 & Lanes::of(step.row(predicate)).0),
                Some((predicate, false)) => Lanes(lanes.0 & !Lanes::of(step.row(predicate)).0),
                None => lanes,
            };
            (step.lanes, step.pc, step.time) = (guarded(group.lanes, step), group.pc as u32, step.time + 1);
            if !matches!(instruction.gather, Gather::None) && step.lanes.0 != 0 && !self.0.is_empty() {
                self.rejoin(&mut group);
                step.lanes = guarded(group.lanes, step);
                if awaited(instruction, step) & !group.lanes.0 != 0 {
                    group.state = State::Gathering;
                    break;
                }
            }
            let others = Lanes(group.lanes.0 & !step.lanes.0);
            match &instruction.kind {
                _ if step.lanes.0 == 0 => group.pc += 1,
                Kind::Branch(label) if others.0 == 0 => group.pc = kernel.labels[*label],
                Kind::Branch(label) => {
                    self.0.push(Group { pc: kernel.labels[*label], lanes: step.lanes, ..group });
                    group = Group { pc: group.pc + 1, lanes: others, ..group };
                    break;
                }
                Kind::Exit => {
                    group = Group { pc: group.pc + 1, lanes: others, ..group };
                    self.0.iter_mut().for_each(|other| other.state = State::Ready);
                    exit(step)?;
                    break;
                }
                Kind::Act(action) => {
                    if instruction.is_watched {
                        Wgmma::watch(instruction, step)?;
                    }
                    if let Flow::Blocked = action(step)? {
                        group.state = State::Blocked(step.cluster.wakeups);
                        break;
                    }
                    group.pc += 1;
                }
            }
            if group.pc >= next_ahead && !kernel.sees_convergence {
                let lanes = group.lanes;
                self.rejoin(&mut group);
                if group.lanes == lanes {
                    break;
                }
                next_ahead = self.next_ahead(group.pc);
            }
        }
        self.0.extend((group.lanes.0 != 0).then_some(group));
        Ok(())
    }

    /// Takes out the group whose turn it is: mostly the one that is furthest behind.
    fn choose(&mut self, step: &mut Step) -> Group {
        let (wakeups, is_random) =
            (step.cluster.wakeups, step.rng.random_ratio(1, 8) && step.traffic.is_none());
        let runnable = self.0.iter().enumerate().filter(|(_, group)| group.can_run(wakeups));
        let chosen = runnable
            .min_by_key(|(_, group)| if is_random { step.rng.random::<u32>() as usize } else { group.pc });
        let mut group =
            Group { state: State::Ready, ..self.0.swap_remove(chosen.expect("a group can run").0) };
        if !step.cluster.kernel.sees_convergence {
            self.rejoin(&mut group);
            let left = group.lanes.0 & if step.rng.random_ratio(1, 32) { step.rng.random() } else { 0 };
            if left != 0 && left != group.lanes.0 && step.traffic.is_none() {
                self.0.push(Group { lanes: Lanes(left), ..group });
                group.lanes.0 &= !left;
            }
        }
        group
    }

    fn next_ahead(&self, pc: usize) -> usize {
        let ready = self.0.iter().filter(|group| group.state == State::Ready);
        ready.map(|group| group.pc).filter(|&other| other > pc).min().unwrap_or(usize::MAX)
    }

    /// Adds to `group` all lanes that are at its instruction.
    fn rejoin(&mut self, group: &mut Group) {
        group.lanes.0 |=
            self.0.extract_if(.., |other| other.pc == group.pc).fold(0, |lanes, other| lanes | other.lanes.0);
    }
}

/// The lanes that must be at `instruction` before it executes.
fn awaited(instruction: &Instruction, step: &Step) -> u32 {
    step.warp.live.0
        & match instruction.gather {
            Gather::Mask(mask) => {
                step.lanes.iter().fold(0, |lanes, lane| lanes | step.get(mask, lane) as u32)
            }
            _ => u32::MAX,
        }
}

fn exit(step: &mut Step) -> Result<()> {
    for lane in step.lanes.iter() {
        for store in std::mem::take(&mut step.warp.stores[lane].0).into_iter().flatten() {
            if !store.from.is_empty() {
                let copy = step.cluster.kernel.quote(store.pc as usize);
                return Err(fault!(Race, "the thread exits before its copy has read shared memory ({copy})"));
            }
            store.finish_writes(step.memory)?;
        }
    }
    (step.warp.live.0, step.progress) = (step.warp.live.0 & !step.lanes.0, step.time);
    step.cluster.exit(step.warp.rank, step.lanes.0.count_ones() as usize, step.warp.live.0 == 0)
}
