//! A linear layer and the cross-entropy of its result, a chunk of the logits at a time.

mod backward;
mod cases;

use std::ops::Range;

pub use backward::LinearCrossEntropyBackward;
use kiln_array::Cast;
use kiln_launch::{Check, DType, Launch, Op, OpLaunch, Output, Result, Steps, Summary, Tensor};

use super::{CrossEntropy, logits::logits};
use crate::named;

/// By default a chunk takes this fraction of the bytes of all logits as `f32`, within these bounds.
const SHARE: usize = 12;
const CHUNK_BYTES: [usize; 2] = [16 << 20, 256 << 20];

/// The [`CrossEntropy`] of the logits `x @ weight.T + bias`, which are never all in memory.
///
/// `x` is [.., inputs], `weight` is [classes, inputs], and `target` has the shape of `x` without its last dimension. The floats have
/// one type. The logits are not rounded to that, and the losses are `f32`. In training, call only [`backward`](Self::backward), which
/// gives the losses too.
#[derive(Clone, Debug)]
pub struct LinearCrossEntropy {
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    /// It has the target and the options. Its logits are a stand-in.
    loss: CrossEntropy,
    memory: Option<usize>,
}

impl LinearCrossEntropy {
    /// With no bias and no smoothing, and -100 as the target that is ignored.
    pub fn new(x: &Tensor, weight: &Tensor, target: &Tensor) -> Self {
        Self {
            x: x.clone(),
            weight: weight.clone(),
            bias: None,
            loss: CrossEntropy::new(x, target),
            memory: None,
        }
    }

    /// Adds `bias`, with a value for each class.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// As [`CrossEntropy::ignore_index`].
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { loss: self.loss.ignore_index(ignore_index), ..self }
    }

    /// As [`CrossEntropy::label_smoothing`].
    pub fn label_smoothing(self, smoothing: f32) -> Self {
        Self { loss: self.loss.label_smoothing(smoothing), ..self }
    }

    /// Holds at most so many `bytes` of logits at a time, or else one token's. The default is a twelfth of all of them as `f32`, but
    /// from 16 MiB to 256 MiB. Larger chunks read `weight` fewer times.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    fn tokens(&self) -> usize {
        self.loss.target.numel()
    }

    fn classes(&self) -> usize {
        self.weight.shape()[0]
    }

    /// Even chunks of `len` tokens or classes, each of which takes `bytes`.
    fn chunks(&self, len: usize, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let all = self.tokens().saturating_mul(self.classes() * size_of::<f32>());
        let memory = self.memory.unwrap_or((all / SHARE).clamp(CHUNK_BYTES[0], CHUNK_BYTES[1]));
        let count = len.div_ceil((memory / bytes.max(1)).max(1));
        let each = len.div_ceil(count.max(1)).max(1);
        (0..len).step_by(each).map(move |first| first..len.min(first + each))
    }

    /// The same with one dimension of tokens.
    fn flat(&self, launch: &mut Launch) -> Result<Self> {
        let (tokens, target) = (self.tokens(), &self.loss.target);
        let x = Cast::dense(launch, &self.x, self.x.dtype())?.reshape([tokens, self.weight.shape()[1]])?;
        let target = Cast::dense(launch, target, target.dtype())?.reshape([tokens])?;
        Ok(Self { x, loss: CrossEntropy { target, ..self.loss.clone() }, ..self.clone() })
    }

    /// Queues the logits of these tokens, if it is flat, and gives their loss.
    fn chunk(&self, launch: &mut Launch, tokens: Range<usize>) -> Result<CrossEntropy> {
        let logits = logits(launch, &self.x.slice(0, tokens.clone())?, &self.weight, self.bias.as_ref())?;
        Ok(CrossEntropy {
            logits,
            first: tokens.start,
            target: self.loss.target.slice(0, tokens)?,
            ..self.loss
        })
    }

    fn host_logits(&self) -> Result<Vec<f64>> {
        let (x, weight, inputs, classes) =
            (self.x.to_f64()?, self.weight.to_f64()?, self.weight.shape()[1], self.classes());
        let bias = self.bias.as_ref().map_or(Ok(vec![0.0; classes]), Tensor::to_f64)?;
        let logit = |at: usize| {
            let (x, weight) = (&x[at / classes * inputs..][..inputs], &weight[at % classes * inputs..]);
            x.iter().zip(weight).map(|(x, weight)| x * weight).sum::<f64>() + bias[at % classes]
        };
        Ok((0..self.tokens() * classes).map(logit).collect())
    }
}

/// A result with one dimension of tokens. It is a temporary if the strides allow no such view.
struct Flat {
    tensor: Tensor,
    copy_to: Option<Tensor>,
}

impl Flat {
    fn new(launch: &mut Launch, out: Tensor, shape: &[usize]) -> Result<Self> {
        Ok(match out.reshape(shape) {
            Ok(tensor) => Self { tensor, copy_to: None },
            Err(_) => Self { tensor: launch.temporary(shape, out.dtype())?, copy_to: Some(out) },
        })
    }

    fn finish(&self, launch: &mut Launch) -> Result<()> {
        self.copy_to.iter().try_for_each(|out| Cast::store(launch, &self.tensor.reshape(out.shape())?, out))
    }
}

impl Op for LinearCrossEntropy {
    const NAME: &str = "linear_cross_entropy";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named(
            [("x", &self.x), ("weight", &self.weight), ("target", &self.loss.target)],
            [("bias", &self.bias)],
        )
    }

    fn problem(&self) -> Result<Summary> {
        let (check, shape, dtype) = (Check(Self::NAME), self.x.shape(), self.x.dtype());
        check.float("x", &self.x)?;
        let (tokens, inputs) = shape.split_at(check.dim(-1, shape)?);
        let [classes, _] = check.dims("weight", &self.weight, ["classes", "inputs"])?;
        check.like("weight", &self.weight, &Output { shape: vec![classes, inputs[0]], dtype })?;
        self.bias
            .iter()
            .try_for_each(|bias| check.like("bias", bias, &Output { shape: vec![classes], dtype }))?;
        self.loss.check(check, &[tokens, &[classes]].concat())?;
        Ok(Summary::new(
            Output::new(tokens.to_vec(), DType::F32)?,
            self.x.numel().saturating_mul(2 * classes),
        ))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (flat, losses) = (self.flat(launch)?, Flat::new(launch, out.clone(), &[self.tokens()])?);
        for tokens in self.chunks(self.tokens(), self.classes() * size_of::<f32>()) {
            launch.scope(|launch| {
                flat.chunk(launch, tokens.clone())?.launch(launch, None, &losses.tensor.slice(0, tokens)?)
            })?;
        }
        losses.finish(launch)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.loss.host_losses(&self.host_logits()?)
    }
}
