//! Attention that arrives whole. Its options are not relative.

use burn::backend::{
    ir::{AttentionBackwardOpIr, AttentionOpIr, AttentionOptionsIr, AttentionWithLogsumexpOpIr},
    ops::CausalAlignment,
};
use kiln::{
    Result, Tensor,
    ops::{Attention, Expr, Unary},
};
use kiln_graph::{Placement, Value};

use super::Segment;

/// What makes the operator from the queries, the keys and the values.
fn with_options(options: &AttentionOptionsIr) -> impl Fn(&[Tensor]) -> Attention + use<> {
    let [scale, softcap] =
        [options.scale, options.softcap].map(|number| number.map(|number| number.elem::<f32>()));
    let (is_causal, alignment) = (options.is_causal, options.causal_alignment);
    move |x| {
        let attention = scale.into_iter().fold(Attention::new(&x[0], &x[1], &x[2]), Attention::scale);
        let attention = softcap.into_iter().fold(attention, Attention::softcap);
        match is_causal && alignment == CausalAlignment::TopLeft && x[0].shape().get(2) != x[1].shape().get(2)
        {
            true => attention.mask_mod(|at| at.key.le(at.query)),
            false => attention.causal(is_causal),
        }
    }
}

impl Segment<'_> {
    pub(super) fn attention(&mut self, op: &AttentionOpIr) -> Result<Value> {
        let (mut operands, attention) =
            (self.values([&op.query, &op.key, &op.value])?.to_vec(), with_options(&op.options));
        if let Some(hidden) = &op.mask {
            operands.push(self.value(hidden).and_then(|hidden| self.graph.unary(Unary::BitwiseNot, hidden))?);
        }
        operands.extend(op.attn_bias.as_ref().map(|bias| self.value(bias)).transpose()?);
        self.graph.call(&operands, Placement::New, move |x| {
            Ok(match &x[3..] {
                [visible, bias] => attention(x).mask(visible).score_mod(|score, _| score + Expr::from(bias)),
                masks => masks.iter().fold(attention(x), Attention::mask),
            })
        })
    }

    pub(super) fn attention_with_log_sum_exp(&mut self, op: &AttentionWithLogsumexpOpIr) -> Result<()> {
        let (operands, attention) =
            (self.values([&op.query, &op.key, &op.value])?, with_options(&op.options));
        let [out, lse] =
            self.graph.call_all(&operands, Placement::New, move |x| Ok(attention(x).log_sum_exp()))?;
        self.define([(&op.out, out), (&op.logsumexp, lse)])
    }

    pub(super) fn attention_backward(&mut self, op: &AttentionBackwardOpIr) -> Result<()> {
        let operands = self.values([&op.query, &op.key, &op.value, &op.out_grad, &op.out, &op.logsumexp])?;
        let attention = with_options(&op.options);
        let backward = move |x: &[Tensor]| Ok(attention(x).backward(&x[3]).saved(&x[4], &x[5]));
        let [q, k, v] = self.graph.call_all(&operands, Placement::New, backward)?;
        self.define([(&op.query_grad, q), (&op.key_grad, k), (&op.value_grad, v)])
    }
}
