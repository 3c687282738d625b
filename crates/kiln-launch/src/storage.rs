//! A device buffer, and whether its contents can be trusted.

use std::sync::{
    Arc, Mutex, MutexGuard, OnceLock, PoisonError,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use cubecl::{bytes::Bytes, client::Client, server::Handle};
use cubecl_environment::stream::StreamId;

use crate::{Error, faults::Slots, lanes::Uses, packed::stand_in};

/// Why a kernel cannot be launched on a buffer that its job does not know.
pub(crate) const FOREIGN: &str = "a kernel takes only its operator's inputs, output and scratch";

/// Buffers are padded to this many bytes, and reads start at a multiple of it: wgpu copies whole
/// words only.
pub(crate) const GRANULE: usize = 16;

/// The size from which a long-lived buffer stays out of CubeCL's pool. The pool sizes its pages by
/// the largest buffer it has seen and keeps them, so weights would inflate it for good.
const UNPOOLED_BYTES: usize = 1 << 20;

/// What is known to be, or may turn out to be, wrong with a buffer's contents.
#[derive(Clone, Default)]
pub(crate) struct Health {
    pub failure: Option<Error>,
    /// The fault flags that its contents depend on, and that have not been read yet.
    pub suspects: Slots,
}

impl Health {
    pub fn merge(&mut self, other: &Health) {
        self.suspects |= other.suspects;
        if self.failure.is_none() {
            self.failure.clone_from(&other.failure);
        }
    }
}

/// The memory behind tensors. It is allocated when the queue first needs it, so that the
/// temporaries of queued operators reuse each other's space.
pub(crate) struct Storage {
    pub bytes: usize,
    /// The first bytes, which hold all elements. In another's allocation that is as far as any import reaches.
    used: AtomicUsize,
    shared: AtomicBool,
    frozen: AtomicBool,
    handle: OnceLock<Handle>,
    health: Mutex<Health>,
    uses: Mutex<Uses>,
    #[cfg(feature = "cpu")]
    pub pinned: OnceLock<Pinned>,
}

/// Where a buffer lies in the host's memory, and what keeps CubeCL from moving it.
#[cfg(feature = "cpu")]
pub(crate) struct Pinned {
    pub address: usize,
    pub _guard: Mutex<Box<dyn Send>>,
}

impl Storage {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            bytes,
            used: bytes.into(),
            shared: false.into(),
            frozen: false.into(),
            handle: OnceLock::new(),
            health: Mutex::default(),
            uses: Mutex::default(),
            #[cfg(feature = "cpu")]
            pinned: OnceLock::new(),
        })
    }

    /// All of an allocation of someone else's. It may lack the padding.
    pub fn of(handle: Handle) -> Arc<Self> {
        let storage = Self::new(handle.size() as usize);
        storage.used.store(0, Relaxed);
        storage.handle.get_or_init(|| handle);
        storage
    }

    /// Notes that another framework can reach it, and has elements in its first `used` bytes.
    pub fn share(&self, used: usize) {
        self.shared.store(true, Relaxed);
        self.used.fetch_max(used, Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    pub fn freeze(&self) {
        self.frozen.store(true, Relaxed);
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// The buffer, if it has been allocated.
    pub fn handle(&self) -> Option<&Handle> {
        self.handle.get()
    }

    /// The size that kiln gives the device buffer. It is never empty, so that it can always be bound.
    pub fn padded_bytes(&self) -> usize {
        self.bytes.max(1).next_multiple_of(GRANULE)
    }

    pub fn allocate(&self, client: &Client) -> &Handle {
        self.handle.get_or_init(|| client.empty(self.padded_bytes()))
    }

    /// Allocates a long-lived buffer, with `contents` if there are any.
    pub fn allocate_lasting(&self, client: &Client, contents: Option<Vec<u8>>) -> &Handle {
        let size = self.padded_bytes();
        let create = |contents: Option<Vec<u8>>| match contents {
            Some(mut bytes) => {
                bytes.reserve_exact(size - bytes.len());
                bytes.resize(size, 0);
                client.create(Bytes::from_bytes_vec(bytes))
            }
            None => client.empty(size),
        };
        self.handle.get_or_init(|| match size < UNPOOLED_BYTES {
            true => create(contents),
            false => client.memory_dedicated_allocation(contents, create),
        })
    }

    /// The buffer of an argument of the launch in progress.
    pub fn bound(&self) -> Handle {
        stand_in(self).or_else(|| self.handle.get().cloned()).expect(FOREIGN)
    }

    /// The stream that allocated it, if one has.
    pub fn stream(&self) -> Option<StreamId> {
        self.handle.get().map(|handle| handle.stream)
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
