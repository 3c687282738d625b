//! Running one of kiln's operators in candle's memory, and giving its result a place in candle's graph.

use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::{
    CpuStorage, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor, bail, op::BackpropOp,
    utils::barrier_pool,
};
use kiln::{Backend, DType, DynOp, Outputs, Scope, Session, bf16, f16, with_thread_pool};

/// What makes an operator from the operands, as kiln's tensors.
pub(crate) trait MakeOp<O>: Fn(&[kiln::Tensor]) -> kiln::Result<O> {}

impl<O, F: Fn(&[kiln::Tensor]) -> kiln::Result<O>> MakeOp<O> for F {}

/// The session of all the stand-ins, for its tuner and its counters. It has as many threads as candle's pool.
pub fn session() -> Result<&'static Session> {
    static SESSION: LazyLock<kiln::Result<Session>> =
        LazyLock::new(|| Session::builder().threads(barrier_pool().n_workers() + 1).open(Backend::Cpu));
    SESSION.as_ref().map_err(|error| Error::wrap(error.clone()))
}

/// Calls `work`, with the kernels that it waits for on candle's threads. Those poll between their jobs, as kiln's own would.
pub(crate) fn on_candles_threads<T>(work: impl FnOnce() -> kiln::Result<T>) -> Result<T> {
    with_thread_pool(&|share| barrier_pool().execute(|_| share()), work).map_err(Error::wrap)
}

/// Whether any of `tensors` needs a gradient.
pub(crate) fn any_tracked<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    tensors.into_iter().any(Tensor::track_op)
}

/// The result of `forward` on `operands`, unless kiln cannot take them.
///
/// Up to three of the first operands have gradients, which are named `gradients` among the results of `backward`. That is given
/// the operands and then the result's gradient, and the names that are needed. No other operand may need one.
pub(crate) fn call<F: DynOp, B: DynOp>(
    operands: &[&Tensor],
    gradients: &'static [&'static str],
    forward: impl MakeOp<F>,
    backward: impl Fn(&[kiln::Tensor], &[&'static str]) -> kiln::Result<B> + Send + Sync + 'static,
) -> Result<Option<Tensor>> {
    let (parents, constants) = operands.split_at(gradients.len().min(operands.len()));
    if any_tracked(constants.iter().copied()) {
        return Ok(None);
    }
    let Some(result) = run(operands, forward)?.and_then(|results| results.into_iter().next()) else {
        return Ok(None);
    };
    if !any_tracked(parents.iter().copied()) {
        return Ok(Some(result.into_tensor()));
    }
    let kept: Vec<_> = operands.iter().map(|&operand| operand.clone()).collect();
    let wanted: Vec<_> = parents
        .iter()
        .zip(gradients)
        .filter(|(parent, _)| parent.track_op())
        .map(|(_, &name)| name)
        .collect();
    let gradients = move |grad: &Tensor| {
        let operands: Vec<_> = kept.iter().chain([grad]).collect();
        // The forward pass took these tensors, so a refusal is passed on as an error.
        let mut results = try_run(&operands, |tensors: &[kiln::Tensor]| backward(tensors, &wanted))?
            .map_err(Error::wrap)?;
        Ok([0, 1, 2].map(|at| {
            let name = gradients.get(at).filter(|name| wanted.contains(name))?;
            Some(results.swap_remove(results.iter().position(|result| result.name == *name)?).into_tensor())
        }))
    };
    // A place with no parent repeats the first, and no gradient comes for it.
    let parent = |at: usize| *parents.get(at).unwrap_or(&parents[0]);
    let node = Node { result: Mutex::new(Some(result)), gradients: Box::new(gradients) };
    parent(0).apply_op3(parent(1), parent(2), node).map(Some)
}

/// One result of an operator, in memory of candle's.
struct Stored {
    name: &'static str,
    storage: CpuStorage,
    shape: Shape,
}

impl Stored {
    fn like((name, tensor): (&'static str, &kiln::Tensor)) -> Self {
        let storage = match tensor.dtype() {
            DType::BF16 => CpuStorage::BF16(vec![bf16::ZERO; tensor.numel()]),
            DType::F16 => CpuStorage::F16(vec![f16::ZERO; tensor.numel()]),
            _ => CpuStorage::F32(vec![0.0; tensor.numel()]),
        };
        Self { name, storage, shape: tensor.shape().into() }
    }

    fn lend<'a>(&'a mut self, scope: &Scope<'a>) -> kiln::Result<kiln::Tensor> {
        match &mut self.storage {
            CpuStorage::BF16(values) => scope.borrow_mut(values, self.shape.dims()),
            CpuStorage::F16(values) => scope.borrow_mut(values, self.shape.dims()),
            CpuStorage::F32(values) => scope.borrow_mut(values, self.shape.dims()),
            _ => unreachable!("a result is made with one of those types"),
        }
    }

    fn into_tensor(self) -> Tensor {
        Tensor::from_storage(Storage::Cpu(self.storage), self.shape, BackpropOp::none(), false)
    }
}

/// All the results of an operator, unless kiln cannot take its operands.
fn run<O: DynOp>(operands: &[&Tensor], make: impl MakeOp<O>) -> Result<Option<Vec<Stored>>> {
    let is_taken = |tensor: &&Tensor| {
        use candle_core::DType::{BF16, F16, F32};
        tensor.device().is_cpu() && matches!(tensor.dtype(), F32 | F16 | BF16)
    };
    if operands.iter().all(is_taken) { Ok(try_run(operands, make)?.ok()) } else { Ok(None) }
}

/// The inner error is a refusal of the arguments, and the outer one a failure.
fn try_run<O: DynOp>(operands: &[&Tensor], make: impl MakeOp<O>) -> Result<kiln::Result<Vec<Stored>>> {
    let (session, mut results) = (session()?, Vec::new());
    let held: Vec<_> = operands.iter().map(|operand| operand.storage_and_layout()).collect();
    let (places, mut refusal) = (&mut results, None);
    on_candles_threads(|| {
        session.scope(|scope| {
            let check = || -> kiln::Result<(O, Outputs)> {
                let op = make(
                    &held
                        .iter()
                        .map(|(storage, layout)| borrow(scope, storage, layout))
                        .collect::<kiln::Result<Vec<_>>>()?,
                )?;
                op.check_on(session).map(|outputs| (op, outputs))
            };
            let Ok((op, outputs)) = check().map_err(|error| refusal = Some(error)) else { return Ok(()) };
            places.extend(outputs.iter().map(Stored::like));
            let outs =
                places.iter_mut().map(|result| result.lend(scope)).collect::<kiln::Result<Vec<_>>>()?;
            session.run_all(&op, &outs.iter().collect::<Vec<_>>()).map(drop)
        })
    })?;
    Ok(refusal.map_or(Ok(results), Err))
}

/// The view of `storage` that `layout` describes. Only its span is borrowed, so that equal calls have equal layouts.
pub(crate) fn borrow<'a>(
    scope: &Scope<'a>,
    storage: &'a Storage,
    layout: &Layout,
) -> kiln::Result<kiln::Tensor> {
    let span = kiln::Layout::new(layout.dims(), layout.stride(), layout.start_offset())?.span();
    let (len, refusal) = ([span.len()], || kiln::Error::Argument {
        op: "candle",
        reason: "a tensor is no float of the CPU's".into(),
    });
    let whole = match storage {
        Storage::Cpu(CpuStorage::F32(values)) => scope.borrow(&values[span], len),
        Storage::Cpu(CpuStorage::F16(values)) => scope.borrow(&values[span], len),
        Storage::Cpu(CpuStorage::BF16(values)) => scope.borrow(&values[span], len),
        _ => Err(refusal()),
    };
    whole?.as_strided(layout.dims(), layout.stride(), 0)
}

type Gradients = Box<dyn Fn(&Tensor) -> Result<[Option<Tensor>; 3]> + Send + Sync>;

/// A node of candle's graph, whose result is computed already.
struct Node {
    result: Mutex<Option<Stored>>,
    gradients: Gradients,
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "kiln"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.result.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(result) => Ok((result.storage, result.shape)),
            None => bail!("kiln: a node was computed twice"),
        }
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.gradients)(grad).map(Into::into)
    }
}

/// Defines a stand-in that holds one of candle's layers, and has its methods.
macro_rules! stand_in {
    ($name:ident) => {
        #[doc = concat!("[`candle_nn::", stringify!($name), "`] on kiln's kernels. It derefs to that.")]
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);

        impl From<candle_nn::$name> for $name {
            fn from(layer: candle_nn::$name) -> Self {
                Self(layer)
            }
        }

        impl std::ops::Deref for $name {
            type Target = candle_nn::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    };
}

/// Defines functions that load a stand-in as candle's of the same name do.
macro_rules! loaders {
    ($layer:ident: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("[`candle_nn::", stringify!($name), "()`], for the stand-in.")]
        pub fn $name($($argument: $type,)* vb: candle_nn::VarBuilder) -> candle_core::Result<$layer> {
            candle_nn::$name($($argument,)* vb).map(Into::into)
        }
    )*};
}

pub(crate) use {loaders, stand_in};
