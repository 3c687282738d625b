//! An error in place of an abort, when memory runs out.
//!
//! Rust and LLVM abort where an allocation fails, and only kiln's own buffers give an error. So the allocator
//! reports the failure. It stops at a large allocation that would leave too little for those that it does not see:
//! the compilers', the driver's, and the stacks of new threads.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ffi::c_int,
    hint::black_box,
    io::{self, Write},
    sync::OnceLock,
};

/// The least size of a large allocation.
const LARGE: usize = 1 << 20;

/// What must still be free after one.
const HEADROOM: Layout = Layout::new::<[u8; 128 << 20]>();

static MESSAGE: OnceLock<String> = OnceLock::new();

#[global_allocator]
static ALLOCATOR: Guarded = Guarded;

unsafe extern "C" {
    /// Unlike `exit`, it runs no destructors under the threads that are still at work.
    safe fn _exit(status: c_int) -> !;
}

/// From now on, a lack of memory prints `message` and ends the process with status 1.
pub fn on_exhaustion(message: String) {
    MESSAGE.get_or_init(|| format!("error: {message}\n"));
    require(has_headroom());
}

/// Ends the process with that message, unless it `has_memory`.
pub fn require(has_memory: bool) {
    if let Some(message) = MESSAGE.get().filter(|_| !has_memory) {
        let _ = io::stderr().write_all(message.as_bytes());
        _exit(1);
    }
}

fn has_headroom() -> bool {
    // SAFETY: the layout is not empty, and the block is freed with it.
    unsafe {
        let block = black_box(System.alloc(HEADROOM));
        if !block.is_null() {
            System.dealloc(block, HEADROOM);
        }
        !block.is_null()
    }
}

fn checked(block: *mut u8, size: usize) -> *mut u8 {
    require(!block.is_null() && (size < LARGE || has_headroom()));
    block
}

struct Guarded;

// SAFETY: every block is the system allocator's, and nothing here unwinds.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
