//! Blocks of host memory, from kiln's allocator or from another owner.

use std::{
    alloc::{self, Layout},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{Error, Lock, Result};

/// kiln's own blocks start on a cache line.
const ALIGNMENT: usize = 64;

/// The size from which a block is whole pages. Smaller ones come from the program's allocator.
#[cfg(unix)]
const PAGED_BYTES: usize = 64 << 10;

static BYTES_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Host memory, and what frees it.
pub struct Block {
    start: *mut u8,
    len: usize,
    owner: Owner,
}

enum Owner {
    Heap(*mut u8, Layout),
    #[cfg(unix)]
    Pages,
    Other {
        _owner: Lock<Box<dyn Send>>,
    },
}

// SAFETY: it only hands out a pointer. The queue orders all accesses through that.
unsafe impl Send for Block {}
// SAFETY: the same.
unsafe impl Sync for Block {}

impl Block {
    /// `len` bytes with unspecified contents. The error names `op`.
    pub(crate) fn new(op: &'static str, len: usize) -> Result<Self> {
        let block = Self::scratch(op, len)?;
        if let Owner::Heap(..) = block.owner {
            // SAFETY: the block has that many bytes. Pages are never uninitialized.
            unsafe { block.start.write_bytes(0, len) };
        }
        Ok(block)
    }

    /// `len` bytes that may be uninitialized, and so only kernels may read.
    pub(crate) fn scratch(op: &'static str, len: usize) -> Result<Self> {
        let (start, owner) = allocate(len).ok_or(Error::OutOfMemory { op, bytes: len })?;
        BYTES_IN_USE.fetch_add(len, Relaxed);
        Ok(Self { start, len, owner })
    }

    pub(crate) fn copy_of(op: &'static str, contents: &[u8]) -> Result<Self> {
        let block = Self::scratch(op, contents.len())?;
        // SAFETY: the block is new, and has that many bytes.
        unsafe { block.start.copy_from_nonoverlapping(contents.as_ptr(), contents.len()) };
        Ok(block)
    }

    /// The `len` bytes at `start`. `owner` is dropped with the block.
    ///
    /// # Safety
    ///
    /// The bytes must be initialized, and stay where they are until then.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        Self { start, len, owner: Owner::Other { _owner: Lock::new(Box::new(owner)) } }
    }

    /// Its first byte.
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Whether dropping it runs the code of another owner.
    pub(crate) fn has_other_owner(&self) -> bool {
        matches!(self.owner, Owner::Other { .. })
    }
}

fn allocate(len: usize) -> Option<(*mut u8, Owner)> {
    #[cfg(unix)]
    if len >= PAGED_BYTES {
        return fits_in_memory(len).then(|| super::pages::allocate(len))?.map(|start| (start, Owner::Pages));
    }
    // Aligning by hand keeps the allocator on its fast path.
    let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT)?).ok()?;
    // SAFETY: the size is not zero.
    let base = unsafe { alloc::alloc(layout) };
    let start = base.wrapping_add(base.addr().wrapping_neg() % ALIGNMENT);
    (!base.is_null()).then_some((start, Owner::Heap(base, layout)))
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.owner {
            // SAFETY: `allocate` got it with this layout.
            Owner::Heap(base, layout) => unsafe { alloc::dealloc(base, layout) },
            #[cfg(unix)]
            // SAFETY: `allocate` got these pages, and nothing uses them any more.
            Owner::Pages => unsafe { super::pages::free(self.start, self.len) },
            Owner::Other { .. } => return,
        }
        BYTES_IN_USE.fetch_sub(self.len, Relaxed);
    }
}

/// The bytes in kiln's own blocks, and those that it keeps for later ones.
#[cfg(feature = "cpu")]
pub(crate) fn usage() -> (usize, usize) {
    let cached = cfg_select! { unix => super::pages::cached_bytes(), _ => 0 };
    (BYTES_IN_USE.load(Relaxed), cached)
}

/// Whether the machine has that much memory at all. An allocator may promise more, and the process is then killed
/// when it touches the pages.
fn fits_in_memory(bytes: usize) -> bool {
    cfg_select! {
        unix => bytes <= *super::pages::PHYSICAL_BYTES,
        _ => bytes <= isize::MAX as usize,
    }
}

/// An empty vector with room for `len` elements, or an [`Error::OutOfMemory`] that names `op`.
pub fn try_vec<T>(op: &'static str, len: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    match fits_in_memory(bytes) && values.try_reserve_exact(len).is_ok() {
        true => Ok(values),
        false => Err(Error::OutOfMemory { op, bytes }),
    }
}

/// A copy of `bytes`, or an [`Error::OutOfMemory`] that names `op`.
pub fn try_copy(op: &'static str, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = try_vec(op, bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}
