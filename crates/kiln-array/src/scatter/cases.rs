//! What the tests, the benchmark and replay need of the scatters.

use kiln_launch::{Args, Case, DType, Device, Draw, Listed, Op, Result, Wanted};

use super::{Scatter, ScatterAdd, ScatterBackward, Update};
use crate::gather::case;

impl Update {
    /// What it does follows from the name of `op`, or of its alias.
    fn from_args(args: &mut Args, op: &'static str, aliases: &[&'static str]) -> Result<Self> {
        let name = args.optional_alias(aliases)?.unwrap_or(op);
        Ok(Self {
            op,
            x: args.tensor("x")?,
            dim: args.attr("dim")?,
            index: args.tensor("index")?,
            source: args.tensor("source")?,
            by_slices: name.starts_with("index"),
            adds: name.contains("add"),
        })
    }
}

impl Listed for ScatterAdd {
    const ALIASES: &[&str] = &["index_add"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Update::from_args(args, Self::NAME, Self::ALIASES).map(Self)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases = vec![
            elements(dtype, &[7, 10], 1, &[7, 90]),
            elements(dtype, &[3], 0, &[0]),
            elements(dtype, &[], 0, &[]),
            elements(dtype, &[3, 5], 1, &[3, 700]),
            elements(dtype, &[900, 3], 0, &[300, 2]),
            slices(dtype, &[11, 70], 0, 700),
            slices(dtype, &[10, 1100], 0, 200),
        ];
        for dtype in crate::other_types(dtype) {
            let mut whole = slices(dtype, &[4, 9], 1, 30);
            whole.inputs[2].fill = kiln_launch::Fill::Uniform(1e7);
            cases.push(whole);
        }
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = [elements(DType::F32, &[2, 2], 1, &[2, 200_003]), slices(DType::F32, &[3, 5], 0, 200_003)];
        long.map(|case| case.constant(&["source"])).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        let (dim, index) =
            (draw.size(0..=shape.len() - 1), shape.iter().map(|&len| draw.size(1..=len)).collect::<Vec<_>>());
        if draw.flag() {
            slices(dtype, &shape, dim, draw.size(1..=9))
        } else {
            elements(dtype, &shape, dim, &index)
        }
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![
            elements(DType::F32, &[2048, 2048], 1, &[2048, 2048]),
            slices(DType::F32, &[8192, 1024], 0, 8192),
        ]
    }
}

fn elements(dtype: DType, shape: &[usize], dim: usize, index: &[usize]) -> Case {
    case(dtype, shape, dim, DType::I64, index).random("source", dtype, index)
}

fn slices(dtype: DType, shape: &[usize], dim: usize, count: usize) -> Case {
    let source = [&shape[..dim], &[count], &shape[dim + 1..]].concat();
    case(dtype, shape, dim, DType::I32, &[count])
        .random("source", dtype, source)
        .attr("function", "index_add")
}

/// The case of `ScatterAdd`, for the operator whose name for slices is `alias`.
fn renamed(case: Case, alias: &str) -> Case {
    if case.attrs.contains_key("function") { case.attr("function", alias) } else { case }
}

impl Listed for Scatter {
    const ALIASES: &[&str] = &["index_copy"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Update::from_args(args, Self::NAME, Self::ALIASES).map(Self)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        ScatterAdd::cases(dtype).into_iter().map(|case| renamed(case, "index_copy")).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        renamed(ScatterAdd::arbitrary(dtype, draw), "index_copy")
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![elements(DType::F32, &[2048, 2048], 1, &[2048, 2048])]
    }
}

impl Listed for ScatterBackward {
    const ALIASES: &[&str] = &["index_copy_backward", "scatter_add_backward", "index_add_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let mut backward =
            Self::new(Update::from_args(args, Self::NAME, Self::ALIASES)?, &args.tensor("grad")?);
        backward.wanted = Wanted::from_args(args)?;
        Ok(backward)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let wider =
            case(dtype, &[7, 10], 1, DType::I32, &[5, 8]).random("source", dtype, [6, 9]).another("grad");
        let by_slices = slices(dtype, &[11, 70], 0, 7).another("grad");
        vec![
            wider.clone(),
            wider.attr("function", "scatter_add_backward"),
            by_slices.clone().attr("function", "index_copy_backward"),
            by_slices.attr("function", "index_add_backward").attr("only", ["grad_source"]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        renamed(ScatterAdd::arbitrary(dtype, draw), "index_copy_backward").another("grad")
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        Scatter::benchmarks(device).into_iter().map(|case| case.another("grad")).collect()
    }
}
