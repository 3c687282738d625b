//! Running a plan's steps. Each queues a call of kiln's, or takes a view.

mod chain;
mod input;
mod layout;
mod product;

use std::rc::Rc;

pub use input::{Frozen, Input, freeze};
use kiln::{
    DynOp, Error, Outputs, Result, Session, Tensor,
    ops::{Cast, Concat, LayerNorm, Map, RmsNorm, Softmax},
};
use kiln_launch::Check;
use layout::{arranged, memory_order, sliced};

use crate::{
    Explanation, Plan,
    node::{Dims, Op, Placement, Slice, Value},
};

/// The most parts of one [`Concat`].
const MAX_PARTS: usize = 32;

impl Plan {
    /// Queues its calls on `inputs`, which are in the order of [`Graph::input`](crate::Graph::input), and gives its outputs.
    ///
    /// Those may have any strides, and may be views of each other or of an input. Reading one waits for it, and reports any failure.
    pub fn run(&self, inputs: impl IntoIterator<Item = impl Into<Input>>) -> Result<Vec<Tensor>> {
        Run::new(self, inputs.into_iter().map(Into::into).collect(), None)?.finish()
    }

    /// The same, and adds those calls to `explanation`.
    pub fn run_explained(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
        explanation: &mut Explanation,
    ) -> Result<Vec<Tensor>> {
        Run::new(self, inputs.into_iter().map(Into::into).collect(), Some(explanation))?.finish()
    }
}

/// Whose memory a tensor is in. All views of one buffer share it.
enum Owner {
    Graph,
    Caller,
    Frozen(Frozen),
}

#[derive(Clone)]
struct Slot {
    tensor: Tensor,
    owner: Rc<Owner>,
    /// The further results of a call.
    further: Vec<Tensor>,
}

impl From<Tensor> for Slot {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, owner: Rc::new(Owner::Graph), further: Vec::new() }
    }
}

struct Run<'a> {
    plan: &'a Plan,
    session: &'a Session,
    slots: Vec<Option<Box<Slot>>>,
    /// The place in the plan's order.
    place: usize,
    explanation: Option<&'a mut Explanation>,
}

impl<'a> Run<'a> {
    fn new(plan: &'a Plan, inputs: Vec<Input>, explanation: Option<&'a mut Explanation>) -> Result<Self> {
        let (check, graph) = (Check("run"), &plan.graph);
        check.argument(inputs.len() == graph.inputs.len(), || {
            format!("the graph has {} inputs, but is given {}", graph.inputs.len(), inputs.len())
        })?;
        let mut slots = vec![None; graph.nodes.len()];
        for (number, (input, &value)) in inputs.into_iter().zip(&graph.inputs).enumerate() {
            let (tensor, shape, dtype) = (input.tensor().clone(), graph.shape(value), graph.dtype(value));
            check.argument((tensor.shape(), tensor.dtype()) == (shape, dtype), || {
                format!(
                    "input {number} is {} of {:?}, but must be {dtype} of {shape:?}",
                    tensor.dtype(),
                    tensor.shape()
                )
            })?;
            if !graph.session.owns(&tensor) {
                return Err(Error::ForeignTensor { op: check.0, argument: "inputs" });
            }
            let owner = Rc::new(match input {
                Input::Shared(_) => Owner::Caller,
                Input::Donated(_) => Owner::Graph,
                Input::Frozen(frozen) => Owner::Frozen(frozen),
            });
            slots[value.0] = Some(Box::new(Slot { tensor, owner, further: Vec::new() }));
        }
        Ok(Self { plan, session: &graph.session, slots, place: 0, explanation })
    }

    fn finish(mut self) -> Result<Vec<Tensor>> {
        let (plan, mut releases) = (self.plan, self.plan.releases.iter().peekable());
        for (place, &value) in plan.order.iter().enumerate() {
            self.place = place;
            if plan.roles[value.0].step.is_none() {
                self.slot(value)?;
            }
            // The queued calls hold their tensors, so each buffer is freed for the next result as soon as they have run.
            while let Some((_, done)) = releases.next_if(|(last, _)| *last <= place) {
                self.slots[done.0] = None;
            }
        }
        plan.outputs.iter().map(|&output| self.tensor(output)).collect()
    }

    /// The result of `value`, which is computed now if it is not stored yet.
    fn slot(&mut self, value: Value) -> Result<&Slot> {
        let slot = match self.slots[value.0].take() {
            Some(slot) => slot,
            None => Box::new(self.compute(value)?),
        };
        Ok(self.slots[value.0].insert(slot))
    }

    fn tensor(&mut self, value: Value) -> Result<Tensor> {
        self.slot(value).map(|slot| slot.tensor.clone())
    }

    fn tensors(&mut self, values: &[Value]) -> Result<Vec<Tensor>> {
        values.iter().map(|&value| self.tensor(value)).collect()
    }

    fn compute(&mut self, value: Value) -> Result<Slot> {
        let node = &self.plan.graph[value];
        if node.numel() == 0 && !matches!(node.op, Op::Call { .. }) {
            return self.session.unallocated(&node.shape, node.dtype).map(Slot::from);
        }
        let fill = |expr| Map::new(expr).shape(&node.shape).dtype(node.dtype);
        let tensor = match &node.op {
            Op::Input => unreachable!("an input is stored until its last use"),
            Op::Reshape | Op::Permute(_) | Op::Broadcast | Op::Slice(_) | Op::Result(_) => {
                let source = self.slot(node.operands[0])?.clone();
                return self.view(value, source);
            }
            Op::Constant(scalar) => self.queue(&fill(scalar.expr()), None, &[value])?,
            Op::Generate(expr) => self.queue(&fill(expr.clone()), None, &[value])?,
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Reduce(..) => {
                return self.chain(value, None);
            }
            Op::Matmul | Op::Conv(_) => self.product(value, None, &[value])?,
            Op::Assign(slices) => self.assign(value, slices)?,
            Op::Concat(dim) => self.concat(value, *dim)?,
            &Op::Softmax { dim, log } => {
                let softmax = Softmax::new(&self.tensor(node.operands[0])?, dim as isize);
                self.queue(&if log { softmax.log() } else { softmax }, None, &[value])?
            }
            &Op::Norm { centered, eps } => {
                let norm = norm(centered, eps, &self.tensors(&node.operands)?)?;
                self.queue(&norm, None, &[value])?
            }
            Op::Call { placement, make, .. } => {
                let operands = self.tensors(&node.operands)?;
                let out = match *placement {
                    Placement::New => self.preferred(value)?,
                    Placement::Like(at) => Some(self.result(value, memory_order(&operands[at]))?),
                    Placement::Update => self.may_overwrite(value).then(|| operands[0].clone()),
                };
                let results = self.queue_all(&make(&operands)?, out.as_ref(), &[value])?;
                let further = results.iter().skip(1).map(|(_, result)| result.clone()).collect();
                return Ok(Slot { further, ..results.into_first().into() });
            }
        };
        Ok(tensor.into())
    }

    /// The view that `value` is of `source`.
    fn view(&mut self, value: Value, Slot { tensor, owner, further }: Slot) -> Result<Slot> {
        let node = &self.plan.graph[value];
        let tensor = match &node.op {
            Op::Permute(order) => tensor.permute(order)?,
            Op::Broadcast => tensor.broadcast_to(&node.shape)?,
            Op::Slice(slices) => sliced(&tensor, slices)?,
            Op::Result(at) => further[*at].clone(),
            _ => match tensor.reshape(&node.shape) {
                Ok(view) => view,
                Err(_) => return Ok(self.copy(&tensor, None, &[])?.reshape(&node.shape)?.into()),
            },
        };
        Ok(Slot { tensor, owner, further: Vec::new() })
    }

    fn assign(&mut self, value: Value, slices: &[Slice]) -> Result<Tensor> {
        let operands = self.tensors(&self.plan.graph[value].operands)?;
        let whole = if self.may_overwrite(value) {
            operands[0].clone()
        } else {
            self.copy(&operands[0], Some(&self.result(value, memory_order(&operands[0]))?), &[])?
        };
        self.copy(&operands[1], Some(&sliced(&whole, slices)?), &[value])?;
        Ok(whole)
    }

    /// Parts that are chains are computed in their places.
    fn concat(&mut self, value: Value, dim: usize) -> Result<Tensor> {
        let parts = &self.plan.graph[value].operands;
        let stored: Vec<_> =
            parts.iter().filter_map(|part| Some(&self.slots[part.0].as_ref()?.tensor)).collect();
        let whole = self.result(
            value,
            stored.iter().max_by_key(|part| part.numel()).and_then(|part| memory_order(part)),
        )?;
        if stored.len() == parts.len() && parts.len() <= MAX_PARTS {
            return self.queue(&Concat::new(stored, dim as isize), Some(&whole), &[value]);
        }
        let mut start = 0;
        for &part in parts {
            let node = &self.plan.graph[part];
            let place = whole.slice(dim as isize, start..start + node.shape[dim])?;
            start += node.shape[dim];
            match node.op {
                _ if node.numel() == 0 => {}
                Op::Constant(scalar) => {
                    _ = self.queue(&Map::like(scalar.expr(), &place), Some(&place), &[value])?
                }
                _ if self.slots[part.0].is_none() => _ = self.chain(part, Some(&place))?,
                _ => _ = self.tensor(part).and_then(|part| self.copy(&part, Some(&place), &[value]))?,
            }
        }
        Ok(whole)
    }

    /// Whether `value` may be written into its first operand, which is stored.
    fn may_overwrite(&self, value: Value) -> bool {
        let operands = &self.plan.graph[value].operands;
        let is_last_use =
            self.plan.roles[operands[0].0].last_use == self.place && !operands[1..].contains(&operands[0]);
        self.slots[operands[0].0].as_ref().is_some_and(|slot| {
            let is_alone = matches!(*slot.owner, Owner::Graph) && Rc::strong_count(&slot.owner) == 1;
            is_last_use && is_alone && slot.tensor.layout().is_injective() && !slot.tensor.is_read_only()
        })
    }

    /// A tensor for the result of `value`, in the order that its users prefer, or else in `order`.
    fn result(&self, value: Value, order: Option<Dims>) -> Result<Tensor> {
        let (node, preferred) = (&self.plan.graph[value], &self.plan.roles[value.0].memory_order);
        arranged(
            self.session,
            &node.shape,
            node.dtype,
            preferred.as_ref().or(order.as_ref()).map(|order| &order[..]),
        )
    }

    /// The same, if its users prefer an order.
    fn preferred(&self, value: Value) -> Result<Option<Tensor>> {
        self.plan.roles[value.0].memory_order.as_ref().map(|_| self.result(value, None)).transpose()
    }

    fn copy(&mut self, tensor: &Tensor, out: Option<&Tensor>, nodes: &[Value]) -> Result<Tensor> {
        self.queue(&Cast::new(tensor, tensor.dtype()), out, nodes)
    }

    /// Queues `op`, which stands for `nodes`, and gives its first result.
    fn queue(&mut self, op: &impl DynOp, out: Option<&Tensor>, nodes: &[Value]) -> Result<Tensor> {
        self.queue_all(op, out, nodes).map(Outputs::into_first)
    }

    fn queue_all(&mut self, op: &impl DynOp, out: Option<&Tensor>, nodes: &[Value]) -> Result<Outputs> {
        let results = self.session.run_all(op, out.as_slice())?;
        if let Some(explanation) = &mut self.explanation {
            let names = nodes.iter().flat_map(|&value| {
                let pieces = &self.plan.pieces[value.0];
                pieces.iter().copied().chain(self.plan.graph[value].op.name().filter(|_| pieces.is_empty()))
            });
            explanation.record(op.op_name(), names.collect());
        }
        Ok(results)
    }
}

/// The operator of [`Op::Norm`].
pub(crate) fn norm(centered: bool, eps: f32, operands: &[Tensor]) -> Result<Box<dyn DynOp>> {
    let (x, weight, bias) = (&operands[0], operands.get(1), operands.get(2));
    Ok(match centered {
        true => Box::new(LayerNorm::new(x, eps).weight(weight).bias(bias)),
        false => Box::new(RmsNorm::new(x, eps).weight(weight)),
    })
}
