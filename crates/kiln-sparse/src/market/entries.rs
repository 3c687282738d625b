//! The entries that have been read.

use super::{Symmetry, header::Header};
use crate::MAX_SIZE;

/// The fewest entries that the list grows by.
const LEAST_GROWTH: usize = 1024;

/// A list that mirrors a stored triangle, and grows only as far as memory allows.
pub(super) struct Entries {
    pub all: Vec<(u32, u32, f64)>,
    symmetry: Symmetry,
    /// The most that the header allows for.
    most: usize,
    is_lower: Option<bool>,
}

impl Entries {
    pub fn new(&Header { symmetry, count, .. }: &Header) -> Self {
        let most = count.saturating_mul(if symmetry == Symmetry::General { 1 } else { 2 });
        Self { all: Vec::new(), symmetry, most, is_lower: None }
    }

    /// Adds an entry of the file, and its mirror image.
    pub fn add(&mut self, [row, col]: [usize; 2], value: f64) -> Result<(), String> {
        self.push(row, col, value)?;
        if self.symmetry == Symmetry::Skew && row == col && value != 0.0 {
            Err(format!("a skew-symmetric matrix has a zero diagonal, but here is {value}"))
        } else if self.symmetry == Symmetry::General || row == col {
            Ok(())
        } else if *self.is_lower.get_or_insert(row > col) != (row > col) {
            Err("there are entries on both sides of the diagonal; keep one side, or call the matrix `general`".into())
        } else {
            self.push(col, row, if self.symmetry == Symmetry::Skew { -value } else { value })
        }
    }

    fn push(&mut self, row: usize, col: usize, value: f64) -> Result<(), String> {
        let len = self.all.len();
        if len == MAX_SIZE {
            return Err(format!("the matrix is past the limit of {MAX_SIZE} entries"));
        } else if len == self.all.capacity() {
            let growth = (len / 4).min(self.most.saturating_sub(len)).max(LEAST_GROWTH);
            self.all.try_reserve_exact(growth).map_err(|_| {
                let megabytes = size_of_val(&self.all[..]) / 1_000_000;
                format!("out of memory after {len} entries, which take {megabytes} MB")
            })?;
        }
        self.all.push((row as u32, col as u32, value));
        Ok(())
    }
}
