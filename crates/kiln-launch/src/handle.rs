//! An operator that is planned and compiled ahead of its calls.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use crate::{
    Check, Context, DType, Error, Layout, Op, Outputs, Plan, Result, Tensor, Variant,
    choice::Planned,
    job::{Effect, Job},
    packed::Launches,
    storage::Storage,
};

/// The most arrangements of tensors for which a handle keeps packed arguments.
const ARRANGEMENTS: usize = 4;

/// A plan for one problem, whose kernels are compiled. Clones share it. It holds no operand, but for the
/// pattern of a sparse one.
pub struct KernelHandle<O: Op>(Arc<Prepared<O>>);

struct Prepared<O: Op> {
    context: Context,
    problem: O::Problem,
    planned: Planned<O::Variant>,
    known: [OnceLock<Arrangement>; ARRANGEMENTS],
}

/// Where the tensors of a call lay, and its launches if those can be used again.
struct Arrangement {
    places: Vec<Place>,
    packed: Option<Arc<Launches>>,
    /// The sizes of their scratch buffers.
    scratch: Vec<usize>,
}

/// All about one tensor of a call that its launches can depend on.
#[derive(PartialEq)]
struct Place {
    name: &'static str,
    dtype: DType,
    layout: Layout,
    buffer_bytes: usize,
    /// The first of the call's tensors that has the same buffer.
    sharer: Option<usize>,
}

fn places<'a>(inputs: &'a [(&'static str, &Tensor)], outs: &'a Outputs) -> impl Iterator<Item = Place> + 'a {
    inputs.iter().copied().chain(outs.iter()).map(|(name, tensor)| Place {
        name,
        dtype: tensor.dtype,
        layout: tensor.layout,
        buffer_bytes: tensor.storage.bytes,
        sharer: inputs
            .iter()
            .copied()
            .chain(outs.iter())
            .position(|(_, input)| Arc::ptr_eq(&input.storage, &tensor.storage)),
    })
}

impl<O: Op> Prepared<O> {
    /// What is known of a checked call, if there is room to know it.
    fn arrangement(
        &self,
        op: &O,
        inputs: &[(&'static str, &Tensor)],
        outs: &Outputs,
    ) -> Option<&Arrangement> {
        let arrange = || {
            let job = self.context.job(op, &self.problem, &self.planned, outs).ok();
            // A lent value's buffers are not among the call's tensors.
            let plain = |job: &Job| {
                (job.effect.inputs.len(), job.effect.outputs.len()) == (inputs.len(), outs.0.len())
            };
            let packed = job.filter(plain).and_then(|job| job.pack(&self.context.client()));
            let scratch =
                packed.iter().flat_map(|(effect, _)| &effect.scratch).map(|buffer| buffer.bytes).collect();
            Arrangement {
                places: places(inputs, outs).collect(),
                packed: packed.map(|(_, packed)| packed),
                scratch,
            }
        };
        let mut known = self.known.iter().map(|slot| slot.get_or_init(arrange));
        let same = |known: &&Arrangement| {
            known.places.len() == inputs.len() + outs.0.len()
                && places(inputs, outs).zip(&known.places).all(|(a, b)| a == *b)
        };
        known.find(same)
    }
}

impl<O: Op> KernelHandle<O> {
    pub(crate) fn prepare(context: &Context, op: &O, variant: Option<&str>) -> Result<Self> {
        let (problem, outs) = context.check(op, &[])?;
        let planned = context.plan(op, &problem, &outs, variant.into())?;
        // CubeCL compiles a kernel only by launching it. The inputs' contents may mean nothing yet, so
        // a bad index in them is nobody's concern.
        let job = context.job(op, &problem, &planned, &outs)?;
        Check(O::NAME).argument(job.effect.outputs.len() == outs.0.len(), || {
            "it cannot be prepared, because running it would change a lent value".into()
        })?;
        match context.queue().aside(job)? {
            Some(error @ Error::Device { .. }) => Err(error),
            _ => Ok(Self(Arc::new(Prepared {
                context: context.clone(),
                problem,
                planned,
                known: Default::default(),
            }))),
        }
    }

    /// The name of the variant that it runs.
    pub fn variant(&self) -> &'static str {
        self.plan().variant.name()
    }

    /// Its block sizes, grid, vector width and scratch memory.
    pub fn plan(&self) -> &Plan<O::Variant> {
        &self.0.planned.plan
    }

    /// Queues `op`, which must pose the problem that was prepared, and gives its result.
    pub fn run(&self, op: &O) -> Result<Tensor> {
        self.run_all(op, &[]).map(Outputs::into_first)
    }

    /// Like [`run`](Self::run), into `out`.
    pub fn run_into(&self, op: &O, out: &Tensor) -> Result<()> {
        self.run_all(op, &[out]).map(drop)
    }

    /// Like [`run`](Self::run), and gives every result. The first few go into `outs`.
    pub fn run_all(&self, op: &O, outs: &[&Tensor]) -> Result<Outputs> {
        let Prepared { context, problem, planned, .. } = &*self.0;
        let (posed, outs) = context.check(op, outs)?;
        Check(O::NAME).argument(posed == *problem, || {
            format!("the handle was prepared for {problem:?}, not for {posed:?}")
        })?;
        let inputs = op.inputs();
        match (O::FULLY_DESCRIBED && !outs.hold_nothing())
            .then(|| self.0.arrangement(op, &inputs, &outs))
            .flatten()
        {
            Some(Arrangement { packed: Some(packed), scratch, .. }) => {
                let scratch = scratch.iter().map(|&bytes| Storage::new(bytes)).collect();
                let effect = Effect { note: planned.note, scratch, ..Effect::new(O::NAME, &inputs, &outs.0) };
                context.queue().push(Job::packed(effect, packed))?
            }
            _ => context.launch(op, problem, planned, &outs)?,
        }
        Ok(outs)
    }
}

impl<O: Op> Clone for KernelHandle<O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<O: Op> fmt::Debug for KernelHandle<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelHandle({}, {:?})", O::NAME, self.plan())
    }
}
