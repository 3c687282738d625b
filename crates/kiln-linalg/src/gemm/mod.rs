//! GEMM, which `matmul` and `linear` both come down to: A, the `lhs`, is [M, K], and B, the `rhs`, is [K, N].

mod cpu;
mod epilogue;
mod exact;
pub(crate) mod gpu;
mod plan;
mod prologue;
mod reference;
pub(crate) mod routing;

use cpu::{blocked, int8, stream};
use cubecl::ir::ElemType;
pub(crate) use epilogue::check_then;
use gpu::{columns, dp4a, expanded, hopper, quantized, tiles};
use kiln_launch::{Cost, Cpu, DType, Fill, Launch, MmaInput, Output, Result, Tensor};
use kiln_tile::{
    expr::{Formula, Program},
    registers::tile_rows,
    team::{Team, Tiling},
};
pub use plan::Kernel;
pub(crate) use prologue::Norm;
use routing::Choice;

use crate::{Activation, Precision, Quantization, weight::Panels};

/// The most rows for which the kernels that read B once for every few rows are
/// the first guess.
const FEW_ROWS: usize = 4;

/// `activation(norm(lhs) * rhs + bias) + residual`.
///
/// A gated GEMM has two *parts* in `rhs` and `bias`, and multiplies the first part's activated
/// accumulators by the second's.
#[derive(Clone)]
pub(crate) struct Operands {
    /// [.., k]. Its rows are shared evenly among the matrices of `rhs`, in order.
    pub lhs: Tensor,
    pub norm: Option<Norm>,
    /// What is left of a norm whose weights are in `lhs` already: an `f32` for each row.
    pub scales: Option<Tensor>,
    pub rhs: Rhs,
    /// Which matrix of `rhs` each row takes, if they are experts.
    pub choice: Option<Choice>,
    pub parts: usize,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    /// What follows all that. Its tensors broadcast to the result.
    pub then: Option<Formula>,
    pub activation: Activation,
    pub precision: Precision,
}

/// Operand B.
#[derive(Clone)]
pub(crate) enum Rhs {
    /// [batch.., k, n], or if gated [expert.., part, k, n].
    Matrices(Tensor),
    /// [expert.., panel, part, k, lane], or with words of quantized weights in place of k.
    Panels(Tensor, Panels),
}

impl Rhs {
    /// The (k, n) of a matrix.
    pub fn size(&self) -> (usize, usize) {
        match self {
            Self::Matrices(b) => (b.shape()[b.rank() - 2], b.shape()[b.rank() - 1]),
            Self::Panels(_, panels) => (panels.inputs, panels.outputs),
        }
    }

    pub fn format(&self) -> Option<Quantization> {
        match self {
            Self::Matrices(_) => None,
            Self::Panels(_, panels) => panels.format,
        }
    }

    pub fn tensor(&self) -> &Tensor {
        let (Self::Matrices(tensor) | Self::Panels(tensor, _)) = self;
        tensor
    }
}

/// The dimension along which B is contiguous, or its packed layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Order {
    AlongColumns,
    AlongK,
    Panels,
    Quantized(Quantization),
}

impl Order {
    fn format(self) -> Option<Quantization> {
        if let Self::Quantized(format) = self { Some(format) } else { None }
    }

    fn is_in_panels(self) -> bool {
        matches!(self, Self::Panels | Self::Quantized(_))
    }
}

/// A checked GEMM: `batch` times [m, k] by [k, n].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub(crate) output: Output,
    /// With experts, these two are what is likely, until the rows are sorted.
    batch: usize,
    m: usize,
    /// The number of experts, if there are any.
    pub(crate) experts: Option<usize>,
    k: usize,
    n: usize,
    parts: usize,
    order: Order,
    /// The type of B.
    rhs: DType,
    /// What tensor cores would multiply, if they can do this GEMM.
    mma_input: Option<MmaInput>,
    /// Whether A may be rounded to int8.
    may_round: bool,
    /// Whether the device has TMA, and it can load both operands.
    suits_tma: bool,
    activation: Activation,
    eps: Option<f32>,
    /// The expression that follows, and its constants.
    then: Option<(Program, Vec<u32>)>,
    input_bytes: usize,
}

impl Problem {
    pub(crate) fn cost(&self) -> Cost {
        Cost { flops: self.work().saturating_mul(2), bytes: self.input_bytes + self.output.bytes() }
    }

    /// Whether it is computed in its own type, and not in `f32`.
    fn is_exact(&self) -> bool {
        !DType::FLOATS.contains(&self.output.dtype)
    }

    /// What the tuner keeps apart.
    pub(crate) fn settings(&self) -> Vec<(&'static str, usize)> {
        let then = self.then.as_ref().map(|(program, _)| ("then", program.fingerprint()));
        let format = self.order.format().map(|format| ("format", format as usize));
        [("activation", self.activation as usize)].into_iter().chain(then).chain(format).collect()
    }

    /// The half type that tensor cores would multiply.
    fn half_input(&self) -> Option<MmaInput> {
        self.mma_input.filter(|input| matches!(input, MmaInput::F16 | MmaInput::BF16))
    }

    /// Values that tensor cores take exactly, if they may round any: that must not hide a fault from the tuner.
    /// Their sums are exact too, which an expression needs, since it can magnify any rounding.
    pub(crate) fn sample(&self, input: &str) -> Option<Fill> {
        let may_round = self.half_input().is_some() && (self.eps.is_some() || self.order.format().is_some());
        if input == "experts" {
            return self.experts.map(Fill::Below);
        } else if let Some(format) = self.order.format().filter(|_| input == "weight") {
            return Some(crate::quantized::cases::sample_words(format, may_round));
        } else if may_round {
            return Some(Fill::Values(
                (0..1009u32).map(|at| f64::from(at * at % 1009 % 5) / 2.0 - 1.0).collect(),
            ));
        }
        (self.mma_input == Some(MmaInput::TF32) || self.then.is_some()).then_some(Fill::Below(3))
    }

    /// The number of multiply-adds.
    fn work(&self) -> usize {
        self.output.numel() * self.k * self.parts
    }

    /// The most rows that one matrix of B can have.
    fn tallest(&self) -> usize {
        if self.experts.is_some() && self.m > 1 { self.output.numel() / self.n.max(1) } else { self.m }
    }

    /// The number of rows that the kernels for few rows take at once.
    fn row_group(&self) -> usize {
        if self.m == 1 { 1 } else { FEW_ROWS }
    }
}

impl Operands {
    /// The shape of `lhs`, with n in place of k.
    pub fn result_shape(&self) -> Vec<usize> {
        [self.rows_shape(), &[self.rhs.size().1]].concat()
    }

    fn rows_shape(&self) -> &[usize] {
        self.choice.as_ref().map_or(&self.lhs.shape()[..self.lhs.rank() - 1], |choice| choice.experts.shape())
    }

    /// The types of A, the norm's weight, B and the bias.
    fn elems(&self, launch: &Launch) -> Result<[ElemType; 4]> {
        let norm = self.norm.as_ref().map_or(&self.lhs, |norm| &norm.weight);
        let tensors = [&self.lhs, norm, self.rhs.tensor(), self.bias.as_ref().unwrap_or(&self.lhs)];
        let [lhs, norm, rhs, bias] = tensors.map(|tensor| launch.elem(tensor));
        Ok([lhs?, norm?, rhs?, bias?])
    }

    /// Describes checked operands whose result is given `shape`.
    pub fn problem(&self, shape: Vec<usize>, input_bytes: usize) -> Result<Problem> {
        let (k, n) = self.rhs.size();
        let (batch, order) = match &self.rhs {
            Rhs::Panels(_, panels) => (1, panels.format.map_or(Order::Panels, Order::Quantized)),
            Rhs::Matrices(b) => {
                let along_k = b.layout().strides()[b.rank() - 1] != 1;
                let order = if along_k { Order::AlongK } else { Order::AlongColumns };
                (b.shape()[..b.rank() - 2].iter().product::<usize>() / self.parts, order)
            }
        };
        let (rows, experts) =
            (self.rows_shape().iter().product::<usize>(), self.choice.as_ref().map(|choice| choice.count));
        let (batch, m) = experts.map_or((batch, rows / batch.max(1)), |count| {
            let tokens = rows / self.rows_shape().last().map_or(1, |&chosen| chosen.max(1));
            (count.min(rows), tokens.min(rows.div_ceil(count.max(1)) + 1))
        });
        let (lhs, rhs) = (self.lhs.dtype(), self.rhs.tensor().dtype());
        let output = Output::new(shape, if lhs == DType::I8 { DType::I32 } else { lhs })?;
        let reduced = (lhs == DType::F32 && self.precision == Precision::Reduced).then_some(MmaInput::TF32);
        let mma_input = match self.rhs {
            Rhs::Panels(_, Panels { format: Some(_), fits_f16, .. }) => {
                MmaInput::exact(lhs).filter(|_| fits_f16 || lhs != DType::F16)
            }
            _ => MmaInput::exact(lhs).or(reduced).filter(|_| lhs == rhs),
        };
        let suits_tma = self.lhs.context().device().has_tma()
            && experts.is_none()
            && !order.is_in_panels()
            && self.maps([64; 3], None)?.iter().all(|map| map.suits_hardware());
        let (activation, eps) = (self.activation, self.norm.as_ref().map(|norm| norm.eps));
        Ok(Problem {
            output,
            batch,
            m,
            experts,
            k,
            n,
            parts: self.parts,
            order,
            rhs,
            mma_input,
            may_round: self.precision == Precision::Reduced && order.format().is_some(),
            suits_tma,
            activation,
            eps,
            then: self.then.as_ref().map(|then| (then.program().clone(), then.words(DType::F32))),
            input_bytes,
        })
    }

    /// Queues the CPU's GEMM, where each row of A is `runs` rows of `windows`. B
    /// has rows for each, padded to whole vectors; `lhs` only gives the shape of the result.
    pub fn launch_unfolded(
        &self,
        launch: &mut Launch,
        cpu: Cpu,
        windows: &Tensor,
        runs: usize,
        out: &Tensor,
    ) -> Result<()> {
        let problem = self.problem(self.result_shape(), 0)?;
        let (blocks, plan) =
            blocked::blocks(&problem, cpu, launch.device().lanes(), tile_rows(cpu.registers));
        launch.replan(&plan)?;
        blocked::launch(launch, self, &problem, blocks, Some((windows, runs)), out)
    }

    pub fn launch(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        let out = &out.reshape(self.result_shape())?;
        let Some(choice) = &self.choice else { return self.launch_sorted(launch, problem, kernel, out) };
        let choice = choice.sorted(launch, kernel.block_rows(problem))?;
        let (batch, m) = choice.table.as_ref().map_or((0, 0), |table| (table.blocks, table.height));
        Self { choice: Some(choice), ..self.clone() }.launch_sorted(
            launch,
            &Problem { batch, m, ..problem.clone() },
            kernel,
            out,
        )
    }

    fn launch_sorted(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        match *kernel {
            Kernel::Cores(blocks) => blocked::launch(launch, self, problem, blocks, None, out),
            Kernel::Stream(tile_rows) => stream::launch(launch, self, problem, tile_rows, out),
            Kernel::Bytes(blocks) => int8::launch(launch, self, problem, blocks, out),
            Kernel::PanelCubes(format) => quantized::launch(launch, self, problem, format, out),
            Kernel::Dp4a(format) => dp4a::launch(launch, self, problem, format, out),
            Kernel::Expanded { rounds } => expanded::launch(launch, self, problem, rounds, out),
            Kernel::Dots(Team::Core) => cpu::dots::launch(launch, self, problem, out),
            Kernel::Dots(team) => gpu::dots::launch(launch, self, problem, team, out),
            Kernel::Columns(split) => columns::launch(launch, self, problem, split, out),
            Kernel::Tiles(blocks, split) => tiles::launch(launch, self, problem, blocks, split, out),
            Kernel::Hopper(blocks) => hopper::launch(launch, self, problem, blocks, out),
            Kernel::Exact(Tiling(team)) => exact::launch(launch, self, problem, team, out),
        }
    }
}
