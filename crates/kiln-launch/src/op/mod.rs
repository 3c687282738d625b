//! The trait that ties an operator to the rest of kiln.

mod fill;
mod outputs;
mod stepwise;

use std::fmt::Debug;

pub use fill::Fill;
pub use outputs::Outputs;
use serde::{Serialize, de::DeserializeOwned};
pub use stepwise::{Steps, Stepwise, Summary};

use crate::{Cost, Device, Launch, Output, Plan, Result, Tensor};

/// An operator, together with the arguments of one call.
pub trait Op: Sized + 'static {
    /// Its name in errors, case files and benchmarks.
    const NAME: &str;

    /// The name of its first result.
    const OUTPUT: &str = "out";

    /// The least size that [`reference`](Self::reference) values are taken to have when an error
    /// is judged. It is above zero for operators whose results can cancel to nearly nothing.
    const ERROR_FLOOR: f64 = 0.0;

    /// The inputs that an output may be, as exactly the same view. Such an output is *state*: it keeps its values if
    /// the call fails before a kernel has written it, so check indices in a kernel of their own. Each of their elements
    /// must be read only to compute the element that replaces it, by the unit that stores that one: kernels are
    /// compiled as if their buffers were distinct.
    const IN_PLACE: &[&str] = &[];

    /// Whether [`Problem`](Self::Problem) holds every option, so that two calls with equal problems and
    /// layouts launch the same kernels with the same scalars. Their arguments are then packed only once, and
    /// the problem is kept for that, so it should hold no tensor.
    const FULLY_DESCRIBED: bool = false;

    /// Raise it when the kernels change, and what was tuned for them before is not used.
    const REVISION: u32 = 0;

    /// A checked description of a call: its shapes, types and options. A plan for one problem must
    /// suit every problem that equals it.
    type Problem: Debug + PartialEq;

    /// Its ways of doing the work.
    type Variant: Variant;

    /// Every tensor that it reads, by name.
    fn inputs(&self) -> Vec<(&'static str, &Tensor)>;

    /// Checks the arguments, and describes the call.
    fn problem(&self) -> Result<Self::Problem>;

    /// The shape and type of the result.
    fn output(problem: &Self::Problem) -> Output;

    /// Its other results, by name. [`Launch::outputs`] has them after the first.
    fn further_outputs(_problem: &Self::Problem) -> Vec<(&'static str, Output)> {
        Vec::new()
    }

    /// The plans that can run `problem` on `device`, best guess first. No two have the same name.
    fn plans(problem: &Self::Problem, device: &Device) -> Vec<Plan<Self::Variant>>;

    /// Queues the kernels of one plan. Not every result is empty. `out` matches [`output`](Self::output), and
    /// overlaps neither itself nor an input, but as [`IN_PLACE`](Self::IN_PLACE) allows.
    fn launch(
        &self,
        launch: &mut Launch,
        problem: &Self::Problem,
        variant: &Self::Variant,
        out: &Tensor,
    ) -> Result<()>;

    /// The work that any variant must do.
    fn cost(problem: &Self::Problem) -> Cost;

    /// Whether [`cost`](Self::cost) is the real work. If that depends on what the tensors hold, it is only
    /// the most, and times are not judged by it.
    fn cost_is_exact(_problem: &Self::Problem) -> bool {
        true
    }

    /// A bound on the error of each element that `variant` adds by rounding values on the way, as its
    /// operator's doc states. `largest` gives the greatest magnitude in the input of a name.
    fn extra_tolerance(
        _problem: &Self::Problem,
        _variant: &Self::Variant,
        _largest: &dyn Fn(&str) -> f64,
    ) -> f64 {
        0.0
    }

    /// The options that may change which variant is fastest. The tuner keeps problems apart by these, and
    /// by the types, layouts and rough sizes of their tensors.
    fn settings(_problem: &Self::Problem) -> Vec<(&'static str, usize)> {
        Vec::new()
    }

    /// The values that the tuner gives `input`, if it cannot take just any. Otherwise floats lie between
    /// -1 and 1, and integers between -100 and 100.
    fn sample(&self, _problem: &Self::Problem, _input: &str) -> Option<Fill> {
        None
    }

    /// The results one after another, each in row-major order, computed on the host in `f64`.
    fn reference(&self, problem: &Self::Problem) -> Result<Vec<f64>>;
}

/// One way to run an operator, with its block sizes.
pub trait Variant: Clone + Debug + Serialize + DeserializeOwned {
    /// Every name that [`name`](Self::name) can give.
    const NAMES: &[&str];

    /// The names of those that only hardware can prove, such as all that use TMA. They run only on request, except
    /// where they are [`PROVEN_ON`](Self::PROVEN_ON).
    const UNPROVEN: &[&str] = &[];

    /// Pairs of an unproven name and a [compute capability](crate::Gpu::capability) whose hardware has passed it. One
    /// architecture proves nothing of another.
    const PROVEN_ON: &[(&str, u32)] = &[];

    /// The names of the plainest ones. The tuner checks all others against the first of these that has a
    /// plan, or else against the best guess.
    const BASELINES: &[&str] = &[];

    /// For some of the names, the instructions that their CUDA machine code must have, such as `HMMA`.
    const CLAIMS: &[(&str, &[&str])] = &[];

    /// A stable name, by which users and tests pick it.
    fn name(&self) -> &'static str;

    /// Whether the variant called `name` may run on `device` without being asked for.
    fn is_proven(name: &str, device: &Device) -> bool {
        !Self::UNPROVEN.contains(&name)
            || device.capability().is_some_and(|own| Self::PROVEN_ON.contains(&(name, own)))
    }
}
