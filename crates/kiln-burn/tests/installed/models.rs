//! Unchanged modules, and how kiln's blocks sit among Burn's own kernels.

use burn::{
    module::Module,
    nn::{
        BatchNormConfig, LinearConfig, RmsNormConfig, RotaryEncodingConfig,
        conv::Conv2dConfig,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    optim::{GradientsParams, SgdConfig},
    tensor::{Bool, DType, Device, Distribution, Int, Tensor, TensorData, activation::relu},
};
use kiln_burn::explain;

use crate::{assert_close, devices, values};

/// A module on `flex`, whose weights are drawn.
fn drawn<M: Module>(device: &Device, init: impl FnOnce(&Device) -> M) -> M {
    device.seed(0);
    let module = init(device);
    module.clone().into_record();
    module
}

#[test]
fn a_transformer_runs_on_fused_kernels() {
    let (devices, host) = (devices(), Device::flex());
    let model = drawn(&host, |host| TransformerEncoderConfig::new(16, 32, 2, 2).init(host));
    let forward = |device: &Device| {
        // The second text is all padding.
        let padding = TensorData::new((0..15).map(|at| (3..10).contains(&at)).collect(), [3, 5]);
        let input = TransformerEncoderInput::new(values([3, 5, 16], 0, device));
        model.clone().fork(device).forward(input.mask_pad(Tensor::<2, Bool>::from_data(padding, device)))
    };
    for device in devices.iter() {
        let (got, explanation) = explain(device, || forward(device)).unwrap();
        assert_close(got, forward(&host));
        let counts =
            ["matmul", "attention", "layer_norm", "map", "copy"].map(|operator| explanation.count(operator));
        assert!(counts == [12, 2, 4, 2, 0] && explanation.left().is_empty(), "{explanation}");
    }
}

#[test]
fn rms_norm_and_rope_are_recognized() {
    let forward = |device: &Device| {
        let (norm, rope) = (RmsNormConfig::new(8).init(device), RotaryEncodingConfig::new(9, 8).init(device));
        let (x, _) = (values([2, 3, 5, 8], 0, device), norm.gamma.val());
        move || rope.apply(norm.forward(x), 2)
    };
    for device in devices().iter() {
        let (got, explanation) = explain(device, forward(device)).unwrap();
        assert_close(got, forward(&Device::flex())());
        assert_eq!(
            ["rms_norm", "map", "matmul"].map(|operator| explanation.count(operator)),
            [1, 2, 0],
            "{explanation}"
        );
    }
}

#[test]
fn training_follows_flex_while_the_weights_change() {
    let (devices, host) = (devices(), Device::flex().autodiff());
    let model = drawn(&host, |host| {
        (
            Conv2dConfig::new([2, 4], [3, 3]).with_bias(false).init(host),
            BatchNormConfig::new(4).init(host),
            LinearConfig::new(4 * 16, 3).init(host),
        )
    });
    let train = |device: &Device| {
        let (mut model, mut optimizer) = (model.clone().fork(device), SgdConfig::new().init());
        for step in 0..3 {
            let features = relu(model.1.forward(model.0.forward(values([5, 2, 6, 6], step, device))));
            let loss = model.2.forward(features.flatten::<2>(1, 3)).square().mean();
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer.step(0.05, model, grads);
            device.sync().unwrap();
        }
        model.0.weight.val()
    };
    for device in devices.iter() {
        let (got, explanation) = explain(device, || train(&device.clone().autodiff())).unwrap();
        assert_close(got, train(&host));
        assert!(explanation.count("conv_backward") == 3 && explanation.left().is_empty(), "{explanation}");
    }
}

#[test]
fn a_rearranged_filter_keeps_its_values_for_burn_and_for_its_views() {
    for device in devices().iter() {
        for keeps_view in [false, true] {
            let (weight, options) = (
                values([4, 2, 3, 3], 1, device),
                burn::tensor::ops::ConvOptions::new([1; 2], [0; 2], [1; 2], 1),
            );
            let view = keeps_view.then(|| weight.clone().reshape([4, 18]));
            device.sync().unwrap();
            burn::tensor::module::conv2d(values([1, 2, 5, 5], 0, device), weight.clone(), None, options)
                .into_data();
            let want = values([4, 2, 3, 3], 1, &Device::flex());
            assert_close(weight.clone().cummax(3), want.clone().cummax(3));
            assert_close(view.unwrap_or(weight.reshape([4, 18])), want.reshape([4, 18]));
        }
    }
}

#[test]
fn an_update_in_place_leaves_every_other_tensor_as_it_was() {
    let update = |device: &Device| {
        let cache = values([4, 16], 0, device);
        let (copy, view) = (cache.clone(), cache.clone().reshape([64]));
        device.sync().unwrap();
        let first = cache.slice_assign([1..2, 0..16], values([1, 16], 1, device));
        device.sync().unwrap();
        let second = copy.slice_assign([2..3, 0..16], first.clone().narrow(0, 1, 1));
        device.sync().unwrap();
        let shifted = first.clone().slice_assign([1..4, 0..16], first.narrow(0, 0, 3));
        Tensor::cat(vec![view.reshape([4, 16]), second, shifted], 0)
    };
    devices().iter().for_each(|device| assert_close(update(device), update(&Device::flex())));
}

#[test]
fn what_kiln_lacks_stays_with_burn_and_is_right() {
    let mixed = |device: &Device| {
        let x = values([4, 3], 0, device) * 2.0;
        let crossed = x.clone().cross(values([4, 3], 1, device), 1).cummin(0) + x;
        let short = Tensor::<2, Int>::from_data([[1, 2, 3]], (device, DType::I16)) * 2;
        let coins = Tensor::<2>::random([4, 3], Distribution::Bernoulli(1.0), device);
        crossed * short.float() * coins
    };
    for device in devices().iter() {
        let (got, explanation) = explain(device, || mixed(device)).unwrap();
        assert_close(got, mixed(&Device::flex()));
        let left: Vec<_> = explanation.left().iter().map(|left| &left.operator[..]).collect();
        assert!(
            ["Cross", "CumMin", "MulScalar", "Random"].iter().all(|name| left.contains(name)),
            "{explanation}"
        );
        assert!(
            explanation.to_string().contains("kiln has no type i16") && explanation.count("map") > 0,
            "{explanation}"
        );
    }
}

#[test]
fn a_bad_index_fails_only_what_depends_on_it() {
    for device in devices().iter() {
        let x = values([4, 3], 0, device);
        let (bad, good) = (x.clone().select(0, Tensor::from_data([1, 9], device)) + 1.0, x * 2.0);
        assert_close(good, values([4, 3], 0, &Device::flex()) * 2.0);
        let error = (bad * 2.0).try_into_data().unwrap_err().to_string();
        assert!(error.contains("out of the range 0..4"), "{error}");
    }
}

#[test]
fn threads_share_a_model() {
    for device in devices().iter() {
        let model = drawn(&Device::flex(), |host| Conv2dConfig::new([2, 4], [3, 3]).init(host));
        let (shared, forward) = (model.clone().fork(device), |model: &burn::nn::conv::Conv2d, seed| {
            model.forward(values([1, 2, 6, 6], seed, &model.weight.device()))
        });
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (shared, model) = (&shared, &model);
                scope.spawn(move || {
                    (0..5).for_each(|_| assert_close(forward(shared, seed), forward(model, seed)))
                });
            }
        });
    }
}
