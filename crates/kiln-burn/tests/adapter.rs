//! Each function against Burn's own operators on its `flex` backend, which shares no code with CubeCL.

use std::sync::LazyLock;

use burn::{
    nn::{GroupNormConfig, RotaryEncodingConfig},
    tensor::{
        Bool, DType, Device, Int, Tensor, TensorData,
        activation::{log_softmax, silu},
        module,
        ops::AttentionModuleOptions,
    },
};
use kiln::tune::Timing;
use kiln_burn::{AttentionOptions, Pairing};

/// Each CubeCL device that this build and this machine have.
static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let present = kiln_check::present(
        kiln::Backend::ALL.iter().map(|&backend| (backend.name(), kiln::Session::open(backend))),
    );
    let device = |(name, _)| match name {
        #[cfg(feature = "cpu")]
        "cpu" => Some(Device::cpu()),
        #[cfg(feature = "cuda")]
        "cuda" => Some(Device::cuda(0)),
        #[cfg(feature = "wgpu")]
        "wgpu" => Some(Device::wgpu(Default::default())),
        _ => None,
    };
    let devices: Vec<_> = present.into_iter().filter_map(device).collect();
    assert!(!devices.is_empty());
    devices
});

fn values<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |at: usize| ((at * at * 31 + at * 7 + seed * 101) % 257) as f32 / 128.0 - 1.0;
    Tensor::from_data(TensorData::new((0..shape.iter().product()).map(value).collect(), shape), device)
}

fn host<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// The result of `function`, and the gradient of each flat input that has one.
fn outcome<const K: usize, const D: usize>(
    device: &Device,
    lengths: [usize; K],
    function: impl Fn([Tensor<1>; K]) -> Tensor<D>,
) -> Vec<Vec<f32>> {
    let inputs: [_; K] = std::array::from_fn(|at| values([lengths[at]], at, device).require_grad());
    let result = function(inputs.clone());
    let weights = values(result.dims(), 9, device);
    let grads = (result.clone() * weights).sum().backward();
    [host(result)].into_iter().chain(inputs.iter().map(|input| host(input.grad(&grads).unwrap()))).collect()
}

/// Checks that `ours` and `theirs` agree, forward and backward, with and without checkpoints.
fn compare<const K: usize, const D: usize>(
    name: &str,
    lengths: [usize; K],
    ours: impl Fn([Tensor<1>; K]) -> kiln::Result<Tensor<D>>,
    theirs: impl Fn([Tensor<1>; K]) -> Tensor<D>,
) {
    let want = outcome(&Device::flex().autodiff(), lengths, theirs);
    for device in DEVICES.iter().cloned().map(Device::autodiff) {
        for device in [device.clone(), device.gradient_checkpointing()] {
            let got = outcome(&device, lengths, |inputs| ours(inputs).unwrap());
            for (at, (got, want)) in got.iter().zip(&want).enumerate() {
                let size = want.iter().fold(0.0, |size, value| value.abs().max(size));
                assert!(size > 0.0 && got.len() == want.len());
                let close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-4 * size);
                assert!(close, "{name}, tensor {at}, on {device:?}:\n{got:?}\n{want:?}");
            }
        }
    }
}

/// A view with gaps between its rows, of the pending result of a chain that Burn fuses.
fn gapped(flat: Tensor<1>) -> Tensor<3> {
    (flat.reshape([2, 5, 48]) * 1.5 + 0.25).slice([0..2, 1..4, 16..48])
}

/// Heads as a layer makes them: a permuted view.
fn heads(flat: Tensor<1>) -> Tensor<4> {
    flat.reshape([2, 9, 2, 16]).swap_dims(1, 2)
}

fn centered(x: Tensor<3>) -> Tensor<3> {
    x.clone() - x.mean_dim(2)
}

fn unit(x: Tensor<3>) -> Tensor<3> {
    x.clone() / (x.square().mean_dim(2) + 1e-5).sqrt()
}

fn visible(device: &Device) -> Tensor<4, Bool> {
    let shown: Vec<_> = (0..81).map(|at| at % 9 == 0 || at % 4 > 0).collect();
    Tensor::from_data(TensorData::new(shown, [1, 1, 9, 9]), device)
}

fn layers_agree_with_burns() {
    compare(
        "linear",
        [480, 32 * 7, 7],
        |[x, weight, bias]| kiln_burn::linear(gapped(x), weight.reshape([32, 7]), Some(bias)),
        |[x, weight, bias]| module::linear(gapped(x), weight.reshape([32, 7]), Some(bias)),
    );
    compare(
        "a transposed weight, which is also the input",
        [49],
        |[x]| kiln_burn::linear(x.clone().reshape([7, 7]), x.reshape([7, 7]).transpose(), None),
        |[x]| x.clone().reshape([7, 7]).matmul(x.reshape([7, 7]).transpose()),
    );
    compare(
        "rms_norm",
        [480, 32],
        |[x, weight]| kiln_burn::rms_norm(gapped(x), weight, 1e-5),
        |[x, weight]| unit(gapped(x)) * weight.unsqueeze(),
    );
    compare(
        "layer_norm",
        [480, 32, 32],
        |[x, weight, bias]| kiln_burn::layer_norm(gapped(x), weight, Some(bias), 1e-5),
        |[x, weight, bias]| unit(centered(gapped(x))) * weight.unsqueeze() + bias.unsqueeze(),
    );
    compare(
        "group_norm",
        [240, 6],
        |[x, weight]| kiln_burn::group_norm(x.reshape([2, 6, 20]), 3, weight, None, 1e-5),
        |[x, weight]| {
            let norm = GroupNormConfig::new(3, 6).with_affine(false).init(&x.device());
            norm.forward(x.reshape([2, 6, 20])) * weight.reshape([1, 6, 1])
        },
    );
    compare(
        "swiglu",
        [480, 32],
        |[gate, up]| kiln_burn::swiglu(gapped(gate), up.expand([2, 3, 32])),
        |[gate, up]| silu(gapped(gate)) * up.unsqueeze(),
    );
    let encoding = |device: &Device| RotaryEncodingConfig::new(12, 16).init(device);
    compare(
        "rope",
        [576],
        |[x]| {
            let theta = host(encoding(&Device::flex()).theta);
            let table = |function: fn(f32) -> f32| {
                let values = (0..96).map(|at| function((at / 8) as f32 * theta[at % 8])).collect();
                Tensor::from_data(TensorData::new(values, [12, 8]), &x.device())
            };
            let (cos, sin) = (table(f32::cos), table(f32::sin));
            kiln_burn::rope(heads(x), cos, sin, Pairing::Interleaved)
        },
        |[x]| encoding(&x.device()).forward(heads(x)),
    );
    let targets = |device: &Device| Tensor::<1, Int>::from_data([3, 0, 10, 3], device);
    compare(
        "cross_entropy",
        [44],
        |[x]| kiln_burn::cross_entropy(x.clone().reshape([4, 11]), targets(&x.device())),
        |[x]| {
            -log_softmax(x.clone().reshape([4, 11]), 1)
                .gather(1, targets(&x.device()).reshape([4, 1]))
                .reshape([4])
        },
    );
    compare(
        "attention with a mask",
        [576; 3],
        |inputs| {
            let [q, k, v] = inputs.map(heads);
            let options =
                AttentionOptions::default().causal().scale(0.4).softcap(2.0).visible(visible(&q.device()));
            kiln_burn::attention(q, k, v, options)
        },
        |inputs| {
            let [q, k, v] = inputs.map(heads);
            let hidden = visible(&q.device()).bool_not().expand([2, 2, 9, 9]);
            let options = AttentionModuleOptions {
                scale: Some(0.4),
                softcap: Some(2.0),
                is_causal: true,
                ..Default::default()
            };
            module::attention(q, k, v, Some(hidden), None, options)
        },
    );
    compare(
        "attention with a bias",
        [576],
        |[x]| {
            let options = AttentionOptions::default().bias(values([1, 2, 9, 9], 5, &x.device()));
            kiln_burn::attention(heads(x.clone()), heads(x.clone()), heads(x), options)
        },
        |[x]| {
            let bias = values([1, 2, 9, 9], 5, &x.device()).expand([2, 2, 9, 9]);
            module::attention(
                heads(x.clone()),
                heads(x.clone()),
                heads(x),
                None,
                Some(bias),
                Default::default(),
            )
        },
    );
}

fn a_call_allocates_no_tensor_but_its_result() {
    for device in DEVICES.iter() {
        let (x, weight) = (values([1, 64, 2, 256], 0, device).swap_dims(1, 2), values([256], 1, device));
        let in_use = || {
            device.sync().unwrap();
            device.memory_pool_usage().unwrap().bytes_in_use
        };
        let counters = kiln_burn::session(device).unwrap().counters(Timing::Sampled).unwrap();
        let before = in_use();
        let y = kiln_burn::rms_norm(x.clone(), weight.clone(), 1e-5).unwrap();
        // The result keeps the order of `x`, so that undoing the permutation gives rows again.
        let rows = y.clone().swap_dims(1, 2).reshape([128, 256]);
        // CubeCL keeps a launch's shapes and strides in the same pool. A copy of `weight` would take 1024 bytes.
        let extra = in_use() - before - 4 * 128 * 256;
        assert!(extra < 1024, "{extra} more bytes are in use");
        assert_eq!(host(rows)[256..512], host(y)[64 * 256..][..256]);
        let report = counters.report().unwrap().to_string();
        assert!(report.contains("rms_norm") && !report.contains("copy"), "{report}");
    }
}

fn half_types_empty_tensors_and_other_threads_work() {
    for device in DEVICES.iter() {
        let (x, weight) = (values([3, 8], 0, device), values([8, 2], 1, device));
        let want = host(kiln_burn::linear(x.clone(), weight.clone(), None).unwrap());
        let half = kiln_burn::linear(x.clone().cast(DType::F16), weight.clone(), None).unwrap();
        assert_eq!(half.dtype(), DType::F16);
        assert!(host(half).iter().zip(&want).all(|(got, want)| (got - want).abs() < 4e-3));
        assert_eq!(
            kiln_burn::linear(Tensor::<2>::zeros([0, 8], device), weight.clone(), None).unwrap().dims(),
            [0, 2]
        );
        let elsewhere = std::thread::spawn(move || kiln_burn::linear(x, weight, None).unwrap());
        assert_eq!(host(elsewhere.join().unwrap()), want);
    }
}

fn bad_calls_are_errors_that_name_the_cause() {
    let device = &DEVICES[0].clone().autodiff();
    let (x, row) = (values([3, 8], 0, device), values([8], 1, device));
    let (heads, table) = (values([1, 1, 9, 4], 2, device), values([9, 2], 3, device));
    let classes = |dtype| Tensor::<1, Int>::from_data([0, 8, 1], (device, dtype));
    let attend = |options| kiln_burn::attention(heads.clone(), heads.clone(), heads.clone(), options).err();
    let bias = values([1, 1, 9, 9], 4, device);
    let mut refusals = vec![
        (kiln_burn::linear(x.clone(), x.clone(), None).err(), "[inputs, outputs]"),
        (kiln_burn::rms_norm(x.clone(), values([7], 0, device), 1e-5).err(), "`weight`"),
        (kiln_burn::rms_norm(x.clone(), values([8], 0, &Device::flex()), 1e-5).err(), "CubeCL devices"),
        (
            kiln_burn::swiglu(x.clone(), values([3, 8], 0, &device.clone().gradient_checkpointing())).err(),
            "checkpointing",
        ),
        (kiln_burn::swiglu(x.clone(), row.unsqueeze()).err(), "`up` [1, 8]"),
        (kiln_burn::cross_entropy(x.clone(), classes(DType::I32)).err(), "element 1 of `target`"),
        (kiln_burn::cross_entropy(x.clone(), classes(DType::U32)).err(), "element 1 of `target`"),
        (kiln_burn::cross_entropy(x.clone(), classes(DType::U64)).err(), "`targets`: kiln has no type u64"),
        (
            kiln_burn::rope(heads.clone(), table.clone().require_grad(), table, Pairing::Halves).err(),
            "`cos` needs",
        ),
        (attend(AttentionOptions::default().bias(bias.clone().require_grad())), "`mask` needs a gradient"),
        (attend(AttentionOptions::default().bias(bias).visible(visible(device))), "only one mask"),
    ];
    let foreign =
        |other| (kiln_burn::rms_norm(x.clone(), values([8], 0, other), 1e-5).err(), "another device");
    refusals.extend(DEVICES[1..].iter().map(foreign));
    for (error, cause) in refusals {
        let message = error.map(|error| error.to_string());
        assert!(message.as_ref().is_some_and(|message| message.contains(cause)), "{message:?} lacks {cause}");
    }
}

/// The CPU's workers spin, and memory is counted for a whole device, so these take turns.
macro_rules! in_turn {
    ($($test:ident),*) => {
        mod each {
            static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
            $(#[test]
            fn $test() {
                let _turn = TURN.lock();
                super::$test();
            })*
        }
    };
}

in_turn!(
    layers_agree_with_burns,
    a_call_allocates_no_tensor_but_its_result,
    half_types_empty_tensors_and_other_threads_work,
    bad_calls_are_errors_that_name_the_cause
);
