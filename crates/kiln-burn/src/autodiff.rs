//! The node in Burn's graph. It keeps only the inputs, and kiln's backward kernels work from those.

use burn::backend::{
    Autodiff,
    autodiff::{
        NodeId,
        checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
        grads::Gradients,
        ops::{Backward, Ops, OpsKind},
    },
    tensor::FloatTensor,
};
use kiln::{Error, Result};

use crate::{
    backends::Buffers,
    extension::{Kiln, Operand, Outcome},
    layer::Layer,
};

/// The most inputs that have a gradient.
const PARENTS: usize = 3;

#[derive(Debug)]
struct Node(Layer);

#[derive(Clone, Debug)]
enum Kept<B: Buffers> {
    /// A parent, which Burn may drop and compute again.
    Checkpoint(NodeId),
    Constant(Operand<B>),
}

impl<B: Buffers> Backward<B, PARENTS> for Node {
    type State = [Kept<B>; 4];

    fn backward(
        self,
        ops: Ops<Self::State, PARENTS>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let inputs = ops.state.map(|kept| match kept {
            Kept::Checkpoint(id) => Operand::Float(checkpointer.retrieve_node_output(id)),
            Kept::Constant(operand) => operand,
        });
        let results = B::run(self.0, inputs, Operand::Float(grads.consume::<B>(&ops.node)))
            .unwrap_or_else(|error| panic!("kiln's backward pass failed: {error}"));
        for (parent, grad) in ops.parents.into_iter().zip(results) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad);
            }
        }
    }
}

impl<B: Buffers, C: CheckpointStrategy> Kiln for Autodiff<B, C> {
    fn kiln(
        layer: Layer,
        x: FloatTensor<Self>,
        a: Operand<Self>,
        b: Operand<Self>,
        c: Operand<Self>,
    ) -> Outcome<Self> {
        track(layer, x.clone(), [Operand::Float(x), a, b, c]).into()
    }
}

fn track<B: Buffers, C: CheckpointStrategy>(
    layer: Layer,
    first: FloatTensor<Autodiff<B, C>>,
    inputs: [Operand<Autodiff<B, C>>; 4],
) -> Result<FloatTensor<Autodiff<B, C>>> {
    let (op, names, with_gradient) = layer.signature();
    let float = |at: usize| if let Operand::Float(tensor) = &inputs[at] { Some(tensor) } else { None };
    if let Some(at) =
        (with_gradient..names.len()).find(|&at| float(at).is_some_and(|tensor| tensor.is_tracked()))
    {
        let reason = format!("`{}` needs a gradient, but gets none; detach it", names[at]);
        return Err(Error::Argument { op, reason });
    }
    let inner = |at: usize| match &inputs[at] {
        Operand::Absent => Operand::<B>::Absent,
        Operand::Float(tensor) => Operand::Float(tensor.primitive().clone()),
        Operand::Int(tensor) => Operand::Int(tensor.clone()),
        Operand::Bool(tensor) => Operand::Bool(tensor.clone()),
    };
    let result = B::forward(layer.clone(), std::array::from_fn(inner))?;

    // A place with no parent repeats the first, and no gradient comes for it.
    let parent = |at: usize| float(at).filter(|_| at < with_gradient);
    let parents: [_; PARENTS] = std::array::from_fn(|at| parent(at).unwrap_or(&first).node());
    Ok(match Backward::<B, PARENTS>::prepare::<C>(Node(layer), parents).compute_bound().stateful() {
        OpsKind::UnTracked(node) => node.finish(result),
        OpsKind::Tracked(mut node) => {
            let kept = std::array::from_fn(|at| match parent(at) {
                Some(tensor) => Kept::Checkpoint(node.checkpoint(tensor)),
                None => Kept::Constant(inner(at)),
            });
            node.finish(kept, result)
        }
    })
}
