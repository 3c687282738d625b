//! The candle models of `kiln-frameworks`, from the same source, on candle's own layers.

#[path = "../../../frameworks/src/candle_models/mod.rs"]
mod candle_models;
#[path = "../../../frameworks/src/measure.rs"]
mod measure;

use anyhow::{Result, bail};
use candle_core::quantized;
use candle_nn as nn;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(2).collect();
    let [model, attention, folder] = &arguments[..] else {
        bail!("usage: kiln-peer-candle candle MODEL flash|pieces FOLDER")
    };
    measure::report(candle_models::load(model, attention, folder.as_ref())?)
}
