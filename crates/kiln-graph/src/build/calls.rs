//! Nodes that are calls of kiln's operators. Those check their own arguments, on tensors that have no memory.

use std::sync::Arc;

use kiln::{
    DynOp, Outputs, Result, Tensor,
    ops::{Binary, Matmul, Reduce, Reduction, Softmax},
};
use kiln_launch::Check;

use super::Graph;
use crate::{
    node::{ConvOptions, Dims, Op, Placement, Value},
    run::norm,
};

impl Graph {
    /// [`Reduce`] of `x`, whose reduced dimensions stay, with one element. The result has the type of `x`, in which
    /// integers wrap. A variance has no correction.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, dims: &[usize]) -> Result<Value> {
        let mut dims = dims.iter().map(|&dim| self.dim("reduce", x, dim)).collect::<Result<Dims>>()?;
        dims.sort_unstable();
        let signed = dims.iter().map(|&dim| dim as isize);
        let results =
            self.check(&[x], |tensors| Ok(Reduce::new(reduction, &tensors[0], signed).keep_dims(true)))?;
        let reduced = self.add_like(Op::Reduce(reduction, dims), &[x], results.first())?;
        self.cast(reduced, self.dtype(x))
    }

    /// [`Matmul`] of `a` and `b`, which have at least two dimensions.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let ranks = [a, b].map(|operand| self[operand].rank());
        Check("matmul")
            .shape(ranks[0].min(ranks[1]) >= 2, || format!("its operands have the ranks {ranks:?}"))?;
        let results = self.check(&[a, b], |tensors| Ok(Matmul::new(&tensors[0], &tensors[1])))?;
        self.add_like(Op::Matmul, &[a, b], results.first())
    }

    /// [`Conv`](kiln::ops::Conv) of `x`, which is [batch, channels, lengths..]. In memory the result's channels come last.
    pub fn conv(
        &mut self,
        x: Value,
        weight: Value,
        bias: Option<Value>,
        options: ConvOptions,
    ) -> Result<Value> {
        let x = self.channels_last(x, weight)?;
        let results = self.check(&[x, weight], |tensors| Ok(options.op(&tensors[0], &tensors[1])))?;
        let mut y = self.add_like(Op::Conv(Arc::new(options)), &[x, weight], results.first())?;
        if let Some(bias) = bias {
            let bias = self.reshape(bias, &results.first().shape()[self[y].rank() - 1..])?;
            y = self.binary(Binary::Add, y, bias)?;
        }
        self.channels_first(y)
    }

    /// The gradient of a [`conv`](Self::conv)'s `x`, given `grad` for its result.
    pub fn conv_grad_x(
        &mut self,
        x: Value,
        weight: Value,
        grad: Value,
        options: ConvOptions,
    ) -> Result<Value> {
        let grad_x = self.conv_backward([x, weight, grad], options, "grad_x", Placement::New)?;
        self.channels_first(grad_x)
    }

    /// That of its weight.
    pub fn conv_grad_weight(
        &mut self,
        x: Value,
        weight: Value,
        grad: Value,
        options: ConvOptions,
    ) -> Result<Value> {
        self.conv_backward([x, weight, grad], options, "grad_weight", Placement::Like(1))
    }

    /// [`Softmax`] of `x`, or if `log`, its logarithm.
    pub fn softmax(&mut self, x: Value, dim: usize, log: bool) -> Result<Value> {
        let dim = self.dim("softmax", x, dim)?;
        let results = self.check(&[x], |tensors| Ok(Softmax::new(&tensors[0], dim as isize)))?;
        self.add_like(Op::Softmax { dim, log }, &[x], results.first())
    }

    /// `x / sqrt(mean(x^2) + eps)` along the last dimension. A weight that it is multiplied by joins the same kernel.
    pub fn rms_norm(&mut self, x: Value, eps: f32) -> Result<Value> {
        self.norm(false, eps, &[x])
    }

    /// `(x - mean(x)) / sqrt(var(x) + eps)` along the last dimension. So do a weight and a bias.
    pub fn layer_norm(&mut self, x: Value, eps: f32) -> Result<Value> {
        self.norm(true, eps, &[x])
    }

    /// The first result of any operator, which `make` builds from the tensors of `operands`. It is called now, on tensors
    /// that must not be read, and then at each run. Nothing fuses with it.
    pub fn call<O: DynOp + 'static>(
        &mut self,
        operands: &[Value],
        placement: Placement,
        make: impl Fn(&[Tensor]) -> Result<O> + Send + Sync + 'static,
    ) -> Result<Value> {
        self.call_all(operands, placement, make).map(|[first]| first)
    }

    /// The same, for its first `N` results.
    pub fn call_all<O: DynOp + 'static, const N: usize>(
        &mut self,
        operands: &[Value],
        placement: Placement,
        make: impl Fn(&[Tensor]) -> Result<O> + Send + Sync + 'static,
    ) -> Result<[Value; N]> {
        let op = make(&self.placeholders(operands)?)?;
        let (name, results) = (op.op_name(), op.check_on(&self.session)?);
        let (count, first) = (results.iter().count(), results.first());
        Check(name).argument(N <= count, || format!("it has {count} results, but {N} are asked for"))?;
        let like = |at: usize| operands.get(at).map(|&operand| &self[operand]);
        let fits = match placement {
            Placement::New => true,
            Placement::Like(at) => like(at).is_some_and(|like| like.rank() == first.rank()),
            Placement::Update => {
                like(0).is_some_and(|like| (&*like.shape, like.dtype) == (first.shape(), first.dtype()))
            }
        };
        Check(name).argument(fits, || format!("its operands allow no {placement:?} of {first:?}"))?;
        let make = Arc::new(move |tensors: &[Tensor]| Ok(Box::new(make(tensors)?) as Box<dyn DynOp>));
        let mut values = [self.add_like(Op::Call { name, placement, make }, operands, first)?; N];
        for (at, (_, result)) in results.iter().enumerate().take(N).skip(1) {
            values[at] = self.add_like(Op::Result(at - 1), &values[..1], result)?;
        }
        Ok(values)
    }

    pub(crate) fn norm(&mut self, centered: bool, eps: f32, operands: &[Value]) -> Result<Value> {
        let results = self.check(operands, |tensors| norm(centered, eps, tensors))?;
        self.add_like(Op::Norm { centered, eps }, operands, results.first())
    }

    fn conv_backward(
        &mut self,
        [x, weight, grad]: [Value; 3],
        options: ConvOptions,
        wanted: &'static str,
        placement: Placement,
    ) -> Result<Value> {
        let operands = [self.channels_last(x, weight)?, weight, self.channels_last(grad, weight)?];
        self.call(&operands, placement, move |tensors| {
            Ok(options.op(&tensors[0], &tensors[1]).backward(&tensors[2]).only([wanted]))
        })
    }

    fn channels_last(&mut self, x: Value, weight: Value) -> Result<Value> {
        let rank = self[x].rank();
        Check("conv").shape(rank == self[weight].rank() && rank > 2, || {
            format!("`x` has shape {:?}, and `weight` {:?}", self.shape(x), self.shape(weight))
        })?;
        self.permute(x, &[0].into_iter().chain(2..rank).chain([1]).collect::<Dims>())
    }

    pub(super) fn channels_first(&mut self, x: Value) -> Result<Value> {
        let last = self[x].rank() - 1;
        self.permute(x, &[0, last].into_iter().chain(1..last).collect::<Dims>())
    }

    fn placeholders(&self, values: &[Value]) -> Result<Vec<Tensor>> {
        values.iter().map(|&value| self.session.unallocated(self.shape(value), self.dtype(value))).collect()
    }

    fn check<O: DynOp>(
        &self,
        operands: &[Value],
        make: impl FnOnce(&[Tensor]) -> Result<O>,
    ) -> Result<Outputs> {
        make(&self.placeholders(operands)?)?.check_on(&self.session)
    }

    fn add_like(&mut self, op: Op, operands: &[Value], result: &Tensor) -> Result<Value> {
        self.add(op, operands, result.shape(), result.dtype())
    }
}
