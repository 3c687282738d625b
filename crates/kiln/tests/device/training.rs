//! The operators of training, together.

use std::collections::BTreeSet;

use kiln::{
    DType, Error, Tensor,
    cubecl::server::KernelResource,
    ops::{AdamW, AdamWSettings, Attention, CrossEntropy, Expr, GradNorm, Linear, LinearCrossEntropy, Map},
};
use kiln_check::{cuda::Arch, offline::Offline};

use kiln_launch::Op;

use crate::SESSIONS;

#[test]
fn a_classifier_learns_its_examples() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let (x, target) =
            (s.run(&Map::new(Expr::normal(1)).shape([8, 32]))?, s.tensor(&[0, 1, 2, 3, 3, 2, 1, 0], [8])?);
        let zeros = |shape: &[usize]| [(); 3].map(|()| s.run(&Map::new(0).shape(shape)).unwrap());
        let ([weight, m, v], [bias, bias_m, bias_v]) = (zeros(&[4, 32]), zeros(&[4]));
        let (settings, ones) =
            (AdamWSettings { lr: 0.05, ..Default::default() }, s.tensor(&[1.0f32], [])?.broadcast_to([8])?);
        let mut worst = Vec::new();
        for step in 1..=20 {
            let layer = Linear::new(&x, &weight).bias(&bias);
            let loss = CrossEntropy::new(&s.run(&layer)?, &target);
            worst.push(s.run(&loss)?.to_vec::<f32>()?.into_iter().fold(0.0, f32::max));
            let grads = s.run_all(&layer.backward(&s.run(&loss.backward(&ones))?), &[])?;
            let (grad, bias_grad) = (grads.get("grad_weight")?, grads.get("grad_bias")?);
            let adamw = AdamW::new(settings, step)
                .tensor(&weight, grad, &m, &v)
                .tensor(&bias, bias_grad, &bias_m, &bias_v);
            let adamw = adamw.clip(&s.run(&GradNorm::new([grad, bias_grad]))?, 1.0);
            s.run_all(&adamw, &adamw.state())?;
        }
        assert!((worst[0] - 4f32.ln()).abs() < 1e-6 && worst[19] < 0.01, "{worst:?}");
    }
    Ok(())
}

/// The sizes of the buffers that an operator's kernels get on an A100. `make` takes a maker of tensors.
fn buffer_sizes<O: Op>(make: impl Fn(&dyn Fn(&[usize], DType) -> Tensor) -> O) -> BTreeSet<u64> {
    let gpu = Offline::new(Arch::Sm80);
    let context = gpu.context();
    context.run(&make(&|shape, dtype| context.empty(shape, dtype).unwrap()), None, None).unwrap();
    context.event().wait().unwrap();
    let resources = gpu.launches().into_iter().flat_map(|launch| launch.arguments.resources);
    resources
        .map(|resource| if let KernelResource::Buffer(buffer) = resource { buffer.size() } else { 0 })
        .collect()
}

#[test]
fn the_fused_loss_of_a_large_vocabulary_takes_under_a_tenth_of_its_logits() {
    let (tokens, classes, inputs) = (4096, 128_256, 64);
    for dtype in [DType::F32, DType::BF16] {
        let sizes = buffer_sizes(|empty| {
            let (x, weight) = (empty(&[tokens, inputs], dtype), empty(&[classes, inputs], dtype));
            LinearCrossEntropy::new(&x, &weight, &empty(&[tokens], DType::I32))
                .backward(&empty(&[tokens], dtype))
        });
        let taken = sizes.iter().sum::<u64>() as usize - classes * inputs * dtype.size();
        assert!((1 << 20..tokens * classes * 4 / 10).contains(&taken), "{dtype}: {sizes:?}");
    }
}

#[test]
fn the_fused_loss_names_a_bad_target_by_its_place_among_all_tokens() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let x = s.run(&Map::new(Expr::normal(1)).shape([8, 32]))?;
        let loss = LinearCrossEntropy::new(&x, &x, &s.tensor(&[0, 1, -100, 3, 3, 8, 1, 0], [8])?).memory(64);
        for result in [s.run(&loss)?, s.run(&loss.backward(&x.select(1, 0)?))?] {
            let read = result.to_vec::<f32>();
            assert!(
                matches!(read, Err(Error::IndexOutOfRange { argument: "target", position: 5, .. })),
                "{read:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn attentions_gradients_take_memory_linear_in_the_length() {
    let bytes = |length| {
        let sizes = buffer_sizes(|empty| {
            let x = empty(&[1, 1, length, 8], DType::F32);
            Attention::new(&x, &x, &x).window(64).backward(&x)
        });
        sizes.iter().sum::<u64>()
    };
    // Buffers that grew from band to band would have sizes of their own.
    assert!((3 * bytes(1024)..=4 * bytes(1024)).contains(&bytes(4096)));
}
