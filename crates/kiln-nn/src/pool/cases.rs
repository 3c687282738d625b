//! What the tests, the benchmark and replay need of pooling.

use kiln_launch::{Args, Case, DType, Device, Draw, Error, Listed, Op, Result};

use super::{Pool, PoolBackward, Pooling};

impl Listed for Pool {
    const ALIASES: &[&str] = &["max_pool2d", "avg_pool2d"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let function = args.optional_alias(&[Self::ALIASES, PoolBackward::ALIASES].concat())?;
        let function = function
            .ok_or_else(|| Error::Argument { op: Self::NAME, reason: "`function` is missing".into() })?;
        let pooling = if function.starts_with("max") { Pooling::Max } else { Pooling::Mean };
        let pool = Self::new(pooling, &args.tensor("x")?, args.attr("size")?)
            .stride(args.attr("stride")?)
            .padding(args.attr("padding")?)
            .ceil_mode(args.optional_attr("ceil_mode")?.unwrap_or(false))
            .count_padding(args.optional_attr("count_include_pad")?.unwrap_or(true));
        Ok(Self { channels_last: args.optional_attr("channels_last")?.unwrap_or(false), ..pool })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let specials = Case::new().values(
            "x",
            dtype,
            [1, 1, 2, 6],
            &[-inf, -inf, 2.0, 2.0, 1.0, nan, -inf, -inf, 2.0, 1.0, 3.0, nan],
        );
        let both = |function| {
            let image = |shape: [usize; 4]| Case::new().random("x", dtype, shape);
            [
                case(image([2, 5, 17, 14]), function, [3, 2, 1]),
                case(image([2, 9, 8, 64]), function, [2, 3, 0]).attr("channels_last", true),
                case(specials.clone(), function, [2, 1, 1]),
                case(image([2, 5, 18, 2]), function, [3, 2, 1]).attr("ceil_mode", true),
                case(image([1, 3, 5, 6]), function, [2, 2, 1])
                    .attr("ceil_mode", true)
                    .attr("count_include_pad", false),
            ]
        };
        Self::ALIASES.iter().copied().flat_map(both).collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![case(
            Case::new().random("x", DType::F32, [1, 1, 512, 512]).constant(&["x"]),
            "avg_pool2d",
            [512, 512, 0],
        )]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (image, size) =
            (Case::new().random("x", dtype, [2, 3, draw.size(4..=9), draw.size(4..=9)]), draw.size(1..=4));
        case(image, draw.pick(Self::ALIASES), [size, draw.size(1..=3), draw.size(0..=size / 2)])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let image = |shape: [usize; 4]| Case::new().random("x", DType::F32, shape);
        let last = |function| case(image([8, 112, 112, 64]), function, [3, 2, 1]).attr("channels_last", true);
        vec![
            last("max_pool2d"),
            last("avg_pool2d"),
            case(image([8, 64, 112, 112]), "max_pool2d", [3, 2, 1]),
            last("avg_pool2d").attr("ceil_mode", true),
        ]
    }
}

impl Listed for PoolBackward {
    const ALIASES: &[&str] = &["max_pool2d_backward", "avg_pool2d_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Pool::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Pool::cases(dtype).into_iter().map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        let image = Case::new().random("x", DType::F32, [1, 1, 1, 4000]);
        let wide = image
            .attr("function", "avg_pool2d")
            .attr("size", [1, 2000])
            .attr("stride", [1, 1])
            .attr("padding", [0, 0]);
        vec![wide.random("grad", DType::F32, [1, 1, 1, 2001]).constant(&["grad"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(Pool::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        Pool::benchmarks(device).into_iter().take(2).map(with_grad).collect()
    }
}

fn case(image: Case, function: &str, [size, stride, padding]: [usize; 3]) -> Case {
    image
        .attr("function", function)
        .attr("size", [size; 2])
        .attr("stride", [stride; 2])
        .attr("padding", [padding; 2])
}

fn with_grad(case: Case) -> Case {
    let [size, stride, padding] =
        ["size", "stride", "padding"].map(|name| case.attrs[name][0].as_u64().unwrap_or(1) as usize);
    let (dtype, mut shape) = (case.inputs[0].dtype, case.inputs[0].shape.clone());
    let down = if case.attrs.contains_key("channels_last") { 1 } else { 2 };
    shape[down..down + 2].iter_mut().for_each(|len| {
        let count = (*len + 2 * padding + if case.attrs.contains_key("ceil_mode") { stride - 1 } else { 0 }
            - size)
            / stride;
        *len = count + usize::from(count * stride < *len + padding);
    });
    case.random("grad", dtype, shape)
}
