//! Products with a sparse matrix.

use burn::tensor::{Device, Tensor};
use kiln::{Result, sparse::Pattern};

use crate::{
    extension::{Argument, call},
    layer::Layer,
    resident::Resident,
};

/// Where the entries of a sparse matrix are. Their values are a tensor of Burn's, and so can be learned. Clones share it.
#[derive(Clone, Debug)]
pub struct SparsePattern(Resident<Pattern>);

impl SparsePattern {
    /// In CSR form: row `i` has the columns `col_idx[row_ptr[i]..row_ptr[i + 1]]`, in any order. Repeated entries add up.
    pub fn new(row_ptr: &[i64], col_idx: &[i64], cols: usize, device: &Device) -> Result<Self> {
        let pattern = |session: &kiln::Session| {
            Pattern::new(
                &session.tensor(row_ptr, [row_ptr.len()])?,
                &session.tensor(col_idx, [col_idx.len()])?,
                cols,
            )
        };
        Resident::new(device, pattern).map(Self)
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.0.value.shape()
    }

    /// The number of entries, with repeats.
    pub fn entries(&self) -> usize {
        self.0.value.entries()
    }
}

/// The matrix that has `values` at the entries of `pattern`, times `dense`. Both tensors have gradients.
pub fn spmm(pattern: &SparsePattern, values: Tensor<1>, dense: Tensor<2>) -> Result<Tensor<2>> {
    call(Layer::Spmm(pattern.0.clone()), values, [dense.into(), Argument::NONE, Argument::NONE])
}

/// `a @ b`, only at the entries of `pattern`. Both tensors have gradients.
pub fn sddmm(pattern: &SparsePattern, a: Tensor<2>, b: Tensor<2>) -> Result<Tensor<1>> {
    call(Layer::Sddmm(pattern.0.clone()), a, [b.into(), Argument::NONE, Argument::NONE])
}
