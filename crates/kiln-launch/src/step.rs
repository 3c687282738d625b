//! The steps of a queue, and which of them must wait behind one whose kernels are still compiling.

use std::{collections::HashMap, slice, sync::Arc};

use crate::{Error, cores::Program, job::Job, mark::Mark, storage::Storage, stream::Track};

pub(crate) struct Step {
    /// Its place among all the steps that its queue has had.
    pub number: u64,
    pub track: Arc<Track>,
    pub action: Action,
}

pub(crate) enum Action {
    Run(Job),
    Upload(Arc<Storage>, Vec<u8>),
    /// Replaces all of a buffer.
    Write(Arc<Storage>, Vec<u8>),
    Pass(Arc<Mark>),
    /// Fails a buffer from here on.
    Revoke(Arc<Storage>, Error),
    /// The stream waits for what this lane has so far.
    Follow(usize),
}

impl Step {
    pub fn reads(&self) -> &[Arc<Storage>] {
        if let Action::Run(job) = &self.action { &job.effect.inputs } else { &[] }
    }

    pub fn writes(&self) -> &[Arc<Storage>] {
        match &self.action {
            Action::Run(job) => &job.effect.outputs,
            Action::Upload(storage, _) | Action::Write(storage, _) | Action::Revoke(storage, _) => {
                slice::from_ref(storage)
            }
            Action::Pass(_) | Action::Follow(_) => &[],
        }
    }
}

/// What the steps that were put off so far hold up, each with a program that it waits for. Any other step may
/// overtake them, since no buffer and no event can tell.
#[derive(Default)]
pub(crate) struct Hazards {
    read: HashMap<*const Storage, Arc<Program>>,
    written: HashMap<*const Storage, Arc<Program>>,
    /// The streams of those steps, and the ones among them where a mark or a wait was put off.
    delayed: HashMap<*const Track, Arc<Program>>,
    fenced: HashMap<*const Track, Arc<Program>>,
}

impl Hazards {
    /// A program that `step` must wait for, if there is one. The step then holds up later ones in turn.
    pub fn delay(&mut self, step: &Step) -> Option<Arc<Program>> {
        let own = if let Action::Run(job) = &step.action { job.kernels.unloaded() } else { None };
        let program = own.or_else(|| self.inherited(step))?.clone();
        let entry = |storage| (Arc::as_ptr(storage), program.clone());
        self.read.extend(step.reads().iter().map(entry));
        self.written.extend(step.writes().iter().map(entry));
        self.delayed.insert(Arc::as_ptr(&step.track), program.clone());
        if let Action::Pass(_) | Action::Follow(_) = step.action {
            self.fenced.insert(Arc::as_ptr(&step.track), program.clone());
        }
        Some(program)
    }

    fn inherited(&self, step: &Step) -> Option<&Arc<Program>> {
        let (any, track) = (self.delayed.values().next()?, Arc::as_ptr(&step.track));
        let [reads, writes] = [step.reads(), step.writes()].map(|storages| storages.iter().map(Arc::as_ptr));
        match step.action {
            Action::Follow(_) => Some(any),
            Action::Pass(_) => self.delayed.get(&track),
            _ => (self.fenced.get(&track))
                .or_else(|| reads.chain(writes.clone()).find_map(|storage| self.written.get(&storage)))
                .or_else(|| writes.clone().find_map(|storage| self.read.get(&storage))),
        }
    }
}
