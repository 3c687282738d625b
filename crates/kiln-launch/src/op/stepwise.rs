//! Operators that have one way of working on a device, and may be made of others.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::FixedState;
use serde::{Deserialize, Serialize};

use crate::{Cost, Device, Grid, Launch, Op, Output, Plan, Result, Tensor, Variant};

/// The short way to be an [`Op`], where there is nothing to tune. Its items mean what that trait's do.
#[allow(missing_docs)]
pub trait Stepwise: Sized + 'static {
    const NAME: &str;
    const OUTPUT: &str = "out";
    const ERROR_FLOOR: f64 = 0.0;
    const IN_PLACE: &[&str] = &[];
    /// Whether [`describe`](Self::describe) gives every option to [`Summary::options`].
    const FULLY_DESCRIBED: bool = false;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)>;

    /// Checks the arguments, and describes the results.
    fn describe(&self) -> Result<Summary>;

    /// Queues the work: other operators by [`Launch::run`], and kernels after [`Launch::replan`].
    fn steps(&self, launch: &mut Launch, outs: &[Tensor]) -> Result<()>;

    fn reference(&self) -> Result<Vec<f64>>;
}

/// The results of a [`Stepwise`] call, and its work.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    output: Output,
    further: Vec<(&'static str, Output)>,
    cost: Cost,
    exact: bool,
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
            further: Vec::new(),
            exact: true,
            options: Options::default(),
        }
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
        options.hash(&mut self.options);
        self
    }

    /// Says that the work is only the most that it can be. See [`Op::cost_is_exact`].
    pub fn at_most(self) -> Self {
        Self { exact: false, ..self }
    }

    /// The first result.
    pub fn output(&self) -> &Output {
        &self.output
    }
}

/// The one variant of a [`Stepwise`] operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps;

impl Variant for Steps {
    const NAMES: &[&str] = &["steps"];

    fn name(&self) -> &'static str {
        Self::NAMES[0]
    }
}

impl<S: Stepwise> Op for S {
    const NAME: &str = <S as Stepwise>::NAME;
    const OUTPUT: &str = <S as Stepwise>::OUTPUT;
    const ERROR_FLOOR: f64 = <S as Stepwise>::ERROR_FLOOR;
    const IN_PLACE: &[&str] = <S as Stepwise>::IN_PLACE;
    const FULLY_DESCRIBED: bool = <S as Stepwise>::FULLY_DESCRIBED;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Stepwise::inputs(self)
    }

    fn problem(&self) -> Result<Summary> {
        let mut summary = self.describe()?;
        let read = |input: &Tensor| input.numel().min(input.layout.span().len()) * input.dtype.size();
        summary.cost.bytes += Stepwise::inputs(self).iter().map(|(_, input)| read(input)).sum::<usize>();
        Ok(summary)
    }

    fn output(summary: &Summary) -> Output {
        summary.output.clone()
    }

    fn further_outputs(summary: &Summary) -> Vec<(&'static str, Output)> {
        summary.further.clone()
    }

    fn plans(_: &Summary, device: &Device) -> Vec<Plan<Steps>> {
        vec![Plan { variant: Steps, grid: Grid { cubes: 1, units: 1 }, lanes: device.lanes(), scratch: 0 }]
    }

    fn launch(&self, launch: &mut Launch, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        self.steps(launch, &launch.outputs())
    }

    fn cost(summary: &Summary) -> Cost {
        summary.cost
    }

    fn cost_is_exact(summary: &Summary) -> bool {
        summary.exact
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        Stepwise::reference(self)
    }
}
