//! What the tests, the benchmark and replay need of a linear layer's gradients.

use kiln_launch::{Args, Case, DType, Device, Draw, Listed, Result, Wanted};

use super::{
    Linear, LinearBackward,
    cases::{gated, layer, quantized, routed},
};
use crate::Quantization;

impl Listed for LinearBackward {
    const ALIASES: &[&str] = &["linear_quantized_backward", "expert_linear_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        args.optional_alias(Self::ALIASES)?;
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..Linear::from_args(args)?.backward(&args.tensor("grad")?)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let biased = || layer(dtype, dtype, &[2, 19, 72], 100).random("bias", dtype, [100]);
        let experts = |x: &[usize]| layer(dtype, dtype, x, 50).random("bias", dtype, [50]);
        let cases = [
            biased(),
            biased().attr("activation", "gelu").random("residual", dtype, [19, 1]),
            layer(dtype, DType::BF16, &[0, 8], 8),
            biased().attr("only", ["grad_bias", "grad_weight"]),
            gated(biased()).attr("activation", "silu").attr("packed", true),
            quantized(dtype, Quantization::Q4_K, &[9, 512], &[70]),
            routed(experts(&[150, 1, 72]), 4, 2),
            routed(gated(experts(&[9, 3, 40])), 5, 3).attr("activation", "gelu").attr("packed", true),
            routed(quantized(dtype, Quantization::IQ4_NL, &[20, 2, 64], &[24]), 3, 2),
        ];
        cases.map(with_grad).into()
    }

    fn long_cases() -> Vec<Case> {
        let biased = |x: &[usize]| layer(DType::F32, DType::F32, x, 2).random("bias", DType::F32, [2]);
        let long = [biased(&[100_003, 3]), routed(biased(&[100_003, 1, 3]), 2, 1)];
        // This one is unpacked in two slabs.
        let wide = quantized(DType::F32, Quantization::Q8_0, &[2, 96], &[1 << 17]);
        long.into_iter().chain([wide]).map(|case| with_grad(case).constant(&["x", "grad"])).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(layer(dtype, dtype, &[draw.size(17..=40), 32 * draw.size(1..=2)], 32))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let dense = layer(DType::F32, DType::F32, &[512, 576], 1536);
        let cases = [
            dense.clone().random("bias", DType::F32, [1536]),
            dense.attr("only", ["grad_x"]),
            quantized(DType::F32, Quantization::Q4_K, &[512, 1024], &[1536]),
            routed(layer(DType::F32, DType::F32, &[512, 1, 512], 256), 64, 8),
        ];
        cases.map(with_grad).into()
    }
}

fn with_grad(case: Case) -> Case {
    let (x, weight) = (&case.inputs[0], &case.inputs[1].shape);
    let experts = case.inputs.iter().find(|input| input.name == "experts");
    let rows = experts.map_or(&x.shape[..x.shape.len() - 1], |experts| &experts.shape);
    let (dtype, shape) = (x.dtype, [rows, &[weight[weight.len() - 2]]].concat());
    case.random("grad", dtype, shape)
}
