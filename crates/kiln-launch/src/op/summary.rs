//! A ready-made description of a call, for operators that need none of their own.

use std::{
    any::Any,
    hash::{BuildHasher, Hash, Hasher},
};

use foldhash::fast::FixedState;

use crate::{Cost, Output, Tensor};

/// The results of a call, and its work. As an [`Op::Problem`](crate::Op::Problem), it answers `output`,
/// `further_outputs`, `cost` and `cost_is_exact`.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    output: Output,
    name: Option<&'static str>,
    further: Vec<(&'static str, Output)>,
    cost: Cost,
    pub(super) exact: bool,
    options: Options,
}

/// All the bytes that a value feeds to a hasher. Unequal values of one type give unequal bytes.
#[derive(Clone, Debug, Default, PartialEq)]
struct Options(Vec<u8>);

impl Hasher for Options {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        FixedState::default().hash_one(&self.0)
    }
}

impl Summary {
    /// One result, for `flops` operations. Each input and result counts as moved once.
    pub fn new(output: Output, flops: usize) -> Self {
        Self {
            cost: Cost { flops, bytes: output.bytes() },
            output,
            name: None,
            further: Vec::new(),
            exact: true,
            options: Options::default(),
        }
    }

    /// Gives the first result this name, in place of [`Op::OUTPUT`](crate::Op::OUTPUT).
    pub fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Adds another result, if there is one.
    pub fn and(mut self, name: &'static str, output: impl Into<Option<Output>>) -> Self {
        if let Some(output) = output.into() {
            self.cost.bytes += output.bytes();
            self.further.push((name, output));
        }
        self
    }

    /// Adds options that the kernels depend on, beyond the tensors' layouts. Their `Hash` must leave nothing out, as a
    /// derived one does not; give a float by its bits.
    pub fn options(mut self, options: impl Hash) -> Self {
        self.options.0.reserve(256);
        self.add_options(options);
        self
    }

    pub(super) fn add_options(&mut self, options: impl Hash) {
        options.hash(&mut self.options);
    }

    /// Says that the work is only the most that it can be. See [`Op::cost_is_exact`](crate::Op::cost_is_exact).
    pub fn at_most(self) -> Self {
        Self { exact: false, ..self }
    }

    /// The first result.
    pub fn output(&self) -> &Output {
        &self.output
    }

    /// Its name, if it was [given one](Self::named).
    pub fn name(&self) -> Option<&'static str> {
        self.name
    }

    /// The other results.
    pub fn further_outputs(&self) -> Vec<(&'static str, Output)> {
        self.further.clone()
    }

    /// The work.
    pub fn cost(&self) -> Cost {
        self.cost
    }

    /// Counts `inputs` as read once. kiln does that itself where a summary is all of the problem.
    pub fn reading(mut self, inputs: &[(&str, &Tensor)]) -> Self {
        self.count_reads(inputs);
        self
    }

    pub(super) fn of(problem: &dyn Any) -> Option<&Self> {
        problem.downcast_ref()
    }

    pub(super) fn count_reads(&mut self, inputs: &[(&str, &Tensor)]) {
        let read = |input: &Tensor| input.numel().min(input.layout.span().len()) * input.dtype.size();
        self.cost.bytes += inputs.iter().map(|(_, input)| read(input)).sum::<usize>();
    }
}

impl From<Output> for Summary {
    /// One result, for work that is not stated.
    fn from(output: Output) -> Self {
        Self::new(output, 0).at_most()
    }
}
