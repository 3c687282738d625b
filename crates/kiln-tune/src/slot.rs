//! A problem that this process has met, and whether it is due to be measured.

use std::time::Duration;

use crate::{Key, Policy, drift::Drift};

/// The fewest calls of a hot problem, however long they take.
const HOT_CALLS: usize = 8;

/// The most autotuning runs that a problem gets in a row, if they end unfinished.
const MAX_ATTEMPTS: usize = 3;

pub(crate) struct Slot {
    pub key: Key,
    /// What its calls run.
    pub variant: &'static str,
    pub state: State,
    pub drift: Drift,
    /// Its calls since the last autotuning run, and the time that they took by the roofline.
    calls: usize,
    heat: f64,
    races: usize,
    is_preloaded: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// It runs a guess: the operator's, or a neighbour's choice.
    Guessed,
    /// It runs a checked variant, but others are untried or its time has drifted.
    Open,
    /// A thread is measuring it. The others go on as before.
    Tuning,
    Settled,
    /// It cannot be measured.
    Refused,
}

/// How long an autotuning run may take.
#[derive(Clone, Copy)]
pub(crate) enum Budget {
    Within(Duration),
    Unlimited,
}

impl Slot {
    pub fn new(key: Key, variant: &'static str, state: State) -> Self {
        Self {
            key,
            variant,
            state,
            drift: Drift::default(),
            calls: 0,
            heat: 0.0,
            races: 0,
            is_preloaded: false,
        }
    }

    /// Notes `calls` calls of about `seconds` each. If that makes it due, it is being tuned from now on.
    pub fn call(&mut self, policy: Policy, calls: usize, seconds: f64) -> Option<Budget> {
        if !matches!(self.state, State::Guessed | State::Open) {
            return None;
        }
        self.calls = self.calls.saturating_add(calls);
        self.heat += calls as f64 * seconds;
        let is_hot = |after: Duration| self.calls >= HOT_CALLS && self.heat >= after.as_secs_f64();
        let budget = match policy {
            Policy::Hot { after, budget } if is_hot(after) && self.races < MAX_ATTEMPTS => {
                Budget::Within(budget)
            }
            Policy::Measure { budget } if self.races == 0 => Budget::Within(budget),
            Policy::Exhaustive => Budget::Unlimited,
            _ => return None,
        };
        (self.state, self.calls, self.heat, self.races) = (State::Tuning, 0, 0.0, self.races + 1);
        Some(budget)
    }

    /// Whether it has just come half way to being hot, which leaves time to compile its variants before the autotuning
    /// run.
    pub fn turns_warm(&mut self, policy: Policy) -> bool {
        let is_warm = matches!(policy, Policy::Hot { after, .. }
            if !after.is_zero() && self.calls >= HOT_CALLS / 2 && self.heat >= after.as_secs_f64() / 2.0);
        is_warm && !std::mem::replace(&mut self.is_preloaded, true)
    }

    /// Makes a settled problem due again.
    pub fn reopen(&mut self) {
        (self.state, self.races) = (State::Open, 0);
    }
}
