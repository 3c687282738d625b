//! The tensors that a run is given, and what it may do with each.

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use kiln::{Layout, Result, Tensor, ops::Weight};

/// A tensor for one of a graph's inputs.
#[derive(Clone, Debug)]
pub enum Input {
    /// It is read where it is, at every run, and never written. So a change between runs is always seen.
    Shared(Tensor),
    /// The run may write it. No other input may overlap it.
    Donated(Tensor),
    /// It never changes, so the run may keep a copy in another form.
    Frozen(Frozen),
}

impl Input {
    pub(super) fn tensor(&self) -> &Tensor {
        match self {
            Self::Shared(tensor) | Self::Donated(tensor) => tensor,
            Self::Frozen(frozen) => &frozen.tensor,
        }
    }
}

impl From<Tensor> for Input {
    fn from(tensor: Tensor) -> Self {
        Self::Shared(tensor)
    }
}

impl From<&Tensor> for Input {
    fn from(tensor: &Tensor) -> Self {
        Self::Shared(tensor.clone())
    }
}

impl From<&Frozen> for Input {
    fn from(frozen: &Frozen) -> Self {
        Self::Frozen(frozen.clone())
    }
}

/// A weight that will not change, with the packed copies that runs have made of it. Clones share those.
#[derive(Clone)]
pub struct Frozen {
    tensor: Tensor,
    matrices: Arc<Copies<Weight>>,
    filters: Arc<Copies<Tensor>>,
}

/// A copy of each view that has been asked for.
type Copies<T> = Mutex<Vec<(Layout, T)>>;

/// Promises that `weight` will not change, so that matmuls and convolutions may keep a packed copy of it.
///
/// Its memory becomes [read-only](Tensor::into_read_only), so a later write by kiln is an error. One by anything else is
/// not seen.
pub fn freeze(weight: &Tensor) -> Frozen {
    Frozen { tensor: weight.clone().into_read_only(), matrices: Arc::default(), filters: Arc::default() }
}

impl Frozen {
    /// Its `view` of [outputs, inputs], packed.
    pub(super) fn matrix(&self, view: &Tensor) -> Result<Weight> {
        kept(&self.matrices, view, || Weight::pack(view))
    }

    /// Its `view` for a convolution, as `arrange` gives it.
    pub(super) fn filter(&self, view: &Tensor, arrange: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        kept(&self.filters, view, arrange)
    }
}

fn kept<T: Clone>(copies: &Copies<T>, view: &Tensor, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut copies = copies.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, copy)) = copies.iter().find(|(layout, _)| layout == view.layout()) {
        return Ok(copy.clone());
    }
    let copy = make()?;
    copies.push((*view.layout(), copy.clone()));
    Ok(copy)
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({:?})", self.tensor)
    }
}
