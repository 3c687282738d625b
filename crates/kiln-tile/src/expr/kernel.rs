//! A formula inside a kernel, and the kernel that does nothing else.

use std::borrow::Cow;

use cubecl::prelude::*;
use kiln_launch::{AnyView, AnyViewArg, AnyViewMut, Check, DType, Launch, Result, Tensor, launch};

use super::{
    Formula,
    formula::{Program, Step},
    math::{binary, unary},
};
use crate::{
    elementwise::{broadcast, merge_views, piece, pieces, row_count},
    math::counting,
    order::is_nan,
    random::uniform,
    spread::Spread,
};

/// A [`Formula`] whose tensors are lists of rows of one shape.
#[derive(CubeType, CubeLaunch)]
pub struct Fused {
    inputs: Sequence<AnyView>,
    /// Two words for each constant.
    constants: Sequence<u32>,
    #[cube(comptime)]
    program: Program,
}

impl Formula {
    /// The launch argument, for a kernel that computes in `arithmetic`. `views` stand for its tensors.
    pub fn fused(&self, views: Vec<AnyViewArg>, arithmetic: DType) -> FusedLaunch {
        FusedLaunch::new(views.into_iter().collect(), self.words(arithmetic).collect(), self.program.clone())
    }

    /// That for rows of `shape` in `f32`, with each tensor through `view`.
    pub fn epilogue(
        &self,
        shape: &[usize],
        view: impl Fn(Tensor) -> Result<AnyViewArg>,
    ) -> Result<FusedLaunch> {
        let views = self.tensors().iter().map(|tensor| view(tensor.broadcast_to(shape)?));
        Ok(self.fused(views.collect::<Result<_>>()?, DType::F32))
    }
}

#[cube]
impl Fused {
    /// Where row number `row` starts in each tensor.
    pub fn starts(&self, row: usize) -> Sequence<usize> {
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for at in 0..self.inputs.len() {
            starts.push(self.inputs[at].start(row));
        }
        starts
    }

    /// Its first result from `col` on, in the row of `starts`. Lanes past the row's end mean nothing.
    pub fn value<T: Numeric, N: Size>(
        &self,
        starts: &Sequence<usize>,
        col: usize,
        product: Vector<T, N>,
    ) -> Vector<T, N> {
        let results = self.results::<T, N>(starts, col, 0usize, product);
        results[0usize]
    }

    /// All its results. `position` is that of the first lane.
    pub fn results<T: Numeric, N: Size>(
        &self,
        starts: &Sequence<usize>,
        col: usize,
        position: usize,
        product: Vector<T, N>,
    ) -> Sequence<Vector<T, N>> {
        let mut values = Sequence::<Vector<T, N>>::new();
        #[unroll]
        for at in 0..comptime!(self.program.steps.len()) {
            let step = comptime!(self.program.steps[at]);
            let value = match step {
                Step::Tensor(input) => self.inputs[input].load::<T, N>(starts[input], col),
                Step::Constant(index) => Vector::new(self.constant::<T>(index)),
                // `Formula::check` refuses the last two.
                Step::Product | Step::Coordinate(_) | Step::Lookup(..) => product,
                Step::Position => {
                    Vector::<T, N>::cast_from(counting::<N>(0usize)) + Vector::new(T::cast_from(position))
                }
                Step::Uniform(index) => Vector::<T, N>::cast_from(self.random::<N>(index, position)),
                Step::Unary(function, x) => unary::<T, N>(values[x], function),
                Step::Binary(function, a, b) => binary::<T, N>(values[a], values[b], function),
                Step::Select(condition, a, b) => choose::<T, N>(values[condition], values[a], values[b]),
            };
            values.push(value);
        }
        let mut results = Sequence::<Vector<T, N>>::new();
        #[unroll]
        for at in 0..comptime!(self.program.roots.len()) {
            results.push(values[comptime!(self.program.roots[at])]);
        }
        results
    }

    fn constant<T: Numeric>(&self, #[comptime] index: usize) -> T {
        let (low, size) = (self.constants[comptime!(2 * index)], T::size());
        if comptime!(size == 8) {
            T::reinterpret(
                u64::cast_from(self.constants[comptime!(2 * index + 1)]) << 32u64 | u64::cast_from(low),
            )
        } else {
            T::reinterpret(low)
        }
    }

    fn random<N: Size>(&self, #[comptime] index: usize, position: usize) -> Vector<f32, N> {
        // `usize` may have only 32 bits.
        let (low, high) = (counting::<N>(position), (position / 65_536 / 65_536) as u32);
        let high = select_many(
            low.less_than(&Vector::new(position as u32)),
            Vector::new(high + 1),
            Vector::new(high),
        );
        uniform::<N>(
            self.constants[comptime!(2 * index)],
            self.constants[comptime!(2 * index + 1)],
            low,
            high,
        )
    }
}

#[cube]
pub(super) fn choose<T: Numeric, N: Size>(
    condition: Vector<T, N>,
    a: Vector<T, N>,
    b: Vector<T, N>,
) -> Vector<T, N> {
    select_many(
        is_nan::<T, N>(condition),
        a,
        select_many(condition.equal(&Vector::new(T::from_int(0))), b, a),
    )
}

/// A formula, and where its results go.
#[derive(CubeType, CubeLaunch)]
pub struct Sweep {
    fused: Fused,
    outs: Sequence<AnyViewMut>,
    rows: usize,
}

impl Formula {
    /// The launch argument that writes each result to one of `outs`, which have one shape and are not empty.
    pub fn sweep(&self, launch: &Launch, outs: &[&Tensor], arithmetic: DType) -> Result<SweepLaunch> {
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
        let written = written.iter().map(|view| launch.any_rows_mut_of(view, launch.lanes()));
        Ok(SweepLaunch::new(fused, written.collect::<Result<_>>()?, row_count(&views[0])))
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
    for together in work.chunks((launch.device().max_buffers.saturating_sub(RESERVED) / buffers).max(1)) {
        let largest = together.iter().map(|(_, outs)| outs[0].numel()).max().unwrap_or(0);
        let plan = Spread::plan(largest, launch.device().lanes(), launch.device());
        launch.replan(&plan)?;
        let sweeps = together.iter().map(|(formula, outs)| formula.sweep(launch, outs, arithmetic));
        let (sweeps, elem) = (sweeps.collect::<Result<_>>()?, launch.device().storage_type(arithmetic)?);
        // SAFETY: the views of a sweep have one shape, and the kernel stays inside it.
        unsafe { launch!(launch, map_kernel::launch_unchecked, plan.lanes, sweeps, plan.variant, elem) };
    }
    Ok(())
}

/// Each unit takes its share of each sweep in turn.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn map_kernel<T: Numeric, N: Size>(
    sweeps: &mut Sequence<Sweep>,
    #[comptime] spread: Spread,
    #[define(T)] _elem: ElemType,
) {
    #[unroll]
    for number in 0..sweeps.len() {
        run::<T, N>(&mut sweeps[number], spread);
    }
}

#[cube]
fn run<T: Numeric, N: Size>(sweep: &mut Sweep, #[comptime] spread: Spread) {
    let len = sweep.outs[0usize].cols();
    let items = pieces::<N>(sweep.rows, len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, len, spread);
        let starts = sweep.fused.starts(piece.row);
        let mut targets = Sequence::<usize>::new();
        #[unroll]
        for at in 0..sweep.outs.len() {
            targets.push(sweep.outs[at].start(piece.row));
        }
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let results =
                sweep.fused.results::<T, N>(&starts, col, piece.row * len + col, Vector::new(T::from_int(0)));
            #[unroll]
            for at in 0..sweep.outs.len() {
                let out = &mut sweep.outs[at];
                out.store::<T, N>(targets[at], col, results[at]);
            }
        }
    }
}
