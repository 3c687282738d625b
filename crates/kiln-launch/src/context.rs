//! The launch context: a device, its queue, and the checks that every operator shares.

use std::sync::Arc;

use cubecl::client::Client;

use crate::{
    Check, DType, Device, Element, Error, Grid, KernelHandle, Launch, Layout, Op, Outputs, Plan, Result,
    Tensor, choice::Planned, job::Job, lanes::Lanes, queue::Queue, storage::Storage, stream::Stream,
};

/// A stream of work on a device, to create tensors and run operators on. Clones are the same stream.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Stream>);

impl Context {
    /// A context that runs on `client` and plans for `device`, which is [`Device::of`] that client
    /// or a corrected copy.
    pub fn new(client: Client, device: Device) -> Self {
        Self(Arc::new(Stream::first(Lanes::new(&client, None), device)))
    }

    /// Like [`new`](Self::new), on the stream that `client` has on this thread, in place of one of kiln's.
    #[doc(hidden)]
    pub fn inside(client: Client, device: Device) -> Self {
        // A client does not tell its stream, but its buffers do.
        let stream = client.empty(1).stream;
        Self(Arc::new(Stream::first(Lanes::new(&client, Some(stream)), device)))
    }

    /// The properties that plans are made for.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// CubeCL's client, on this stream. What is launched through it comes after this context's work only
    /// once that has been handed over, as by [`sync`](Self::sync).
    pub fn client(&self) -> Client {
        self.queue().client()
    }

    /// Whether it takes `tensor`: whether that belongs to this stream or to a sibling.
    pub fn owns(&self, tensor: &Tensor) -> bool {
        self.0.is_sibling(&tensor.context.0)
    }

    /// A tensor whose contents are unspecified until they are written.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.unallocated(shape, dtype)?;
        self.queue().allocate(&tensor.storage, None)?;
        Ok(tensor)
    }

    /// Uploads `values`, in row-major order.
    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        self.tensor_from_bytes(bytemuck::cast_slice(values).to_vec(), shape, T::DTYPE)
    }

    /// Uploads `values`, rounded to `dtype`.
    pub fn tensor_from_f64(&self, values: &[f64], shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.tensor_from_bytes(dtype.encode(values.iter().copied()), shape, dtype)
    }

    /// Uploads elements of `dtype` from their native-endian bytes, in row-major order.
    pub fn tensor_from_bytes(&self, mut bytes: Vec<u8>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.unallocated(shape, dtype)?;
        Check("tensor").shape(bytes.len() == tensor.storage.bytes, || {
            let (wanted, given) = (tensor.numel(), bytes.len() as f64 / dtype.size() as f64);
            format!("shape {shape:?} holds {wanted} values of {dtype}, but {given} were given")
        })?;
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        self.queue().allocate(&tensor.storage, Some(bytes))?;
        Ok(tensor)
    }

    /// Queues `op`, and gives its first result: `out` if there is one, else a new tensor. `variant` names
    /// the variant to use in place of the chooser's, or of the best guess.
    pub fn run<O: Op>(&self, op: &O, out: Option<&Tensor>, variant: Option<&str>) -> Result<Tensor> {
        self.run_all(op, out.as_slice(), variant).map(Outputs::into_first)
    }

    /// Like [`run`](Self::run), and gives every result. The first few go into `outs`.
    pub fn run_all<O: Op>(&self, op: &O, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs> {
        let (problem, outs) = self.check(op, outs)?;
        let planned = self.plan(op, &problem, &outs, variant.into())?;
        self.launch(op, &problem, &planned, &outs)?;
        Ok(outs)
    }

    /// Plans `op` and compiles its kernels, by running it once into a temporary. `variant` names the
    /// variant to use in place of the chooser's, or of the best guess.
    pub fn prepare<O: Op>(&self, op: &O, variant: Option<&str>) -> Result<KernelHandle<O>> {
        KernelHandle::prepare(self, op, variant)
    }

    /// Queues kernels that are no operator: they have no result, and work on lent values. `kernels`
    /// hands them to [`launch!`](crate::launch!).
    pub fn launch_on(
        &self,
        name: &'static str,
        grid: Grid,
        kernels: impl FnOnce(&mut Launch) -> Result<()>,
    ) -> Result<()> {
        let plan = Plan { variant: (), grid, lanes: 1, scratch: 0 };
        let mut launch = Launch::new(name, self, &plan, &[], &[])?;
        kernels(&mut launch)?;
        let job = launch.finish()?;
        self.queue().push(job)
    }

    /// Waits until all of this stream's work has run. A failed operator is reported when its result is read,
    /// not here.
    pub fn sync(&self) -> Result<()> {
        self.queue().sync()
    }

    /// Checks the arguments of a call, and gives its problem and its results.
    pub(crate) fn check<O: Op>(&self, op: &O, outs: &[&Tensor]) -> Result<(O::Problem, Outputs)> {
        let inputs = op.inputs();
        for (argument, tensor) in inputs.iter().copied().chain(outs.iter().map(|&out| ("out", out))) {
            self.check_owned(O::NAME, argument, tensor)?;
        }
        let problem = op.problem()?;
        let outputs = Outputs::of::<O>(&problem, &inputs, outs, |output| {
            self.unallocated(&output.shape, output.dtype)
        })?;
        Ok((problem, outputs))
    }

    /// The job of a checked call. Empty results take no kernel.
    pub(crate) fn job<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        Planned { plan, note }: &Planned<O::Variant>,
        outs: &Outputs,
    ) -> Result<Job> {
        let mut launch = Launch::new(O::NAME, self, plan, &op.inputs(), &outs.0)?;
        if !outs.hold_nothing() {
            op.launch(&mut launch, problem, &plan.variant, outs.first())?;
        }
        let mut job = launch.finish()?;
        job.effect.note = *note;
        Ok(job)
    }

    /// Queues a checked call.
    pub(crate) fn launch<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        planned: &Planned<O::Variant>,
        outs: &Outputs,
    ) -> Result<()> {
        if outs.hold_nothing() {
            return Ok(());
        }
        let job = self.job(op, problem, planned, outs)?;
        self.queue().push(job)
    }

    pub(crate) fn queue(&self) -> Queue<'_> {
        self.0.queue()
    }

    pub(crate) fn unallocated(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.device().storage_type(dtype)?;
        let layout = Layout::contiguous(shape)?;
        let bytes = layout.numel() * dtype.size();
        Check("tensor").limit(bytes, self.device().max_buffer_bytes, || {
            format!("a buffer of {bytes} bytes on {}", self.device().name)
        })?;
        Ok(Tensor { context: self.clone(), storage: Storage::new(bytes), layout, dtype })
    }

    pub(crate) fn check_owned(
        &self,
        op: &'static str,
        argument: &'static str,
        tensor: &Tensor,
    ) -> Result<()> {
        match self.owns(tensor) {
            true => Ok(()),
            false => Err(Error::ForeignTensor { op, argument }),
        }
    }
}
