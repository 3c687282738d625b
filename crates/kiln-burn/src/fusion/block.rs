//! A block of Burn's operations, as graphs with Burn's own kernels between them.

use std::sync::Arc;

use burn::backend::{fusion::stream::Context, ir::OperationIr};
use burn_cubecl::{
    CubeDevice,
    fusion::{CubeFusionHandle, FallbackOperation, FusedOperation},
};

use super::{explain::Listener, segment::Segment};
use crate::tensors::session_on;

/// Its operations are *relative*: Burn gives their tensors, sizes, scalars and ranges anew at each run. So it makes its
/// graphs anew too, and a change of any of those needs nothing special.
pub(super) struct Block {
    pub device: CubeDevice,
    pub operations: Vec<Arc<OperationIr>>,
}

impl FusedOperation for Block {
    const NAME: &'static str = "kiln";
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn run(
        &mut self,
        context: &mut Context<CubeFusionHandle>,
        fallback: &dyn Fn(usize) -> Box<dyn FallbackOperation>,
    ) {
        let mut listener = Listener::of(&self.device);
        let session = match session_on(&self.device) {
            Ok(session) => session,
            Err(refusal) => {
                for (at, operation) in self.operations.iter().enumerate() {
                    listener.leave(operation, &refusal);
                    fallback(at).run(context);
                }
                return;
            }
        };
        let mut segment = Segment::new(&session, &self.device, context);
        for (at, operation) in self.operations.iter().enumerate() {
            if let Err(refusal) = segment.take(operation) {
                listener.leave(operation, &refusal);
                if segment.must_precede(operation) {
                    segment.run(&mut listener);
                }
                fallback(at).run(segment.context);
            }
        }
        segment.run(&mut listener);
    }

    fn to_state(&self) -> Self::State {
        self.operations.iter().map(|operation| OperationIr::clone(operation)).collect()
    }

    fn from_state(device: &CubeDevice, state: Self::State) -> Self {
        Self { device: device.clone(), operations: state.into_iter().map(Arc::new).collect() }
    }
}
