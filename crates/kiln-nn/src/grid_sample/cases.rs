//! What the tests, the benchmark and replay need of sampling on a grid.

use kiln_launch::{Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, Result, Wanted};

use super::{GridSample, GridSampleBackward};

const BORDERS: [&str; 3] = ["zeros", "border", "reflection"];

impl Listed for GridSample {
    const MODERATE: &[&str] = &["grid"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let mode: String = args.optional_attr("mode")?.unwrap_or("bilinear".into());
        Check(Self::NAME).argument(mode == "bilinear" || mode == "nearest", || {
            format!("`mode` is `{mode}`, but must be bilinear or nearest")
        })?;
        Ok(Self::new(&args.tensor("x")?, &args.tensor("grid")?)
            .border(args.optional_attr("padding_mode")?.unwrap_or_default())
            .align_corners(args.optional_attr("align_corners")?.unwrap_or(false))
            .nearest(mode == "nearest"))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases: Vec<_> = BORDERS
            .map(|border| case(dtype, [2, 5, 17, 14], [6, 9], 3.0).attr("padding_mode", border))
            .into();
        cases.push(
            case(dtype, [1, 20, 1, 7], [30, 11], 1.5)
                .attr("padding_mode", "reflection")
                .attr("align_corners", true),
        );
        let edges = [-1.0, 1.0, 0.25, -0.5, 1e4, 0.0, -1.25, 0.75];
        let exact = Case::new().random("x", dtype, [1, 2, 4, 4]).values("grid", dtype, [1, 2, 2, 2], &edges);
        cases.extend([
            exact.clone().attr("mode", "nearest"),
            exact.attr("align_corners", true),
            case(dtype, [0, 2, 3, 3], [2, 2], 1.0),
        ]);
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let image = [2, draw.pick(&[1, 3, 16]), draw.size(1..=9), draw.size(1..=9)];
        case(dtype, image, [draw.size(1..=5), 7], 1.5).attr("padding_mode", draw.pick(&BORDERS))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, [2, 64, 128, 128], [128, 128], 1.0)]
    }
}

impl Listed for GridSampleBackward {
    const MODERATE: &[&str] = &["x", "grid"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..GridSample::from_args(args)?.backward(&args.tensor("grad")?)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        GridSample::cases(dtype).into_iter().map(with_grad).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(GridSample::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        GridSample::benchmarks(device).into_iter().map(with_grad).collect()
    }
}

fn case(dtype: DType, image: [usize; 4], [down, across]: [usize; 2], bound: f64) -> Case {
    Case::new().random("x", dtype, image).filled(
        "grid",
        dtype,
        [image[0], down, across, 2],
        Fill::Uniform(bound),
    )
}

fn with_grad(case: Case) -> Case {
    let (dtype, shape) =
        (case.inputs[0].dtype, [&case.inputs[0].shape[..2], &case.inputs[1].shape[1..3]].concat());
    case.random("grad", dtype, shape)
}
