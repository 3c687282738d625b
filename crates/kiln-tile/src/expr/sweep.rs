//! The kernel that does nothing but evaluate formulas.

use std::borrow::Cow;

use cubecl::prelude::*;
use kiln_launch::{AnyViewMut, BY_ZERO, Check, DType, IndexFault, Launch, Result, Tensor, launch};

use super::{Formula, Fused, FusedLaunch};
use crate::{
    elementwise::{broadcast, merge_views, piece, pieces, row_count},
    math::{Fold, first_lanes, fold_lanes},
    spread::Spread,
};

/// Where the results of a formula go.
#[derive(CubeType, CubeLaunch)]
pub struct Sweep {
    outs: Sequence<AnyViewMut>,
    rows: usize,
    /// It is there if integers are divided.
    fault: ComptimeOption<IndexFault>,
}

impl Formula {
    /// The launch arguments that write each result to one of `outs`, which have one shape and are not empty.
    pub fn sweep(
        &self,
        launch: &mut Launch,
        outs: &[&Tensor],
        arithmetic: DType,
    ) -> Result<(FusedLaunch, SweepLaunch)> {
        let inputs = self.tensors().iter().map(|tensor| broadcast(tensor, outs[0]));
        let mut views =
            outs.iter().map(|&out| Ok(Cow::Borrowed(out))).chain(inputs).collect::<Result<Vec<_>>>()?;
        let fits =
            outs.len() == self.program.roots.len() && outs.iter().all(|out| out.shape() == outs[0].shape());
        Check("map").shape(fits, || "each result needs an output, and all one shape".into())?;
        merge_views(&mut views, 0)?;
        let (written, read) = views.split_at(outs.len());
        let fused =
            self.fused(read.iter().map(|view| launch.any_rows(view)).collect::<Result<_>>()?, arithmetic);
        let fault = self.divides_integers(arithmetic).then(|| launch.expression_fault()).transpose()?;
        let written = written.iter().map(|view| launch.any_rows_mut_of(view, launch.lanes()));
        Ok((fused, SweepLaunch::new(written.collect::<Result<_>>()?, row_count(&views[0]), fault.into())))
    }
}

/// Queues one kernel that writes each of the results of `formula` to one of `outs`. Those have one shape, to
/// which its tensors broadcast, and may be among them.
pub fn map(launch: &mut Launch, formula: &Formula, outs: &[&Tensor], arithmetic: DType) -> Result<()> {
    map_all(launch, &[(formula, outs)], arithmetic)
}

/// Like [`map`], for several in as few launches as the device's limit on buffers allows.
pub fn map_all(launch: &mut Launch, work: &[(&Formula, &[&Tensor])], arithmetic: DType) -> Result<()> {
    /// CubeCL may take buffers of its own, for scalars and lengths, an update in place may get a guard, and a
    /// checked launch has a flag.
    const RESERVED: usize = 4;
    let work: Vec<_> = work.iter().filter(|(_, outs)| outs[0].numel() > 0).collect();
    let buffers = work.iter().map(|(formula, outs)| formula.tensors().len() + outs.len()).max().unwrap_or(1);
    // Equal faults share a flag, which a kernel may bind only once.
    let divides = work.iter().any(|(formula, _)| formula.divides_integers(arithmetic));
    let most = if divides { 1 } else { launch.device().max_buffers.saturating_sub(RESERVED) / buffers };
    for together in work.chunks(most.max(1)) {
        let largest = together.iter().map(|(_, outs)| outs[0].numel()).max().unwrap_or(0);
        let plan = Spread::plan(largest, launch.device().lanes(), launch.device());
        launch.replan(&plan)?;
        let sweeps = together.iter().map(|(formula, outs)| formula.sweep(launch, outs, arithmetic));
        let (formulas, sweeps): (Vec<_>, Vec<_>) = sweeps.collect::<Result<_>>()?;
        let (formulas, sweeps) = (formulas.into_iter().collect(), sweeps.into_iter().collect());
        let elem = launch.device().storage_type(arithmetic)?;
        // SAFETY: the views of a sweep have one shape, and the kernel stays inside it.
        unsafe {
            launch!(launch, map_kernel::launch_unchecked, plan.lanes, formulas, sweeps, plan.variant, elem)
        };
    }
    Ok(())
}

/// Each unit takes its share of each sweep in turn.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn map_kernel<T: Numeric, N: Size>(
    formulas: &Sequence<Fused>,
    sweeps: &mut Sequence<Sweep>,
    #[comptime] spread: Spread,
    #[define(T)] _elem: ElemType,
) {
    #[unroll]
    for number in 0..sweeps.len() {
        run::<T, N>(&formulas[number], &mut sweeps[number], spread);
    }
}

#[cube]
fn run<T: Numeric, N: Size>(fused: &Fused, sweep: &mut Sweep, #[comptime] spread: Spread) {
    let len = sweep.outs[0usize].cols();
    let items = pieces::<N>(sweep.rows, len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, len, spread);
        let starts = fused.starts(piece.row);
        let mut targets = Sequence::<usize>::new();
        #[unroll]
        for at in 0..sweep.outs.len() {
            targets.push(sweep.outs[at].start(piece.row));
        }
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let values =
                fused.evaluate::<T, N>(&starts, col, piece.row * len + col, Vector::new(T::from_int(0)));
            #[comptime]
            if let ComptimeOption::Some(fault) = &mut sweep.fault {
                let zeros = first_lanes::<u32, N>(Vector::cast_from(values.by_zero), len - col, 0u32);
                if fold_lanes::<u32, N>(zeros, Fold::Max) != 0 {
                    fault.raise(BY_ZERO);
                }
            }
            #[unroll]
            for at in 0..sweep.outs.len() {
                let out = &mut sweep.outs[at];
                out.store::<T, N>(targets[at], col, values.get::<T, N>(comptime!(fused.program.roots[at])));
            }
        }
    }
}
