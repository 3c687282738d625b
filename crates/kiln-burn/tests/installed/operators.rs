//! Each operation that kiln claims.

use burn::tensor::{
    DType,
    IndexingUpdateOp::{Add, Assign},
    Int, Tensor, TensorData, activation,
    module::*,
    ops::{
        AttentionModuleOptions, AvgPoolOptions, CausalAlignment, ConvOptions, ConvTransposeOptions,
        GridSampleOptions, GridSamplePaddingMode, InterpolateMode, InterpolateOptions, MaxPoolOptions,
        PadMode,
    },
    s,
};

use crate::cases::{ALL_FLOATS, Case, FLOATS, INTEGERS, check, operators};

const SIGNED: &[DType] = &[DType::I32, DType::I64, DType::I8];
const WIDE: &[DType] = &[DType::I32, DType::I64];
const SINGLE: &[DType] = &[DType::F32];

impl Case {
    fn x(&self) -> Tensor<3> {
        self.float([self.batch(), 5, 7])
    }

    fn row(&self) -> Tensor<3> {
        self.float([1, 1, 7])
    }

    fn n(&self) -> Tensor<3, Int> {
        self.int([self.batch(), 5, 7])
    }

    fn small(&self) -> Tensor<3, Int> {
        self.positive([self.batch(), 5, 7])
    }

    fn mask(&self) -> Tensor<3, burn::tensor::Bool> {
        self.bool([self.batch(), 5, 7])
    }

    fn images(&self) -> Tensor<4> {
        self.float([self.batch(), 4, 7, 8])
    }

    fn places(&self) -> Tensor<1, Int> {
        Tensor::from_data(TensorData::from([4, 0, 2]), &self.device)
    }
}

#[test]
fn elementwise_operations_agree_with_flex() {
    check(&operators! { |c|
        "map", ALL_FLOATS: (c.x() + c.row(), c.x() + 0.5);
        "map", ALL_FLOATS: (c.x() - c.row(), c.x() - 0.5);
        "map", ALL_FLOATS: (c.x() * c.row(), c.x() * 0.75);
        "map", ALL_FLOATS: (c.x() / c.row(), c.x() / 0.75);
        "map", ALL_FLOATS: (c.x().remainder(c.row() + 0.0078125), c.x().remainder_scalar(-0.75));
        "map", ALL_FLOATS: (c.x().fmod(c.x()), c.x().fmod_scalar(0.75));
        "map", ALL_FLOATS: (c.x().abs().powf(c.x()), c.x().powf_scalar(1.5));
        "map", ALL_FLOATS: (c.x().powi_scalar(3), c.x().powi_scalar(-5));
        "map", ALL_FLOATS: (c.x().exp(), c.x().log());
        "map", ALL_FLOATS: (c.x().log1p(), c.x().sqrt());
        "map", FLOATS: (c.x().erf(), c.x().recip());
        "map", ALL_FLOATS: (c.x().sin(), (c.x().cos(), c.x().tan()));
        "map", ALL_FLOATS: (c.x().sinh(), (c.x().cosh(), c.x().tanh()));
        "map", ALL_FLOATS: (c.x().asin(), (c.x().acos(), c.x().atan()));
        "map", ALL_FLOATS: (c.x().asinh(), (c.x().acosh(), c.x().atanh()));
        "map", ALL_FLOATS: c.x().atan2(c.x());
        "map", ALL_FLOATS: ((c.x().round(), c.x().floor()), (c.x().ceil(), c.x().trunc()));
        "map", ALL_FLOATS: (c.x().clamp(-0.5, 1.0), (c.x().neg(), c.x().sign()));
        "map", ALL_FLOATS: (c.x().log().is_nan(), c.x().floor().recip().is_inf());
        "map", ALL_FLOATS: ((c.x().greater(c.x()), c.x().greater_equal(c.x())), (c.x().lower(c.x()), c.x().lower_equal(c.x())));
        "map", ALL_FLOATS: ((c.x().greater_elem(0.5), c.x().greater_equal_elem(0.5)), (c.x().lower_elem(0.5), c.x().lower_equal_elem(0.5)));
        "map", ALL_FLOATS: (c.x().floor().equal(c.x().floor()), c.x().floor().not_equal_elem(1.0));
        "map", ALL_FLOATS: (c.x().mask_where(c.mask(), c.x()), c.x().mask_fill(c.mask(), f32::NEG_INFINITY));
        "map", FLOATS: (activation::relu(c.x()), (activation::gelu(c.x()), activation::silu(c.x())));
        "cast", ALL_FLOATS: (c.x().int(), c.x().cast(DType::F64));
        "cast", INTEGERS: (c.n().float(), c.n().cast(DType::I64));
        "cast", SINGLE: (c.mask().int(), c.mask().float());
        "map", INTEGERS: ((c.n() + c.n(), c.n() + 3), (c.n() * c.n(), c.n() * 3));
        "map", SIGNED: ((c.n() - c.n(), c.n() - 3), (c.n().abs(), c.n().neg()));
        "map", INTEGERS: ((c.n() / c.small(), c.n() / 3), (c.n().remainder(c.small()), c.n().remainder_scalar(3)));
        "map", INTEGERS: (c.small().powi(c.small()), (c.small().powi_scalar(3), c.n().clamp(1, 4)));
        "map", INTEGERS: ((c.n().bitwise_and(c.n()), c.n().bitwise_or(c.n())), (c.n().bitwise_xor(c.n()), c.n().bitwise_not()));
        "map", INTEGERS: (c.n().bitwise_and_scalar(6), (c.n().bitwise_or_scalar(6), c.n().bitwise_xor_scalar(6)));
        "map", INTEGERS: (c.n().bitwise_left_shift(c.small() + 62), c.n().bitwise_right_shift(c.n()));
        "map", INTEGERS: (c.n().bitwise_left_shift_scalar(2), c.n().bitwise_right_shift_scalar(65));
        "map", INTEGERS: ((c.n().greater(c.n()), c.n().equal_elem(2)), c.n().mask_fill(c.mask(), 9));
        "map", SINGLE: ((c.mask().bool_and(c.mask()), c.mask().bool_or(c.mask())), (c.mask().bool_xor(c.mask()), c.mask().bool_not()));
        "map", ALL_FLOATS: ((c.x().zeros_like(), c.x().ones_like()), c.x().full_like(2.5));
    });
}

#[test]
fn arranging_and_reducing_agree_with_flex() {
    check(&operators! { |c|
        "view", ALL_FLOATS: (c.x().reshape([c.batch(), 35]), (c.x().swap_dims(0, 2), c.x().permute([1, 2, 0])));
        "view", INTEGERS: (c.n().slice(s![.., 1..4, ..;2]), c.int([1, 5, 2]).narrow(2, 1, 1).expand([2, 5, 4]));
        "view", SINGLE: (c.mask().swap_dims(1, 2), c.mask().narrow(1, 2, 2));
        "flip", ALL_FLOATS: (c.x().flip([1, 2]), c.x().slice(s![.., 0..4;-2, ..;-3]));
        "copy", ALL_FLOATS: c.x().slice_assign(s![.., 1..3, ..;-2], c.float([c.batch(), 2, 4]));
        "copy", INTEGERS: (c.n().repeat_dim(1, 3), c.n().narrow(2, 0, 1).repeat_dim(2, 4));
        "concat", ALL_FLOATS: Tensor::cat(vec![c.x(), c.float([c.batch(), 2, 7]), c.x()], 1);
        "map", INTEGERS: Tensor::cat(vec![c.n() + 1, c.n()], 2);
        "pad", ALL_FLOATS: c.x().pad([(1, 2), (0, 3)], PadMode::Constant(1.5));
        "pad", FLOATS: (c.float([2, 5, 7]).pad([(1, 2), (0, 3)], PadMode::Reflect), c.float([2, 5, 7]).pad([(1, 2), (0, 3)], PadMode::Edge));
        "index_select", ALL_FLOATS: c.x().select(1, c.indices([9], 5));
        "gather", INTEGERS: c.n().gather(2, c.indices([c.batch(), 5, 4], 7));
        "scatter_add", ALL_FLOATS: c.x().scatter(2, c.indices([c.batch(), 5, 4], 7), c.float([c.batch(), 5, 4]), Add);
        "scatter_add", INTEGERS: c.n().select_assign(1, c.indices([9], 5), c.int([c.batch(), 9, 7]), Add);
        "scatter", ALL_FLOATS: c.x().select_assign(1, c.places(), c.float([c.batch(), 3, 7]), Assign);
        "scatter", INTEGERS: c.n().scatter(2, c.indices([c.batch(), 5, 1], 7), c.int([c.batch(), 5, 1]), Assign);
        "reduce", ALL_FLOATS: ((c.x().sum(), c.x().sum_dim(1)), c.x().sum_dims(&[0, 2]));
        "reduce", ALL_FLOATS: ((c.x().mean(), c.x().mean_dim(2)), (c.row().prod(), c.x().prod_dim(1)));
        "reduce", ALL_FLOATS: ((c.row().max(), c.x().max_dim(1)), (c.row().min(), c.x().min_dim(2)));
        "reduce", ALL_FLOATS: (c.row().max_abs(), c.x().max_abs_dim(1));
        "reduce", INTEGERS: ((c.n().sum_dim(1), c.n().mean_dim(2)), (c.n().max_dim(1), c.small().narrow(1, 0, 4).prod_dim(1)));
        "reduce", SINGLE: ((c.mask().all(), c.mask().any()), (c.mask().all_dim(1), c.mask().bool_not().any_dim(2)));
        "argmax", ALL_FLOATS: (c.x().argmax(1), c.x().argmin(2));
        "argmax", INTEGERS: (c.n().max_dim_with_indices(2), c.n().min_dim_with_indices(1));
        "sort", ALL_FLOATS: (c.row().topk_with_indices(3, 2), (c.x().topk(2, 1), c.row().argtopk(2, 2)));
        "cumsum", ALL_FLOATS: (c.x().cumsum(1), c.x().cumprod(2));
        "cumsum", WIDE: (c.n().cumsum(2), c.n().cumprod(1));
        "softmax", FLOATS: (activation::softmax(c.x(), 2), activation::log_softmax(c.x(), 1));
        "layer_norm", FLOATS: layer_norm(c.x(), c.float([7]), Some(c.float([7])), 1e-5);
        "matmul", ALL_FLOATS: (c.x().matmul(c.float([c.batch(), 7, 4])), c.float([2, c.batch(), 7]).matmul(c.float([1, 7, 9])));
        "matmul", FLOATS: (linear(c.float([2, c.batch(), 7]), c.float([7, 9]), Some(c.float([9]))), c.float([4, c.batch()]).matmul(c.float([c.batch(), 2])));
        "matmul", WIDE: c.n().matmul(c.int([c.batch(), 7, 4]));
    });
}

/// The result of `function`, and the gradients of its inputs, the first of which has `shape`.
fn both_ways<const D: usize, const K: usize>(
    c: &Case,
    shapes: [[usize; D]; K],
    function: impl Fn([Tensor<D>; K]) -> Tensor<D>,
) -> (Tensor<D>, Tensor<1>) {
    let tracked = |tensor: Tensor<D>| tensor.autodiff();
    let inputs = shapes.map(|shape| tracked(c.float(shape)).require_grad());
    let result = function(inputs.clone());
    let grads = (result.clone() * tracked(c.float(result.dims()))).sum().backward();
    let flat = |input: Tensor<D>| input.grad(&grads).unwrap().reshape([input.shape().num_elements()]);
    (result, Tensor::cat(inputs.map(flat).into(), 0))
}

fn resized(mode: InterpolateMode) -> InterpolateOptions {
    InterpolateOptions::new(mode).with_output_size([10, 5])
}

fn sampled(border: GridSamplePaddingMode, aligns: bool) -> GridSampleOptions {
    GridSampleOptions::new(InterpolateMode::Bilinear).with_padding_mode(border).with_align_corners(aligns)
}

fn attend(c: &Case, is_masked: bool, is_biased: bool, options: AttentionModuleOptions) -> Tensor<4> {
    let [q, k, v] = [(4, 5), (2, 7), (2, 7)].map(|(heads, length)| c.float([c.batch(), heads, length, 8]));
    let scores = [c.batch(), 4, 5, 7];
    attention(q, k, v, is_masked.then(|| c.bool(scores)), is_biased.then(|| c.float(scores)), options)
}

#[test]
fn layers_and_their_gradients_agree_with_flex() {
    use InterpolateMode::{Bicubic, Bilinear, Nearest, NearestExact};
    const CAUSAL: AttentionModuleOptions = AttentionModuleOptions {
        scale: None,
        softcap: None,
        is_causal: true,
        causal_alignment: CausalAlignment::BottomRight,
    };
    check(&operators! { |c|
        "conv_backward", FLOATS: both_ways(c, [[c.batch(), 4, 9], [6, 2, 3], [1, 1, 6]], |[x, weight, bias]| {
            conv1d(x, weight, Some(bias.reshape([6])), ConvOptions::new([2], [1], [2], 2))
        });
        "conv_backward", FLOATS: both_ways(c, [[c.batch(), 4, 7, 8], [5, 4, 3, 2], [1, 1, 1, 5]], |[x, weight, bias]| {
            conv2d(x, weight, Some(bias.reshape([5])), ConvOptions::new_with_padding([1, 2], [(1, 1), (0, 1)], [1, 1], 1))
        });
        "conv_backward", FLOATS: both_ways(c, [[c.batch(), 2, 4, 5, 4], [3, 2, 2, 2, 2], [1, 1, 1, 1, 3]], |[x, weight, bias]| {
            conv3d(x, weight, Some(bias.reshape([3])), ConvOptions::new([1; 3], [1, 0, 0], [1; 3], 1))
        });
        "conv", FLOATS: conv2d(c.images(), c.float([4, 1, 3, 3]), None, ConvOptions::new([1; 2], [1; 2], [1; 2], 4));
        "conv", FLOATS: conv_transpose1d(c.x(), c.float([5, 2, 3]), Some(c.float([2])), ConvTransposeOptions::new([2], [1], [1], [1], 1));
        "conv", FLOATS: conv_transpose2d(c.images(), c.float([4, 3, 2, 3]), None, ConvTransposeOptions::new([2, 1], [0, 1], [0; 2], [1; 2], 2));
        "conv", FLOATS: conv_transpose3d(c.float([c.batch(), 2, 2, 3, 4]), c.float([2, 2, 2, 2, 2]), None, ConvTransposeOptions::new([1; 3], [0; 3], [0; 3], [1; 3], 1));
        "pool", FLOATS: (max_pool1d(c.x(), MaxPoolOptions::new([2])), max_pool2d(c.images(), MaxPoolOptions::new([3, 2]).with_ceil_mode(true)));
        "pool", FLOATS: max_pool2d_with_indices(c.images().floor(), MaxPoolOptions::new([3; 2]).with_stride([2; 2]).with_padding([1; 2]));
        "scatter_add", FLOATS: both_ways(c, [[c.batch(), 4, 9]], |[x]| max_pool1d(x, MaxPoolOptions::new([3]).with_stride([2])));
        "scatter_add", FLOATS: both_ways(c, [[c.batch(), 4, 7, 8]], |[x]| max_pool2d(x, MaxPoolOptions::new([2; 2]).with_ceil_mode(true)));
        "pool_backward", FLOATS: both_ways(c, [[c.batch(), 4, 9]], |[x]| avg_pool1d(x, AvgPoolOptions::new([3]).with_padding([1]).with_count_include_pad(false)));
        "pool_backward", FLOATS: both_ways(c, [[c.batch(), 4, 7, 8]], |[x]| {
            avg_pool2d(x, AvgPoolOptions::new([3; 2]).with_stride([2; 2]).with_padding([1; 2]).with_ceil_mode(true))
        });
        "interpolate_backward", FLOATS: both_ways(c, [[c.batch(), 4, 9]], |[x]| adaptive_avg_pool1d(x, 4));
        "interpolate_backward", FLOATS: both_ways(c, [[c.batch(), 4, 7, 8]], |[x]| adaptive_avg_pool2d(x, [3, 1]));
        "interpolate_backward", FLOATS: both_ways(c, [[c.batch(), 2, 3, 5, 4]], |[x]| adaptive_avg_pool3d(x, [2, 2, 3]));
        "interpolate_backward", FLOATS: both_ways(c, [[c.batch(), 2, 7, 8]], |[x]| interpolate(x, resized(Nearest)));
        "interpolate_backward", FLOATS: both_ways(c, [[c.batch(), 2, 7, 8]], |[x]| interpolate(x, resized(Bilinear).with_align_corners(false)));
        "interpolate", FLOATS: (interpolate(c.images(), resized(NearestExact)), interpolate(c.images(), resized(Bilinear)));
        "interpolate", FLOATS: (interpolate(c.images(), resized(Bicubic)), interpolate(c.images(), resized(Bicubic).with_align_corners(false)));
        "grid_sample", FLOATS: c.images().grid_sample_2d(c.float([c.batch(), 3, 4, 2]), sampled(GridSamplePaddingMode::Zeros, false));
        "grid_sample", FLOATS: c.images().grid_sample_2d(c.float([c.batch(), 3, 4, 2]), sampled(GridSamplePaddingMode::Border, true));
        "grid_sample", FLOATS: c.images().grid_sample_2d(c.float([c.batch(), 3, 4, 2]), sampled(GridSamplePaddingMode::Reflection, false));
        "attention", FLOATS: (attend(c, true, false, CAUSAL), attend(c, false, true, Default::default()));
        "attention", FLOATS: attend(c, true, true, AttentionModuleOptions { scale: Some(0.5), softcap: Some(2.0), ..Default::default() });
        "attention", FLOATS: attend(c, false, false, AttentionModuleOptions { causal_alignment: CausalAlignment::TopLeft, ..CAUSAL });
        "attention_backward", FLOATS: both_ways(c, [[c.batch(), 4, 5, 8], [c.batch(), 2, 7, 8], [c.batch(), 2, 7, 8]], |[q, k, v]| {
            attention(q, k, v, None, None, CAUSAL)
        });
    });
}
