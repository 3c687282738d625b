//! kiln as one of Burn's fusers. It takes long blocks of operations, and runs each through `kiln-graph`.

mod block;
mod explain;
mod segment;
mod translate;

use std::sync::{Arc, OnceLock};

use block::Block;
use burn::backend::{
    fusion::{FuserProperties, FuserStatus, OperationFuser},
    ir::OperationIr,
};
use burn_cubecl::{
    CubeDevice,
    fusion::{CubeFuser, CubeOptimization, OptimizationProvider, register},
};
pub use explain::explain;
use kiln::{Error, Result};

/// The most operations in a block for a GPU. Nothing fuses across the end of one, and nothing in one starts before it ends.
const GPU_OPERATIONS: usize = 1024;

/// The same for the CPU. There a block should end when the user's thread waits for a result: until then, that thread polls
/// Burn's full queue, on one of the kernels' cores.
const CPU_OPERATIONS: usize = 16_384;

/// The score of each operation, which is past any that Burn's own fusers give.
const SCORE: u64 = 1 << 32;

/// Makes Burn's CubeCL devices run on kiln's kernels, in inference and in training. What kiln cannot take stays with Burn.
///
/// It is an error if one of those devices has run a tensor operation already. A second call does nothing.
///
/// ```
/// use burn::{nn::LinearConfig, tensor::{Device, Tensor, activation::relu}};
///
/// kiln_burn::install()?;
/// let device = Device::cpu();
/// let (layer, x) = (LinearConfig::new(8, 4).init(&device), Tensor::<2>::ones([2, 8], &device));
/// let (_y, explanation) = kiln_burn::explain(&device, || relu(layer.forward(x)))?;
/// assert_eq!(explanation.count("matmul"), 1);
/// # Ok::<(), kiln_burn::Error>(())
/// ```
pub fn install() -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    let refusal = |error| Error::Argument { op: "install", reason: format!("{error}") };
    OUTCOME.get_or_init(|| register(Provider).map_err(refusal)).clone()
}

struct Provider;

impl OptimizationProvider for Provider {
    type Operation = Block;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        CubeFuser::new(Fuser { device: device.clone(), operations: Vec::new(), is_closed: false })
    }
}

/// Burn clones it whenever it tries to join two blocks.
#[derive(Clone)]
struct Fuser {
    device: CubeDevice,
    operations: Vec<Arc<OperationIr>>,
    is_closed: bool,
}

impl OperationFuser<CubeOptimization> for Fuser {
    fn fuse(&mut self, operation: &OperationIr) {
        // Other fusers may know what to do with these.
        let is_foreign = matches!(operation, OperationIr::Custom(_))
            || operation
                .inputs()
                .chain(operation.outputs())
                .any(|tensor| matches!(tensor.dtype, burn::tensor::DType::QFloat(_)));
        if !self.is_closed && !is_foreign {
            self.operations.push(Arc::new(operation.clone()));
        }
        self.is_closed |= is_foreign
            || self.operations.len()
                == if matches!(self.device, CubeDevice::Cpu(_)) { CPU_OPERATIONS } else { GPU_OPERATIONS };
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(Block { device: self.device.clone(), operations: self.operations.clone() })
    }

    fn reset(&mut self) {
        (self.operations, self.is_closed) = (Vec::new(), false);
    }

    fn status(&self) -> FuserStatus {
        if self.is_closed { FuserStatus::Closed } else { FuserStatus::Open }
    }

    fn properties(&self) -> FuserProperties {
        FuserProperties { score: SCORE * self.len() as u64, ready: !self.is_empty() }
    }

    fn len(&self) -> usize {
        self.operations.len()
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}
