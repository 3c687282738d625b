//! An operator that is planned and compiled ahead of its calls.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use kiln_runtime::Kernels;

use super::{Operands, cache::Signature, choice::Planned};
use crate::{Check, Context, Error, Op, Outputs, Plan, Result, Tensor, Variant};

/// The most layouts of its tensors for which a handle keeps packed launches.
const LAYOUTS: usize = 4;

/// A plan for one problem, whose kernels are compiled. Clones share it. It holds no operand, but for the
/// pattern of a sparse one.
pub struct KernelHandle<O: Op>(Arc<Prepared<O>>);

struct Prepared<O: Op> {
    context: Context,
    problem: O::Problem,
    planned: Planned<O::Variant>,
    /// Each with its kernels, if those can be used again.
    known: [OnceLock<(Signature, Option<Arc<Kernels>>)>; LAYOUTS],
}

impl<O: Op> Prepared<O> {
    /// The cached kernels for the layouts of `operands`, unless the cache is full.
    fn kernels(&self, op: &O, operands: &Operands) -> Option<&Arc<Kernels>> {
        let add = || {
            let job =
                self.context.job(op, &self.problem, &self.planned.plan, self.planned.info, operands).ok();
            (Signature::of(operands), job.filter(|job| operands.can_share(job)).map(|job| job.kernels))
        };
        let mut known = self.known.iter().map(|slot| slot.get_or_init(add));
        known.find(|(signature, _)| signature.fits(operands))?.1.as_ref()
    }
}

impl<O: Op> KernelHandle<O> {
    pub(crate) fn prepare(context: &Context, op: &O, variant: Option<&str>) -> Result<Self> {
        let (problem, operands) = context.check(op, &[])?;
        let planned = context.plan(op, &problem, &operands, variant.into())?;
        // CubeCL compiles a kernel only by launching it. The inputs' contents may mean nothing yet, so
        // a bad index in them is nobody's concern.
        let mut job = context.job(op, &problem, &planned.plan, planned.info, &operands)?;
        Check(O::NAME).argument(job.outputs.len() == operands.outs.0.len(), || {
            "it cannot be prepared, because running it would change a lent value".into()
        })?;
        match context.queue(O::NAME)?.run_aside(&mut job)? {
            Some(error @ (Error::Device { .. } | Error::OutOfMemory { .. })) => Err(error),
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
        let (posed, operands) = context.check(op, outs)?;
        Check(O::NAME).argument(posed == *problem, || {
            format!("the handle was prepared for {problem:?}, not for {posed:?}")
        })?;
        let is_cached = O::FULLY_DESCRIBED && !operands.outs.hold_nothing();
        match is_cached.then(|| self.0.kernels(op, &operands)).flatten() {
            Some(kernels) => context.queue(O::NAME)?.push(operands.job(O::NAME, planned.info, kernels))?,
            None => context.launch(op, problem, planned, &operands)?,
        }
        Ok(operands.outs)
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
