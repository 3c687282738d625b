//! Faults that only a kernel can see, such as a bad index.
//!
//! A launch that can fault owns one word of a flag buffer. Its output, and all that is computed from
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

/// A set of words of the flag buffer.
pub(crate) type Slots = u128;

const SLOTS: usize = Slots::BITS as usize;

/// The most index tensors that one operator can watch.
pub(crate) const MAX_WATCHES: usize = 16;

/// The last of the slots belong to graphs, for as long as those live. The rest are used once.
const KEPT: usize = 32;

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
    /// tensor as it is broadcast, and gives 0. Positions saturate at 2^32 - 2.
    pub fn checked<I: Numeric>(&mut self, index: I, position: usize) -> usize {
        // Either type may be the narrower.
        let at = usize::cast_from(index);
        let valid = index >= I::from_int(0) && I::cast_from(at) == index && at < self.bound;
        if !valid {
            self.flags[self.slot] = min(position, 0xffff_fffeusize) as u32 + 1;
        }
        select(valid, at, 0usize)
    }
}

/// The launch argument of an [`IndexFault`].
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
        // SAFETY: `Faults::new` sizes the buffer to `SLOTS` words.
        let flags = unsafe { BufferArg::from_raw_parts(flags.bound(), SLOTS) };
        <usize as LaunchArg>::register(*slot, launcher);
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
#[derive(PartialEq)]
pub(crate) struct Meaning {
    pub op: &'static str,
    pub argument: &'static str,
    pub bound: usize,
}

/// A job's need for a flag.
pub(crate) struct Watch {
    meaning: Meaning,
    place: Place,
}

impl Watch {
    pub fn new(meaning: Meaning) -> (Self, IndexFaultArg) {
        let arg = IndexFaultArg { place: Place::default(), bound: meaning.bound };
        (Self { meaning, place: arg.place.clone() }, arg)
    }
}

/// A graph's slots.
#[derive(Default)]
pub(crate) struct Kept(Vec<(usize, Arc<Meaning>)>);

/// The flags in use, and the buffers that depend on them.
pub(crate) struct Faults {
    flags: Arc<Storage>,
    /// The slots that may have been raised since the flags were last read.
    armed: Vec<(usize, Arc<Meaning>)>,
    /// The number of slots for single use that are among them.
    used: usize,
    kept: [Weak<Meaning>; KEPT],
    suspects: Vec<Weak<Storage>>,
}

impl Faults {
    pub fn new() -> Self {
        let flags = Storage::new(SLOTS * size_of::<u32>());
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
    pub fn watch(&mut self, Watch { meaning, place }: Watch) -> Slots {
        let slot = self.used;
        self.used += 1;
        self.armed.push((slot, Arc::new(meaning)));
        self.assign(&place, slot)
    }

    /// Gives `watch` a slot for as long as `kept` lives, if one is free. Those that mean the same
    /// share one.
    pub fn keep(&mut self, Watch { meaning, place }: Watch, kept: &mut Kept) -> Option<Slots> {
        if let Some((slot, _)) = kept.0.iter().find(|(_, other)| **other == meaning) {
            return Some(self.assign(&place, *slot));
        }
        let (free, meaning) =
            (self.kept.iter().position(|owner| owner.strong_count() == 0)?, Arc::new(meaning));
        self.kept[free] = Arc::downgrade(&meaning);
        kept.0.push((SLOTS - KEPT + free, meaning));
        Some(self.assign(&place, SLOTS - KEPT + free))
    }

    /// Notes that a graph is about to run.
    pub fn arm(&mut self, kept: &Kept) {
        self.armed.retain(|(armed, _)| kept.0.iter().all(|(slot, _)| slot != armed));
        self.armed.extend_from_slice(&kept.0);
    }

    fn assign(&self, place: &Place, slot: usize) -> Slots {
        place.get_or_init(|| (self.flags.clone(), slot));
        1 << slot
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
            download::<u32>(client, &self.flags, 0..SLOTS)
        });
        let verdict = |(slot, meaning): (usize, Arc<Meaning>)| {
            let Meaning { op, argument, bound } = *meaning;
            match &flags {
                Ok(flags) => flags[slot].checked_sub(1).map(|position| {
                    (slot, Error::IndexOutOfRange { op, argument, position: position as usize, bound })
                }),
                Err(error) => Some((slot, error.clone())),
            }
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
