//! Convolutions, as GEMMs whose A is never written out.
//!
//! Every kernel sees images as [batch, height, width, channels], whatever their strides, and a line as an image
//! of one row. [Volumes](planes) and [transposed convolutions](phases) come down to those.

mod backward;
mod cases;
mod cpu;
mod geometry;
mod gpu;
mod phases;
mod planes;

pub use backward::ConvBackward;
use geometry::Planar;
use kiln_array::Cast;
use kiln_launch::{
    Check, Cost, DType, Device, DeviceKind, Launch, MmaInput, Op, OpLaunch, Output, Plan, Result, Summary,
    Tensor, variants,
};
use kiln_tile::{
    expr::{Expr, Formula, NUMBERED},
    lang::{MAX_TENSOR_CORE_TERMS, TileSizes},
    window::Gather,
};

use crate::gemm::gpu::sizes::{Extents, Tile};

/// `conv1d`, `conv2d` or `conv3d`, as in PyTorch: `x` is [batch, channels] and then one to three lengths,
/// and `weight` [outputs, channels of a group, taps..]. The batch may be left out. Each has a [transpose](Self::transposed) too.
///
/// `weight` and `bias` may have any float type. Sums are in `f32`, and the result is rounded once to the type of
/// `x`. Padding is zeros, and `weight` must be finite. NaN in `x` reaches the results whose windows hold it. An empty batch gives an empty result.
///
/// On a CPU it is fastest with [`channels_last`](Self::channels_last), and a weight whose memory is in the order
/// [taps.., channels, outputs]. Other layouts are copied to those at each call. So they are for a GPU's tensor cores, which
/// also take [outputs, taps.., channels]. A volume is copied once for each tap of its depth, one sample or plane at a time
/// unless the channels are last.
#[derive(Clone, Debug)]
pub struct Conv {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    /// The stride, the padding, the dilation and the output padding. Each has a number for each dimension, or none.
    options: [Vec<usize>; 4],
    groups: usize,
    channels_last: bool,
    is_transposed: bool,
    keeps_lengths: bool,
    then: Option<(Expr, Formula)>,
}

impl Conv {
    /// With a stride and a dilation of 1, no padding, and one group.
    pub fn new(x: &Tensor, weight: &Tensor) -> Self {
        Self {
            x: x.clone(),
            weight: weight.clone(),
            bias: None,
            options: Default::default(),
            groups: 1,
            channels_last: false,
            is_transposed: false,
            keeps_lengths: false,
            then: None,
        }
    }

    /// `conv_transpose1d` and its kin: `weight` is [channels, outputs of a group, taps..]. The options are those of the
    /// convolution that leads from the result back to `x`. Up to 4,096 places within a stride may have taps.
    pub fn transposed(x: &Tensor, weight: &Tensor) -> Self {
        Self { is_transposed: true, ..Self::new(x, weight) }
    }

    /// Lengthens the result of a transposed convolution at its end, by less than the stride or the dilation.
    pub fn output_padding(self, padding: impl AsRef<[usize]>) -> Self {
        self.option(3, padding.as_ref())
    }

    /// Adds `bias`, with one value for each output.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// The distance between two windows, in each dimension.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        self.option(0, stride.as_ref())
    }

    /// The zeros on either side, in each dimension.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        self.option(1, padding.as_ref())
    }

    /// Pads so that the result has the lengths of `x`, as PyTorch's `padding="same"` does. An odd zero goes to the end.
    pub fn same_padding(self) -> Self {
        Self { keeps_lengths: true, ..self }
    }

    /// The distance between two taps, in each dimension.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        self.option(2, dilation.as_ref())
    }

    /// Cuts the channels and the outputs into groups that do not mix. One for each channel is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Takes `x`, and gives the result, with the channels as the last dimension. `weight` keeps its shape.
    pub fn channels_last(self) -> Self {
        Self { channels_last: true, ..self }
    }

    /// Ends with `expr` of [`Expr::product`], as [`Linear::then`](crate::Linear::then) does.
    pub fn then(self, expr: Expr) -> Self {
        Self { then: Some((expr.clone(), Formula::new([&expr]))), ..self }
    }

    fn option(mut self, at: usize, values: &[usize]) -> Self {
        self.options[at] = values.to_vec();
        self
    }

    /// The bias and what follows it, with each tensor through `view` once it has the result's `shape`.
    fn epilogue(&self, shape: &[usize], view: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Expr> {
        let biased = match &self.bias {
            Some(bias) => {
                let after = if self.channels_last { 0 } else { self.weight.rank() - 2 };
                Expr::product()
                    + view(&bias.reshape([bias.shape(), &vec![1; after]].concat())?.broadcast_to(shape)?)?
            }
            None => Expr::product(),
        };
        match &self.then {
            Some((then, _)) => then.rebuild(&biased, &|tensor| view(&tensor.broadcast_to(shape)?)),
            None => Ok(biased),
        }
    }
}

variants! {
    /// The kernels of a [`Conv`].
    pub enum Method {
        /// A sum over each pixel's window, where each channel is a group.
        Depthwise = "depthwise",
        /// An implicit GEMM on a CPU.
        Cores = "cores",
        /// An implicit GEMM on any GPU.
        Tiles = "tiles",
        /// The same on tensor cores, for an image and a weight of one half type.
        Mma = "mma",
        /// The same in larger tiles.
        MmaLarge = "mma_large",
        /// In smaller ones.
        MmaSmall = "mma_small",
        /// Of volumes, by convolutions of images.
        Planes = "planes",
        /// Transposed, by a convolution for each place within a stride.
        Phases = "phases",
    }
}

/// A checked [`Conv`].
#[derive(Debug, PartialEq)]
pub struct Problem {
    summary: Summary,
    groups: usize,
    is_depthwise: bool,
    /// The method, if it comes down to other convolutions.
    reduction: Option<Method>,
    /// What tensor cores would multiply.
    mma_input: Option<MmaInput>,
    extents: Extents,
}

impl Problem {
    /// The methods on tensor cores with their sizes, best guess first.
    fn mma_methods(&self, device: &Device) -> Vec<(Method, TileSizes)> {
        let (DeviceKind::Gpu(gpu), Some(input)) = (device.kind, self.mma_input) else { return Vec::new() };
        // A longer sum has high parts too, for which only the small tile has the registers.
        let is_short = self.extents.k <= MAX_TENSOR_CORE_TERMS;
        let all =
            [(Method::MmaLarge, Tile::Large), (Method::Mma, Tile::Medium), (Method::MmaSmall, Tile::Small)];
        let sized = |(method, tile): (Method, Tile)| {
            Some((method, tile, tile.sizes(input, self.extents, device, gpu)?))
        };
        let mut all: Vec<_> = all.into_iter().filter_map(sized).collect();
        all.sort_by_key(|&(_, tile, sizes)| {
            (!is_short && tile != Tile::Small, tile.time(sizes, self.extents, 1, gpu))
        });
        all.into_iter().map(|(method, _, sizes)| (method, sizes)).collect()
    }
}

/// The fewest outputs, and elements, of a result with its channels first that a CPU makes with them last and then copies.
const LEAST_TRANSPOSED: usize = 16;
const LEAST_STAGED: usize = 1 << 14;

/// The most channels at which a depthwise convolution is also offered as one GEMM for each. Those waste all lanes but one.
const FEW_GROUPS: usize = 4;

impl Op for Conv {
    const NAME: &str = "conv";
    const ERROR_FLOOR: f64 = 0.1;
    const IN_PLACE: &[&str] = &NUMBERED;
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let fixed = [("x", &self.x), ("weight", &self.weight)]
            .into_iter()
            .chain(self.bias.iter().map(|bias| ("bias", bias)));
        fixed.chain(self.then.iter().flat_map(|(_, then)| then.inputs())).collect()
    }

    fn problem(&self) -> Result<Problem> {
        let geometry = self.geometry()?;
        Formula::new([&self.epilogue(&geometry.output.shape, &|tensor| Ok(tensor.clone()))?])
            .check(Check(Self::NAME), DType::F32)?;
        let summary = Summary::new(geometry.output.clone(), geometry.flops()).reading(&self.inputs());
        let (is_depthwise, [_, down, across, each, outputs]) =
            (geometry.is_depthwise(), std::array::from_fn(|dim| geometry.weight.shape()[dim]));
        let mma_input = MmaInput::exact(self.x.dtype())
            .filter(|_| self.x.dtype() == self.weight.dtype() && !is_depthwise);
        let (m, n) = (geometry.output.numel() / outputs.max(1), outputs / self.groups);
        let extents =
            Extents { batch: self.groups, m, k: down * across * each, n, parts: 1, is_quantized: false };
        let reduction =
            self.is_transposed.then_some(Method::Phases).or(geometry.is_volume().then_some(Method::Planes));
        Ok(Problem { summary, groups: self.groups, is_depthwise, reduction, mma_input, extents })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
        if let Some(method) = problem.reduction {
            return vec![Plan::of_steps(method, device)];
        }
        let gemm = if let DeviceKind::Cpu(_) = device.kind { Method::Cores } else { Method::Tiles };
        let gemm = problem.mma_methods(device).into_iter().map(|(method, _)| method).chain([gemm]);
        let gemm = gemm.filter(|_| !problem.is_depthwise || problem.groups <= FEW_GROUPS);
        let methods = problem.is_depthwise.then_some(Method::Depthwise).into_iter().chain(gemm);
        methods.map(|method| Plan::of_steps(method, device)).collect()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("groups", problem.groups)]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        &method: &Method,
        out: &Tensor,
    ) -> Result<()> {
        let (shape, out) = (out.shape(), self.volume(out)?);
        // A CPU's stores would otherwise scatter each vector over the channels' planes.
        let is_planar = out.layout().strides()[4] != 1
            && out.shape()[4] >= LEAST_TRANSPOSED
            && out.numel() >= LEAST_STAGED;
        if is_planar && matches!(launch.device().kind, DeviceKind::Cpu(_)) {
            let staged = launch.temporary(out.shape(), out.dtype())?;
            self.queue(launch, problem, method, shape, &staged)?;
            return Cast::store(launch, &staged, &out);
        }
        self.queue(launch, problem, method, shape, &out)
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        let geometry = self.geometry()?;
        let (x, weight, shape) = (geometry.x.to_f64()?, geometry.weight.to_f64()?, &geometry.output.shape);
        let bias = self.bias.as_ref().map_or(Ok(vec![0.0]), Tensor::to_f64)?;
        let mut sums = bias.repeat(geometry.output.numel() / bias.len());
        geometry.terms(|slid, at, placed, len| match geometry.is_transposed {
            true => sums[slid] += geometry::dot(&x[placed..], &weight[at..], len),
            false => geometry::add_scaled(&mut sums[placed..], x[slid], &weight[at..], len),
        });
        let sums = geometry::unview(&sums, &self.x, shape, |tensor| self.volume(tensor))?;
        self.then.as_ref().map_or(Ok(sums.clone()), |(_, then)| then.reference(shape, &sums, DType::F32))
    }
}

impl Conv {
    /// `out` is a volume, for a result of `shape`.
    fn queue(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        method: Method,
        shape: &[usize],
        out: &Tensor,
    ) -> Result<()> {
        let geometry = self.geometry()?.evened(launch)?;
        let then = |view: &dyn Fn(&Tensor) -> Result<Tensor>| {
            self.epilogue(shape, &|tensor| view(&self.volume(tensor)?))
        };
        match method {
            Method::Phases => {
                return geometry.launch_phases(launch, &then(&|tensor| Ok(tensor.clone()))?, out);
            }
            Method::Planes => {
                return geometry.launch_planes(launch, &then(&|tensor| Ok(tensor.clone()))?, out);
            }
            _ => {}
        }
        let (geometry, out) = (geometry.planar()?, out.select(1, 0)?);
        if method == Method::Depthwise {
            let (weight, then) = (&geometry.weight, then(&|tensor| tensor.select(1, 0))?);
            let weight = Cast::dense(launch, weight, DType::F32)?.reshape([
                weight.shape()[0],
                weight.shape()[1],
                self.groups,
            ])?;
            return geometry.window.gather(
                launch,
                Gather::Sum,
                [&geometry.image, &out],
                Some(&weight),
                &then,
            );
        }
        let (then, out) = (
            Formula::new([&then(&|tensor| geometry.by_group(&tensor.select(1, 0)?))?]),
            geometry.by_group(&out)?,
        );
        match launch.device().kind {
            DeviceKind::Cpu(cpu) => cpu::launch(launch, cpu, &geometry, then, &out),
            DeviceKind::Gpu(_) => {
                let mma = problem.mma_methods(launch.device()).into_iter().find(|&(own, _)| own == method);
                gpu::launch(launch, &geometry, &then, mma.map(|(_, sizes)| sizes), &out)
            }
        }
    }
}
