//! What the tests, the benchmark and replay need of a map.

use kiln_launch::{Args, Case, DType, Device, Draw, Fill, Listed, Result};
use kiln_tile::expr::{Binary, Expr, Unary};

use super::Map;
use crate::other_types;

/// Every function's name. `where` has the place of `add`, which is an operator of its own.
const FUNCTIONS: [&str; Unary::NAMES.len() + Binary::NAMES.len()] = {
    let mut names = ["where"; _];
    let (unary, binary) = names.split_at_mut(Unary::NAMES.len());
    unary.copy_from_slice(Unary::NAMES);
    binary.split_at_mut(1).1.copy_from_slice(Binary::NAMES.split_at(1).1);
    names
};

impl Listed for Map {
    const ALIASES: &[&str] = &FUNCTIONS;

    fn from_args(args: &mut Args) -> Result<Self> {
        let text = match args.optional_attr::<String>("function")? {
            Some(function) if Unary::NAMES.contains(&&*function) => format!("x {function}"),
            Some(function) if function == "where" => "condition a b where".into(),
            Some(function) => format!("a b {function}"),
            None => args.attr("expr")?,
        };
        let plain = Self::new(Expr::from_postfix(&text, args)?);
        Ok(Self { shape: args.optional_attr("shape")?, dtype: args.optional_attr("dtype")?, ..plain })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let chain = |dtype, expr: &str| {
            Case::new().random("x0", dtype, [4, 1, 35]).random("x1", dtype, [6, 35]).attr("expr", expr)
        };
        let mut cases = vec![
            chain(dtype, "x0 x1 mul 0.5 add gelu x0 sub"),
            chain(dtype, "condition x0 x1 where").filled("condition", DType::Bool, [6, 1], Fill::Below(2)),
            chain(dtype, "uniform:7 0.25 ge x0 x1 div 0 where"),
            chain(dtype, "x0 x1 lt"),
            Case::new()
                .random("x0", dtype, [9, 5003])
                .random("x1", DType::F32, [9, 1])
                .attr("expr", "x0 x1 sub exp"),
            Case::new().random("x", dtype, []).attr("function", "exp"),
            Case::new().random("x", dtype, [3, 0]).attr("function", "exp"),
        ];
        if dtype != DType::F32 {
            return cases;
        }
        for function in Unary::OF_FLOATS.iter().map(|function| function.name()) {
            let x = |fill| Case::new().filled("x", dtype, [3, 3], fill).attr("function", function);
            let specials = if ["silu", "gelu", "gelu_tanh", "mish", "hardswish"].contains(&function) {
                45.0
            } else {
                -inf
            };
            cases.extend([8.0, 1.0, 1e-3].map(|bound| x(Fill::Uniform(bound))));
            cases.push(x(Fill::Values(vec![nan, inf, specials, 0.0, 1.0, 20.625, -45.0, 80.0, -100.0])));
        }
        let specials = [nan, inf, -inf, 0.0, 1.0, -1.0, 2.0, -3.0, 0.5];
        for function in Binary::OF_FLOATS.iter().map(|function| function.name()) {
            let pair = Case::new().values("a", dtype, [9, 1], &specials).values("b", dtype, [9], &specials);
            cases.push(pair.attr("function", function));
        }
        for dtype in other_types(dtype) {
            let whole = Case::new().filled("x0", dtype, [5, 37], Fill::Uniform(3e4)).filled(
                "x1",
                dtype,
                [37],
                Fill::Uniform(3e4),
            );
            cases.push(
                whole.clone().attr("expr", "x0 x1 gt x0 x1 mul abs x1 neg relu -7 add where x0 maximum"),
            );
            cases
                .extend(dtype.is_float().then(|| whole.attr("expr", "x0 abs sqrt x1 abs rsqrt div 0.1 mul")));
        }
        let whole = |dtype, expr: &str| {
            let divisors = [-300.0, -7.0, -1.0, 1.0, 2.0, 5.0, 31.0, 32.0, 64.0]
                .map(|by: f64| if dtype == DType::U8 || dtype == DType::U32 { by.abs() } else { by });
            let dividends = if dtype == DType::U8 { Fill::Below(256) } else { Fill::Uniform(2e9) };
            Case::new()
                .filled("a", dtype, [37, 9], dividends)
                .values("b", dtype, [9], &divisors)
                .attr("expr", expr)
        };
        for dtype in [DType::I32, DType::I64, DType::U8, DType::U32] {
            let chains = [
                "a b floor_divide a b remainder bitwise_xor a b trunc_divide a b fmod sub bitwise_or",
                "a b bitwise_left_shift 1023 bitwise_and a b bitwise_right_shift bitwise_not add sign a b pow 4095 bitwise_and mul",
                "a b sub 1000 remainder b div a b gt a 7 lt bitwise_or bitwise_not add",
            ];
            cases.extend(chains.map(|expr| whole(dtype, expr)));
        }
        cases.push(whole(DType::U8, "a 255 div x mul b exp2 add").random("x", DType::BF16, [37, 1]));
        let blank = |expr: &str| {
            Case::new()
                .random("x0", dtype, [])
                .attr("expr", format!("x0 0 mul {expr} add"))
                .attr("shape", [7, 999])
        };
        cases.extend(["position", "uniform:18446744073709551615", "normal:3"].map(blank));
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (shape, other) = (draw.shape(0..=4), draw.pick(DType::FLOATS));
        let pair = Case::new().random("x0", dtype, &shape).random("x1", other, draw.broadcastable(&shape));
        let (unary, binary) =
            (draw.pick(&["abs", "neg", "exp", "tanh"]), draw.pick(&["mul", "maximum", "div"]));
        pair.attr("expr", format!("x0 {unary} x1 {binary}"))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let sized = |shape: [usize; 2]| {
            let unary = ["exp", "log", "sin", "tanh", "gelu"].map(|function| {
                let fill = if function == "log" { Fill::Below(1 << 30) } else { Fill::Uniform(4.0) };
                Case::new().filled("x", DType::F32, shape, fill).attr("function", function)
            });
            let three =
                Case::new().random("a", DType::F32, shape).another("b").random("c", DType::F32, &shape[1..]);
            let compared = Case::new().random("a", DType::F32, shape).another("b").attr("function", "lt");
            unary.into_iter().chain([compared, three.attr("expr", "a b mul c add sigmoid a mul")])
        };
        let large = |name, dtype, fill| Case::new().filled(name, dtype, [4096, 2048], fill);
        let others = ["round", "log1p", "expm1", "atan", "asin", "sinh", "softplus", "mish", "hardswish"]
            .map(|function| large("x", DType::F32, Fill::Uniform(1.0)).attr("function", function));
        let double = ["exp", "sin"]
            .map(|function| large("x", DType::F64, Fill::Uniform(4.0)).attr("function", function));
        let by = |dtype, fill, function| {
            large("a", dtype, fill).values("b", dtype, [1], &[7.0]).attr("function", function)
        };
        let divisions = [
            by(DType::I32, Fill::Uniform(1e9), "floor_divide"),
            by(DType::I64, Fill::Uniform(1e9), "remainder"),
            by(DType::F32, Fill::Uniform(1e3), "remainder"),
            by(DType::U8, Fill::Below(256), "div"),
        ];
        sized([256, 512]).chain(sized([4096, 2048])).chain(others).chain(double).chain(divisions).collect()
    }
}
