//! What each function runs, forward and backward, on kiln's tensors.

use std::cmp::Reverse;

use kiln::{
    Error, Layout, Op, Output, Result, Session, Tensor,
    ops::{
        Attention, CrossEntropy, GroupNorm, LayerNorm, Linear, Pairing, Precision, RmsNorm, Rope, Sddmm,
        Spmm, SwiGlu, Weight,
    },
    sparse::{Csr, Pattern},
};

use crate::{
    paged::Step,
    resident::{Home, Resident},
};

/// A function, and its arguments that are no tensors.
#[derive(Clone, Debug)]
#[allow(clippy::enum_variant_names, reason = "a layer norm is called that")]
pub enum Layer {
    Attention(Scores),
    CrossEntropy,
    GroupNorm { groups: usize, eps: f32 },
    LayerNorm { eps: f32 },
    Linear,
    PagedAttention(Box<Step>),
    QuantizedLinear(Resident<Weight>, Precision),
    RmsNorm { eps: f32 },
    Rope { pairing: Pairing },
    Sddmm(Resident<Pattern>),
    Spmm(Resident<Pattern>),
    SwiGlu,
}

/// What attention does to its scores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scores {
    pub causal: bool,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    pub dropout: Option<(f32, u64)>,
}

impl Scores {
    fn attention(self, inputs: &[Tensor]) -> Attention {
        let op = Attention::new(&inputs[0], &inputs[1], &inputs[2]).causal(self.causal);
        let op = inputs.get(3).into_iter().fold(op, Attention::mask);
        let op = self.scale.into_iter().fold(op, Attention::scale);
        let op = self.window.into_iter().fold(op, Attention::window);
        let op = self.softcap.into_iter().fold(op, Attention::softcap);
        self.dropout.into_iter().fold(op, |op, (rate, seed)| op.dropout(rate, seed))
    }
}

impl Layer {
    /// The function's name, and those of its tensors. The first few of those have gradients.
    pub fn signature(&self) -> (&'static str, &'static [&'static str], usize) {
        match self {
            Self::Attention(_) => ("attention", &["q", "k", "v", "mask"], 3),
            Self::CrossEntropy => ("cross_entropy", &["logits", "targets"], 1),
            Self::GroupNorm { .. } => ("group_norm", &["x", "weight", "bias"], 3),
            Self::LayerNorm { .. } => ("layer_norm", &["x", "weight", "bias"], 3),
            Self::Linear => ("linear", &["x", "weight", "bias"], 3),
            Self::RmsNorm { .. } => ("rms_norm", &["x", "weight"], 2),
            Self::Rope { .. } => ("rope", &["x", "cos", "sin"], 1),
            Self::SwiGlu => ("swiglu", &["gate", "up"], 2),
            Self::PagedAttention(_) => ("paged_attention", &["q", "k", "v"], 0),
            Self::QuantizedLinear(..) => ("quantized_linear", &["x", "bias"], 2),
            Self::Sddmm(_) => ("sddmm", &["a", "b"], 2),
            Self::Spmm(_) => ("spmm", &["values", "dense"], 2),
        }
    }

    /// Where it must run, if it has a value of kiln's own.
    pub fn home(&self) -> Option<&Home> {
        match self {
            Self::PagedAttention(step) => Some(&step.pools.home),
            Self::QuantizedLinear(weight, _) => Some(&weight.home),
            Self::Sddmm(pattern) | Self::Spmm(pattern) => Some(&pattern.home),
            _ => None,
        }
    }

    /// Queues its result, or with `grad` for that, the gradients of its inputs.
    pub fn run(&self, session: &Session, inputs: &[Tensor], grad: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let (x, second, third) = (&inputs[0], &inputs[inputs.len().min(2) - 1], inputs.get(2));
        macro_rules! either_way {
            ($op:expr, $inputs:expr) => {
                match grad {
                    None => run(session, &$op, &$inputs[..usize::from(!matches!(self, Self::Linear))]),
                    Some(grad) => run(session, &$op.backward(grad), $inputs),
                }
            };
        }
        match *self {
            Self::PagedAttention(ref step) => {
                run(session, &step.append(session, [x, second, &inputs[2]])?, &[])
            }
            Self::QuantizedLinear(ref weight, precision) => {
                let layer = Linear::new(x, &weight.value).bias(inputs.get(1));
                grad.map_or_else(
                    || run(session, &layer.clone().precision(precision), &[]),
                    |grad| run(session, &layer.clone().backward(grad), inputs),
                )
            }
            Self::Spmm(ref pattern) => {
                let product = Spmm::new(&Csr::on(&pattern.value, x)?, second);
                grad.map_or_else(
                    || run(session, &product, &[]),
                    |grad| run(session, &product.clone().backward(grad)?, &[]),
                )
            }
            Self::Sddmm(ref pattern) => {
                let Some(grad) = grad else {
                    return run(session, &Sddmm::new(&pattern.value, x, second)?, &[]);
                };
                let grad = Csr::on(&pattern.value, grad)?;
                let grad_a = run(session, &Spmm::new(&grad, &second.transpose(0, 1)?), &[])?;
                let grad_b = run(session, &Spmm::transposed(&grad, x)?, &[])?[0].transpose(0, 1)?;
                Ok([grad_a, vec![grad_b]].concat())
            }
            Self::Attention(scores) => either_way!(scores.attention(inputs), inputs),
            Self::CrossEntropy => either_way!(CrossEntropy::new(x, second), inputs),
            Self::GroupNorm { groups, eps } => {
                either_way!(GroupNorm::new(x, groups, eps).weight(second).bias(third), inputs)
            }
            Self::LayerNorm { eps } => either_way!(LayerNorm::new(x, eps).weight(second).bias(third), inputs),
            Self::RmsNorm { eps } => either_way!(RmsNorm::new(x, eps).weight(second), inputs),
            Self::Rope { pairing } => {
                either_way!(Rope::in_order(x, second, &inputs[2]).pairing(pairing), inputs)
            }
            Self::SwiGlu if x.shape() != second.shape() => Err(Error::Shape {
                op: "swiglu",
                reason: format!("`gate` has shape {:?}, but `up` {:?}", x.shape(), second.shape()),
            }),
            Self::SwiGlu => either_way!(SwiGlu::new(x, second), inputs),
            Self::Linear => {
                if x.shape().last() != second.shape().first() {
                    let shapes = format!("`x` has shape {:?} and `weight` {:?}", x.shape(), second.shape());
                    let reason = format!("{shapes}, but must be [.., inputs] and [inputs, outputs]");
                    return Err(Error::Shape { op: "linear", reason });
                }
                // kiln's weights are [outputs, inputs].
                let views = [x.clone(), second.transpose(0, 1)?];
                let mut results = either_way!(Linear::new(x, &views[1]).bias(third), &views)?;
                if let Some(grad_weight) = results.get_mut(1) {
                    *grad_weight = grad_weight.transpose(0, 1)?;
                }
                Ok(results)
            }
        }
    }
}

/// Queues `op`, with its first few results laid out as `models` are.
fn run<O: Op>(session: &Session, op: &O, models: &[Tensor]) -> Result<Vec<Tensor>> {
    let problem = op.problem()?;
    let further = O::further_outputs(&problem).into_iter().map(|(_, output)| output);
    let outputs = [O::output(&problem)].into_iter().chain(further).enumerate();
    let outs =
        outputs.map(|(at, output)| allocate(session, &output, models.get(at))).collect::<Result<Vec<_>>>()?;
    session.run_all(op, &outs.iter().collect::<Vec<_>>())?;
    Ok(outs)
}

/// A tensor from Burn's own pool. With its dimensions in the order of those of `model`, Burn can undo a
/// permutation and then reshape with no copy.
fn allocate(session: &Session, output: &Output, model: Option<&Tensor>) -> Result<Tensor> {
    let (shape, limit) = (&output.shape, session.device().max_buffer_bytes);
    if output.bytes() > limit {
        return Err(Error::TooLarge {
            op: "tensor",
            what: format!("a buffer of {} bytes", output.bytes()),
            limit,
        });
    }
    let mut order: Vec<_> = (0..shape.len()).collect();
    let telling = |model: &&Tensor| {
        let repeats =
            model.shape().iter().zip(model.layout().strides()).any(|(&len, &stride)| len > 1 && stride == 0);
        model.rank() == shape.len() && !repeats
    };
    if let Some(model) = model.filter(telling).filter(|model| !model.layout().is_contiguous()) {
        order.sort_by_key(|&dim| Reverse(model.layout().strides()[dim].wrapping_sub(1)));
    }
    let mut strides = vec![0; shape.len()];
    order.iter().rev().fold(1, |stride, &dim| {
        strides[dim] = stride;
        stride * shape[dim].max(1)
    });
    let handle = session.client().empty(output.bytes().max(1));
    session.import(&handle, output.dtype, &Layout::new(shape, &strides, 0)?)
}
