//! Where a matrix has entries, and all that follows from that alone.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use kiln_launch::{Check, Context, Result, Tensor, runtime::try_vec};
use serde::Deserialize;

use crate::{
    arrange::{self, Arranged},
    levels::Levels,
    places::TILE,
    structure::Side,
};

/// The most entries of a row that kernels add in a plain sum. A longer row is summed in runs of this length.
pub(crate) const RUN: usize = 128;

/// One half of a square matrix, with the diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Triangle {
    /// The entries whose column is at most their row.
    Lower,
    /// The entries whose column is at least their row.
    Upper,
}

impl Triangle {
    /// Whether it holds this entry off its diagonal.
    pub(crate) fn strictly_holds(self, row: usize, col: usize) -> bool {
        if self == Self::Lower { col < row } else { col > row }
    }
}

/// The places of a matrix's entries, row by row. It is checked once, and cannot change.
///
/// It keeps what operators learn of it: its transpose, its symmetric forms and the levels of its triangles. Each is
/// worked out when first needed. Clones share all that, and only clones are equal.
#[derive(Clone)]
pub struct Pattern(Arc<Known>);

struct Known {
    id: u64,
    cols: usize,
    row_ptr: Tensor,
    col_idx: Tensor,
    /// The row that each [tile](crate::places) starts in, and then the number of rows.
    tiles: Tensor,
    lengths: Lengths,
    is_coalesced: bool,
    row_idx: OnceLock<Tensor>,
    transposed: OnceLock<Arranged>,
    symmetric: [OnceLock<Arranged>; 2],
    levels: [OnceLock<Levels>; 2],
}

/// What the choice of a variant needs to know of the rows' lengths.
#[derive(Clone, Copy)]
pub(crate) struct Lengths {
    pub mean: usize,
    pub longest: usize,
}

impl Pattern {
    /// The pattern whose row `i` has the columns `col_idx[row_ptr[i]..row_ptr[i + 1]]`, in any order and with any
    /// repeats. The two hold i32 or i64. It waits for them, checks them, and keeps copies.
    pub fn new(row_ptr: &Tensor, col_idx: &Tensor, cols: usize) -> Result<Self> {
        Self::checked(Check("csr"), [Side::ROW_PTR, Side::COL_IDX], row_ptr, col_idx, cols)
    }

    pub(crate) fn checked(
        check: Check,
        [major, minor]: [Side; 2],
        pointers: &Tensor,
        indices: &Tensor,
        cols: usize,
    ) -> Result<Self> {
        let starts = major.pointers(check, pointers, indices.numel())?;
        let place = |entry| {
            format!(", in {} {},", major.noun, starts.partition_point(|&start| start as usize <= entry) - 1)
        };
        let columns = minor.indices(check, indices, cols, place)?;
        let is_coalesced = spans(&starts).all(|row| columns[row].is_sorted_by(|a, b| a < b));
        let [row_ptr, col_idx] = [&starts, &columns].map(|list| upload(pointers.context(), list));
        Self::assemble(&starts, row_ptr?, col_idx?, cols, is_coalesced)
    }

    /// The pattern of two new i32 lists that kiln has made itself. `col_idx` may go on past the last row.
    pub(crate) fn trusted(row_ptr: Tensor, col_idx: Tensor, cols: usize, is_coalesced: bool) -> Result<Self> {
        Self::assemble(&row_ptr.to_vec()?, row_ptr.freeze(), col_idx.freeze(), cols, is_coalesced)
    }

    fn assemble(
        starts: &[i32],
        row_ptr: Tensor,
        col_idx: Tensor,
        cols: usize,
        is_coalesced: bool,
    ) -> Result<Self> {
        static PATTERNS: AtomicU64 = AtomicU64::new(0);
        let (rows, entries) = (starts.len() - 1, starts[starts.len() - 1] as usize);
        let longest = spans(starts).map(|row| row.len()).max().unwrap_or(0);
        let lengths = Lengths { mean: entries / rows.max(1), longest };
        let mut tiles = try_vec("csr", (entries + rows).div_ceil(TILE) + 1)?;
        for (row, span) in spans(starts).enumerate() {
            tiles.resize((span.end + row + 1).div_ceil(TILE), row as i32);
        }
        tiles.push(rows as i32);
        Ok(Self(Arc::new(Known {
            id: PATTERNS.fetch_add(1, Relaxed),
            cols,
            tiles: upload(row_ptr.context(), &tiles)?,
            row_ptr,
            col_idx: col_idx.slice(0, 0..entries)?,
            lengths,
            is_coalesced,
            row_idx: OnceLock::new(),
            transposed: OnceLock::new(),
            symmetric: Default::default(),
            levels: Default::default(),
        })))
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.0.row_ptr.numel() - 1, self.0.cols]
    }

    /// The number of entries, with repeats.
    pub fn entries(&self) -> usize {
        self.0.col_idx.numel()
    }

    /// Where each row starts, and then the number of entries: read-only, in i32.
    pub fn row_ptr(&self) -> &Tensor {
        &self.0.row_ptr
    }

    /// The column of each entry: read-only, in i32.
    pub fn col_idx(&self) -> &Tensor {
        &self.0.col_idx
    }

    pub(crate) fn context(&self) -> &Context {
        self.0.row_ptr.context()
    }

    /// Whether the columns are known to rise within each row.
    pub(crate) fn is_coalesced(&self) -> bool {
        self.0.is_coalesced
    }

    pub(crate) fn lengths(&self) -> Lengths {
        self.0.lengths
    }

    /// Whether a row is longer than a [`RUN`]. Kernels for other patterns are compiled without the loop over runs.
    pub(crate) fn has_long_rows(&self) -> bool {
        self.0.lengths.longest > RUN
    }

    pub(crate) fn tiles(&self) -> &Tensor {
        &self.0.tiles
    }

    /// The tensors that its [`Places`](crate::places::Places) read, and then `others`.
    pub(crate) fn inputs<'a>(
        &'a self,
        others: impl IntoIterator<Item = (&'static str, &'a Tensor)>,
    ) -> Vec<(&'static str, &'a Tensor)> {
        let own = [("row_ptr", self.row_ptr()), ("col_idx", self.col_idx()), ("tiles", self.tiles())];
        own.into_iter().chain(others).collect()
    }

    /// The side of a square matrix.
    pub(crate) fn side(&self, check: Check) -> Result<usize> {
        let [rows, cols] = self.shape();
        check.shape(rows == cols, || format!("the matrix is {rows} by {cols}, but must be square"))?;
        Ok(rows)
    }

    /// The row and column of each entry, on the host.
    pub(crate) fn download(&self) -> Result<Vec<[usize; 2]>> {
        let (starts, columns) = (self.row_ptr().to_vec::<i32>()?, self.col_idx().to_vec::<i32>()?);
        let rows = spans(&starts).enumerate();
        Ok(rows.flat_map(|(row, span)| columns[span].iter().map(move |&col| [row, col as usize])).collect())
    }

    /// The row of each entry.
    pub(crate) fn row_idx(&self) -> Result<&Tensor> {
        once(&self.0.row_idx, || arrange::expand(self))
    }

    pub(crate) fn transposed(&self) -> Result<&Arranged> {
        once(&self.0.transposed, || arrange::transpose(self))
    }

    /// The whole of the symmetric matrix that has this triangle. The pattern must be square.
    pub(crate) fn symmetric(&self, triangle: Triangle) -> Result<&Arranged> {
        once(&self.0.symmetric[triangle as usize], || arrange::mirror(self, triangle))
    }

    /// The pattern must be square.
    pub(crate) fn levels(&self, triangle: Triangle) -> Result<&Levels> {
        once(&self.0.levels[triangle as usize], || Levels::of(self, triangle))
    }
}

fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

/// The entries of each row.
pub(crate) fn spans(starts: &[i32]) -> impl Iterator<Item = Range<usize>> {
    starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
}

/// A read-only list.
pub(crate) fn upload(context: &Context, list: &[i32]) -> Result<Tensor> {
    context.tensor(list, &[list.len()]).map(Tensor::freeze)
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, cols] = self.shape();
        write!(f, "Pattern(number {}, {rows}x{cols}, {} entries)", self.0.id, self.entries())
    }
}
