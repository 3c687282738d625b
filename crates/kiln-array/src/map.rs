//! Any chain of elementwise steps, as one kernel.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};
use kiln_tile::expr::{Expr, Formula, NUMBERED, map};

use crate::other_types;

/// The value of an [`Expr`] at every element, in one kernel.
///
/// The result has the shape that the tensors broadcast to, and the widest of their types; a comparison gives
/// bools. It is rounded once. The manual's page on operators gives each function's error in ulps, which holds for every
/// argument. Any tensor of the expression may also be the output.
#[derive(Clone, Debug)]
pub struct Map {
    expr: Expr,
    formula: Formula,
    shape: Option<Vec<usize>>,
    dtype: Option<DType>,
}

impl Map {
    /// The value of `expr`.
    pub fn new(expr: impl Into<Expr>) -> Self {
        let expr = expr.into();
        Self { formula: Formula::new([&expr]), expr, shape: None, dtype: None }
    }

    /// The value of `expr`, with the shape and type of `out`.
    pub fn like(expr: impl Into<Expr>, out: &Tensor) -> Self {
        Self::new(expr).shape(out.shape()).dtype(out.dtype())
    }

    /// Gives the result this shape, to which the tensors must broadcast. Constants and random numbers need it.
    pub fn shape(self, shape: impl AsRef<[usize]>) -> Self {
        Self { shape: Some(shape.as_ref().to_vec()), ..self }
    }

    /// Converts the result to `dtype`. Floats go to integers towards zero and clamped, with NaN as 0. Integers
    /// wrap. All but zero is true.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The result, and the type that it is computed in.
    fn types(&self) -> Result<(Output, DType)> {
        let check = Check(Self::NAME);
        self.formula.check_leaves(check, false, true)?;
        // With no number among its tensors it is computed in the result's type, unless that is too narrow.
        let natural = match self.dtype.filter(|dtype| dtype.is_float() || dtype.size() > 1) {
            Some(dtype) if dtype.is_float() => self.formula.check(check, dtype)?,
            Some(dtype) => {
                self.formula.check(check, dtype).or_else(|_| self.formula.check(check, DType::F32))?
            }
            None => self.formula.check(check, DType::F32)?,
        };
        let shape = self.shape.clone().unwrap_or(natural.shape);
        self.formula
            .inputs()
            .try_for_each(|(name, tensor)| check.broadcast(name, tensor, &shape).map(drop))?;
        let dtype = self.dtype.unwrap_or(if self.formula.is_truth() { DType::Bool } else { natural.dtype });
        Ok((Output::new(shape, dtype)?, natural.dtype.arithmetic()))
    }

    /// The formula with the conversion to `dtype` spelled out, where devices' own differ.
    fn converted(&self, dtype: DType, arithmetic: DType) -> Option<Formula> {
        let x = &self.expr;
        if self.formula.is_truth() || dtype.is_float() {
            None
        } else if dtype == DType::Bool {
            Some(Formula::new([&x.ne(0)]))
        } else {
            // The store clamps the other end, which no float can name.
            let least = -2f64.powi(8 * dtype.size() as i32 - 1);
            arithmetic.is_float().then(|| Formula::new([&x.eq(x).select(x.maximum(least), 0)]))
        }
    }
}

impl Op for Map {
    const NAME: &str = "map";
    const FULLY_DESCRIBED: bool = true;
    const IN_PLACE: &[&str] = &NUMBERED;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.formula.inputs().collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (output, _) = self.types()?;
        let flops = self.formula.flops() * output.numel();
        Ok(Summary::new(output, flops).options((&self.formula, self.dtype)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (output, arithmetic) = self.types()?;
        let converted = self.converted(output.dtype, arithmetic);
        let formula = converted.as_ref().unwrap_or(&self.formula);
        formula.check(Check(Self::NAME), arithmetic)?;
        map(launch, formula, &[out], arithmetic)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (Output { shape, dtype }, arithmetic) = self.types()?;
        let values =
            self.converted(dtype, arithmetic).as_ref().unwrap_or(&self.formula).reference(&shape, &[])?;
        let most =
            if arithmetic.is_float() { 2f64.powi(8 * dtype.size() as i32 - 1) - 1.0 } else { f64::MAX };
        Ok(if dtype.is_float() {
            values
        } else {
            values.into_iter().map(|value| value.trunc().min(most)).collect()
        })
    }
}

pub(crate) const UNARY: &[&str] = Map::ALIASES.split_at(15).0;
const BINARY: &[&str] = Map::ALIASES.split_at(15).1.split_at(12).0;

impl Listed for Map {
    const ALIASES: &[&str] = &[
        "neg",
        "abs",
        "relu",
        "sqrt",
        "rsqrt",
        "exp",
        "log",
        "sin",
        "cos",
        "erf",
        "tanh",
        "sigmoid",
        "silu",
        "gelu",
        "gelu_tanh",
        "sub",
        "mul",
        "div",
        "pow",
        "maximum",
        "minimum",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "where",
    ];

    fn from_args(args: &mut Args) -> Result<Self> {
        let text = match args.optional_attr::<String>("function")? {
            Some(function) if UNARY.contains(&&*function) => format!("x {function}"),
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
        for &function in UNARY {
            let x = |fill| Case::new().filled("x", dtype, [3, 3], fill).attr("function", function);
            let specials = if ["silu", "gelu", "gelu_tanh"].contains(&function) { 45.0 } else { -inf };
            cases.extend([8.0, 1.0, 1e-3].map(|bound| x(Fill::Uniform(bound))));
            cases.push(x(Fill::Values(vec![nan, inf, specials, 0.0, 1.0, 20.625, -45.0, 80.0, -100.0])));
        }
        let specials = [nan, inf, -inf, 0.0, 1.0, -1.0, 2.0, -3.0, 0.5];
        for &function in BINARY {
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
        sized([256, 512]).chain(sized([4096, 2048])).collect()
    }
}
