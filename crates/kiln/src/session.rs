//! The entry point: an open device.

use std::{fmt, ops::Deref, sync::Arc};

use cubecl::{client::Client, server::Handle};
use cubecl_runtime::runtime::Runtime;
use kiln_launch::{
    Context, DType, Device, DeviceKind, DynOp, Element, Event, KernelHandle, Layout, Op, Outputs, Recording,
    Result, Tensor, Timing,
};
use kiln_tune::{Cache, Identity, PerformanceCounters, Policy, Tuner};
use serde_json::Value;

use crate::{
    Backend, SessionBuilder, devices,
    ops::{self, Add, ArgMax, Cast, Expr, IndexSelect, Map, Matmul, RmsNorm, Softmax, SwiGlu},
};

/// An open device, on which tensors live and operators run.
///
/// Operators check their arguments at once, and are then queued; they run in order, whichever
/// thread queued them. Reading a tensor waits for it, and reports any failure that it depends on.
/// Clones share the device and its tensors, and are one stream.
///
/// It derefs to its [`Context`], which has the methods for lending and for borrowed memory. So `&session` also serves
/// wherever a function takes a `&Context`.
#[derive(Clone)]
pub struct Session {
    context: Context,
    backend: &'static str,
    tuner: Arc<Tuner>,
}

impl Session {
    /// What opens a session with options, such as the number of threads.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// Opens the first device of `backend`. With no GPU, wgpu takes a software adapter.
    pub fn open(backend: Backend) -> Result<Self> {
        Self::builder().open(backend)
    }

    /// Opens device number `n` of `backend`, counting round. So the processes of a machine can each take their own.
    pub fn open_nth(backend: Backend, n: usize) -> Result<Self> {
        Self::builder().open_nth(backend, n)
    }

    /// Opens the backend called `name`, or for `auto` the best one.
    pub fn named(name: &str) -> Result<Self> {
        Self::builder().named(name)
    }

    /// Opens a device of any CubeCL runtime.
    pub fn on<R: Runtime>(device: &R::Device) -> Result<Self> {
        Self::builder().on::<R>(device)
    }

    /// Opens the device of a framework's own `client`, on the stream that this has on the calling thread. So its
    /// work and kiln's stay in order with no waiting, and they share buffers through [`import`](Context::import)
    /// and [`Tensor::export`].
    pub fn from_client(client: &Client) -> Result<Self> {
        Self::builder().from_client(client)
    }

    /// CubeCL's client, on this stream. See [`Context::client`].
    pub fn client(&self) -> Client {
        self.context.client()
    }

    pub(crate) fn new(context: Context, identity: Identity, policy: Policy, cache: Cache) -> Result<Self> {
        let tuner = Arc::new(Tuner::new(identity, policy, cache));
        context.choose_with(tuner.clone())?;
        Ok(Self { backend: devices::runtime_name(context.runtime()), context, tuner })
    }

    /// The name of the runtime, such as `cpu`, `cuda` or `wgpu`.
    pub fn backend(&self) -> &'static str {
        self.backend
    }

    /// The device's name and properties.
    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// Whether its kernels run on the host's cores: on the CPU, or on a program that imitates a GPU.
    pub fn runs_on_host(&self) -> bool {
        matches!(self.device().kind, DeviceKind::Cpu(_))
            || devices::is_software(self.backend, &self.device().name)
    }

    /// The launch context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What picks the variant of each call, on this stream and its siblings. It starts with the policy that
    /// `KILN_TUNE` names, and the cache in `KILN_CACHE_DIR` or the user's cache folder.
    pub fn tuner(&self) -> &Tuner {
        &self.tuner
    }

    /// Counts the calls of this session and its streams, until the result is dropped. It first measures the
    /// device's roofline, unless the cache has it.
    pub fn counters(&self, timing: Timing) -> Result<PerformanceCounters> {
        PerformanceCounters::start(&self.context, self.tuner.clone(), timing)
    }

    /// Uploads `values`, in row-major order.
    pub fn tensor<T: Element>(&self, values: &[T], shape: impl AsRef<[usize]>) -> Result<Tensor> {
        self.context.tensor(values, shape.as_ref())
    }

    /// Uploads elements of `dtype` from their native-endian bytes, in row-major order.
    pub fn tensor_from_bytes(
        &self,
        bytes: Vec<u8>,
        shape: impl AsRef<[usize]>,
        dtype: DType,
    ) -> Result<Tensor> {
        self.context.tensor_from_bytes(bytes, shape.as_ref(), dtype)
    }

    /// The tensor that `layout` describes in a buffer of CubeCL's, with no copy. See [`Context::import`].
    pub fn import(&self, handle: &Handle, dtype: DType, layout: &Layout) -> Result<Tensor> {
        self.context.import(handle, dtype, layout)
    }

    /// A tensor whose contents are unspecified until they are written.
    pub fn empty(&self, shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        self.context.empty(shape.as_ref(), dtype)
    }

    /// Runs any operator, boxed or not, and gives its first result as a new row-major tensor.
    pub fn run(&self, op: &(impl DynOp + ?Sized)) -> Result<Tensor> {
        self.run_all(op, &[]).map(Outputs::into_first)
    }

    /// Runs any operator into `out`, which may be any view with the result's shape and type that
    /// overlaps neither itself nor an input. It may also be an input in [`Op::IN_PLACE`].
    pub fn run_into(&self, op: &(impl DynOp + ?Sized), out: &Tensor) -> Result<()> {
        self.run_all(op, &[out]).map(drop)
    }

    /// Runs any operator, and gives all its results. The first few go into `outs`, as in
    /// [`run_into`](Self::run_into).
    pub fn run_all(&self, op: &(impl DynOp + ?Sized), outs: &[&Tensor]) -> Result<Outputs> {
        op.run_on(&self.context, outs, None)
    }

    /// The names of the variants that can run `op` here, best guess first.
    pub fn variants(&self, op: &(impl DynOp + ?Sized)) -> Result<Vec<&'static str>> {
        op.variants_on(self.device())
    }

    /// Like [`run_all`](Self::run_all), on the variant of this name in place of the tuner's choice.
    pub fn run_variant(
        &self,
        op: &(impl DynOp + ?Sized),
        variant: &str,
        outs: &[&Tensor],
    ) -> Result<Outputs> {
        op.run_on(&self.context, outs, Some(variant))
    }

    /// Runs [`ops::named`], and gives all its results.
    pub fn call(&self, name: &str, tensors: &[(&str, &Tensor)], attributes: Value) -> Result<Outputs> {
        self.run_all(&ops::named(name, tensors, attributes)?, &[])
    }

    /// Runs [`Map`]: all of `expr` in one kernel.
    pub fn eval(&self, expr: impl Into<Expr>) -> Result<Tensor> {
        self.run(&Map::new(expr))
    }

    /// Plans `op` and compiles its kernels, by running it once into a temporary.
    pub fn prepare<O: Op>(&self, op: &O) -> Result<KernelHandle<O>> {
        self.context.prepare(op, None)
    }

    /// Like [`prepare`](Self::prepare), for the variant of this name.
    pub fn prepare_variant<O: Op>(&self, op: &O, variant: &str) -> Result<KernelHandle<O>> {
        self.context.prepare(op, Some(variant))
    }

    /// An empty list of calls, to be replayed.
    pub fn recording(&self) -> Recording {
        self.context.recording()
    }

    /// A new stream on the same device. It takes the same tensors, and has its own events.
    ///
    /// Work on two streams may overlap, unless one writes a buffer that the other uses: then it runs
    /// in the order of the calls.
    pub fn stream(&self) -> Self {
        Self { context: self.context.stream(), ..self.clone() }
    }

    /// Puts this stream's later work after `event`. Its later events carry that one's failure.
    ///
    /// For an event of this session or of its streams this only queues the wait. For any other it blocks.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.context.wait(event)
    }

    /// An event that completes when all that this stream has queued so far has run.
    pub fn event(&self) -> Event {
        self.context.event()
    }

    /// Waits until all of this stream's work has run.
    pub fn sync(&self) -> Result<()> {
        self.context.sync()
    }

    /// Runs [`Add`].
    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.run(&Add::new(a, b))
    }

    /// Runs [`ArgMax`].
    pub fn argmax(&self, x: &Tensor, dim: isize) -> Result<Tensor> {
        self.run(&ArgMax::new(x, dim))
    }

    /// Runs [`Cast`].
    pub fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        self.run(&Cast::new(x, dtype))
    }

    /// Runs [`Cast`] into `out`, to its type.
    pub fn copy_into(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        self.run_into(&Cast::new(x, out.dtype()), out)
    }

    /// Runs [`IndexSelect`].
    pub fn index_select(&self, x: &Tensor, dim: isize, index: &Tensor) -> Result<Tensor> {
        self.run(&IndexSelect::new(x, dim, index))
    }

    /// Runs [`Matmul`].
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.run(&Matmul::new(a, b))
    }

    /// Runs [`Matmul`] into `out`.
    pub fn matmul_into(&self, a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
        self.run_into(&Matmul::new(a, b), out)
    }

    /// Runs [`RmsNorm`] with a weight.
    pub fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        self.run(&RmsNorm::new(x, eps).weight(weight))
    }

    /// Runs [`Softmax`].
    pub fn softmax(&self, x: &Tensor, dim: isize) -> Result<Tensor> {
        self.run(&Softmax::new(x, dim))
    }

    /// Runs [`SwiGlu`].
    pub fn swiglu(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        self.run(&SwiGlu::new(gate, up))
    }
}

impl Deref for Session {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({}, {})", self.backend, self.device().name)
    }
}
