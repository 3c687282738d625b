//! Convolutions, as products whose left operand is never written out.
//!
//! Every kernel sees images as [batch, height, width, channels], whatever their strides, and a line as an image
//! of one row.

mod backward;
mod cases;
mod cpu;
mod gpu;

pub use backward::ConvBackward;
use kiln_array::Cast;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Listed, MmaInput, Op, OpLaunch, Output, Plan,
    Result, Summary, Tensor, tensor_map::Slide, variants,
};
use kiln_tile::{
    expr::{Expr, Formula, NUMBERED},
    lang::{MAX_TENSOR_CORE_TERMS, TileSizes},
    window::{Gather, Window},
};

use crate::gemm::{
    check_then,
    gpu::sizes::{Extents, Tile},
};

/// `conv1d` or `conv2d`, as in PyTorch: `x` is [batch, channels, length] or [batch, channels, height, width],
/// and `weight` [outputs, channels of a group, taps..].
///
/// `weight` and `bias` may have any float type. Sums are in `f32`, and the result is rounded once to the type of
/// `x`. Padding is zeros, and `weight` must be finite. NaN in `x` reaches the results whose windows hold it. An empty batch gives an empty result.
///
/// On a CPU it is fastest with [`channels_last`](Self::channels_last), and a weight whose memory is in the order
/// [taps.., channels, outputs]. Other layouts are copied to those at each call. So they are for a GPU's tensor cores, which
/// also take [outputs, taps.., channels].
#[derive(Clone, Debug)]
pub struct Conv {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    /// The stride, the padding and the dilation. Each has a number for each dimension, or none.
    options: [Vec<usize>; 3],
    groups: usize,
    channels_last: bool,
    then: Option<(Expr, Formula)>,
}

/// A checked [`Conv`].
struct Geometry {
    window: Window,
    /// [batch, height, width, channels].
    image: Tensor,
    /// [tap down, tap across, channels of a group, outputs].
    weight: Tensor,
    /// The height and width of the result.
    size: [usize; 2],
    groups: usize,
    output: Output,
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
            then: None,
        }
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

    /// The view of a tensor like `x` or the result as [batch, height, width, channels].
    fn image(&self, tensor: &Tensor) -> Result<Tensor> {
        let rank = tensor.rank();
        let last = if self.channels_last {
            tensor.clone()
        } else {
            tensor.permute([0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())?
        };
        if let [batch, length, channels] = *last.shape() {
            last.reshape([batch, 1, length, channels])
        } else {
            Ok(last)
        }
    }

    /// The view of a tensor like `weight` as [tap down, tap across, channels, outputs].
    fn taps_first(weight: &Tensor) -> Result<Tensor> {
        let wide = if let [outputs, channels, taps] = *weight.shape() {
            weight.reshape([outputs, channels, 1, taps])?
        } else {
            weight.clone()
        };
        wide.permute([2, 3, 1, 0])
    }

    fn geometry(&self) -> Result<Geometry> {
        let (check, Self { x, groups, .. }) = (Check(Self::NAME), self);
        check.float("x", x)?;
        check.float("weight", &self.weight)?;
        check.shape((3..=4).contains(&x.rank()) && self.weight.rank() == x.rank(), || {
            format!(
                "`x` has shape {:?} and `weight` {:?}, but both must have 3 or 4 dimensions",
                x.shape(),
                self.weight.shape()
            )
        })?;
        let (image, weight, spatial) = (self.image(x)?, Self::taps_first(&self.weight)?, x.rank() - 2);
        let ([batch, height, width, channels], [down, across, each, outputs]) =
            (check.dims("x", &image, [""; 4])?, check.dims("weight", &weight, [""; 4])?);
        check.shape(*groups > 0 && each > 0 && each.checked_mul(*groups) == Some(channels) && outputs.is_multiple_of(*groups), || {
            format!("`x` has {channels} channels, but `weight` takes {each} for each of {groups} groups, and gives {outputs}")
        })?;
        let mut numbers = [[1; 2], [0; 2], [1; 2]];
        for ((given, numbers), name) in
            self.options.iter().zip(&mut numbers).zip(["stride", "padding", "dilation"])
        {
            check.argument([0, spatial].contains(&given.len()), || {
                format!("`{name}` is {given:?}, but must have {spatial} numbers")
            })?;
            numbers[2 - given.len()..].copy_from_slice(given);
        }
        let [stride, padding, dilation] = numbers;
        let window = Window([0, 1].map(|at| Slide {
            taps: [down, across][at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
        }));
        check.shape(height.min(width) > 0, || format!("the images of shape {:?} are empty", x.shape()))?;
        let size = window.check(check, [height, width])?;
        let mut shape = [&[batch], &size[2 - spatial..]].concat();
        shape.insert(if self.channels_last { 1 + spatial } else { 1 }, outputs);
        if let Some(bias) = &self.bias {
            check.float("bias", bias)?;
            check.has_shape("bias", bias, &[outputs])?;
        }
        self.then.iter().try_for_each(|(_, then)| check_then(check, then, &shape, x.dtype()))?;
        Ok(Geometry { window, image, weight, size, groups: *groups, output: Output::new(shape, x.dtype())? })
    }

    /// The bias and what follows it, with each tensor as an image of the result's shape and then through `view`.
    fn epilogue(&self, shape: &[usize], view: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Expr> {
        let bias = |bias: &Tensor| {
            view(&bias.broadcast_to(self.image(&bias.as_strided(shape, vec![0; shape.len()], 0)?)?.shape())?)
        };
        let biased = self
            .bias
            .as_ref()
            .map(bias)
            .transpose()?
            .map_or_else(Expr::product, |bias| Expr::product() + bias);
        match &self.then {
            Some((then, _)) => {
                then.rebuild(&biased, &|tensor| view(&self.image(&tensor.broadcast_to(shape)?)?))
            }
            None => Ok(biased),
        }
    }
}

impl Geometry {
    fn flops(&self) -> usize {
        self.weight.shape()[..3].iter().fold(2 * self.output.numel(), |flops, &len| flops.saturating_mul(len))
    }

    fn is_depthwise(&self) -> bool {
        self.weight.shape()[2..] == [1, self.groups]
    }

    /// The view of a tensor whose last dimension runs over all groups, with the group as a first dimension.
    fn by_group(&self, tensor: &Tensor) -> Result<Tensor> {
        let (last, shape) = (tensor.rank() - 1, tensor.shape());
        let split = tensor.reshape([&shape[..last], &[self.groups, shape[last] / self.groups]].concat())?;
        split.permute([last].into_iter().chain(0..last).chain([last + 1]).collect::<Vec<_>>())
    }

    /// Visits every product, as row-major positions in the image, the weight and the result.
    fn terms(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let ([batch, height, width, channels], [.., each, outputs]) =
            ([0, 1, 2, 3].map(|dim| self.image.shape()[dim]), [2, 3].map(|dim| self.weight.shape()[dim]));
        for pixel in 0..batch * self.size[0] * self.size[1] {
            let (number, place) = (
                pixel / (self.size[0] * self.size[1]),
                [pixel / self.size[1] % self.size[0], pixel % self.size[1]],
            );
            for (at, tap) in self.window.taps().enumerate() {
                let Some([y, x]) = self.window.source(place, tap, [height, width]) else { continue };
                for (channel, output) in
                    (0..each).flat_map(|channel| (0..outputs).map(move |output| (channel, output)))
                {
                    let own = output / (outputs / self.groups) * each + channel;
                    visit(
                        ((number * height + y) * width + x) * channels + own,
                        (at * each + channel) * outputs + output,
                        pixel * outputs + output,
                    );
                }
            }
        }
    }
}

/// `values`, which are in the order of `view` of a row-major tensor of `shape`, in that tensor's own order.
fn unview(
    values: &[f64],
    like: &Tensor,
    shape: &[usize],
    view: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Vec<f64>> {
    let mut ordered = vec![0.0; values.len()];
    view(&like.context().empty(shape, like.dtype())?)?
        .layout()
        .positions()
        .zip(values)
        .for_each(|(at, &value)| ordered[at] = value);
    Ok(ordered)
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
    }
}

/// A checked [`Conv`].
#[derive(Debug, PartialEq)]
pub struct Problem {
    summary: Summary,
    groups: usize,
    is_depthwise: bool,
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
        Formula::new([&self.epilogue(&geometry.output.shape, |tensor| Ok(tensor.clone()))?])
            .check(Check(Self::NAME), DType::F32)?;
        let summary = Summary::new(geometry.output.clone(), geometry.flops()).reading(&self.inputs());
        let (is_depthwise, [down, across, each, outputs]) =
            (geometry.is_depthwise(), std::array::from_fn(|dim| geometry.weight.shape()[dim]));
        let mma_input = MmaInput::exact(self.x.dtype())
            .filter(|_| self.x.dtype() == self.weight.dtype() && !is_depthwise);
        let (m, n) = (geometry.output.numel() / outputs.max(1), outputs / self.groups);
        let extents =
            Extents { batch: self.groups, m, k: down * across * each, n, parts: 1, is_quantized: false };
        Ok(Problem { summary, groups: self.groups, is_depthwise, mma_input, extents })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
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
        let (geometry, shape, out) = (self.geometry()?, out.shape(), self.image(out)?);
        if method == Method::Depthwise {
            let (weight, then) = (&geometry.weight, self.epilogue(shape, |tensor| Ok(tensor.clone()))?);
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
            Formula::new([&self.epilogue(shape, |tensor| geometry.by_group(tensor))?]),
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

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        let geometry = self.geometry()?;
        let (x, weight, shape) =
            (geometry.image.to_f64()?, geometry.weight.to_f64()?, &geometry.output.shape);
        let bias = self.bias.as_ref().map_or(Ok(vec![0.0]), Tensor::to_f64)?;
        let mut sums = bias.repeat(geometry.output.numel() / bias.len());
        geometry.terms(|i, w, o| sums[o] += x[i] * weight[w]);
        let sums = unview(&sums, &self.x, shape, |tensor| self.image(tensor))?;
        self.then.as_ref().map_or(Ok(sums.clone()), |(_, then)| then.reference(shape, &sums, DType::F32))
    }
}

impl Listed for Conv {
    const ALIASES: &[&str] = &["conv1d", "conv2d"];
    const UNREACHED: &[(&str, &str)] = &[("mma_large", Tile::TOO_LARGE), ("mma_small", Tile::TOO_LARGE)];

    fn from_args(args: &mut Args) -> Result<Self> {
        args.optional_alias(&["conv1d", "conv2d", "conv1d_backward", "conv2d_backward"])?;
        let mut conv =
            Self::new(&args.tensor("x")?, &args.tensor("weight")?).bias(&args.optional_tensor("bias"));
        for (at, name) in ["stride", "padding", "dilation"].into_iter().enumerate() {
            conv.options[at] = args.optional_attr(name)?.unwrap_or_default();
        }
        conv.channels_last = args.optional_attr("channels_last")?.unwrap_or(false);
        conv.groups = args.optional_attr("groups")?.unwrap_or(1);
        Ok(match args.optional_attr::<String>("then")? {
            Some(text) => conv.then(Expr::from_postfix(&text, args)?),
            None => conv,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let fused = |x, weight, groups| {
            cases::case(dtype, x, weight, groups)
                .random("x0", dtype, [2, 5, 6, 64])
                .attr("channels_last", true)
                .attr("padding", [1, 1])
                .attr("then", "product x0 add relu")
        };
        let mut cases = cases::fixed(dtype);
        cases.extend([fused(&[2, 5, 6, 32], &[64, 32, 3, 3], 1), fused(&[2, 5, 6, 64], &[64, 1, 3, 3], 64)]);
        cases
    }

    fn long_cases() -> Vec<Case> {
        let long = |x: &[usize], weight: &[usize], groups| {
            cases::case(DType::F32, x, weight, groups).constant(&["x", "weight"])
        };
        vec![long(&[1, 8192, 3, 4], &[2, 8192, 3, 3], 1), long(&[1, 2, 256, 257], &[2, 1, 256, 256], 2)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        cases::arbitrary(dtype, draw)
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() { cases::large_benchmarks() } else { cases::benchmarks() }
    }
}
