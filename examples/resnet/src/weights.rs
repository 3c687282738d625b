//! Reads a checkpoint's tensors, and refuses what would give wrong logits with no other sign: a ReLU may turn a NaN
//! into 0, and a tensor that nothing reads belongs to another architecture.

use anyhow::{Context, Result, bail};
use kiln::{Session, Tensor};
use kiln_hub::{Checkpoint, Source};

pub(crate) struct Weights<'a> {
    pub session: &'a Session,
    checkpoint: Checkpoint,
}

impl<'a> Weights<'a> {
    pub fn open(session: &'a Session, source: &Source) -> Result<Self> {
        Ok(Self { session, checkpoint: Checkpoint::open(source)? })
    }

    /// The first dimension of the tensor `name`.
    pub fn rows(&self, name: &str) -> Result<usize> {
        let shape = self.checkpoint.shape(name)?;
        let rows = shape.first().copied().filter(|&rows| rows > 0);
        rows.with_context(|| format!("the tensor `{name}` has shape {shape:?}, and so no rows"))
    }

    /// Uploads the tensor `name` in f32. It must have `shape`, and finite values.
    pub fn take(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let values = self.checkpoint.read(name, shape)?.floats(name)?;
        let is_variance = name.ends_with(".running_var");
        if let Some(at) = values.iter().position(|&value| !value.is_finite() || is_variance && value < 0.0) {
            bail!("the weights are damaged: element {at} of `{name}` is {}", values[at]);
        }
        Ok(self.session.tensor_from_vec(values, shape)?)
    }

    /// Requires that all tensors have been taken, but for the batch norms' counts of training steps.
    pub fn finish(self, architecture: &str) -> Result<()> {
        let surplus: Vec<_> =
            self.checkpoint.remaining().filter(|name| !name.ends_with(".num_batches_tracked")).collect();
        let Some(first) = surplus.first() else { return Ok(()) };
        bail!(
            "a {architecture} has no place for {} of the checkpoint's tensors, such as `{first}`",
            surplus.len()
        )
    }
}
