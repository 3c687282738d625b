//! A block's shared memory, with the race detector.
//!
//! Each word remembers the last write to either half, and two of the reads since. So every race that is reported is
//! real, and a rare one may be missed.

use std::ops::Range;

use super::{POISON, clocks::Clocks};

/// How memory is accessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Read,
    Write,
    /// An atomic, volatile or relaxed write, which does not race with another such access.
    Atomic,
    AtomicRead,
    /// A read through the async proxy, by TMA or `wgmma`.
    AsyncRead,
    AsyncWrite,
}

impl Mode {
    fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::AtomicRead | Self::AsyncRead)
    }

    fn is_atomic(self) -> bool {
        matches!(self, Self::Atomic | Self::AtomicRead)
    }

    fn is_async(self) -> bool {
        matches!(self, Self::AsyncRead | Self::AsyncWrite)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Access {
    pub epoch: u32,
    pub pc: u32,
    pub agent: u16,
    pub mode: Mode,
    /// A bit for each byte of the word. An empty record has none.
    pub bytes: u8,
}

#[derive(Clone, Copy, Default)]
struct Word {
    writes: [Access; 2],
    reads: [Access; 2],
    /// The unfinished asynchronous reads, and the instruction of the last asynchronous access.
    readers: u32,
    async_pc: u32,
    is_filling: bool,
    is_mbarrier: bool,
}

impl Word {
    /// The older read is kept if it is of another warp, or the only other.
    #[inline]
    fn add_read(&mut self, access: Access) {
        let [newer, older] = self.reads;
        let keeps =
            newer.agent / 32 != access.agent / 32 || (older.bytes == 0 && newer.agent != access.agent);
        self.reads = [access, if keeps { newer } else { older }];
    }
}

/// What an access races with: the reason, and the other instruction.
pub(crate) struct Conflict(pub &'static str, pub u32);

pub(crate) struct Shared {
    pub bytes: Vec<u8>,
    words: Vec<Word>,
}

/// The words of `range`, each with the mask of its bytes.
#[inline]
fn words(range: Range<usize>) -> impl Iterator<Item = (usize, u8)> {
    (range.start / 4..range.end.div_ceil(4)).map(move |word| {
        let (from, to) = (range.start.saturating_sub(4 * word), (range.end - 4 * word).min(4));
        (word, (1 << to) - (1 << from))
    })
}

impl Shared {
    pub fn new(len: usize) -> Self {
        Self { bytes: vec![POISON; len], words: vec![Word::default(); len.div_ceil(4)] }
    }

    /// Makes the commonest access quickly: a read of whole words whose writes `thread` has seen. It says whether that is
    /// what it was; if not, [`check`](Self::check) decides.
    #[inline]
    pub fn read_ordered(&mut self, range: Range<usize>, access: Access, clock: &[u32]) -> bool {
        let is_ordered =
            |write: &Access| write.agent == access.agent || clock[usize::from(write.agent)] >= write.epoch;
        let words = &mut self.words[range.start / 4..range.end / 4];
        let is_plain = (range.start | range.end).is_multiple_of(4)
            && words
                .iter()
                .all(|word| !word.is_filling && !word.is_mbarrier && word.writes.iter().all(is_ordered));
        if is_plain {
            words.iter_mut().for_each(|word| word.add_read(Access { bytes: 0b1111, ..access }));
        }
        is_plain
    }

    /// Checks that everything which conflicts with an access by `thread` happens before it.
    #[inline]
    pub fn check(
        &self,
        range: Range<usize>,
        mode: Mode,
        thread: usize,
        clocks: &Clocks,
    ) -> Result<(), Conflict> {
        for (word, bytes) in words(range) {
            let word = &self.words[word];
            if word.is_mbarrier {
                return Err(Conflict("an mbarrier that has not been invalidated", word.writes[0].pc));
            }
            if word.is_filling {
                return Err(Conflict("an asynchronous copy that nothing has waited for", word.async_pc));
            }
            let is_ordered = |other: &Access| {
                clocks.has_seen(thread, other.agent.into(), other.epoch)
                    || mode.is_atomic() && other.mode.is_atomic()
            };
            for write in word.writes.iter().filter(|write| write.bytes & bytes != 0) {
                if !is_ordered(write) {
                    return Err(Conflict("a write that no barrier orders before it", write.pc));
                }
                if mode.is_async()
                    && !write.mode.is_async()
                    && !clocks.has_fenced(thread, write.agent.into(), write.epoch)
                {
                    return Err(Conflict("a write that no `fence.proxy.async` follows", write.pc));
                }
            }
            if mode.writes() {
                if word.readers > 0 {
                    return Err(Conflict("an asynchronous read that nothing has waited for", word.async_pc));
                }
                if let Some(read) =
                    word.reads.iter().find(|read| read.bytes & bytes != 0 && !is_ordered(read))
                {
                    return Err(Conflict("a read that no barrier orders before it", read.pc));
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub fn record(&mut self, range: Range<usize>, access: Access) {
        for (word, bytes) in words(range) {
            let (word, access) = (&mut self.words[word], Access { bytes, ..access });
            if access.mode.writes() {
                for (write, half) in
                    word.writes.iter_mut().zip([0b0011, 0b1100]).filter(|(_, half)| bytes & half != 0)
                {
                    *write = Access { bytes: bytes & half, ..access };
                }
                word.reads.iter_mut().for_each(|read| read.bytes &= !bytes);
            } else {
                word.add_read(access);
            }
        }
    }

    pub fn mark_mbarrier(&mut self, range: Range<usize>, is_mbarrier: bool) {
        self.words[range.start / 4..range.end / 4].iter_mut().for_each(|word| word.is_mbarrier = is_mbarrier);
    }

    /// Starts an asynchronous access to whole words. Those that it writes are poison until [`finish`](Self::finish).
    pub fn start(&mut self, range: Range<usize>, writes: bool, pc: u32) {
        for word in &mut self.words[range.start / 4..range.end / 4] {
            (word.is_filling, word.readers, word.async_pc) = (writes, word.readers + u32::from(!writes), pc);
        }
        if writes {
            self.bytes[range].fill(POISON);
        }
    }

    /// Ends one, which from now on counts as `access`.
    pub fn finish(&mut self, range: Range<usize>, access: Access) {
        for word in &mut self.words[range.start / 4..range.end / 4] {
            (word.is_filling, word.readers) = (false, word.readers - u32::from(!access.mode.writes()));
        }
        self.record(range, access);
    }
}
