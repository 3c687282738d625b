//! A limit on the memory of one thread. In a few steps a template can fill the heap, by doubling a string, or the stack,
//! by printing a namespace that contains itself. The template engine has no hook but the allocator to see that.

use std::{
    alloc::{GlobalAlloc, Layout},
    cell::Cell,
    thread,
    time::Duration,
};

thread_local! {
    /// What this thread may still use, if it has a limit.
    static LEFT: Cell<Option<Budget>> = const { Cell::new(None) };
    /// Where its stack stood when the limit was set.
    static STACK_BASE: Cell<usize> = const { Cell::new(0) };
    static ON_EXCESS: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

/// The bytes of all allocations together, freed or not, and the depth of the stack in bytes at any of them.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub heap: usize,
    pub stack: usize,
}

/// Wraps a program's global allocator, so that chat templates get a limit of memory.
pub struct Budgeted<A>(pub A);

/// Runs `call`. If it exceeds `budget` under [`Budgeted`], `on_excess` runs and the thread sleeps for
/// good, since an allocator must not unwind.
pub(super) fn within<T>(budget: Budget, on_excess: impl FnOnce() + 'static, call: impl FnOnce() -> T) -> T {
    ON_EXCESS.set(Some(Box::new(on_excess)));
    STACK_BASE.set((&raw const budget).addr());
    LEFT.set(Some(budget));
    let result = call();
    LEFT.set(None);
    ON_EXCESS.set(None);
    result
}

fn spend(bytes: usize) {
    let Some(left) = LEFT.get() else { return };
    if bytes <= left.heap && STACK_BASE.get().abs_diff((&raw const left).addr()) <= left.stack {
        return LEFT.set(Some(Budget { heap: left.heap - bytes, ..left }));
    }
    LEFT.set(None);
    if let Some(on_excess) = ON_EXCESS.take() {
        on_excess();
    }
    loop {
        thread::sleep(Duration::MAX);
    }
}

// SAFETY: every call goes to `A` unchanged, or never returns.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Budgeted<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        spend(layout.size());
        // SAFETY: the caller's contract is that of `A`.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        spend(layout.size());
        // SAFETY: the caller's contract is that of `A`.
        unsafe { self.0.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        spend(size.saturating_sub(layout.size()));
        // SAFETY: the caller's contract is that of `A`, which made the block.
        unsafe { self.0.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is that of `A`, which made the block.
        unsafe { self.0.dealloc(block, layout) }
    }
}
