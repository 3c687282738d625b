//! Running sums, in linear work.
//!
//! A unit walks a chunk of some lines. Where lines are too few or too long, each is cut into several chunks: a
//! first pass adds up each chunk, those totals are scanned in groups, the groups' totals likewise, and a second pass
//! adds what came before at each level.
//!
//! It adds the levels from the innermost out. So a chunk ends on exactly the value from which the next starts,
//! and the sums of values that are not negative never fall.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, DType, Device, DeviceKind, Draw, Fill, Launch, Listed, Op, OpLaunch, Output, Result, Steps,
    Summary, Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    axis::Axis,
    spread::{Spread, share},
};

use crate::other_types;

/// The most values that are added one after another. A chunk has at most this many such runs.
const RUN: usize = 64;

/// The vectors of lines that a core takes at once, so that it reads long stretches.
const CORE_BLOCK: usize = 16;

/// The running sums of `x` along `dim`. Those of integers and bools are i64.
///
/// Sums are made in short runs, in `f32` or `f64`, so their error is at most about 100 roundings of the sum of
/// the terms' sizes, at any length. The sums never fall where `x` is not negative, and stay level where it is
/// zero. NaN and infinity reach all later sums.
#[derive(Clone, Debug)]
pub struct Cumsum {
    x: Tensor,
    dim: isize,
}

impl Cumsum {
    /// The running sums of `x` along `dim`.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim }
    }
}

impl Op for Cumsum {
    const NAME: &str = "cumsum";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Summary> {
        Axis::of(Self::NAME, &self.x, self.dim)?;
        let dtype = if self.x.dtype().is_float() { self.x.dtype() } else { DType::I64 };
        Ok(Summary::new(Output { dtype, ..Output::like(&self.x) }, self.x.numel()).options(self.dim))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let [x, out] = Axis::of(Self::NAME, &self.x, self.dim)?.upright([&self.x, &outs[0]])?;
        scan(launch, &x, &out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let mut x = self.x.to_f64()?;
        for row in Axis::of(Self::NAME, &self.x, self.dim)?.positions() {
            row.windows(2).for_each(|pair| x[pair[1]] += x[pair[0]]);
        }
        Ok(x)
    }
}

/// Queues the running sums down the columns of the matrices `x`.
fn scan(launch: &mut Launch, x: &Tensor, out: &Tensor) -> Result<()> {
    let (device, arithmetic) = (launch.device().clone(), out.dtype().arithmetic());
    let [len, cols] = [2, 1].map(|back| x.shape()[x.rank() - back]);
    let (matrices, lanes) = (x.numel() / (len * cols), if cols > 1 { device.lanes() } else { 1 });
    let block = if cols > 1 && matches!(device.kind, DeviceKind::Cpu(_)) { CORE_BLOCK } else { 1 };
    let lines = matrices * cols.div_ceil(block * lanes);
    let chunk = len.div_ceil((Spread::enough(&device) / 4 / lines).max(1)).clamp(RUN / 2, RUN * RUN);
    let chunks = len.div_ceil(chunk);
    let pass =
        |launch: &mut Launch, x: &Tensor, chunk: usize, levels: &[Tensor], to: &Tensor, totals: bool| {
            let len = x.shape()[x.rank() - 2];
            let spread = Spread::tasks(launch, lines * len.div_ceil(chunk), x.numel(), lanes)?;
            let elems = [launch.elem(x)?, device.storage_type(arithmetic)?, launch.elem(to)?];
            let levels = levels.iter().map(|level| launch.matrices(level)).collect();
            let (from, to) = (launch.matrices(x), launch.matrices_mut(to)?);
            // SAFETY: the totals have a row for each chunk, a level one for each chunk or group but the last, and the
            // result the shape of `x`.
            unsafe {
                launch!(
                    launch,
                    scan_kernel::launch_unchecked,
                    lanes,
                    from,
                    levels,
                    to,
                    matrices,
                    len,
                    chunk,
                    block,
                    totals,
                    spread,
                    elems
                )
            };
            Ok::<_, kiln_launch::Error>(())
        };
    let mut levels = Vec::new();
    if chunks > 1 {
        let totals = launch.temporary(&[matrices, chunks, cols], arithmetic)?;
        pass(launch, x, chunk, &[], &totals, true)?;
        let mut totals = totals.slice(1, 0..chunks - 1)?;
        loop {
            let level = launch.temporary(totals.shape(), arithmetic)?;
            pass(launch, &totals, RUN, &[], &level, false)?;
            let (groups, steps) = (level.shape()[1] / RUN, level.layout().strides().to_vec());
            levels.push(level.clone());
            if groups == 0 {
                break;
            }
            // A full group's total is its last running sum.
            let last = level.layout().offset() + (RUN - 1) * steps[1];
            totals =
                level.as_strided([matrices, groups, cols], [steps[0], RUN * steps[1], steps[2]], last)?;
        }
    }
    pass(launch, x, chunk, &levels, out, false)
}

/// With `totals`, `out` gets only each chunk's sum. Each of `levels` has running sums within groups of [`RUN`]: the
/// first of the chunks' totals, and each other of the groups' totals of the one before.
#[cube(launch_unchecked, address_type = "dynamic")]
fn scan_kernel<E: Numeric, T: Numeric, O: Numeric, N: Size>(
    x: &View<E>,
    levels: &Sequence<View<T>>,
    out: &mut ViewMut<O>,
    matrices: usize,
    len: usize,
    chunk: usize,
    #[comptime] block: usize,
    #[comptime] totals: bool,
    #[comptime] spread: Spread,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let (lanes, zero) = (N::value(), T::from_int(0));
    let (blocks, chunks) = (x.len.div_ceil(block * lanes), len.div_ceil(chunk));
    let (mut before, mut sums) = (Array::<Vector<T, N>>::new(block), Array::<Vector<T, N>>::new(block));
    let depth = levels.len();
    let mut offsets = Array::<Vector<T, N>>::new(comptime!(block * depth.max(1)));
    let tasks = share(matrices * chunks * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (first, number, matrix) =
            (task % blocks * block * lanes, task / blocks % chunks, task / blocks / chunks);
        let count = if comptime!(block == 1) {
            1usize.runtime()
        } else {
            min(block.runtime(), (x.len - first).div_ceil(lanes))
        };
        let (from, to, end) = (x.start(matrix), out.start(matrix), min((number + 1) * chunk, len));
        for at in 0..count {
            before[at] = Vector::new(zero);
            sums[at] = Vector::new(zero);
            #[unroll]
            for level in 0..depth {
                let (own, running) = (number / comptime!(RUN.pow(level as u32)), &levels[level]);
                offsets[at * depth + level] = Vector::new(zero);
                if own % RUN > 0 {
                    let row = running.start(matrix) + (own - 1) * running.pitch;
                    offsets[at * depth + level] = running.load_or::<T, N>(row, first + at * lanes, zero);
                }
            }
        }
        for top in range_stepped(number * chunk, end, RUN) {
            for row in top..min(top + RUN, end) {
                for at in 0..count {
                    let sum = sums[at] + x.load_or::<T, N>(from + row * x.pitch, first + at * lanes, zero);
                    sums[at] = sum;
                    if comptime!(!totals) {
                        let mut result = before[at] + sum;
                        #[unroll]
                        for level in 0..depth {
                            result += offsets[at * depth + level];
                        }
                        out.store::<T, N>(to + row * out.pitch, first + at * lanes, result);
                    }
                }
            }
            for at in 0..count {
                before[at] += sums[at];
                sums[at] = Vector::new(zero);
            }
        }
        if comptime!(totals) {
            for at in 0..count {
                out.store::<T, N>(to + number * out.pitch, first + at * lanes, before[at]);
            }
        }
    }
}

impl Listed for Cumsum {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let fixed = [
            case(dtype, &[3, 20_011], Fill::Values(vec![0.1; 60_033]), 1),
            case(dtype, &[150, 700], Fill::Below(3), 0),
            case(dtype, &[4], Fill::Values(vec![1.0, f64::INFINITY, f64::NAN, 2.0]), 0),
            case(dtype, &[], Fill::Below(3), 0),
            case(dtype, &[2, 0], Fill::Below(3), 1),
        ];
        fixed
            .into_iter()
            .chain(other_types(dtype).map(|dtype| case(dtype, &[70_001], Fill::Below(1 << 31), 0)))
            .collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![case(DType::F32, &[1 << 20], Fill::Uniform(1.0), 0).constant(&["x"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        case(dtype, &shape, Fill::Uniform(1.0), draw.size(0..=shape.len() - 1))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        [([256, 512], 1), ([4096, 2048], 1), ([4096, 2048], 0)]
            .map(|(shape, dim)| case(DType::F32, &shape, Fill::Below(9), dim))
            .into()
    }
}

fn case(dtype: DType, shape: &[usize], fill: Fill, dim: usize) -> Case {
    Case::new().filled("x", dtype, shape, fill).attr("dim", dim)
}
