//! The check of a caller's indices. It reads them on the host, so that an error can name the first bad one.

use kiln_launch::{Check, DType, Result, Tensor, runtime::try_vec};

/// The most rows, columns or entries of a matrix: 2^30 - 1.
pub const MAX_SIZE: usize = (1 << 30) - 1;

/// One side of a matrix, as a caller's argument indexes it.
#[derive(Clone, Copy)]
pub(crate) struct Side {
    pub argument: &'static str,
    pub noun: &'static str,
}

impl Side {
    pub const ROW_PTR: Self = Self { argument: "row_ptr", noun: "row" };
    pub const ROW_IDX: Self = Self { argument: "row_idx", noun: "row" };
    pub const COL_PTR: Self = Self { argument: "col_ptr", noun: "column" };
    pub const COL_IDX: Self = Self { argument: "col_idx", noun: "column" };

    pub fn limit(self, check: Check, count: usize) -> Result<()> {
        check.limit(count, MAX_SIZE, || format!("a matrix of {count} {}s", self.noun))
    }

    fn read(self, check: Check, list: &Tensor, most: usize) -> Result<Vec<i64>> {
        check.dtype(self.argument, list, &[DType::I32, DType::I64])?;
        let [len] = check.dims(self.argument, list, ["length"])?;
        check.limit(len, most, || format!("the length {len} of `{}`", self.argument))?;
        if list.dtype() == DType::I64 {
            return list.to_vec();
        }
        let (narrow, mut wide) = (list.as_slice::<i32>()?, try_vec(check.0, len)?);
        wide.extend(narrow.iter().copied().map(i64::from));
        Ok(wide)
    }

    /// The offsets in `list`, which must rise from 0 to `entries`.
    pub fn pointers(self, check: Check, list: &Tensor, entries: usize) -> Result<Vec<i32>> {
        let (Self { argument, noun }, starts) = (self, self.read(check, list, MAX_SIZE + 1)?);
        check.limit(entries, MAX_SIZE, || format!("a matrix of {entries} entries"))?;
        check.shape(!starts.is_empty(), || {
            format!("`{argument}` is empty, but has one element more than there are {noun}s")
        })?;
        check.argument(starts[0] == 0, || {
            format!("{noun} 0 starts at {} in `{argument}`, but must start at 0", starts[0])
        })?;
        for (line, pair) in starts.windows(2).enumerate() {
            let (start, end) = (pair[0], pair[1]);
            check.argument(start <= end, || {
                format!("{noun} {line} starts at {start} in `{argument}`, but ends at {end}")
            })?;
            check.argument(end <= entries as i64, || {
                format!("{noun} {line} ends at {end} in `{argument}`, but there are {entries} entries")
            })?;
        }
        let last = starts[starts.len() - 1];
        check.argument(last == entries as i64, || {
            format!("the last {noun} ends at {last} in `{argument}`, but there are {entries} entries")
        })?;
        let mut narrow = try_vec(check.0, starts.len())?;
        narrow.extend(starts.into_iter().map(|start| start as i32));
        Ok(narrow)
    }

    /// The indices in `list`, which must be below `count`. `place` says more of where an entry is.
    pub fn indices(
        self,
        check: Check,
        list: &Tensor,
        count: usize,
        place: impl Fn(usize) -> String,
    ) -> Result<Vec<i32>> {
        self.limit(check, count)?;
        let wide = self.read(check, list, MAX_SIZE)?;
        let mut narrow = try_vec(check.0, wide.len())?;
        for (entry, index) in wide.into_iter().enumerate() {
            narrow.push(self.index(check, entry, index, count, || place(entry))?);
        }
        Ok(narrow)
    }

    /// One of those indices.
    pub fn index(
        self,
        check: Check,
        entry: usize,
        index: i64,
        count: usize,
        place: impl FnOnce() -> String,
    ) -> Result<i32> {
        let Self { argument, noun } = self;
        check.argument((0..count as i64).contains(&index), || {
            format!(
                "entry {entry}{} has {noun} {index} in `{argument}`, but the matrix has {count} {noun}s",
                place()
            )
        })?;
        Ok(index as i32)
    }
}
