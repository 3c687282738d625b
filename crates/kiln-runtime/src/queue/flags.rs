//! A GPU's fault flags, by which kernels report what only they can see, such as a bad index.
//!
//! Each flag of a job is a slot in one buffer. Until the host next reads that, all that depends on the job carries the
//! slot as a pending error. A kernel that would write state is guarded: a gate kernel folds the slots that it depends
//! on into one word, and it returns at once if that is set.

use std::sync::{Arc, Weak};

use cubecl::{client::Client, prelude::*, server::Handle};

use super::job::{FLAG_BYTES, Fault, MAX_FLAGS};
use crate::{
    Error,
    buffer::{Buffer, Failure, FlagSet},
    catch_panic,
    cubecl::{download, to_bytes},
};

const SLOTS: usize = FlagSet::BITS as usize;
const SLOT_WORDS: usize = FLAG_BYTES / size_of::<u32>();
const BYTES: usize = SLOTS * FLAG_BYTES;

/// The last of the slots belong to graphs, for as long as those live. The rest are used once.
const KEPT: usize = 32;

/// The most pending marks that are tracked before the flags are read, to bound memory.
const MAX_TRACKED: usize = 4096;

/// A slot that may be raised.
#[derive(Clone)]
struct Armed {
    slot: usize,
    fault: Fault,
    /// The slots whose failure it shares if they are raised too, as it is then only their consequence.
    causes: FlagSet,
}

/// A graph's slots.
#[derive(Default)]
pub(super) struct GraphFlags {
    lease: Arc<()>,
    slots: Vec<Armed>,
    gate: Option<usize>,
}

impl GraphFlags {
    pub fn all(&self) -> FlagSet {
        self.slots.iter().fold(0, |all, armed| all | 1 << armed.slot)
    }

    /// Notes that `slot` is only a consequence of `causes`, if one of those is raised too.
    pub fn add_causes(&mut self, slot: usize, causes: FlagSet) {
        self.slots.iter_mut().filter(|armed| armed.slot == slot).for_each(|armed| armed.causes |= causes);
    }
}

/// The flags in use, and the buffers that depend on them.
#[derive(Default)]
pub(super) struct Flags {
    buffer: Option<Handle>,
    armed: Vec<Armed>,
    /// The number of slots for single use that are taken.
    used: usize,
    kept: [Weak<()>; KEPT],
    /// The gates so far, as (stream slot, flags, gate's slot).
    gates: Vec<(usize, FlagSet, usize)>,
    tracked: Vec<Weak<Buffer>>,
}

impl Flags {
    /// Whether the flags must be read before another job runs.
    pub fn is_full(&self) -> bool {
        self.used + MAX_FLAGS >= SLOTS - KEPT || self.tracked.len() >= MAX_TRACKED
    }

    /// Whether one of `flags` may have been raised since they were last read.
    pub fn is_armed(&self, flags: FlagSet) -> bool {
        self.armed.iter().any(|armed| flags >> armed.slot & 1 == 1)
    }

    /// The buffer from `slot` on.
    pub fn handle(&mut self, client: &Client, slot: usize) -> Handle {
        let buffer = self.buffer.get_or_insert_with(|| client.create(to_bytes(Vec::new(), BYTES)));
        buffer.clone().offset_start((slot * FLAG_BYTES) as u64)
    }

    /// A slot for `fault`, until the flags are next read.
    pub fn arm(&mut self, fault: Fault, causes: FlagSet) -> usize {
        self.armed.push(Armed { slot: self.used, fault, causes });
        self.used += 1;
        self.used - 1
    }

    /// A slot for `fault` in `graph`, if one is free.
    pub fn keep(&mut self, graph: &mut GraphFlags, fault: Fault) -> Option<usize> {
        graph.gate = Some(graph.gate.or_else(|| self.lease(&graph.lease))?);
        Some(graph.slots.push_mut(Armed { slot: self.lease(&graph.lease)?, fault, causes: 0 }).slot)
    }

    fn lease(&mut self, lease: &Arc<()>) -> Option<usize> {
        let is_free =
            |at: &usize| self.kept[*at].strong_count() == 0 && !self.is_armed(1 << (SLOTS - KEPT + at));
        let free = (0..KEPT).find(is_free)?;
        self.kept[free] = Arc::downgrade(lease);
        Some(SLOTS - KEPT + free)
    }

    /// Notes that `graph` is about to run. Its slots are not armed already.
    pub fn arm_graph(&mut self, graph: &GraphFlags) {
        self.armed.extend_from_slice(&graph.slots);
    }

    /// A guard that is set if any of `flags` is, for the stream slot of `client`. Those flags are final.
    pub fn guard(&mut self, client: &Client, stream_slot: usize, flags: FlagSet) -> Handle {
        let known = self.gates.iter().find(|gate| (gate.0, gate.1) == (stream_slot, flags));
        let slot = match known {
            _ if flags.is_power_of_two() => flags.trailing_zeros() as usize,
            Some(&(.., slot)) => slot,
            None => {
                self.gates.push((stream_slot, flags, self.used));
                self.used += 1;
                self.gate(client, flags, self.used - 1);
                self.used - 1
            }
        };
        self.handle(client, slot)
    }

    /// The guard of `graph`, which has a flag. With an `update`, it is first set to whether any of those flags is raised by now.
    pub fn graph_guard(&mut self, client: &Client, graph: &GraphFlags, update: Option<FlagSet>) -> Handle {
        let slot = graph.gate.expect("a graph's first flag comes with a gate");
        if let Some(flags) = update {
            self.gate(client, flags, slot);
        }
        self.handle(client, slot)
    }

    fn gate(&mut self, client: &Client, flags: FlagSet, slot: usize) {
        let (one, [a, b, c, d]) = (CubeCount::new_single(), [0, 32, 64, 96].map(|low| (flags >> low) as u32));
        // SAFETY: that is the length of the buffer, and the kernel touches only the first word of each slot.
        unsafe {
            let words = BufferArg::from_raw_parts(self.handle(client, 0), SLOTS * SLOT_WORDS);
            gate_kernel::launch_unchecked(client, one, CubeDim::new_single(), words, a, b, c, d, slot as u32);
        }
    }

    /// Notes that `buffer` has got a pending mark.
    pub fn track(&mut self, buffer: &Arc<Buffer>) {
        self.tracked.push(Arc::downgrade(buffer));
    }

    /// Reads the flags, and resolves every pending mark.
    pub fn resolve(&mut self, client: &Client) {
        let read =
            || download(client, self.handle(client, 0), 0..BYTES, bytemuck::pod_collect_to_vec::<u8, u32>);
        let (words, mut raised) = (catch_panic(read).flatten(), Vec::<(FlagSet, Failure)>::new());
        for Armed { slot, fault, causes } in self.armed.drain(..) {
            let error = match &words {
                Ok(words) => fault.error(words[slot * SLOT_WORDS]),
                Err(reason) => Some(Error::device("read", reason)),
            };
            let cause =
                raised.iter().find(|(flag, _)| flag & causes != 0).map(|(_, failure)| failure.clone());
            raised.extend(error.map(|error| (1 << slot, cause.unwrap_or_else(|| Failure::new(error)))));
        }
        for buffer in self.tracked.drain(..).filter_map(|buffer| buffer.upgrade()) {
            buffer.state().errors.resolve(&raised);
        }
        (self.used, self.gates) = (0, Vec::new());
        if !raised.is_empty() {
            // The buffer itself stays, because graphs point at it.
            client.write(&self.handle(client, 0), to_bytes(Vec::new(), BYTES));
        }
    }
}

/// One unit sets the slot `gate` to whether any is raised among those whose bits are set in `a` to `d`.
#[cube(launch_unchecked)]
fn gate_kernel(words: &mut [u32], a: u32, b: u32, c: u32, d: u32, gate: u32) {
    let any = any_raised(&*words, a, 0usize)
        | any_raised(&*words, b, 32usize)
        | any_raised(&*words, c, 64usize)
        | any_raised(&*words, d, 96usize);
    words[gate as usize * SLOT_WORDS] = any;
}

#[cube]
fn any_raised(words: &[u32], bits: u32, first: usize) -> u32 {
    let mut any = 0u32;
    #[unroll]
    for bit in 0..32usize {
        any |= words[(first + bit) * SLOT_WORDS] * ((bits >> bit as u32) & 1);
    }
    any
}
