//! The happens-before order within a cluster, as vector clocks.
//!
//! An *agent* is a thread, or an mbarrier on behalf of the copies that it tracks. A thread's epoch goes up with each
//! release, and an mbarrier's with each phase. A clock has two halves: for each agent the last epoch that has been
//! seen, and the last that has been seen before a proxy fence.

use std::rc::Rc;

use super::Lanes;

/// Threads that have passed the same barrier share one.
pub(crate) type Clock = Rc<[u32]>;

struct Thread {
    clock: Clock,
    epoch: u32,
    /// Its last epoch before a proxy fence of its own.
    fenced: u32,
}

pub(crate) struct Clocks {
    threads: Vec<Thread>,
    agents: usize,
}

/// Some lanes of the warp whose first thread has this number in its cluster.
pub(crate) type Members = (usize, Lanes);

impl Clocks {
    /// The threads are the first of the agents.
    pub fn new(threads: usize, agents: usize) -> Self {
        let clock: Clock = vec![0; 2 * agents].into();
        Self {
            threads: (0..threads).map(|_| Thread { clock: clock.clone(), epoch: 1, fenced: 0 }).collect(),
            agents,
        }
    }

    pub fn zero(&self) -> Vec<u32> {
        vec![0; 2 * self.agents]
    }

    /// Whether anything is tracked. A kernel without shared memory needs no clocks.
    fn is_on(&self) -> bool {
        self.agents > 0
    }

    #[inline]
    pub fn epoch(&self, thread: usize) -> u32 {
        self.threads[thread].epoch
    }

    #[inline]
    pub fn of(&self, thread: usize) -> &[u32] {
        &self.threads[thread].clock
    }

    /// Whether all that `agent` did in `epoch` happens before what `thread` does now.
    #[inline]
    pub fn has_seen(&self, thread: usize, agent: usize, epoch: u32) -> bool {
        thread == agent || self.threads[thread].clock[agent] >= epoch
    }

    /// Whether a proxy fence lies between the two as well.
    pub fn has_fenced(&self, thread: usize, agent: usize, epoch: u32) -> bool {
        let own = &self.threads[thread];
        (thread == agent && own.fenced >= epoch) || own.clock[self.agents + agent] >= epoch
    }

    /// Adds all that `members` have done and seen to `clock`.
    pub fn release(&mut self, (first, lanes): Members, clock: &mut [u32]) {
        if !self.is_on() {
            return;
        }
        let mut joined = None;
        for agent in lanes.iter().map(|lane| first + lane) {
            let thread = &mut self.threads[agent];
            if joined
                .replace(Rc::as_ptr(&thread.clock))
                .is_none_or(|last| !std::ptr::eq(last, &*thread.clock))
            {
                join(clock, &thread.clock);
            }
            clock[agent] = thread.epoch;
            clock[self.agents + agent] = clock[self.agents + agent].max(thread.fenced);
            thread.epoch += 1;
        }
    }

    pub fn acquire(&mut self, members: Members, clock: &[u32]) {
        if self.is_on() {
            self.update(members, |own| join(own, clock));
        }
    }

    /// Orders what each of `members` has done before what any does next.
    pub fn synchronize(&mut self, members: Members) {
        if self.is_on() {
            let mut clock = self.zero();
            self.release(members, &mut clock);
            let clock: Clock = clock.into();
            members.1.iter().for_each(|lane| self.threads[members.0 + lane].clock = clock.clone());
        }
    }

    pub fn proxy_fence(&mut self, members: Members) {
        if !self.is_on() {
            return;
        }
        let agents = self.agents;
        self.update(members, |own| own.copy_within(..agents, agents));
        for lane in members.1.iter() {
            let thread = &mut self.threads[members.0 + lane];
            (thread.fenced, thread.epoch) = (thread.epoch, thread.epoch + 1);
        }
    }

    /// Changes the clocks of `members`. Neighbours that shared one go on sharing.
    fn update(&mut self, (first, lanes): Members, change: impl Fn(&mut [u32])) {
        let mut last: Option<(Clock, Clock)> = None;
        for lane in lanes.iter() {
            let clock = &mut self.threads[first + lane].clock;
            let (old, new) = last.take().filter(|(old, _)| Rc::ptr_eq(old, clock)).unwrap_or_else(|| {
                let mut new = clock.clone();
                change(Rc::make_mut(&mut new));
                (clock.clone(), new)
            });
            *clock = new.clone();
            last = Some((old, new));
        }
    }
}

fn join(clock: &mut [u32], other: &[u32]) {
    clock.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
}
