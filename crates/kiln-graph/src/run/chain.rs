//! A chain of elementwise nodes and views as one expression: a kernel of its own, a reduction's operand, or an epilogue.
//!
//! A view of a member becomes the same view of each tensor below it. An epilogue is computed in the shape of its product,
//! so the views between that and the chain's end are undone on the other tensors, and taken of the result. Where strides
//! allow none of that, the member in the way is stored first. Each member is rounded to its own type, as it would be if stored.

use kiln::{
    DType, Result, Tensor,
    ops::{Binary, Cast, Expr, Map, Reduce, Unary},
};

use super::{Run, Slot, layout::memory_order};
use crate::node::{Dims, Node, Op, Value, inverse, is_narrow_float};

/// The most views that one expression looks through. A member is computed again for each way that leads to it.
const MAX_MOVES: usize = 128;

/// One view on the way from a tensor to the shape that the expression has.
#[derive(Clone, Copy, PartialEq)]
enum Move {
    Take(Value),
    Undo(Value),
}

/// A list of moves, by the number of its first in [`Lowering::moves`].
type Path = Option<usize>;

/// The member that must be stored before the chain can be an expression.
struct Blocked(Value);

struct Lowering<'a> {
    run: &'a Run<'a>,
    end: Value,
    product: Option<Value>,
    /// The shape that the expression has, before its dimensions are put in `order`.
    shape: &'a [usize],
    order: Option<&'a [usize]>,
    moves: Vec<(Move, Path)>,
    done: Vec<(Value, Path, Expr)>,
    members: Vec<Value>,
    tensors: usize,
}

impl Run<'_> {
    /// Queues the chain that ends in `end`, into `out` if there is one.
    pub(super) fn chain(&mut self, end: Value, out: Option<&Tensor>) -> Result<Slot> {
        let node = &self.plan.graph[end];
        // With constants alone, an expression would not know its operands' type.
        if let Some(&first) = node.operands.first()
            && node.operands.iter().all(|&operand| matches!(self.plan.graph[operand].op, Op::Constant(_)))
        {
            self.slot(first)?;
        }
        loop {
            let is_stored = |operand: &Value| {
                self.slots[operand.0].is_some() || matches!(self.plan.graph[*operand].op, Op::Constant(_))
            };
            let unstored = node.operands.iter().copied().find(|operand| !is_stored(operand));
            let blocked = match self.try_chain(end, out) {
                Ok(Ok(slot)) => return Ok(slot),
                Err(Blocked(member)) => member,
                // The operator may take fewer tensors or steps on this device.
                Ok(Err(refusal)) => unstored.ok_or(refusal)?,
            };
            self.slot(blocked)?;
        }
    }

    fn try_chain(&mut self, end: Value, out: Option<&Tensor>) -> Result<Result<Slot>, Blocked> {
        let (plan, graph) = (self.plan, &self.plan.graph);
        let (node, first) = (&graph[end], graph[end].operands[0]);
        let product = plan.roles[end.0].product.filter(|product| self.slots[product.0].is_none());
        if let Some(product) = product {
            let users = std::iter::successors(Some(product), |&member| {
                plan.roles[member.0].user.filter(|_| member != end)
            });
            let views: Vec<_> = users.filter(|&member| graph[member].op.is_whole_view()).collect();
            let mut lowering = Lowering::new(self, end, Some(product), graph.shape(product), None);
            let path = views.iter().fold(None, |path, &view| lowering.push(Move::Undo(view), path));
            let (expr, members) = (lowering.last(path)?, lowering.members);
            return Ok(self.product(product, Some(expr), &members).and_then(|result| {
                let slot = views.iter().try_fold(Slot::from(result), |slot, &view| self.view(view, slot))?;
                out.map_or(Ok(()), |out| self.copy(&slot.tensor, Some(out), &[]).map(drop)).map(|()| slot)
            }));
        }
        if let Op::Reduce(reduction, dims) = &node.op {
            let mut lowering = Lowering::new(self, end, None, graph.shape(first), None);
            let expr = lowering.lower(first, None)?;
            if lowering.tensors == 0 {
                return Err(Blocked(first));
            }
            let members = [lowering.members, vec![end]].concat();
            let reduce = Reduce::new(*reduction, expr, dims.iter().map(|&dim| dim as isize));
            return Ok(self
                .queue(&reduce.keep_dims(true).correction(0.0).dtype(node.dtype), None, &members)
                .map(Slot::from));
        }
        let order = match out {
            Some(out) => memory_order(out),
            None => {
                plan.roles[end.0].memory_order.clone().or_else(|| self.operands_order(end, &mut Vec::new()))
            }
        };
        if let (Op::Cast, Some(slot)) = (&node.op, &self.slots[first.0]) {
            let cast = Cast::new(&slot.tensor, node.dtype);
            let out = out.cloned().map_or_else(|| self.result(end, order), Ok);
            return Ok(out.and_then(|out| self.queue(&cast, Some(&out), &[end])).map(Slot::from));
        }
        let mut lowering = Lowering::new(self, end, None, &node.shape, order.as_deref());
        let (expr, members) = (lowering.last(None)?, lowering.members);
        let in_order =
            |tensor: &Tensor| order.as_ref().map_or(Ok(tensor.clone()), |order| tensor.permute(order));
        Ok(out.cloned().map_or_else(|| self.result(end, order.clone()), Ok).and_then(|out| {
            let rows = in_order(&out)?;
            self.queue(&Map::like(expr, &rows), Some(&rows), &members).map(|_| out.into())
        }))
    }

    /// The order in memory of the first whole tensor below `value` that is not row-major. A result that has it too is
    /// computed in long runs, and stays channels-last between two convolutions.
    fn operands_order(&self, value: Value, seen: &mut Vec<Value>) -> Option<Dims> {
        let graph = &self.plan.graph;
        graph[value].operands.iter().find_map(|&operand| {
            let node = &graph[operand];
            if node.shape != graph[value].shape || seen.contains(&operand) {
                return None;
            }
            seen.push(operand);
            match (&self.slots[operand.0], &node.op) {
                (Some(slot), _) => memory_order(&slot.tensor),
                (None, op) if op.is_elementwise() => self.operands_order(operand, seen),
                (None, Op::Permute(_) | Op::Reshape) => {
                    let source = &self.slots[node.operands[0].0].as_ref()?.tensor;
                    memory_order(&take(source, node, &graph[node.operands[0]]).ok()?)
                }
                _ => None,
            }
        })
    }
}

impl<'a> Lowering<'a> {
    fn new(
        run: &'a Run,
        end: Value,
        product: Option<Value>,
        shape: &'a [usize],
        order: Option<&'a [usize]>,
    ) -> Self {
        Self {
            run,
            end,
            product,
            shape,
            order,
            moves: Vec::new(),
            done: Vec::new(),
            members: Vec::new(),
            tensors: 0,
        }
    }

    fn push(&mut self, first: Move, rest: Path) -> Path {
        match (first, rest.map(|at| self.moves[at])) {
            (Move::Take(view), Some((Move::Undo(undone), rest))) if view == undone => rest,
            _ => {
                self.moves.push((first, rest));
                Some(self.moves.len() - 1)
            }
        }
    }

    /// The expression of the chain's end, which its store rounds or converts.
    fn last(&mut self, path: Path) -> Result<Expr, Blocked> {
        self.apply(self.end, path)
    }

    /// That of `value`, seen through `path`.
    fn lower(&mut self, value: Value, path: Path) -> Result<Expr, Blocked> {
        if let Some((.., expr)) = self.done.iter().find(|done| (done.0, done.1) == (value, path)) {
            return Ok(expr.clone());
        }
        let node = &self.run.plan.graph[value];
        let rounded = |expr: Expr| if node.dtype.size() == 2 { expr.round_to(node.dtype) } else { expr };
        let expr = match (&self.run.slots[value.0], &node.op) {
            (None, Op::Constant(scalar)) => scalar.expr(),
            (Some(slot), _) => self.leaf(&slot.tensor, path)?,
            _ if Some(value) == self.product && path.is_none() => {
                self.members.push(value);
                rounded(Expr::product())
            }
            (_, op) if op.is_whole_view() && self.moves.len() < MAX_MOVES => {
                let path = self.push(Move::Take(value), path);
                self.lower(node.operands[0], path)?
            }
            (_, Op::Cast) if node.dtype == DType::F32 => self.apply(value, path)?.round_to(node.dtype),
            (_, Op::Cast) if node.dtype == DType::Bool => self.apply(value, path)?.ne(0),
            (_, op) if op.is_elementwise() => rounded(self.apply(value, path)?),
            _ => return Err(Blocked(value)),
        };
        self.done.push((value, path, expr.clone()));
        Ok(expr)
    }

    /// The function of the elementwise node `value`, with no rounding.
    fn apply(&mut self, value: Value, path: Path) -> Result<Expr, Blocked> {
        let graph = &self.run.plan.graph;
        let (node, mut operand) = (&graph[value], |at: usize| self.lower(graph[value].operands[at], path));
        let (first, is_logical) = (operand(0)?, graph.dtype(node.operands[0]) == DType::Bool);
        let expr = match node.op {
            // An expression takes a constant bool for an integer, whose bits these would work on.
            Op::Unary(Unary::BitwiseNot) if is_logical => first.eq(0),
            Op::Binary(Binary::BitwiseAnd) if is_logical => first.minimum(operand(1)?),
            Op::Binary(Binary::BitwiseOr) if is_logical => first.maximum(operand(1)?),
            Op::Binary(Binary::BitwiseXor) if is_logical => first.ne(operand(1)?),
            Op::Binary(Binary::Pow) if is_square(&graph[node.operands[1]].op, node) => &first * &first,
            Op::Unary(function) => first.unary(function),
            Op::Binary(function) => first.binary(function, operand(1)?),
            Op::Select => first.select(operand(1)?, operand(2)?),
            _ => first,
        };
        if !self.members.contains(&value) {
            self.members.push(value);
        }
        Ok(expr)
    }

    fn leaf(&mut self, tensor: &Tensor, mut path: Path) -> Result<Expr, Blocked> {
        let (graph, mut tensor) = (&self.run.plan.graph, tensor.clone());
        while let Some((step, rest)) = path.map(|at| self.moves[at]) {
            let (Move::Take(view) | Move::Undo(view)) = step;
            let (node, source) = (&graph[view], &graph[graph[view].operands[0]]);
            tensor = match step {
                Move::Take(_) => take(&tensor, node, source).map_err(|_| Blocked(view))?,
                Move::Undo(_) => {
                    undo(&tensor, node, source).map_err(|_| Blocked(self.product.unwrap_or(view)))?
                }
            };
            path = rest;
        }
        let whole = tensor.broadcast_to(self.shape).expect("a chain's tensors broadcast to its end");
        self.tensors += 1;
        Ok(match self.order {
            Some(order) => whole.permute(order).expect("it is an order of the chain's dimensions"),
            None => whole,
        }
        .into())
    }
}

fn is_square(exponent: &Op, power: &Node) -> bool {
    matches!(exponent, Op::Constant(two) if two.to_f64() == 2.0) && is_narrow_float(power.dtype)
}

/// The `view` of a tensor that broadcasts to its `source`.
fn take(tensor: &Tensor, view: &Node, source: &Node) -> Result<Tensor> {
    match &view.op {
        Op::Permute(order) => tensor.broadcast_to(&source.shape)?.permute(order),
        Op::Reshape => tensor.broadcast_to(&source.shape)?.reshape(&view.shape),
        _ => tensor.broadcast_to(&view.shape),
    }
}

/// The reverse, for a view that repeats nothing.
fn undo(tensor: &Tensor, view: &Node, source: &Node) -> Result<Tensor> {
    match &view.op {
        Op::Permute(order) => tensor.broadcast_to(&view.shape)?.permute(inverse(order)),
        _ => tensor.broadcast_to(&view.shape)?.reshape(&source.shape),
    }
}
