//! Each stand-in against candle's own operators, forward and backward.

use std::sync::Mutex;

use candle_core::{
    D, DType, Device, Module, Result, Tensor, Var,
    quantized::{GgmlDType, QTensor},
};
use candle_nn::{self as theirs, attention::AttnMask};
use kiln::tune::Timing;
use kiln_candle::{self as ours, quantized::QMatMul};

/// Multiples of 1/64 between -2 and 2.
fn values(shape: &[usize], seed: usize) -> Tensor {
    let value = |at: usize| ((at * at * 31 + at * 7 + seed * 101) % 257) as f32 / 64.0 - 2.0;
    Tensor::from_iter((0..shape.iter().product()).map(value), &Device::Cpu).unwrap().reshape(shape).unwrap()
}

/// Requires kiln's stated accuracy, and `slack` more.
#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor, slack: f64, what: &str) {
    assert_eq!(got.dims(), want.dims(), "{what}");
    let [got, want] = [got, want]
        .map(|tensor| tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1::<f64>().unwrap());
    let mean = want.iter().map(|value| value.abs()).sum::<f64>() / want.len() as f64;
    for (at, (got, want)) in got.iter().zip(&want).enumerate() {
        assert!(
            (got - want).abs() <= (2e-5 + slack) * (want.abs() + mean.max(0.1)),
            "{what}: element {at} is {got}, not {want}"
        );
    }
}

/// The result of `work`, and the operators that kiln ran for it. A session has one set of counters, so tests take turns.
fn counted<T>(work: impl FnOnce() -> Result<T>) -> (T, Vec<String>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    // The first counters measure the device, with kernels.
    let pool = |share: &(dyn Fn() + Sync)| candle_core::utils::barrier_pool().execute(|_| share());
    let counters =
        kiln::with_thread_pool(&pool, || ours::session().unwrap().counters(Timing::Sampled)).unwrap();
    let result = work().unwrap();
    (result, counters.report().unwrap().operators.iter().map(|row| row.op.to_string()).collect())
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// The result of `function`, and its inputs' gradients. The first input is a strided view, unless it `is_dense`.
fn both_ways(shapes: &[&[usize]], dtype: DType, is_dense: bool, function: Function) -> Result<Vec<Tensor>> {
    let variables =
        shapes.iter().zip(0..).map(|(shape, seed)| Var::from_tensor(&values(shape, seed).to_dtype(dtype)?));
    let variables = variables.collect::<Result<Vec<_>>>()?;
    let mut inputs: Vec<_> = variables.iter().map(|variable| variable.as_tensor().clone()).collect();
    if !is_dense {
        inputs[0] = inputs[0]
            .t()?
            .pad_with_zeros(D::Minus1, 1, 2)?
            .narrow(D::Minus1, 1, inputs[0].dim(D::Minus2)?)?
            .t()?;
    }
    let result = function(&inputs)?;
    let grads = (&result * values(result.dims(), 9).to_dtype(result.dtype())?)?.sum_all()?.backward()?;
    Ok([result]
        .into_iter()
        .chain(variables.iter().map(|variable| grads.get(variable).expect("a gradient is dropped").clone()))
        .collect())
}

/// Checks `stand_in` against `reference` in f64, and that kiln ran `operator` both ways, but in f64, which is candle's.
fn compare(operator: &str, shapes: &[&[usize]], stand_in: Function, reference: Function) {
    let want = both_ways(shapes, DType::F64, true, reference).unwrap();
    for (dtype, is_dense, slack) in [
        (DType::F32, true, 0.0),
        (DType::F32, false, 0.0),
        (DType::BF16, true, 2f64.powi(-7)),
        (DType::F64, true, 0.0),
    ] {
        let (got, ran) = counted(|| both_ways(shapes, dtype, is_dense, stand_in));
        let has_run =
            ran.iter().any(|own| own == operator) && ran.iter().any(|own| own.ends_with("_backward"));
        assert!(
            if dtype == DType::F64 { ran.is_empty() } else { has_run },
            "{operator} in {dtype:?} ran {ran:?}"
        );
        for (at, (got, want)) in got.iter().zip(&want).enumerate() {
            assert_close(got, want, slack, &format!("{operator} in {dtype:?}, tensor {at}"));
        }
    }
}

/// Compares a layer of both crates, which `$make` builds from the tensors `$x`.
macro_rules! layer {
    ($operator:literal, $shapes:expr, |$x:ident| $name:ident::$make:ident $arguments:tt $($unwrap:tt)?) => {
        compare($operator, $shapes, &|$x| ours::$name::$make $arguments $($unwrap)? .forward(&$x[0]), &|$x| theirs::$name::$make $arguments $($unwrap)? .forward(&$x[0]))
    };
}

#[test]
fn linear_layers_and_convolutions_agree_with_candles() {
    layer!("linear", &[&[2, 5, 12], &[7, 12], &[7]], |x| Linear::new(x[1].clone(), Some(x[2].clone())));
    layer!("linear", &[&[5, 12], &[7, 12]], |x| Linear::new(x[1].clone(), None));
    let config = theirs::Conv1dConfig { padding: 1, stride: 2, groups: 2, ..Default::default() };
    layer!("conv", &[&[1, 4, 9], &[6, 2, 3], &[6]], |x| Conv1d::new(
        x[1].clone(),
        Some(x[2].clone()),
        config
    ));
    let config = theirs::Conv2dConfig { padding: 1, dilation: 2, ..Default::default() };
    layer!("conv", &[&[2, 3, 7, 7], &[4, 3, 3, 3]], |x| Conv2d::new(x[1].clone(), None, config));
    let config = theirs::ConvTranspose2dConfig { stride: 2, padding: 1, output_padding: 1, dilation: 1 };
    layer!("conv", &[&[2, 3, 4, 4], &[3, 2, 3, 3], &[2]], |x| ConvTranspose2d::new(
        x[1].clone(),
        Some(x[2].clone()),
        config
    ));
    // candle has no gradient for this one.
    let (x, weight) = (values(&[2, 4, 5], 0), values(&[4, 3, 3], 1));
    let layer = theirs::ConvTranspose1d::new(
        weight,
        None,
        theirs::ConvTranspose1dConfig { stride: 2, groups: 2, ..Default::default() },
    );
    let (got, ran) = counted(|| ours::ConvTranspose1d::from(layer.clone()).forward(&x));
    assert_close(&got, &layer.forward(&x).unwrap(), 0.0, "conv_transpose1d");
    assert_eq!(ran, ["conv"]);
}

#[test]
fn norms_softmax_and_activations_have_gradients() {
    let shapes: &[&[usize]] = &[&[2, 5, 12], &[12], &[12]];
    compare(
        "layer_norm",
        shapes,
        &|x| ours::LayerNorm::new(x[1].clone(), x[2].clone(), 1e-5).forward(&x[0]),
        &|x| theirs::ops::layer_norm_slow(&x[0], &x[1], &x[2], 1e-5),
    );
    layer!("layer_norm", &shapes[..2], |x| LayerNorm::new_no_bias(x[1].clone(), 1e-5));
    compare("rms_norm", &shapes[..2], &|x| ours::RmsNorm::new(x[1].clone(), 1e-5).forward(&x[0]), &|x| {
        theirs::ops::rms_norm_slow(&x[0], &x[1], 1e-5)
    });
    layer!("group_norm", &[&[2, 6, 4, 5], &[6], &[6]], |x| GroupNorm::new(
        x[1].clone(),
        x[2].clone(),
        6,
        2,
        1e-5
    )?);
    compare("softmax", &shapes[..1], &|x| ours::ops::softmax_last_dim(&x[0]), &|x| {
        theirs::ops::softmax(&x[0], 2)
    });
    compare("softmax", &shapes[..1], &|x| ours::ops::softmax(&x[0], 1), &|x| theirs::ops::softmax(&x[0], 1));
    compare("softmax", &shapes[..1], &|x| ours::ops::log_softmax(&x[0], 2), &|x| {
        theirs::ops::log_softmax(&x[0], 2)
    });
    compare("map", &shapes[..1], &|x| ours::ops::silu(&x[0]), &|x| x[0].silu());
    compare("map", &shapes[..1], &|x| ours::ops::sigmoid(&x[0]), &|x| theirs::ops::sigmoid(&x[0]));
    for name in ["gelu", "gelu_new", "gelu_pytorch_tanh", "swish", "mish"] {
        let activation: ours::Activation = serde_json::from_value(name.into()).unwrap();
        compare("map", &shapes[..1], &|x| activation.forward(&x[0]), &|x| {
            theirs::Activation::from(activation).forward(&x[0])
        });
    }
}

#[test]
fn rope_agrees_with_candles_and_its_tables_can_be_learned() -> Result<()> {
    use {ours::rotary_emb as our, theirs::rotary_emb as their};
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let forms: [(Rope, Rope); 2] = [(our::rope, their::rope_slow), (our::rope_i, their::rope_i_slow)];
    for (stand_in, slow) in forms {
        let with_tables = |rope: Rope, x: &Tensor| {
            rope(x, &values(&[7, 4], 1).to_dtype(x.dtype())?, &values(&[7, 4], 2).to_dtype(x.dtype())?)
        };
        compare("rope", &[&[2, 3, 5, 8]], &|x| with_tables(stand_in, &x[0]), &|x| with_tables(slow, &x[0]));
        let learned = |rope: Rope| {
            both_ways(&[&[2, 3, 5, 8], &[7, 4], &[7, 4]], DType::F32, true, &|x| rope(&x[0], &x[1], &x[2]))
        };
        counted(|| learned(stand_in))
            .0
            .iter()
            .zip(learned(slow)?)
            .for_each(|(got, want)| assert_close(got, &want, 0.0, "tables"));
    }
    let forms: [(Rope, Rope); 3] =
        [(our::rope, their::rope), (our::rope_i, their::rope_i), (our::rope_thd, their::rope_thd)];
    for ((stand_in, fused), table) in
        forms.into_iter().flat_map(|form| [(form, &[5, 4][..]), (form, &[2, 5, 4])])
    {
        let (x, cos, sin) = (values(&[2, 5, 5, 8], 0), values(table, 1), values(table, 2));
        let (got, ran) = counted(|| stand_in(&x, &cos, &sin));
        assert_close(&got, &fused(&x, &cos, &sin)?, 0.0, "rope");
        assert_eq!(ran, ["rope"]);
    }
    Ok(())
}

#[test]
fn sdpa_has_gradients_for_grouped_heads() {
    let mask = |x: &Tensor| values(&[1, 4, 5, 7], 5).to_dtype(x.dtype());
    let in_pieces = |x: &[Tensor]| {
        let [k, v] = [1, 2].map(|at| x[at].unsqueeze(2)?.expand((2, 2, 2, 7, 8))?.reshape((2, 4, 7, 8)));
        let scores = ((x[0].matmul(&k?.t()?)? * (0.25 / 3.0))?.tanh()? * 3.0)?;
        let future = Tensor::from_iter(
            (0..35).map(|at| if at % 7 > at / 7 + 2 { f64::NEG_INFINITY } else { 0.0 }),
            &Device::Cpu,
        )?;
        theirs::ops::softmax(
            &scores.broadcast_add(&mask(&x[0])?)?.broadcast_add(&future.reshape((5, 7))?)?,
            3,
        )?
        .matmul(&v?)
    };
    let shapes: &[&[usize]] = &[&[2, 4, 5, 8], &[2, 2, 7, 8], &[2, 2, 7, 8]];
    compare(
        "attention",
        shapes,
        &|x| ours::ops::sdpa(&x[0], &x[1], &x[2], Some(&mask(&x[0])?), true, 0.25, 3.0),
        &in_pieces,
    );
}

#[test]
fn flash_attention_gives_what_candles_does() -> Result<()> {
    let masks = |queries: usize| {
        [0, 1, 7 - queries, 7]
            .map(AttnMask::causal_with_offset)
            .into_iter()
            .chain([AttnMask::None, AttnMask::Mask(values(&[1, 1, queries, 7], 5))])
    };
    for (batch, queries, max_bias, softcap) in [
        (1, 5, None, None),
        (1, 1, None, None),
        (1, 5, Some(8.0), Some(3.0)),
        (2, 5, None, None),
        (2, 5, Some(8.0), None),
    ] {
        let [q, k, v] = [(queries, 6, 0), (7, 2, 1), (7, 2, 2)]
            .map(|(length, heads, seed)| values(&[batch, length, heads, 8], seed));
        // candle refuses a batch with a mask, and its single query ignores an offset.
        let is_defined = |mask: &AttnMask| {
            (batch == 1 || !matches!(mask, AttnMask::Mask(_)))
                && (queries > 1 || !mask.is_causal() || mask.kv_offset() == 6)
        };
        for mask in masks(queries).filter(is_defined) {
            let want =
                theirs::attention::flash_attn::<f32>(&q, &k, &v, 0.25, mask.clone(), max_bias, softcap)?;
            let (got, ran) = counted(|| {
                ours::attention::flash_attn::<f32>(&q, &k, &v, 0.25, mask.clone(), max_bias, softcap)
            });
            assert_close(&got, &want, 0.0, &format!("{batch} of {queries}, {mask:?}, {max_bias:?}"));
            assert_eq!(ran, ["attention"]);
        }
    }
    let halves = values(&[1, 3, 2, 8], 0).to_dtype(DType::BF16)?;
    let results = [ours::attention::flash_attn::<kiln::bf16>, theirs::attention::flash_attn::<kiln::bf16>]
        .map(|flash| {
            counted(|| flash(&halves, &halves, &halves, 0.25, AttnMask::None, None, None)).0.dtype()
        });
    assert_eq!(results[0], results[1]);
    Ok(())
}

#[test]
fn quantized_layers_act_as_their_dequantized_weights() -> Result<()> {
    use GgmlDType::*;
    for format in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, F16, Q8K] {
        let blocks = QTensor::quantize(&values(&[20, 256], 1), format)?;
        let (weight, layer) = (blocks.dequantize(&Device::Cpu)?, QMatMul::from_qtensor(blocks)?);
        // Each 32 activations reach 127/64, so int8 holds them exactly.
        let exact = |x: &Tensor| {
            x.clamp(-1.0, 1.0)?
                .reshape((6, 8, 32))?
                .narrow(2, 0, 31)?
                .pad_with_zeros(2, 0, 1)?
                .reshape((2, 3, 256))
        };
        let peaks = Tensor::from_iter(
            (0..256).map(|at| if at % 32 == 31 { 127f32 / 64.0 } else { 0.0 }),
            &Device::Cpu,
        )?;
        let run = |layer: Function| {
            both_ways(&[&[2, 3, 256]], DType::F32, true, &|x| layer(&[exact(&x[0])?.broadcast_add(&peaks)?]))
        };
        let (got, ran) = counted(|| run(&|x| layer.forward(&x[0])));
        got.iter()
            .zip(run(&|x| x[0].broadcast_matmul(&weight.t()?))?)
            .for_each(|(got, want)| assert_close(got, &want, 0.0, &format!("{format:?}")));
        if format != Q8K {
            let ids = Tensor::new(&[[19u32, 0]], &Device::Cpu)?;
            let ((rows, halves), _) = counted(|| Ok((layer.embedding(&ids)?, layer.dequantize_f16()?)));
            assert_close(&rows, &weight.embedding(&ids.squeeze(0)?)?.unsqueeze(0)?, 0.0, "rows");
            assert_close(&halves, &weight, 2f64.powi(-11), "halves");
        }
        assert_eq!(ran.contains(&"linear_backward".into()), format != Q8K);
    }
    Ok(())
}

#[test]
fn a_weight_is_read_in_place_until_it_is_frozen() -> Result<()> {
    let (x, weight) = (values(&[3, 40], 0), Var::from_tensor(&values(&[20, 40], 1))?);
    let live = ours::Linear::new(weight.as_detached_tensor(), None);
    let ((), ran) = counted(|| {
        let (before, frozen) = (live.forward(&x)?, live.clone().freeze()?);
        assert_close(&frozen.forward(&x)?, &before, 0.0, "frozen");
        drop(frozen);
        weight.set(&(weight.as_tensor() * 2.0)?)?;
        let after = live.forward(&x)?;
        assert_close(&after, &(before * 2.0)?, 0.0, "changed");
        Ok(())
    });
    assert!(ran.contains(&"linear".into()));
    assert_eq!(counted(|| live.forward(&x.t()?.contiguous()?.t()?)).1, ["linear"]);
    assert!(ours::Linear::new(weight.as_tensor().clone(), None).freeze().is_err());
    Ok(())
}

#[test]
fn bad_and_empty_inputs_give_what_candle_gives() -> Result<()> {
    let layer = ours::Linear::new(values(&[7, 12], 1), None);
    let (outcomes, _) =
        counted(|| Ok([&[3, 11][..], &[0, 12]].map(|shape| layer.forward(&values(shape, 0)))));
    assert!(outcomes[0].as_ref().is_err_and(|error| error.to_string().contains("shape mismatch")));
    assert_eq!(outcomes[1].as_ref().unwrap().dims(), [0, 7]);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn kernels_run_on_candles_threads_and_start_none() {
    let x = values(&[512, 512], 0);
    let (_, ran) = counted(|| ours::Linear::new(x.clone(), None).forward(&x));
    let threads = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    assert!(ran == ["linear"] && threads.into_iter().all(|name| !name.starts_with("kiln-worker")));
}
