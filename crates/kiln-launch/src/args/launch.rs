//! What an operator queues its kernels through.

use std::{cell::Cell, sync::Arc};

use cubecl::{
    client::Client,
    ir::{AddressType, ElemType},
    prelude::*,
};

use kiln_runtime::{
    Access, Buffer, BufferRef, CallInfo, FLAG_BYTES, Fault, Job, KernelFn, Kernels, MAX_FLAGS,
};

use super::{Grid, Plan, fault::IndexFaultArg, scratch::ScratchArg};
use crate::{Addressing, Check, Context, DType, Device, Error, Layout, MAX_NARROW, Result, Tensor};

/// The most cubes that every backend takes in one dimension.
const MAX_CUBES: usize = 65_535;

/// One operator call being put together: it turns tensors into kernel arguments, and collects the
/// kernels given to [`launch!`](crate::launch!).
pub struct Launch<'a> {
    op: &'static str,
    context: &'a Context,
    /// The call's inputs and then its results, by name.
    operands: Vec<(&'static str, Tensor)>,
    inputs: usize,
    /// What the operator at work has. That changes while it runs another.
    frame: Frame,
    /// The most elements in any view so far, or in its buffer.
    reach: Cell<usize>,
    reads: Vec<Access>,
    writes: Vec<Access>,
    scratch: Vec<Arc<Buffer>>,
    /// The scratch buffers that are in use, the newest last. The others are free to be used again.
    taken: Vec<Arc<Buffer>>,
    flags: Vec<(BufferRef, Fault)>,
    kernels: Vec<KernelFn>,
    /// The number of calls that this one stands for, to the chooser of its nested operators.
    pub(crate) calls: usize,
    /// See [`Job::choices`].
    pub(crate) choices: Vec<&'static str>,
}

#[derive(Clone)]
struct Frame {
    outs: Vec<(&'static str, Tensor)>,
    grid: Grid,
    lanes: usize,
    scratch: Option<Arc<Buffer>>,
    /// See [`Launch::generalize_rows`].
    general_rows: Option<usize>,
}

/// What a call with these tensors reads, and what it writes.
pub(crate) fn accesses(
    inputs: &[(&'static str, &Tensor)],
    outs: &[(&'static str, Tensor)],
) -> (Vec<Access>, Vec<Access>) {
    let write = |(_, out): &(_, Tensor)| Access {
        is_state: inputs.iter().any(|(_, input)| input.is(out)),
        ..out.access()
    };
    (inputs.iter().map(|(_, input)| input.access()).collect(), outs.iter().map(write).collect())
}

impl<'a> Launch<'a> {
    pub(crate) fn new<V>(
        op: &'static str,
        context: &'a Context,
        plan: &Plan<V>,
        inputs: &[(&'static str, &Tensor)],
        outs: &[(&'static str, Tensor)],
    ) -> Result<Self> {
        let ((reads, writes), (scratch, taken, flags, kernels)) =
            (accesses(inputs, outs), Default::default());
        let operands =
            inputs.iter().map(|&(name, input)| (name, input.clone())).chain(outs.to_vec()).collect();
        let outs = outs.to_vec();
        let frame = Frame { outs, grid: plan.grid, lanes: plan.lanes, scratch: None, general_rows: None };
        let mut launch = Self {
            op,
            context,
            operands,
            inputs: inputs.len(),
            frame,
            reach: Cell::new(0),
            reads,
            writes,
            scratch,
            taken,
            flags,
            kernels,
            calls: 1,
            choices: Vec::new(),
        };
        launch.operands.iter().for_each(|(_, tensor)| launch.addresses(tensor));
        launch.replan(plan)?;
        Ok(launch)
    }

    /// The operator's results, in order.
    pub fn outputs(&self) -> Vec<Tensor> {
        self.frame.outs.iter().map(|(_, out)| out.clone()).collect()
    }

    /// The result `name`, if the call has it.
    pub fn output(&self, name: &str) -> Option<Tensor> {
        self.frame.outs.iter().find(|(own, _)| *own == name).map(|(_, out)| out.clone())
    }

    /// Runs the kernels that follow with the grid, vector width and scratch memory of `plan`.
    pub fn replan<V>(&mut self, &Plan { grid, lanes, scratch, .. }: &Plan<V>) -> Result<()> {
        Check(self.op()).limit(scratch, MAX_NARROW, || format!("scratch of {scratch} values"))?;
        self.frame.scratch = (scratch > 0).then(|| self.take(scratch * size_of::<f32>()));
        self.frame.lanes = lanes;
        self.regrid(grid)
    }

    /// A row-major tensor with unspecified contents, for this call's kernels alone. It lasts until the
    /// operator or the [`scope`](Self::scope) that asked for it ends.
    pub fn temporary(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.context.unallocated(shape, dtype)?;
        Ok(Tensor { buffer: self.take(tensor.buffer.bytes()), ..tensor })
    }

    /// Calls `steps`, and then frees their temporaries for later steps.
    pub fn scope(&mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (frame, taken) = (self.frame.clone(), self.taken.len());
        let outcome = steps(self);
        self.frame = frame;
        self.taken.truncate(taken);
        outcome
    }

    pub(crate) fn set_outputs(&mut self, outs: &[(&'static str, Tensor)]) {
        self.frame.outs = outs.to_vec();
    }

    /// The smallest free scratch buffer that holds `bytes`, or else a new one.
    fn take(&mut self, bytes: usize) -> Arc<Buffer> {
        let is_free = |buffer: &&Arc<Buffer>| !self.taken.iter().any(|taken| Arc::ptr_eq(taken, buffer));
        let fitting = self.scratch.iter().filter(|buffer| buffer.bytes() >= bytes).filter(is_free);
        let buffer = fitting.min_by_key(|buffer| buffer.bytes()).cloned();
        let buffer = buffer.unwrap_or_else(|| self.scratch.push_mut(Buffer::new(bytes)).clone());
        self.taken.push(buffer.clone());
        buffer
    }

    /// Runs the kernels that follow on `grid`, in place of the plan's.
    pub fn regrid(&mut self, grid: Grid) -> Result<()> {
        let (check, units) = (Check(self.op()), grid.cubes.saturating_mul(grid.units));
        check.argument(grid.units > 0, || "a cube needs at least one unit".into())?;
        check.limit(units, MAX_NARROW, || format!("a grid of {units} units"))?;
        self.frame.grid = grid;
        Ok(())
    }

    pub(crate) fn finish(self, info: CallInfo) -> Result<Job> {
        let (device, reach) = (self.context.device(), self.reach.get());
        if device.addressing == Addressing::Narrow {
            Check(self.op()).limit(reach, MAX_NARROW, || {
                format!("a tensor of {reach} elements on {}, which has no 64-bit addresses,", device.name)
            })?;
        }
        let scratch = self.scratch.iter().map(|buffer| buffer.reference).collect();
        let tensors = self.reads.iter().chain(&self.writes);
        let kernels = Kernels::new(self.op, device.checks_all, self.kernels, tensors, scratch, &self.flags);
        let mut job = Job::new(self.op, info, self.reads, self.writes, kernels);
        job.choices = self.choices;
        Ok(job)
    }

    /// Notes that kernels must be able to count the elements of `tensor`, and those of its buffer.
    pub(crate) fn addresses(&self, tensor: &Tensor) {
        let held = tensor.buffer.bytes() / tensor.dtype.size();
        self.reach.set(self.reach.get().max(held).max(tensor.numel()));
    }

    pub(crate) fn op(&self) -> &'static str {
        self.op
    }

    pub(crate) fn context(&self) -> &'a Context {
        self.context
    }

    pub(super) fn operands(&self) -> &[(&'static str, Tensor)] {
        &self.operands
    }

    /// Whether `tensor` is a view of one of the operator's results, or of scratch memory.
    pub(super) fn writes(&self, tensor: &Tensor) -> bool {
        let span = tensor.layout.span();
        let within = |(_, out): &(&str, Tensor)| {
            let all = out.layout.span();
            Arc::ptr_eq(&out.buffer, &tensor.buffer)
                && out.dtype == tensor.dtype
                && all.start <= span.start
                && span.end <= all.end
        };
        self.frame.outs.iter().any(within) || self.scratch.iter().any(|own| Arc::ptr_eq(own, &tensor.buffer))
    }

    /// The length of the longest dimension of the call's inputs.
    pub fn longest_input(&self) -> usize {
        let inputs = self.operands.iter().take(self.inputs);
        inputs.flat_map(|(_, input)| input.shape()).copied().max().unwrap_or(0)
    }

    /// The properties of the device.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// Lets kernels read a tensor of a lent value.
    pub(crate) fn also_reads(&mut self, tensor: &Tensor) -> Result<()> {
        self.admit(tensor, self.writes.iter())?;
        self.reads.push(tensor.access());
        Ok(())
    }

    /// Lets kernels read and write a tensor of a lent value.
    pub(crate) fn also_writes(&mut self, tensor: &Tensor) -> Result<()> {
        self.admit(tensor, self.reads.iter().chain(&self.writes))?;
        Check(self.op()).writable("lent", tensor)?;
        Check(self.op()).argument(tensor.layout.is_injective(), || {
            format!("a lent tensor that is written overlaps itself, as it has {:?}", tensor.layout)
        })?;
        self.reads.push(tensor.access());
        self.writes.push(tensor.access());
        Ok(())
    }

    fn admit<'b>(&self, tensor: &Tensor, mut rivals: impl Iterator<Item = &'b Access>) -> Result<()> {
        self.context.check_owned(self.op(), "lent", tensor)?;
        self.addresses(tensor);
        Check(self.op()).argument(!rivals.any(|rival| Arc::ptr_eq(&rival.buffer, &tensor.buffer)), || {
            "a lent value overlaps another argument, and one of the two is written".into()
        })
    }

    /// The plan's vector width, for a kernel's `N: Size`.
    pub fn lanes(&self) -> usize {
        self.frame.lanes
    }

    /// The type as which kernels see `tensor`, for a kernel's `#[define]`.
    pub fn elem(&self, tensor: &Tensor) -> Result<ElemType> {
        self.context.device().storage_type(tensor.dtype)
    }

    /// Calls `steps`, whose views of rows count as unaligned and as listed over at least `dims` dimensions. That suits
    /// the minor steps of an operator, which then have one kernel for all sizes.
    pub fn generalize_rows<T>(&mut self, dims: usize, steps: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.frame.general_rows.replace(dims);
        let outcome = steps(self);
        self.frame.general_rows = before;
        outcome
    }

    pub(super) fn general_rows(&self) -> Option<usize> {
        self.frame.general_rows
    }

    /// The plan's scratch memory.
    pub fn scratch(&self) -> Result<ScratchArg> {
        self.scratch_buffer().map(|buffer| ScratchArg(buffer.reference))
    }

    /// The start of the plan's scratch memory as a row-major `f32` tensor, to pass from one kernel to the next.
    pub fn scratch_tensor(&self, shape: &[usize]) -> Result<Tensor> {
        let (buffer, layout) = (self.scratch_buffer()?, Layout::contiguous(shape)?);
        let held = buffer.bytes() / size_of::<f32>();
        Check(self.op()).limit(layout.numel(), held, || format!("a scratch tensor of shape {shape:?}"))?;
        Ok(self.context.view_of(buffer.clone(), layout, DType::F32))
    }

    fn scratch_buffer(&self) -> Result<&Arc<Buffer>> {
        let missing =
            || Error::Argument { op: self.op, reason: "the plan asks for no scratch memory".into() };
        self.frame.scratch.as_ref().ok_or_else(missing)
    }

    /// A place to report elements of the index tensor `argument` that lie outside `0..bound`.
    pub fn index_fault(&mut self, argument: &'static str, bound: usize) -> Result<IndexFaultArg> {
        let op = self.op;
        if bound == 0 {
            return Err(Error::IndexOutOfRange { op, argument, position: 0, bound });
        }
        self.flag(Fault::Index { op, argument, bound }, bound)
    }

    /// A place to [`raise`](crate::IndexFault::raise) an [`Error::ZeroPivot`].
    pub fn pivot_fault(&mut self) -> Result<IndexFaultArg> {
        self.flag(Fault::Pivot { op: self.op }, 0)
    }

    /// A place to [`raise`](crate::IndexFault::raise) the number of an expression's tensor that is looked up outside its shape,
    /// or [`BY_ZERO`](crate::BY_ZERO).
    pub fn expression_fault(&mut self) -> Result<IndexFaultArg> {
        self.flag(Fault::Expression { op: self.op }, 0)
    }

    /// Equal faults share a flag, so that a loop of launches does not run out of them. In a call that updates state they do
    /// not, since a flag must tell whether that has been touched.
    fn flag(&mut self, fault: Fault, bound: usize) -> Result<IndexFaultArg> {
        let may_share = !self.writes.iter().any(|write| write.is_state);
        if let Some(&(flag, _)) = self.flags.iter().find(|(_, other)| may_share && *other == fault) {
            return Ok(IndexFaultArg { flag, bound });
        }
        Check(self.op())
            .limit(self.flags.len() + 1, MAX_FLAGS - 1, || "the number of index tensors".into())?;
        Ok(IndexFaultArg { flag: self.flags.push_mut((BufferRef::new(FLAG_BYTES), fault)).0, bound })
    }

    #[doc(hidden)]
    pub fn push(&mut self, kernel: impl FnOnce(&Client, CubeCount, CubeDim, AddressType) + Send + 'static) {
        let cubes = self.frame.grid.cubes.max(1);
        let rows = cubes.div_ceil(MAX_CUBES);
        let count = CubeCount::new_2d(cubes.div_ceil(rows) as u32, rows as u32);
        let dim = CubeDim::new_1d(self.frame.grid.units as u32);
        let wide = self.reach.get() > MAX_NARROW || self.context.device().addressing == Addressing::Wide;
        let addresses = if wide { AddressType::U64 } else { AddressType::U32 };
        self.kernels.push(Box::new(move |client| kernel(client, count, dim, addresses)));
    }
}

/// Queues a kernel on the plan's grid: `launch!(launch, kernel::launch, arguments...)`.
///
/// The kernel must be declared with `#[cube(launch, address_type = "dynamic")]`: its `usize` has 32
/// bits, or 64 if a tensor needs them. The arguments are those that follow the address type in CubeCL's
/// launch function. They are evaluated now; the kernel runs later.
///
/// Its accesses and its integer divisions are checked, and one that fails is an error when a result is read.
/// `launch_unchecked` leaves the checks out, and needs an `unsafe` block around the macro.
#[macro_export]
macro_rules! launch {
    (@bound $launch:ident, $kernel:expr, [$($bound:ident)*]) => {
        $launch.push(move |client, count, dim, addresses| $kernel(client, count, dim, addresses, $($bound),*))
    };
    (@bound $launch:ident, $kernel:expr, [$($bound:ident)*] $next:expr, $($rest:expr,)*) => {{
        let argument = $next;
        $crate::launch!(@bound $launch, $kernel, [$($bound)* argument] $($rest,)*)
    }};
    ($launch:ident, $kernel:expr, $($argument:expr),* $(,)?) => {
        $crate::launch!(@bound $launch, $kernel, [] $($argument,)*)
    };
}
