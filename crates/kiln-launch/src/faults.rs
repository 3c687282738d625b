//! Faults that only a kernel can see, such as a bad index.
//!
//! A launch that can fault owns one word of a flag buffer. Its output, and all that is computed from
//! it, is suspect until the next read looks at the flags; then it is cleared or fails for good.

// The derives below generate public items without docs.
#![allow(missing_docs)]

use std::sync::{Arc, Weak};

use cubecl::{client::Client, prelude::*};

use crate::{Error, Result, storage::Storage};

/// A set of words of the flag buffer.
pub(crate) type Slots = u128;

const SLOTS: usize = Slots::BITS as usize;

/// The most suspect buffers that are tracked before the flags are read, to bound memory.
const MAX_SUSPECTS: usize = 4096;

/// Where a kernel reports an index that is out of range. Get one from
/// [`Launch::index_fault`](crate::Launch::index_fault).
#[derive(CubeType)]
pub struct IndexFault {
    flags: Box<[u32]>,
    slot: usize,
    bound: usize,
}

#[cube]
impl IndexFault {
    /// Gives `index` if it is in range. Otherwise reports `position`, its place in the index
    /// tensor, and gives 0.
    pub fn checked<I: Numeric>(&mut self, index: I, position: usize) -> usize {
        let valid = index >= I::from_int(0) && index < I::cast_from(self.bound);
        if !valid {
            self.flags[self.slot] = position as u32 + 1;
        }
        select(valid, usize::cast_from(index), 0usize)
    }
}

/// The launch argument of an [`IndexFault`].
pub struct IndexFaultArg {
    flags: Arc<Storage>,
    slot: usize,
    bound: usize,
}

impl LaunchArg for IndexFault {
    type RuntimeArg = IndexFaultArg;
    type CompilationArg = BufferCompilationArg;

    fn register(arg: IndexFaultArg, launcher: &mut KernelLauncher) -> BufferCompilationArg {
        // SAFETY: `Faults::new` sizes the buffer to `SLOTS` words.
        let flags = unsafe { BufferArg::from_raw_parts(arg.flags.bound(), SLOTS) };
        <usize as LaunchArg>::register(arg.slot, launcher);
        <usize as LaunchArg>::register(arg.bound, launcher);
        <[u32]>::register(flags, launcher)
    }

    fn expand(arg: &BufferCompilationArg, builder: &mut KernelBuilder) -> IndexFaultExpand {
        IndexFaultExpand {
            slot: <usize as LaunchArg>::expand(&(), builder),
            bound: <usize as LaunchArg>::expand(&(), builder),
            flags: <Box<[u32]> as LaunchArg>::expand(arg, builder),
        }
    }
}

/// What a flag means if it is raised.
pub(crate) struct Watch {
    pub op: &'static str,
    pub argument: &'static str,
    pub bound: usize,
}

/// The flags in use, and the buffers that depend on them.
pub(crate) struct Faults {
    flags: Arc<Storage>,
    watches: Vec<Watch>,
    suspects: Vec<Weak<Storage>>,
}

impl Faults {
    pub fn new() -> Self {
        let flags = Storage::new(SLOTS * size_of::<u32>());
        Self { flags, watches: Vec::new(), suspects: Vec::new() }
    }

    /// Whether the flags must be read before another operator is queued. Half of them are kept for
    /// that operator.
    pub fn is_full(&self) -> bool {
        self.watches.len() >= SLOTS / 2 || self.suspects.len() >= MAX_SUSPECTS
    }

    pub fn watch(&mut self, watch: Watch) -> (IndexFaultArg, Slots) {
        let slot = self.watches.len();
        assert!(slot < SLOTS, "an operator watches at most {} index tensors", SLOTS / 2);
        let arg = IndexFaultArg { flags: self.flags.clone(), slot, bound: watch.bound };
        self.watches.push(watch);
        (arg, 1 << slot)
    }

    /// Makes the flag buffer ready to be bound.
    pub fn prepare(&self, client: &Client) {
        self.flags.allocate_lasting(client, Some(Vec::new()));
    }

    pub fn track(&mut self, suspect: &Arc<Storage>) {
        self.suspects.push(Arc::downgrade(suspect));
    }

    /// Reads the flags, and clears or fails every suspect. All launches must have been submitted.
    pub fn resolve(&mut self, read: impl FnOnce(&Storage) -> Result<Vec<u32>>) {
        if self.watches.is_empty() {
            return;
        }
        let flags = read(&self.flags);
        let verdict = |(slot, &Watch { op, argument, bound }): (usize, &Watch)| match &flags {
            Ok(flags) => flags[slot].checked_sub(1).map(|position| {
                (slot, Error::IndexOutOfRange { op, argument, position: position as usize, bound })
            }),
            Err(error) => Some((slot, error.clone())),
        };
        let raised: Vec<_> = self.watches.iter().enumerate().filter_map(verdict).collect();
        for suspect in self.suspects.drain(..).filter_map(|suspect| suspect.upgrade()) {
            let mut health = suspect.health();
            let slots = std::mem::take(&mut health.suspects);
            if let Some((_, error)) = raised.iter().find(|(slot, _)| slots >> slot & 1 == 1) {
                health.failure.get_or_insert_with(|| error.clone());
            }
        }
        match raised.is_empty() {
            true => self.watches.clear(),
            false => *self = Self::new(),
        }
    }
}
