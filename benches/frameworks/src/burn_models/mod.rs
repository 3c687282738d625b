//! Models made of Burn's modules. Nothing here names kiln.

mod convolutional;
mod llama;
mod transformer;

use anyhow::{Result, bail};
use burn::{
    module::Module,
    nn::loss::CrossEntropyLossConfig,
    optim::{AdamConfig, GradientsParams},
    tensor::{Device, Distribution, Int, Tensor},
};

use crate::measure::Step;

/// The step of the model called `name`, on `device`.
pub fn load(name: &str, device: &Device) -> Result<Step> {
    Device::flex().seed(0);
    let step = match name {
        "encoder" => transformer::encoder(device),
        "decoder" => transformer::decoder(device),
        "llama" => llama::generation(device),
        "resnet18" => convolutional::resnet18(device),
        "train_transformer" => transformer::training(&device.clone().autodiff()),
        "train_cnn" => convolutional::training(&device.clone().autodiff()),
        _ => bail!("there is no model `{name}`"),
    };
    device.sync()?;
    Ok(step)
}

/// The module that `init` makes on the host, moved to `device`. So every contestant has the same weights.
fn seeded<M: Module>(device: &Device, init: impl FnOnce(&Device) -> M) -> M {
    let module = init(&if device.is_autodiff() { Device::flex().autodiff() } else { Device::flex() });
    // A weight is drawn when it is first read.
    module.clone().into_record();
    module.fork(device)
}

fn normal<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(
        Tensor::<D>::random(shape, Distribution::Normal(0.0, 1.0), &Device::flex()).into_data(),
        device,
    )
}

/// Numbers below `bound`.
fn labels<const D: usize>(shape: [usize; D], bound: usize, device: &Device) -> Tensor<D, Int> {
    let values = (0..shape.iter().product()).map(|at: usize| ((at * at * 31 + at * 7919) % bound) as i32);
    Tensor::from_data(burn::tensor::TensorData::new(values.collect(), shape), device)
}

fn host<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>> {
    Ok(tensor.try_into_vec_as()?)
}

/// A step of Adam on the cross entropy of `logits`. It gives the loss.
fn training<M: Module + 'static>(
    model: M,
    targets: Tensor<1, Int>,
    logits: impl Fn(&M) -> Tensor<2> + 'static,
) -> Step {
    let (mut model, mut optimizer, device) = (Some(model), AdamConfig::new().init(), targets.device());
    let criterion = CrossEntropyLossConfig::new().init(&device);
    Box::new(move || {
        let Some(old) = model.take() else { bail!("an earlier step failed") };
        let loss = criterion.forward(logits(&old), targets.clone());
        let grads = GradientsParams::from_grads(loss.backward(), &old);
        model = Some(optimizer.step(1e-3, old, grads));
        device.sync()?;
        host(loss)
    })
}
