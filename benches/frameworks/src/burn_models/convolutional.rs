//! ResNet-18, and a small CNN that learns.

use burn::{
    module::Module,
    nn::{
        BatchNorm, BatchNormConfig, Initializer, Linear, LinearConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
        pool::{AdaptiveAvgPool2dConfig, MaxPool2dConfig},
    },
    tensor::{Device, Tensor, activation::relu},
};

use super::{host, labels, normal, seeded};
use crate::measure::Step;

/// A convolution and its batch norm.
#[derive(Module, Debug)]
struct Stage {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Stage {
    fn new(channels: [usize; 2], taps: usize, stride: usize, device: &Device) -> Self {
        let conv = Conv2dConfig::new(channels, [taps; 2])
            .with_stride([stride; 2])
            .with_padding(padding(taps / 2))
            .with_bias(false)
            .with_initializer(Initializer::KaimingNormal { gain: 1.0, fan_out_only: false });
        Self { conv: conv.init(device), norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

fn padding(width: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(width, width, width, width)
}

#[derive(Module, Debug)]
struct Block {
    stages: [Stage; 2],
    shortcut: Option<Stage>,
}

#[derive(Module, Debug)]
struct ResNet {
    stem: Stage,
    blocks: Vec<Block>,
    head: Linear,
}

/// Eight images of 224 by 224.
pub fn resnet18(device: &Device) -> Step {
    let model = seeded(device, |host| {
        let block = |widths: &[usize]| {
            let (channels, stride) = ([widths[0], widths[1]], widths[1] / widths[0]);
            let stages = [Stage::new(channels, 3, stride, host), Stage::new([widths[1]; 2], 3, 1, host)];
            Block { stages, shortcut: (stride > 1).then(|| Stage::new(channels, 1, stride, host)) }
        };
        let blocks = [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2).map(block).collect();
        ResNet {
            stem: Stage::new([3, 64], 7, 2, host),
            blocks,
            head: LinearConfig::new(512, 1000).init(host),
        }
    });
    let pool = MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).with_padding(padding(1)).init();
    let (mean, images) = (AdaptiveAvgPool2dConfig::new([1, 1]).init(), normal([8, 3, 224, 224], device));
    Box::new(move || {
        let x =
            model.blocks.iter().fold(pool.forward(relu(model.stem.forward(images.clone()))), |x, block| {
                let y = block.stages[1].forward(relu(block.stages[0].forward(x.clone())));
                relu(y + block.shortcut.iter().fold(x, |x, shortcut| shortcut.forward(x)))
            });
        host(model.head.forward(mean.forward(x).flatten::<2>(1, 3)))
    })
}

#[derive(Module, Debug)]
struct Classifier {
    stages: Vec<Stage>,
    hidden: Linear,
    head: Linear,
}

/// Three stages, each with a max pool, learn 64 images of 32 by 32.
pub fn training(device: &Device) -> Step {
    let model = seeded(device, |host| Classifier {
        stages: [[3, 32], [32, 64], [64, 128]].map(|channels| Stage::new(channels, 3, 1, host)).into(),
        hidden: LinearConfig::new(128 * 4 * 4, 256).init(host),
        head: LinearConfig::new(256, 10).init(host),
    });
    let (pool, images) =
        (MaxPool2dConfig::new([2, 2]).with_strides([2, 2]).init(), normal([64, 3, 32, 32], device));
    super::training(model, labels([64], 10, device), move |model| {
        let x = model.stages.iter().fold(images.clone(), |x, stage| pool.forward(relu(stage.forward(x))));
        model.head.forward(relu(model.hidden.forward(x.flatten(1, 3))))
    })
}
