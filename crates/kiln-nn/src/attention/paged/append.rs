//! Putting new keys and values into a pool of pages.

use cubecl::prelude::*;
use kiln_array::Cast;
use kiln_launch::{
    Args, Case, Check, DType, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, View,
    ViewMut, launch,
};
use kiln_tile::{
    elementwise::{piece, pieces, row_count},
    spread::Spread,
};

use super::{PageTable, Pages};

/// The pools `k_pages` and `v_pages`, with each token's key and value in its slot. Run it into the pools
/// themselves, and only those slots are touched.
///
/// `k` and `v` are [tokens, heads, dim], and are copied exactly. The table's lengths count them already, as for the
/// [`PagedAttention`](super::PagedAttention) that follows. Padding tokens are skipped. No two tokens may have one slot.
#[derive(Clone, Debug)]
pub struct PagedAppend {
    new: [Tensor; 2],
    pools: [Tensor; 2],
    table: PageTable,
}

impl PagedAppend {
    /// `k` and `v`, appended to their sequences.
    pub fn new(k: &Tensor, v: &Tensor, k_pages: &Tensor, v_pages: &Tensor, table: &PageTable) -> Self {
        Self { new: [k.clone(), v.clone()], pools: [k_pages.clone(), v_pages.clone()], table: table.clone() }
    }
}

impl Op for PagedAppend {
    const NAME: &str = "paged_append";
    const OUTPUT: &str = "k_pages";
    const IN_PLACE: &[&str] = &["k_pages", "v_pages"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        ["k", "v", "k_pages", "v_pages"]
            .into_iter()
            .zip(self.new.iter().chain(&self.pools))
            .chain(self.table.inputs())
            .collect()
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        let [tokens, ..] = check.dims("k", &self.new[0], ["tokens", "heads", "dim"])?;
        self.table.check(check, self.pools.each_ref(), tokens)?;
        for ((name, new), pool) in self.inputs().into_iter().zip(&self.pools) {
            check.like(
                name,
                new,
                &Output::new(vec![tokens, pool.shape()[1], pool.shape()[3]], pool.dtype())?,
            )?;
        }
        Ok(Summary::new(Output::like(&self.pools[0]), 0)
            .and("v_pages", Output::like(&self.pools[1]))
            .at_most())
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let crossed = outs[0].is(&self.pools[1]) || outs[1].is(&self.pools[0]);
        Check(Self::NAME).argument(!crossed, || "each pool can replace only itself".into())?;
        let resolved = self.table.resolve(launch, &self.pools[0], self.new[0].shape()[0])?;
        for ((new, pool), out) in self.new.iter().zip(&self.pools).zip(outs) {
            if !pool.is(out) {
                Cast::store(launch, pool, out)?;
            }
            let plan = Spread::plan(new.numel(), launch.device().lanes(), launch.device());
            launch.replan(&plan)?;
            let (pages, seen) = (resolved.argument(launch, pool), launch.rows(&resolved.seen).scalar());
            // SAFETY: `resolved` holds only pages and slots of the pool, whose rows are as long as those of `new`.
            unsafe {
                launch!(
                    launch,
                    append_kernel::launch_unchecked,
                    plan.lanes,
                    launch.rows(new),
                    pages,
                    seen,
                    launch.matrices_mut(out)?,
                    row_count(new),
                    new.shape()[1],
                    plan.variant,
                    launch.elem(out)?
                );
            }
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (heads, slots, mut results) = (self.pools[0].shape()[1], self.pools[0].shape()[2], Vec::new());
        let places = self.table.places(self.new[0].shape()[0], slots)?;
        for (new, pool) in self.new.iter().zip(&self.pools) {
            let (dim, mut pool) = (pool.shape()[3], pool.to_f64()?);
            for (row, values) in new.to_f64()?.chunks(dim).enumerate() {
                let Some((page, slot)) = places[row / heads].last() else { continue };
                pool[((page * heads + row % heads) * slots + slot) * dim..][..dim].copy_from_slice(values);
            }
            results.extend(pool);
        }
        Ok(results)
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn append_kernel<E: Numeric, N: Size>(
    new: &View<E>,
    pages: &Pages,
    seen: &View<i32>,
    pool: &mut ViewMut<E>,
    rows: usize,
    heads: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let items = pieces::<N>(rows, new.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, new.len, spread);
        let count = seen.get::<i32>(0usize, piece.row / heads) as usize;
        if count > 0 {
            let top = pages.top(piece.row);
            if pages.page(top, count - 1) >= 0 {
                let (from, to) = (new.start(piece.row), pages.row::<E>(&*pool, top, piece.row, count - 1));
                for col in range_stepped(piece.start, piece.end, N::value()) {
                    pool.store::<E, N>(to, col, new.load_or::<E, N>(from, col, E::from_int(0)));
                }
            }
        }
    }
}

impl Listed for PagedAppend {
    fn from_args(args: &mut Args) -> Result<Self> {
        let [k, v, k_pages, v_pages] = ["k", "v", "k_pages", "v_pages"].map(|name| args.tensor(name));
        Ok(Self { new: [k?, v?], pools: [k_pages?, v_pages?], table: PageTable::from_args(args)? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![case(dtype, 64, &[(1, 70), (0, 9), (21, 21), (5, 33), (3, 2)])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, draw.width(), &[(draw.size(0..=3), draw.size(0..=40)), (2, 17)])
    }
}

/// With a token of padding.
fn case(dtype: DType, dim: usize, sequences: &[(usize, usize)]) -> Case {
    let tokens = sequences.iter().map(|(count, _)| count).sum::<usize>() + 1;
    PageTable::case(
        Case::new().random("k", dtype, [tokens, 2, dim]).another("v"),
        DType::I32,
        [2, 16, dim],
        sequences,
    )
}
