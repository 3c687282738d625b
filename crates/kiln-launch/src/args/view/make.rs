//! The methods by which a launch makes views.

use std::sync::Arc;

use super::{AnyViewArg, Operand, ViewArg, ViewMutArg, bounds::Addresses};
use crate::{Check, Launch, Result, Tensor};

impl Launch<'_> {
    /// `tensor` as a list of rows along its last dimension, read in vectors of the plan's width.
    pub fn rows(&self, tensor: &Tensor) -> ViewArg {
        self.rows_of(tensor, self.lanes())
    }

    /// Like [`rows`](Self::rows), in vectors of `lanes`.
    pub fn rows_of(&self, tensor: &Tensor, lanes: usize) -> ViewArg {
        self.listed_rows(tensor, lanes)
    }

    /// Like [`rows`](Self::rows), for a [`ViewMut`](crate::ViewMut). `tensor` must be a view of a result or of a
    /// temporary.
    pub fn rows_mut(&self, tensor: &Tensor) -> Result<ViewMutArg> {
        self.rows_mut_of(tensor, self.lanes())
    }

    /// Like [`rows_mut`](Self::rows_mut), in vectors of `lanes`.
    pub fn rows_mut_of(&self, tensor: &Tensor, lanes: usize) -> Result<ViewMutArg> {
        self.check_writes(tensor).map(|()| self.listed_rows(tensor, lanes))
    }

    /// Like [`rows`](Self::rows), for an [`AnyView`](crate::AnyView).
    pub fn any_rows(&self, tensor: &Tensor) -> Result<AnyViewArg> {
        self.any_rows_of(tensor, self.lanes())
    }

    /// Like [`rows_of`](Self::rows_of), for an [`AnyView`](crate::AnyView).
    pub fn any_rows_of(&self, tensor: &Tensor, lanes: usize) -> Result<AnyViewArg> {
        Ok(AnyViewArg(self.rows_of(tensor, lanes), self.elem(tensor)?))
    }

    /// Like [`rows_mut_of`](Self::rows_mut_of), for an [`AnyViewMut`](crate::AnyViewMut).
    pub fn any_rows_mut_of(&self, tensor: &Tensor, lanes: usize) -> Result<AnyViewArg<true>> {
        Ok(AnyViewArg(self.rows_mut_of(tensor, lanes)?, self.elem(tensor)?))
    }

    /// `tensor` as a list of matrices over its last two dimensions, read in vectors of the plan's
    /// width.
    pub fn matrices(&self, tensor: &Tensor) -> ViewArg {
        self.view(tensor, 2, self.lanes())
    }

    /// Like [`matrices`](Self::matrices), for a [`ViewMut`](crate::ViewMut).
    pub fn matrices_mut(&self, tensor: &Tensor) -> Result<ViewMutArg> {
        self.check_writes(tensor).map(|()| self.view(tensor, 2, self.lanes()))
    }

    fn listed_rows<const WRITABLE: bool>(&self, tensor: &Tensor, lanes: usize) -> ViewArg<WRITABLE> {
        let view = self.view(tensor, 1, lanes);
        match self.general_rows() {
            Some(dims) => view.scalar().listed_over(dims),
            None => view,
        }
    }

    pub(crate) fn view<const WRITABLE: bool>(
        &self,
        tensor: &Tensor,
        item_rank: usize,
        lanes: usize,
    ) -> ViewArg<WRITABLE> {
        self.addresses(tensor);
        ViewArg::new(tensor, self.operand(tensor, WRITABLE), item_rank, lanes)
    }

    /// The tensor of the call that `tensor` is a view of. If it is a result and an input too, it is the result to a
    /// kernel that writes it.
    pub(crate) fn operand(&self, tensor: &Tensor, is_written: bool) -> Operand {
        let holds = |(_, whole): &&(&str, Tensor)| {
            Arc::ptr_eq(&whole.buffer, &tensor.buffer)
                && whole.dtype == tensor.dtype
                && Addresses::of(&whole.layout, whole.rank()).contains(tensor.layout.offset())
        };
        let mut holders = self.operands().iter().filter(holds);
        let exact = holders.clone().find(|(_, whole)| whole.is(tensor));
        match if is_written { holders.next_back() } else { exact.or_else(|| holders.next()) } {
            Some(&(name, ref whole)) => {
                let (all, own) = (whole.layout.span(), tensor.layout.span());
                Operand { name: name.into(), span: all.start..all.end.max(own.end) }
            }
            None => {
                Operand { name: "temporary".into(), span: 0..tensor.buffer.bytes() / tensor.dtype.size() }
            }
        }
    }

    /// Requires kernels to be allowed to write `tensor`.
    pub(crate) fn check_writes(&self, tensor: &Tensor) -> Result<()> {
        let (check, name) = (Check(self.op()), || self.operand(tensor, false).name);
        check.argument(tensor.numel() == 0 || self.writes(tensor), || {
            format!(
                "a kernel may write only results and temporaries, and `{}` is neither; to update an input, name it \
                 in `IN_PLACE` and write the result",
                name()
            )
        })?;
        check.argument(tensor.layout.is_injective(), || {
            format!("a view of `{}` that is written overlaps itself, as it has {:?}", name(), tensor.layout)
        })
    }
}
