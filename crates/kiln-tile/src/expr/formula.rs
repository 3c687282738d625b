//! An expression as a list of steps, with its shape and types.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use kiln_launch::{Check, DType, Error, Output, Result, Tensor, broadcast_shapes};

use super::{Binary, Constant, Expr, Node, Unary, function::Domain};

/// The most steps in an expression.
pub const MAX_STEPS: usize = 256;

/// The most tensors in an expression.
pub const MAX_TENSORS: usize = 12;

/// The most dimensions of a tensor that is looked up.
pub(super) const MAX_INDICES: usize = 4;

/// The names of an operator's tensors, where it takes any number.
pub const NUMBERED: [&str; 32] = [
    "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
    "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x29", "x30",
    "x31",
];

/// One value. Numbers are places among the tensors, the constants or the earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Tensor(usize),
    Constant(usize),
    Product,
    Position,
    /// With the place of its seed among the constants.
    Uniform(usize),
    Coordinate(usize),
    /// A tensor, the number of indices that were given, and the first of them.
    Lookup(usize, usize, [usize; MAX_INDICES]),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    Select(usize, usize, usize),
    RoundTo(DType, usize),
}

impl Step {
    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Unary(function, _) => function.domain(),
            Self::Binary(function, ..) => function.domain(),
            Self::RoundTo(..) => Domain::Floats,
            _ => Domain::All,
        }
    }

    /// The steps whose values it computes on. A condition is none of them.
    pub(super) fn operands(self) -> impl Iterator<Item = usize> {
        match self {
            Self::Unary(_, x) | Self::RoundTo(_, x) => [Some(x), None],
            Self::Binary(_, a, b) | Self::Select(_, a, b) => [Some(a), Some(b)],
            _ => [None; 2],
        }
        .into_iter()
        .flatten()
    }

    /// The step that it divides by, if an integer zero is an error there.
    pub(super) fn divisor(self) -> Option<usize> {
        if let Self::Binary(function, _, b) = self { function.is_division().then_some(b) } else { None }
    }

    /// Refuses a bit operation, unless its operands `are_whole`, and a rounding to any type but a narrow float.
    pub(super) fn check_operands(self, check: Check, are_whole: bool) -> Result<()> {
        let name = match self {
            Self::Unary(function, _) => function.name(),
            Self::Binary(function, ..) => function.name(),
            Self::RoundTo(dtype, _) => {
                return check.argument(DType::FLOATS.contains(&dtype), || {
                    format!("`round_to` takes f32, f16 or bf16, but is given {dtype}")
                });
            }
            _ => return Ok(()),
        };
        check.argument(are_whole || self.domain() != Domain::Integers, || {
            format!("`{name}` takes integers and bools, but is given a float")
        })
    }
}

/// What a kernel is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub(super) steps: Arc<[Step]>,
    /// The steps that are results.
    pub(super) roots: Arc<[usize]>,
}

impl Program {
    /// A number that tells programs apart, and is the same in every process.
    pub fn fingerprint(&self) -> usize {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish() as u32 as usize
    }
}

/// Some expressions over the same elements, as one list of steps.
#[derive(Clone, Debug)]
pub struct Formula {
    pub(super) program: Program,
    tensors: Vec<Tensor>,
    pub(super) constants: Vec<Constant>,
    is_truth: bool,
    too_long: bool,
}

#[derive(Default)]
struct Lowering {
    steps: Vec<Step>,
    /// For each step, a float type that holds all its values because they are a tensor's.
    stored: Vec<Option<DType>>,
    /// For each step, whether it is a bool.
    truths: Vec<bool>,
    nodes: Vec<(*const Node, usize)>,
    tensors: Vec<Tensor>,
    constants: Vec<Constant>,
    too_long: bool,
}

impl Lowering {
    /// The step of `expr`. Equal steps are made once. Equal constants are not, so that their values do not
    /// decide what is compiled.
    fn lower(&mut self, expr: &Expr) -> usize {
        if let Some(&(_, at)) = self.nodes.iter().find(|(node, _)| *node == Arc::as_ptr(&expr.node)) {
            return at;
        }
        self.too_long |= self.nodes.len() >= 4 * MAX_STEPS;
        let mut constant = |constant| {
            self.constants.push(constant);
            self.constants.len() - 1
        };
        let step = match &*expr.node {
            _ if self.too_long => return 0,
            Node::Tensor(tensor) => Step::Tensor(self.tensor(tensor)),
            Node::Coordinate(number) => Step::Coordinate(*number),
            Node::Lookup(tensor, indices) => {
                let steps = std::array::from_fn(|dim| indices.get(dim).map_or(0, |index| self.lower(index)));
                Step::Lookup(self.tensor(tensor), indices.len(), steps)
            }
            Node::Constant(value) => Step::Constant(constant(*value)),
            Node::Uniform(seed) => Step::Uniform(constant(Constant::Whole(*seed as i64))),
            Node::Product => Step::Product,
            Node::Position => Step::Position,
            Node::Unary(function, x) => Step::Unary(*function, self.lower(x)),
            Node::RoundTo(dtype, x) => Step::RoundTo(*dtype, self.lower(x)),
            Node::Binary(function, [a, b]) if function.is_comparison() => {
                let [a, b] = self.lower_compared(a, b);
                Step::Binary(*function, a, b)
            }
            Node::Binary(function, [a, b]) => Step::Binary(*function, self.lower(a), self.lower(b)),
            Node::Select([condition, a, b]) => {
                Step::Select(self.lower(condition), self.lower(a), self.lower(b))
            }
            Node::TooLong => {
                self.too_long = true;
                return 0;
            }
        };
        let step = self.logical(step);
        let at = self.steps.iter().position(|other| *other == step).unwrap_or_else(|| self.push(step));
        self.nodes.push((Arc::as_ptr(&expr.node), at));
        at
    }

    /// `step`, or if it is a bit operation of bools, one that floats have too.
    fn logical(&mut self, step: Step) -> Step {
        match step {
            _ if !step.operands().all(|operand| self.is_truth(operand)) => step,
            Step::Unary(Unary::BitwiseNot, x) => {
                self.constants.push(Constant::Whole(0));
                Step::Binary(Binary::Eq, x, self.push(Step::Constant(self.constants.len() - 1)))
            }
            Step::Binary(Binary::BitwiseAnd, a, b) => Step::Binary(Binary::Mul, a, b),
            Step::Binary(Binary::BitwiseOr, a, b) => Step::Binary(Binary::Maximum, a, b),
            Step::Binary(Binary::BitwiseXor, a, b) => Step::Binary(Binary::Ne, a, b),
            _ => step,
        }
    }

    fn is_truth(&self, step: usize) -> bool {
        self.truths.get(step) == Some(&true)
    }

    /// The steps of the two sides of a comparison. A constant is rounded to the type that the other side is stored in,
    /// so that a tensor filled with 0.1 equals 0.1.
    fn lower_compared(&mut self, a: &Expr, b: &Expr) -> [usize; 2] {
        let (value, other) = match (&*a.node, &*b.node) {
            (_, Node::Constant(value)) => (*value, self.lower(a)),
            (Node::Constant(_), _) => {
                let [b, a] = self.lower_compared(b, a);
                return [a, b];
            }
            _ => return [self.lower(a), self.lower(b)],
        };
        let rounded =
            self.stored(other).map(|dtype| dtype.round(value.value())).filter(|value| value.is_finite());
        self.constants.push(rounded.map_or(value, Constant::Float));
        [other, self.push(Step::Constant(self.constants.len() - 1))]
    }

    fn tensor(&mut self, tensor: &Tensor) -> usize {
        self.tensors.iter().position(|other| other.is(tensor)).unwrap_or_else(|| {
            self.tensors.push(tensor.clone());
            self.tensors.len() - 1
        })
    }

    fn stored(&self, step: usize) -> Option<DType> {
        self.stored.get(step).copied().flatten()
    }

    fn push(&mut self, step: Step) -> usize {
        let holds = |dtype: DType, at: usize| match self.steps.get(at) {
            Some(&Step::Constant(index)) => {
                let value = self.constants[index].value();
                dtype.round(value) == value
            }
            _ => self.stored(at) == Some(dtype),
        };
        let stored = match step {
            Step::Tensor(at) | Step::Lookup(at, ..) => {
                Some(self.tensors[at].dtype()).filter(|dtype| dtype.is_float())
            }
            Step::RoundTo(dtype, _) => Some(dtype),
            Step::Unary(Unary::Neg | Unary::Abs | Unary::Relu, x) => self.stored(x),
            Step::Binary(Binary::Maximum | Binary::Minimum, a, b) | Step::Select(_, a, b) => {
                self.stored(a).or(self.stored(b)).filter(|&dtype| holds(dtype, a) && holds(dtype, b))
            }
            _ => None,
        };
        self.truths.push(match step {
            Step::Tensor(at) | Step::Lookup(at, ..) => self.tensors[at].dtype() == DType::Bool,
            Step::Binary(Binary::Mul | Binary::Maximum | Binary::Minimum, a, b) | Step::Select(_, a, b) => {
                self.is_truth(a) && self.is_truth(b)
            }
            Step::Binary(function, ..) => function.is_comparison(),
            _ => false,
        });
        self.stored.push(stored);
        self.steps.push(step);
        self.steps.len() - 1
    }
}

/// It covers the steps and the constants, and not the tensors.
impl Hash for Formula {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.program.hash(state);
        for constant in &self.constants {
            match *constant {
                Constant::Whole(value) => (true, value as u64).hash(state),
                Constant::Float(value) => (false, value.to_bits()).hash(state),
            }
        }
    }
}

impl Formula {
    /// That of `roots`. What they share is computed once.
    pub fn new<'a>(roots: impl IntoIterator<Item = &'a Expr>) -> Self {
        let mut lowering = Lowering::default();
        let roots: Arc<[_]> = roots.into_iter().map(|root| lowering.lower(root)).collect();
        let is_truth = roots.first().is_some_and(|&root| lowering.is_truth(root));
        let Lowering { steps, tensors, constants, too_long, .. } = lowering;
        Self {
            is_truth,
            too_long: too_long || steps.len() > MAX_STEPS,
            program: Program { steps: steps.into(), roots },
            tensors,
            constants,
        }
    }

    /// That of `function(a, b)`, with no graph to walk.
    pub fn binary(function: Binary, a: &Tensor, b: &Tensor) -> Self {
        let steps = [Step::Tensor(0), Step::Tensor(1), Step::Binary(function, 0, 1)];
        let program = Program { steps: steps.into(), roots: [2].into() };
        Self {
            program,
            tensors: vec![a.clone(), b.clone()],
            constants: Vec::new(),
            is_truth: function.is_comparison(),
            too_long: false,
        }
    }

    /// Its steps, without its arguments.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Its tensors, in the order that they first appear.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Those, as an operator's inputs: `x0`, `x1` and so on.
    pub fn inputs(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        NUMBERED.into_iter().zip(&self.tensors)
    }

    /// The operations for each element.
    pub fn flops(&self) -> usize {
        self.program
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Unary(..) | Step::Binary(..) | Step::Select(..)))
            .count()
    }

    /// Refuses [`Expr::product`] unless there is a `product`, and positions unless there are `positions`.
    pub fn check_leaves(&self, check: Check, product: bool, positions: bool) -> Result<()> {
        let has = |wanted: fn(&Step) -> bool| self.program.steps.iter().any(wanted);
        check.argument(product || !has(|step| *step == Step::Product), || {
            "only an epilogue has a `product`".into()
        })?;
        check.argument(positions || !has(|step| matches!(step, Step::Position | Step::Uniform(_))), || {
            "only `Map` takes positions and random numbers".into()
        })
    }

    /// Refuses it if it has too many steps or tensors.
    pub fn check_size(&self, check: Check) -> Result<()> {
        if self.too_long {
            return Err(Error::TooLarge {
                op: check.0,
                what: "the number of steps".into(),
                limit: MAX_STEPS,
            });
        }
        check.limit(self.tensors.len(), MAX_TENSORS, || {
            format!("an expression of {} tensors", self.tensors.len())
        })
    }

    /// Checks it, and gives the shape that its tensors broadcast to and the type that they promote to. With no
    /// tensor but bools that is `otherwise`, and so it is for floats from integers, if it is a float type.
    pub fn check(&self, check: Check, otherwise: DType) -> Result<Output> {
        self.check_size(check)?;
        let is_indexed =
            self.program.steps.iter().any(|step| matches!(step, Step::Coordinate(_) | Step::Lookup(..)));
        check.argument(!is_indexed, || {
            "only attention's expressions take indices and lookups; use `Gather`".into()
        })?;
        let mut shape = Vec::new();
        for tensor in &self.tensors {
            shape = broadcast_shapes(&shape, tensor.shape()).ok_or_else(|| Error::Shape {
                op: check.0,
                reason: format!("shapes {shape:?} and {:?} do not broadcast", tensor.shape()),
            })?;
        }
        Output::new(shape, self.check_types(check, otherwise)?)
    }

    /// Whether the first result is always 0 or 1, and so by default a bool.
    pub fn is_truth(&self) -> bool {
        self.is_truth
    }

    /// The constant of this number, which is a seed.
    pub(super) fn seed(&self, index: usize) -> u64 {
        self.constants[index].whole(DType::I64).unwrap_or(0).cast_unsigned()
    }
}

impl Constant {
    pub(super) fn value(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Whole(value) => value as f64,
        }
    }

    /// Its value, if the integer type `dtype` holds that.
    pub(super) fn whole(self, dtype: DType) -> Option<i64> {
        match self {
            Self::Whole(value) => Some(value),
            Self::Float(value) => Some(value as i64).filter(|&whole| whole as f64 == value),
        }
        .filter(|&whole| dtype.wrap(whole) == whole)
    }
}
