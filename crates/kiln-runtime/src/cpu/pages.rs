//! The allocator of large blocks: pages from the system, with a cache of freed ones.
//!
//! A fresh page costs a fault, so freed runs of pages are kept, merged with their neighbours, and split for later
//! blocks by best fit. Any part of a run can go back to the system, so a small block never pins a large one. Two rules
//! bound the cache:
//!
//! - Before new pages are mapped, it is cut so that it and the live blocks exceed the peak of those by [`SLACK`] at most.
//! - Beyond [`RETAINED`] bytes, what stays unused for a whole [`DECAY`] goes back. A thread exists only for that time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    ptr,
    sync::LazyLock,
    thread,
    time::Duration,
};

use crate::{Lock, process::PerProcess};

const SLACK: usize = 32 << 20;
const RETAINED: usize = 128 << 20;
const DECAY: Duration = Duration::from_secs(1);

/// The size of a huge page. Mappings start at a multiple of it, and are no smaller.
const HUGE_PAGE: usize = 2 << 20;

// SAFETY: the call has no precondition.
static PAGE: LazyLock<usize> = LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);

pub(super) static PHYSICAL_BYTES: LazyLock<usize> =
    // SAFETY: the call has no precondition.
    LazyLock::new(|| (unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize).saturating_mul(*PAGE));

static CACHE: PerProcess<Lock<Cache>> = PerProcess::new();

/// Free runs of pages, by their addresses.
#[derive(Default)]
struct Cache {
    /// The end of each run, by its start.
    ends: BTreeMap<usize, usize>,
    /// Each run as (length, start).
    by_len: BTreeSet<(usize, usize)>,
    cached: usize,
    /// The least that `cached` has been since the last decay.
    unused: usize,
    live: usize,
    peak: usize,
    is_decaying: bool,
}

impl Cache {
    fn insert(&mut self, mut run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        if let Some((&start, _)) =
            self.ends.range(..run.start).next_back().filter(|(_, end)| **end == run.start)
        {
            run.start = self.remove(start).start;
        }
        if self.ends.contains_key(&run.end) {
            run.end = self.remove(run.end).end;
        }
        self.ends.insert(run.start, run.end);
        self.by_len.insert((run.len(), run.start));
        self.cached += run.len();
    }

    fn remove(&mut self, start: usize) -> Range<usize> {
        let run = start..self.ends.remove(&start).unwrap_or(start);
        self.by_len.remove(&(run.len(), start));
        self.cached -= run.len();
        run
    }

    /// The start of `len` bytes from the shortest run that has them.
    fn take(&mut self, len: usize) -> Option<usize> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let run = self.remove(start);
        self.insert(start + len..run.end);
        self.unused = self.unused.min(self.cached);
        Some(start)
    }

    /// Takes out runs until `keep` bytes are left, the shortest first.
    fn cut_to(&mut self, keep: usize) -> Vec<Range<usize>> {
        let mut cut = Vec::new();
        while let Some(&(len, start)) = self.by_len.first().filter(|_| self.cached > keep) {
            let kept = len.saturating_sub((self.cached - keep).next_multiple_of(*PAGE));
            let run = self.remove(start);
            self.insert(start..start + kept);
            cut.push(start + kept..run.end);
        }
        self.unused = self.unused.min(self.cached);
        cut
    }

    fn count(&mut self, len: usize) {
        self.live += len;
        self.peak = self.peak.max(self.live);
    }
}

pub(super) fn allocate(len: usize) -> Option<*mut u8> {
    let (len, mut cache) = (len.checked_next_multiple_of(*PAGE)?, CACHE.lock());
    if let Some(start) = cache.take(len) {
        cache.count(len);
        return Some(ptr::with_exposed_provenance_mut(start));
    }
    let keep = cache.peak.saturating_sub(cache.live + len) + SLACK;
    let cut = cache.cut_to(keep);
    drop(cache);
    cut.into_iter().for_each(unmap);
    let run = map(len.max(HUGE_PAGE)).or_else(|| {
        let cut = CACHE.lock().cut_to(0);
        cut.into_iter().for_each(unmap);
        map(len.max(HUGE_PAGE))
    })?;
    let mut cache = CACHE.lock();
    cache.insert(run.start + len..run.end);
    cache.count(len);
    Some(ptr::with_exposed_provenance_mut(run.start))
}

/// # Safety
///
/// `start` and `len` must be those of an [`allocate`], whose memory is not used again.
pub(super) unsafe fn free(start: *mut u8, len: usize) {
    let (len, mut cache) = (len.next_multiple_of(*PAGE), CACHE.lock());
    // A forked child also frees its parent's blocks.
    cache.live = cache.live.saturating_sub(len);
    cache.insert(start.addr()..start.addr() + len);
    if cache.cached > RETAINED && !cache.is_decaying {
        cache.unused = cache.cached;
        cache.is_decaying = thread::Builder::new().name("kiln-memory".into()).spawn(decay).is_ok();
        if !cache.is_decaying {
            cache.cut_to(RETAINED).into_iter().for_each(unmap);
        }
    }
}

#[cfg(feature = "cpu")]
pub(super) fn cached_bytes() -> usize {
    CACHE.lock().cached
}

fn decay() {
    let mut goes_on = true;
    while goes_on {
        thread::sleep(DECAY);
        let mut cache = CACHE.lock();
        let keep = (cache.cached - cache.unused).max(RETAINED);
        let cut = cache.cut_to(keep);
        if !cut.is_empty() {
            cache.peak = cache.live + cache.cached;
        }
        goes_on = cache.cached > RETAINED;
        (cache.unused, cache.is_decaying) = (cache.cached, goes_on);
        drop(cache);
        cut.into_iter().for_each(unmap);
    }
}

fn map(len: usize) -> Option<Range<usize>> {
    let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new mapping at an address of the system's choice touches nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), len + HUGE_PAGE, rights, kind, -1, 0) };
    if base == libc::MAP_FAILED {
        return None;
    }
    let start = base.expose_provenance().next_multiple_of(HUGE_PAGE);
    unmap(base.addr()..start);
    unmap(start + len..base.addr() + len + HUGE_PAGE);
    #[cfg(target_os = "linux")]
    // SAFETY: the advice changes no contents.
    unsafe {
        libc::madvise(base.with_addr(start), len, libc::MADV_HUGEPAGE)
    };
    Some(start..start + len)
}

fn unmap(run: Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(run.start);
    // SAFETY: every caller has taken the run out of use. A process with too many mappings cannot split another, but
    // can still give its pages back.
    unsafe {
        if !run.is_empty() && libc::munmap(start, run.len()) != 0 {
            libc::madvise(start, run.len(), libc::MADV_DONTNEED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_merge_with_their_neighbours_and_split_by_best_fit() {
        let (mut cache, at) = (Cache::default(), |pages: usize| pages * *PAGE);
        [10..12, 14..16, 12..14, 30..33].into_iter().for_each(|run| cache.insert(at(run.start)..at(run.end)));
        assert_eq!([2, 7, 5].map(|len| cache.take(at(len))), [Some(at(30)), None, Some(at(10))]);
        cache.insert(at(10)..at(15));
        assert_eq!(cache.cut_to(at(4)), [at(32)..at(33), at(14)..at(16)]);
        assert_eq!((cache.take(at(4)), cache.cached), (Some(at(10)), 0));
    }
}
