//! The operations that Burn has for tensors of every kind.

use burn::backend::{
    self,
    ir::{BaseOperationIr, PadModeIr, PadOpIr, TensorIr},
    tensor::IndexingUpdateOp,
};
use kiln::{
    DType, DynOp, Result, Tensor,
    ops::{Binary, Flip, Gather, IndexSelect, Pad, Padding, Reduction, Scatter, ScatterAdd},
};
use kiln_graph::{Placement, Scalar, Slice, Value};

use super::{Segment, lacks};
use crate::tensors;

impl Segment<'_> {
    pub(super) fn base(&mut self, operation: &BaseOperationIr) -> Result<Value> {
        use BaseOperationIr::*;
        match operation {
            // A result always gets its own shape and type.
            Reshape(op) => self.value(&op.input),
            Cast(op) => self.value(&op.input),
            SwapDims(op) => self.value(&op.input).and_then(|x| self.graph.transpose(x, op.dim1, op.dim2)),
            Permute(op) => self.value(&op.input).and_then(|x| self.graph.permute(x, &op.axes)),
            Expand(op) => self.value(&op.input).and_then(|x| self.graph.broadcast(x, &self.shape(&op.out))),
            Flip(op) => self.value(&op.input).and_then(|x| self.flip(x, op.axes.clone())),
            Slice(op) => {
                let (x, (slices, reversed)) = (self.value(&op.tensor)?, self.slices(&op.tensor, &op.ranges));
                self.graph.slice(x, &slices).and_then(|part| self.flip(part, reversed))
            }
            SliceAssign(op) => {
                let ([x, part], (slices, reversed)) =
                    (self.values([&op.tensor, &op.value])?, self.slices(&op.tensor, &op.ranges));
                self.flip(part, reversed).and_then(|part| self.graph.assign(x, &slices, part))
            }
            Cat(op) => {
                let parts = op.tensors.iter().map(|part| self.value(part)).collect::<Result<Vec<_>>>()?;
                self.graph.concat(&parts, op.dim)
            }
            RepeatDim(op) => {
                let (mut x, mut shape) = (self.value(&op.tensor)?, self.shape(&op.tensor));
                if shape[op.dim] != 1 {
                    shape.insert(op.dim, 1);
                    x = self.graph.reshape(x, &shape)?;
                }
                shape[op.dim] = op.times;
                self.graph.broadcast(x, &shape)
            }
            Select(op) => {
                let (operands, dim) = (self.values([&op.tensor, &op.indices])?, op.dim as isize);
                self.graph.call(&operands, Placement::New, move |x| Ok(IndexSelect::new(&x[0], dim, &x[1])))
            }
            Gather(op) => {
                let (operands, dim) = (self.values([&op.tensor, &op.indices])?, op.dim as isize);
                self.graph.call(&operands, Placement::New, move |x| Ok(self::Gather::new(&x[0], dim, &x[1])))
            }
            SelectAssign(op) => {
                let operands = [&op.tensor, &op.indices, &op.value];
                self.scatter(operands, op.dim, op.update, self::Scatter::slices, ScatterAdd::slices)
            }
            Scatter(op) => {
                let operands = [&op.tensor, &op.indices, &op.value];
                self.scatter(operands, op.dim, op.update, self::Scatter::new, ScatterAdd::new)
            }
            MaskWhere(op) => {
                let [x, mask, other] = self.values([&op.tensor, &op.mask, &op.value])?;
                self.graph.select(mask, other, x)
            }
            MaskFill(op) => {
                let [x, mask] = self.values([&op.tensor, &op.mask])?;
                let fill = self.graph.scalar(self.scalar(&op.value), self.graph.dtype(x))?;
                self.graph.select(mask, fill, x)
            }
            Equal(op) => self.binary(Binary::Eq, op),
            NotEqual(op) => self.binary(Binary::Ne, op),
            EqualElem(op) => self.binary_scalar(Binary::Eq, op),
            NotEqualElem(op) => self.binary_scalar(Binary::Ne, op),
            Empty(op) | Zeros(op) => self.full(&op.out, 0.into()),
            Ones(op) => self.full(&op.out, 1.into()),
            All(op) => self.logical(Reduction::Min, &op.input, None),
            Any(op) => self.logical(Reduction::Max, &op.input, None),
            AllDim(op) => self.logical(Reduction::Min, &op.input, Some(op.axis)),
            AnyDim(op) => self.logical(Reduction::Max, &op.input, Some(op.axis)),
            Unfold(_) | ScatterNd(_) | GatherNd(_) => lacks("this operation"),
        }
    }

    pub(super) fn full(&mut self, out: &TensorIr, value: Scalar) -> Result<Value> {
        self.graph.full(&self.shape(out), value, tensors::dtype(out.dtype)?)
    }

    pub(super) fn pad(&mut self, op: &PadOpIr) -> Result<Value> {
        let widths: Vec<_> = op.padding.iter().map(|&widths| widths.into()).collect();
        let (mode, value) = match &op.mode {
            PadModeIr::Reflect => (Padding::Reflect, 0.0),
            PadModeIr::Edge => (Padding::Replicate, 0.0),
            PadModeIr::Constant(value) => match self.scalar(value) {
                Scalar::Float(value) => (Padding::Constant, value),
                Scalar::Integer(value) if value.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS => {
                    (Padding::Constant, value as f64)
                }
                Scalar::Integer(_) => return lacks("a border past 2^53"),
            },
        };
        let x = self.value(&op.input)?;
        self.graph
            .call(&[x], Placement::Like(0), move |x| Ok(Pad::new(&x[0], &widths).mode(mode).value(value)))
    }

    /// Whether all, or any, are true.
    fn logical(&mut self, reduction: Reduction, x: &TensorIr, dim: Option<usize>) -> Result<Value> {
        let (value, shape) = (self.value(x)?, self.shape(x));
        let dims: Vec<_> = dim.map_or((0..shape.len()).collect(), |dim| vec![dim]);
        if shape.contains(&0) {
            let kept = |(dim, &len): (usize, &usize)| if dims.contains(&dim) { 1 } else { len };
            let shape: Vec<_> = shape.iter().enumerate().map(kept).collect();
            return self.graph.full(&shape, i64::from(reduction == Reduction::Min), DType::Bool);
        }
        self.graph.cast(value, DType::Bool).and_then(|truths| self.graph.reduce(reduction, truths, &dims))
    }

    /// The places that `ranges` name, in ascending order, and the dimensions in which they are wanted in reverse.
    fn slices(&self, tensor: &TensorIr, ranges: &[backend::Slice]) -> (Vec<Slice>, Vec<usize>) {
        let range = |dim: usize| {
            ranges.get(dim).map_or(backend::Slice::full(), |own| self.context.ranges[own.start as usize])
        };
        let slice = |(dim, &size): (usize, &usize)| {
            let (range, len) = (range(dim), range(dim).output_size(size));
            let (span, step) = (range.to_range(size), range.step.unsigned_abs());
            let start =
                if range.is_reversed() && len > 0 { span.end - 1 - (len - 1) * step } else { span.start };
            Slice { start, len, step }
        };
        let reversed = (0..ranges.len()).filter(|&dim| range(dim).is_reversed());
        (self.shape(tensor).iter().enumerate().map(slice).collect(), reversed.collect())
    }

    fn flip(&mut self, x: Value, dims: Vec<usize>) -> Result<Value> {
        if dims.is_empty() {
            return Ok(x);
        }
        self.graph
            .call(&[x], Placement::New, move |x| Ok(Flip::new(&x[0], dims.iter().map(|&dim| dim as isize))))
    }

    fn scatter(
        &mut self,
        operands: [&TensorIr; 3],
        dim: usize,
        update: IndexingUpdateOp,
        assign: fn(&Tensor, isize, &Tensor, &Tensor) -> Scatter,
        add: fn(&Tensor, isize, &Tensor, &Tensor) -> ScatterAdd,
    ) -> Result<Value> {
        let operands = self.values(operands)?;
        self.graph.call(&operands, Placement::Update, move |x| -> Result<Box<dyn DynOp>> {
            match update {
                IndexingUpdateOp::Assign => Ok(Box::new(assign(&x[0], dim as isize, &x[1], &x[2]))),
                IndexingUpdateOp::Add => Ok(Box::new(add(&x[0], dim as isize, &x[1], &x[2]))),
                _ => lacks("a scatter that multiplies or compares"),
            }
        })
    }
}
