//! The type of each step of a formula, promoted as in PyTorch.

use std::sync::Arc;

use kiln_launch::{Check, DType, Result};

use super::{Constant, Formula, formula::Step, function::Domain};

#[derive(Clone, Copy, PartialEq)]
enum Type {
    /// A bool, or a whole number that is no tensor's. It takes the type of whatever it meets.
    Weak,
    Integer(DType),
    Float,
}

impl Type {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Float, _) | (_, Self::Float) => Self::Float,
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.promote(b)),
            (Self::Weak, strong) | (strong, Self::Weak) => strong,
        }
    }
}

/// How a step's value is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Class {
    Float,
    Signed,
    /// With its greatest value, at which it wraps.
    Unsigned(u32),
}

/// The two types that a formula is computed in, and which of them each step has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Typing {
    pub(super) floats: DType,
    pub(super) wholes: DType,
    pub(super) classes: Arc<[Class]>,
}

impl Typing {
    pub(super) fn is_whole(&self, step: usize) -> bool {
        self.classes[step] != Class::Float
    }

    /// Whether `step`, which is number `at`, computes on integers. A comparison may compute on floats, and give an integer.
    pub(super) fn takes_wholes(&self, step: Step, at: usize) -> bool {
        match step {
            Step::Binary(function, a, b) if function.is_comparison() => self.is_whole(a) && self.is_whole(b),
            _ => self.is_whole(at),
        }
    }

    /// The bits of `constant` as step number `at`, unless that is an integer which cannot hold it.
    pub(super) fn bits(&self, constant: Constant, at: usize) -> Option<u64> {
        match if self.is_whole(at) { self.wholes } else { self.floats } {
            DType::F64 => Some(constant.value().to_bits()),
            DType::F32 => Some((constant.value() as f32).to_bits().into()),
            dtype => constant.whole(dtype).map(i64::cast_unsigned),
        }
    }
}

impl Formula {
    /// The type that those of its tensors promote to which are floats, or else which are integers.
    fn widest(&self, is_float: bool) -> Option<DType> {
        let dtypes = self.tensors().iter().map(|tensor| tensor.dtype());
        dtypes.filter(|&dtype| dtype != DType::Bool && dtype.is_float() == is_float).reduce(DType::promote)
    }

    /// `otherwise` is the type of a formula that has no tensor but bools.
    fn types(&self, otherwise: DType) -> Vec<Type> {
        // A fill of integers is exact, however its constants are written.
        let counts = !otherwise.is_float() && self.widest(true).or(self.widest(false)).is_none();
        let mut types = Vec::<Type>::with_capacity(self.program.steps.len());
        for step in self.program.steps.iter() {
            types.push(match *step {
                Step::Tensor(at) => match self.tensors()[at].dtype() {
                    DType::Bool => Type::Weak,
                    dtype if dtype.is_float() => Type::Float,
                    dtype => Type::Integer(dtype),
                },
                Step::Constant(index) => match self.constants[index] {
                    Constant::Whole(_) => Type::Weak,
                    constant if counts && constant.whole(otherwise.arithmetic()).is_some() => Type::Weak,
                    Constant::Float(_) => Type::Float,
                },
                Step::Position => Type::Weak,
                Step::Binary(function, ..) if function.is_comparison() => Type::Weak,
                _ if step.domain() == Domain::Floats => Type::Float,
                Step::Unary(_, x) | Step::RoundTo(_, x) => types[x],
                Step::Binary(_, a, b) | Step::Select(_, a, b) => types[a].and(types[b]),
                Step::Product | Step::Uniform(_) | Step::Coordinate(_) | Step::Lookup(..) => Type::Float,
            });
        }
        types
    }

    /// The type of its first result, if that is no bool. Refuses a step that its operands' types do not have.
    pub(super) fn check_types(&self, check: Check, otherwise: DType) -> Result<DType> {
        let (types, floats, integers) = (self.types(otherwise), self.widest(true), self.widest(false));
        for (step, own) in self.program.steps.iter().zip(&types) {
            step.check_operands(check, *own != Type::Float)?;
        }
        let dtype = match types[self.program.roots[0]] {
            Type::Float => floats.unwrap_or(if otherwise.is_float() { otherwise } else { DType::F32 }),
            Type::Integer(_) | Type::Weak => integers.or(floats).unwrap_or(otherwise),
        };
        if integers.is_some() || !dtype.is_float() || self.has_bit_operation() {
            let typing = self.typing(dtype.arithmetic());
            for (at, step) in self.program.steps.iter().enumerate() {
                if let Step::Constant(index) = *step {
                    let constant = self.constants[index];
                    check.argument(typing.bits(constant, at).is_some(), || {
                        format!("the constant {} is no {}", constant.value(), typing.wholes)
                    })?;
                }
            }
        }
        Ok(dtype)
    }

    fn has_bit_operation(&self) -> bool {
        self.program.steps.iter().any(|step| step.domain() == Domain::Integers)
    }

    /// Its types in a kernel that takes its results as `arithmetic`.
    pub(super) fn typing(&self, arithmetic: DType) -> Typing {
        let (steps, integers) = (&self.program.steps, self.widest(false));
        let has = |wide: DType| {
            arithmetic == wide || self.tensors().iter().any(|tensor| tensor.dtype().arithmetic() == wide)
        };
        // Among floats alone, a weak step is one too, and needs no conversion.
        let has_wholes = integers.is_some() || !arithmetic.is_float() || self.has_bit_operation();
        let class = |own: Type| match own {
            Type::Integer(DType::U8) => Class::Unsigned(u8::MAX.into()),
            Type::Integer(DType::U32) => Class::Unsigned(u32::MAX),
            Type::Integer(_) | Type::Weak if has_wholes => Class::Signed,
            _ => Class::Float,
        };
        let typing = Typing {
            floats: if has(DType::F64) { DType::F64 } else { DType::F32 },
            wholes: if has(DType::I64) { DType::I64 } else { DType::I32 },
            classes: self.types(arithmetic).into_iter().map(class).collect(),
        };
        // A constant that only floats meet is one of them, and so may be past the integers' range.
        let is_read_whole = |constant: usize| {
            let reads = |(at, step): (usize, &Step)| {
                step.operands().any(|x| x == constant) && typing.takes_wholes(*step, at)
            };
            self.program.roots.contains(&constant) || steps.iter().enumerate().any(reads)
        };
        let settle = |(at, &class): (usize, &Class)| match steps[at] {
            Step::Constant(_) if class != Class::Float && !is_read_whole(at) => Class::Float,
            _ => class,
        };
        Typing { classes: typing.classes.iter().enumerate().map(settle).collect(), ..typing }
    }

    /// Whether it divides integers, in a kernel that takes its results as `arithmetic`. A zero is then an error.
    pub fn divides_integers(&self, arithmetic: DType) -> bool {
        let divides = |step: &Step| step.divisor().is_some();
        self.program.steps.iter().any(divides) && {
            let typing = self.typing(arithmetic);
            self.program.steps.iter().enumerate().any(|(at, step)| divides(step) && typing.is_whole(at))
        }
    }
}
