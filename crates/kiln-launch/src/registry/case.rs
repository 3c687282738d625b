//! Test and benchmark problems, as plain data. `kiln-check` turns them into tensors.

use std::{fmt, ops::RangeInclusive};

use serde_json::{Map, Value};

use crate::{DType, Fill};

/// One tensor of a [`Case`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Input {
    /// The argument's name.
    pub name: &'static str,
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values.
    pub fill: Fill,
}

/// The arguments of one call, with no device and no layout chosen.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Case {
    /// The tensors.
    pub inputs: Vec<Input>,
    /// The other arguments.
    pub attrs: Map<String, Value>,
}

impl Case {
    /// A case with no arguments yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of values between -1 and 1.
    pub fn random(self, name: &'static str, dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        self.filled(name, dtype, shape, Fill::Uniform(1.0))
    }

    /// Adds a tensor of the given values.
    pub fn filled(
        mut self,
        name: &'static str,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        fill: Fill,
    ) -> Self {
        self.inputs.push(Input { name, dtype, shape: shape.as_ref().to_vec(), fill });
        self
    }

    /// Adds a tensor with these values, in row-major order.
    pub fn values(
        self,
        name: &'static str,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        values: &[f64],
    ) -> Self {
        self.filled(name, dtype, shape, Fill::Values(values.to_vec()))
    }

    /// Adds a tensor of values between -1 and 1, with the type and shape of the first.
    pub fn another(self, name: &'static str) -> Self {
        let Input { dtype, shape, .. } = self.inputs[0].clone();
        self.random(name, dtype, shape)
    }

    /// Makes all values of the inputs with these `names` equal. Their value, 0.7, rounds in every sum.
    pub fn constant(self, names: &[&str]) -> Self {
        self.cycled(names, &[0.7])
    }

    /// Makes the values of the inputs with these `names` 0.7 and 0.1 in turn: sums round as for a constant, but there
    /// is a variance.
    pub fn alternating(self, names: &[&str]) -> Self {
        self.cycled(names, &[0.7, 0.1])
    }

    fn cycled(mut self, names: &[&str], values: &[f64]) -> Self {
        for input in self.inputs.iter_mut().filter(|input| names.contains(&input.name)) {
            input.fill = Fill::Values(repeated(values, &input.shape));
        }
        self
    }

    /// Adds an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.attrs.insert(name.to_string(), value.into());
        self
    }
}

/// `values` in turn, until they fill `shape`.
pub(super) fn repeated(values: &[f64], shape: &[usize]) -> Vec<f64> {
    values.iter().copied().cycle().take(shape.iter().product()).collect()
}

/// The shapes and attributes, as in `x=7x576 dim=-1`. A type that differs from the first is named.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.inputs.iter().map(|input| {
            let shape: Vec<_> = input.shape.iter().map(usize::to_string).collect();
            let text = format!("{}={}", input.name, shape.join("x"));
            let mixed = input.dtype != self.inputs[0].dtype;
            if mixed { format!("{text}:{}", input.dtype) } else { text }
        });
        let attrs = self.attrs.iter().map(|(name, value)| format!("{name}={value}"));
        f.write_str(&inputs.chain(attrs).collect::<Vec<_>>().join(" ").replace('"', ""))
    }
}

/// The choices that make a random [`Case`]. They come from a list of bytes, and smaller bytes give
/// smaller cases, so that a property test can shrink a failure.
#[derive(Clone)]
pub struct Draw {
    bytes: std::vec::IntoIter<u8>,
    /// The next width, if that is settled.
    width: Option<usize>,
}

impl Draw {
    /// Draws from `bytes`, and then from zeros.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into_iter(), width: None }
    }

    /// Draws the smallest case that has a row, and makes its first row `width` long.
    #[doc(hidden)]
    pub fn long(width: usize) -> Self {
        Self { width: Some(width), ..Self::new(Vec::new()) }
    }

    /// A number in `range`.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        let byte = usize::from(self.bytes.next().unwrap_or(0));
        range.start() + byte * (range.end() - range.start() + 1) / 256
    }

    /// The length of a row: as often ragged as a whole number of vectors.
    pub fn width(&mut self) -> usize {
        if let Some(width) = self.width.take() {
            width
        } else if self.flag() {
            32 * self.size(1..=3)
        } else {
            self.size(1..=80)
        }
    }

    /// A shape whose rank is in `rank`: short dimensions, and then a [`width`](Self::width).
    pub fn shape(&mut self, rank: RangeInclusive<usize>) -> Vec<usize> {
        let rank = self.size(rank.clone()).max(usize::from(self.width.is_some())).min(*rank.end());
        (1..=rank).map(|dim| if dim < rank { self.size(1..=5) } else { self.width() }).collect()
    }

    /// A shape that broadcasts to `shape`.
    pub fn broadcastable(&mut self, shape: &[usize]) -> Vec<usize> {
        let dropped = if self.flag() { self.size(0..=shape.len()) } else { 0 };
        shape[dropped..].iter().map(|&len| self.pick(&[len, len, len, 1])).collect()
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)]
    }

    /// True or false.
    pub fn flag(&mut self) -> bool {
        self.pick(&[false, true])
    }
}
