//! Attention's test and benchmark problems.

use kiln_launch::{Case, DType, Device, Draw, Fill};

/// Each pair is for the queries and then for the keys, but `dims` is for the keys and the values.
pub(super) fn case(
    dtype: DType,
    batch: usize,
    heads: [usize; 2],
    lengths: [usize; 2],
    dims: [usize; 2],
) -> Case {
    Case::new()
        .filled("q", dtype, [batch, heads[0], lengths[0], dims[0]], Fill::Uniform(4.0))
        .random("k", dtype, [batch, heads[1], lengths[1], dims[0]])
        .random("v", dtype, [batch, heads[1], lengths[1], dims[1]])
}

pub(super) fn causal(dtype: DType, heads: [usize; 2], lengths: [usize; 2], dim: usize) -> Case {
    case(dtype, 1, heads, lengths, [dim, dim]).attr("causal", true)
}

pub(super) fn fixed(dtype: DType) -> Vec<Case> {
    let last_key_is_nan = Case::new()
        .random("q", dtype, [1, 1, 3, 1])
        .filled("k", dtype, [1, 1, 3, 1], Fill::Values(vec![1.0, -1.0, f64::NAN]))
        .random("v", dtype, [1, 1, 3, 5]);
    vec![
        causal(dtype, [6, 2], [70, 70], 64),
        causal(dtype, [9, 3], [1, 333], 64),
        causal(dtype, [2, 1], [19, 150], 128),
        causal(dtype, [2, 1], [3, 700], 512).random("sinks", DType::F32, [2]),
        causal(dtype, [1, 1], [70, 70], 320),
        causal(dtype, [4, 1], [2, 600], 32)
            .attr("window", 300)
            .attr("dropout", 0.2)
            .attr("seed", 1)
            .attr("lse", true),
        // The first queries see no key, and then none does.
        causal(dtype, [2, 2], [80, 5], 7),
        causal(dtype, [2, 1], [3, 0], 7),
        case(dtype, 2, [4, 2], [45, 77], [40, 24]),
        case(dtype, 3, [4, 2], [5, 140], [64, 64])
            .filled("lengths", DType::I32, [3], Fill::Values(vec![140.0, 0.0, 3.0]))
            .attr("causal", true),
        // Scores far past where `exp` overflows. They are whole numbers, so that they are exact.
        Case::new()
            .filled("q", dtype, [1, 2, 9, 8], Fill::Below(4))
            .filled("k", dtype, [1, 2, 150, 8], Fill::Below(4))
            .random("v", dtype, [1, 2, 150, 8])
            .attr("scale", 8.0),
        // Two blocks of queries and of keys on any tensor cores.
        causal(dtype, [1, 1], [136, 200], 64),
        // What lies past a length is not finite.
        Case::new()
            .random("q", dtype, [1, 1, 9, 8])
            .random("k", dtype, [1, 1, 5, 8])
            .filled("v", dtype, [1, 1, 5, 8], Fill::Values([vec![0.5; 24], vec![f64::NAN; 16]].concat()))
            .filled("lengths", DType::I32, [1], Fill::Values(vec![3.0])),
        last_key_is_nan.clone().attr("causal", true),
        last_key_is_nan.values("mask", DType::Bool, [3], &[1.0, 1.0, 0.0]),
    ]
    .into_iter()
    .chain(
        with_options(dtype)
            .into_iter()
            .chain([cached(dtype), with_sinks(dtype)])
            .map(|case| case.attr("lse", true)),
    )
    .chain(with_mods(dtype))
    .collect()
}

/// Sinks that matter, that swamp all keys, and that are not there. The first queries see no key.
pub(super) fn with_sinks(dtype: DType) -> Case {
    let sinks = [3.0, -1.0, 200.0, f64::NEG_INFINITY];
    case(dtype, 2, [4, 2], [80, 77], [64; 2]).attr("causal", true).values("sinks", dtype, [4], &sinks)
}

/// A window and a softcap over caches of unlike lengths, which hold NaN past those.
pub(super) fn cached(dtype: DType) -> Case {
    let (lengths, mut case) = ([470, 90], case(dtype, 2, [2, 1], [140, 500], [64; 2]));
    let value = |at: usize| {
        if at / 64 % 500 < lengths[at / 64 / 500] { (at * at % 251) as f64 / 128.0 - 1.0 } else { f64::NAN }
    };
    case.inputs[2].fill = Fill::Values((0..2 * 500 * 64).map(value).collect());
    let case = case.values("lengths", DType::I32, [2], &lengths.map(|length| length as f64));
    case.attr("causal", true).attr("window", 260).attr("softcap", 3.0)
}

/// Every option, with queries that the mask blinds, and a window that skips blocks of keys.
pub(super) fn with_options(dtype: DType) -> [Case; 3] {
    let bias = (0..45 * 77)
        .map(|at| if at / 77 == 3 || at % 5 == 0 { f64::NEG_INFINITY } else { f64::from(at % 7) });
    let plain = || case(dtype, 2, [4, 2], [45, 77], [40, 24]);
    [
        causal(dtype, [2, 1], [150, 330], 32)
            .attr("window", 20)
            .attr("dropout", 0.3)
            .attr("seed", u64::MAX - 7),
        plain().filled("mask", DType::F32, [45, 77], Fill::Values(bias.collect())).attr("softcap", 2.0),
        plain()
            .filled("mask", DType::Bool, [2, 1, 45, 77], Fill::Below(2))
            .attr("window", 2)
            .attr("causal", true),
    ]
}

/// A relative position bias, ALiBi, document masks, a prefix LM, and a plain mask that hides whole blocks.
pub(super) fn with_mods(dtype: DType) -> [Case; 5] {
    let grouped = |lengths| case(dtype, 2, [4, 2], lengths, [32; 2]);
    let documents = (0..2 * 200).map(|at| f64::from(i32::MAX - at % 200 / [70, 45][at as usize / 200]));
    let stripes =
        (0..4 * 40 * 330).map(|at| f64::from(at / 330 != 7 && (at % 330 / 128 + at / 330 / 32) % 2 == 0));
    [
        // Only the keys that are seen have a place in the table.
        grouped([45, 77])
            .attr("causal", true)
            .random("table", DType::F32, [77, 4])
            .attr("score_mod", "score position key sub head table@ add"),
        grouped([3, 150])
            .attr("softcap", 5.0)
            .values("slopes", dtype, [4], &[0.5, 0.25, 0.125, 0.0625])
            .attr("score_mod", "score 0.5 mul head slopes@ key position sub -40 maximum mul add"),
        grouped([200, 200])
            .filled("documents", DType::I32, [2, 200], Fill::Values(documents.collect()))
            .attr("mask_mod", "batch query documents@ batch key documents@ eq"),
        grouped([150, 150])
            .values("prefixes", DType::I32, [2], &[0.0, 70.0])
            .random("gains", DType::F32, [4, 1, 1])
            .attr("mask_mod", "key batch prefixes@ lt key query le maximum")
            .attr("score_mod", "score gains mul tanh 3 mul"),
        grouped([40, 330]).filled("mask", DType::Bool, [4, 40, 330], Fill::Values(stripes.collect())),
    ]
}

/// One key dominates, and all others have one weight and one value.
pub(super) fn long(queries: usize, keys: usize) -> Case {
    let mut case = case(DType::F32, 1, [1, 1], [queries, keys], [1, 2]).constant(&["q", "v"]);
    case.inputs[1].fill = Fill::Values((0..keys).map(|key| if key == 0 { 12.0 } else { 0.0 }).collect());
    case
}

pub(super) fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
    let (batch, key_heads, group) = (draw.size(1..=2), draw.size(1..=3), draw.size(1..=3));
    let lengths = [draw.size(1..=40), draw.size(1..=140)];
    let case = case(dtype, batch, [key_heads * group, key_heads], lengths, [draw.width(), draw.width()]);
    let ragged = |case: Case| case.filled("lengths", DType::I32, [batch], Fill::Below(lengths[1] + 1));
    (if draw.flag() { ragged(case) } else { case }).attr("causal", draw.flag())
}

pub(super) fn benchmarks(device: &Device) -> Vec<Case> {
    if device.is_large() {
        let prompt = |heads, dim| case(DType::BF16, 2, [heads; 2], [4096; 2], [dim; 2]).attr("causal", true);
        return vec![prompt(16, 128), prompt(32, 64), causal(DType::BF16, [32, 8], [1, 32768], 128)];
    }
    vec![
        causal(DType::F32, [9, 3], [512, 512], 64),
        causal(DType::F32, [8, 8], [2048, 2048], 64),
        causal(DType::F32, [32, 8], [1, 4096], 128),
        causal(DType::F32, [2, 1], [1024, 1024], 512),
        causal(DType::F32, [8, 2], [1024, 1024], 64).random("sinks", DType::F32, [8]),
        case(DType::F32, 1, [8, 8], [1024; 2], [64; 2]).random("mask", DType::F32, [1024, 1024]),
        causal(DType::F32, [8, 8], [2048, 2048], 64)
            .random("slopes", DType::F32, [8])
            .attr("score_mod", "score head slopes@ key position sub mul 0.01 mul add"),
        case(DType::F32, 1, [8, 8], [2048; 2], [64; 2])
            .filled(
                "documents",
                DType::I32,
                [2048],
                Fill::Values((0..2048).map(|at| f64::from(at / 256)).collect()),
            )
            .attr("mask_mod", "query documents@ key documents@ eq"),
    ]
}

/// The widest heads that tensor cores take, plain and with the options that need the most registers.
pub(super) fn wide(dtype: DType) -> impl Iterator<Item = Case> {
    let plain = causal(dtype, [4, 2], [70, 90], 128);
    let busy = plain
        .clone()
        .random("mask", DType::F32, [70, 90])
        .attr("softcap", 2.0)
        .attr("dropout", 0.3)
        .attr("seed", 1);
    [plain, busy].into_iter().filter(move |_| dtype != DType::F32)
}
