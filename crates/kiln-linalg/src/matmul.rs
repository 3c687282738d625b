//! Batched matrix products.

use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Error, Fill, Listed, MAX_ELEMENTS, Op, OpLaunch, Output,
    Plan, Result, Tensor, broadcast_shapes,
};

use kiln_tile::expr::{Expr, Formula, NUMBERED};

use crate::{
    Activation, Precision,
    gemm::{Kernel, Operands, Problem, Rhs, check_then},
};

/// The most products of two i8 whose sum is sure to fit an i32.
const MAX_EXACT_K: usize = i32::MAX as usize / (128 * 128);

/// `a @ b`, as in PyTorch, for numbers of one type.
///
/// The last two dimensions are the matrices, and the others broadcast. A vector on the left is a
/// row and on the right a column; that dimension is dropped from the result. Products and sums are
/// in `f32`, and the result is rounded once. An inner length of 0 gives zeros.
///
/// i8 gives an exact i32, and so may have an inner length of at most 131,071. i32 and i64, which wrap, and f64
/// are computed in their own type, by a plain kernel.
#[derive(Clone, Debug)]
pub struct Matmul {
    a: Tensor,
    b: Tensor,
    then: Option<Formula>,
    precision: Precision,
}

impl Matmul {
    /// The product of `a` and `b`.
    pub fn new(a: &Tensor, b: &Tensor) -> Self {
        Self { a: a.clone(), b: b.clone(), then: None, precision: Precision::Full }
    }

    /// Ends with `expr` of [`Expr::product`], in the same kernel and before any rounding. Its tensors are floats
    /// or bools that broadcast to the result, and one may be the output.
    pub fn then(self, expr: Expr) -> Self {
        Self { then: Some(Formula::new([&expr])), ..self }
    }

    /// Chooses how much the operands may be rounded.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// `a` as [batch.., m, k] and `b` as [batch.., k, n].
    fn broadcast(&self) -> Result<(Tensor, Tensor)> {
        let (a_shape, b_shape) = (self.a.shape(), self.b.shape());
        let clash = |what: String| Error::Shape {
            op: Self::NAME,
            reason: format!("`a` has shape {a_shape:?} and `b` has shape {b_shape:?}: {what}"),
        };
        let no_rank = || clash("neither may have rank 0".into());
        let (a_batch, m, k) = match *a_shape {
            [] => return Err(no_rank()),
            [k] => (&[][..], 1, k),
            [ref batch @ .., m, k] => (batch, m, k),
        };
        let (b, b_batch, depth, n) = match *b_shape {
            [] => return Err(no_rank()),
            [k] => (self.b.reshape([k, 1])?, &[][..], k, 1),
            [ref batch @ .., k, n] => (self.b.clone(), batch, k, n),
        };
        if k != depth {
            return Err(clash(format!("the inner lengths {k} and {depth} differ")));
        }
        let batch = broadcast_shapes(a_batch, b_batch)
            .ok_or_else(|| clash("the batch dimensions do not broadcast".into()))?;
        let shared = b_batch.iter().all(|&len| len == 1);
        for (name, matrix) in [("a", m * k), ("b", if shared { 0 } else { k * n })] {
            let count = batch.iter().fold(matrix, |count, &len| count.saturating_mul(len));
            let what = || format!("the element count of `{name}`, broadcast to the batch {batch:?},");
            Check(Self::NAME).limit(count, MAX_ELEMENTS, what)?;
        }
        let a = self.a.broadcast_to([&batch[..], &[m, k]].concat())?;
        // One matrix for the whole batch makes the rows of `a` one tall matrix.
        match shared {
            true => Ok((a, b.reshape([k, n])?)),
            false => Ok((a, b.broadcast_to([&batch[..], &[k, n]].concat())?)),
        }
    }

    fn operands(&self) -> Result<Operands> {
        let (lhs, rhs) = self.broadcast()?;
        let rhs = Rhs::Matrices(rhs);
        Ok(Operands {
            lhs,
            rhs,
            norm: None,
            scales: None,
            choice: None,
            parts: 1,
            bias: None,
            residual: None,
            then: self.then.clone(),
            activation: Activation::Identity,
            precision: self.precision,
        })
    }
}

impl Op for Matmul {
    const NAME: &str = "matmul";
    const ERROR_FLOOR: f64 = 0.1;
    const IN_PLACE: &[&str] = &NUMBERED;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Kernel;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        [("a", &self.a), ("b", &self.b)]
            .into_iter()
            .chain(self.then.iter().flat_map(Formula::inputs))
            .collect()
    }

    fn problem(&self) -> Result<Problem> {
        Check(Self::NAME)
            .argument(self.a.dtype() != DType::Bool, || "`a` is bool, but must hold numbers".into())?;
        Check(Self::NAME).dtype("b", &self.b, &[self.a.dtype()])?;
        let operands = self.operands()?;
        if self.a.dtype() == DType::I8 {
            let k = operands.rhs.size().0;
            Check(Self::NAME).limit(k, MAX_EXACT_K, || format!("an inner length of {k} in i8"))?;
        }
        let mut shape = operands.result_shape();
        if let Some(then) = &self.then {
            Check(Self::NAME).argument(self.a.rank().min(self.b.rank()) > 1, || {
                "a product with a vector takes no expression".into()
            })?;
            check_then(Check(Self::NAME), then, &shape, self.a.dtype())?;
        }
        let rank = shape.len();
        if self.b.rank() == 1 {
            shape.remove(rank - 1);
        }
        if self.a.rank() == 1 {
            shape.remove(rank - 2);
        }
        operands.problem(shape, self.a.bytes() + self.b.bytes())
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Kernel>> {
        problem.plans(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        self.operands()?.launch(launch, problem, kernel, out)
    }

    fn cost(problem: &Problem) -> Cost {
        problem.cost()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        problem.settings()
    }

    fn sample(&self, problem: &Problem, input: &str) -> Option<Fill> {
        problem.sample(input)
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        self.operands()?.reference(problem, false)
    }
}

impl Listed for Matmul {
    const VARIANTS: &[&str] = Kernel::FOR_TENSORS;
    const UNREACHED: &[(&str, &str)] = Kernel::UNREACHED;

    fn from_args(args: &mut Args) -> Result<Self> {
        let precision = args.optional_attr("precision")?.unwrap_or_default();
        let mut operand = |name: &str| match args.optional_attr(&format!("transpose_{name}"))? {
            Some(true) => args.tensor(name)?.transpose(-2, -1),
            _ => args.tensor(name),
        };
        Ok(Self { a: operand("a")?, b: operand("b")?, then: crate::then_from_args(args)?, precision })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let mut cases =
            vec![
                case(dtype, &[1, 1], &[1, 1]),
                case(dtype, &[2, 0], &[0, 3]),
                case(dtype, &[0, 4], &[4, 3]),
                case(dtype, &[37], &[37]),
                case(dtype, &[37], &[2, 37, 5]),
                case(dtype, &[3, 700], &[700, 150]),
                case(dtype, &[2, 1, 33, 48], &[3, 48, 17]),
                case(dtype, &[128, 64], &[64, 128]),
                case(dtype, &[131, 701], &[701, 259]),
                case(dtype, &[2, 136, 520], &[2, 520, 72]),
                case(dtype, &[1100, 9], &[9, 1100]),
                // A bad value spoils its own row or column, and no other.
                Case::new()
                    .filled("a", dtype, [3, 2], Fill::Values(vec![nan, 1.0, 1.0, 2.0, inf, 1.0]))
                    .filled("b", dtype, [2, 3], Fill::Values(vec![1.0, 0.0, 1.0, 2.0, 3.0, -inf])),
            ];
        if dtype == DType::F32 {
            let filled = |dtype, a: &[usize], b: &[usize], fill: Fill| {
                Case::new().filled("a", dtype, a, fill.clone()).filled("b", dtype, b, fill)
            };
            cases.extend([
                transposed(case(dtype, &[2, 301, 530], &[2, 530, 70]), "ab"),
                case(dtype, &[2, 33, 70], &[2, 70, 2100]),
                // TF32 holds these exactly.
                filled(dtype, &[70, 44], &[44, 136], Fill::Below(2048)).attr("precision", "reduced"),
                filled(DType::I8, &[2, 70, 160], &[160, 96], Fill::Uniform(129.0)),
                filled(DType::I8, &[3, 0], &[0, 2], Fill::Uniform(129.0)),
                filled(DType::I32, &[2, 33, 70], &[70, 21], Fill::Uniform(3000.0)),
                filled(DType::I64, &[5, 70], &[70, 40], Fill::Uniform(1e6)),
                filled(DType::F64, &[65, 130], &[130, 47], Fill::Uniform(1.0)),
                case(dtype, &[2, 70, 40], &[40, 72])
                    .random("x0", dtype, [2, 70, 72])
                    .attr("then", "product tanh x0 mul"),
                // The sum is past what an f32 counts exactly.
                filled(DType::I8, &[2001], &[2001], Fill::Values(vec![-127.0; 2001])),
            ]);
        }
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = |m, k, n| case(DType::F32, &[m, k], &[k, n]).constant(&["a", "b"]);
        vec![long(1, 1 << 20, 1), long(2, 100_003, 5), transposed(long(17, 100_003, 3), "b")]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let batch: Vec<_> = (0..draw.size(0..=2)).map(|_| draw.size(1..=3)).collect();
        let (m, k, n) = (draw.size(1..=24), draw.width(), draw.width());
        let [a, b] = [[m, k], [k, n]].map(|matrix| [draw.broadcastable(&batch), matrix.into()].concat());
        match draw.size(0..=5) {
            5 => Case::new().filled("a", DType::I8, a, Fill::Uniform(129.0)).filled(
                "b",
                DType::I8,
                b,
                Fill::Uniform(129.0),
            ),
            _ => case(dtype, &a, &b),
        }
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            let sizes = [(4096, DType::BF16), (8192, DType::BF16), (4096, DType::F16), (4096, DType::F32)];
            let mut cases: Vec<_> = sizes.map(|(n, dtype)| case(dtype, &[n, n], &[n, n])).into();
            cases.push(case(DType::BF16, &[128, 16384], &[16384, 128]));
            cases.push(case(DType::BF16, &[1, 8192], &[8192, 8192]));
            return cases;
        }
        let sized = |[m, k, n]: [usize; 3]| case(DType::F32, &[m, k], &[k, n]);
        let squares = [64, 128, 256, 512, 1024, 2048, 4096].map(|n| sized([n; 3]));
        let primes = [[127; 3], [1021, 769, 1291]].map(sized);
        let few_rows = [1, 4, 16, 64].map(|m| sized([m, 2048, 8192]));
        let layouts = ["a", "b", "ab"].map(|names| transposed(sized([1024; 3]), names));
        let batches = [[32, 128, 64, 128], [256, 32, 32, 32]]
            .map(|[batch, m, k, n]| case(DType::F32, &[batch, m, k], &[batch, k, n]));
        // The layers of a 135M and of a 7B model.
        let layers =
            [[512, 576, 1536], [512, 1536, 576], [16, 4096, 4096], [256, 4096, 11008], [256, 11008, 4096]];
        [
            &squares[..],
            &primes,
            &few_rows,
            &layouts,
            &batches,
            &layers.map(|sides| transposed(sized(sides), "b")),
        ]
        .concat()
    }
}

/// The same product, with the operands that `names` has the letters of stored as their transposes.
fn transposed(mut case: Case, names: &str) -> Case {
    for input in case.inputs.iter_mut().filter(|input| names.contains(input.name)) {
        let rank = input.shape.len();
        input.shape.swap(rank - 2, rank - 1);
        case.attrs.insert(format!("transpose_{}", input.name), true.into());
    }
    case
}

fn case(dtype: DType, a: &[usize], b: &[usize]) -> Case {
    Case::new().random("a", dtype, a).random("b", dtype, b)
}
