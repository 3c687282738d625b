//! The type of a model's activations.

use anyhow::{Result, ensure};
use kiln::{
    DType, DeviceKind,
    kernel::kiln_launch::{Gpu, MmaInput},
};

use crate::Model;

impl Model {
    /// The type for its [`Arithmetic`](crate::Arithmetic): the `wanted` one, or else the device's default.
    ///
    /// That is `f32` on a CPU and on a software GPU. On other GPUs it is `bf16` if tensor cores take that with `f32` sums and the
    /// weights are not `f16`, and else `f16`. For a half type on a GPU, this rounds the layers' float weights to that type, as
    /// tensor cores need.
    pub fn choose_dtype(&mut self, wanted: Option<DType>) -> Result<DType> {
        let gpu = match self.session.device().kind {
            DeviceKind::Gpu(gpu) => Some(gpu),
            _ => None,
        };
        let own = wanted.or_else(|| self.half_type(gpu?)).unwrap_or(DType::F32);
        let place = DType::FLOATS.iter().position(|&float| float == own);
        ensure!(place.is_some(), "activations cannot be {own}; choose f32, f16 or bf16");
        // The ranks' GPUs may differ.
        let dtype =
            DType::FLOATS[self.broadcast(place.into_iter().map(|place| place as u32).collect())?[0] as usize];
        if gpu.is_some() && dtype != DType::F32 {
            self.layers.iter_mut().try_for_each(|layer| layer.cast(dtype))?;
        }
        Ok(dtype)
    }

    fn half_type(&self, gpu: Gpu) -> Option<DType> {
        let is_f16 = self.layers.first().is_some_and(|layer| layer.output.weight.dtype() == Some(DType::F16));
        let dtype = if gpu.fragment(MmaInput::BF16).is_some() && !is_f16 { DType::BF16 } else { DType::F16 };
        (!gpu.is_software && self.session.device().storage_type(dtype).is_ok()).then_some(dtype)
    }
}
