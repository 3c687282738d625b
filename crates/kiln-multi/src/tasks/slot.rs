//! Where one thread leaves a value for others.

use std::sync::{Mutex, OnceLock};

use kiln::Result;

use crate::lock;

/// It is filled once, and lets go of its value when the last of a known number of readers has it.
pub(super) struct Slot<T> {
    outcome: OnceLock<Result<()>>,
    /// The value, and the readers to come.
    held: Mutex<(Option<T>, usize)>,
}

impl<T: Clone> Slot<T> {
    pub fn new(readers: usize) -> Self {
        Self { outcome: OnceLock::new(), held: Mutex::new((None, readers)) }
    }

    pub fn fill(&self, value: Result<T>) {
        let keep = |value| {
            let (held, readers) = &mut *lock(&self.held);
            *held = (*readers > 0).then_some(value);
        };
        let _ = self.outcome.set(value.map(keep));
    }

    pub fn is_filled(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Sleeps until it is filled.
    pub fn wait(&self) -> Result<()> {
        self.outcome.wait().clone()
    }

    /// Sleeps until it is filled, and counts as a reader. One too many gets nothing.
    pub fn read(&self) -> Result<Option<T>> {
        self.wait()?;
        let (held, readers) = &mut *lock(&self.held);
        *readers = readers.saturating_sub(1);
        Ok(if *readers == 0 { held.take() } else { held.clone() })
    }
}
