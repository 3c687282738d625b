//! What an operator queues its kernels through.

use std::{cell::Cell, sync::Arc};

use cubecl::{
    client::Client,
    ir::{AddressType, ElemType},
    prelude::*,
};

use crate::{
    Addressing, Check, Context, DType, Device, Error, Grid, Layout, MAX_NARROW, Plan, Result, Tensor,
    faults::{IndexFaultArg, MAX_WATCHES, Meaning, Watch},
    job::{Effect, Job, Kernel, Kernels},
    scratch::ScratchArg,
    storage::Storage,
    view::ViewArg,
};

/// The most cubes that every backend takes in one dimension.
const MAX_CUBES: usize = 65_535;

/// One operator call being put together: it turns tensors into kernel arguments, and collects the
/// kernels given to [`launch!`](crate::launch!).
pub struct Launch<'a> {
    context: &'a Context,
    out: Option<&'a Tensor>,
    grid: Grid,
    lanes: usize,
    /// The most elements in any view so far, or in its buffer.
    reach: Cell<usize>,
    effect: Effect,
    watches: Vec<Watch>,
    kernels: Vec<Kernel>,
}

impl<'a> Launch<'a> {
    pub(crate) fn new<V>(
        op: &'static str,
        context: &'a Context,
        plan: &Plan<V>,
        inputs: &[(&'static str, &Tensor)],
        out: Option<&'a Tensor>,
    ) -> Result<Self> {
        let Plan { grid, lanes, scratch, .. } = *plan;
        Check(op).limit(scratch, MAX_NARROW, || format!("scratch of {scratch} values"))?;
        let (effect, (watches, kernels)) = (Effect::new(op, inputs, out, scratch), Default::default());
        let mut launch = Self { context, out, grid, lanes, reach: Cell::new(0), effect, watches, kernels };
        inputs.iter().map(|&(_, input)| input).chain(out).for_each(|tensor| launch.addresses(tensor));
        launch.regrid(grid)?;
        Ok(launch)
    }

    /// Runs the kernels that follow on `grid`, in place of the plan's.
    pub fn regrid(&mut self, grid: Grid) -> Result<()> {
        let (check, units) = (Check(self.op()), grid.cubes.saturating_mul(grid.units));
        check.argument(grid.units > 0, || "a cube needs at least one unit".into())?;
        check.limit(units, MAX_NARROW, || format!("a grid of {units} units"))?;
        self.grid = grid;
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Job> {
        let (device, reach) = (self.context.device(), self.reach.get());
        if device.addressing == Addressing::Narrow {
            Check(self.op()).limit(reach, MAX_NARROW, || {
                format!("a tensor of {reach} elements on {}, which has no 64-bit addresses,", device.name)
            })?;
        }
        Ok(Job { effect: self.effect, watches: self.watches, kernels: Kernels::Fresh(self.kernels) })
    }

    /// Notes that kernels must be able to count the elements of `tensor`, and those of its buffer.
    pub(crate) fn addresses(&self, tensor: &Tensor) {
        let held = tensor.storage.bytes / tensor.dtype.size();
        self.reach.set(self.reach.get().max(held).max(tensor.numel()));
    }

    pub(crate) fn op(&self) -> &'static str {
        self.effect.op
    }

    pub(crate) fn context(&self) -> &Context {
        self.context
    }

    /// Whether `tensor` is a view of what the operator writes.
    pub(crate) fn writes(&self, tensor: &Tensor) -> bool {
        let span = tensor.layout.span();
        let within = |out: &Tensor| {
            let all = out.layout.span();
            Arc::ptr_eq(&out.storage, &tensor.storage) && all.start <= span.start && span.end <= all.end
        };
        self.out.is_some_and(within) && tensor.layout.is_injective()
    }

    /// The properties of the device.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// Lets kernels read a tensor of a lent value.
    pub(crate) fn also_reads(&mut self, tensor: &Tensor) -> Result<()> {
        self.admit(tensor, self.effect.outputs.iter())?;
        self.effect.inputs.push(tensor.storage.clone());
        Ok(())
    }

    /// Lets kernels read and write a tensor of a lent value.
    pub(crate) fn also_writes(&mut self, tensor: &Tensor) -> Result<()> {
        self.admit(tensor, self.effect.inputs.iter().chain(&self.effect.outputs))?;
        Check(self.op()).argument(tensor.layout.is_injective(), || {
            format!("a lent tensor that is written overlaps itself, as it has {:?}", tensor.layout)
        })?;
        self.effect.outputs.push(tensor.storage.clone());
        // What it held before may be read, so no failure is void.
        self.effect.overwrites = false;
        Ok(())
    }

    fn admit<'b>(&self, tensor: &Tensor, mut rivals: impl Iterator<Item = &'b Arc<Storage>>) -> Result<()> {
        self.context.check_owned(self.op(), "lent", tensor)?;
        self.addresses(tensor);
        Check(self.op()).argument(!rivals.any(|rival| Arc::ptr_eq(rival, &tensor.storage)), || {
            "a lent value overlaps another argument, and one of the two is written".into()
        })
    }

    /// The plan's vector width, for a kernel's `N: Size`.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// The type as which kernels see `tensor`, for a kernel's `#[define]`.
    pub fn elem(&self, tensor: &Tensor) -> Result<ElemType> {
        self.context.device().storage_type(tensor.dtype)
    }

    /// `tensor` as a list of rows along its last dimension, read in vectors of the plan's width.
    pub fn rows(&self, tensor: &Tensor) -> ViewArg {
        self.rows_of(tensor, self.lanes)
    }

    /// Like [`rows`](Self::rows), in vectors of `lanes`.
    pub fn rows_of(&self, tensor: &Tensor, lanes: usize) -> ViewArg {
        self.addresses(tensor);
        ViewArg::new(tensor, 1, lanes)
    }

    /// `tensor` as a list of matrices over its last two dimensions, read in vectors of the plan's
    /// width.
    pub fn matrices(&self, tensor: &Tensor) -> ViewArg {
        self.addresses(tensor);
        ViewArg::new(tensor, 2, self.lanes)
    }

    /// The plan's scratch memory.
    pub fn scratch(&self) -> Result<ScratchArg> {
        let reason = || "the plan asks for no scratch memory".to_string();
        let missing = || Error::Argument { op: self.effect.op, reason: reason() };
        self.effect.scratch.clone().map(ScratchArg).ok_or_else(missing)
    }

    /// The start of the plan's scratch memory as a row-major `f32` tensor, to pass from one kernel to the next.
    pub fn scratch_tensor(&self, shape: &[usize]) -> Result<Tensor> {
        let (ScratchArg(storage), layout) = (self.scratch()?, Layout::contiguous(shape)?);
        let held = storage.bytes / size_of::<f32>();
        Check(self.op()).limit(layout.numel(), held, || format!("a scratch tensor of shape {shape:?}"))?;
        Ok(Tensor { context: self.context.clone(), storage, layout, dtype: DType::F32 })
    }

    /// A place to report elements of the index tensor `argument` that lie outside `0..bound`.
    pub fn index_fault(&mut self, argument: &'static str, bound: usize) -> Result<IndexFaultArg> {
        let op = self.effect.op;
        if bound == 0 {
            return Err(Error::IndexOutOfRange { op, argument, position: 0, bound });
        }
        Check(op).limit(self.watches.len() + 1, MAX_WATCHES, || "the number of index tensors".into())?;
        let (watch, arg) = Watch::new(Meaning { op, argument, bound });
        self.watches.push(watch);
        Ok(arg)
    }

    #[doc(hidden)]
    pub fn push(&mut self, kernel: impl FnOnce(&Client, CubeCount, CubeDim, AddressType) + Send + 'static) {
        let cubes = self.grid.cubes.max(1);
        let rows = cubes.div_ceil(MAX_CUBES);
        let count = CubeCount::new_2d(cubes.div_ceil(rows) as u32, rows as u32);
        let dim = CubeDim::new_1d(self.grid.units as u32);
        let wide = self.reach.get() > MAX_NARROW || self.context.device().addressing == Addressing::Wide;
        let addresses = if wide { AddressType::U64 } else { AddressType::U32 };
        self.kernels.push(Box::new(move |client| kernel(client, count, dim, addresses)));
    }
}

/// Queues a kernel on the plan's grid: `launch!(launch, kernel::launch, arguments...)`.
///
/// The kernel must be declared with `#[cube(launch, address_type = "dynamic")]`: its `usize` has 32
/// bits, or 64 if a tensor needs them. The arguments are those that follow the address type in CubeCL's
/// launch function. They are evaluated now; the kernel runs later. A `launch_unchecked` needs an `unsafe`
/// block around the macro.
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
