//! The operations of a block that become one graph, and the buffers that it takes from Burn and gives back.

use std::{collections::BTreeMap, mem};

use burn::backend::{
    ExecutionError,
    fusion::stream::{Context, ScalarId},
    ir::{OperationIr, ScalarIr, TensorError, TensorId, TensorIr, TensorStatus},
};
use burn_cubecl::{CubeDevice, fusion::CubeFusionHandle};
use kiln::{DType, Error, Result, Session, Tensor};
use kiln_graph::{Graph, Input, Scalar, Value};

use super::explain::Listener;
use crate::tensors::{self, TILED};

pub(super) struct Segment<'a> {
    session: &'a Session,
    device: &'a CubeDevice,
    pub context: &'a mut Context<CubeFusionHandle>,
    pub graph: Graph,
    /// The tensors that the graph knows, by their relative ids.
    known: BTreeMap<TensorId, Known>,
    /// Those of its inputs.
    inputs: Vec<TensorId>,
}

struct Known {
    value: Value,
    is_input: bool,
    /// Whether Burn has no more use for it.
    is_consumed: bool,
}

impl<'a> Segment<'a> {
    pub fn new(
        session: &'a Session,
        device: &'a CubeDevice,
        context: &'a mut Context<CubeFusionHandle>,
    ) -> Self {
        Self {
            session,
            device,
            context,
            graph: Graph::new(session),
            known: BTreeMap::new(),
            inputs: Vec::new(),
        }
    }

    /// Adds `operation`, or gives the reason that it stays with Burn.
    pub fn take(&mut self, operation: &OperationIr) -> Result<()> {
        match operation {
            OperationIr::Init(_) => {}
            OperationIr::Drop(tensor) if !self.known.contains_key(&tensor.id) => {
                self.context.handles.remove_handle(self.context.tensors[&tensor.id].id);
            }
            OperationIr::Drop(_) => {}
            _ => self.translate(operation)?,
        }
        for tensor in operation.inputs().filter(|tensor| tensor.status == TensorStatus::ReadWrite) {
            self.known.get_mut(&tensor.id).into_iter().for_each(|known| known.is_consumed = true);
        }
        Ok(())
    }

    /// Whether the graph must run before Burn's `operation`: whether that reads one of its results, or frees an input.
    pub fn must_precede(&self, operation: &OperationIr) -> bool {
        operation.inputs().any(|tensor| {
            self.known
                .get(&tensor.id)
                .is_some_and(|known| !known.is_input || tensor.status == TensorStatus::ReadWrite)
        })
    }

    /// The value of `tensor`, which becomes an input if the graph does not know it.
    pub fn value(&mut self, tensor: &TensorIr) -> Result<Value> {
        if let Some(known) = self.known.get(&tensor.id) {
            return Ok(known.value);
        }
        let global = &self.context.tensors[&tensor.id];
        let refusal = match self.context.handles.get_handle_ref(&global.id) {
            Some(handle) => handle.tiles.is_some().then_some(TILED),
            None => Some("an operand failed to be computed"),
        };
        refusal.map_or(Ok(()), |reason| Err(Error::Argument { op: "import", reason: reason.into() }))?;
        let value = self.graph.input(&global.shape, tensors::dtype(tensor.dtype)?)?;
        self.known.insert(tensor.id, Known { value, is_input: true, is_consumed: false });
        self.inputs.push(tensor.id);
        Ok(value)
    }

    /// Makes each value the result that it comes with, in that one's shape and type. If one cannot be, none is.
    pub fn define<const N: usize>(&mut self, results: [(&TensorIr, Value); N]) -> Result<()> {
        let mut values = results.map(|(_, value)| value);
        for (value, (tensor, _)) in values.iter_mut().zip(results) {
            let shaped = self.graph.reshape(*value, &self.context.tensors[&tensor.id].shape)?;
            *value = self.graph.cast(shaped, tensors::dtype(tensor.dtype)?)?;
        }
        for (value, (tensor, _)) in values.into_iter().zip(results) {
            self.known.insert(tensor.id, Known { value, is_input: false, is_consumed: false });
        }
        Ok(())
    }

    pub fn shape(&self, tensor: &TensorIr) -> Vec<usize> {
        self.context.tensors[&tensor.id].shape.to_vec()
    }

    pub fn scalar(&self, relative: &ScalarIr) -> Scalar {
        match self.context.scalars[&ScalarId { value: relative.elem() }] {
            ScalarIr::Float(value) => value.into(),
            ScalarIr::Int(value) => value.into(),
            ScalarIr::UInt(value) => {
                i64::try_from(value).map_or(Scalar::Float(value as f64), Scalar::Integer)
            }
            ScalarIr::Bool(value) => i64::from(value).into(),
        }
    }

    /// Runs the graph, and starts a new one. A result that fails carries its error to whoever reads it.
    pub fn run(&mut self, listener: &mut Listener) {
        let (graph, known) =
            (mem::replace(&mut self.graph, Graph::new(self.session)), mem::take(&mut self.known));
        let input_ids = mem::take(&mut self.inputs);
        let inputs: Vec<_> = input_ids.iter().map(|id| self.input(id, known[id].is_consumed)).collect();
        let (ids, values): (Vec<_>, Vec<_>) = known
            .iter()
            .filter(|(_, own)| !own.is_input && !own.is_consumed)
            .map(|(&id, own)| (id, own.value))
            .unzip();
        let results = self.queue(graph, inputs, &ids, values, listener);
        let (outputs, moved) = match results {
            Ok(results) => (results.outputs, results.moved),
            Err(error) => return ids.iter().for_each(|id| self.register(id, Err(error.clone()))),
        };
        let (moved_ids, moved): (Vec<_>, Vec<_>) =
            moved.into_iter().map(|(at, tensor)| (input_ids[at], tensor)).unzip();
        let tensors = [outputs, moved].concat();
        let handles = self.session.export_all(&tensors);
        for (at, ((id, tensor), handle)) in
            ids.iter().chain(&moved_ids).zip(&tensors).zip(handles).enumerate()
        {
            // A weight that failed to move stays as it was.
            if handle.is_ok() || at < ids.len() {
                let (client, device, dtype) =
                    (self.session.client(), self.device.clone(), self.context.tensors[id].dtype);
                let (strides, start) =
                    (tensors::strides(tensor).into(), tensor.layout().offset() * tensor.dtype().size());
                let handle =
                    handle.map(|handle| if start == 0 { handle } else { handle.offset_start(start as u64) });
                let whole = |handle| CubeFusionHandle {
                    client,
                    handle,
                    device,
                    dtype,
                    strides,
                    tiles: None,
                    qparams: None,
                };
                self.register(id, handle.map(whole));
            }
        }
    }

    fn queue(
        &self,
        mut graph: Graph,
        inputs: Vec<Result<Input>>,
        ids: &[TensorId],
        mut values: Vec<Value>,
        listener: &mut Listener,
    ) -> Result<kiln_graph::Results> {
        for (value, id) in values.iter_mut().zip(ids) {
            // Burn may keep a bool in a word.
            if self.context.tensors[id].dtype.size() != graph.dtype(*value).size() {
                *value = graph.cast(*value, DType::U32)?;
            }
        }
        let (plan, inputs) = (graph.plan(&values)?, inputs.into_iter().collect::<Result<Vec<_>>>()?);
        let mut results = match listener.explanation() {
            Some(explanation) => plan.run_explained(inputs, explanation),
            None => plan.run(inputs),
        }?;
        for output in &mut results.outputs {
            if !self.can_share(output)? {
                *output = self.session.cast(output, output.dtype())?;
            }
        }
        Ok(results)
    }

    /// Whether Burn can bind `view` where it starts, and it keeps little memory alive that it does not use.
    fn can_share(&self, view: &Tensor) -> Result<bool> {
        let start = (view.layout().offset() * view.dtype().size()) as u64;
        let is_bound =
            start == 0 || start.is_multiple_of(self.session.client().properties().memory.alignment);
        Ok(is_bound && 2 * view.numel() >= view.buffer()?.numel())
    }

    /// Burn's tensors never change, and it writes a buffer only through its last handle. So may kiln.
    fn input(&mut self, id: &TensorId, is_consumed: bool) -> Result<Input> {
        let global = &self.context.tensors[id];
        let status = if is_consumed { TensorStatus::ReadWrite } else { TensorStatus::ReadOnly };
        let theirs = self.context.handles.get_handle(&global.id, &status);
        let is_last = theirs.handle.can_mut();
        let tensor =
            tensors::view(self.session, &theirs.handle, global.dtype, &global.shape, &theirs.strides)?;
        Ok(match (is_consumed, is_last) {
            (true, true) => Input::Donated(tensor),
            (true, false) => Input::Shared(tensor),
            (false, _) => Input::Movable(tensor),
        })
    }

    fn register(&mut self, id: &TensorId, handle: Result<CubeFusionHandle>) {
        let (id, handles) = (self.context.tensors[id].id, &mut self.context.handles);
        match handle {
            Ok(handle) => handles.register_handle(id, handle),
            Err(error) => {
                handles.set_error(id, TensorError::new(ExecutionError::generic(format!("kiln: {error}"))))
            }
        }
    }
}
