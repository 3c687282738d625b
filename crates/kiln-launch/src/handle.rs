//! An operator that is planned and compiled ahead of its calls.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use crate::{
    Check, Context, DType, Error, Layout, Op, Plan, Result, Tensor, Variant,
    choice::Planned,
    job::{Effect, Job, Kernels},
    packed::Packed,
};

/// The most arrangements of tensors for which a handle keeps packed arguments.
const ARRANGEMENTS: usize = 4;

/// A plan for one problem, whose kernels are compiled. Clones share it, and it holds no tensor.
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
    packed: Option<Arc<[Packed]>>,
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

fn places<'a>(inputs: &'a [(&'static str, &Tensor)], out: &'a Tensor) -> impl Iterator<Item = Place> + 'a {
    inputs.iter().copied().chain([("out", out)]).map(|(name, tensor)| Place {
        name,
        dtype: tensor.dtype,
        layout: tensor.layout,
        buffer_bytes: tensor.storage.bytes,
        sharer: inputs.iter().position(|(_, input)| Arc::ptr_eq(&input.storage, &tensor.storage)),
    })
}

impl<O: Op> Prepared<O> {
    /// The packed launches of a checked call, if it can have any.
    fn packed(&self, op: &O, inputs: &[(&'static str, &Tensor)], out: &Tensor) -> Option<Arc<[Packed]>> {
        let arrange = || {
            let job = self.context.job(op, &self.problem, &self.planned, out).ok();
            // A lent value's buffers are not among the call's tensors.
            let plain = |job: &Job| (job.effect.inputs.len(), job.effect.outputs.len()) == (inputs.len(), 1);
            let packed = job.filter(plain).and_then(|job| job.pack(&self.context.client()));
            Arrangement { places: places(inputs, out).collect(), packed: packed.map(|(_, packed)| packed) }
        };
        let mut known = self.known.iter().map(|slot| slot.get_or_init(arrange));
        let same = |known: &&Arrangement| {
            known.places.len() == inputs.len() + 1
                && places(inputs, out).zip(&known.places).all(|(a, b)| a == *b)
        };
        known.find(same)?.packed.clone()
    }
}

impl<O: Op> KernelHandle<O> {
    pub(crate) fn prepare(context: &Context, op: &O, variant: Option<&str>) -> Result<Self> {
        let (problem, out) = context.check(op, None)?;
        let planned = context.plan(op, &problem, &out, variant.into())?;
        // CubeCL compiles a kernel only by launching it. The inputs' contents may mean nothing yet, so
        // a bad index in them is nobody's concern.
        let job = context.job(op, &problem, &planned, &out)?;
        Check(O::NAME).argument(job.effect.outputs.len() == 1, || {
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
        self.launch(op, None)
    }

    /// Like [`run`](Self::run), into `out`.
    pub fn run_into(&self, op: &O, out: &Tensor) -> Result<()> {
        self.launch(op, Some(out)).map(drop)
    }

    fn launch(&self, op: &O, out: Option<&Tensor>) -> Result<Tensor> {
        let Prepared { context, problem, planned, .. } = &*self.0;
        let (posed, out) = context.check(op, out)?;
        Check(O::NAME).argument(posed == *problem, || {
            format!("the handle was prepared for {problem:?}, not for {posed:?}")
        })?;
        let inputs = op.inputs();
        match (O::FULLY_DESCRIBED && out.numel() > 0).then(|| self.0.packed(op, &inputs, &out)).flatten() {
            Some(packed) => {
                let effect = Effect::new(O::NAME, &inputs, Some(&out), planned.plan.scratch);
                let effect = Effect { note: planned.note, ..effect };
                let job = Job { effect, watches: Vec::new(), kernels: Kernels::Packed(packed) };
                context.queue().push(job)?
            }
            None => context.launch(op, problem, planned, &out)?,
        }
        Ok(out)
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
