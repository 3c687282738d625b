//! The choice of a variant for each call.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Mutex,
    time::{Duration, Instant},
};

use kiln_launch::{Candidates, Choice, Chooser, Context, ProblemId, Ran, Result};
use serde::Serialize;

use crate::{
    Cache, Entry, Figures, Identity, Key, Policy,
    autotune::{self, Autotune},
    key::{self, Grain},
    lock,
    slot::{Budget, Slot, State},
    trial::{self, Trial},
};

/// The most problems that are remembered. Past that, their counts of calls start again.
const MOST_SLOTS: usize = 4096;

/// The most doublings by which a neighbour's lengths may differ.
const NEAR: u32 = 2;

/// Picks the variant of each call on one device. It is safe to share between threads.
pub struct Tuner {
    identity: Identity,
    inner: Mutex<Inner>,
}

/// What a tuner has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// Choices that had been measured.
    pub hits: u64,
    /// Choices that were guessed, or measured on the spot.
    pub misses: u64,
    /// The number of autotuning runs.
    pub races: u64,
    /// The time that they took.
    pub seconds: f64,
    /// Problems whose time changed for good.
    pub drifts: u64,
}

struct Inner {
    policy: Policy,
    unproven: bool,
    cache: Cache,
    figures: Option<Figures>,
    entries: BTreeMap<Key, Entry>,
    refusals: BTreeMap<Key, String>,
    slots: HashMap<ProblemId, Slot>,
    tally: Tally,
}

impl Tuner {
    /// A tuner for the device `identity`, which starts from what `cache` holds.
    #[doc(hidden)]
    pub fn new(identity: Identity, policy: Policy, cache: Cache) -> Self {
        let (entries, refusals, slots, tally) = Default::default();
        let mut inner =
            Inner { policy, unproven: false, cache, figures: None, entries, refusals, slots, tally };
        inner.reload(&identity);
        Self { identity, inner: Mutex::new(inner) }
    }

    /// Its policy.
    pub fn policy(&self) -> Policy {
        lock(&self.inner).policy
    }

    /// Changes the policy for later calls.
    pub fn set_policy(&self, policy: Policy) {
        let mut inner = lock(&self.inner);
        inner.policy = policy;
        inner.slots.clear();
    }

    /// Forgets all choices, and goes on from what `cache` holds.
    pub fn set_cache(&self, cache: Cache) {
        let mut inner = lock(&self.inner);
        inner.cache = cache;
        inner.reload(&self.identity);
    }

    /// Lets unproven variants compete. They are checked like the others, but one that faults can take the
    /// device down for the rest of the process.
    pub fn try_unproven(&self, unproven: bool) {
        lock(&self.inner).unproven = unproven;
    }

    /// What has been found for this device, here or by way of the cache.
    pub fn entries(&self) -> Vec<Entry> {
        lock(&self.inner).entries.values().cloned().collect()
    }

    /// The problems that could not be measured, each with the reason. They run the operator's guess.
    pub fn refusals(&self) -> Vec<(Key, String)> {
        lock(&self.inner).refusals.clone().into_iter().collect()
    }

    /// What it has done so far.
    pub fn tally(&self) -> Tally {
        lock(&self.inner).tally
    }

    /// The figures of the device of `context`. Unless the cache has them, that takes about a second.
    pub fn figures(&self, context: &Context) -> Result<Figures> {
        if let Some(figures) = lock(&self.inner).figures {
            return Ok(figures);
        }
        let figures = Figures::measure(context, Figures::DURATION)?;
        let mut inner = lock(&self.inner);
        inner.figures = Some(figures);
        inner.cache.update(&self.identity, |record| record.figures = Some(figures));
        Ok(figures)
    }

    /// Takes note of a call's time, and makes its problem due again if that has drifted.
    pub(crate) fn observe(&self, figures: Figures, call: &Ran, time: Duration) {
        let Inner { slots, tally, .. } = &mut *lock(&self.inner);
        let slot = call.problem.filter(|_| call.exact).and_then(|problem| slots.get_mut(&problem));
        if let Some(slot) = slot.filter(|slot| slot.state == State::Settled && slot.variant == call.variant)
            // The calls of one problem differ in size.
            && slot.drift.add(time.as_secs_f64() / figures.seconds(call.cost))
        {
            tracing::info!(problem = %slot.key, "its time has drifted");
            tally.drifts += 1;
            slot.reopen();
        }
    }

    /// Autotunes a problem with no lock held, and gives the variant to use. If it cannot be run, that is `fallback`.
    fn settle(
        &self,
        candidates: &Candidates,
        problem: ProblemId,
        autotune: Autotune,
        figures: &Figures,
        fallback: &'static str,
    ) -> &'static str {
        let _span = tracing::info_span!("tune", problem = %autotune.key).entered();
        let (start, key, baseline) = (Instant::now(), autotune.key.clone(), autotune.baseline);
        let left = autotune.deadline.map(|deadline| deadline.saturating_duration_since(start).as_secs_f64());
        let outcome = match left.is_some_and(|left| left < trial::least_seconds(candidates, figures)) {
            true => Err((fallback, "its shortest trial would not fit the budget".to_string())),
            false => match Trial::new(candidates, baseline) {
                Ok(mut trial) => {
                    autotune.run(&mut trial).ok_or_else(|| (baseline, "no variant can be timed".into()))
                }
                Err(error) => {
                    Err((fallback, format!("the baseline `{baseline}` cannot run on scratch data: {error}")))
                }
            },
        };
        let cache = lock(&self.inner).cache.clone();
        if let (Ok(entry), Some(_)) = (&outcome, left) {
            cache.update(&self.identity, |record| record.add(entry.clone()));
        }

        let inner = &mut *lock(&self.inner);
        inner.tally.races += 1;
        inner.tally.seconds += start.elapsed().as_secs_f64();
        let (variant, state) = match outcome {
            Ok(entry) => {
                let verdict =
                    (entry.choice_among(&candidates.variants).unwrap_or(baseline), state_of(&entry));
                inner.refusals.remove(&key);
                if left.is_some() || !inner.entries.contains_key(&key) {
                    inner.entries.insert(key, entry);
                }
                verdict
            }
            Err((variant, reason)) => {
                tracing::info!(reason, "it is not tuned");
                inner.refusals.insert(key, reason);
                (variant, State::Refused)
            }
        };
        if let Some(slot) = inner.slots.get_mut(&problem) {
            (slot.variant, slot.state) = (variant, state);
        }
        variant
    }
}

impl Chooser for Tuner {
    fn choose(&self, candidates: &Candidates) -> Option<Choice> {
        let mut guard = lock(&self.inner);
        let inner = &mut *guard;
        let grain = match inner.policy {
            Policy::Heuristic | Policy::Deterministic => return None,
            Policy::Exhaustive => Grain::Exact,
            _ => Grain::Buckets,
        };
        let proven = |variant: &&str| (candidates.is_proven)(variant, candidates.context.device());
        let guess = candidates.variants.iter().copied().find(proven)?;
        let variants: Vec<_> =
            candidates.variants.iter().copied().filter(|name| inner.unproven || proven(name)).collect();
        if variants.len() < 2 {
            return None;
        }
        let problem = key::id(candidates, &variants, grain);
        if !inner.slots.contains_key(&problem) {
            inner.meet(problem, Key::of(candidates, &variants, grain), &variants, guess);
        }
        let slot = inner.slots.get_mut(&problem)?;
        match slot.state {
            State::Settled | State::Open => inner.tally.hits += 1,
            _ => inner.tally.misses += 1,
        }
        let figures = inner.figures.unwrap_or_else(|| Figures::typical(candidates.context.device()));
        let Some(budget) = slot.call(inner.policy, candidates.calls, figures.seconds(candidates.cost)) else {
            let (variant, turns_warm) = (slot.variant, slot.turns_warm(inner.policy));
            drop(guard);
            if turns_warm {
                candidates.preload(&variants);
            }
            return Some(Choice { variant, problem });
        };

        let (key, favourite) = (slot.key.clone(), slot.variant);
        let (shortlist, deadline) = match budget {
            Budget::Within(budget) => (
                autotune::shortlist(&variants, favourite, inner.entries.get(&key), inner.neighbour(&key)),
                Some(Instant::now() + budget.min(Duration::from_secs(u32::MAX.into()))),
            ),
            Budget::Unlimited => (autotune::shortlist(&variants, favourite, None, None), None),
        };
        let checked = inner.entries.get(&key).and_then(|entry| entry.choice_among(&variants));
        drop(guard);
        let plain = variants.iter().copied().find(|variant| candidates.baselines.contains(variant));
        let autotune = Autotune { key, shortlist, baseline: plain.unwrap_or(guess), deadline };
        Some(Choice {
            variant: self.settle(candidates, problem, autotune, &figures, checked.unwrap_or(guess)),
            problem,
        })
    }
}

impl Inner {
    fn reload(&mut self, identity: &Identity) {
        let record = self.cache.record(identity);
        self.figures = record.figures;
        self.entries = record.problems.into_iter().map(|entry| (entry.key.clone(), entry)).collect();
        self.refusals.clear();
        self.slots.clear();
    }

    /// Makes the slot of a new problem, from its own entry, or its neighbour's, or the operator's guess.
    fn meet(&mut self, problem: ProblemId, key: Key, variants: &[&'static str], guess: &'static str) {
        if self.slots.len() >= MOST_SLOTS {
            self.slots.clear();
            self.refusals.clear();
        }
        let own =
            self.entries.get(&key).and_then(|entry| Some((entry.choice_among(variants)?, state_of(entry))));
        let borrowed = || self.neighbour(&key)?.1.choice_among(variants);
        let (variant, state) = match self.policy {
            Policy::Exhaustive => (guess, State::Guessed),
            _ => own.unwrap_or_else(|| (borrowed().unwrap_or(guess), State::Guessed)),
        };
        self.slots.insert(problem, Slot::new(key, variant, state));
    }

    /// The nearest other problem that was tuned, if one is near, and its distance.
    fn neighbour(&self, key: &Key) -> Option<(u32, &Entry)> {
        let first = Key { sizes: String::new(), ..key.clone() };
        let kin =
            self.entries.range(first..).take_while(|(other, _)| other.op == key.op && other.form == key.form);
        let near = kin.filter_map(|(other, entry)| Some((key.distance(other)?, entry)));
        near.filter(|(distance, _)| (1..=NEAR).contains(distance)).min_by_key(|(distance, _)| *distance)
    }
}

fn state_of(entry: &Entry) -> State {
    if entry.is_complete() { State::Settled } else { State::Open }
}
