//! Convolutions, pools and resampling.

use burn::backend::ir::{
    Conv1dOptionsIr, Conv2dOptionsIr, Conv3dOptionsIr, CoordinateTransformModeIr, GridSample2dOpIr,
    GridSamplePaddingModeIr, InterpolateModeIr, InterpolateOptionsIr, ModuleOperationIr,
    NearestRoundingModeIr, TensorIr,
};
use kiln::{
    Result,
    ops::{Border, GridSample, Pad, Pooling, Reduction, Resampling, Resize},
};
use kiln_graph::{ConvOptions, Placement, PoolWindow, Slice, Value};

use super::{Segment, lacks};

/// A convolution's options, and the zeros that only one side has.
struct Sliding {
    options: ConvOptions,
    uneven: Vec<[usize; 2]>,
}

impl Sliding {
    fn new(stride: &[usize], padding: &[(usize, usize)], dilation: &[usize], groups: usize) -> Self {
        let even: Vec<_> = padding.iter().map(|&(before, after)| before.min(after)).collect();
        let uneven =
            padding.iter().zip(&even).map(|(&(before, after), even)| [before - even, after - even]).collect();
        let options = ConvOptions {
            stride: stride.into(),
            padding: even,
            dilation: dilation.into(),
            groups,
            ..Default::default()
        };
        Self { options, uneven }
    }
}

impl From<&Conv1dOptionsIr> for Sliding {
    fn from(ir: &Conv1dOptionsIr) -> Self {
        Self::new(&ir.stride, &ir.padding, &ir.dilation, ir.groups)
    }
}

impl From<&Conv2dOptionsIr> for Sliding {
    fn from(ir: &Conv2dOptionsIr) -> Self {
        Self::new(&ir.stride, &ir.padding, &ir.dilation, ir.groups)
    }
}

impl From<&Conv3dOptionsIr> for Sliding {
    fn from(ir: &Conv3dOptionsIr) -> Self {
        Self::new(&ir.stride, &ir.padding.map(|zeros| (zeros, zeros)), &ir.dilation, ir.groups)
    }
}

/// The window of a pool over images, or over lines as images of one row.
macro_rules! window {
    ($op:ident) => {
        window($op.kernel_size, $op.stride, $op.padding, $op.dilation, $op.ceil_mode)?
    };
    (line $op:ident) => {
        window([1, $op.kernel_size], [1, $op.stride], [0, $op.padding], [1, $op.dilation], $op.ceil_mode)?
    };
}

fn window(
    size: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    ceil_mode: bool,
) -> Result<PoolWindow> {
    if dilation == [1, 1] {
        Ok(PoolWindow { size, stride, padding, ceil_mode })
    } else {
        lacks("a dilated pool")
    }
}

impl Segment<'_> {
    pub(super) fn module(&mut self, operation: &ModuleOperationIr) -> Result<()> {
        use ModuleOperationIr as Ir;
        macro_rules! transposed {
            ($op:ident) => {{
                let own = &$op.options;
                let [stride, padding, dilation, output_padding] =
                    [own.stride, own.padding, own.dilation, own.padding_out].map(Vec::from);
                let options = ConvOptions {
                    stride,
                    padding,
                    dilation,
                    output_padding,
                    groups: own.groups,
                    transposed: true,
                };
                (
                    &$op.out,
                    self.conv([&$op.x, &$op.weight], &$op.bias, Sliding { options, uneven: Vec::new() }),
                )
            }};
        }
        let (out, value) = match operation {
            Ir::Conv1d(op) => (&op.out, self.conv([&op.x, &op.weight], &op.bias, (&op.options).into())),
            Ir::Conv2d(op) => (&op.out, self.conv([&op.x, &op.weight], &op.bias, (&op.options).into())),
            Ir::Conv3d(op) => (&op.out, self.conv([&op.x, &op.weight], &op.bias, (&op.options).into())),
            Ir::ConvTranspose1d(op) => transposed!(op),
            Ir::ConvTranspose2d(op) => transposed!(op),
            Ir::ConvTranspose3d(op) => transposed!(op),
            Ir::Conv1dXBackward(op) => {
                (&op.out, self.grad_x([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv2dXBackward(op) => {
                (&op.out, self.grad_x([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv3dXBackward(op) => {
                (&op.out, self.grad_x([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv1dWeightBackward(op) => {
                (&op.out, self.grad_weight([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv2dWeightBackward(op) => {
                (&op.out, self.grad_weight([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv3dWeightBackward(op) => {
                (&op.out, self.grad_weight([&op.x, &op.weight, &op.output_grad], (&op.options).into()))
            }
            Ir::Conv1dBiasBackward(op) => {
                (&op.out, self.reduce(Reduction::Sum, &op.output_grad, Some(&[0, 2])))
            }
            Ir::Conv2dBiasBackward(op) => {
                (&op.out, self.reduce(Reduction::Sum, &op.output_grad, Some(&[0, 2, 3])))
            }
            Ir::Conv3dBiasBackward(op) => {
                (&op.out, self.reduce(Reduction::Sum, &op.output_grad, Some(&[0, 2, 3, 4])))
            }
            Ir::MaxPool1d(op) => (&op.out, self.pool(Pooling::Max, window!(line op), false, &op.x, None)),
            Ir::MaxPool2d(op) => (&op.out, self.pool(Pooling::Max, window!(op), false, &op.x, None)),
            Ir::AvgPool1d(op) => {
                (&op.out, self.pool(Pooling::Mean, window!(line op), op.count_include_pad, &op.x, None))
            }
            Ir::AvgPool2d(op) => {
                (&op.out, self.pool(Pooling::Mean, window!(op), op.count_include_pad, &op.x, None))
            }
            Ir::AvgPool1dBackward(op) => (
                &op.out,
                self.pool(Pooling::Mean, window!(line op), op.count_include_pad, &op.x, Some(&op.grad)),
            ),
            Ir::AvgPool2dBackward(op) => {
                (&op.out, self.pool(Pooling::Mean, window!(op), op.count_include_pad, &op.x, Some(&op.grad)))
            }
            Ir::MaxPool1dWithIndices(op) => {
                return self.max_pool(window!(line op), &op.x, [&op.out, &op.out_indices]);
            }
            Ir::MaxPool2dWithIndices(op) => {
                return self.max_pool(window!(op), &op.x, [&op.out, &op.out_indices]);
            }
            Ir::MaxPool1dWithIndicesBackward(op) => (&op.out, self.unpool(&op.x, &op.indices, &op.grad)),
            Ir::MaxPool2dWithIndicesBackward(op) => (&op.out, self.unpool(&op.x, &op.indices, &op.grad)),
            Ir::AdaptiveAvgPool1d(op) => (&op.out, self.resize(AREA, &op.x, &op.out, false)),
            Ir::AdaptiveAvgPool2d(op) => (&op.out, self.resize(AREA, &op.x, &op.out, false)),
            Ir::AdaptiveAvgPool3d(op) => (&op.out, self.resize(AREA, &op.x, &op.out, false)),
            Ir::AdaptiveAvgPool1dBackward(op) => (&op.out, self.resize(AREA, &op.x, &op.grad, true)),
            Ir::AdaptiveAvgPool2dBackward(op) => (&op.out, self.resize(AREA, &op.x, &op.grad, true)),
            Ir::AdaptiveAvgPool3dBackward(op) => (&op.out, self.resize(AREA, &op.x, &op.grad, true)),
            Ir::Interpolate(op) => {
                (&op.out, self.resize(self.sampling(&op.options, &op.x, &op.out)?, &op.x, &op.out, false))
            }
            Ir::InterpolateBackward(op) => {
                (&op.out, self.resize(self.sampling(&op.options, &op.x, &op.grad)?, &op.x, &op.grad, true))
            }
            Ir::Attention(op) => (&op.out, self.attention(op)),
            Ir::AttentionWithLogsumexp(op) => return self.attention_with_log_sum_exp(op),
            Ir::AttentionBackward(op) => return self.attention_backward(op),
            _ => return lacks("this operation"),
        };
        self.define([(out, value?)])
    }

    pub(super) fn grid_sample(&mut self, op: &GridSample2dOpIr) -> Result<Value> {
        if op.options.mode != InterpolateModeIr::Bilinear {
            return lacks("this mode of sampling");
        }
        let border = match op.options.padding_mode {
            GridSamplePaddingModeIr::Zeros => Border::Zeros,
            GridSamplePaddingModeIr::Border => Border::Replicate,
            GridSamplePaddingModeIr::Reflection => Border::Reflection,
        };
        let (operands, aligns) = (self.values([&op.tensor, &op.grid])?, op.options.align_corners);
        self.graph.call(&operands, Placement::New, move |x| {
            Ok(GridSample::new(&x[0], &x[1]).border(border).align_corners(aligns))
        })
    }

    /// `x`, with its uneven zeros.
    fn evened(&mut self, x: Value, sliding: &Sliding) -> Result<Value> {
        if sliding.uneven.as_flattened().iter().all(|&zeros| zeros == 0) {
            return Ok(x);
        }
        let widths = sliding.uneven.clone();
        self.graph.call(&[x], Placement::Like(0), move |x| Ok(Pad::new(&x[0], &widths)))
    }

    fn conv(&mut self, operands: [&TensorIr; 2], bias: &Option<TensorIr>, sliding: Sliding) -> Result<Value> {
        let ([x, weight], bias) =
            (self.values(operands)?, bias.as_ref().map(|bias| self.value(bias)).transpose()?);
        self.evened(x, &sliding).and_then(|x| self.graph.conv(x, weight, bias, sliding.options))
    }

    fn grad_x(&mut self, operands: [&TensorIr; 3], sliding: Sliding) -> Result<Value> {
        let [x, weight, grad] = self.values(operands)?;
        let padded = self.evened(x, &sliding)?;
        let starts = [0, 0].into_iter().chain(sliding.uneven.iter().map(|&[before, _]| before));
        let inside: Vec<Slice> =
            starts.zip(self.graph.shape(x)).map(|(start, len)| (start..start + len).into()).collect();
        self.graph
            .conv_grad_x(padded, weight, grad, sliding.options)
            .and_then(|whole| self.graph.slice(whole, &inside))
    }

    fn grad_weight(&mut self, operands: [&TensorIr; 3], sliding: Sliding) -> Result<Value> {
        let [x, weight, grad] = self.values(operands)?;
        self.evened(x, &sliding).and_then(|x| self.graph.conv_grad_weight(x, weight, grad, sliding.options))
    }

    /// The shape of `tensor`, with lines as images of one row.
    fn image_shape(&self, tensor: &TensorIr) -> [usize; 4] {
        let shape = self.shape(tensor);
        [shape[0], shape[1], if shape.len() == 3 { 1 } else { shape[2] }, shape[shape.len() - 1]]
    }

    fn images(&mut self, tensor: &TensorIr) -> Result<Value> {
        self.value(tensor).and_then(|value| self.graph.reshape(value, &self.image_shape(tensor)))
    }

    /// The pool of `x`, or with a `grad`, its gradient.
    fn pool(
        &mut self,
        pooling: Pooling,
        window: PoolWindow,
        counts_padding: bool,
        x: &TensorIr,
        grad: Option<&TensorIr>,
    ) -> Result<Value> {
        let (x, pool) = (self.images(x)?, move |x: &_| window.op(pooling, x).count_padding(counts_padding));
        match grad.map(|grad| self.images(grad)).transpose()? {
            Some(grad) => {
                self.graph.call(&[x, grad], Placement::Like(0), move |x| Ok(pool(&x[0]).backward(&x[1])))
            }
            None => self.graph.call(&[x], Placement::Like(0), move |x| Ok(pool(&x[0]))),
        }
    }

    fn max_pool(&mut self, window: PoolWindow, x: &TensorIr, [out, indices]: [&TensorIr; 2]) -> Result<()> {
        let [greatest, places] = self.images(x).and_then(|x| self.graph.max_pool_with_indices(x, window))?;
        self.define([(out, greatest), (indices, places)])
    }

    fn unpool(&mut self, x: &TensorIr, indices: &TensorIr, grad: &TensorIr) -> Result<Value> {
        let (indices, grad) = (self.images(indices)?, self.images(grad)?);
        self.graph.max_pool_backward(self.image_shape(x), indices, grad)
    }

    /// `x` with the lengths of `result`, or if that `is_grad`, the gradient of `x`.
    fn resize(
        &mut self,
        (mode, aligns): Sampling,
        x: &TensorIr,
        result: &TensorIr,
        is_grad: bool,
    ) -> Result<Value> {
        let (x, size) = (self.value(x)?, self.shape(result).split_off(2));
        let resize = move |x: &_| Resize::new(x, &size, mode).align_corners(aligns);
        match is_grad.then(|| self.value(result)).transpose()? {
            Some(grad) => {
                self.graph.call(&[x, grad], Placement::Like(0), move |x| Ok(resize(&x[0]).backward(&x[1])))
            }
            None => self.graph.call(&[x], Placement::Like(0), move |x| Ok(resize(&x[0]))),
        }
    }

    fn sampling(&self, options: &InterpolateOptionsIr, x: &TensorIr, result: &TensorIr) -> Result<Sampling> {
        use {CoordinateTransformModeIr::*, InterpolateModeIr::*, NearestRoundingModeIr::*};
        let (from, to) = (self.shape(x), self.shape(result));
        let is_exact = |factors: [f32; 2]| {
            (0..2).all(|side| from[2 + side] as f64 * f64::from(factors[side]) == to[2 + side] as f64)
        };
        let aligns = matches!(options.coordinate_transform, AlignCorners);
        let is_keys = options.cubic_options.a == -0.75 && !options.cubic_options.exclude_outside;
        let mode = match (&options.mode, &options.coordinate_transform, &options.nearest_mode) {
            _ if !aligns && !options.scale_factor.is_none_or(is_exact) => {
                return lacks("a factor that gives no whole size");
            }
            (Nearest | NearestExact, Asymmetric, Floor) => Resampling::Nearest,
            (Nearest | NearestExact, HalfPixel, RoundPreferCeil) => Resampling::NearestExact,
            (Bilinear, HalfPixel | AlignCorners, _) => Resampling::Linear,
            (Bicubic, HalfPixel | AlignCorners, _) if is_keys => Resampling::Cubic,
            _ => return lacks("this mode of interpolation"),
        };
        Ok((mode, aligns))
    }
}

/// A way to resample, and whether it aligns the corners.
type Sampling = (Resampling, bool);

const AREA: Sampling = (Resampling::Area, false);
