//! The weight of a linear layer, as it is or laid out for the device.

use kiln_array::Cast;
use kiln_launch::{Check, DeviceKind, Result, Tensor};

use crate::product::Right;

/// The [outputs, inputs] weight of a [`Linear`](crate::Linear): a tensor, or a packed copy of one.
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
    /// On a CPU that order is [panel, input, lane], where a panel is one vector of outputs: each
    /// core then reads one unbroken stream, and sums nothing across lanes. On a GPU it is row-major.
    pub fn pack(weight: &Tensor) -> Result<Self> {
        let check = Check("pack_weight");
        check.float("weight", weight)?;
        let [outputs, inputs] = check.dims("weight", weight, ["outputs", "inputs"])?;
        let (context, dtype) = (weight.context(), weight.dtype());
        let copy = |from: &Tensor, to: &Tensor| context.run(&Cast::new(from, dtype), Some(to), None);
        if let DeviceKind::Gpu { .. } = context.device().kind {
            return Ok(Self::from(&copy(weight, &context.empty(weight.shape(), dtype)?)?));
        }
        let lanes = context.device().lanes();
        let (whole, rest) = (outputs / lanes, outputs % lanes);
        let panels = context.empty(&[outputs.div_ceil(lanes), inputs, lanes], dtype)?;
        let rows = weight.slice(0, 0..whole * lanes)?.reshape([whole, lanes, inputs])?;
        copy(&rows.transpose(1, 2)?, &panels.slice(0, 0..whole)?)?;
        if rest > 0 {
            // The lanes past the last output stay unspecified; their sums are never stored.
            let rows = weight.slice(0, whole * lanes..outputs)?.reshape([1, rest, inputs])?;
            copy(&rows.transpose(1, 2)?, &panels.slice(0, whole..whole + 1)?.slice(2, 0..rest)?)?;
        }
        Ok(Self { tensor: panels, packed_outputs: Some(outputs) })
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The weight as the right operand of a product: [inputs, outputs].
    pub(crate) fn right(&self, check: Check) -> Result<Right> {
        match self.packed_outputs {
            Some(columns) => Ok(Right::Panels { panels: self.tensor.clone(), columns }),
            None => {
                check.dims("weight", &self.tensor, ["outputs", "inputs"])?;
                Ok(Right::Matrices(self.tensor.transpose(0, 1)?))
            }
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
