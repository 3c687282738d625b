//! The layers. Channels come last, batch norms are folded into the weights at load, and each convolution ends
//! with its bias, shortcut and ReLU in one kernel.

use anyhow::{Context, Result, ensure};
use kiln::{
    DType, Session, Tensor,
    ops::{Conv, Expr, Linear, Map, Pool, Pooling, Reduce, Reduction},
};
use kiln_hub::{Checkpoint, Source};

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
    fn load(
        session: &Session,
        checkpoint: &Checkpoint,
        [conv, norm]: [String; 2],
        stride: usize,
    ) -> Result<Self> {
        let weight = checkpoint.take(session, &format!("{conv}.weight"))?;
        ensure!(
            weight.rank() == 4,
            "`{conv}.weight` has shape {:?}, but must have 4 dimensions",
            weight.shape()
        );
        let [scale, shift, mean, variance] = ["weight", "bias", "running_mean", "running_var"].map(|name| {
            let shape = &weight.shape()[..1];
            checkpoint.read(&format!("{norm}.{name}"), shape)?.upload(session, shape).map(Expr::from)
        });
        let scale = scale? * (variance? + EPS).rsqrt();
        let run = |expr| session.run(&Map::new(expr).dtype(DType::F32));
        // In memory the outputs come last.
        let weight = run(&scale * weight.permute([2, 3, 1, 0])?)?.permute([3, 2, 0, 1])?;
        Ok(Self { weight, bias: run(shift? - mean? * scale)?, stride })
    }

    fn of(&self, x: &Tensor) -> Conv {
        let padding = [2, 3].map(|dim| self.weight.shape()[dim] / 2);
        Conv::new(x, &self.weight).bias(&self.bias).stride([self.stride; 2]).padding(padding).channels_last()
    }
}

impl Block {
    fn load(session: &Session, checkpoint: &Checkpoint, name: &str, stride: usize) -> Result<Self> {
        // The first 3x3 layer takes the stride: in a bottleneck that is the second of three.
        let count = if checkpoint.has(&format!("{name}.conv3.weight")) { 3 } else { 2 };
        let layer = |at| {
            Layer::load(
                session,
                checkpoint,
                ["conv", "bn"].map(|kind| format!("{name}.{kind}{at}")),
                if at + 1 == count { stride } else { 1 },
            )
        };
        let layers = (1..=count).map(layer).collect::<Result<_>>()?;
        let names = [0, 1].map(|at| format!("{name}.downsample.{at}"));
        let shortcut = checkpoint
            .has(&format!("{}.weight", names[0]))
            .then(|| Layer::load(session, checkpoint, names, stride));
        Ok(Self { layers, shortcut: shortcut.transpose()? })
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
    /// Uploads the weights of `source`.
    pub fn load(session: &Session, source: &Source) -> Result<Self> {
        let checkpoint = &Checkpoint::open(source)?;
        let stem = Layer::load(session, checkpoint, ["conv1", "bn1"].map(String::from), 2)?;
        let mut blocks = Vec::new();
        for stage in 1..=4 {
            for (at, name) in (0..).map(|at| (at, format!("layer{stage}.{at}"))) {
                if at > 0 && !checkpoint.has(&format!("{name}.conv1.weight")) {
                    break;
                }
                blocks.push(Block::load(
                    session,
                    checkpoint,
                    &name,
                    if at == 0 && stage > 1 { 2 } else { 1 },
                )?);
            }
        }
        let [weight, bias] = ["fc.weight", "fc.bias"].map(|name| checkpoint.take(session, name));
        Ok(Self { session: session.clone(), stem, blocks, head: [weight?, bias?] })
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
        run().context("the model's layers do not fit each other or the image")
    }
}
