//! All of `candle_nn::attention`, with a stand-in for its flash attention.

use candle_core::{D, DType, Device, Result, Tensor, WithDType, bail};
pub use candle_nn::attention::*;
use kiln::ops::Attention;

use crate::bridge::call;

/// [`candle_nn::attention::flash_attn`], on [batch, length, heads, dim]. It gives [batch, heads, length, dim].
///
/// It takes any batch, type, mask and device, where candle's takes only some, and `T` does not matter. Its result is like
/// candle's: for a batch of one it is f32. A causal batch of several
/// lines its last query up with its last key, whatever the offset.
pub fn flash_attn<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let ((batch, queries, heads, _), mut keys, device) = (q.dims4()?, k.dim(1)?, q.device());
    let (mut is_causal, slopes) =
        (false, max_bias.filter(|&bias| bias > 0.0).map(|bias| slopes(bias, heads, device)).transpose()?);
    let mask = match &attn_mask {
        AttnMask::Mask(mask) => {
            let mask = if mask.elem_count() == queries * keys {
                mask.reshape((queries, keys))?
            } else {
                mask.clone()
            };
            Some(
                slopes
                    .map_or(Ok(mask.clone()), |slopes| mask.to_dtype(DType::F32)?.broadcast_mul(&slopes))?,
            )
        }
        AttnMask::None if batch == 1 => None,
        AttnMask::None => slopes
            .map(|slopes| distances(queries, keys, None, device)?.abs()?.neg()?.broadcast_mul(&slopes))
            .transpose()?,
        &AttnMask::Causal { kv_offset } => {
            let seen = if batch == 1 { kv_offset.saturating_add(queries) } else { keys };
            (keys, is_causal) = (keys.min(seen), seen <= keys);
            let ahead = || distances(queries, keys, (!is_causal).then_some(kv_offset), device);
            let (hidden, bias) = (
                (!is_causal).then(|| hiding(&ahead()?)),
                slopes.map(|slopes| ahead()?.broadcast_mul(&slopes)),
            );
            hidden.into_iter().chain(bias).reduce(|hidden, bias| hidden?.broadcast_add(&bias?)).transpose()?
        }
    };
    let in_heads = |x: &Tensor, len: usize| x.narrow(1, 0, len)?.transpose(1, 2);
    let scores = Scores { scale: softmax_scale, is_causal, softcap: softcap.filter(|&cap| cap != 0.0) };
    let out =
        scores.attend([&in_heads(q, queries)?, &in_heads(k, keys)?, &in_heads(v, keys)?], mask.as_ref())?;
    if batch == 1 { out.to_dtype(DType::F32) } else { Ok(out) }
}

/// ALiBi's, as [heads, 1, 1].
fn slopes(max_bias: f32, heads: usize, device: &Device) -> Result<Tensor> {
    let slope = |head: usize| (-max_bias * (head + 1) as f32 / heads.next_power_of_two() as f32).exp2();
    Tensor::from_iter((0..heads).map(slope), device)?.reshape((heads, 1, 1))
}

/// How far each key lies past each query's own, as [queries, keys]. With no `offset`, the last ones line up.
fn distances(queries: usize, keys: usize, offset: Option<usize>, device: &Device) -> Result<Tensor> {
    let places = |len: usize| Tensor::arange(0, len as u32, device)?.to_dtype(DType::F32);
    let first = offset.map_or(keys as f64 - queries as f64, |offset| offset as f64);
    places(keys)?.unsqueeze(0)?.broadcast_sub(&(places(queries)? + first)?.unsqueeze(1)?)
}

/// Minus infinity where `distances` are positive, and else zero.
fn hiding(distances: &Tensor) -> Result<Tensor> {
    distances.le(0.0)?.to_dtype(DType::F32)?.log()
}

/// What attention does to its scores.
#[derive(Clone, Copy)]
pub(crate) struct Scores {
    pub scale: f32,
    pub is_causal: bool,
    pub softcap: Option<f32>,
}

impl Scores {
    /// The tensors are [batch, heads, length, dim], and `mask` is added to the scores.
    pub fn attend(self, qkv: [&Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
        if let Some(dtype) = mask.map(Tensor::dtype).filter(|dtype| !dtype.is_float()) {
            bail!("attention: the mask is {dtype:?}, but must hold floats that are added to the scores");
        }
        let op = move |x: &[kiln::Tensor]| {
            let attention = Attention::new(&x[0], &x[1], &x[2]).scale(self.scale).causal(self.is_causal);
            x[3..].iter().fold(self.softcap.into_iter().fold(attention, Attention::softcap), Attention::mask)
        };
        let operands: Vec<_> = qkv.into_iter().chain(mask).collect();
        let result = call(
            &operands,
            &["grad_q", "grad_k", "grad_v"],
            |x| Ok(op(x)),
            move |x, wanted| Ok(op(&x[..x.len() - 1]).backward(&x[x.len() - 1]).only(wanted)),
        )?;
        result.map_or_else(|| self.in_pieces(qkv, mask), Ok)
    }

    /// The same from candle's operators. Here too a query that sees no key gives zeros.
    fn in_pieces(self, [q, k, v]: [&Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
        let ((batch, heads, queries, _), (_, shared, keys, _)) = (q.dims4()?, k.dims4()?);
        if shared == 0 || !heads.is_multiple_of(shared) {
            bail!("attention: {heads} heads of `q` cannot share {shared} of `k`");
        }
        let wide = if q.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let grouped = |x: &Tensor| {
            x.to_dtype(wide)?.reshape((batch, shared, heads / shared * queries, x.dim(D::Minus1)?))
        };
        let products = grouped(q)?
            .matmul(&k.to_dtype(wide)?.contiguous()?.t()?)?
            .reshape((batch, heads, queries, keys))?;
        let mut scores = (products * f64::from(self.scale))?;
        if let Some(cap) = self.softcap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let causal =
            self.is_causal.then(|| hiding(&distances(queries, keys, None, q.device())?)).transpose()?;
        for added in mask.into_iter().chain(&causal) {
            scores = scores.broadcast_add(&added.to_dtype(wide)?)?;
        }
        let sees = scores.max_keepdim(D::Minus1)?.ne(f64::NEG_INFINITY)?.broadcast_as(scores.shape())?;
        let zeros = scores.zeros_like()?;
        let weights = sees
            .where_cond(&candle_nn::ops::softmax(&sees.where_cond(&scores, &zeros)?, D::Minus1)?, &zeros)?;
        let out = grouped(&weights)?.matmul(&v.to_dtype(wide)?.contiguous()?)?;
        out.reshape((batch, heads, queries, v.dim(D::Minus1)?))?.to_dtype(q.dtype())
    }
}
