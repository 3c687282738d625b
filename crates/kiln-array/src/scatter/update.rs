//! What assigning and adding at indices have in common.

use kiln_launch::{Check, DType, DeviceKind, Launch, Output, Result, Summary, Tensor, launch};
use kiln_tile::{axis::Axis, indices::check_indices, spread::Spread, sum::RUN};

use super::kernels::{CompensationLaunch, elements_kernel, slices_kernel, slots_kernel};
use crate::{
    Cast,
    gather::{at_least_1d, check_index, targets},
};

/// The most elements of a slice that a core takes at once.
const CORE_BLOCK: usize = 512;

/// The most terms that are added to an `f32` with no compensation.
const PLAIN_TERMS: usize = 4 * RUN;

/// The arguments of the operator `op`.
#[derive(Clone, Debug)]
pub(super) struct Update {
    pub op: &'static str,
    pub x: Tensor,
    pub dim: isize,
    pub index: Tensor,
    pub source: Tensor,
    pub by_slices: bool,
    pub adds: bool,
}

impl Update {
    /// The same with no tensor of rank 0, which its operands, its launch and its reference need.
    pub fn in_lines(&self) -> Result<Self> {
        let [x, index, source] = [&self.x, &self.index, &self.source].map(at_least_1d);
        Ok(Self { x: x?, index: index?, source: source?, ..*self })
    }

    /// The dimension, and the index and the source with one shape.
    pub fn operands(&self) -> Result<(usize, Tensor, Tensor)> {
        let (check, Self { x, index, source, .. }) = (Check(self.op), self);
        check.argument(!self.adds || x.dtype() != DType::Bool, || {
            "`x` is bool, but must hold numbers".into()
        })?;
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

    /// Queues the updates into `sums`, which has the lines that `index` reaches.
    fn update_elements(
        &self,
        launch: &mut Launch,
        dim: usize,
        [source, index, sums]: [&Tensor; 3],
    ) -> Result<()> {
        let (count, bound) = (index.shape()[dim], sums.shape()[dim]);
        let (fault, lines) = (launch.index_fault("index", bound)?, index.numel() / count);
        // What an element's number in `index` gains with each step along the dimension.
        let inner = index.shape()[dim + 1..].iter().product();
        let order: Vec<_> = (0..sums.rank()).filter(|&at| at != dim).chain([dim]).collect();
        let spread = Spread::tasks(launch, lines, source.numel(), 1)?;
        let lows = self
            .needs_compensation(sums, count)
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
                self.adds,
                spread,
                elems
            );
        }
        Ok(())
    }

    /// Queues the updates of the slices of `source` into `sums`.
    fn update_slices(&self, launch: &mut Launch, source: &Tensor, sums: &Tensor) -> Result<()> {
        let [source, sums] = Axis::of(self.op, sums, self.dim)?.upright([source, sums])?;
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
        if self.needs_compensation(&sums, count) {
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
                self.adds,
                spread,
                [launch.elem(&source)?, launch.elem(index)?, launch.elem(&sums)?]
            );
        }
        Ok(())
    }
    pub fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("index", &self.index), ("source", &self.source)]
    }

    pub fn problem(&self) -> Result<Summary> {
        let (dim, index, _) = self.in_lines()?.operands()?;
        if self.x.shape().get(dim) == Some(&0) && index.numel() > 0 {
            return Err(kiln_launch::Error::IndexOutOfRange {
                op: self.op,
                argument: "index",
                position: 0,
                bound: 0,
            });
        }
        Ok(Summary::new(Output::like(&self.x), index.numel()))
    }

    pub fn launch(&self, launch: &mut Launch, out: &Tensor) -> Result<()> {
        let ((dim, index, source), out, arithmetic) = (
            self.operands()?,
            &at_least_1d(out)?,
            if self.adds { self.x.dtype().arithmetic() } else { self.x.dtype() },
        );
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
            self.update_slices(launch, &source, &sums)?;
        } else if index.numel() > 0 {
            let reached = (0..sums.rank())
                .filter(|&at| at != dim)
                .try_fold(sums.clone(), |view, at| view.slice(at as isize, 0..index.shape()[at]))?;
            self.update_elements(launch, dim, [&source, &index, &reached])?;
        }
        if sums.is(out) { Ok(()) } else { launch.run(&Cast::new(&sums, out.dtype()), &[out]).map(drop) }
    }

    pub fn reference(&self) -> Result<Vec<f64>> {
        let ((dim, index, source), mut x) = (self.operands()?, self.x.to_f64()?);
        targets(&self.x, dim, &index)?
            .into_iter()
            .zip(source.to_f64()?)
            .for_each(|(at, value)| x[at] = if self.adds { x[at] + value } else { value });
        Ok(x)
    }

    fn needs_compensation(&self, sums: &Tensor, terms: usize) -> bool {
        self.adds && sums.dtype() == DType::F32 && terms > PLAIN_TERMS
    }
}

/// How many keep rounding errors of their own.
fn workers(launch: &Launch, tasks: usize) -> usize {
    match launch.device().kind {
        DeviceKind::Cpu(cpu) => cpu.cores.min(tasks),
        DeviceKind::Gpu(_) => tasks,
    }
}
