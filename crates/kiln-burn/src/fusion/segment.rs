//! The operations of a block that become one graph, and the buffers that it takes from Burn and gives back.

use std::{collections::HashMap, mem};

use burn::backend::{
    ExecutionError,
    fusion::stream::{Context, ScalarId},
    ir::{OperationIr, ScalarIr, TensorError, TensorId, TensorIr, TensorStatus},
};
use burn_cubecl::{CubeDevice, fusion::CubeFusionHandle};
use foldhash::fast::FixedState;
use kiln::{DType, Error, Result, Session, Tensor, cubecl::server::Handle};
use kiln_graph::{Graph, Input, Plan, Scalar, Value};

use super::explain::Listener;
use crate::tensors::{self, TILED};

pub(super) struct Segment<'a> {
    session: &'a Session,
    device: &'a CubeDevice,
    pub context: &'a mut Context<CubeFusionHandle>,
    pub graph: Graph,
    /// The tensors that the graph knows, by their relative ids.
    known: HashMap<TensorId, Known, FixedState>,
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
            known: HashMap::default(),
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
        let inputs: Vec<_> =
            mem::take(&mut self.inputs).into_iter().map(|id| (id, known[&id].is_consumed)).collect();
        let wanted = known.iter().filter(|(_, own)| !own.is_input && !own.is_consumed);
        let mut outputs: Vec<_> = wanted.map(|(&id, own)| (id, own.value)).collect();
        outputs.sort_unstable_by_key(|&(id, _)| id);
        match self.queue(graph, &inputs, &outputs, listener) {
            Ok(tensors) => {
                for (((id, _), tensor), handle) in
                    outputs.iter().zip(&tensors).zip(self.session.export_all(&tensors))
                {
                    self.register(id, handle.map(|handle| (tensor, handle)));
                }
            }
            Err(error) => outputs.iter().for_each(|(id, _)| self.register(id, Err(error.clone()))),
        }
    }

    fn queue(
        &mut self,
        mut graph: Graph,
        inputs: &[(TensorId, bool)],
        outputs: &[(TensorId, Value)],
        listener: &mut Listener,
    ) -> Result<Vec<Tensor>> {
        // Burn may keep a bool in a word.
        let stored = |&(id, value): &(TensorId, Value)| match self.context.tensors[&id].dtype.size()
            == graph.dtype(value).size()
        {
            true => Ok(value),
            false => graph.cast(value, DType::U32),
        };
        let values = outputs.iter().map(stored).collect::<Result<Vec<_>>>()?;
        let plan = graph.plan(&values)?;
        let inputs = inputs
            .iter()
            .enumerate()
            .map(|(number, (id, is_consumed))| self.input(&plan, number, id, *is_consumed));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = match listener.explanation() {
            Some(explanation) => plan.run_explained(inputs, explanation),
            None => plan.run(inputs),
        };
        outputs?.into_iter().map(|output| self.shareable(output)).collect()
    }

    /// `view`, or a copy if Burn cannot bind it where it starts, or if it would keep much more memory alive than it uses.
    fn shareable(&self, view: Tensor) -> Result<Tensor> {
        let start = first_byte(&view);
        let is_bound =
            start == 0 || start.is_multiple_of(self.session.client().properties().memory.alignment);
        if is_bound && 2 * view.numel() >= view.buffer()?.numel() {
            Ok(view)
        } else {
            self.session.cast(&view, view.dtype())
        }
    }

    /// Burn's tensors never change, and it writes a buffer only through its last handle. So may kiln.
    fn input(&mut self, plan: &Plan, number: usize, id: &TensorId, is_consumed: bool) -> Result<Input> {
        let global = &self.context.tensors[id];
        let theirs = self
            .context
            .handles
            .get_handle_ref(&global.id)
            .expect("an input has a handle until its graph runs");
        let is_last = theirs.handle.can_mut();
        let tensor =
            tensors::view(self.session, &theirs.handle, global.dtype, &global.shape, &theirs.strides)?;
        if is_consumed {
            self.context.handles.remove_handle(global.id);
            return Ok(if is_last { Input::Donated(tensor) } else { Input::Shared(tensor) });
        }
        let Some(moved) = is_last.then(|| plan.rearrange(number, &tensor, true)).transpose()?.flatten()
        else {
            return Ok(Input::Shared(tensor));
        };
        self.register(id, moved.export().map(|handle| (&moved, handle)));
        Ok(Input::Shared(moved))
    }

    fn register(&mut self, id: &TensorId, result: Result<(&Tensor, Handle)>) {
        let (TensorIr { id, dtype, .. }, handles) = (&self.context.tensors[id], &mut self.context.handles);
        match result {
            Ok((tensor, whole)) => {
                let (client, device, strides) =
                    (self.session.client(), self.device.clone(), tensors::strides(tensor).into());
                let handle =
                    if first_byte(tensor) == 0 { whole } else { whole.offset_start(first_byte(tensor)) };
                let theirs = CubeFusionHandle {
                    client,
                    handle,
                    device,
                    dtype: *dtype,
                    strides,
                    tiles: None,
                    qparams: None,
                };
                handles.register_handle(*id, theirs);
            }
            Err(error) => {
                handles.set_error(*id, TensorError::new(ExecutionError::generic(format!("kiln: {error}"))))
            }
        }
    }
}

fn first_byte(tensor: &Tensor) -> u64 {
    (tensor.layout().offset() * tensor.dtype().size()) as u64
}
