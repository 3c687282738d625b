//! Matrices for the operators' tests.

use kiln_launch::{Args, Case, DType, Draw, Fill, Result};

use crate::Csr;

/// The columns of each row.
pub(crate) struct Rows(pub Vec<Vec<usize>>);

/// A number below `bound` that looks random.
fn scatter(row: usize, at: usize, bound: usize) -> usize {
    let bits = ((row as u64 + 1) << 20 | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (((bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) % bound as u64) as usize
}

impl Rows {
    /// Rows of these lengths, with unsorted and repeated columns.
    pub fn scattered(lengths: impl IntoIterator<Item = usize>, cols: usize) -> Self {
        let row = |(row, len)| (0..len).map(|at| scatter(row, at, cols)).collect();
        Self(lengths.into_iter().enumerate().map(row).collect())
    }

    /// A row over several tiles, a tile of empty rows, a row that ends with its tile, and short ones.
    pub fn skewed(cols: usize) -> Self {
        let lengths =
            [1023, 0, 3500].into_iter().chain([0; 2100]).chain((0..300).map(|row| row % 41)).chain([1500]);
        Self::scattered(lengths, cols)
    }

    pub fn arbitrary(rows: usize, cols: usize, draw: &mut Draw) -> Self {
        let (most, seed) = (draw.pick(&[3, 20, 90]), draw.size(0..=99));
        Self::scattered((0..rows).map(|row| scatter(row, seed, most)), cols)
    }

    /// The same, with one more entry on the diagonal of each row.
    pub fn with_diagonal(mut self) -> Self {
        self.0.iter_mut().enumerate().for_each(|(row, columns)| columns.insert(columns.len() / 2, row));
        self
    }

    pub fn coalesced(mut self) -> Self {
        for columns in &mut self.0 {
            columns.sort_unstable();
            columns.dedup();
        }
        self
    }

    /// Square patterns with a diagonal: a small one, one with wide and narrow levels, a chain, and an empty one.
    pub fn squares() -> [Self; 4] {
        let chain =
            Self((0..700).map(|row: usize| vec![row.saturating_sub(1), (row + 1).min(699)]).collect());
        let dense_ends = (0..5000).map(|row| if row % 4999 == 0 { 900 } else { 4 });
        [Self::scattered([3; 5], 5), Self::scattered(dense_ends, 5000), chain, Self(Vec::new())]
            .map(Self::with_diagonal)
    }

    pub fn entries(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }

    /// `case`, with this pattern.
    pub fn add_to(&self, case: Case, index: DType) -> Case {
        let mut starts = vec![0.0];
        self.0.iter().for_each(|row| starts.push(starts[starts.len() - 1] + row.len() as f64));
        let columns: Vec<_> = self.0.iter().flatten().map(|&col| col as f64).collect();
        case.values("row_ptr", index, [starts.len()], &starts).values(
            "col_idx",
            index,
            [columns.len()],
            &columns,
        )
    }

    /// A case with this pattern and a heavy diagonal.
    pub fn dominant(&self, dtype: DType) -> Case {
        let rows = self.0.iter().enumerate();
        let values =
            rows.flat_map(|(row, columns)| columns.iter().map(move |&col| tame(row, col, columns.len())));
        self.add_to(
            Case::new().filled("values", dtype, [self.entries()], Fill::Values(values.collect())),
            DType::I32,
        )
    }
}

/// A value with which rounding errors do not grow in a solve, for a row of at most `len` entries.
fn tame(row: usize, col: usize, len: usize) -> f64 {
    let share = scatter(row, col, 64) as f64 / 64.0;
    if row == col { 1.0 + share } else { (share - 0.5) / len as f64 }
}

/// Such values for the tuner, where the values of `a` lie in their buffer.
pub(crate) fn tame_sample(a: &Csr) -> Option<Fill> {
    let (layout, longest) = (a.values().layout(), a.pattern().lengths().longest);
    let mut all = vec![1.0; layout.span().end];
    layout
        .positions()
        .zip(a.pattern().download().ok()?)
        .for_each(|(at, [row, col])| all[at] = tame(row, col, longest));
    Some(Fill::Values(all))
}

/// The matrix among a call's arguments. Without an attribute `cols` it is square.
pub(crate) fn matrix(args: &mut Args) -> Result<Csr> {
    let row_ptr = args.tensor("row_ptr")?;
    let cols = args.optional_attr("cols")?.unwrap_or(row_ptr.numel().saturating_sub(1));
    Csr::new(&row_ptr, &args.tensor("col_idx")?, &args.tensor("values")?, cols)
}
