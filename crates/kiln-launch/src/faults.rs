//! Faults that only a kernel can see, such as a bad index.
//!
//! A launch that can fault owns one slot of a flag buffer. Its output, and all that is computed from
//! it, is suspect until the next read looks at the flags; then it is cleared or fails for good.

// The derives below generate public items without docs.
#![allow(missing_docs)]

use std::sync::{Arc, OnceLock, Weak};

use cubecl::{bytes::Bytes, client::Client, prelude::*};

use crate::{
    Error,
    runner::{download, guarded},
    storage::Storage,
};

/// A set of slots of the flag buffer.
pub(crate) type Slots = u128;

const SLOTS: usize = Slots::BITS as usize;

/// The distance between slots, of which only the first word counts. A kernel is given the buffer from its slot on,
/// and any device can bind one at a multiple of this.
pub(crate) const SLOT_BYTES: usize = 256;
const SLOT_WORDS: usize = SLOT_BYTES / size_of::<u32>();

/// The most index tensors that one operator can watch.
pub(crate) const MAX_WATCHES: usize = 16;

/// The last of the slots belong to graphs, for as long as those live. The rest are used once.
const KEPT: usize = 32;

/// The most suspect buffers that are tracked before the flags are read, to bound memory.
const MAX_SUSPECTS: usize = 4096;

/// Where a kernel reports an index that is out of range, or a row that is at fault. Get one from
/// [`Launch::index_fault`](crate::Launch::index_fault) or [`pivot_fault`](crate::Launch::pivot_fault).
#[derive(CubeType)]
pub struct IndexFault {
    flag: Box<[u32]>,
    bound: usize,
}

#[cube]
impl IndexFault {
    /// Gives `index` if it is in range. Otherwise reports `position`, its place in the index
    /// tensor as it is broadcast, and gives 0. Positions saturate at 2^32 - 2.
    pub fn checked<I: Numeric>(&mut self, index: I, position: usize) -> usize {
        // Either type may be the narrower.
        let at = usize::cast_from(index);
        let valid = index >= I::from_int(0) && I::cast_from(at) == index && at < self.bound;
        if !valid {
            self.flag[0usize] = min(position, 0xffff_fffeusize) as u32 + 1;
        }
        select(valid, at, 0usize)
    }

    /// Reports `row`, unless an earlier step has reported one.
    pub fn raise(&mut self, row: usize) {
        if self.flag[0usize] == 0 {
            self.flag[0usize] = row as u32 + 1;
        }
    }
}

/// The launch argument of an [`IndexFault`]. Its clones share the flag, among the kernels of one call.
#[derive(Clone)]
pub struct IndexFaultArg {
    place: Place,
    bound: usize,
}

/// The flag buffer and a slot in it, once the job is about to run.
type Place = Arc<OnceLock<(Arc<Storage>, usize)>>;

impl LaunchArg for IndexFault {
    type RuntimeArg = IndexFaultArg;
    type CompilationArg = BufferCompilationArg;

    fn register(arg: IndexFaultArg, launcher: &mut KernelLauncher) -> BufferCompilationArg {
        let (flags, slot) = arg.place.get().expect("a kernel takes only its own launch's faults");
        // SAFETY: the buffer has a word at each slot.
        let flag =
            unsafe { BufferArg::from_raw_parts(flags.bound().offset_start((slot * SLOT_BYTES) as u64), 1) };
        <usize as LaunchArg>::register(arg.bound, launcher);
        <[u32]>::register(flag, launcher)
    }

    fn expand(arg: &BufferCompilationArg, builder: &mut KernelBuilder) -> IndexFaultExpand {
        IndexFaultExpand {
            bound: <usize as LaunchArg>::expand(&(), builder),
            flag: <Box<[u32]> as LaunchArg>::expand(arg, builder),
        }
    }
}

/// What a flag means if it is raised.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Meaning {
    Index { op: &'static str, argument: &'static str, bound: usize },
    Pivot { op: &'static str },
}

impl Meaning {
    fn error(self, position: usize) -> Error {
        match self {
            Self::Index { op, argument, bound } => Error::IndexOutOfRange { op, argument, position, bound },
            Self::Pivot { op } => Error::ZeroPivot { op, row: position },
        }
    }
}

/// A job's need for a flag.
pub(crate) struct Watch {
    meaning: Meaning,
    /// Where its kernels learn of their slot, unless they are packed.
    place: Option<Place>,
}

impl Watch {
    pub fn new(meaning: Meaning) -> (Self, IndexFaultArg) {
        let bound = if let Meaning::Index { bound, .. } = meaning { bound } else { 0 };
        let arg = IndexFaultArg { place: Place::default(), bound };
        (Self { meaning, place: Some(arg.place.clone()) }, arg)
    }

    pub fn of_packed(meaning: Meaning) -> Self {
        Self { meaning, place: None }
    }

    /// Tells its kernels of their slot.
    pub fn assign(self, flags: &Arc<Storage>, slot: usize) -> Meaning {
        if let Some(place) = self.place {
            place.get_or_init(|| (flags.clone(), slot));
        }
        self.meaning
    }
}

/// The set of these slots.
pub(crate) fn set_of(slots: &[usize]) -> Slots {
    slots.iter().fold(0, |set, slot| set | 1 << slot)
}

/// A graph's slots.
#[derive(Default)]
pub(crate) struct Kept(Vec<(usize, Arc<Meaning>)>);

/// The flags in use, and the buffers that depend on them.
pub(crate) struct Faults {
    flags: Arc<Storage>,
    /// The slots that may have been raised since the flags were last read.
    armed: Vec<(usize, Meaning)>,
    /// The number of slots for single use that are among them.
    used: usize,
    kept: [Weak<Meaning>; KEPT],
    suspects: Vec<Weak<Storage>>,
}

impl Faults {
    pub fn new() -> Self {
        let flags = Storage::new(SLOTS * SLOT_BYTES);
        Self { flags, armed: Vec::new(), used: 0, kept: Default::default(), suspects: Vec::new() }
    }

    /// Whether the flags must be read before another operator runs.
    pub fn is_full(&self) -> bool {
        self.used + MAX_WATCHES > SLOTS - KEPT || self.suspects.len() >= MAX_SUSPECTS
    }

    pub fn flags(&self) -> &Arc<Storage> {
        &self.flags
    }

    /// Whether a flag may have been raised since they were last read.
    pub fn is_armed(&self) -> bool {
        !self.armed.is_empty()
    }

    /// Gives `watch` a slot until the flags are next read.
    pub fn watch(&mut self, watch: Watch) -> usize {
        let slot = self.used;
        self.used += 1;
        self.armed.push((slot, watch.assign(&self.flags, slot)));
        slot
    }

    /// Gives `watch` a slot for as long as `kept` lives, if one is free. Those that mean the same
    /// share one.
    pub fn keep(&mut self, watch: Watch, kept: &mut Kept) -> Option<usize> {
        let slot = match kept.0.iter().find(|(_, other)| **other == watch.meaning) {
            Some(&(slot, _)) => slot,
            None => {
                let free = self.kept.iter().position(|owner| owner.strong_count() == 0)?;
                let meaning = Arc::new(watch.meaning);
                self.kept[free] = Arc::downgrade(&meaning);
                kept.0.push((SLOTS - KEPT + free, meaning));
                SLOTS - KEPT + free
            }
        };
        watch.assign(&self.flags, slot);
        Some(slot)
    }

    /// Notes that a graph is about to run.
    pub fn arm(&mut self, kept: &Kept) {
        self.armed.retain(|(armed, _)| kept.0.iter().all(|(slot, _)| slot != armed));
        self.armed.extend(kept.0.iter().map(|(slot, meaning)| (*slot, **meaning)));
    }

    /// Makes the flag buffer ready to be bound.
    pub fn prepare(&self, client: &Client) {
        self.flags.allocate_lasting(client, Some(Vec::new()));
    }

    pub fn track(&mut self, suspect: &Arc<Storage>) {
        self.suspects.push(Arc::downgrade(suspect));
    }

    /// Reads the flags, and clears or fails every suspect.
    pub fn resolve(&mut self, client: &Client) {
        let flags = guarded("read", || {
            self.prepare(client);
            download::<u32>(client, &self.flags, 0..SLOTS * SLOT_WORDS)
        });
        let verdict = |(slot, meaning): (usize, Meaning)| match &flags {
            Ok(flags) => flags[slot * SLOT_WORDS].checked_sub(1).map(|at| (slot, meaning.error(at as usize))),
            Err(error) => Some((slot, error.clone())),
        };
        let raised: Vec<_> = self.armed.drain(..).filter_map(verdict).collect();
        self.used = 0;
        for suspect in self.suspects.drain(..).filter_map(|suspect| suspect.upgrade()) {
            let mut health = suspect.health();
            let slots = std::mem::take(&mut health.suspects);
            if let Some((_, error)) = raised.iter().find(|(slot, _)| slots >> slot & 1 == 1) {
                health.failure.get_or_insert_with(|| error.clone());
            }
        }
        if !raised.is_empty() {
            // The buffer itself stays, because graphs point at it.
            client.write(&self.flags.bound(), Bytes::from_bytes_vec(vec![0; self.flags.bytes]));
        }
    }
}
