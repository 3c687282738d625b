//! The values of a case's inputs: as the case states them, or with one input in a class that breaks naive arithmetic.

use std::fmt;

use kiln_launch::{Case, DType, Fill, Input, Operator};
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// What becomes of an input's random values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    /// All are equal, so rounding errors all point one way and nothing varies.
    Constant,
    /// Their mean is far larger than their spread.
    Far,
    /// Their squares overflow.
    Huge,
    /// Their squares underflow.
    Tiny,
    /// They are whole numbers, with ties and zeros.
    Whole,
    /// They are multiplied by this. It shows how a result grows with the input.
    Scaled(f64),
}

impl Class {
    pub const ALL: [Self; 5] = [Self::Constant, Self::Far, Self::Huge, Self::Tiny, Self::Whole];

    /// How much larger its values are than the plain ones.
    pub fn magnitude(self, dtype: DType) -> f64 {
        match (self, dtype) {
            (Self::Constant, _) => 1.0,
            (Self::Far, DType::F16 | DType::BF16) => 32.0,
            (Self::Far, _) => 4096.0,
            (Self::Huge, DType::F16) => 1e3,
            (Self::Huge, _) => 1e25,
            (Self::Tiny, DType::F16) => 1e-4,
            (Self::Tiny, _) => 1e-25,
            (Self::Whole, _) => 4.0,
            (Self::Scaled(factor), _) => factor,
        }
    }

    /// `bound` is the largest that `value` can be.
    fn apply(self, value: f64, bound: f64, dtype: DType) -> f64 {
        let magnitude = self.magnitude(dtype);
        match self {
            Self::Constant => 0.7 * bound,
            Self::Far => magnitude * bound + value,
            Self::Whole => (magnitude * value).round(),
            Self::Huge | Self::Tiny | Self::Scaled(_) => magnitude * value,
        }
    }
}

/// An input of a case, by its number, and its class.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Twist {
    pub input: usize,
    pub class: Class,
}

impl Twist {
    /// One for each class, each of the next input that can take it, from number `first` on.
    pub fn all(operator: &Operator, case: &Case, first: usize) -> Vec<Self> {
        let twist = |(at, class): (usize, Class)| {
            let suits = |&input: &usize| {
                let input = &case.inputs[input];
                let is_large = class.magnitude(input.dtype) > 1.0;
                bound(input).is_some() && !(is_large && operator.moderate.contains(&input.name))
            };
            let inputs: Vec<_> = (0..case.inputs.len()).filter(suits).collect();
            inputs.get((first + at) % inputs.len().max(1)).map(|&input| Self { input, class })
        };
        Class::ALL.into_iter().enumerate().filter_map(twist).collect()
    }
}

/// The seed of a case's random values, and any twist.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Values {
    pub seed: u64,
    pub twist: Option<Twist>,
}

impl Values {
    /// Those of each input, in row-major order.
    pub fn of(self, case: &Case) -> impl Iterator<Item = (&Input, Vec<f64>)> {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        case.inputs.iter().enumerate().map(move |(at, input)| {
            let mut values = plain(input, &mut rng);
            if let Some((twist, bound)) = self.twist.filter(|twist| twist.input == at).zip(bound(input)) {
                values.iter_mut().for_each(|value| *value = twist.class.apply(*value, bound, input.dtype));
            }
            (input, values)
        })
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.twist.map_or(Ok(()), |Twist { input, class }| write!(f, ", with input {input} {class:?}"))
    }
}

/// The largest of an input's values, if they are random floats.
fn bound(input: &Input) -> Option<f64> {
    match input.fill {
        _ if !input.dtype.is_float() => None,
        Fill::Uniform(bound) => Some(bound),
        Fill::Below(bound) => Some(bound as f64),
        Fill::Diagonal(_) | Fill::Values(_) => None,
    }
}

fn plain(input: &Input, rng: &mut SmallRng) -> Vec<f64> {
    let elements = 0..input.shape.iter().product();
    match &input.fill {
        Fill::Uniform(bound) => elements.map(|_| rng.random_range(-bound..*bound)).collect(),
        Fill::Below(bound) => elements.map(|_| rng.random_range(0..*bound) as f64).collect(),
        Fill::Diagonal(value) => {
            let width = input.shape.last().unwrap_or(&1);
            elements.map(|at| if at / width % width == at % width { *value } else { 0.0 }).collect()
        }
        Fill::Values(values) => elements.zip(values.iter().cycle()).map(|(_, &value)| value).collect(),
    }
}
