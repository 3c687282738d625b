//! A Llama-style decoder, whose KV cache is written in place.

use burn::{
    module::Module,
    nn::{
        Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
        RotaryEncodingConfig, SwiGlu, SwiGluConfig, attention::generate_autoregressive_mask,
    },
    tensor::{Device, Tensor, activation::softmax},
};

use super::{host, labels, seeded};
use crate::measure::Step;

const LAYERS: usize = 8;
const WIDTH: usize = 768;
const HIDDEN: usize = 2048;
const HEADS: usize = 12;
const KEY_HEADS: usize = 4;
const DIM: usize = WIDTH / HEADS;
const SYMBOLS: usize = 8192;
const PROMPT: usize = 32;
const TOKENS: usize = 64;

#[derive(Module, Debug)]
struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

#[derive(Module, Debug)]
struct Layer {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    up: SwiGlu,
    down: Linear,
}

impl Layer {
    fn forward(
        &self,
        x: Tensor<3>,
        start: usize,
        rope: &RotaryEncoding,
        cache: &mut [Tensor<4>; 2],
    ) -> Tensor<3> {
        let (length, normed) = (x.dims()[1], self.norms[0].forward(x.clone()));
        let [q, k, v] = self.qkv.each_ref().map(|own| {
            own.forward(normed.clone()).reshape([1, length as i32, -1, DIM as i32]).swap_dims(1, 2)
        });
        let mut extend = |at: usize, new: Tensor<4>| {
            cache[at].inplace(|all| all.slice_assign([0..1, 0..KEY_HEADS, start..start + length], new));
            let seen = cache[at].clone().narrow(2, 0, start + length).unsqueeze_dim::<5>(2);
            seen.expand([1, KEY_HEADS, HEADS / KEY_HEADS, start + length, DIM]).reshape([
                1,
                HEADS,
                start + length,
                DIM,
            ])
        };
        let (k, v) = (extend(0, rope.apply(k, start)), extend(1, v));
        let mut scores = rope.apply(q, start).matmul(k.swap_dims(2, 3)) / (DIM as f32).sqrt();
        if length > 1 {
            scores = scores.mask_fill(
                generate_autoregressive_mask(1, length, &x.device()).unsqueeze(),
                f32::NEG_INFINITY,
            );
        }
        let x =
            x + self.out.forward(softmax(scores, 3).matmul(v).swap_dims(1, 2).reshape([1, length, WIDTH]));
        x.clone() + self.down.forward(self.up.forward(self.norms[1].forward(x)))
    }
}

/// A prompt of 32 tokens, and then 32 one by one. The logits of each are read before the next.
pub fn generation(device: &Device) -> Step {
    let model = seeded(device, |host| {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(host);
        let norm = || RmsNormConfig::new(WIDTH).init(host);
        let layer = |_| Layer {
            norms: [norm(), norm()],
            qkv: [HEADS, KEY_HEADS, KEY_HEADS].map(|heads| linear(WIDTH, heads * DIM)),
            out: linear(WIDTH, WIDTH),
            up: SwiGluConfig::new(WIDTH, HIDDEN).init(host),
            down: linear(HIDDEN, WIDTH),
        };
        let (embedding, layers) =
            (EmbeddingConfig::new(SYMBOLS, WIDTH).init(host), (0..LAYERS).map(layer).collect());
        Llama { embedding, layers, norm: norm(), head: linear(WIDTH, SYMBOLS) }
    });
    let (rope, tokens) =
        (RotaryEncodingConfig::new(TOKENS, DIM).init(device), labels([1, TOKENS], SYMBOLS, device));
    let empty = |_| [0, 1].map(|_| Tensor::zeros([1, KEY_HEADS, TOKENS, DIM], device));
    let mut caches: Vec<_> = (0..LAYERS).map(empty).collect();
    Box::new(move || {
        let mut results = Vec::new();
        for (start, length) in [(0, PROMPT)].into_iter().chain((PROMPT..TOKENS).map(|start| (start, 1))) {
            let x = model.embedding.forward(tokens.clone().narrow(1, start, length));
            let x = model
                .layers
                .iter()
                .zip(&mut caches)
                .fold(x, |x, (layer, cache)| layer.forward(x, start, &rope, cache));
            results.extend(host(model.head.forward(model.norm.forward(x.narrow(1, length - 1, 1))))?);
        }
        Ok(results)
    })
}
