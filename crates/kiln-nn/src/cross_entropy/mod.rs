//! The cross-entropy of logits against class numbers, and its gradient. No probabilities are stored.

mod linear;
mod logits;

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, IndexFault, Launch, Listed, Op, OpLaunch, Output, Result,
    Steps, Summary, Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    axis::Axis,
    elementary::log_1p,
    math::{counting, minus_infinity},
    row::{Passes, Row},
    spread::in_bounds,
    team,
};

pub use self::linear::{LinearCrossEntropy, LinearCrossEntropyBackward};
use crate::softmax::{one_dominant, row_max_of};

/// `-log_softmax(logits)[target]`: one loss for each row of `logits`, whose last dimension has the classes.
///
/// `target` is i32 or i64, with the shape of the result. It is computed in `f32` without overflow, and rounded once.
/// A row that holds NaN or plus infinity gives NaN. A target that is neither a class nor the ignored one touches no
/// other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    logits: Tensor,
    target: Tensor,
    ignore_index: i32,
    smoothing: f32,
    /// The number that an error gives to the first row.
    first: usize,
}

/// The gradient `grad_logits` of a [`CrossEntropy`]. It is computed from the logits in `f32`, and rounded once. It may take
/// their place.
#[derive(Clone, Debug)]
pub struct CrossEntropyBackward {
    loss: CrossEntropy,
    grad: Tensor,
}

impl CrossEntropy {
    /// With no smoothing, and -100 as the target that is ignored.
    pub fn new(logits: &Tensor, target: &Tensor) -> Self {
        Self { logits: logits.clone(), target: target.clone(), ignore_index: -100, smoothing: 0.0, first: 0 }
    }

    /// Rows with this target have a loss and a gradient of zero, whatever they hold.
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { ignore_index, ..self }
    }

    /// Moves this share of the target's weight, from 0 to 1, evenly to all classes.
    pub fn label_smoothing(self, smoothing: f32) -> Self {
        Self { smoothing, ..self }
    }

    /// Its gradient, given `grad` for each loss. Broadcast one value for that of their sum or mean.
    pub fn backward(self, grad: &Tensor) -> CrossEntropyBackward {
        CrossEntropyBackward { loss: self, grad: grad.clone() }
    }

    /// Checks the target and the options, for logits of this shape.
    fn check(&self, check: Check, shape: &[usize]) -> Result<()> {
        check.index("target", &self.target)?;
        let (rows, classes) = shape.split_at(check.dim(-1, shape)?);
        check.has_shape("target", &self.target, rows)?;
        check.shape(classes[0] > 0, || format!("the classes of shape {shape:?} are empty"))?;
        check.limit(classes[0], i32::MAX as usize, || format!("a count of {} classes", classes[0]))?;
        check.argument((0.0..=1.0).contains(&self.smoothing), || {
            format!("`label_smoothing` is {}, but must be from 0 to 1", self.smoothing)
        })
    }

    fn with_options(self, args: &mut Args) -> Result<Self> {
        let ignore_index = args.optional_attr("ignore_index")?.unwrap_or(self.ignore_index);
        Ok(self
            .ignore_index(ignore_index)
            .label_smoothing(args.optional_attr("label_smoothing")?.unwrap_or(0.0)))
    }

    /// Queues the losses, or with `grad` their gradient.
    fn launch(&self, launch: &mut Launch, grad: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let axis = Axis::check(Self::NAME, &self.logits, -1)?;
        let (fault, passes) = (launch.index_fault("target", axis.width())?, axis.replan(launch)?);
        let column = |tensor: &Tensor| tensor.reshape([tensor.shape(), &[1]].concat());
        let read = |tensor: &Tensor| column(tensor).map(|column| launch.rows_of(&column, 1));
        let (classes, ignored, smoothing) = (read(&self.target)?, self.ignore_index, self.smoothing);
        let (logits, elems) = (launch.rows(&self.logits), [launch.elem(out)?, launch.elem(&self.target)?]);
        // SAFETY: every view has one row for each of `logits`, and `fault` keeps the targets inside those.
        unsafe {
            match grad.map(read).transpose()? {
                Some(grad) => launch!(
                    launch,
                    cross_entropy_backward_kernel::launch_unchecked,
                    launch.lanes(),
                    logits,
                    TargetsLaunch::new(classes, fault, self.first, ignored, smoothing),
                    grad,
                    launch.rows_mut(out)?,
                    axis.rows(),
                    passes,
                    elems
                ),
                None => launch!(
                    launch,
                    cross_entropy_kernel::launch_unchecked,
                    launch.lanes(),
                    logits.clone(),
                    logits.scalar(),
                    TargetsLaunch::new(classes, fault, self.first, ignored, smoothing),
                    launch.rows_mut_of(&column(out)?, 1)?,
                    axis.rows(),
                    passes,
                    elems
                ),
            }
        }
        Ok(())
    }

    /// On the host, the logarithm of each class's probability and its weight in the target, for each row that counts.
    fn rows(&self, logits: &[f64]) -> Result<Vec<Vec<(f64, f64)>>> {
        let (classes, smoothing) =
            ((logits.len() / self.target.numel().max(1)).max(1), f64::from(self.smoothing));
        let row = |(row, target): (&[f64], f64)| {
            let row_max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let shift = row.iter().map(|x| (x - row_max).exp()).sum::<f64>().ln();
            let weight =
                |class| f64::from(class as f64 == target) * (1.0 - smoothing) + smoothing / classes as f64;
            (0..classes)
                .filter(|_| target != f64::from(self.ignore_index))
                .map(|class| (row[class] - row_max - shift, weight(class)))
                .collect()
        };
        Ok(logits.chunks(classes).zip(self.target.to_f64()?).map(row).collect())
    }

    fn host_losses(&self, logits: &[f64]) -> Result<Vec<f64>> {
        let loss = |row: &Vec<(f64, f64)>| {
            row.iter().filter(|(_, weight)| *weight > 0.0).map(|(log, weight)| -log * weight).sum()
        };
        Ok(self.rows(logits)?.iter().map(loss).collect())
    }

    fn host_gradient(&self, logits: &[f64], grad: &Tensor) -> Result<Vec<f64>> {
        let (rows, grad) = (self.rows(logits)?, grad.to_f64()?);
        let classes = logits.len() / grad.len().max(1);
        let one = |at: usize| {
            rows[at / classes]
                .get(at % classes)
                .map_or(0.0, |(log, weight)| (log.exp() - weight) * grad[at / classes])
        };
        Ok((0..logits.len()).map(one).collect())
    }
}

impl Op for CrossEntropy {
    const NAME: &str = "cross_entropy";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("logits", &self.logits), ("target", &self.target)]
    }

    fn problem(&self) -> Result<Summary> {
        let (check, shape) = (Check(Self::NAME), self.logits.shape());
        check.float("logits", &self.logits)?;
        self.check(check, shape)?;
        Ok(Summary::new(
            Output::new(self.target.shape().to_vec(), self.logits.dtype())?,
            4 * self.logits.numel(),
        ))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        self.launch(launch, None, out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.host_losses(&self.logits.to_f64()?)
    }
}

impl Op for CrossEntropyBackward {
    const NAME: &str = "cross_entropy_backward";
    const OUTPUT: &str = "grad_logits";
    const IN_PLACE: &[&str] = &["logits"];
    const ERROR_FLOOR: f64 = 0.01;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.loss.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        Check(Self::NAME).like("grad", &self.grad, self.loss.problem()?.output())?;
        Ok(Summary::new(Output::like(&self.loss.logits), 8 * self.loss.logits.numel()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        self.loss.launch(launch, Some(&self.grad), out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.loss.host_gradient(&self.loss.logits.to_f64()?, &self.grad)
    }
}

#[derive(CubeType, CubeLaunch)]
struct Targets<I: Numeric> {
    classes: View<I>,
    fault: IndexFault,
    first: usize,
    ignored: i32,
    smoothing: f32,
}

#[cube]
impl<I: Numeric> Targets<I> {
    /// Whether row `number` counts, and its class.
    fn of(&mut self, number: usize) -> (bool, usize) {
        let class = self.classes.get::<I>(self.classes.start(number), 0usize);
        let counts = class != I::cast_from(self.ignored);
        (counts, self.fault.checked::<I>(select(counts, class, I::from_int(0)), self.first + number))
    }
}

/// A team takes a row. `single` is `logits` again, for one element at a time.
#[cube(launch_unchecked, address_type = "dynamic")]
fn cross_entropy_kernel<E: Numeric, I: Numeric, N: Size>(
    logits: &View<E>,
    single: &View<E>,
    targets: &mut Targets<I>,
    out: &mut ViewMut<E>,
    count: usize,
    #[comptime] passes: Passes,
    #[define(E, I)] _elems: [ElemType; 2],
) {
    let held = comptime!(passes.held.is_some());
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (row, smoothing) =
            (Row::<N>::new::<E>(logits, number, minus_infinity(), passes), targets.smoothing);
        let row_max = row_max_of::<E, N>(&row, logits, held);
        let mut loss =
            log_1p::<Const<1>>(Vector::new(row.weights_except_max::<E>(logits, row_max))).extract(0usize);
        if smoothing > 0.0f32 {
            let share = Vector::new(smoothing / f32::cast_from(logits.len));
            let mut gaps = row.sum();
            #[unroll(held)]
            for index in 0..row.count() {
                gaps.add(row.inside(index, (row_max - row.get::<E>(logits, index)) * share));
            }
            loss += row.total(&gaps);
        }
        if team::member(comptime!(passes.team)) == 0 {
            let (counts, class) = targets.of(number);
            if smoothing < 1.0f32 {
                loss += (row_max.extract(0usize) - single.get::<f32>(single.start(number), class))
                    * (1.0f32 - smoothing);
            }
            out.set::<f32>(out.start(number), 0usize, select(counts, loss, 0.0f32));
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cross_entropy_backward_kernel<E: Numeric, I: Numeric, N: Size>(
    logits: &View<E>,
    targets: &mut Targets<I>,
    grad: &View<E>,
    out: &mut ViewMut<E>,
    count: usize,
    #[comptime] passes: Passes,
    #[define(E, I)] _elems: [ElemType; 2],
) {
    let held = comptime!(passes.held.is_some());
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (row, to) = (Row::<N>::new::<E>(logits, number, minus_infinity(), passes), out.start(number));
        let row_max = row_max_of::<E, N>(&row, logits, held);
        let others = row.weights_except_max::<E>(logits, row_max);
        let scale = Vector::new(1.0f32 / (1.0f32 + others));
        let (counts, class) = targets.of(in_bounds(number, count));
        let (given, even) = (
            Vector::new(grad.get::<f32>(grad.start(in_bounds(number, count)), 0usize)),
            targets.smoothing / f32::cast_from(logits.len),
        );
        #[unroll(held)]
        for index in 0..row.count() {
            if row.has(index) {
                let is_target = counting::<N>(row.col(index)).equal(&Vector::new(class as u32));
                let wanted =
                    select_many(is_target, Vector::new(1.0f32 - targets.smoothing + even), Vector::new(even));
                // In this order a probability near 1 keeps its distance from 1.
                let excess = row.weights::<E>(logits, index, row_max) - wanted - wanted * Vector::new(others);
                let results = excess * scale * given;
                out.store::<f32, N>(to, row.col(index), select(counts, results, Vector::new(0.0f32)));
            }
        }
    }
}

impl Listed for CrossEntropy {
    fn from_args(args: &mut Args) -> Result<Self> {
        Self::new(&args.tensor("logits")?, &args.tensor("target")?).with_options(args)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let specials = [[300.0, -300.0, -inf], [nan, 1.0, 2.0], [nan, 1.0, 2.0], [-inf, 1.0, 2.0]].concat();
        vec![
            case(dtype, &[2, 3], 5003, DType::I64).attr("label_smoothing", 0.1),
            case(dtype, &[40], 5, DType::I32).attr("ignore_index", 2),
            case(dtype, &[], 64, DType::I32),
            // No random case has it: for nearly equal logits the gradient is then all cancellation.
            case(dtype, &[], 64, DType::I32).attr("label_smoothing", 1.0),
            Case::new()
                .values("logits", DType::F32, [3], &[0.0, -3e38, -3e38])
                .values("target", DType::I32, [], &[0.0])
                .attr("label_smoothing", 0.1),
            Case::new().values("logits", dtype, [4, 3], &specials).values(
                "target",
                DType::I32,
                [4],
                &[1.0, 1.0, -100.0, 0.0],
            ),
        ]
    }

    fn long_cases() -> Vec<Case> {
        let logits = Case::new().values("logits", DType::F32, [1 << 20], &one_dominant(1 << 20));
        let long = logits.values("target", DType::I32, [], &[0.0]);
        vec![long.clone(), long.attr("label_smoothing", 0.1)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[draw.size(1..=9)], draw.width(), DType::I32)
            .attr("label_smoothing", draw.pick(&[0.0, 0.3, 0.9]))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[256], 1000, DType::I64), case(DType::F32, &[512], 32000, DType::I64)]
    }
}

impl Listed for CrossEntropyBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(CrossEntropy::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        CrossEntropy::cases(dtype).into_iter().map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        CrossEntropy::long_cases().into_iter().map(with_grad).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(CrossEntropy::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        CrossEntropy::benchmarks(device).into_iter().map(with_grad).collect()
    }
}

fn case(dtype: DType, rows: &[usize], classes: usize, index: DType) -> Case {
    let case = Case::new().filled("logits", dtype, [rows, &[classes]].concat(), Fill::Uniform(6.0));
    case.filled("target", index, rows, Fill::Below(classes))
}

fn with_grad(case: Case) -> Case {
    let (dtype, shape) = (case.inputs[0].dtype, case.inputs[1].shape.clone());
    case.random("grad", dtype, shape)
}
