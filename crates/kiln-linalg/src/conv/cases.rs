//! What the tests, the benchmark and replay need of convolutions.

use kiln_launch::{Args, Case, Check, DType, Device, Draw, Listed, Op, Result, Wanted};
use kiln_tile::expr::Expr;
use serde::Deserialize;

use super::{Conv, ConvBackward};
use crate::gemm::gpu::sizes::Tile;

/// An option of a case file, in any of PyTorch's forms.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a length, a list of them, `same` or `valid`")]
enum Lengths {
    All(usize),
    Each(Vec<usize>),
    Named(Named),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Named {
    Same,
    Valid,
}

impl Listed for Conv {
    const ALIASES: &[&str] =
        &["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"];
    const UNREACHED: &[(&str, &str)] = &[("mma_large", Tile::TOO_LARGE), ("mma_small", Tile::TOO_LARGE)];

    fn from_args(args: &mut Args) -> Result<Self> {
        let alias = args.optional_alias(&[Self::ALIASES, ConvBackward::ALIASES].concat())?;
        let mut conv =
            Self::new(&args.tensor("x")?, &args.tensor("weight")?).bias(&args.optional_tensor("bias"));
        for (at, name) in ["stride", "padding", "dilation", "output_padding"].into_iter().enumerate() {
            match args.optional_attr(name)? {
                Some(Lengths::All(len)) => conv.options[at] = vec![len; conv.weight.rank().saturating_sub(2)],
                Some(Lengths::Each(lens)) => conv.options[at] = lens,
                Some(Lengths::Named(Named::Same)) if name == "padding" => conv.keeps_lengths = true,
                Some(Lengths::Named(_)) => {
                    Check(Self::NAME).argument(name == "padding", || format!("`{name}` must be numbers"))?
                }
                None => {}
            }
        }
        conv.is_transposed = alias.is_some_and(|alias| alias.contains("transpose"));
        conv.channels_last = args.optional_attr("channels_last")?.unwrap_or(false);
        conv.groups = args.optional_attr("groups")?.unwrap_or(1);
        Ok(match args.optional_attr::<String>("then")? {
            Some(text) => conv.then(Expr::from_postfix(&text, args)?),
            None => conv,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let fused = |x, weight, groups| {
            case(dtype, x, weight, groups)
                .random("x0", dtype, [2, 5, 6, 64])
                .attr("channels_last", true)
                .attr("padding", [1, 1])
                .attr("then", "product x0 add relu")
        };
        let mut cases = fixed(dtype);
        cases.extend([fused(&[2, 5, 6, 32], &[64, 32, 3, 3], 1), fused(&[2, 5, 6, 64], &[64, 1, 3, 3], 64)]);
        let spread = transposed(dtype, &[2, 8, 4, 5], &[8, 6, 1, 2], 1).attr("stride", [2, 3]);
        cases.push(spread.random("x0", dtype, [2, 6, 7, 14]).attr("then", "product relu x0 add"));
        let volume = case(dtype, &[2, 4, 5, 6, 8], &[16, 8, 2, 1, 3], 1).attr("channels_last", true);
        cases.push(case(dtype, &[1, 16, 33, 32], &[17, 16, 1, 1], 1).attr("then", "product relu"));
        cases.push(case(dtype, &[4, 9, 8], &[6, 4, 2, 3], 1).attr("padding", "same").attr("dilation", 3));
        cases.push(volume.random("x0", dtype, [2, 1, 5, 4, 16]).attr("then", "product x0 mul"));
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = |x: &[usize], weight: &[usize], groups| {
            case(DType::F32, x, weight, groups).constant(&["x", "weight"])
        };
        vec![long(&[1, 8192, 3, 4], &[2, 8192, 3, 3], 1), long(&[1, 2, 256, 257], &[2, 1, 256, 256], 2)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        arbitrary(dtype, draw)
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() { large_benchmarks() } else { benchmarks() }
    }
}

impl Listed for ConvBackward {
    const ALIASES: &[&str] = &[
        "conv1d_backward",
        "conv2d_backward",
        "conv3d_backward",
        "conv_transpose1d_backward",
        "conv_transpose2d_backward",
        "conv_transpose3d_backward",
    ];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Conv::from_args(args)?.backward(&args.tensor("grad")?).wanting(Wanted::from_args(args)?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let dilated = case(dtype, &[2, 6, 9, 8], &[10, 3, 3, 2], 2).attr("dilation", [2, 3]);
        fixed(dtype)
            .into_iter()
            .chain([dilated.clone().attr("padding", [1, 3]), dilated.attr("only", ["grad_weight"])])
            .map(with_grad)
            .chain([case(dtype, &[4, 9, 8], &[4, 4, 2, 3], 1).attr("padding", "same").random(
                "grad",
                dtype,
                [4, 9, 8],
            )])
            .collect()
    }

    fn long_cases() -> Vec<Case> {
        let long = |weight: &[usize], groups| {
            with_grad(case(DType::F32, &[2, 2, 200, 200], weight, groups)).constant(&["x", "grad"])
        };
        vec![long(&[3, 2, 2, 2], 1), long(&[2, 1, 2, 2], 2)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(
            case(dtype, &[2, 32, draw.size(5..=9), 7], &[32, 32, 2, 2], 1)
                .attr("stride", [draw.size(1..=2), 1]),
        )
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let all = benchmarks();
        let frozen = all[0].clone().attr("only", ["grad_x"]);
        [all[0].clone(), frozen, all[3].clone(), all[5].clone()].map(with_grad).into()
    }
}

fn case(dtype: DType, x: &[usize], weight: &[usize], groups: usize) -> Case {
    Case::new()
        .random("x", dtype, x)
        .random("weight", dtype, weight)
        .random("bias", dtype, [weight[0]])
        .attr("groups", groups)
}

fn fixed(dtype: DType) -> Vec<Case> {
    let image = |weight: &[usize], groups| case(dtype, &[2, 8, 9, 11], weight, groups);
    let mut cases = vec![
        image(&[70, 8, 3, 3], 1).attr("padding", [1, 1]),
        image(&[8, 1, 3, 2], 8).attr("stride", [2, 1]).attr("padding", [1, 0]),
    ];
    let up =
        transposed(dtype, &[2, 8, 9, 11], &[8, 5, 4, 3], 2).attr("stride", [2, 3]).attr("padding", [1, 0]);
    cases.push(up.attr("output_padding", [1, 2]).attr("dilation", [1, 2]));
    cases.push(
        case(dtype, &[2, 6, 5, 9, 10], &[10, 3, 3, 3, 3], 2).attr("stride", [1, 2, 2]).attr("padding", 1),
    );
    if dtype == DType::F32 {
        cases.extend([
            case(dtype, &[4, 5, 6, 4, 4], &[5, 1, 3, 2, 2], 5)
                .attr("stride", [3, 1, 1])
                .attr("padding", [2, 0, 1]),
            transposed(dtype, &[1, 4, 9], &[4, 1, 3], 4)
                .attr("dilation", 3)
                .attr("output_padding", 2)
                .attr("padding", 4),
            transposed(dtype, &[2, 6, 3, 4, 5], &[6, 4, 3, 2, 2], 1)
                .attr("stride", 2)
                .attr("dilation", [2, 1, 1]),
            image(&[6, 4, 3, 2], 2).attr("stride", [2, 3]).attr("padding", [2, 0]).attr("dilation", [1, 2]),
            image(&[16, 1, 1, 1], 8),
            case(dtype, &[2, 40, 30], &[5, 40, 4], 1).attr("stride", [2]).attr("padding", [3]),
            case(dtype, &[0, 8, 9, 11], &[4, 8, 3, 3], 1),
        ]);
    } else {
        cases.push(case(dtype, &[1, 40, 9, 15], &[136, 40, 2, 1], 1));
    }
    cases
}

fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
    let (groups, each, outputs) = (draw.size(1..=2), draw.pick(&[1, 3, 32]), draw.pick(&[1, 5, 32]));
    let taps = [draw.size(1..=3), draw.size(1..=3)];
    let x = [draw.size(1..=2), groups * each, draw.size(5..=9), draw.size(5..=9)];
    let mut pair = |range: std::ops::RangeInclusive<usize>| [draw.size(range.clone()), draw.size(range)];
    let case = case(dtype, &x, &[groups * outputs, each, taps[0], taps[1]], groups);
    let (stride, padding, dilation) = (pair(1..=2), pair(0..=2), pair(1..=2));
    let case = if draw.size(0..=3) == 3 {
        transposed(dtype, &x, &[x[1], outputs, taps[0], taps[1]], groups)
    } else {
        case
    };
    case.attr("stride", stride).attr("padding", padding).attr("dilation", dilation)
}

/// The layers of a ResNet for a batch of 128, for a GPU.
fn large_benchmarks() -> Vec<Case> {
    let layer = |(side, channels)| {
        let layer = case(DType::BF16, &[128, side, side, channels], &[channels, channels, 3, 3], 1);
        layer.attr("padding", [1, 1]).attr("channels_last", true)
    };
    [(14, 256), (56, 64)].map(layer).into()
}

fn benchmarks() -> Vec<Case> {
    let layer =
        |x: &[usize], weight: &[usize], groups| case(DType::F32, x, weight, groups).attr("padding", [1, 1]);
    vec![
        layer(&[4, 64, 56, 56], &[64, 64, 3, 3], 1),
        layer(&[4, 14, 14, 256], &[256, 256, 3, 3], 1).attr("channels_last", true),
        layer(&[4, 56, 56, 128], &[128, 1, 3, 3], 128).attr("channels_last", true),
        transposed(DType::F32, &[2, 256, 32, 32], &[256, 128, 4, 4], 1).attr("stride", 2).attr("padding", 1),
        transposed(DType::F32, &[1, 256, 512], &[256, 128, 16], 1).attr("stride", 8).attr("padding", 4),
        case(DType::F32, &[1, 64, 8, 32, 32], &[64, 64, 3, 3, 3], 1).attr("padding", 1),
    ]
}

fn transposed(dtype: DType, x: &[usize], weight: &[usize], groups: usize) -> Case {
    let mut case = case(dtype, x, weight, groups);
    case.inputs[2].shape = vec![groups * weight[1]];
    case.attr("function", format!("conv_transpose{}d", x.len() - 2))
}

/// Adds `grad` to a case whose channels come first.
fn with_grad(case: Case) -> Case {
    let [x, weight, bias] = [0, 1, 2].map(|at| &case.inputs[at].shape);
    let option = |name, dim: usize, default| {
        let given = case.attrs.get(name).and_then(|own| own.as_u64().or(own[dim - 2].as_u64()));
        given.map_or(default, |number| number as usize)
    };
    let side = |dim: usize| {
        let (stride, padding) = (option("stride", dim, 1), 2 * option("padding", dim, 0));
        let span = option("dilation", dim, 1) * (weight[dim] - 1) + 1;
        match case.attrs.contains_key("function") {
            true => (x[dim] - 1) * stride + span + option("output_padding", dim, 0) - padding,
            false => (x[dim] + padding - span) / stride + 1,
        }
    };
    let (dtype, shape): (_, Vec<_>) =
        (case.inputs[0].dtype, [x[0], bias[0]].into_iter().chain((2..x.len()).map(side)).collect());
    case.random("grad", dtype, shape)
}
