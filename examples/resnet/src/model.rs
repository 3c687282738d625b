//! The layers. Channels come last, batch norms are folded into the weights at load, and each convolution ends
//! with its bias, shortcut and ReLU in one kernel.

use anyhow::{Context, Result, ensure};
use kiln::{
    DType, Session, Tensor,
    ops::{Conv, Expr, Linear, Map, Pool, Pooling, Reduce, Reduction},
};
use kiln_hub::Source;

use crate::{
    config::{BlockKind, Config},
    weights::Weights,
};

/// That of PyTorch's batch norm.
const EPS: f64 = 1e-5;

/// A convolution, and the batch norm after it.
struct Layer {
    weight: Tensor,
    bias: Tensor,
    stride: usize,
}

struct Block {
    layers: Vec<Layer>,
    shortcut: Option<Layer>,
}

/// A ResNet's weights, on a device.
pub struct Model {
    session: Session,
    stem: Layer,
    blocks: Vec<Block>,
    head: [Tensor; 2],
}

impl Layer {
    /// The convolution takes `inputs` channels, and has a square kernel of `size`.
    fn load(
        weights: &Weights,
        [conv, norm]: [String; 2],
        [inputs, size, stride]: [usize; 3],
    ) -> Result<Self> {
        let name = format!("{conv}.weight");
        let outputs = weights.rows(&name)?;
        let weight = weights.take(&name, &[outputs, inputs, size, size])?;
        let [scale, shift, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|name| weights.take(&format!("{norm}.{name}"), &[outputs]).map(Expr::from));
        let scale = scale? * (variance? + EPS).rsqrt();
        let run = |expr| weights.session.run(&Map::new(expr).dtype(DType::F32));
        // In memory the outputs come last.
        let weight = run(&scale * weight.permute([2, 3, 1, 0])?)?.permute([3, 2, 0, 1])?;
        Ok(Self { weight, bias: run(shift? - mean? * scale)?, stride })
    }

    fn outputs(&self) -> usize {
        self.bias.numel()
    }

    fn of(&self, x: &Tensor) -> Conv {
        let padding = [2, 3].map(|dim| self.weight.shape()[dim] / 2);
        Conv::new(x, &self.weight).bias(&self.bias).stride([self.stride; 2]).padding(padding).channels_last()
    }
}

impl Block {
    /// `channels` are those that enter the block, and become those that leave it.
    fn load(
        weights: &Weights,
        name: &str,
        kind: BlockKind,
        channels: &mut usize,
        stride: usize,
    ) -> Result<Self> {
        let sizes_and_strides: &[_] = match kind {
            BlockKind::Basic => &[(3, stride), (3, 1)],
            BlockKind::Bottleneck => &[(1, 1), (3, stride), (1, 1)],
        };
        let (inputs, mut layers) = (*channels, Vec::new());
        for (at, &(size, stride)) in (1..).zip(sizes_and_strides) {
            let names = ["conv", "bn"].map(|part| format!("{name}.{part}{at}"));
            let layer = Layer::load(weights, names, [*channels, size, stride])?;
            *channels = layer.outputs();
            layers.push(layer);
        }
        if stride == 1 && inputs == *channels {
            return Ok(Self { layers, shortcut: None });
        }
        let shortcut =
            Layer::load(weights, [0, 1].map(|at| format!("{name}.downsample.{at}")), [inputs, 1, stride])?;
        ensure!(
            shortcut.outputs() == *channels,
            "`{name}` gives {channels} channels, but its shortcut gives {}",
            shortcut.outputs()
        );
        Ok(Self { layers, shortcut: Some(shortcut) })
    }

    fn run(&self, session: &Session, x: Tensor) -> kiln::Result<Tensor> {
        let shortcut = self.shortcut.as_ref().map_or(Ok(x.clone()), |layer| session.run(&layer.of(&x)))?;
        self.layers.iter().enumerate().try_fold(x, |x, (at, layer)| {
            let sum = if at + 1 == self.layers.len() { Expr::product() + &shortcut } else { Expr::product() };
            session.run(&layer.of(&x).then(sum.relu()))
        })
    }
}

impl Model {
    /// Uploads the weights of `source`. They must be finite, and just those of the architecture that it names.
    pub fn load(session: &Session, source: &Source) -> Result<Self> {
        let (config, weights) = (Config::read(source)?, Weights::open(session, source)?);
        let stem = Layer::load(&weights, ["conv1", "bn1"].map(String::from), [3, 7, 2])?;
        let (mut blocks, mut channels) = (Vec::new(), stem.outputs());
        for (stage, depth) in config.depths.into_iter().enumerate() {
            for at in 0..depth {
                let (name, stride) =
                    (format!("layer{}.{at}", stage + 1), if at == 0 && stage > 0 { 2 } else { 1 });
                blocks.push(Block::load(&weights, &name, config.block, &mut channels, stride)?);
            }
        }
        let classes = weights.rows("fc.weight")?;
        let head = [weights.take("fc.weight", &[classes, channels])?, weights.take("fc.bias", &[classes])?];
        weights.finish(config.architecture)?;
        Ok(Self { session: session.clone(), stem, blocks, head })
    }

    /// The logits of `images`, which are [batch, height, width, 3].
    pub fn logits(&self, images: &Tensor) -> Result<Tensor> {
        let session = &self.session;
        let run = || {
            let x = session.run(&self.stem.of(images).then(Expr::product().relu()))?;
            let x = session
                .run(&Pool::new(Pooling::Max, &x, [3, 3]).stride([2, 2]).padding([1, 1]).channels_last())?;
            let x = self.blocks.iter().try_fold(x, |x, block| block.run(session, x))?;
            let features = session.run(&Reduce::new(Reduction::Mean, x, [1, 2]))?;
            session.run(&Linear::new(&features, &self.head[0]).bias(&self.head[1]))
        };
        run().context("cannot run the model on the images")
    }
}
