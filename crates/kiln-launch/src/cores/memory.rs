//! Where a job's buffers lie in the host's memory.

use std::{
    ffi::c_void,
    sync::{Arc, Mutex},
};

use cubecl::{client::Client, cpu::compute::server::CpuServer};

use crate::storage::{Pinned, Storage};

/// The alignment of CubeCL's allocations.
pub(super) const ALIGNMENT: usize = 64;

/// The most scratch memory that is kept from job to job. A job that needs more gets CubeCL's.
const MAX_ARENA_BYTES: usize = 64 << 20;

/// The scratch memory of all jobs. They run one at a time, so it stays in the cache, and none allocates.
#[derive(Default)]
pub(super) struct Arena(Vec<u8>);

impl Arena {
    /// The start of room for `scratch`, one buffer after another, unless that is too much.
    pub fn room(&mut self, scratch: &[Arc<Storage>]) -> Option<*mut u8> {
        let bytes = scratch.iter().map(|buffer| size(buffer)).fold(ALIGNMENT, usize::saturating_add);
        if (self.0.len() + 1..=MAX_ARENA_BYTES).contains(&bytes) {
            self.0 = vec![0; bytes.next_power_of_two()];
        }
        let start = self.0.as_mut_ptr();
        (bytes <= self.0.len()).then(|| start.wrapping_add(start.align_offset(ALIGNMENT)))
    }
}

fn size(buffer: &Storage) -> usize {
    buffer.padded_bytes().next_multiple_of(ALIGNMENT)
}

/// The memory of the job in progress.
pub(super) struct Memory<'a> {
    pub client: &'a Client,
    pub scratch: &'a [Arc<Storage>],
    /// What [`Arena::room`] gave for `scratch`.
    pub room: Option<*mut u8>,
}

impl Memory<'_> {
    /// The address of byte `offset` of `storage`, which holds until the job ends.
    pub fn address(&self, storage: &Storage, offset: u64) -> Result<*mut c_void, String> {
        let place = self.scratch.iter().position(|buffer| std::ptr::eq(&**buffer, storage));
        let start = match self.room.zip(place) {
            Some((room, place)) => {
                room.wrapping_add(self.scratch[..place].iter().map(|buffer| size(buffer)).sum())
            }
            None => std::ptr::with_exposed_provenance_mut(self.pin(storage)?),
        };
        Ok(start.wrapping_add(offset as usize).cast())
    }

    pub fn pin(&self, storage: &Storage) -> Result<usize, String> {
        // CubeCL knows whether another framework's kernel has failed on a shared buffer.
        if let Some(pinned) = storage.pinned.get().filter(|_| !storage.is_shared()) {
            return Ok(pinned.address);
        }
        let resource = self.client.get_resource::<CpuServer>(storage.allocate(self.client).clone());
        let resource = resource.map_err(|error| error.to_string())?;
        let address = resource.resource().get_write_ptr_and_length().0.expose_provenance();
        Ok(storage.pinned.get_or_init(|| Pinned { address, _guard: Mutex::new(Box::new(resource)) }).address)
    }
}
