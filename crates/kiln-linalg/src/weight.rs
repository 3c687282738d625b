//! The weight of a linear layer, as it is or laid out for the device.

use kiln_array::Cast;
use kiln_launch::{Check, DeviceKind, Result, Tensor};

use crate::product::Right;

/// The weight of a [`Linear`](crate::Linear): a tensor, or a packed copy of one. It is
/// [outputs, inputs], or for a gated layer [2, outputs, inputs].
#[derive(Clone, Debug)]
pub struct Weight {
    tensor: Tensor,
    /// The number of outputs, if `tensor` holds panels.
    packed_outputs: Option<usize>,
}

impl Weight {
    /// A copy of `weight`, of the same type, in the order that its device reads fastest. Make it
    /// once for a weight that is used many times.
    ///
    /// On a CPU that order is [panel, part, input, lane], where a panel is one vector of outputs:
    /// each core then reads one unbroken stream, and sums nothing across lanes. On a GPU it is
    /// row-major.
    pub fn pack(weight: &Tensor) -> Result<Self> {
        let check = Check("pack_weight");
        check.float("weight", weight)?;
        let [parts, outputs, inputs] = dims(check, weight)?;
        let (context, dtype) = (weight.context(), weight.dtype());
        let copy = |from: &Tensor, to: &Tensor| context.run(&Cast::new(from, dtype), Some(to), None);
        if let DeviceKind::Gpu(_) = context.device().kind {
            return Ok(Self::from(&copy(weight, &context.empty(weight.shape(), dtype)?)?));
        }
        let lanes = context.device().lanes();
        let panels = context.empty(&[outputs.div_ceil(lanes), parts, inputs, lanes], dtype)?;
        let whole = outputs / lanes;
        // The lanes past the last output stay unspecified; their sums are never stored.
        for (range, width) in [(0..whole, lanes), (whole..panels.shape()[0], outputs % lanes)] {
            let first = range.start * lanes;
            let rows = weight.slice(-2, first..first + range.len() * width)?;
            let rows = rows.reshape([parts, range.len(), width, inputs])?.transpose(0, 1)?;
            copy(&rows.transpose(2, 3)?, &panels.slice(0, range)?.slice(3, 0..width)?)?;
        }
        Ok(Self { tensor: panels, packed_outputs: Some(outputs) })
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The weight as the right operand of a product, and its number of parts.
    pub(crate) fn right(&self, check: Check) -> Result<(Right, usize)> {
        match self.packed_outputs {
            Some(columns) => {
                Ok((Right::Panels { panels: self.tensor.clone(), columns }, self.tensor.shape()[1]))
            }
            None => {
                let [parts, ..] = dims(check, &self.tensor)?;
                Ok((Right::Matrices(self.tensor.transpose(-2, -1)?), parts))
            }
        }
    }
}

/// The parts, outputs and inputs of a weight.
fn dims(check: Check, weight: &Tensor) -> Result<[usize; 3]> {
    match *weight.shape() {
        [2, outputs, inputs] => Ok([2, outputs, inputs]),
        _ => {
            check.dims("weight", weight, ["outputs", "inputs"]).map(|[outputs, inputs]| [1, outputs, inputs])
        }
    }
}

impl From<&Tensor> for Weight {
    fn from(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), packed_outputs: None }
    }
}

impl From<&Weight> for Weight {
    fn from(weight: &Weight) -> Self {
        weight.clone()
    }
}
