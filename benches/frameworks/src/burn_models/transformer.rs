//! Burn's own transformers.

use burn::{
    module::Module,
    nn::{
        Embedding, EmbeddingConfig, Linear, LinearConfig,
        attention::generate_autoregressive_mask,
        transformer::{
            TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoder, TransformerEncoderConfig,
            TransformerEncoderInput,
        },
    },
    tensor::{Device, Int, Tensor},
};

use super::{host, labels, normal, seeded};
use crate::measure::Step;

/// Six layers of 512, on eight padded texts of up to 128 tokens.
pub fn encoder(device: &Device) -> Step {
    let model = seeded(device, |host| TransformerEncoderConfig::new(512, 2048, 8, 6).init(host));
    let (x, lengths) = (normal([8, 128, 512], device), labels([8, 1], 64, device) + 65);
    let padding = Tensor::<1, Int>::arange(0..128, device)
        .unsqueeze::<2>()
        .expand([8, 128])
        .greater_equal(lengths.expand([8, 128]));
    Box::new(move || host(model.forward(TransformerEncoderInput::new(x.clone()).mask_pad(padding.clone()))))
}

/// Six layers of 512 decode 32 tokens against a memory of 64, with Burn's cache. Each is read before the next.
pub fn decoder(device: &Device) -> Step {
    let model = seeded(device, |host| TransformerDecoderConfig::new(512, 2048, 8, 6).init(host));
    let (target, memory, device) =
        (normal([1, 32, 512], device), normal([1, 64, 512], device), device.clone());
    Box::new(move || {
        let (mut cache, mut results) = (model.new_autoregressive_cache(), Vec::new());
        for length in 1..=32 {
            let input = TransformerDecoderInput::new(target.clone().narrow(1, 0, length), memory.clone())
                .target_mask_attn(generate_autoregressive_mask(1, length, &device));
            results.extend(host(model.forward_autoregressive_inference(input, &mut cache).narrow(
                1,
                length - 1,
                1,
            ))?);
        }
        Ok(results)
    })
}

#[derive(Module, Debug)]
struct LanguageModel {
    embedding: Embedding,
    layers: TransformerEncoder,
    head: Linear,
}

/// Four causal layers of 256 learn eight texts of 128 tokens. There is no dropout, so that the losses can be compared.
pub fn training(device: &Device) -> Step {
    let model = seeded(device, |host| LanguageModel {
        embedding: EmbeddingConfig::new(1024, 256).init(host),
        layers: TransformerEncoderConfig::new(256, 1024, 4, 4)
            .with_dropout(0.0)
            .with_norm_first(true)
            .init(host),
        head: LinearConfig::new(256, 1024).init(host),
    });
    let (tokens, mask) = (labels([8, 128], 1021, device), generate_autoregressive_mask(8, 128, device));
    super::training(model, labels([8 * 128], 1019, device), move |model| {
        let input =
            TransformerEncoderInput::new(model.embedding.forward(tokens.clone())).mask_attn(mask.clone());
        model.head.forward(model.layers.forward(input)).flatten(0, 1)
    })
}
