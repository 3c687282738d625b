//! What timm's `config.json` says of the layers.

use anyhow::{Context, Result, bail, ensure};
use kiln_hub::Source;
use serde::Deserialize;
use serde_json::{Map, Value};

const FILE: &str = "config.json";

/// The two kinds of residual block.
#[derive(Clone, Copy)]
pub(crate) enum BlockKind {
    /// Two 3x3 convolutions.
    Basic,
    /// A 1x1, a 3x3 and a 1x1 convolution.
    Bottleneck,
}

/// The plain ResNets, with the number of blocks in each stage.
const ARCHITECTURES: [(&str, BlockKind, [usize; 4]); 5] = [
    ("resnet18", BlockKind::Basic, [2, 2, 2, 2]),
    ("resnet34", BlockKind::Basic, [3, 4, 6, 3]),
    ("resnet50", BlockKind::Bottleneck, [3, 4, 6, 3]),
    ("resnet101", BlockKind::Bottleneck, [3, 4, 23, 3]),
    ("resnet152", BlockKind::Bottleneck, [3, 8, 36, 3]),
];

/// The entries of `model_args` that matter only in training, or that the shapes of the weights repeat.
const UNUSED_ARGS: [&str; 7] = [
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
    "base_width",
    "channels",
    "num_classes",
];

#[derive(Deserialize)]
struct Fields {
    architecture: String,
    global_pool: Option<Value>,
    model_args: Option<Map<String, Value>>,
    pretrained_cfg: Map<String, Value>,
}

pub(crate) struct Config {
    pub architecture: &'static str,
    pub block: BlockKind,
    pub depths: [usize; 4],
    pub pretrained_cfg: Map<String, Value>,
}

impl Config {
    /// That of the model in `source`, if this example can run it.
    pub fn read(source: &Source) -> Result<Self> {
        let fields: Fields = source.json(FILE)?.with_context(|| source.lacks(FILE))?;
        let Some(&(architecture, block, mut depths)) =
            ARCHITECTURES.iter().find(|(name, ..)| *name == fields.architecture)
        else {
            let names = ARCHITECTURES.map(|(name, ..)| name).join(", ");
            bail!("the model is a `{}`, but must be one of {names}", fields.architecture);
        };
        if let Some(pool) = fields.global_pool {
            ensure!(pool == "avg", "`global_pool` is {pool}, but only \"avg\" is supported");
        }
        for (name, value) in fields.model_args.iter().flatten() {
            let is_plain = match name.as_str() {
                "in_chans" => value == 3,
                "global_pool" => value == "avg",
                "layers" => {
                    depths = Deserialize::deserialize(value).unwrap_or_default();
                    !depths.contains(&0)
                }
                name => UNUSED_ARGS.contains(&name),
            };
            ensure!(
                is_plain,
                "`model_args` sets `{name}` to {value}, but only the plain {architecture} is supported"
            );
        }
        Ok(Self { architecture, block, depths, pretrained_cfg: fields.pretrained_cfg })
    }
}
