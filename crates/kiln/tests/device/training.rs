//! The operators of training, together.

use std::collections::BTreeSet;

use kiln::{
    DType, Tensor,
    cubecl::server::KernelResource,
    ops::{AdamW, AdamWSettings, Attention, CrossEntropy, Expr, GradNorm, Linear, Map},
};
use kiln_check::{cuda::Arch, offline::Offline};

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

#[test]
fn attentions_gradients_take_memory_linear_in_the_length() {
    let bytes = |length| {
        let gpu = Offline::new(Arch::Sm80);
        let context = gpu.context();
        let x: Tensor = context.empty(&[1, 1, length, 8], DType::F32).unwrap();
        context.run(&Attention::new(&x, &x, &x).window(64).backward(&x), None, None).unwrap();
        context.event().wait().unwrap();
        let resources = gpu.launches().into_iter().flat_map(|launch| launch.arguments.resources);
        let sizes = resources
            .map(|resource| if let KernelResource::Buffer(buffer) = resource { buffer.size() } else { 0 });
        sizes.collect::<BTreeSet<_>>().iter().sum::<u64>()
    };
    // Buffers that grew from band to band would have sizes of their own.
    assert!((3 * bytes(1024)..=4 * bytes(1024)).contains(&bytes(4096)));
}
