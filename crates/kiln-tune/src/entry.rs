//! What tuning found for one problem.

use serde::{Deserialize, Serialize};

use crate::Key;

/// What tuning found for one class of calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// The class.
    #[serde(flatten)]
    pub key: Key,
    /// The variant to run.
    pub choice: String,
    /// What became of each variant.
    pub outcomes: Vec<Outcome>,
}

/// What became of one variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Its name.
    pub variant: String,
    /// The finding.
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// The finding about one variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It agrees with the baseline.
    Timed {
        /// The time of its fastest call.
        seconds: f64,
    },
    /// It disagrees with the baseline, or writes where it must not.
    Wrong {
        /// What differs.
        reason: String,
    },
    /// It does not compile or launch, or it panics.
    Failed {
        /// The error.
        reason: String,
    },
    /// It was far behind on a problem of nearly the same size.
    Skipped,
    /// The budget ran out first.
    Untried,
}

impl Verdict {
    pub(crate) fn seconds(&self) -> Option<f64> {
        if let Self::Timed { seconds } = self { Some(*seconds) } else { None }
    }
}

impl Entry {
    /// What became of `variant`.
    pub fn verdict(&self, variant: &str) -> Option<&Verdict> {
        self.outcomes.iter().find(|outcome| outcome.variant == variant).map(|outcome| &outcome.verdict)
    }

    /// Whether no variant is left to try.
    pub fn is_complete(&self) -> bool {
        self.outcomes.iter().all(|outcome| outcome.verdict != Verdict::Untried)
    }

    /// The choice, if it is one of `variants` and was found right. A file may say anything.
    pub(crate) fn choice_among(&self, variants: &[&'static str]) -> Option<&'static str> {
        self.verdict(&self.choice)?.seconds()?;
        variants.iter().copied().find(|variant| *variant == self.choice)
    }

    /// The time of `variant` over that of the choice, if both were timed.
    pub(crate) fn handicap(&self, variant: &str) -> Option<f64> {
        Some(self.verdict(variant)?.seconds()? / self.verdict(&self.choice)?.seconds()?)
    }
}
