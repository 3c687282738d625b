//! Adding elements or slices at indices.
//!
//! A unit owns whole lines of the result along the dimension, and adds to them in the order of the index. That
//! needs no atomics, and gives the same bits on every run. But a single line is the work of a single unit.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Device, DeviceKind, Draw, IndexFault, Launch, Listed, Output, Result, Stepwise,
    Summary, Tensor, View, launch,
};
use kiln_tile::{
    axis::Axis,
    spread::{Spread, share},
};

use crate::{
    Cast,
    gather::{case, check_index, targets},
};

/// The most elements of a slice that a core takes at once.
const CORE_BLOCK: usize = 512;

/// `x`, with the elements of `source` added where `index` says along `dim`. The output may be `x` itself.
///
/// It takes numbers of one type, and i32 or i64 indices. Repeated indices add up in order, in `f32` for the half
/// types, and the result is rounded once. An index that is negative or past the end is an error when the result
/// is read, and touches no memory outside it.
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
}

impl Stepwise for ScatterAdd {
    const NAME: &str = "scatter_add";
    const ERROR_FLOOR: f64 = 0.1;
    const IN_PLACE: &[&str] = &["x"];

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("index", &self.index), ("source", &self.source)]
    }

    fn describe(&self) -> Result<Summary> {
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

    fn steps(&self, launch: &mut Launch, outs: &[Tensor]) -> Result<()> {
        let ((dim, index, source), out, arithmetic) =
            (self.operands()?, &outs[0], self.x.dtype().arithmetic());
        let sums = if arithmetic == out.dtype() {
            out.clone()
        } else {
            launch.temporary(out.shape(), arithmetic)?
        };
        if !sums.is(&self.x) {
            launch.run(&Cast::new(&self.x, arithmetic), &[&sums])?;
        }
        if index.numel() > 0 {
            let fault = launch.index_fault("index", sums.shape()[dim])?;
            let reached = (0..sums.rank())
                .filter(|&at| at != dim)
                .try_fold(sums.clone(), |view, at| view.slice(at as isize, 0..index.shape()[at]))?;
            // What an element's number in `index` gains with each step along the dimension.
            let inner = if self.by_slices { 1 } else { index.shape()[dim + 1..].iter().product() };
            let axis = Axis::of(Self::NAME, &sums, self.dim)?;
            let [source, index, reached] = match self.by_slices {
                true => axis.upright([&source, &index, &reached])?,
                false => {
                    let order: Vec<_> = (0..sums.rank()).filter(|&at| at != dim).chain([dim]).collect();
                    let upright = |tensor: &Tensor| {
                        tensor.permute(&order).and_then(|view| view.reshape([view.shape(), &[1]].concat()))
                    };
                    [upright(&source)?, upright(&index)?, upright(&reached)?]
                }
            };
            let [count, cols] = [2, 1].map(|back| source.shape()[source.rank() - back]);
            let (matrices, lanes) =
                (source.numel() / (count * cols), if cols > 1 { launch.device().lanes() } else { 1 });
            let block = match launch.device().kind {
                DeviceKind::Cpu(cpu) => (cols / cpu.cores).clamp(1, CORE_BLOCK).next_multiple_of(lanes),
                DeviceKind::Gpu(_) => lanes,
            };
            let spread = Spread::tasks(launch, matrices * cols.div_ceil(block), source.numel(), lanes)?;
            let elems = [launch.elem(&source)?, launch.elem(&index)?, launch.elem(&sums)?];
            let [source, index, reached] = [&source, &index, &reached].map(|tensor| launch.matrices(tensor));
            // SAFETY: the three list the same matrices and columns, and `fault` keeps every index inside the rows.
            unsafe {
                launch!(
                    launch,
                    scatter_kernel::launch_unchecked,
                    lanes,
                    source,
                    index.scalar(),
                    reached,
                    fault,
                    matrices,
                    count,
                    block,
                    inner,
                    self.by_slices,
                    spread,
                    elems
                );
            }
        }
        if sums.is(out) { Ok(()) } else { launch.run(&Cast::new(&sums, out.dtype()), &[out]).map(drop) }
    }

    fn reference(&self) -> Result<Vec<f64>> {
        let ((dim, index, source), mut x) = (self.operands()?, self.x.to_f64()?);
        targets(&self.x, dim, &index)?
            .into_iter()
            .zip(source.to_f64()?)
            .for_each(|(at, value)| x[at] += value);
        Ok(x)
    }
}

/// One index serves a whole row of a matrix.
#[cube(launch_unchecked, address_type = "dynamic")]
fn scatter_kernel<E: Numeric, I: Numeric, T: Numeric, N: Size>(
    source: &View<E>,
    index: &View<I>,
    sums: &mut View<T>,
    fault: &mut IndexFault,
    matrices: usize,
    count: usize,
    block: usize,
    inner: usize,
    #[comptime] by_slices: bool,
    #[comptime] spread: Spread,
    #[define(E, I, T)] _elems: [ElemType; 3],
) {
    let (blocks, zero) = (source.len.div_ceil(block), T::from_int(0));
    let tasks = share(matrices * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, first) = (task / blocks, task % blocks * block);
        let (from, indices, to) = (source.start(matrix), index.start(matrix), sums.start(matrix));
        let position = if comptime!(by_slices) {
            0usize.runtime()
        } else {
            matrix / inner * inner * count + matrix % inner
        };
        for row in 0..count {
            let chosen = fault
                .checked::<I>(index.get::<I>(indices + row * index.pitch, 0usize), position + row * inner);
            let target = to + chosen * sums.pitch;
            let own = from + row * source.pitch;
            if comptime!(by_slices) {
                for col in range_stepped(first, min(first + block, source.len), N::value()) {
                    let sum =
                        sums.load_or::<T, N>(target, col, zero) + source.load_or::<T, N>(own, col, zero);
                    sums.store::<T, N>(target, col, sum);
                }
            } else {
                let sum = sums.get::<T>(target, 0usize) + source.get::<T>(own, 0usize);
                sums.set::<T>(target, 0usize, sum);
            }
        }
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
            slices(dtype, &[10, 1100], 0, 200),
        ];
        for dtype in crate::other_types(dtype) {
            let mut whole = slices(dtype, &[4, 9], 1, 30);
            whole.inputs[2].fill = kiln_launch::Fill::Uniform(1e7);
            cases.push(whole);
        }
        cases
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
