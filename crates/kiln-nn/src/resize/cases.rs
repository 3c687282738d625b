//! What the tests, the benchmark and replay need of resizing.

use kiln_launch::{Args, Case, DType, Device, Draw, Fill, Listed, Result};

use super::{Resampling, Resize, ResizeBackward};

const MODES: [&str; 6] = ["nearest", "nearest-exact", "bilinear", "bicubic", "area", "max"];

impl Listed for Resize {
    const ALIASES: &[&str] = &["adaptive_avg_pool2d", "adaptive_max_pool2d"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let mode = match args.optional_alias(&[Self::ALIASES, ResizeBackward::ALIASES].concat())? {
            Some(alias) if alias.contains("avg") => Resampling::Area,
            Some(_) => Resampling::Max,
            None => args.attr("mode")?,
        };
        let mut flag = |name| args.optional_attr(name).map(|flag| flag.unwrap_or(false));
        let (aligns_corners, antialiases, channels_last) =
            (flag("align_corners")?, flag("antialias")?, flag("channels_last")?);
        // As in PyTorch, one number serves both sides of an image, and none keeps a length.
        let (x, is_one) = (args.tensor("x")?, args.clone().attr::<usize>("size").is_ok());
        let given: Vec<Option<usize>> = if is_one { vec![args.attr("size")?; 2] } else { args.attr("size")? };
        let lens = x.shape().iter().skip(x.rank().saturating_sub(given.len() + usize::from(channels_last)));
        Ok(Self {
            size: given.iter().zip(lens).map(|(size, &len)| size.unwrap_or(len)).collect(),
            x,
            mode,
            aligns_corners,
            antialiases,
            channels_last,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let image = |size: [usize; 2], mode| case(dtype, &[2, 5, 17, 14], &size, mode);
        let mut cases = vec![
            image([30, 9], "bilinear"),
            case(dtype, &[1, 6, 5, 40], &[3, 11], "bicubic").attr("channels_last", true),
        ];
        if dtype == DType::F32 {
            cases.extend(MODES.map(|mode| image([7, 46], mode)));
            for mode in ["bilinear", "bicubic"] {
                let both = [image([5, 20], mode), image([1, 3], mode).attr("align_corners", true)];
                cases.extend(both.clone().into_iter().chain(both.map(|case| case.attr("antialias", true))));
            }
            let mut ties = case(dtype, &[1, 2, 4, 6, 5], &[3, 2, 2], "max");
            ties.inputs[0].fill = Fill::Below(3);
            cases.extend([
                ties,
                image([17, 14], "bicubic"),
                case(dtype, &[1, 2, 1], &[4], "bicubic"),
                case(dtype, &[0, 2, 3], &[4], "linear"),
            ]);
        }
        cases
    }

    fn long_cases() -> Vec<Case> {
        let line = |len, size, mode| case(DType::F32, &[1, 1, len], &[size], mode);
        let shrunk = line(200_003, 2, "linear").attr("antialias", true);
        vec![
            line(300_007, 441_001, "linear"),
            line(300_007, 1, "area").constant(&["x"]),
            shrunk.constant(&["x"]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(
            dtype,
            &[2, 3, draw.size(1..=9), draw.size(1..=40)],
            &[draw.size(1..=9), draw.size(1..=40)],
            draw.pick(&MODES),
        )
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let doubled = |mode| case(DType::F32, &[2, 128, 64, 64], &[128, 128], mode);
        vec![
            doubled("nearest"),
            doubled("bilinear"),
            case(DType::F32, &[2, 64, 64, 128], &[128, 128], "bilinear").attr("channels_last", true),
            case(DType::F32, &[4, 3, 768, 1024], &[224, 224], "bicubic").attr("antialias", true),
            case(DType::F32, &[8, 256, 56, 56], &[7, 7], "area"),
            doubled("bicubic"),
        ]
    }
}

impl Listed for ResizeBackward {
    const ALIASES: &[&str] = &["adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Resize::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Resize::cases(dtype).into_iter().map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![with_grad(case(DType::F32, &[1, 1, 2], &[300_007], "nearest")).constant(&["grad"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(Resize::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        Resize::benchmarks(device).into_iter().take(2).map(with_grad).collect()
    }
}

fn case(dtype: DType, shape: &[usize], size: &[usize], mode: &str) -> Case {
    Case::new().random("x", dtype, shape).attr("size", size).attr("mode", mode)
}

fn with_grad(case: Case) -> Case {
    let (dtype, mut shape) = (case.inputs[0].dtype, case.inputs[0].shape.clone());
    let lens = shape.iter_mut().skip(if case.attrs.contains_key("channels_last") { 1 } else { 2 });
    lens.zip(case.attrs["size"].as_array().into_iter().flatten())
        .for_each(|(len, size)| *len = size.as_u64().unwrap_or(1) as usize);
    case.random("grad", dtype, shape)
}
