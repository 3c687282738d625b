//! Adding nodes to a graph. Each is checked as it is added, so that an adapter learns at once what kiln cannot take.

mod calls;
mod elementwise;
mod pool;
mod views;

use std::{fmt, ops::Index};

use kiln::{DType, Layout, Result, Session};
use kiln_launch::Check;

use crate::node::{Node, Op, Scalar, Value};

/// Plain operators on tensors of known shapes and types, in the order of their calls.
///
/// A method gives an error, and adds nothing that will run, if kiln cannot take its arguments on this device. No value
/// ever changes: an update in place gives a new one. Types are never promoted, so the operands of a step must agree.
#[derive(Clone)]
pub struct Graph {
    pub(crate) session: Session,
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<Value>,
}

impl Graph {
    /// An empty one, for the device of `session`.
    pub fn new(session: &Session) -> Self {
        Self { session: session.clone(), nodes: Vec::new(), inputs: Vec::new() }
    }

    /// The next input. Its tensor may have any strides.
    pub fn input(&mut self, shape: &[usize], dtype: DType) -> Result<Value> {
        let value = self.add(Op::Input, &[], shape, dtype)?;
        self.inputs.push(value);
        Ok(value)
    }

    /// A tensor that holds `value` everywhere.
    pub fn full(&mut self, shape: &[usize], value: impl Into<Scalar>, dtype: DType) -> Result<Value> {
        let value = match value.into().convert(dtype)? {
            Scalar::Float(value) => Scalar::Float(dtype.round(value)),
            integer => integer,
        };
        self.add(Op::Constant(value), &[], shape, dtype)
    }

    /// `value` as an operand of rank 0. As in PyTorch, arithmetic in a half type takes it as an f32.
    pub fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<Value> {
        self.add(Op::Constant(value.into().convert(dtype)?), &[], &[], dtype)
    }

    /// The shape of `value`.
    ///
    /// # Panics
    ///
    /// Like all methods that take a value, it may panic if that is another graph's.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self[value].shape
    }

    /// The type of `value`.
    pub fn dtype(&self, value: Value) -> DType {
        self[value].dtype
    }

    pub(crate) fn add(&mut self, op: Op, operands: &[Value], shape: &[usize], dtype: DType) -> Result<Value> {
        let device = self.session.device();
        device.storage_type(dtype)?;
        let bytes = Layout::contiguous(shape)?.numel() * dtype.size();
        Check("graph").limit(bytes, device.max_buffer_bytes, || format!("a tensor of {bytes} bytes"))?;
        self.nodes.push(Node { op, operands: operands.into(), shape: shape.into(), dtype });
        Ok(Value(self.nodes.len() - 1))
    }

    /// The type of `values`, of which there is at least one, if they agree.
    fn common_dtype(&self, check: Check, values: &[Value]) -> Result<DType> {
        let dtype = self.dtype(values[0]);
        for &value in values {
            let other = self.dtype(value);
            check.argument(other == dtype, || format!("its operands are {dtype} and {other}; cast one"))?;
        }
        Ok(dtype)
    }
}

#[doc(hidden)]
impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} inputs, {} nodes)", self.inputs.len(), self.nodes.len())
    }
}
