//! Checking indices before an update in place.

use cubecl::prelude::*;
use kiln_launch::{IndexFault, Launch, Result, Tensor, View, launch};

use crate::{
    elementwise::{merge_rows, piece, pieces, row_count},
    spread::Spread,
};

/// Queues a kernel that reports any element of `index`, the argument of this name, outside `0..bound`. The call's
/// later kernels then write no state, which so keeps its values. They still need a fault of their own for each index.
pub fn check_indices(
    launch: &mut Launch,
    argument: &'static str,
    index: &Tensor,
    bound: usize,
) -> Result<()> {
    if index.numel() == 0 {
        return Ok(());
    }
    launch.scope(|launch| {
        let ([index], fault) = (merge_rows([index], 0)?, launch.index_fault(argument, bound)?);
        let spread = Spread::tasks(launch, index.numel(), index.numel(), 1)?;
        let (view, rows, elem) = (launch.rows(&index), row_count(&index), launch.elem(&index)?);
        // SAFETY: the kernel stays inside the view, and uses no value as an address.
        unsafe { launch!(launch, check_kernel::launch_unchecked, view, fault, rows, spread, elem) };
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn check_kernel<I: Numeric>(
    index: &View<I>,
    fault: &mut IndexFault,
    rows: usize,
    #[comptime] spread: Spread,
    #[define(I)] _elem: ElemType,
) {
    let items = pieces::<Const<1>>(rows, index.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<Const<1>>(item, index.len, spread);
        let start = index.start(piece.row);
        for col in piece.start..piece.end {
            fault.checked::<I>(index.get::<I>(start, col), piece.row * index.len + col);
        }
    }
}
