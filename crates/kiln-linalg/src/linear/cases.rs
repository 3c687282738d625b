//! What the tests, the benchmark and replay need of a linear layer.

use kiln_launch::{Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, Result};

use super::Linear;
use crate::{
    Quantization, Weight,
    gemm::{Kernel, Norm},
};

impl Listed for Linear {
    const VARIANTS: &[&str] = Kernel::FOR_FLOATS;
    const UNREACHED: &[(&str, &str)] = Kernel::UNREACHED;
    const ALIASES: &[&str] = &["linear_quantized", "expert_linear"];

    fn from_args(args: &mut Args) -> Result<Self> {
        args.optional_alias(Self::ALIASES)?;
        let (x, packed) = (args.tensor("x")?, args.optional_attr("packed")?.unwrap_or(false));
        let experts = args.optional_tensor("experts");
        let is_stack = experts.is_some();
        let (weight, unpacked) = match Weight::from_block_args(Check(Self::NAME), args, is_stack)? {
            Some(weight) => (weight, None),
            None if packed => {
                args.tensor("weight").and_then(|rows| Ok((Weight::packed(&rows, is_stack)?, Some(rows))))?
            }
            None => (Weight::plain(&args.tensor("weight")?, is_stack), None),
        };
        let norm = match args.optional_tensor("norm_weight") {
            Some(weight) => Some(Norm { weight, eps: args.attr("eps")? }),
            None => None,
        };
        Ok(Self {
            x,
            experts,
            norm,
            then: crate::then_from_args(args)?,
            gated: args.optional_attr("gated")?.unwrap_or(false),
            weight,
            unpacked,
            bias: args.optional_tensor("bias"),
            residual: args.optional_tensor("residual"),
            activation: args.optional_attr("activation")?.unwrap_or_default(),
            precision: args.optional_attr("precision")?.unwrap_or_default(),
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases = Vec::new();
        for packed in [false, true] {
            let narrow = |rows| layer(DType::F32, dtype, &[rows, 576], 192);
            let fused = |rows| {
                let case = layer(dtype, dtype, &[2, rows, 72], 100).random("bias", dtype, [100]);
                case.random("residual", dtype, [2, rows, 100]).attr("activation", "gelu")
            };
            let empty = layer(dtype, dtype, &[2, 0], 5).random("bias", DType::F32, [5]);
            let all = [
                narrow(1),
                gated(normed(narrow(1), dtype)),
                normed(narrow(70), dtype),
                gated(fused(3)),
                fused(19),
                gated(fused(40)),
                empty,
            ];
            cases.extend(all.map(|case| case.attr("packed", packed)));
        }
        cases.push(gated(normed(layer(dtype, dtype, &[70, 200], 72), dtype)));
        cases.push(
            layer(dtype, dtype, &[136, 520], 40).random("bias", DType::F32, [40]).attr("activation", "relu"),
        );
        for (rows, inputs) in [(1, 520), (40, 72)] {
            let case = layer(dtype, dtype, &[rows, inputs], 40).random("x0", dtype, [rows, 40]).random(
                "x1",
                DType::F32,
                [rows, 1],
            );
            cases.push(case.attr("then", "product tanh x0 mul x1 add 0.25 maximum"));
        }
        if dtype == DType::F32 {
            // TF32 holds these exactly.
            let whole = Case::new().filled("x", dtype, [20, 12], Fill::Below(2048));
            cases.push(
                whole.filled("weight", dtype, [24, 12], Fill::Below(2048)).attr("precision", "reduced"),
            );
        }
        // With one input, the weight runs along its outputs.
        cases.push(layer(dtype, dtype, &[3, 1], 40));
        cases.extend(quantized_cases(dtype));
        cases.extend(expert_cases(dtype));
        let extremes = vec![f64::NAN, -100.0, -20.625, -1.0, 0.0, 0.5, 45.0, 100.0];
        cases.extend(ACTIVATIONS.map(|activation| {
            Case::new()
                .filled("x", dtype, [8, 1], Fill::Values(extremes.clone()))
                .filled("weight", dtype, [1, 1], Fill::Values(vec![1.0]))
                .attr("activation", activation)
        }));
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = |rows| layer(DType::F32, DType::F32, &[rows, 100_003], 3).constant(&["x", "weight"]);
        let quantized = quantized(DType::F32, Quantization::Q8_0, &[2, 1 << 17], &[3]).constant(&["x"]);
        vec![long(1).attr("packed", true), normed(long(17), DType::F32).constant(&["norm_weight"]), quantized]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (mut shape, outputs) = (draw.shape(1..=3), draw.width());
        if draw.size(0..=3) == 3 {
            let format = draw.pick(Quantization::ALL);
            *shape.last_mut().unwrap_or(&mut 0) = draw.size(1..=3) * format.block_len();
            let case = quantized(dtype, format, &shape, &[outputs]);
            return if draw.flag() { rounded(case) } else { case };
        }
        let mut case = layer(dtype, draw.pick(DType::FLOATS), &shape, outputs);
        if draw.flag() {
            case = case.random("bias", draw.pick(DType::FLOATS), [outputs]);
        }
        if draw.flag() {
            case = normed(case, draw.pick(DType::FLOATS));
        }
        if draw.flag() {
            shape.pop();
            shape.push(outputs);
            case = case.random("residual", dtype, draw.broadcastable(&shape));
        }
        if draw.flag() {
            case = gated(case);
        }
        if draw.size(0..=3) == 3 && case.inputs[0].shape.len() == 3 {
            let (count, chosen) = (draw.size(1..=6), case.inputs[0].shape[1]);
            case = routed(case, count, chosen);
        }
        case.attr("activation", draw.pick(&ACTIVATIONS)).attr("packed", draw.flag())
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            // The layers of a 7B model, for a prompt and for decoding.
            let layers = [(4096, 4096), (4096, 12288), (4096, 11008), (11008, 4096)];
            let at = |rows| {
                layers.map(|(inputs, outputs)| layer(DType::BF16, DType::BF16, &[rows, inputs], outputs))
            };
            let decoding = [Quantization::Q8_0, Quantization::Q4_K]
                .map(|format| quantized(DType::BF16, format, &[1, 4096], &[11008]));
            let prompt = quantized(DType::BF16, Quantization::Q4_K, &[512, 4096], &[11008]);
            let further = [rounded(decoding[1].clone()), prompt];
            return [4096, 1].into_iter().flat_map(at).chain(decoding).chain(further).collect();
        }
        let mut cases = vec![
            layer(DType::F32, DType::F32, &[1, 576], 49152),
            layer(DType::F32, DType::BF16, &[1, 576], 49152).attr("packed", true),
            layer(DType::F32, DType::F32, &[512, 576], 3072),
            layer(DType::F32, DType::BF16, &[512, 576], 3072).attr("packed", true),
        ];
        let experts = |tokens| {
            routed(layer(DType::F32, DType::F32, &[tokens, 1, 1024], 512), 64, 8).attr("packed", true)
        };
        cases.extend([1, 512].map(experts));
        for &format in Quantization::ALL {
            for (rows, outputs) in [(1, 32768), (256, 2048)] {
                let case = quantized(DType::F32, format, &[rows, 2048], &[outputs]);
                cases.extend([case.clone(), rounded(case)]);
            }
        }
        cases
    }
}

/// `layer`, whose `x` is [tokens, 1 or chosen, inputs], with `count` experts. The last of several gets no token.
pub(super) fn routed(mut layer: Case, count: usize, chosen: usize) -> Case {
    let stacked = layer.inputs.iter_mut().filter(|input| ["weight", "blocks", "bias"].contains(&input.name));
    stacked.for_each(|input| input.shape.insert(0, count));
    let tokens = layer.inputs[0].shape[0];
    layer.filled("experts", DType::I32, [tokens, chosen], Fill::Below((count - 1).max(1)))
}

fn expert_cases(dtype: DType) -> Vec<Case> {
    let fused = |tokens| {
        let case =
            layer(dtype, dtype, &[tokens, 1, 72], 40).random("bias", dtype, [40]).attr("activation", "silu");
        let case = gated(normed(case, dtype)).random("residual", dtype, [tokens, 2, 40]);
        routed(case.random("x0", DType::F32, [tokens, 2, 1]).attr("then", "product x0 mul"), 5, 2)
    };
    let mut cases = vec![fused(1), fused(5).attr("packed", true), fused(170).attr("packed", true)];
    cases.push(routed(layer(dtype, dtype, &[300, 3, 40], 24), 3, 3));
    let format = if dtype == DType::F32 { Quantization::Q4_K } else { Quantization::MXFP4 };
    for tokens in [1, 7, 90] {
        let mut case = quantized(dtype, format, &[tokens, 1, 256], &[4 * 2, 20]).attr("gated", true);
        case.inputs[1].shape[0] = 2;
        let case = routed(case, 4, 2);
        cases.extend((dtype == DType::F32).then(|| rounded(case.clone())).into_iter().chain([case]));
    }
    cases
}

fn quantized_cases(dtype: DType) -> Vec<Case> {
    let fused = |format, rows| {
        let case = quantized(dtype, format, &[2, rows, 512], &[2, 40]).random("bias", dtype, [2, 40]);
        case.random("residual", dtype, [2, rows, 40]).attr("activation", "silu").attr("gated", true)
    };
    let mut cases = vec![fused(Quantization::Q4_K, 9).random("norm_weight", dtype, [512]).attr("eps", 0.01)];
    if dtype == DType::F32 {
        for &format in Quantization::ALL {
            let inputs = if format.block_len() == 32 { 608 } else { 768 };
            let both = [1, 19].map(|rows| quantized(dtype, format, &[rows, inputs], &[70]));
            cases.extend(both.clone().into_iter().chain(both.map(rounded)));
        }
        let kept = rounded(fused(Quantization::Q8_0, 110));
        cases.extend([kept, rounded(fused(Quantization::Q5_K, 3))].map(|case| {
            case.values("norm_weight", dtype, [512], &[[-2.0; 256], [0.5; 256]].concat()).attr("eps", 0.01)
        }));
    } else {
        let format = if dtype == DType::F16 { Quantization::Q6_K } else { Quantization::Q5_0 };
        cases.extend([
            quantized(dtype, format, &[70, 768], &[140]),
            quantized(dtype, format, &[3, 256], &[20]).random("norm_weight", dtype, [256]).attr("eps", 0.01),
        ]);
    }
    cases
}

/// `outputs` are all but the last dimension of the weight.
pub(super) fn quantized(dtype: DType, format: Quantization, x: &[usize], outputs: &[usize]) -> Case {
    format.case(Case::new().random("x", dtype, x), &[outputs, &x[x.len() - 1..]].concat())
}

/// `case` in reduced precision, with activations that int8 holds exactly: rounding must not hide a fault.
fn rounded(mut case: Case) -> Case {
    let value = |at: usize| {
        let (group, sign) = (at / 32, if at.is_multiple_of(3) { -1.0 } else { 1.0 });
        let number = if at % 32 == group % 32 { 127 } else { at * at % 251 % 128 };
        sign * number as f64 / f64::from(128 << (group % 3)) * f64::from(group % 7 != 5)
    };
    let x = &mut case.inputs[0];
    x.fill = Fill::Values((0..x.shape.iter().product()).map(value).collect());
    case.attr("precision", "reduced")
}

const ACTIVATIONS: [&str; 5] = ["copy", "relu", "silu", "gelu", "gelu_tanh"];

fn normed(layer: Case, weight: DType) -> Case {
    let inputs = layer.inputs[1].shape[1];
    layer.random("norm_weight", weight, [inputs]).attr("eps", 0.01)
}

pub(super) fn gated(mut layer: Case) -> Case {
    let doubled = layer.inputs.iter_mut().filter(|input| ["weight", "bias"].contains(&input.name));
    doubled.for_each(|input| input.shape.insert(0, 2));
    layer.attr("gated", true)
}

pub(super) fn layer(dtype: DType, weight: DType, x: &[usize], outputs: usize) -> Case {
    Case::new().random("x", dtype, x).random("weight", weight, [outputs, x[x.len() - 1]])
}
