//! The trait that ties an operator to the rest of kiln.

mod fields;
mod fill;
mod outputs;
mod summary;
mod variant;
mod wanted;

use std::{
    any::Any,
    fmt::Debug,
    hash::Hash,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

pub use fields::Setting;
pub use fill::Fill;
pub use outputs::Outputs;
pub use summary::Summary;
pub use variant::{Steps, Variant};
pub use wanted::Wanted;

use crate::{Cost, Device, Error, Launch, Output, Plan, Result, Rounded, Tensor};

/// An operator, together with the arguments of one call.
///
/// A simple one has a [`Summary`] as its problem, and [`Steps`] or a list of tile sizes as its variant. It then needs only
/// [`inputs`](Self::inputs), [`problem`](Self::problem) and [`launch`](Self::launch).
pub trait Op: Sized + 'static {
    /// Its name in errors, case files and benchmarks.
    const NAME: &str;

    /// The name of its first result, unless a [`Summary`] [names](Summary::named) that.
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
    /// the problem is kept for that, so it should hold no tensor. A [`Summary`] takes them by [`Summary::options`].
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

    /// What kiln adds to the [options](Summary::options) of a problem that is a [`Summary`]. [`fields!`](crate::fields) gives it.
    fn options(&self) -> impl Hash {}

    /// The shape and type of the result.
    fn output(problem: &Self::Problem) -> Output {
        const CURE: &str = "implement `Op::output`, or make the operator's `Problem` a `Summary`";
        // Types cannot be compared at compile time, but nearly all differ in size.
        const { assert!(size_of::<Self::Problem>() == size_of::<Summary>(), "{}", CURE) };
        Summary::of(problem).expect(CURE).output().clone()
    }

    /// The name of that result.
    fn output_name(problem: &Self::Problem) -> &'static str {
        Summary::of(problem).and_then(Summary::name).unwrap_or(Self::OUTPUT)
    }

    /// Its other results, by name. [`Launch::outputs`] has them after the first.
    fn further_outputs(problem: &Self::Problem) -> Vec<(&'static str, Output)> {
        Summary::of(problem).map_or_else(Vec::new, Summary::further_outputs)
    }

    /// The plans that can run `problem` on `device`, best guess first. No two have the same name.
    fn plans(problem: &Self::Problem, device: &Device) -> Vec<Plan<Self::Variant>> {
        Self::Variant::default_plans(&Self::output(problem), device)
    }

    /// Queues the kernels of one plan. Not every result is empty. `out` matches [`output`](Self::output), and
    /// overlaps neither itself nor an input, but as [`IN_PLACE`](Self::IN_PLACE) allows.
    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Self::Problem,
        variant: &Self::Variant,
        out: &Tensor,
    ) -> Result<()>;

    /// The work that any variant must do, for benchmarks and counters.
    fn cost(problem: &Self::Problem) -> Cost {
        Summary::of(problem).map_or_else(Cost::default, Summary::cost)
    }

    /// Whether [`cost`](Self::cost) is the real work. If that depends on what the tensors hold, it is only
    /// the most, and times are not judged by it.
    fn cost_is_exact(problem: &Self::Problem) -> bool {
        Summary::of(problem).map_or_else(|| Self::cost(problem) != Cost::default(), |summary| summary.exact)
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

    /// The results one after another, each in row-major order, computed on the host in `f64`. Only tests need it.
    fn reference(&self, _problem: &Self::Problem) -> Result<Vec<f64>> {
        Err(Error::Argument {
            op: Self::NAME,
            reason: "to be tested, it must implement `Op::reference`".into(),
        })
    }

    /// What tests hold `variant` to in place of [`reference`](Self::reference), if it rounds values on the way, and one
    /// [`extra_tolerance`](Self::extra_tolerance) for all results would be too wide to find a fault. The tuner does not use it.
    fn rounded_reference(
        &self,
        _problem: &Self::Problem,
        _variant: &Self::Variant,
    ) -> Result<Option<Rounded>> {
        Ok(None)
    }
}

/// Every result of a call, by name.
pub(crate) fn results<O: Op>(problem: &O::Problem) -> Vec<(&'static str, Output)> {
    let mut all = O::further_outputs(problem);
    all.insert(0, (O::output_name(problem), O::output(problem)));
    all
}

/// The checked description of a call of `op`, whose inputs are `inputs`.
pub(crate) fn describe<O: Op>(op: &O, inputs: &[(&'static str, &Tensor)]) -> Result<O::Problem> {
    let mut problem = op.problem()?;
    if let Some(summary) = (&mut problem as &mut dyn Any).downcast_mut::<Summary>() {
        summary.count_reads(inputs);
        summary.add_options(op.options());
    }
    Ok(problem)
}

/// The [`Launch`] of a call of `O` whose arguments have been checked. Only kiln makes one, so [`Op::launch`] can trust its
/// arguments. To run another operator, use [`Launch::run`]:
///
/// ```compile_fail,E0308
/// # use kiln_launch::{Op, OpLaunch, Result, Tensor};
/// fn sneak<A: Op, B: Op>(launch: &mut OpLaunch<A>, other: &B, variant: &B::Variant, out: &Tensor) -> Result<()> {
///     other.launch(launch, &other.problem()?, variant, out)
/// }
/// ```
pub struct OpLaunch<'a, 'context, O> {
    launch: &'a mut Launch<'context>,
    op: PhantomData<fn(O) -> O>,
}

impl<'a, 'context, O> OpLaunch<'a, 'context, O> {
    pub(crate) fn new(launch: &'a mut Launch<'context>) -> Self {
        Self { launch, op: PhantomData }
    }
}

impl<'context, O> Deref for OpLaunch<'_, 'context, O> {
    type Target = Launch<'context>;

    fn deref(&self) -> &Self::Target {
        self.launch
    }
}

impl<O> DerefMut for OpLaunch<'_, '_, O> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.launch
    }
}
