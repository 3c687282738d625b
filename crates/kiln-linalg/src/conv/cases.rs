//! The test and benchmark problems of convolutions.

use kiln_launch::{Case, DType, Draw};

pub(super) fn case(dtype: DType, x: &[usize], weight: &[usize], groups: usize) -> Case {
    Case::new()
        .random("x", dtype, x)
        .random("weight", dtype, weight)
        .random("bias", dtype, [weight[0]])
        .attr("groups", groups)
}

pub(super) fn fixed(dtype: DType) -> Vec<Case> {
    let image = |weight: &[usize], groups| case(dtype, &[2, 8, 9, 11], weight, groups);
    let mut cases = vec![
        image(&[70, 8, 3, 3], 1).attr("padding", [1, 1]),
        image(&[8, 1, 3, 2], 8).attr("stride", [2, 1]).attr("padding", [1, 0]),
    ];
    if dtype == DType::F32 {
        cases.extend([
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

pub(super) fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
    let (groups, each, outputs) = (draw.size(1..=2), draw.pick(&[1, 3, 32]), draw.pick(&[1, 5, 32]));
    let taps = [draw.size(1..=3), draw.size(1..=3)];
    let x = [draw.size(1..=2), groups * each, draw.size(5..=9), draw.size(5..=9)];
    let mut pair = |range: std::ops::RangeInclusive<usize>| [draw.size(range.clone()), draw.size(range)];
    let case = case(dtype, &x, &[groups * outputs, each, taps[0], taps[1]], groups);
    case.attr("stride", pair(1..=2)).attr("padding", pair(0..=2)).attr("dilation", pair(1..=2))
}

/// The layers of a ResNet for a batch of 128, for a GPU.
pub(super) fn large_benchmarks() -> Vec<Case> {
    let layer = |(side, channels)| {
        let layer = case(DType::BF16, &[128, side, side, channels], &[channels, channels, 3, 3], 1);
        layer.attr("padding", [1, 1]).attr("channels_last", true)
    };
    [(14, 256), (56, 64)].map(layer).into()
}

pub(super) fn benchmarks() -> Vec<Case> {
    let layer =
        |x: &[usize], weight: &[usize], groups| case(DType::F32, x, weight, groups).attr("padding", [1, 1]);
    vec![
        layer(&[4, 64, 56, 56], &[64, 64, 3, 3], 1),
        layer(&[4, 14, 14, 256], &[256, 256, 3, 3], 1).attr("channels_last", true),
        layer(&[4, 56, 56, 128], &[128, 1, 3, 3], 128).attr("channels_last", true),
    ]
}
