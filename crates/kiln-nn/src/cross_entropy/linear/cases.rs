//! The test and benchmark problems of the fused loss.

use kiln_launch::{Args, Case, DType, Device, Draw, Fill, Listed, Result, Wanted};

use super::{LinearCrossEntropy, LinearCrossEntropyBackward};

fn case(dtype: DType, tokens: &[usize], inputs: usize, classes: usize) -> Case {
    Case::new()
        .random("x", dtype, [tokens, &[inputs]].concat())
        .filled("weight", dtype, [classes, inputs], Fill::Uniform(4.0 / (inputs as f64).sqrt()))
        .filled("target", DType::I64, tokens, Fill::Below(classes))
}

fn with_grad(case: Case) -> Case {
    let (dtype, shape) = (case.inputs[0].dtype, case.inputs[2].shape.clone());
    case.random("grad", dtype, shape)
}

impl Listed for LinearCrossEntropy {
    const MODERATE: &[&str] = &["x", "weight", "bias"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let plain = Self::new(&args.tensor("x")?, &args.tensor("weight")?, &args.tensor("target")?);
        let (bias, memory) = (args.optional_tensor("bias"), args.optional_attr("memory")?);
        Ok(Self { loss: plain.loss.with_options(args)?, bias, memory, ..plain })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[2, 24], 64, 320).attr("memory", 32_000),
            case(dtype, &[40], 33, 5)
                .random("bias", dtype, [5])
                .attr("ignore_index", 2)
                .attr("label_smoothing", 0.1),
            case(dtype, &[0], 64, 32),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[16 * draw.size(1..=3)], 64, 64 * draw.size(1..=3))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        vec![case(if device.is_large() { DType::BF16 } else { DType::F32 }, &[512], 256, 32_000)]
    }
}

impl Listed for LinearCrossEntropyBackward {
    const MODERATE: &[&str] = LinearCrossEntropy::MODERATE;

    fn from_args(args: &mut Args) -> Result<Self> {
        let mut op = LinearCrossEntropy::from_args(args)?.backward(&args.tensor("grad")?);
        op.wanted = Wanted::from_args(args)?;
        Ok(op)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let frozen = case(dtype, &[48], 64, 320).attr("only", ["grad_x", "loss"]);
        LinearCrossEntropy::cases(dtype).into_iter().chain([frozen]).map(with_grad).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(LinearCrossEntropy::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        LinearCrossEntropy::benchmarks(device).into_iter().map(with_grad).collect()
    }
}
