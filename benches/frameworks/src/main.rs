//! One contestant of a row of `cargo xtask bench --frameworks`. It has the process to itself, and prints what it measured.

mod burn_models;
mod candle_models;
mod measure;

use anyhow::{Result, bail};
use burn::tensor::Device;
// The peer has candle's own under these names, and the same models.
use kiln_candle::{self as nn, quantized};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        ["burn", model, "kiln"] => {
            kiln_burn::install()?;
            measure::report(burn_models::load(model, &Device::cpu())?)
        }
        ["burn", model, "cubecl"] => measure::report(burn_models::load(model, &Device::cpu())?),
        ["burn", model, "flex"] => measure::report(burn_models::load(model, &Device::flex())?),
        ["burn", model, "explain"] => {
            kiln_burn::install()?;
            let mut step = burn_models::load(model, &Device::cpu())?;
            step()?;
            let (result, explanation) = kiln_burn::explain(&Device::cpu(), step)?;
            result.map(|_| print!("{explanation}"))
        }
        ["candle", model, attention, folder] => {
            measure::report(candle_models::load(model, attention, folder.as_ref())?)
        }
        _ => bail!(
            "usage: kiln-frameworks burn MODEL kiln|cubecl|flex|explain, or candle MODEL flash|pieces FOLDER"
        ),
    }
}
