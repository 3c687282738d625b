//! The test and benchmark problems of attention's gradients.

use kiln_launch::{Args, Case, DType, Device, Draw, Fill, Listed, Result, Wanted};

use super::{Attention, AttentionBackward, saved_from_args};
use crate::attention::cases;

impl Listed for AttentionBackward {
    const MODERATE: &[&str] = &["q", "k", "lse", "sinks"];
    const VARIANTS: &[&str] = &["steps", "mma"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let (forward, learning) =
            (Attention::from_args(args)?, args.optional_attr("learning")?.unwrap_or(false));
        let read = forward.mods.iter().flat_map(|mods| mods.formula.tensors());
        let learned = read.filter(|tensor| learning && tensor.dtype().is_float()).cloned().collect();
        let (saved, wanted) = (saved_from_args(args)?, Wanted::from_args(args)?);
        let learns_mask = args.optional_attr("learning_mask")?.unwrap_or(false);
        Ok(Self { learned, learns_mask, saved, wanted, ..forward.backward(&args.tensor("grad")?) })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let edges = [cases::causal(dtype, [1, 1], [300, 32], 32), cases::causal(dtype, [2, 1], [0, 32], 32)];
        let options = cases::with_options(dtype).into_iter().chain(cases::wide(dtype));
        let mods = cases::with_mods(dtype).map(|case| case.attr("learning", true));
        let mods = mods.into_iter().take(if dtype == DType::F32 { usize::MAX } else { 1 });
        let plain = || cases::case(dtype, 2, [4, 2], [140, 77], [40, 24]);
        let bias = |shape: &[usize]| plain().random("mask", dtype, shape).attr("learning_mask", true);
        let others = [
            cases::cached(dtype),
            cases::with_sinks(dtype),
            saved(cases::with_sinks(dtype)).attr("dropout", 0.2).attr("seed", 3),
            saved(plain()).attr("only", ["grad_k"]),
            bias(&[4, 140, 77]).attr("causal", true),
            bias(&[2, 1, 1, 77]).attr("only", ["grad_v", "grad_mask"]),
        ];
        let far = (dtype == DType::F32).then(|| far_values(plain()));
        options.chain(edges).chain(mods).chain(others).map(with_grad).chain(far).collect()
    }

    fn long_cases() -> Vec<Case> {
        let tall = Case::new()
            .random("q", DType::F32, [1, 1, 200_003, 1])
            .values("k", DType::F32, [1, 1, 2, 1], &[1.0, 0.0])
            .values("v", DType::F32, [1, 1, 2, 1], &[1.0, -1.0]);
        [cases::long(2, 200_003), tall].map(|case| with_grad(case).constant(&["q", "grad"])).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(
            cases::case(dtype, 2, [4, 2], [32, 32 * draw.size(1..=3)], [32; 2]).attr("causal", draw.flag()),
        )
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            return [128, 64]
                .map(|dim| with_grad(cases::causal(DType::BF16, [4096 / dim; 2], [4096; 2], dim)))
                .into();
        }
        let causal = |length| cases::causal(DType::F32, [8, 8], [length; 2], 64);
        let bias =
            cases::case(DType::F32, 2, [8, 8], [512; 2], [64; 2]).random("mask", DType::F32, [8, 512, 512]);
        [causal(256), causal(1024), saved(causal(1024)), bias.attr("learning_mask", true)]
            .map(with_grad)
            .into()
    }
}

/// Adds an input like the forward result.
fn like_result(case: Case, name: &'static str) -> Case {
    let (q, v) = (&case.inputs[0], &case.inputs[2]);
    let (dtype, last) = (q.dtype, q.shape.len() - 1);
    let shape = [&q.shape[..last], &v.shape[last..]].concat();
    case.random(name, dtype, shape)
}

pub(crate) fn with_grad(case: Case) -> Case {
    like_result(case, "grad")
}

/// Adds `grad`, and gives the values a common part that is far larger than their differences.
pub(crate) fn far_values(mut case: Case) -> Case {
    case.inputs[2].fill =
        Fill::Values((0..251).map(|at| 4096.0 + f64::from(at * at % 251) / 251.0).collect());
    with_grad(case)
}

/// Adds forward results that are made up, though no score is above their `lse`.
pub(crate) fn saved(mut case: Case) -> Case {
    let shape = match case.inputs[0].shape[..] {
        [tokens, heads, _] => vec![heads, tokens],
        ref dense => dense[..3].to_vec(),
    };
    case.inputs[0].fill = Fill::Uniform(1.0);
    case.inputs
        .iter_mut()
        .filter(|input| input.name == "sinks")
        .for_each(|sinks| sinks.fill = Fill::Uniform(2.0));
    like_result(case, "result").filled("lse", DType::F32, shape, Fill::Values(vec![2.5, 3.0, 2.75, 4.0, 3.5]))
}
