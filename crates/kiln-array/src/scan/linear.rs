//! Linear recurrences, as state-space models have them.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};
use kiln_tile::{
    axis::Axis,
    expr::{Expr, Formula},
};

use super::kernels::Recurrence;

/// `h[t] = a[t] * h[t - 1] + b[t]` along `dim`, for every `t`, as a parallel scan.
///
/// `a` and `b` are tensors, or [expressions](Expr) that are never stored. They broadcast to the result, whose type is what
/// they promote to, and must be a float. The state is kept in `f32` or `f64` along with what rounding loses, so sums are as
/// good at any length; a product may round once for each factor.
#[derive(Clone, Debug)]
pub struct LinearScan {
    pub(super) terms: [Expr; 2],
    pub(super) formula: Formula,
    pub(super) dim: isize,
    pub(super) initial: Option<Tensor>,
    pub(super) is_reversed: bool,
}

impl LinearScan {
    /// From a state of zero.
    pub fn new(a: impl Into<Expr>, b: impl Into<Expr>, dim: isize) -> Self {
        let terms = [a.into(), b.into()];
        Self { formula: Formula::new(&terms), terms, dim, initial: None, is_reversed: false }
    }

    /// Starts from `state`, which is of floats and broadcasts to the result without `dim`.
    pub fn initial<'a>(self, state: impl Into<Option<&'a Tensor>>) -> Self {
        Self { initial: state.into().cloned(), ..self }
    }

    /// Whether it runs from the last element to the first.
    pub fn reversed(self, is_reversed: bool) -> Self {
        Self { is_reversed, ..self }
    }

    pub(super) fn axis(&self, check: Check) -> Result<Axis> {
        self.formula.check_leaves(check, false, false)?;
        let mut input = Formula::new([&(&self.terms[0] * &self.terms[1])]).check(check, DType::F32)?;
        let has_floats = self.formula.tensors().iter().any(|tensor| tensor.dtype().is_float());
        check.argument(has_floats && input.dtype.is_float(), || {
            "`a` or `b` must have a tensor of floats".into()
        })?;
        check.argument(!self.formula.divides_integers(DType::F32), || {
            "a scan cannot divide integers; use `Map`".into()
        })?;
        input.shape.resize(input.shape.len().max(1), 1);
        let dim = check.dim(self.dim, &input.shape)?;
        if let Some(state) = &self.initial {
            check.dtype("initial", state, &[DType::FLOATS, &[DType::F64]].concat())?;
            check.broadcast("initial", state, &[&input.shape[..dim], &input.shape[dim + 1..]].concat())?;
        }
        Ok(Axis { input, dim })
    }

    /// The shape and type of the result.
    pub(super) fn result(&self, axis: &Axis) -> Output {
        let is_scalar = self.formula.tensors().iter().all(|tensor| tensor.rank() == 0);
        Output { shape: if is_scalar { Vec::new() } else { axis.input.shape.clone() }, ..axis.input }
    }

    /// On the host: the positions of each line in the order of its steps, and its first state.
    pub(super) fn lines(&self, axis: &Axis) -> Result<Vec<(Vec<usize>, f64)>> {
        let kept = [&axis.input.shape[..axis.dim], &axis.input.shape[axis.dim + 1..]].concat();
        let states = self
            .initial
            .as_ref()
            .map_or(Ok(vec![0.0; axis.rows()]), |state| state.broadcast_to(kept)?.to_f64())?;
        let ordered =
            |line: Vec<usize>| if self.is_reversed { line.into_iter().rev().collect() } else { line };
        Ok(axis.positions().map(ordered).zip(states).collect())
    }

    /// On the host: all `a`, and all states.
    pub(super) fn states(&self, axis: &Axis) -> Result<[Vec<f64>; 2]> {
        let [a, b] = self
            .terms
            .each_ref()
            .map(|term| Formula::new([term]).reference(&axis.input.shape, &[], DType::F64));
        let (a, mut states) = (a?, b?);
        for (line, first) in self.lines(axis)? {
            line.into_iter().fold(first, |state, at| {
                states[at] += a[at] * state;
                states[at]
            });
        }
        Ok([a, states])
    }

    pub(super) fn recurrence(&self, axis: &Axis) -> Recurrence<'_> {
        let (formula, initial, arithmetic) =
            (&self.formula, self.initial.as_ref(), axis.input.dtype.arithmetic());
        Recurrence {
            formula,
            initial,
            dim: axis.dim,
            is_reversed: self.is_reversed,
            is_product: false,
            arithmetic,
        }
    }
}

impl Op for LinearScan {
    const NAME: &str = "linear_scan";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.formula.inputs().chain(self.initial.iter().map(|state| ("initial", state))).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let output = self.result(&self.axis(Check(Self::NAME))?);
        let flops = (2 + self.formula.flops()) * output.numel();
        Ok(Summary::new(output, flops).options((&self.formula, self.dim, self.is_reversed)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let axis = self.axis(Check(Self::NAME))?;
        self.recurrence(&axis).launch(launch, &out.reshape(&axis.input.shape)?)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.states(&self.axis(Check(Self::NAME))?).map(|[_, states]| states)
    }
}

impl Listed for LinearScan {
    const MODERATE: &[&str] = &["a"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let text: Option<String> = args.optional_attr("expr")?;
        let [a, b] = Expr::several_from_postfix(text.as_deref().unwrap_or("a b"), args, &[])?;
        let scan = Self::new(a, b, args.attr("dim")?).initial(&args.optional_tensor("initial"));
        Ok(scan.reversed(args.optional_attr("reversed")?.unwrap_or(false)))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let slow = |shape: &[usize], dim| {
            let a = Case::new().filled(
                "a",
                dtype,
                shape,
                Fill::Values(vec![1.0, 0.96875, 1.0, 1.0, -1.0, 1.0, 1.0]),
            );
            a.another("b").attr("dim", dim)
        };
        let mut cases = vec![
            slow(&[2, 300, 24], 1).random("initial", DType::F32, [24]),
            slow(&[3, 2011], 1).attr("reversed", true).random("initial", dtype, [3]),
            slow(&[5, 53, 37], 2).attr("reversed", true).random("initial", dtype, [53]),
            selective(dtype, [2, 70, 40, 16]),
            case(dtype, &[40, 600], 0),
            case(dtype, &[], 0),
            case(dtype, &[3, 0], 1),
        ];
        if dtype == DType::F32 {
            // The factors of a chunk overflow, and the state does not.
            let a = Case::new().filled(
                "a",
                dtype,
                [2000],
                Fill::Values([vec![1e20; 1990], vec![0.5; 10]].concat()),
            );
            cases.push(
                a.values("b", dtype, [2000], &[vec![0.0; 1990], vec![1.0; 10]].concat()).attr("dim", 0),
            );
        }
        cases
    }

    fn long_cases() -> Vec<Case> {
        let sum = |shape: [usize; 2]| {
            Case::new().values("a", DType::F32, [1], &[1.0]).random("b", DType::F32, shape).constant(&["b"])
        };
        [[1 << 19, 1], [1 << 14, 64]].map(|shape| sum(shape).attr("dim", 0)).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        case(dtype, &shape, draw.size(0..=shape.len() - 1)).attr("reversed", draw.flag())
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![
            case(DType::F32, &[2, 2048, 2048], 1),
            case(DType::F32, &[2, 2048, 2048], 2),
            selective(DType::F32, [1, 512, 1024, 16]),
        ]
    }
}

fn case(dtype: DType, shape: &[usize], dim: usize) -> Case {
    Case::new().random("a", dtype, shape).another("b").attr("dim", dim)
}

/// Mamba's scan.
fn selective(dtype: DType, [batch, len, channels, states]: [usize; 4]) -> Case {
    let steps = Case::new().filled("dt", dtype, [batch, len, channels, 1], Fill::Below(3)).another("x");
    let rates = steps.filled("rate", dtype, [channels, states], Fill::Values(vec![-0.125, -1.0, -0.5]));
    rates
        .random("gain", dtype, [batch, len, 1, states])
        .attr("expr", "dt rate mul exp dt x mul gain mul")
        .attr("dim", 1)
}
