//! The trait that ties an operator to the rest of kiln.

use std::fmt::Debug;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Args, Case, DType, Device, Draw, Fill, Launch, Result, Tensor};

/// An operator, together with the arguments of one call.
pub trait Op: Sized + 'static {
    /// Its name in errors, case files and benchmarks.
    const NAME: &str;

    /// The name of its first result.
    const OUTPUT: &str = "out";

    /// The least size that [`reference`](Self::reference) values are taken to have when an error
    /// is judged. It is above zero for operators whose results can cancel to nearly nothing.
    const ERROR_FLOOR: f64 = 0.0;

    /// The inputs that an output may be, as exactly the same view. Each of their elements must be
    /// read only to compute the element that replaces it, by the unit that stores that one: kernels
    /// are compiled as if their buffers were distinct.
    const IN_PLACE: &[&str] = &[];

    /// Whether [`Problem`](Self::Problem) holds every option, so that two calls with equal problems and
    /// layouts launch the same kernels with the same scalars. A handle then packs their arguments once.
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
    fn slack(_problem: &Self::Problem, _variant: &Self::Variant, _largest: &dyn Fn(&str) -> f64) -> f64 {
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

/// What puts an operator in a list of [`Operator`](crate::Operator)s, from which it is tested,
/// benchmarked and replayed.
pub trait Listed: Op {
    /// The names of the variants that it ever has plans for.
    const VARIANTS: &[&str] = Self::Variant::NAMES;

    /// Other names that case files may use for it. Such a name becomes its attribute `function`.
    const ALIASES: &[&str] = &[];

    /// The inputs whose random values the tests never make large, because the result would then magnify the rounding
    /// of any `f32` arithmetic, as a softmax does that of large scores.
    const MODERATE: &[&str] = &[];

    /// The variants that no test case reaches with a CPU and lavapipe, each with the reason. Any other proven variant
    /// that passes no case fails the tests.
    const UNREACHED: &[(&str, &str)] = &[];

    /// The call that named tensors and attributes describe.
    fn from_args(args: &mut Args) -> Result<Self>;

    /// Fixed test problems for one float type: the edges, and sizes that cross every block.
    fn cases(dtype: DType) -> Vec<Case>;

    /// Fixed test problems in `f32` with very long sums. Equal terms make a plain running sum drift most.
    fn long_cases() -> Vec<Case> {
        Vec::new()
    }

    /// A random test problem.
    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case;

    /// The problems that the benchmark times on a device.
    fn benchmarks(_device: &Device) -> Vec<Case> {
        Vec::new()
    }
}

/// The shape and type of an operator's result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The type of the elements.
    pub dtype: DType,
}

impl Output {
    /// A result of this shape and type, if a tensor can be that large.
    pub fn new(shape: Vec<usize>, dtype: DType) -> Result<Self> {
        crate::Layout::contiguous(&shape)?;
        Ok(Self { shape, dtype })
    }

    /// A result with the shape and type of `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), dtype: tensor.dtype() }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the elements, in bytes.
    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }
}

/// The least work that a problem takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Floating-point operations; a multiply-add counts as two.
    pub flops: usize,
    /// Bytes read and written, each counted once.
    pub bytes: usize,
}

/// One way to run an operator, with its block sizes.
pub trait Variant: Clone + Debug + Serialize + DeserializeOwned {
    /// Every name that [`name`](Self::name) can give.
    const NAMES: &[&str];

    /// The names of those that use instructions which no test machine has run. They run only on request.
    const UNPROVEN: &[&str] = &[];

    /// The names of the plainest ones. The tuner checks all others against the first of these that has a
    /// plan, or else against the best guess.
    const BASELINES: &[&str] = &[];

    /// For some of the names, the instructions that their CUDA machine code must have, such as `HMMA`.
    const CLAIMS: &[(&str, &[&str])] = &[];

    /// A stable name, by which users and tests pick it.
    fn name(&self) -> &'static str;
}

/// A variant, and the resources that it runs with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan<V> {
    /// The kernel and its block sizes.
    pub variant: V,
    /// The units that run it.
    pub grid: Grid,
    /// The number of elements in a vector.
    pub lanes: usize,
    /// The number of `f32` values of scratch memory.
    pub scratch: usize,
}

impl<V> Plan<V> {
    /// The same resources, with the variant wrapped by `wrap`.
    pub fn map<U>(self, wrap: impl FnOnce(V) -> U) -> Plan<U> {
        Plan { variant: wrap(self.variant), grid: self.grid, lanes: self.lanes, scratch: self.scratch }
    }
}

/// The units that run a kernel.
///
/// More cubes than a device takes in one dimension are folded into two, which may add a few. So a
/// kernel numbers its cubes by `CUBE_POS`, and tests that against its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    /// The number of cubes.
    pub cubes: usize,
    /// The number of units in a cube.
    pub units: usize,
}
