//! Where packed sequences start, checked on the device, and which of them a tile belongs to.
//!
//! No tile spans two sequences. Those of a sequence are numbered from `start / height + sequence` on, which leaves room for all of
//! them with no prefix sum. A few numbers so have no rows.

use cubecl::prelude::*;
use kiln_launch::{DType, IndexFault, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::spread::{Spread, share};

use crate::attention::mask::{Sizes, SizesExpand};

/// The sequences that are added for what lies outside the caller's: queries with no keys and keys with no queries, at each end.
pub const MARGINS: usize = 4;

/// The rows of the bounds, and the operator's names for them.
const QUERIES: usize = 0;
const KEYS: usize = 1;
pub(super) const NAMES: [&str; 2] = ["query_offsets", "key_offsets"];

/// Offsets that kernels can trust to be in range, as i32 of [2, sequences + 1], with the margins.
#[derive(Clone, Debug)]
pub struct Resolved(Tensor);

impl Resolved {
    /// Queues the checks of `offsets` into so many queries and keys.
    pub(super) fn new(launch: &mut Launch, offsets: &[Tensor; 2], lens: [usize; 2]) -> Result<Self> {
        let count = offsets[0].numel() + MARGINS;
        let bounds = launch.temporary(&[2, count], DType::I32)?;
        launch.scope(|launch| {
            let spread = Spread::tasks(launch, count, count, 1)?;
            let [bad_query, bad_key] = [QUERIES, KEYS].map(|at| launch.index_fault(NAMES[at], lens[at] + 1));
            // SAFETY: `bounds` has room for both, and no value is used as an address.
            unsafe {
                launch!(
                    launch,
                    resolve_kernel::launch_unchecked,
                    launch.rows(&offsets[QUERIES]).scalar(),
                    launch.rows(&offsets[KEYS]).scalar(),
                    launch.rows_mut(&bounds)?.scalar(),
                    bad_query?,
                    bad_key?,
                    lens[QUERIES],
                    lens[KEYS],
                    spread,
                    launch.elem(&offsets[QUERIES])?
                );
            }
            Ok(())
        })?;
        Ok(Self(bounds))
    }

    pub fn argument(&self, launch: &Launch) -> BoundsLaunch {
        BoundsLaunch::new(launch.rows(&self.0).scalar())
    }
}

/// Offset number `at`, or the last. One that is out of range or below the one before it is reported.
#[cube]
fn offset<I: Numeric>(offsets: &View<I>, fault: &mut IndexFault, at: usize) -> usize {
    let (start, own) = (offsets.start(0usize), min(at, offsets.len - 1));
    let (value, before) = (offsets.get::<I>(start, own), offsets.get::<I>(start, max(own, 1usize) - 1));
    fault.checked::<I>(select(value < before, I::from_int(-1), value), own)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn resolve_kernel<I: Numeric>(
    query_offsets: &View<I>,
    key_offsets: &View<I>,
    bounds: &mut ViewMut<i32>,
    bad_query: &mut IndexFault,
    bad_key: &mut IndexFault,
    queries: usize,
    keys: usize,
    #[comptime] spread: Spread,
    #[define(I)] _elem: ElemType,
) {
    let (tasks, last) = (share(bounds.len, spread), bounds.len - 1);
    let (query_row, key_row) = (bounds.start(QUERIES), bounds.start(KEYS));
    for at in range_stepped(tasks.start, tasks.end, tasks.step) {
        let own = max(at, 2usize) - 2;
        let (query, key) =
            (offset::<I>(query_offsets, bad_query, own), offset::<I>(key_offsets, bad_key, own));
        bounds.set::<i32>(query_row, at, select(at == 0, 0usize, select(at == last, queries, query)) as i32);
        bounds.set::<i32>(key_row, at, select(at <= 1, 0usize, select(at + 1 >= last, keys, key)) as i32);
    }
}

/// A [`Resolved`] in a kernel.
#[derive(CubeType, CubeLaunch)]
pub struct Bounds {
    values: View<i32>,
}

#[cube]
impl Bounds {
    fn at(&self, #[comptime] row: usize, sequence: usize) -> usize {
        self.values.get::<i32>(self.values.start(row), sequence) as usize
    }

    fn range(&self, #[comptime] row: usize, sequence: usize) -> (usize, usize) {
        let start = self.at(row, sequence);
        (start, max(start, self.at(row, sequence + 1)))
    }

    /// The sequence of tile `number`, its first row and the number of its rows. Each token has `each` rows.
    fn tile(
        &self,
        #[comptime] row: usize,
        number: usize,
        height: usize,
        each: usize,
    ) -> (usize, usize, usize) {
        let mut low = 0usize;
        let mut high = self.values.len - 1;
        while low + 1 < high {
            let middle = (low + high) / 2;
            if self.at(row, middle) * each / height + middle <= number {
                low = middle;
            } else {
                high = middle;
            }
        }
        let (start, end) = self.range(row, low);
        let top = min(start * each + (number - low - start * each / height) * height, end * each);
        (low, top, min(end * each - top, height))
    }
}

#[cube]
impl Sizes {
    /// The matrix of `k` and `v` that the keys of `key_head` lie in.
    pub fn matrix(&self, key_head: usize) -> usize {
        if comptime!(self.is_packed) { key_head % self.key_heads } else { key_head }
    }

    /// The range of the positions of `key_head`.
    pub fn queries_of(&self, key_head: usize) -> (usize, usize) {
        #[comptime]
        match &self.bounds {
            ComptimeOption::Some(bounds) => bounds.range(QUERIES, key_head / self.key_heads),
            ComptimeOption::None => (0usize.runtime(), self.queries),
        }
    }

    pub fn query_end(&self, key_head: usize) -> usize {
        let (_, end) = self.queries_of(key_head);
        end
    }

    /// That of its keys, before any `lengths`.
    pub fn keys_of(&self, key_head: usize) -> (usize, usize) {
        #[comptime]
        match &self.bounds {
            ComptimeOption::Some(bounds) => bounds.range(KEYS, key_head / self.key_heads),
            ComptimeOption::None => (0usize.runtime(), self.keys),
        }
    }

    /// The number of the tiles of `height` in a matrix of `len` rows.
    pub fn tiles(&self, len: usize, height: usize) -> usize {
        #[comptime]
        match &self.bounds {
            ComptimeOption::Some(bounds) => len / height + bounds.values.len - 1,
            ComptimeOption::None => len.div_ceil(height),
        }
    }

    /// The key head, the first row and the number of rows of a tile of the queries that read `matrix`. A position has `each` rows.
    pub fn query_tile(
        &self,
        matrix: usize,
        number: usize,
        height: usize,
        each: usize,
    ) -> (usize, usize, usize) {
        self.tile(QUERIES, matrix, number, height, each, self.queries)
    }

    /// The same for its keys.
    pub fn key_tile(&self, matrix: usize, number: usize, height: usize) -> (usize, usize, usize) {
        self.tile(KEYS, matrix, number, height, 1usize, self.keys)
    }

    fn tile(
        &self,
        #[comptime] row: usize,
        matrix: usize,
        number: usize,
        height: usize,
        each: usize,
        len: usize,
    ) -> (usize, usize, usize) {
        #[comptime]
        match &self.bounds {
            ComptimeOption::Some(bounds) => {
                let (sequence, top, rows) = bounds.tile(row, number, height, each);
                (sequence * self.key_heads + matrix, top, rows)
            }
            ComptimeOption::None => (matrix, number * height, min(height, len * each - number * height)),
        }
    }
}
