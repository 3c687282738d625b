//! Operators behind a pointer.

use crate::{Context, Device, Op, Outputs, Result, Tensor, Variant};

/// Any [`Op`] with its type erased, so that it can be boxed. A session runs a `Box<dyn DynOp>` like the operator itself.
pub trait DynOp {
    /// [`Op::NAME`].
    fn op_name(&self) -> &'static str;

    /// The names of the variants that can run it on `device`, best guess first.
    fn variants_on(&self, device: &Device) -> Result<Vec<&'static str>>;

    /// Checks it and runs nothing. It gives [unallocated](Context::unallocated) tensors like its results.
    fn check_on(&self, context: &Context) -> Result<Outputs>;

    /// [`Context::run_all`].
    fn run_on(&self, context: &Context, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs>;
}

impl<O: Op> DynOp for O {
    fn op_name(&self) -> &'static str {
        O::NAME
    }

    fn variants_on(&self, device: &Device) -> Result<Vec<&'static str>> {
        Ok(O::plans(&self.problem()?, device).iter().map(|plan| plan.variant.name()).collect())
    }

    fn check_on(&self, context: &Context) -> Result<Outputs> {
        context.check(self, &[]).map(|(_, operands)| operands.outs)
    }

    fn run_on(&self, context: &Context, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs> {
        context.run_all(self, outs, variant)
    }
}

macro_rules! boxed {
    ($($object:ty),*) => {$(
        impl DynOp for Box<$object> {
            fn op_name(&self) -> &'static str {
                (**self).op_name()
            }

            fn variants_on(&self, device: &Device) -> Result<Vec<&'static str>> {
                (**self).variants_on(device)
            }

            fn check_on(&self, context: &Context) -> Result<Outputs> {
                (**self).check_on(context)
            }

            fn run_on(&self, context: &Context, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs> {
                (**self).run_on(context, outs, variant)
            }
        }
    )*};
}
boxed!(dyn DynOp, dyn DynOp + Send, dyn DynOp + Send + Sync);
