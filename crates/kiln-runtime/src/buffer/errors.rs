//! A buffer's error state: which parts of it are lost, and which updates it has missed.
//!
//! A job with a failed input is skipped. Its plain outputs are then *lost* until they are overwritten. Its state
//! keeps the old values, and is marked as *skipped* until a read has reported that failure. Later jobs use such state
//! as it is, since they may belong to other requests. Their results are only *stale*: a read of one reports the
//! failure if nothing else is left that could.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{Region, extent::Extent};
use crate::{Error, Result};

/// The most marks of one kind on a buffer, which bounds what unread failures cost later jobs.
const MAX_MARKS: usize = 32;

/// A set of a GPU's fault flags that have not been read yet.
pub(crate) type FlagSet = u128;

/// One failure, shared by all that it affects.
#[derive(Clone)]
pub(crate) struct Failure {
    report: Arc<Report>,
    /// It is held by the marks whose buffers would report the failure.
    _witness: Option<Arc<()>>,
}

struct Report {
    error: Error,
    /// Its skipped updates have been reported up to this step of the queue.
    reported_until: AtomicU64,
    witnesses: Weak<()>,
}

impl Failure {
    pub fn new(error: Error) -> Self {
        let witness = Arc::new(());
        let report = Report { error, reported_until: 0.into(), witnesses: Arc::downgrade(&witness) };
        Self { report: Arc::new(report), _witness: Some(witness) }
    }

    pub fn error(&self) -> &Error {
        &self.report.error
    }
}

/// Where a job stands among the others.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// Its place in the queue.
    pub step: u64,
    /// The replay that it belongs to. A replay is one request, so its later jobs fail on state that it has skipped.
    pub replay: Option<u64>,
}

#[derive(Clone)]
enum Cause {
    Known(Failure),
    /// It applies if one of these flags turns out to be raised.
    Pending(FlagSet),
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Lost,
    Skipped,
    Stale,
}

#[derive(Clone)]
struct Mark {
    kind: Kind,
    cause: Cause,
    extent: Extent,
    /// That of the job which was skipped.
    origin: Origin,
}

impl Mark {
    fn failure(&self) -> Option<&Failure> {
        if let Cause::Known(failure) = &self.cause { Some(failure) } else { None }
    }

    /// Whether it is an update that was skipped in the replay of `origin`.
    fn is_skipped_in(&self, origin: Origin) -> bool {
        self.kind == Kind::Skipped && origin.replay.is_some() && self.origin.replay == origin.replay
    }

    /// Whether it has no more to say to a read.
    fn is_spent(&self) -> bool {
        let is_reported = |failure: &Failure| self.origin.step < failure.report.reported_until.load(Relaxed);
        self.kind != Kind::Lost && self.failure().is_some_and(is_reported)
    }
}

/// What a job's inputs and its own run pass on to its outputs.
#[derive(Default)]
pub(crate) struct Outcome {
    pub origin: Origin,
    pub failure: Option<Failure>,
    /// Whether the job had begun to write its state when that happened.
    pub damaged_state: bool,
    pub pending: FlagSet,
    /// The pending flags that can be raised after it has begun to write its state.
    pub damaging: FlagSet,
    stale: Vec<Mark>,
}

impl Outcome {
    pub fn at(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    pub fn is_clean(&self) -> bool {
        self.failure.is_none() && self.pending == 0
    }
}

#[derive(Default)]
pub(crate) struct ErrorState(Vec<Mark>);

impl ErrorState {
    /// Adds what a job inherits by reading `region`.
    pub fn pass_on(&mut self, region: &Region, outcome: &mut Outcome) {
        self.drop_spent();
        for mark in self.0.iter().filter(|mark| mark.extent.overlaps(region)) {
            match (mark.kind == Kind::Lost || mark.is_skipped_in(outcome.origin), &mark.cause) {
                (true, Cause::Known(failure)) => _ = outcome.failure.get_or_insert_with(|| failure.clone()),
                (true, Cause::Pending(flags)) => outcome.pending |= flags,
                (false, _) if mark.is_spent() => {}
                (false, _) => outcome.stale.push(mark.clone()),
            }
        }
    }

    /// A read can come in the middle of a replay, whose later jobs must still fail. So what a replay has skipped stays
    /// until another writer comes, which cannot overtake those jobs.
    fn drop_spent(&mut self) {
        self.0.retain(|mark| !mark.is_spent() || mark.is_skipped_in(mark.origin));
    }

    /// Records the `outcome` of a job that writes `region`, and says whether that adds a pending mark.
    pub fn record(&mut self, region: &Region, is_state: bool, outcome: &Outcome) -> bool {
        self.0.retain(|mark| !mark.is_spent() || mark.is_skipped_in(outcome.origin));
        if !is_state {
            self.0.retain_mut(|mark| mark.extent.without(region).map(|rest| mark.extent = rest).is_some());
        }
        let mut is_pending = false;
        let mut add = |kind, cause, origin| {
            is_pending |= self.add(Mark { kind, cause, extent: Extent::Strided(*region), origin })
        };
        let kind = |is_damaged: bool| if is_state && !is_damaged { Kind::Skipped } else { Kind::Lost };
        if let Some(failure) = &outcome.failure {
            add(kind(outcome.damaged_state), Cause::Known(failure.clone()), outcome.origin);
        } else if outcome.pending != 0 {
            add(kind(false), Cause::Pending(outcome.pending & !outcome.damaging), outcome.origin);
            add(Kind::Lost, Cause::Pending(outcome.damaging), outcome.origin);
        }
        outcome.stale.iter().for_each(|mark| add(Kind::Stale, mark.cause.clone(), mark.origin));
        is_pending
    }

    /// Makes `region` lost, with a failure of its own.
    pub fn fail(&mut self, region: &Region, error: Error) {
        self.record(region, false, &Outcome { failure: Some(Failure::new(error)), ..Outcome::default() });
    }

    /// Records `outcome` in a summary of many jobs, and says whether that adds a pending mark.
    pub fn summarize(&mut self, outcome: &Outcome) -> bool {
        let cause = outcome.failure.clone().map_or(Cause::Pending(outcome.pending), Cause::Known);
        self.first_error().is_none()
            && self.add(Mark {
                kind: Kind::Stale,
                cause,
                extent: Extent::Strided(Region::dense(0..0)),
                origin: outcome.origin,
            })
    }

    /// The first failure of a summary.
    pub fn first_error(&self) -> Option<&Error> {
        self.0.iter().find_map(Mark::failure).map(Failure::error)
    }

    fn add(&mut self, mut new: Mark) -> bool {
        match &mut new.cause {
            Cause::Pending(0) => return false,
            Cause::Known(failure) if new.kind == Kind::Stale => failure._witness = None,
            _ => {}
        }
        for old in self.0.iter_mut().filter(|old| old.kind == new.kind && old.extent == new.extent) {
            match (&mut old.cause, &new.cause) {
                (Cause::Known(ours), Cause::Known(theirs)) if Arc::ptr_eq(&ours.report, &theirs.report) => {}
                (Cause::Pending(ours), Cause::Pending(theirs))
                    if new.kind != Kind::Skipped || old.origin.replay == new.origin.replay =>
                {
                    *ours |= theirs
                }
                _ => continue,
            }
            if new.origin.step > old.origin.step {
                old.origin = new.origin;
            }
            return false;
        }
        let known = |old: &Mark| old.kind == new.kind && old.failure().is_some();
        if let Some(failure) = new.failure()
            && self.0.iter().filter(|old| known(old)).count() >= MAX_MARKS
            && let Some(at) = self.0.iter().rposition(known)
            && let Some(both) = self.0[at].extent.union(&new.extent)
        {
            // The new mark comes to stand for the last one too.
            self.0.remove(at);
            if new.kind == Kind::Skipped {
                new.cause = Cause::Known(Failure::new(failure.error().clone()));
            }
            new.extent = both;
        }
        let is_pending = new.failure().is_none();
        self.0.push(new);
        is_pending
    }

    pub fn is_pending(&self) -> bool {
        self.0.iter().any(|mark| mark.failure().is_none())
    }

    /// Replaces each pending mark by one for each of its flags that was `raised`.
    pub fn resolve(&mut self, raised: &[(FlagSet, Failure)]) {
        for mark in std::mem::take(&mut self.0) {
            let Cause::Pending(flags) = mark.cause else {
                self.0.push(mark);
                continue;
            };
            for (_, failure) in raised.iter().filter(|(flag, _)| flag & flags != 0) {
                self.add(Mark { cause: Cause::Known(failure.clone()), ..mark.clone() });
            }
        }
    }

    /// The error for a read of `region` that comes after all steps below `step`. No mark may be pending.
    pub fn report(&mut self, region: &Region, step: u64) -> Result<()> {
        self.drop_spent();
        let failures = |kind| {
            let marks = self.0.iter().filter(move |mark| mark.kind == kind && !mark.is_spent());
            let marks = marks.filter(|mark| mark.extent.overlaps(region));
            marks.filter_map(Mark::failure).map(|failure| &failure.report)
        };
        let orphans = failures(Kind::Stale).filter(|report| report.witnesses.strong_count() == 0);
        let due = failures(Kind::Lost).chain(failures(Kind::Skipped)).chain(orphans);
        let Some(first) = due.clone().next() else { return Ok(()) };
        for report in due.filter(|report| report.error == first.error) {
            report.reported_until.fetch_max(step, Relaxed);
        }
        Err(first.error.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_in_the_middle_of_a_replay_leaves_its_later_jobs_failed() {
        let (mut state, all) = (ErrorState::default(), Region::dense(0..4));
        let (error, job) =
            (Error::device("test", "it failed"), |step, replay| Outcome::at(Origin { step, replay }));
        state.record(&all, true, &Outcome { failure: Some(Failure::new(error.clone())), ..job(0, Some(0)) });
        assert_eq!([state.report(&all, 2), state.report(&all, 2)], [Err(error), Ok(())]);
        for (mut reader, fails) in [(job(2, None), false), (job(1, Some(0)), true), (job(3, Some(3)), false)]
        {
            state.pass_on(&all, &mut reader);
            assert_eq!((reader.failure.is_some(), reader.stale.len()), (fails, 0));
        }
        state.record(&all, true, &job(3, Some(3)));
        assert!(state.0.is_empty());
    }
}
