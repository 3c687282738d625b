//! The steps of a queue, and the order that they must keep.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{fence::Fence, job::Job};
use crate::{
    Error, Lock,
    buffer::{Access, Buffer},
    cpu::Program,
};

/// A stream, as its queue knows it.
pub(super) struct StreamState {
    pub slot: usize,
    /// An empty buffer whose error state sums up the stream's jobs since its last fence.
    pub summary: Lock<Arc<Buffer>>,
    /// The number of its steps that are in the queue.
    pub queued: AtomicUsize,
    /// Whether its last handle is gone, so that others must run its steps.
    pub is_closed: AtomicBool,
}

impl StreamState {
    pub fn new(slot: usize) -> Self {
        Self { slot, summary: Lock::new(Buffer::new(0)), queued: 0.into(), is_closed: false.into() }
    }
}

pub(super) struct Step {
    /// Its place among all the steps that its queue has had.
    pub number: u64,
    pub stream: Arc<StreamState>,
    pub action: Action,
}

pub(super) enum Action {
    /// Runs a job, which may be part of the replay with this number.
    Run(Job, Option<u64>),
    /// Replaces all of a buffer.
    Write(&'static str, Arc<Buffer>, Vec<u8>),
    /// Fails all of a buffer.
    Fail(Arc<Buffer>, Error),
    Signal(Arc<Fence>),
    /// The stream waits for what this slot has so far.
    Follow(usize),
}

impl Step {
    pub fn reads(&self) -> impl Iterator<Item = *const Buffer> + Clone {
        addresses(if let Action::Run(job, _) = &self.action { &job.inputs } else { &[] })
    }

    pub fn writes(&self) -> impl Iterator<Item = *const Buffer> + Clone {
        let (outputs, whole) = match &self.action {
            Action::Run(job, _) => (&job.outputs[..], None),
            Action::Write(_, buffer, _) | Action::Fail(buffer, _) => (&[][..], Some(Arc::as_ptr(buffer))),
            Action::Signal(_) | Action::Follow(_) => (&[][..], None),
        };
        addresses(outputs).chain(whole)
    }
}

fn addresses(accesses: &[Access]) -> impl Iterator<Item = *const Buffer> + Clone {
    accesses.iter().map(|access| Arc::as_ptr(&access.buffer))
}

/// For each of `steps`, whether it is `wanted` or must run before one that is. So a stream does not wait for the
/// unrelated work of its siblings.
pub(super) fn select(steps: &VecDeque<Step>, wanted: impl Fn(&Step) -> bool) -> Vec<bool> {
    let (mut streams, mut read, mut written) = (HashSet::new(), HashSet::new(), HashSet::new());
    let (mut selected, mut follows) = (vec![false; steps.len()], false);
    for (step, selected) in steps.iter().zip(&mut selected).rev() {
        *selected = follows
            || wanted(step)
            || step.stream.is_closed.load(Relaxed)
            || streams.contains(&Arc::as_ptr(&step.stream))
            || step.reads().chain(step.writes()).any(|buffer| written.contains(&buffer))
            || step.writes().any(|buffer| read.contains(&buffer));
        if *selected {
            streams.insert(Arc::as_ptr(&step.stream));
            read.extend(step.reads());
            written.extend(step.writes());
            follows |= matches!(step.action, Action::Follow(_));
        }
    }
    selected
}

/// What the steps that wait for a compile hold up, each with a program that it waits for. Any other step may
/// overtake them, since no buffer and no event can tell.
#[derive(Default)]
pub(super) struct Hazards {
    read: HashMap<*const Buffer, Arc<Program>>,
    written: HashMap<*const Buffer, Arc<Program>>,
    /// The streams of those steps, and the ones among them where a fence or a wait was put off.
    delayed: HashMap<*const StreamState, Arc<Program>>,
    fenced: HashMap<*const StreamState, Arc<Program>>,
}

impl Hazards {
    /// A program that `step` must wait for, if there is one. The step then holds up later ones in turn.
    pub fn delay(&mut self, step: &Step) -> Option<Arc<Program>> {
        let programs = if let Action::Run(job, _) = &step.action { &job.programs[..] } else { &[] };
        let program =
            programs.iter().find(|program| !program.is_ready()).or_else(|| self.inherited(step))?.clone();
        let entry = |buffer| (buffer, program.clone());
        self.read.extend(step.reads().map(entry));
        self.written.extend(step.writes().map(entry));
        self.delayed.insert(Arc::as_ptr(&step.stream), program.clone());
        if let Action::Signal(_) | Action::Follow(_) = step.action {
            self.fenced.insert(Arc::as_ptr(&step.stream), program.clone());
        }
        Some(program)
    }

    fn inherited(&self, step: &Step) -> Option<&Arc<Program>> {
        let (any, stream) = (self.delayed.values().next()?, Arc::as_ptr(&step.stream));
        match step.action {
            Action::Follow(_) => Some(any),
            Action::Signal(_) => self.delayed.get(&stream),
            _ => (self.fenced.get(&stream))
                .or_else(|| step.reads().chain(step.writes()).find_map(|buffer| self.written.get(&buffer)))
                .or_else(|| step.writes().find_map(|buffer| self.read.get(&buffer))),
        }
    }
}
