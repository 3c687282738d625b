//! An operator that is planned and compiled ahead of its calls.

use std::{fmt, sync::Arc};

use crate::{Check, Context, Error, Op, Plan, Result, Tensor, Variant};

/// A plan for one problem, whose kernels are compiled. Clones share it, and it holds no tensor.
pub struct KernelHandle<O: Op>(Arc<Prepared<O>>);

struct Prepared<O: Op> {
    context: Context,
    problem: O::Problem,
    plan: Plan<O::Variant>,
}

impl<O: Op> KernelHandle<O> {
    pub(crate) fn prepare(context: &Context, op: &O, variant: Option<&str>) -> Result<Self> {
        let (problem, out) = context.check(op, None)?;
        let plan = context.plan::<O>(&problem, variant)?;
        // CubeCL compiles a kernel only by launching it. The inputs' contents may mean nothing yet, so
        // a bad index in them is nobody's concern.
        let job = context.job(op, &problem, &plan, &out)?;
        Check(O::NAME).argument(job.effect.outputs.len() == 1, || {
            "it cannot be prepared, because running it would change a lent value".into()
        })?;
        match context.queue().aside(job)? {
            Some(error @ Error::Device { .. }) => Err(error),
            _ => Ok(Self(Arc::new(Prepared { context: context.clone(), problem, plan }))),
        }
    }

    /// The name of the variant that it runs.
    pub fn variant(&self) -> &'static str {
        self.0.plan.variant.name()
    }

    /// Its block sizes, grid, vector width and scratch memory.
    pub fn plan(&self) -> &Plan<O::Variant> {
        &self.0.plan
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
        let Prepared { context, problem, plan } = &*self.0;
        let (posed, out) = context.check(op, out)?;
        Check(O::NAME).argument(posed == *problem, || {
            format!("the handle was prepared for {problem:?}, not for {posed:?}")
        })?;
        context.launch(op, problem, plan, &out)?;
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
        write!(f, "KernelHandle({}, {:?})", O::NAME, self.0.plan)
    }
}
