//! A Llama-style transformer over bytes. Its weights are Burn's modules; [`Operators`] says who computes.

use burn::{
    module::{Module, Param},
    nn::{
        Embedding, Linear, RmsNorm, RmsNormConfig, RotaryEncoding, RotaryEncodingConfig,
        loss::CrossEntropyLossConfig,
    },
    tensor::{
        Device, Int, Tensor, TensorData, activation::silu, module::attention, ops::AttentionModuleOptions,
    },
};
use kiln_burn::{AttentionOptions, Pairing, Result};
use rand::{Rng, SeedableRng, rngs::StdRng};

const SYMBOLS: usize = 256;
const LAYERS: usize = 2;
const WIDTH: usize = 128;
const HEADS: usize = 4;
const HIDDEN: usize = 384;

/// Whose kernels run the layers. The embedding, the residual sums and the optimizer are always Burn's.
pub enum Operators {
    Burn(RotaryEncoding),
    Kiln { cos: Tensor<2>, sin: Tensor<2> },
}

impl Operators {
    pub fn burn(length: usize, device: &Device) -> Self {
        Self::Burn(RotaryEncodingConfig::new(length, WIDTH / HEADS).init(device))
    }

    pub fn kiln(length: usize, device: &Device) -> Self {
        let theta = RotaryEncodingConfig::new(1, WIDTH / HEADS).init(device).theta;
        let positions = Tensor::<1, Int>::arange(0..length as i64, device).float();
        let angles = positions.unsqueeze_dim::<2>(1) * theta.unsqueeze();
        Self::Kiln { cos: angles.clone().cos(), sin: angles.sin() }
    }

    fn linear(&self, layer: &Linear, x: Tensor<3>) -> Result<Tensor<3>> {
        match self {
            Self::Burn(_) => Ok(layer.forward(x)),
            Self::Kiln { .. } => {
                kiln_burn::linear(x, layer.weight.val(), layer.bias.as_ref().map(Param::val))
            }
        }
    }

    fn norm(&self, norm: &RmsNorm, x: Tensor<3>) -> Result<Tensor<3>> {
        match self {
            Self::Burn(_) => Ok(norm.forward(x)),
            Self::Kiln { .. } => kiln_burn::rms_norm(x, norm.gamma.val(), norm.epsilon as f32),
        }
    }

    fn attend(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Result<Tensor<4>> {
        match self {
            Self::Burn(rope) => {
                let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
                Ok(attention(rope.forward(q), rope.forward(k), v, None, None, options))
            }
            Self::Kiln { cos, sin } => {
                let rope = |x| kiln_burn::rope(x, cos.clone(), sin.clone(), Pairing::Interleaved);
                kiln_burn::attention(rope(q)?, rope(k)?, v, AttentionOptions::default().causal())
            }
        }
    }

    fn swiglu(&self, gate: Tensor<3>, up: Tensor<3>) -> Result<Tensor<3>> {
        match self {
            Self::Burn(_) => Ok(silu(gate) * up),
            Self::Kiln { .. } => kiln_burn::swiglu(gate, up),
        }
    }

    fn loss(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Result<Tensor<1>> {
        match self {
            Self::Burn(_) => {
                Ok(CrossEntropyLossConfig::new().init(&logits.device()).forward(logits, targets))
            }
            Self::Kiln { .. } => Ok(kiln_burn::cross_entropy(logits, targets)?.mean()),
        }
    }
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    merge: Linear,
    feed_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

#[derive(Module, Debug)]
pub struct Model {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

impl Block {
    fn forward(&self, with: &Operators, x: Tensor<3>) -> Result<Tensor<3>> {
        let ([batch, length, _], normed) = (x.dims(), with.norm(&self.attention_norm, x.clone())?);
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|layer| {
            let features = with.linear(layer, normed.clone());
            features.map(|features| features.reshape([batch, length, HEADS, WIDTH / HEADS]).swap_dims(1, 2))
        });
        let mixed = with.attend(q?, k?, v?)?.swap_dims(1, 2).reshape([batch, length, WIDTH]);
        let x = x + with.linear(&self.merge, mixed)?;
        let normed = with.norm(&self.feed_norm, x.clone())?;
        let hidden = with.swiglu(with.linear(&self.gate, normed.clone())?, with.linear(&self.up, normed)?)?;
        Ok(x + with.linear(&self.down, hidden)?)
    }
}

impl Model {
    /// Its weights are drawn on the host, so that they are the same on every device.
    pub fn new(seed: u64, device: &Device) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut matrix = |rows: usize, cols: usize, bound: f32| {
            let values = (0..rows * cols).map(|_| random.random_range(-bound..bound)).collect();
            Param::from_tensor(Tensor::from_data(TensorData::new(values, [rows, cols]), device))
        };
        let embedding = Embedding { weight: matrix(SYMBOLS, WIDTH, 1.0) };
        let mut linear = |inputs: usize, outputs| Linear {
            weight: matrix(inputs, outputs, (inputs as f32).powf(-0.5)),
            bias: None,
        };
        let norm = || RmsNormConfig::new(WIDTH).init(device);
        let block = |_| Block {
            attention_norm: norm(),
            query: linear(WIDTH, WIDTH),
            key: linear(WIDTH, WIDTH),
            value: linear(WIDTH, WIDTH),
            merge: linear(WIDTH, WIDTH),
            feed_norm: norm(),
            gate: linear(WIDTH, HIDDEN),
            up: linear(WIDTH, HIDDEN),
            down: linear(HIDDEN, WIDTH),
        };
        Self {
            embedding,
            blocks: (0..LAYERS).map(block).collect(),
            norm: norm(),
            head: linear(WIDTH, SYMBOLS),
        }
    }

    /// The mean loss of predicting `targets` from `tokens`. Both are [batch, length].
    pub fn loss(
        &self,
        with: &Operators,
        tokens: Tensor<2, Int>,
        targets: Tensor<2, Int>,
    ) -> Result<Tensor<1>> {
        let x =
            self.blocks.iter().try_fold(self.embedding.forward(tokens), |x, block| block.forward(with, x))?;
        let logits = with.linear(&self.head, with.norm(&self.norm, x)?)?;
        with.loss(logits.flatten(0, 1), targets.flatten(0, 1))
    }
}
