//! Nodes that arrange elements.

use kiln::Result;
use kiln_launch::{Check, broadcast_shapes};

use super::Graph;
use crate::node::{Dims, Op, Slice, Value};

impl Graph {
    /// The elements of `x` in row-major order, as `shape`. It is a copy only where no strides describe that.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        Check("reshape").shape(count == Some(self[x].numel()), || {
            format!("shapes {:?} and {shape:?} differ in their number of elements", self.shape(x))
        })?;
        let is_chained = matches!(self[x].op, Op::Reshape) && self.shape(x) != shape;
        self.view(Op::Reshape, if is_chained { self[x].operands[0] } else { x }, shape)
    }

    /// `x` with dimension `order[i]` as dimension `i`.
    pub fn permute(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        let (from, rank) = (self.shape(x), self[x].rank());
        Check("permute").shape(order.len() == rank && (0..rank).all(|dim| order.contains(&dim)), || {
            format!("{order:?} is no order of the dimensions of shape {from:?}")
        })?;
        let shape: Dims = order.iter().map(|&dim| from[dim]).collect();
        let (x, order): (_, Dims) = match &self[x].op {
            Op::Permute(first) => (self[x].operands[0], order.iter().map(|&dim| first[dim]).collect()),
            _ => (x, order.into()),
        };
        if order.is_sorted() { Ok(x) } else { self.view(Op::Permute(order), x, &shape) }
    }

    /// `x` with two dimensions swapped.
    pub fn transpose(&mut self, x: Value, first: usize, second: usize) -> Result<Value> {
        let mut order: Dims = (0..self[x].rank()).collect();
        order.swap(self.dim("transpose", x, first)?, self.dim("transpose", x, second)?);
        self.permute(x, &order)
    }

    /// `x`, repeated along its dimensions of one element and along new leading ones.
    pub fn broadcast(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        Check("broadcast")
            .shape(broadcast_shapes(self.shape(x), shape).is_some_and(|both| both == shape), || {
                format!("shape {:?} does not broadcast to {shape:?}", self.shape(x))
            })?;
        let x = self.with_rank(x, shape.len())?;
        self.view(Op::Broadcast, x, shape)
    }

    /// The part of `x` that `slices` name, one for each dimension.
    pub fn slice(&mut self, x: Value, slices: &[Slice]) -> Result<Value> {
        let shape = self.sliced_shape("slice", x, slices)?;
        self.view(Op::Slice(slices.into()), x, &shape)
    }

    /// The part of `x` that `slice` names along `dim`.
    pub fn narrow(&mut self, x: Value, dim: usize, slice: impl Into<Slice>) -> Result<Value> {
        let mut slices: Vec<Slice> = self.shape(x).iter().map(|&len| (0..len).into()).collect();
        slices[self.dim("narrow", x, dim)?] = slice.into();
        self.slice(x, &slices)
    }

    /// `x`, with `part` in place of what `slices` name. Only the part is written, if nothing else needs `x` and its memory
    /// is the graph's or was [donated](crate::Input::Donated).
    pub fn assign(&mut self, x: Value, slices: &[Slice], part: Value) -> Result<Value> {
        let dtype = self.common_dtype(Check("assign"), &[x, part])?;
        let part = self.sliced_shape("assign", x, slices).and_then(|shape| self.broadcast(part, &shape))?;
        let shape = self[x].shape.clone();
        if self[part].shape == shape {
            Ok(part)
        } else {
            self.add(Op::Assign(slices.into()), &[x, part], &shape, dtype)
        }
    }

    /// `parts`, one after another along `dim`.
    pub fn concat(&mut self, parts: &[Value], dim: usize) -> Result<Value> {
        let check = Check("concat");
        check.argument(!parts.is_empty(), || "there are no parts".into())?;
        let (dtype, mut shape) = (self.common_dtype(check, parts)?, self[parts[0]].shape.clone());
        shape[self.dim("concat", parts[0], dim)?] = 0;
        for &part in parts {
            let own = self.shape(part);
            let fits = own.len() == shape.len() && (0..own.len()).all(|at| at == dim || own[at] == shape[at]);
            check.shape(fits, || {
                format!("shapes {:?} and {own:?} differ outside dimension {dim}", self.shape(parts[0]))
            })?;
            shape[dim] = shape[dim].saturating_add(own[dim]);
        }
        if let [only] = parts { Ok(*only) } else { self.add(Op::Concat(dim), parts, &shape, dtype) }
    }

    /// `x`, with leading dimensions of one element up to `rank`.
    pub(crate) fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        if self[x].rank() >= rank {
            return Ok(x);
        }
        let shape: Dims = (self[x].rank()..rank).map(|_| 1).chain(self.shape(x).iter().copied()).collect();
        self.reshape(x, &shape)
    }

    pub(super) fn dim(&self, op: &'static str, x: Value, dim: usize) -> Result<usize> {
        Check(op).dim(dim.try_into().unwrap_or(isize::MAX), self.shape(x))
    }

    fn sliced_shape(&self, op: &'static str, x: Value, slices: &[Slice]) -> Result<Dims> {
        let fits = |(slice, &len): (&Slice, &usize)| {
            slice.step > 0
                && (slice.len == 0
                    || slice.start.saturating_add(slice.step.saturating_mul(slice.len - 1)) < len)
        };
        let shape = self.shape(x);
        Check(op).shape(slices.len() == shape.len() && slices.iter().zip(shape).all(fits), || {
            format!("{slices:?} is out of range for shape {shape:?}")
        })?;
        Ok(slices.iter().map(|slice| slice.len).collect())
    }

    fn view(&mut self, op: Op, x: Value, shape: &[usize]) -> Result<Value> {
        match self[x].op {
            _ if self.shape(x) == shape && !matches!(op, Op::Permute(_)) => Ok(x),
            Op::Constant(value) => self.full(shape, value, self.dtype(x)),
            _ => self.add(op, &[x], shape, self.dtype(x)),
        }
    }
}
