//! The product that `matmul` and `linear` both come down to, and the choice among its kernels.

mod cores;
mod dots;
mod epilogue;
mod group;
mod pipeline;
mod prologue;
mod reference;
mod stream;
mod tiles;

use cubecl::ir::ElemType;
use kiln_launch::{
    Cost, Device, DeviceKind, Launch, Output, Plan, Result, Tensor, Variant, tensor_map::Transfer,
};
use kiln_tile::team::Team;
use serde::{Deserialize, Serialize};

use crate::Activation;
pub(crate) use prologue::Norm;

/// The most rows for which the kernels that read the right operand once for every few rows are
/// the first guess...
const FEW_ROWS: usize = 4;
/// ...and the most for which they are offered at all.
const MAX_FEW_ROWS: usize = 16;

/// `activation(norm(left) * right + bias) + residual`.
///
/// A gated product has two *parts* in `right` and `bias`, and multiplies the first part's activated
/// sums by the second's.
pub(crate) struct Operands {
    /// [.., k]. Its rows are shared evenly among the matrices of `right`, in order.
    pub left: Tensor,
    pub norm: Option<Norm>,
    pub right: Right,
    pub parts: usize,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub activation: Activation,
}

/// The right operand.
pub(crate) enum Right {
    /// [batch.., k, n], or if gated [part, k, n].
    Matrices(Tensor),
    /// One matrix as [panel, part, k, lane].
    Panels { panels: Tensor, columns: usize },
}

impl Right {
    /// The (k, n) of a matrix.
    pub fn size(&self) -> (usize, usize) {
        match self {
            Self::Matrices(b) => (b.shape()[b.rank() - 2], b.shape()[b.rank() - 1]),
            Self::Panels { panels, columns } => (panels.shape()[2], *columns),
        }
    }

    fn tensor(&self) -> &Tensor {
        let (Self::Matrices(tensor) | Self::Panels { panels: tensor, .. }) = self;
        tensor
    }
}

/// Which way the right operand's neighbours in memory run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Order {
    AlongColumns,
    AlongDepth,
    Panels,
}

/// A checked product: `batch` times [m, k] by [k, n].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub(crate) output: Output,
    batch: usize,
    m: usize,
    k: usize,
    n: usize,
    parts: usize,
    order: Order,
    activation: Activation,
    eps: Option<f32>,
    input_bytes: usize,
}

/// The kernels of a product.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kernel {
    /// CPU-shaped, for many rows.
    Cores(cores::Blocks),
    /// CPU-shaped, for a few rows against vectors of columns.
    Stream,
    /// For a few rows: a team for each dot product.
    Dots(Team),
    /// GPU-shaped, for many rows.
    Tiles(Transfer),
}

impl Variant for Kernel {
    const NAMES: &[&str] = &["cores", "stream", "tiles", "tiles_tma", "dot_cores", "dot_planes", "dot_cubes"];
    const UNPROVEN: &[&str] = &["tiles_tma"];

    fn name(&self) -> &'static str {
        match self {
            Self::Cores(_) => "cores",
            Self::Stream => "stream",
            Self::Tiles(Transfer::Copy) => "tiles",
            Self::Tiles(_) => "tiles_tma",
            Self::Dots(Team::Core) => "dot_cores",
            Self::Dots(Team::Plane) => "dot_planes",
            Self::Dots(Team::Cube) => "dot_cubes",
        }
    }
}

impl Problem {
    pub(crate) fn plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        let (many, stream) = match device.kind {
            DeviceKind::Cpu(cpu) => {
                let lanes = device.lanes();
                (vec![cores::plan(self, cpu, lanes)], Some(stream::plan(self, cpu, lanes)))
            }
            DeviceKind::Gpu(_) => {
                (Transfer::offered(device).map(|transfer| tiles::plan(self, transfer)).collect(), None)
            }
        };
        if self.m > MAX_FEW_ROWS {
            return many;
        }
        let mut plans: Vec<_> = match self.order {
            Order::Panels => stream.into_iter().collect(),
            Order::AlongColumns => stream.into_iter().chain(dots::plans(self, device)).collect(),
            Order::AlongDepth => dots::plans(self, device).chain(stream).collect(),
        };
        let place = if self.m <= FEW_ROWS { plans.len() } else { 0 };
        plans.splice(place..place, many);
        plans
    }

    pub(crate) fn cost(&self) -> Cost {
        Cost { flops: self.work().saturating_mul(2), bytes: self.input_bytes + self.output.bytes() }
    }

    /// The number of multiply-adds.
    fn work(&self) -> usize {
        self.output.numel() * self.k * self.parts
    }

    /// The number of rows that the kernels for few rows take at once.
    fn row_group(&self) -> usize {
        if self.m == 1 { 1 } else { FEW_ROWS }
    }
}

impl Operands {
    /// The shape of `left`, with n in place of k.
    pub fn result_shape(&self) -> Vec<usize> {
        [self.rows_shape(), &[self.right.size().1]].concat()
    }

    fn rows_shape(&self) -> &[usize] {
        &self.left.shape()[..self.left.rank() - 1]
    }

    /// The types of the left operand, the norm's weight, the right operand and the bias.
    fn elems(&self, launch: &Launch) -> Result<[ElemType; 4]> {
        let norm = self.norm.as_ref().map_or(&self.left, |norm| &norm.weight);
        let tensors = [&self.left, norm, self.right.tensor(), self.bias.as_ref().unwrap_or(&self.left)];
        let [left, norm, right, bias] = tensors.map(|tensor| launch.elem(tensor));
        Ok([left?, norm?, right?, bias?])
    }

    /// Describes checked operands whose result is given `shape`.
    pub fn problem(&self, shape: Vec<usize>, input_bytes: usize) -> Result<Problem> {
        let (k, n) = self.right.size();
        let (batch, order) = match &self.right {
            Right::Panels { .. } => (1, Order::Panels),
            Right::Matrices(b) => {
                let along_depth = b.layout().strides()[b.rank() - 1] != 1;
                let order = if along_depth { Order::AlongDepth } else { Order::AlongColumns };
                (b.shape()[..b.rank() - 2].iter().product::<usize>() / self.parts, order)
            }
        };
        let m = self.rows_shape().iter().product::<usize>() / batch.max(1);
        let output = Output::new(shape, self.left.dtype())?;
        let (activation, eps) = (self.activation, self.norm.as_ref().map(|norm| norm.eps));
        Ok(Problem { output, batch, m, k, n, parts: self.parts, order, activation, eps, input_bytes })
    }

    pub fn launch(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        let out = &out.reshape(self.result_shape())?;
        match *kernel {
            Kernel::Cores(blocks) => cores::launch(launch, self, problem, blocks, out),
            Kernel::Stream => stream::launch(launch, self, problem, out),
            Kernel::Dots(team) => dots::launch(launch, self, problem, team, out),
            Kernel::Tiles(transfer) => tiles::launch(launch, self, problem, transfer, out),
        }
    }
}
