//! Models made of candle's layers. `crate::nn` and `crate::quantized` are candle's own in the peer, and else the stand-ins.

mod bert;
mod llama;

use std::{fs, path::Path};

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use half::bf16;
use serde::de::DeserializeOwned;

use crate::{
    measure::Step,
    nn::{
        VarBuilder,
        attention::{AttnMask, flash_attn},
        ops::softmax_last_dim,
    },
};

/// The step of the model called `name`, whose files are in `folder`.
pub fn load(name: &str, attention: &str, folder: &Path) -> Result<Step> {
    let attention = match attention {
        "flash" => Attention::Flash,
        "pieces" => Attention::Pieces,
        _ => bail!("there is no attention `{attention}`"),
    };
    match name.split('_').collect::<Vec<_>>()[..] {
        ["minilm"] => bert::step(folder, attention),
        ["smollm2", format @ ("bf16" | "q4"), phase @ ("prompt" | "decode")] => {
            llama::step(folder, attention, format == "q4", phase == "decode")
        }
        _ => bail!("there is no model `{name}`"),
    }
}

/// The two ways that candle's models attend. Which is faster depends on the shapes.
#[derive(Clone, Copy)]
enum Attention {
    Flash,
    Pieces,
}

impl Attention {
    /// The tensors are [batch, heads, length, dim], and the result [batch, length, width].
    fn attend(self, [q, k, v]: [&Tensor; 3], mask: AttnMask) -> Result<Tensor> {
        let ((batch, heads, length, dim), (_, shared, keys, _)) = (q.dims4()?, k.dims4()?);
        let scale = (dim as f32).sqrt().recip();
        let out = if let Self::Flash = self {
            let flash = if q.dtype() == DType::BF16 { flash_attn::<bf16> } else { flash_attn::<f32> };
            flash(&q.transpose(1, 2)?, &k.transpose(1, 2)?, &v.transpose(1, 2)?, scale, mask, None, None)?
        } else {
            // The heads of a group are the rows of one matrix, so the keys are not repeated.
            let grouped = |x: Tensor| x.reshape((batch, shared, heads / shared * length, ()));
            let wide = |x: &Tensor| x.to_dtype(DType::F32)?.contiguous();
            let products = grouped((wide(q)? * f64::from(scale))?)?
                .matmul(&wide(k)?.t()?)?
                .reshape((batch, heads, length, keys))?;
            let scores = match mask {
                AttnMask::Mask(mask) => products.broadcast_add(&mask)?,
                AttnMask::Causal { kv_offset } if length > 1 => {
                    let hidden =
                        |at: usize| if at % keys > at / keys + kv_offset { f32::NEG_INFINITY } else { 0.0 };
                    products.broadcast_add(
                        &Tensor::from_iter((0..length * keys).map(hidden), q.device())?
                            .reshape((length, keys))?,
                    )?
                }
                _ => products,
            };
            grouped(softmax_last_dim(&scores)?)?.matmul(&wide(v)?)?
        };
        Ok(out.to_dtype(q.dtype())?.reshape((batch, heads, length, dim))?.transpose(1, 2)?.reshape((
            batch,
            length,
            (),
        ))?)
    }
}

fn config<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    Ok(serde_json::from_slice(&fs::read(folder.join("config.json"))?)?)
}

fn weights(folder: &Path, dtype: DType) -> Result<VarBuilder<'static>> {
    // SAFETY: nothing changes the file.
    Ok(unsafe {
        VarBuilder::from_mmaped_safetensors(&[folder.join("model.safetensors")], dtype, &Device::Cpu)?
    })
}

fn tokens(shape: (usize, usize)) -> Result<Tensor> {
    let token = |at: usize| (1000 + (at * 7919) % 20_000) as u32;
    Ok(Tensor::from_iter((0..shape.0 * shape.1).map(token), &Device::Cpu)?.reshape(shape)?)
}

fn host(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}
