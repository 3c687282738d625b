//! Buffers: memory on a device, and whether its contents can be trusted.

mod errors;
mod extent;
mod region;

use std::sync::{
    Arc, MutexGuard,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use cubecl::server::Handle;
pub(crate) use errors::{ErrorState, Failure, FlagSet, Origin, Outcome};
pub use region::Region;

use crate::{
    Lock,
    cpu::Block,
    cubecl::{BufferRef, Uses},
};

/// The memory behind tensors. A result's is allocated when its job runs, so that the temporaries of queued jobs
/// reuse each other's space.
pub struct Buffer {
    /// Its identity and its size.
    pub reference: BufferRef,
    pub(crate) has_other_owner: bool,
    read_only: AtomicBool,
    frozen: AtomicBool,
    shared: AtomicBool,
    state: Lock<State>,
}

/// Once a job may use the buffer, this changes only under its queue's lock.
pub(crate) struct State {
    pub memory: Memory,
    pub errors: ErrorState,
    pub uses: Uses,
}

#[cfg_attr(not(feature = "cpu"), expect(dead_code))]
pub(crate) enum Memory {
    Unallocated,
    /// Host memory that only kiln can write. While a reader holds the block too, a write goes to a copy.
    Own(Arc<Block>),
    /// Host memory that its owner can reach.
    Foreign(Block),
    /// A buffer of CubeCL's.
    Device(Handle),
    /// A buffer of CubeCL's CPU runtime, at a fixed address.
    Pinned {
        handle: Handle,
        _pin: Block,
    },
    /// A borrow that has ended.
    Revoked,
}

impl Buffer {
    /// One with no memory yet.
    pub fn new(bytes: usize) -> Arc<Self> {
        Self::with(bytes, Memory::Unallocated)
    }

    /// One in `block`, which only kiln will write. It is for the CPU.
    pub fn owning(block: Block) -> Arc<Self> {
        Self::with(block.bytes(), Memory::Own(Arc::new(block)))
    }

    /// One in `block`, which its owner may use between kiln's jobs. It is for the CPU.
    pub fn borrowing(block: Block) -> Arc<Self> {
        Self::with(block.bytes(), Memory::Foreign(block))
    }

    pub(crate) fn with(bytes: usize, memory: Memory) -> Arc<Self> {
        Arc::new(Self {
            reference: BufferRef::new(bytes),
            has_other_owner: match &memory {
                Memory::Own(block) => block.has_other_owner(),
                other => matches!(other, Memory::Foreign(_)),
            },
            read_only: false.into(),
            frozen: false.into(),
            shared: false.into(),
            state: Lock::new(State { memory, errors: ErrorState::default(), uses: Uses::default() }),
        })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.reference.bytes
    }

    /// Notes that no job may write it.
    pub fn make_read_only(&self) {
        self.read_only.store(true, Relaxed);
    }

    /// Whether no job may write it.
    pub fn is_read_only(&self) -> bool {
        self.read_only.load(Relaxed)
    }

    /// Makes it read-only, and notes that kernels rely on its contents.
    pub fn freeze(&self) {
        self.make_read_only();
        self.frozen.store(true, Relaxed);
    }

    /// Whether it has been [frozen](Self::freeze).
    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    /// Notes that another framework on CubeCL can reach it.
    pub fn share(&self) {
        self.shared.store(true, Relaxed);
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl Memory {
    pub fn handle(&self) -> Option<&Handle> {
        if let Self::Device(handle) | Self::Pinned { handle, .. } = self { Some(handle) } else { None }
    }
}

/// The part of a buffer that a job or a read uses.
#[derive(Clone)]
pub struct Access {
    /// The buffer.
    pub buffer: Arc<Buffer>,
    /// The part.
    pub region: Region,
    /// Whether it is *state*: an output that is also an input, and so keeps its values if the job is skipped.
    pub is_state: bool,
    /// Whether its elements are integers, and so may be indices.
    pub has_integers: bool,
}

impl Access {
    /// All of `buffer`.
    pub fn whole(buffer: Arc<Buffer>) -> Self {
        Self { region: Region::dense(0..buffer.bytes()), buffer, is_state: false, has_integers: false }
    }
}
