//! New patterns from old ones, on the device. All rests on a stable sort, so it gives the same order on every run.

use kiln_array::{Concat, Cumsum, Expr, IndexSelect, Map, SearchSorted, Sort};
use kiln_launch::{DType, Op, Result, Tensor};

use crate::{Csr, Pattern, Spmm, Triangle};

/// A pattern whose entry `k` is entry `order[k]` of another.
pub(crate) struct Arranged {
    pub pattern: Pattern,
    pub order: Tensor,
}

impl Arranged {
    /// Its matrix, given the values of the other.
    pub fn matrix(&self, values: &Tensor) -> Result<Csr> {
        Csr::on(&self.pattern, &run(values, IndexSelect::new(values, -1, &self.order))?)
    }
}

/// Runs `op` on the stream of `beside`.
pub(crate) fn run(beside: &Tensor, op: impl Op) -> Result<Tensor> {
    beside.context().run(&op, None, None)
}

/// `0..count`, with the type of `like`.
fn counting(like: &Tensor, count: usize) -> Result<Tensor> {
    run(like, Map::new(Expr::position()).shape([count]).dtype(like.dtype()))
}

/// Where each of `0..=count` starts in the sorted list `keys`.
fn starts(keys: &Tensor, count: usize) -> Result<Tensor> {
    run(keys, SearchSorted::new(keys, &counting(keys, count + 1)?))
}

/// The row of each entry.
pub(crate) fn expand(pattern: &Pattern) -> Result<Tensor> {
    let ends = pattern.row_ptr().slice(0, 1..pattern.shape()[0] + 1)?;
    run(&ends, SearchSorted::new(&ends, &counting(&ends, pattern.entries())?).right(true)).map(Tensor::freeze)
}

/// The entries at these i32 indices, row by row and else in their order. Those one row past the last are dropped.
pub(crate) fn by_rows(
    [rows, cols]: [usize; 2],
    row_idx: &Tensor,
    col_idx: &Tensor,
    is_coalesced: bool,
) -> Result<Arranged> {
    let sorted = row_idx.context().run_all(&Sort::new(row_idx, 0), &[], None)?;
    let order = sorted.get("indices")?;
    let columns = run(order, IndexSelect::new(col_idx, 0, order))?;
    let pattern = Pattern::trusted(starts(sorted.first(), rows)?, columns, cols, is_coalesced)?;
    Ok(Arranged { order: order.slice(0, 0..pattern.entries())?.freeze(), pattern })
}

pub(crate) fn transpose(pattern: &Pattern) -> Result<Arranged> {
    let [rows, cols] = pattern.shape();
    by_rows([cols, rows], pattern.col_idx(), &expand(pattern)?, pattern.is_coalesced())
}

/// The entries of `triangle`, and the mirror images of those off the diagonal.
pub(crate) fn mirror(pattern: &Pattern, triangle: Triangle) -> Result<Arranged> {
    let (rows, cols) = (&expand(pattern)?, pattern.col_idx());
    let [past, entries] = [pattern.shape()[0], pattern.entries()].map(|count| count as i32);
    let depth = if triangle == Triangle::Lower { Expr::from(rows) - cols } else { Expr::from(cols) - rows };
    let own = run(rows, Map::new(depth.ge(0).select(rows, past)))?;
    let images = run(rows, Map::new(depth.gt(0).select(cols, past)))?;
    let (row_idx, col_idx) =
        (run(rows, Concat::new([&own, &images], 0))?, run(rows, Concat::new([cols, rows], 0))?);
    let Arranged { pattern, order } = by_rows(pattern.shape(), &row_idx, &col_idx, false)?;
    let order = Expr::from(order);
    Ok(Arranged {
        pattern,
        order: run(rows, Map::new(order.lt(entries).select(&order, &order - entries)))?.freeze(),
    })
}

/// `a` with rising columns in each row, and its repeats added up.
pub(crate) fn coalesce(a: &Csr) -> Result<Csr> {
    let (entries, values) = (a.pattern().entries(), a.values());
    if a.pattern().is_coalesced() || entries == 0 {
        return Ok(a.clone());
    }
    let once = transpose(a.pattern())?;
    let twice = transpose(&once.pattern)?;
    let (rows, cols) = (&expand(&twice.pattern)?, twice.pattern.col_idx());
    let changes = |list: &Tensor| {
        Ok::<_, kiln_launch::Error>(Expr::from(list.slice(0, 1..entries)?).ne(list.slice(0, 0..entries - 1)?))
    };
    let (steps, zero) =
        (run(rows, Map::new(changes(rows)?.maximum(changes(cols)?)).dtype(DType::I32))?, counting(rows, 1)?);
    // Each entry's number once its repeats are gone.
    let merged = run(rows, Cumsum::new(&run(rows, Concat::new([&zero, &steps], 0))?, 0))?;
    let count = merged.slice(0, entries - 1..entries)?.to_vec::<i64>()?[0] as usize + 1;
    let firsts = starts(&merged, count)?;
    let row_ptr = run(rows, SearchSorted::new(&firsts, twice.pattern.row_ptr()))?;
    let col_idx = run(rows, IndexSelect::new(cols, 0, &firsts.slice(0, 0..count)?))?;

    // Adding up the repeats is itself a sparse product.
    let sums =
        Pattern::trusted(firsts, run(rows, IndexSelect::new(&once.order, 0, &twice.order))?, entries, false)?;
    let ones = run(rows, Map::new(1).shape([1]).dtype(values.dtype()))?.broadcast_to([entries])?;
    let batch = &values.shape()[..values.rank() - 1];
    let added =
        run(values, Spmm::new(&Csr::on(&sums, &ones)?, &values.reshape([batch, &[entries, 1]].concat())?))?;
    Csr::on(
        &Pattern::trusted(row_ptr, col_idx, a.shape()[1], true)?,
        &added.reshape([batch, &[count]].concat())?,
    )
}
