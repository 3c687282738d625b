//! Burn's CubeCL backend, with fusion and without.

use burn::backend::{Backend, Cube, tensor::FloatTensor};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use kiln::Result;

use crate::{
    extension::{Kiln, Operand, Outcome},
    layer::Layer,
    tensors,
};

/// A backend whose tensors are, or become, buffers of CubeCL's.
pub trait Buffers: Backend {
    fn resolve(operand: Operand<Self>) -> Result<Option<CubeTensor>>;

    fn adopt(tensor: CubeTensor) -> FloatTensor<Self>;

    /// [`Layer::run`].
    fn run(layer: Layer, inputs: [Operand<Self>; 4], grad: Operand<Self>) -> Result<Vec<FloatTensor<Self>>> {
        let inputs: Vec<_> =
            inputs.into_iter().filter_map(|input| Self::resolve(input).transpose()).collect::<Result<_>>()?;
        Ok(tensors::run(layer, &inputs, Self::resolve(grad)?.as_ref())?
            .into_iter()
            .map(Self::adopt)
            .collect())
    }

    fn forward(layer: Layer, inputs: [Operand<Self>; 4]) -> Result<FloatTensor<Self>> {
        Self::run(layer, inputs, Operand::Absent).map(|mut results| results.swap_remove(0))
    }
}

impl Kiln for Cube {
    fn kiln(
        layer: Layer,
        x: FloatTensor<Self>,
        a: Operand<Self>,
        b: Operand<Self>,
        c: Operand<Self>,
    ) -> Outcome<Self> {
        Self::forward(layer, [Operand::Float(x), a, b, c]).into()
    }
}

impl Buffers for CubeBackend {
    fn resolve(operand: Operand<Self>) -> Result<Option<CubeTensor>> {
        Ok(match operand {
            Operand::Absent => None,
            Operand::Float(tensor) | Operand::Int(tensor) | Operand::Bool(tensor) => Some(tensor),
        })
    }

    fn adopt(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

/// A call is not deferred, as Burn's own are: that way it can return its error. Nothing could fuse with it anyway.
#[cfg(feature = "fusion")]
mod fused {
    use burn::backend::{
        StreamId, TensorMetadata,
        fusion::{Fusion, NoOp, get_client},
        ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput},
    };

    use kiln::{Error, Result};

    use super::{Buffers, CubeBackend, CubeTensor, FloatTensor, Operand};

    impl Buffers for Fusion<CubeBackend> {
        fn resolve(operand: Operand<Self>) -> Result<Option<CubeTensor>> {
            let resolved = match operand {
                Operand::Absent => return Ok(None),
                Operand::Float(tensor) => tensor.client.clone().resolve_tensor_float::<CubeBackend>(tensor),
                Operand::Int(tensor) => tensor.client.clone().resolve_tensor_int::<CubeBackend>(tensor),
                Operand::Bool(tensor) => tensor.client.clone().resolve_tensor_bool::<CubeBackend>(tensor),
            };
            resolved.map(Some).map_err(|error| Error::Device { op: "burn", reason: error.to_string() })
        }

        fn adopt(tensor: CubeTensor) -> FloatTensor<Self> {
            let client = get_client::<CubeBackend>(&tensor.device);
            let made = InitOperationIr::create(tensor.shape(), tensor.dtype, || {
                client.register_tensor_handle(CubeBackend::float_tensor_handle(tensor))
            });
            client.register(StreamId::current(), OperationIr::Init(made), NoOp::<CubeBackend>::new()).output()
        }
    }
}
