//! Deciding which nodes share a kernel, and how long each result is kept.
//!
//! A *step* is a node whose result is stored. The nodes that only it needs may be its *members*, and are then computed in
//! its kernel. The nodes are visited from the last to the first, so that all the users of each are placed before it is.

use std::fmt;

use kiln::{
    DType, Result,
    ops::{Binary, Unary},
};
use kiln_launch::Check;

use crate::{
    Graph,
    node::{Dims, Node, Op, Value, is_narrow_float},
    rewrite::rewrite,
};

/// The most members of a step, and the most tensors that they read. Both leave room under an expression's limits.
const MAX_MEMBERS: usize = 64;
const MAX_TENSORS: usize = 9;

/// Up to so many elements, a further launch costs more than computing a function again wherever it is broadcast.
const FEW_ELEMENTS: usize = 4096;

/// A graph that is ready to run, any number of times. Making one compiles nothing.
#[derive(Clone)]
pub struct Plan {
    pub(crate) graph: Graph,
    pub(crate) outputs: Vec<Value>,
    /// The nodes that are needed, each after its operands.
    pub(crate) order: Vec<Value>,
    pub(crate) roles: Vec<Role>,
    /// For each node that is the result of a rewrite, the names of its pieces.
    pub(crate) pieces: Vec<Vec<&'static str>>,
    /// Each node, after the place in `order` of the last step that needs it. They are sorted by that.
    pub(crate) releases: Vec<(usize, Value)>,
}

#[derive(Clone, Default)]
pub(crate) struct Role {
    /// The step that it is a member of.
    pub step: Option<Value>,
    /// A node that uses it.
    pub user: Option<Value>,
    /// For the last node of a chain, the matmul or convolution whose epilogue that is.
    pub product: Option<Value>,
    /// A convolution whose weight it is.
    pub conv: Option<Value>,
    /// The order of its dimensions in memory that spares a later reshape a copy.
    pub memory_order: Option<Dims>,
    /// The place in the order of the last step that needs it.
    pub last_use: usize,
}

/// Who needs a node.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    None,
    /// Only the chain that ends in this node.
    Chain(Value),
    /// Only this concatenation, and once.
    Part(Value),
    Stored,
}

/// What is known of a chain so far.
#[derive(Clone, Copy, Default)]
struct Chain {
    members: usize,
    tensors: usize,
    /// An expression has one type for all its integers, and one for all its floats.
    integers: Option<DType>,
    has_f64: Option<bool>,
    divides_integers: bool,
}

impl Chain {
    /// It with `node` as a further member, if that changes no type that a step is computed in.
    fn with(mut self, graph: &Graph, node: &Node) -> Option<Self> {
        for dtype in node.operands.iter().map(|&operand| graph.dtype(operand)).chain([node.dtype]) {
            let agrees = match dtype {
                DType::Bool => true,
                _ if dtype.is_float() => {
                    *self.has_f64.get_or_insert(dtype == DType::F64) == (dtype == DType::F64)
                }
                _ => *self.integers.get_or_insert(dtype) == dtype,
            };
            agrees.then_some(())?;
        }
        self.divides_integers |=
            matches!(node.op, Op::Binary(function) if function.is_division() && !node.dtype.is_float());
        self.members += 1;
        Some(self).filter(|chain| chain.members <= MAX_MEMBERS)
    }
}

impl Graph {
    /// The plan that computes `outputs`, with all that can be fused.
    pub fn plan(self, outputs: &[Value]) -> Result<Plan> {
        Plan::new(self, outputs, true)
    }

    /// One that runs each node by itself, as it was added. It is for checking the other.
    pub fn plan_unfused(self, outputs: &[Value]) -> Result<Plan> {
        Plan::new(self, outputs, false)
    }
}

impl Plan {
    fn new(mut graph: Graph, outputs: &[Value], fuses: bool) -> Result<Self> {
        let are_known = outputs.iter().all(|output| output.0 < graph.nodes.len());
        Check("plan").argument(are_known, || "an output belongs to another graph".into())?;
        let (order, pieces) = rewrite(&mut graph, outputs, fuses);
        let count = graph.nodes.len();
        let mut planner = Planner {
            graph: &graph,
            fuses,
            roles: vec![Role::default(); count],
            demands: vec![Demand::None; count],
            chains: vec![None; count],
            readers: vec![None; count],
            places: vec![0; count],
        };
        for output in outputs {
            (planner.demands[output.0], planner.roles[output.0].last_use) = (Demand::Stored, usize::MAX);
        }
        order.iter().enumerate().rev().for_each(|(place, &value)| planner.place(value, place));
        let roles = planner.roles;
        let mut releases: Vec<_> = order.iter().map(|&value| (roles[value.0].last_use, value)).collect();
        releases.sort_unstable_by_key(|&(place, _)| place);
        Ok(Self { graph, outputs: outputs.into(), order, roles, pieces, releases })
    }
}

struct Planner<'a> {
    graph: &'a Graph,
    fuses: bool,
    roles: Vec<Role>,
    demands: Vec<Demand>,
    /// For the last node of each chain that can take members.
    chains: Vec<Option<Chain>>,
    /// For each node, the end of the chain that last read it.
    readers: Vec<Option<Value>>,
    /// For each node, the place in the order at which it is computed.
    places: Vec<usize>,
}

impl Planner<'_> {
    fn place(&mut self, value: Value, place: usize) {
        let graph = self.graph;
        let node = &graph[value];
        let demand = self.demands[value.0];
        let (step, end) = match demand {
            Demand::Chain(end) if self.join(value, end) => (Some(end), end),
            Demand::Part(concat) if node.op.is_elementwise() => (Some(concat), value),
            // A constant is stored only for a user that is no chain.
            Demand::Chain(end) | Demand::Part(end) if matches!(node.op, Op::Constant(_)) => (Some(end), end),
            _ => (None, value),
        };
        self.places[value.0] = step.map_or(place, |step| self.places[step.0]);
        self.roles[value.0].step = step;
        let takes_chain =
            node.op.is_elementwise() || matches!(node.op, Op::Reduce(..)) && is_narrow_float(node.dtype);
        if end == value && takes_chain && self.fuses && keeps_its_type(graph, node) {
            self.chains[value.0] = Chain::default().with(self.graph, node);
        }
        for &operand in &node.operands {
            let wanted = match node.op {
                Op::Concat(_) if self.fuses => Demand::Part(value),
                _ if takes_chain || step.is_some() && node.op.is_whole_view() => Demand::Chain(end),
                _ => Demand::Stored,
            };
            self.demand(operand, wanted);
            let role = &mut self.roles[operand.0];
            (role.user, role.last_use) = (Some(value), role.last_use.max(self.places[value.0]));
        }
        if let Op::Conv(_) = node.op {
            self.roles[node.operands[1].0].conv = Some(value);
        }
        if let Op::Permute(order) = &node.op
            && order.last() == Some(&(node.rank() - 1))
            && self.roles[value.0].user.is_some_and(|user| {
                matches!(self.graph[user].op, Op::Reshape) && self.graph[user].rank() < node.rank()
            })
        {
            let source = |own: &Value| matches!(graph[*own].op, Op::Reshape).then(|| graph[*own].operands[0]);
            let sources = std::iter::successors(Some(node.operands[0]), source);
            for alike in sources.filter(|&own| graph[own].shape == graph[node.operands[0]].shape) {
                self.roles[alike.0].memory_order = Some(order.clone());
            }
        }
    }

    fn demand(&mut self, value: Value, wanted: Demand) {
        let (known, is_constant) = (self.demands[value.0], matches!(self.graph[value].op, Op::Constant(_)));
        if let Demand::Chain(end) = wanted
            && let Some(chain) = &mut self.chains[end.0]
        {
            chain.tensors += usize::from(self.readers[value.0].replace(end) != Some(end) && !is_constant);
        }
        self.demands[value.0] = match known {
            Demand::None => wanted,
            Demand::Chain(_) if known == wanted => wanted,
            Demand::Chain(_) | Demand::Part(_) if is_constant && wanted != Demand::Stored => known,
            _ => Demand::Stored,
        };
    }

    /// Makes `value` a member of the chain that ends in `end`, if it can be one.
    fn join(&mut self, value: Value, end: Value) -> bool {
        let (graph, Some(chain)) = (self.graph, self.chains[end.0]) else { return false };
        let (node, last) = (&graph[value], &graph[end]);
        let is_reduced = matches!(last.op, Op::Reduce(..));
        let elements = if is_reduced { graph[last.operands[0]].numel() } else { last.numel() };
        if node.op.is_product() {
            let is_plain =
                is_narrow_float(node.dtype) && chain.has_f64 != Some(true) && !chain.divides_integers;
            let is_free = !is_reduced && self.roles[end.0].product.is_none();
            let fits = is_plain && is_free && (node.dtype, node.numel()) == (last.dtype, elements);
            self.roles[end.0].product = self.roles[end.0].product.or(fits.then_some(value));
            return fits;
        }
        let is_wanted = node.op.is_whole_view()
            || node.op.is_elementwise()
                && keeps_its_type(graph, node)
                && (node.numel() == elements || elements <= FEW_ELEMENTS || is_cheap(&node.op));
        let is_new = |&&operand: &&Value| {
            self.readers[operand.0] != Some(end) && !matches!(graph[operand].op, Op::Constant(_))
        };
        let tensors = node.operands.iter().filter(is_new).count();
        let longer =
            chain.with(graph, node).filter(|_| is_wanted && chain.tensors + tensors <= MAX_TENSORS + 1);
        self.chains[end.0] =
            longer.map(|chain| Chain { tensors: chain.tensors - 1, ..chain }).or(Some(chain));
        longer.is_some()
    }
}

/// Whether an expression computes `node` as its own type would. An integer or an f64 gets that type from a tensor, and
/// an i8 never wraps.
fn keeps_its_type(graph: &Graph, node: &Node) -> bool {
    let mut variables =
        node.operands.iter().filter(|&&operand| !matches!(graph[operand].op, Op::Constant(_)));
    match node.dtype {
        DType::I8 => false,
        DType::Bool => variables.next().is_some(),
        dtype => is_narrow_float(dtype) || variables.any(|&operand| graph.dtype(operand) == dtype),
    }
}

/// Whether it takes about one instruction.
fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(function) => matches!(function, Unary::Neg | Unary::Abs | Unary::Relu | Unary::BitwiseNot),
        Op::Binary(function) => {
            !function.is_division() && !matches!(function, Binary::Div | Binary::Pow | Binary::Atan2)
        }
        _ => true,
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} inputs, {} outputs)", self.graph.inputs.len(), self.outputs.len())
    }
}
