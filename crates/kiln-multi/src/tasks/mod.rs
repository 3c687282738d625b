//! Graphs of tasks. [`order`] sorts one, [`plan`] places it, and [`run`] carries that out.

mod order;
mod plan;
mod run;
mod slot;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kiln::{Error, Result, Session, Tensor};
use kiln_launch::{Check, Cost};

use crate::{DeviceGroup, speed::Speeds};

const CHECK: Check = Check("graph");

type Work<'a> = Box<dyn FnOnce(&Session, &[Tensor]) -> Result<Tensor> + Send + 'a>;

/// A task of one [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    graph: u64,
    index: usize,
}

impl TaskId {
    /// Its number in errors: a graph counts its inputs and tasks together, from 0.
    pub fn number(self) -> usize {
        self.index
    }
}

/// A function that makes one tensor, on whichever device it is given.
pub struct Task<'a> {
    work: Work<'a>,
    node: Node,
}

/// All that is known of a task before it runs.
#[derive(Default)]
struct Node {
    inputs: Vec<TaskId>,
    /// The tasks that it waits for, and does not read.
    after: Vec<TaskId>,
    cost: Option<Cost>,
    priority: i32,
    device: Option<usize>,
    is_kept: bool,
    /// Its result, if it is an input of the graph.
    given: Option<Tensor>,
}

impl Node {
    fn needs(&self) -> impl Iterator<Item = TaskId> {
        self.inputs.iter().chain(&self.after).copied()
    }
}

impl<'a> Task<'a> {
    /// `work` gets a session, and the results of `inputs` on that. Others may read those too, so it must not write them.
    pub fn new(
        inputs: impl IntoIterator<Item = TaskId>,
        work: impl FnOnce(&Session, &[Tensor]) -> Result<Tensor> + Send + 'a,
    ) -> Self {
        Self { work: Box::new(work), node: Node { inputs: inputs.into_iter().collect(), ..Node::default() } }
    }

    /// Says how much work it is. Otherwise it counts as one pass over its inputs.
    pub fn cost(mut self, cost: Cost) -> Self {
        self.node.cost = Some(cost);
        self
    }

    /// A higher priority than the default of 0 goes first, and so does all that it needs.
    pub fn priority(mut self, priority: i32) -> Self {
        self.node.priority = priority;
        self
    }

    /// Runs it on `device`, however slow that is.
    pub fn on(mut self, device: usize) -> Self {
        self.node.device = Some(device);
        self
    }

    /// Keeps its result for [`Results::get`]. Otherwise one that tasks read is freed after the last of them.
    pub fn keep(mut self) -> Self {
        self.node.is_kept = true;
        self
    }
}

/// Tasks, and what they wait for. [`DeviceGroup::run`] runs them.
pub struct Graph<'a> {
    id: u64,
    nodes: Vec<Node>,
    works: Vec<Work<'a>>,
    orders: Vec<[TaskId; 2]>,
}

impl Default for Graph<'_> {
    fn default() -> Self {
        static GRAPHS: AtomicU64 = AtomicU64::new(0);
        Self { id: GRAPHS.fetch_add(1, Relaxed), nodes: Vec::new(), works: Vec::new(), orders: Vec::new() }
    }
}

impl<'a> Graph<'a> {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor that is on one of the group's devices already.
    pub fn input(&mut self, tensor: &Tensor) -> TaskId {
        let (node, tensor) =
            (Node { given: Some(tensor.clone()), priority: i32::MAX, ..Node::default() }, tensor.clone());
        self.add(Task { work: Box::new(|_, _| Ok(tensor)), node })
    }

    /// Adds a task.
    pub fn add(&mut self, task: Task<'a>) -> TaskId {
        self.nodes.push(task.node);
        self.works.push(task.work);
        TaskId { graph: self.id, index: self.nodes.len() - 1 }
    }

    /// Starts `then` only once the device has finished `first`, and fails it if that failed.
    pub fn order(&mut self, first: TaskId, then: TaskId) {
        self.orders.push([first, then]);
    }
}

/// What the tasks of a graph gave.
#[derive(Debug)]
pub struct Results {
    graph: u64,
    /// None for one that was freed.
    values: Vec<Result<Option<Tensor>>>,
    devices: Vec<usize>,
}

impl Results {
    /// The result of `task`, on the device that ran it; or [`Error::Task`], with the task where the failure showed.
    pub fn get(&self, task: TaskId) -> Result<Tensor> {
        let index = known(self.graph, task)?;
        let freed = || Error::Argument {
            op: CHECK.0,
            reason: format!("the result of task {index} was freed after its last reader; use `Task::keep`"),
        };
        let tensor = self.values[index].clone()?.ok_or_else(freed)?;
        tensor.wait().map_err(|cause| blame(index, cause)).map(|()| tensor)
    }

    /// The device that `task` was placed on.
    pub fn device(&self, task: TaskId) -> Result<usize> {
        known(self.graph, task).map(|index| self.devices[index])
    }
}

impl DeviceGroup {
    /// Runs `graph`, and waits for it. Each task goes where it would finish first, by the devices'
    /// [`figures`](Self::figures), what they have to do already, and the copies that it would need.
    ///
    /// A graph with a cycle is refused before any of it runs. A task that fails or panics fails only those that need it.
    pub fn run(&self, graph: Graph) -> Result<Results> {
        let Graph { id, mut nodes, works, orders } = graph;
        for [first, then] in orders {
            nodes[known(id, then)?].after.push(first);
        }
        for node in &mut nodes {
            node.needs().try_for_each(|need| known(id, need).map(drop))?;
            if let Some(tensor) = &node.given {
                node.device = Some(self.home(CHECK.0, "input", tensor)?);
            }
            node.device.map(|device| self.member(device)).transpose()?;
        }
        let order = order::sorted(&nodes)?;
        let speeds = Speeds::of(self, nodes.iter().any(|node| node.device.is_none()))?;
        let plan = plan::place(self, &nodes, &order, &speeds);
        Ok(Results { graph: id, values: run::run(self, &plan, &nodes, works)?, devices: plan.devices })
    }
}

fn known(graph: u64, task: TaskId) -> Result<usize> {
    CHECK.argument(task.graph == graph, || format!("task {} belongs to another graph", task.index))?;
    Ok(task.index)
}

fn blame(task: usize, cause: Error) -> Error {
    Error::Task { task, cause: Box::new(cause) }
}
