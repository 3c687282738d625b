//! Adding elements or slices at indices.

mod kernels;

use kiln_launch::{
    Args, Case, Check, DType, Device, DeviceKind, Draw, Launch, Listed, Op, OpLaunch, Output, Result, Steps,
    Summary, Tensor, launch,
};
use kiln_tile::{axis::Axis, indices::check_indices, spread::Spread, sum::RUN};

use self::kernels::{CompensationLaunch, elements_kernel, slices_kernel, slots_kernel};
use crate::{
    Cast,
    gather::{case, check_index, targets},
};

/// The most elements of a slice that a core takes at once.
const CORE_BLOCK: usize = 512;

/// The most terms that are added to an `f32` with no compensation.
const PLAIN_TERMS: usize = 4 * RUN;

/// `x`, with the elements of `source` added where `index` says along `dim`. The output may be `x` itself.
///
/// It takes numbers of one type, and i32 or i64 indices. Repeated indices add up in order, in `f32` for the half
/// types, with an error that does not grow with their number, and the result is rounded once. An index that is
/// negative or past the end is an error when the result is read, and touches no memory outside it.
#[derive(Clone, Debug)]
pub struct ScatterAdd {
    x: Tensor,
    dim: isize,
    index: Tensor,
    source: Tensor,
    by_slices: bool,
}

impl ScatterAdd {
    /// The reverse of [`Gather`](crate::Gather): `index` has an index for each element, and `source` is no smaller.
    pub fn new(x: &Tensor, dim: isize, index: &Tensor, source: &Tensor) -> Self {
        Self { x: x.clone(), dim, index: index.clone(), source: source.clone(), by_slices: false }
    }

    /// The reverse of [`IndexSelect`](crate::IndexSelect), or `index_add`: `index` has an index for each slice.
    pub fn slices(x: &Tensor, dim: isize, index: &Tensor, source: &Tensor) -> Self {
        Self { by_slices: true, ..Self::new(x, dim, index, source) }
    }

    /// The dimension, and the index and the source with one shape.
    fn operands(&self) -> Result<(usize, Tensor, Tensor)> {
        let (check, Self { x, index, source, .. }) = (Check(Self::NAME), self);
        check.argument(x.dtype() != DType::Bool, || "`x` is bool, but must hold numbers".into())?;
        check.dtype("source", source, &[x.dtype()])?;
        if !self.by_slices {
            let dim = check_index(check, x, self.dim, index)?;
            check.shape(
                source.rank() == index.rank()
                    && source.shape().iter().zip(index.shape()).all(|(a, b)| a >= b),
                || {
                    format!(
                        "`source` has shape {:?}, which does not hold shape {:?} of `index`",
                        source.shape(),
                        index.shape()
                    )
                },
            )?;
            return Ok((
                dim,
                index.clone(),
                source.as_strided(index.shape(), source.layout().strides(), source.layout().offset())?,
            ));
        }
        let dim = check.dim(self.dim, x.shape())?;
        check.index("index", index)?;
        let [count] = check.dims("index", index, ["count"])?;
        let (mut shape, mut along) = (x.shape().to_vec(), vec![1; x.rank()]);
        (shape[dim], along[dim]) = (count, count);
        check.has_shape("source", source, &shape)?;
        Ok((dim, index.reshape(along)?.broadcast_to(shape)?, source.clone()))
    }

    /// Queues the additions into `sums`, which has the lines that `index` reaches.
    fn add_elements(launch: &mut Launch, dim: usize, [source, index, sums]: [&Tensor; 3]) -> Result<()> {
        let (count, bound) = (index.shape()[dim], sums.shape()[dim]);
        let (fault, lines) = (launch.index_fault("index", bound)?, index.numel() / count);
        // What an element's number in `index` gains with each step along the dimension.
        let inner = index.shape()[dim + 1..].iter().product();
        let order: Vec<_> = (0..sums.rank()).filter(|&at| at != dim).chain([dim]).collect();
        let spread = Spread::tasks(launch, lines, source.numel(), 1)?;
        let lows = needs_compensation(sums, count)
            .then(|| launch.temporary(&[workers(launch, lines), bound], DType::F32))
            .transpose()?;
        let elems = [launch.elem(source)?, launch.elem(index)?, launch.elem(sums)?];
        let [source, index, sums] = [source, index, sums].map(|tensor| {
            let view = tensor.permute(&order)?;
            view.reshape([view.shape(), &[1]].concat())
        });
        let (source, index, sums) =
            (launch.matrices(&source?), launch.matrices(&index?), launch.matrices_mut(&sums?)?);
        let lows = lows.map(|lows| launch.rows_mut_of(&lows, 1)).transpose()?;
        // SAFETY: the three list the same lines, `lows` has one for each worker, and `fault` keeps every index inside.
        unsafe {
            launch!(
                launch,
                elements_kernel::launch_unchecked,
                source,
                index.scalar(),
                sums,
                lows.into(),
                fault,
                lines,
                count,
                inner,
                spread,
                elems
            );
        }
        Ok(())
    }

    /// Queues the additions of the slices of `source` into `sums`.
    fn add_slices(&self, launch: &mut Launch, source: &Tensor, sums: &Tensor) -> Result<()> {
        let [source, sums] = Axis::of(Self::NAME, sums, self.dim)?.upright([source, sums])?;
        let [count, cols] = [2, 1].map(|back| source.shape()[source.rank() - back]);
        let bound = sums.shape()[sums.rank() - 2];
        let (fault, index) = (launch.index_fault("index", bound)?, &self.index);
        let (matrices, lanes) =
            (source.numel() / (count * cols), if cols > 1 { launch.device().lanes() } else { 1 });
        let block = match launch.device().kind {
            DeviceKind::Cpu(cpu) => (cols / cpu.cores).clamp(1, CORE_BLOCK).next_multiple_of(lanes),
            DeviceKind::Gpu(_) => lanes,
        };
        let tasks = matrices * cols.div_ceil(block);
        let mut kept = None;
        if needs_compensation(&sums, count) {
            let (tallies, slots) =
                (launch.temporary(&[bound], DType::I32)?, launch.temporary(&[count], DType::I32)?);
            Spread::tasks(launch, 1, 1, 1)?;
            let (listed, tallies, numbers) =
                (launch.rows_of(index, 1), launch.rows_mut_of(&tallies, 1)?, launch.rows_mut_of(&slots, 1)?);
            // SAFETY: `slots` is as long as `index`, and `fault` keeps every index inside `tallies`.
            unsafe {
                launch!(
                    launch,
                    slots_kernel::launch_unchecked,
                    listed,
                    tallies,
                    numbers,
                    fault.clone(),
                    launch.elem(index)?
                );
            }
            kept = Some((
                slots,
                launch.temporary(&[workers(launch, tasks) * (count / RUN), block], DType::F32)?,
            ));
        }
        let spread = Spread::tasks(launch, tasks, source.numel(), lanes)?;
        let compensation = kept
            .map(|(slots, lows)| {
                launch
                    .rows_mut(&lows)
                    .map(|lows| CompensationLaunch::new(launch.rows(&slots).scalar(), lows, count / RUN))
            })
            .transpose()?;
        // SAFETY: both list the same matrices and columns, `fault` keeps every index inside the rows, and a slot takes
        // more than `RUN` slices.
        unsafe {
            launch!(
                launch,
                slices_kernel::launch_unchecked,
                lanes,
                launch.matrices(&source),
                launch.rows(index).scalar(),
                launch.matrices_mut(&sums)?,
                compensation.into(),
                fault,
                matrices,
                block,
                spread,
                [launch.elem(&source)?, launch.elem(index)?, launch.elem(&sums)?]
            );
        }
        Ok(())
    }
}

fn needs_compensation(sums: &Tensor, terms: usize) -> bool {
    sums.dtype() == DType::F32 && terms > PLAIN_TERMS
}

/// How many keep rounding errors of their own.
fn workers(launch: &Launch, tasks: usize) -> usize {
    match launch.device().kind {
        DeviceKind::Cpu(cpu) => cpu.cores.min(tasks),
        DeviceKind::Gpu(_) => tasks,
    }
}

impl Op for ScatterAdd {
    const NAME: &str = "scatter_add";
    const ERROR_FLOOR: f64 = 0.1;
    const IN_PLACE: &[&str] = &["x"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("index", &self.index), ("source", &self.source)]
    }

    fn problem(&self) -> Result<Summary> {
        let (dim, index, _) = self.operands()?;
        if self.x.shape()[dim] == 0 && index.numel() > 0 {
            return Err(kiln_launch::Error::IndexOutOfRange {
                op: Self::NAME,
                argument: "index",
                position: 0,
                bound: 0,
            });
        }
        Ok(Summary::new(Output::like(&self.x), index.numel()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let ((dim, index, source), out, arithmetic) =
            (self.operands()?, &outs[0], self.x.dtype().arithmetic());
        let sums = if arithmetic == out.dtype() {
            out.clone()
        } else {
            launch.temporary(out.shape(), arithmetic)?
        };
        if sums.is(&self.x) {
            check_indices(launch, "index", &self.index, sums.shape()[dim])?;
        } else {
            launch.run(&Cast::new(&self.x, arithmetic), &[&sums])?;
        }
        if index.numel() > 0 && self.by_slices {
            self.add_slices(launch, &source, &sums)?;
        } else if index.numel() > 0 {
            let reached = (0..sums.rank())
                .filter(|&at| at != dim)
                .try_fold(sums.clone(), |view, at| view.slice(at as isize, 0..index.shape()[at]))?;
            Self::add_elements(launch, dim, [&source, &index, &reached])?;
        }
        if sums.is(out) { Ok(()) } else { launch.run(&Cast::new(&sums, out.dtype()), &[out]).map(drop) }
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let ((dim, index, source), mut x) = (self.operands()?, self.x.to_f64()?);
        targets(&self.x, dim, &index)?
            .into_iter()
            .zip(source.to_f64()?)
            .for_each(|(at, value)| x[at] += value);
        Ok(x)
    }
}

impl Listed for ScatterAdd {
    const ALIASES: &[&str] = &["index_add"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let by_slices = args.optional_alias(Self::ALIASES)?.is_some();
        Ok(Self {
            x: args.tensor("x")?,
            dim: args.attr("dim")?,
            index: args.tensor("index")?,
            source: args.tensor("source")?,
            by_slices,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases = vec![
            elements(dtype, &[7, 10], 1, &[7, 90]),
            elements(dtype, &[3], 0, &[0]),
            elements(dtype, &[3, 5], 1, &[3, 700]),
            elements(dtype, &[900, 3], 0, &[300, 2]),
            slices(dtype, &[11, 70], 0, 700),
            slices(dtype, &[10, 1100], 0, 200),
        ];
        for dtype in crate::other_types(dtype) {
            let mut whole = slices(dtype, &[4, 9], 1, 30);
            whole.inputs[2].fill = kiln_launch::Fill::Uniform(1e7);
            cases.push(whole);
        }
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = [elements(DType::F32, &[2, 2], 1, &[2, 200_003]), slices(DType::F32, &[3, 5], 0, 200_003)];
        long.map(|case| case.constant(&["source"])).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        let (dim, index) =
            (draw.size(0..=shape.len() - 1), shape.iter().map(|&len| draw.size(1..=len)).collect::<Vec<_>>());
        if draw.flag() {
            slices(dtype, &shape, dim, draw.size(1..=9))
        } else {
            elements(dtype, &shape, dim, &index)
        }
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![
            elements(DType::F32, &[2048, 2048], 1, &[2048, 2048]),
            slices(DType::F32, &[8192, 1024], 0, 8192),
        ]
    }
}

fn elements(dtype: DType, shape: &[usize], dim: usize, index: &[usize]) -> Case {
    case(dtype, shape, dim, DType::I64, index).random("source", dtype, index)
}

fn slices(dtype: DType, shape: &[usize], dim: usize, count: usize) -> Case {
    let source = [&shape[..dim], &[count], &shape[dim + 1..]].concat();
    case(dtype, shape, dim, DType::I32, &[count])
        .random("source", dtype, source)
        .attr("function", "index_add")
}
