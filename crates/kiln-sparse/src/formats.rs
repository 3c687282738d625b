//! The three ways to store a matrix.

use kiln_launch::{Check, Result, Tensor};

use crate::{NUMBERS, Pattern, arrange, pattern::upload, structure::Side};

/// A matrix in compressed rows, which is what the operators take. Repeated entries add up.
///
/// Its values are floats, i32 or i64, of shape `[.., entries]`: leading dimensions make a batch of matrices with one
/// pattern. They are the caller's tensor, not a copy.
#[derive(Clone, Debug)]
pub struct Csr {
    pattern: Pattern,
    values: Tensor,
}

/// A matrix in compressed columns. Its values are as in [`Csr`].
#[derive(Clone, Debug)]
pub struct Csc {
    transposed: Csr,
}

/// A matrix as a list of entries in any order. Its values are as in [`Csr`].
#[derive(Clone, Debug)]
pub struct Coo {
    shape: [usize; 2],
    row_idx: Tensor,
    col_idx: Tensor,
    values: Tensor,
}

fn check_values(check: Check, values: &Tensor, entries: usize) -> Result<()> {
    check.dtype("values", values, NUMBERS)?;
    check.shape(values.shape().last() == Some(&entries), || {
        format!("`values` has shape {:?}, but must end in {entries}, the number of entries", values.shape())
    })
}

impl Csr {
    /// The matrix with these values on a [new pattern](Pattern::new).
    pub fn new(row_ptr: &Tensor, col_idx: &Tensor, values: &Tensor, cols: usize) -> Result<Self> {
        Self::on(&Pattern::new(row_ptr, col_idx, cols)?, values)
    }

    /// The matrix with these values on `pattern`. Nothing is copied or analysed again.
    pub fn on(pattern: &Pattern, values: &Tensor) -> Result<Self> {
        check_values(Check("csr"), values, pattern.entries())?;
        Ok(Self { pattern: pattern.clone(), values: values.clone() })
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.pattern.shape()
    }

    /// Where its entries are.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// What they are.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Its transpose, with a copy of the values and with sorted rows.
    pub fn transpose(&self) -> Result<Self> {
        self.pattern.transposed()?.matrix(&self.values)
    }

    /// The same matrix, with rising columns in each row and no repeats. If it is known to be so, this is a clone.
    pub fn coalesce(&self) -> Result<Self> {
        arrange::coalesce(self)
    }

    /// The same matrix in compressed columns, with a copy of the values.
    pub fn to_csc(&self) -> Result<Csc> {
        Ok(Csc { transposed: self.transpose()? })
    }

    /// The same matrix as a list, with the same tensor of values.
    pub fn to_coo(&self) -> Result<Coo> {
        let (row_idx, col_idx) = (self.pattern.row_idx()?.clone(), self.pattern.col_idx().clone());
        Ok(Coo { shape: self.shape(), row_idx, col_idx, values: self.values.clone() })
    }

    /// The side of a single square matrix of floats.
    pub(crate) fn side(&self, check: Check) -> Result<usize> {
        check.dtype("values", &self.values, crate::FLOATS)?;
        check.dims("values", &self.values, ["entries"])?;
        self.pattern.side(check)
    }
}

impl Csc {
    /// The matrix whose column `j` has the rows `row_idx[col_ptr[j]..col_ptr[j + 1]]`. See [`Pattern::new`].
    pub fn new(col_ptr: &Tensor, row_idx: &Tensor, values: &Tensor, rows: usize) -> Result<Self> {
        let pattern = Pattern::checked(Check("csc"), [Side::COL_PTR, Side::ROW_IDX], col_ptr, row_idx, rows)?;
        check_values(Check("csc"), values, pattern.entries())?;
        Ok(Self { transposed: Csr { pattern, values: values.clone() } })
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        let [cols, rows] = self.transposed.shape();
        [rows, cols]
    }

    /// Its transpose, which is the very same three lists. [`Spmm::transposed`](crate::Spmm::transposed) takes that.
    pub fn transpose(&self) -> &Csr {
        &self.transposed
    }

    /// The same matrix in compressed rows, with a copy of the values.
    pub fn to_csr(&self) -> Result<Csr> {
        self.transposed.transpose()
    }

    /// The same matrix as a list, with the same tensor of values.
    pub fn to_coo(&self) -> Result<Coo> {
        Ok(self.transposed.to_coo()?.transpose())
    }
}

impl Coo {
    /// The matrix with entries at these i32 or i64 indices. It waits for them, checks them, and keeps copies.
    pub fn new(row_idx: &Tensor, col_idx: &Tensor, values: &Tensor, shape: [usize; 2]) -> Result<Self> {
        let check = Check("coo");
        check.has_shape("col_idx", col_idx, row_idx.shape())?;
        check_values(check, values, row_idx.numel())?;
        let copy = |side: Side, list: &Tensor, count| {
            upload(values.context(), &side.indices(check, list, count, |_| String::new())?)
        };
        let (row_idx, col_idx) =
            (copy(Side::ROW_IDX, row_idx, shape[0])?, copy(Side::COL_IDX, col_idx, shape[1])?);
        Ok(Self { shape, row_idx, col_idx, values: values.clone() })
    }

    /// The matrix of two new i32 lists, whose indices have been checked.
    pub(crate) fn trusted(
        row_idx: Tensor,
        col_idx: Tensor,
        values: Tensor,
        shape: [usize; 2],
    ) -> Result<Self> {
        check_values(Check("coo"), &values, row_idx.numel())?;
        Ok(Self { shape, row_idx: row_idx.freeze(), col_idx: col_idx.freeze(), values })
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The row of each entry: read-only, in i32.
    pub fn row_idx(&self) -> &Tensor {
        &self.row_idx
    }

    /// The column of each entry: read-only, in i32.
    pub fn col_idx(&self) -> &Tensor {
        &self.col_idx
    }

    /// The value of each entry.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Its transpose, with the same tensors.
    pub fn transpose(&self) -> Self {
        let Self { shape: [rows, cols], row_idx, col_idx, values } = self.clone();
        Self { shape: [cols, rows], row_idx: col_idx, col_idx: row_idx, values }
    }

    /// The same matrix in compressed rows, with a copy of the values. A row's entries keep their order, and repeats stay.
    pub fn to_csr(&self) -> Result<Csr> {
        arrange::by_rows(self.shape, &self.row_idx, &self.col_idx, false)?.matrix(&self.values)
    }

    /// Like [`to_csr`](Self::to_csr), in compressed columns.
    pub fn to_csc(&self) -> Result<Csc> {
        Ok(Csc { transposed: self.transpose().to_csr()? })
    }
}
