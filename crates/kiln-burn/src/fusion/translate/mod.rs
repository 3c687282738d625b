//! Burn's operations as nodes of a graph, with the meaning that they have on its `flex` backend.
//!
//! Burn takes its activations, norms and linear layers apart before a fuser sees them, so they have no case here.

mod arrange;
mod attention;
mod images;
mod numeric;

use burn::backend::ir::{BinaryOpIr, OperationIr, ScalarOpIr, TensorIr};
use kiln::{Error, Result, ops::Binary};
use kiln_graph::Value;

use super::segment::Segment;

/// The refusal of what kiln has no kernel for.
fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::Argument { op: "kiln", reason: format!("it has no kernel for {what}") })
}

impl Segment<'_> {
    pub(super) fn translate(&mut self, operation: &OperationIr) -> Result<()> {
        let value = match operation {
            OperationIr::BaseFloat(op) | OperationIr::BaseInt(op) | OperationIr::BaseBool(op) => {
                self.base(op)?
            }
            OperationIr::NumericFloat(_, op) | OperationIr::NumericInt(_, op) => {
                match self.with_indices(op) {
                    Some(defined) => return defined,
                    None => self.numeric(op)?,
                }
            }
            OperationIr::Float(_, op) => self.float(op)?,
            OperationIr::Int(op) => self.int(op)?,
            OperationIr::Bool(op) => self.bool(op)?,
            OperationIr::Module(op) => return self.module(op),
            _ => return lacks("this operation"),
        };
        operation.outputs().try_for_each(|out| self.define([(out, value)]))
    }

    fn values<const N: usize>(&mut self, tensors: [&TensorIr; N]) -> Result<[Value; N]> {
        let mut values = [self.value(tensors[0])?; N];
        for (value, tensor) in values.iter_mut().zip(tensors).skip(1) {
            *value = self.value(tensor)?;
        }
        Ok(values)
    }

    fn binary(&mut self, function: Binary, op: &BinaryOpIr) -> Result<Value> {
        let [a, b] = self.values([&op.lhs, &op.rhs])?;
        self.graph.binary(function, a, b)
    }

    fn binary_scalar(&mut self, function: Binary, op: &ScalarOpIr) -> Result<Value> {
        self.with_scalar(op).and_then(|[a, b]| self.graph.binary(function, a, b))
    }

    fn with_scalar(&mut self, op: &ScalarOpIr) -> Result<[Value; 2]> {
        let a = self.value(&op.lhs)?;
        Ok([a, self.graph.scalar(self.scalar(&op.rhs), self.graph.dtype(a))?])
    }
}
