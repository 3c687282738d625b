//! The test and benchmark problems of attention on packed sequences.

use kiln_launch::{Args, Case, DType, Device, Draw, Fill, Listed, Result, Wanted};

use super::{RaggedAttention, RaggedAttentionBackward, bounds::NAMES};
use crate::attention::{
    Attention, AttentionBackward, Options,
    backward::{
        cases::{far_values, saved, with_grad},
        saved_from_args,
    },
};

/// Each pair is for the queries and then for the keys. There are `padding` rows before and after the sequences.
fn case(dtype: DType, heads: [usize; 2], dim: usize, lengths: &[[usize; 2]], padding: usize) -> Case {
    let offsets = [0, 1].map(|side| {
        let end = |count: usize| padding + lengths[..count].iter().map(|pair| pair[side]).sum::<usize>();
        (0..=lengths.len()).map(|count| end(count) as f64).collect::<Vec<_>>()
    });
    let [queries, keys] = offsets.each_ref().map(|offsets| offsets[lengths.len()] as usize + padding);
    let index = if padding > 0 { DType::I64 } else { DType::I32 };
    Case::new()
        .filled("q", dtype, [queries, heads[0], dim], Fill::Uniform(4.0))
        .random("k", dtype, [keys, heads[1], dim])
        .random("v", dtype, [keys, heads[1], dim])
        .values(NAMES[0], index, [lengths.len() + 1], &offsets[0])
        .values(NAMES[1], index, [lengths.len() + 1], &offsets[1])
}

/// Sequences with no queries, with no keys, and of several tiles.
fn mixed(dtype: DType, padding: usize) -> Case {
    case(dtype, [4, 2], 32, &[[1, 30], [0, 3], [70, 133], [5, 0], [0, 0], [19, 11]], padding)
}

/// The keys and values of the padding are NaN.
fn fenced(dtype: DType) -> Case {
    let mut case = mixed(dtype, 3);
    let count = case.inputs[1].shape.iter().product::<usize>();
    let value = |at: usize| {
        if (3 * 64..count - 3 * 64).contains(&at) { (at * at % 251) as f64 / 128.0 - 1.0 } else { f64::NAN }
    };
    case.inputs[1..3].iter_mut().for_each(|input| input.fill = Fill::Values((0..count).map(value).collect()));
    case
}

fn with_options(dtype: DType) -> Case {
    let case = mixed(dtype, 2).random("sinks", dtype, [4]).attr("causal", true).attr("window", 40);
    case.attr("softcap", 3.0).attr("dropout", 0.2).attr("seed", 5)
}

impl Listed for RaggedAttention {
    const MODERATE: &[&str] = Attention::MODERATE;
    const VARIANTS: &[&str] = &["cores", "tiles", "mma", "mma_large"];
    const UNREACHED: &[(&str, &str)] = Attention::UNREACHED;

    fn from_args(args: &mut Args) -> Result<Self> {
        let [q, k, v, query_offsets, key_offsets] =
            ["q", "k", "v", NAMES[0], NAMES[1]].map(|name| args.tensor(name));
        let plain = Self::new(&q?, &k?, &v?, &query_offsets?, &key_offsets?)
            .causal(args.optional_attr("causal")?.unwrap_or(false));
        let (scale, sinks, options) =
            (args.optional_attr("scale")?, args.optional_tensor("sinks"), Options::from_args(args)?);
        Ok(Self { attention: Attention { scale, sinks, options, ..plain.attention }, ..plain })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            mixed(dtype, 0).attr("causal", true),
            fenced(dtype),
            with_options(dtype).attr("lse", true),
            case(dtype, [4, 2], 32, &[], 2),
            case(dtype, [1, 1], 512, &[[9, 40], [20, 20]], 0),
        ]
    }

    fn long_cases() -> Vec<Case> {
        vec![case(DType::F32, [1, 1], 2, &[[2, 200_003]], 0).constant(&["k", "v"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let lengths: Vec<_> = (0..draw.size(1..=5)).map(|_| [draw.size(0..=70), draw.size(0..=70)]).collect();
        case(dtype, [2 * draw.size(1..=3), 2], draw.width(), &lengths, draw.size(0..=1))
            .attr("causal", draw.flag())
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        let dtype = if device.is_large() { DType::BF16 } else { DType::F32 };
        let lengths = |count: usize, most: usize| {
            (1..=count).map(|at| [most - at * 37 % (most * 3 / 4); 2]).collect::<Vec<_>>()
        };
        vec![
            case(dtype, [12, 12], 64, &lengths(32, 128), 0),
            case(dtype, [9, 3], 64, &lengths(8, 640), 0).attr("causal", true),
        ]
    }
}

impl Listed for RaggedAttentionBackward {
    const MODERATE: &[&str] = AttentionBackward::MODERATE;
    const VARIANTS: &[&str] = &["mma", "tiles"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let mut op = RaggedAttention::from_args(args)?.backward(&args.tensor("grad")?);
        (op.backward.saved, op.backward.wanted) = (saved_from_args(args)?, Wanted::from_args(args)?);
        Ok(op)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let cases = [
            fenced(dtype).attr("causal", true),
            with_options(dtype),
            saved(mixed(dtype, 0)).attr("only", ["grad_q", "grad_v"]),
            case(dtype, [2, 1], 64, &[[40, 40]], 0),
            case(dtype, [1, 1], 512, &[[9, 40], [20, 20]], 0),
        ];
        // Equal values leave the scores no gradient, and any rounding would add up over the equal queries.
        let level =
            with_grad(case(dtype, [4, 2], 32, &[[900, 37], [400, 70]], 0)).constant(&["q", "v", "grad"]);
        let far = (dtype == DType::F32).then(|| far_values(case(dtype, [4, 2], 32, &[[60, 3], [40, 9]], 0)));
        cases.map(with_grad).into_iter().chain([level]).chain(far).collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![with_grad(case(DType::F32, [1, 1], 2, &[[200_003, 2]], 0)).constant(&["q", "grad"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let lengths: Vec<_> = (0..draw.size(1..=5)).map(|_| [draw.size(0..=70), draw.size(0..=70)]).collect();
        with_grad(case(dtype, [4, 2], 32, &lengths, 0).attr("causal", draw.flag()))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        RaggedAttention::benchmarks(device).into_iter().map(|case| with_grad(saved(case))).collect()
    }
}
