//! Which pages hold the keys of each sequence, checked on the device.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Fill, IndexFault, Launch, Result, Tensor, View, ViewMut, launch,
};
use kiln_tile::spread::{Spread, share};

/// Sequences of unequal length in a pool of pages, and their newest tokens. All three tensors are i32, or all i64.
///
/// Sequence `i` has `lengths[i]` keys, in the pages `block_table[i]`; later entries of that row may hold anything.
/// Its last tokens are the rows from `query_offsets[i]` up to `query_offsets[i + 1]` of a call. Rows outside
/// all sequences are padding. A page, a length or an offset that is out of range or out of order touches no
/// other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct PageTable {
    block_table: Tensor,
    query_offsets: Tensor,
    lengths: Tensor,
}

/// A [`PageTable`] in i32 temporaries that kernels can trust.
#[derive(Clone, Debug)]
pub struct Resolved {
    /// With -1 for a page that is out of range.
    table: Tensor,
    /// The sequence of each token.
    sequences: Tensor,
    /// The number of keys up to and with each token's own.
    pub(super) seen: Tensor,
}

impl PageTable {
    /// `block_table` is [sequence, page], `query_offsets` has one more element than `lengths`.
    pub fn new(block_table: &Tensor, query_offsets: &Tensor, lengths: &Tensor) -> Self {
        Self {
            block_table: block_table.clone(),
            query_offsets: query_offsets.clone(),
            lengths: lengths.clone(),
        }
    }

    pub(super) fn inputs(&self) -> [(&'static str, &Tensor); 3] {
        [
            ("block_table", &self.block_table),
            ("query_offsets", &self.query_offsets),
            ("lengths", &self.lengths),
        ]
    }

    /// Checks it and both pools, and gives the most keys that a sequence can have.
    pub(super) fn check(
        &self,
        check: Check,
        [k_pages, v_pages]: [&Tensor; 2],
        tokens: usize,
    ) -> Result<usize> {
        let names = ["page", "heads", "slot", "dim"];
        let ([pages, heads, slots, _], [.., value_dim]) =
            (check.dims("k_pages", k_pages, names)?, check.dims("v_pages", v_pages, names)?);
        check.float("k_pages", k_pages)?;
        check.dtype("v_pages", v_pages, &[k_pages.dtype()])?;
        check.has_shape("v_pages", v_pages, &[pages, heads, slots, value_dim])?;
        check.shape(k_pages.numel().min(v_pages.numel()) > 0, || {
            format!("the pools of shapes {:?} and {:?} are empty", k_pages.shape(), v_pages.shape())
        })?;
        check.index("block_table", &self.block_table)?;
        self.inputs()
            .into_iter()
            .try_for_each(|(name, input)| check.dtype(name, input, &[self.block_table.dtype()]))?;
        let [sequences, each] = check.dims("block_table", &self.block_table, ["sequence", "page"])?;
        check.has_shape("query_offsets", &self.query_offsets, &[sequences + 1])?;
        check.has_shape("lengths", &self.lengths, &[sequences])?;
        let most = each.saturating_mul(slots).max(pages).max(tokens).max(sequences);
        check.limit(most, i32::MAX as usize - 1, || {
            format!("a count of {most} keys, pages, tokens or sequences")
        })?;
        Ok(each * slots)
    }

    /// Queues the checks, for `tokens` tokens and pages like `pool`.
    pub(super) fn resolve(&self, launch: &mut Launch, pool: &Tensor, tokens: usize) -> Result<Resolved> {
        let [table, sequences, seen] =
            [self.block_table.shape(), &[tokens], &[tokens]].map(|shape| launch.temporary(shape, DType::I32));
        let resolved = Resolved { table: table?, sequences: sequences?, seen: seen? };
        let (slots, tasks) =
            (pool.shape()[2], tokens.max(self.block_table.numel()).max(self.lengths.numel()));
        launch.scope(|launch| {
            let spread = Spread::tasks(launch, tasks, tasks, 1)?;
            let [table, offsets, lengths] = self.inputs().map(|(_, input)| launch.rows(input));
            let [clean, sequences, seen] =
                [&resolved.table, &resolved.sequences, &resolved.seen].map(|out| launch.rows_mut(out));
            let bounds = [
                ("block_table", pool.shape()[0]),
                ("query_offsets", tokens + 1),
                ("lengths", self.block_table.shape()[1] * slots + 1),
            ];
            let [bad_page, bad_offset, bad_length] =
                bounds.map(|(name, bound)| launch.index_fault(name, bound));
            // SAFETY: `check` saw that the shapes agree, and no value is used as an address.
            unsafe {
                launch!(
                    launch,
                    resolve_kernel::launch_unchecked,
                    table,
                    offsets,
                    lengths,
                    clean?,
                    sequences?,
                    seen?,
                    bad_page?,
                    bad_offset?,
                    bad_length?,
                    slots,
                    spread,
                    launch.elem(&self.lengths)?
                );
            }
            Ok(())
        })?;
        Ok(resolved)
    }

    /// On the host, for each token the (page, slot) of each key up to and with its own.
    pub(super) fn places(&self, tokens: usize, slots: usize) -> Result<Vec<Vec<(usize, usize)>>> {
        let (table, offsets, each) =
            (self.block_table.to_f64()?, self.query_offsets.to_f64()?, self.block_table.shape()[1]);
        let mut places = vec![Vec::new(); tokens];
        for (sequence, length) in self.lengths.to_f64()?.into_iter().enumerate() {
            let own = places[offsets[sequence] as usize..offsets[sequence + 1] as usize].iter_mut();
            for (places, seen) in own.rev().zip((1..=length as usize).rev()) {
                *places = (0..seen)
                    .map(|key| (table[sequence * each + key / slots] as usize, key % slots))
                    .collect();
            }
        }
        Ok(places)
    }

    pub(super) fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            block_table: args.tensor("block_table")?,
            query_offsets: args.tensor("query_offsets")?,
            lengths: args.tensor("lengths")?,
        })
    }

    /// What the tuner fills an input with: the tokens are shared out evenly, and sequences are half full.
    pub(super) fn sample(&self, input: &str, pool: &Tensor, tokens: usize) -> Option<Fill> {
        let (sequences, keys) = (self.lengths.numel(), self.block_table.shape()[1] * pool.shape()[2]);
        match input {
            "block_table" => Some(Fill::Below(pool.shape()[0])),
            "query_offsets" => Some(Fill::Values(
                (0..=sequences).map(|at| (at * tokens / sequences.max(1)) as f64).collect(),
            )),
            "lengths" => Some(Fill::Values(vec![keys.div_ceil(2) as f64])),
            _ => None,
        }
    }

    /// Adds pools and a table to `case`, for sequences of (new tokens, length). No two share a page, and the entries
    /// that none uses are out of range.
    pub(super) fn case(
        case: Case,
        index: DType,
        [heads, slots, dim]: [usize; 3],
        sequences: &[(usize, usize)],
    ) -> Case {
        let each = sequences.iter().map(|(_, length)| length.div_ceil(slots)).max().unwrap_or(0) + 1;
        let (dtype, pages) = (case.inputs[0].dtype, sequences.len() * each);
        let page = |at: usize| {
            if at % each * slots < sequences[at / each].1 {
                (pages - 1 - at % each * sequences.len() - at / each) as f64
            } else {
                -7.0
            }
        };
        let offsets =
            (0..=sequences.len()).map(|at| sequences[..at].iter().map(|(count, _)| *count as f64).sum());
        let lengths = sequences.iter().map(|(_, length)| *length as f64);
        case.random("k_pages", dtype, [pages, heads, slots, dim])
            .random("v_pages", dtype, [pages, heads, slots, dim])
            .filled(
                "block_table",
                index,
                [sequences.len(), each],
                Fill::Values((0..pages).map(page).collect()),
            )
            .filled("query_offsets", index, [sequences.len() + 1], Fill::Values(offsets.collect()))
            .filled("lengths", index, [sequences.len()], Fill::Values(lengths.collect()))
    }
}

#[cube]
fn element<I: Numeric>(list: &View<I>, at: usize) -> I {
    list.get::<I>(list.start(0usize), at)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn resolve_kernel<I: Numeric>(
    table: &View<I>,
    offsets: &View<I>,
    lengths: &View<I>,
    clean: &mut ViewMut<i32>,
    sequences: &mut ViewMut<i32>,
    seen: &mut ViewMut<i32>,
    bad_page: &mut IndexFault,
    bad_offset: &mut IndexFault,
    bad_length: &mut IndexFault,
    slots: usize,
    #[comptime] spread: Spread,
    #[define(I)] _elem: ElemType,
) {
    let tasks = share(max(max(seen.len, lengths.len), lengths.len * table.len), spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        if task < lengths.len {
            let (start, end) = (element::<I>(offsets, task), element::<I>(offsets, task + 1));
            bad_offset.checked::<I>(start, task);
            bad_offset.checked::<I>(select(end < start, I::from_int(-1), end), task + 1);
            bad_length.checked::<I>(element::<I>(lengths, task), task);
        }
        if task < lengths.len * table.len {
            let (sequence, entry) = (task / table.len, task % table.len);
            let mut known = i32::from_int(-1);
            if entry * slots < bad_length.checked::<I>(element::<I>(lengths, sequence), sequence) {
                let page = table.get::<I>(table.start(sequence), entry);
                known = select(
                    I::cast_from(bad_page.checked::<I>(page, task)) == page,
                    i32::cast_from(page),
                    known,
                );
            }
            let to = clean.start(sequence);
            clean.set::<i32>(to, entry, known);
        }
        if task < seen.len {
            // The number of offsets that are at most this token.
            let token = I::cast_from(task);
            let mut low = 0usize;
            let mut high = offsets.len;
            while low < high {
                let middle = (low + high) / 2;
                if element::<I>(offsets, middle) <= token {
                    low = middle + 1;
                } else {
                    high = middle;
                }
            }
            let mut count = 0usize;
            if low > 0 && low < offsets.len {
                let later =
                    max(bad_offset.checked::<I>(element::<I>(offsets, low), low), task + 1) - task - 1;
                count = max(bad_length.checked::<I>(element::<I>(lengths, low - 1), low - 1), later) - later;
            }
            sequences.set::<i32>(0usize, task, select(count > 0, low - 1, 0usize) as i32);
            seen.set::<i32>(0usize, task, count as i32);
        }
    }
}

/// A [`Resolved`] in a kernel, where a *key head* counts through the heads of each token.
#[derive(CubeType, CubeLaunch)]
pub struct Pages {
    table: View<i32>,
    sequences: View<i32>,
    heads: usize,
    #[cube(comptime)]
    pub slots: usize,
}

impl Resolved {
    pub fn argument(&self, launch: &Launch, pool: &Tensor) -> PagesLaunch {
        PagesLaunch::new(
            launch.rows(&self.table).scalar(),
            launch.rows(&self.sequences).scalar(),
            pool.shape()[1],
            pool.shape()[2],
        )
    }
}

#[cube]
impl Pages {
    /// Where the pages of the sequence of `key_head` are listed.
    pub fn top(&self, key_head: usize) -> usize {
        self.table.start(self.sequences.get::<i32>(0usize, key_head / self.heads) as usize)
    }

    /// The page of a key, or -1.
    pub fn page(&self, top: usize, key: usize) -> i32 {
        self.table.get::<i32>(top, key / comptime!(self.slots))
    }

    /// Where a key starts in `pool`.
    pub fn row<E: Numeric>(&self, pool: &View<E>, top: usize, key_head: usize, key: usize) -> usize {
        let page = max(self.page(top, key), 0i32) as usize;
        pool.start(page * self.heads + key_head % self.heads) + key % comptime!(self.slots) * pool.pitch
    }
}
