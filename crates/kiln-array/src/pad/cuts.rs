//! What negative widths take off a tensor.

use kiln_launch::{Check, Layout, Op, Result, Tensor};

use super::Pad;

/// The elements that go from the start and from the end of each of the last dimensions.
#[derive(Clone, Debug, Default)]
pub(super) struct Cuts(pub Vec<[usize; 2]>);

impl Cuts {
    pub fn any(&self) -> bool {
        self.0.iter().any(|cuts| *cuts != [0; 2])
    }

    fn of(&self, whole: &Layout) -> Result<Layout> {
        let (mut shape, mut offset) = (whole.shape().to_vec(), whole.offset());
        for (dim, &[first, last]) in (0..shape.len()).rev().zip(self.0.iter().rev()) {
            let (len, all) = (shape[dim], first.saturating_add(last));
            Check(Pad::NAME).shape(all <= len, || {
                format!("{all} elements cannot be cut off the {len} of dimension {dim}")
            })?;
            (shape[dim], offset) = (len - all, offset + first * whole.strides()[dim]);
        }
        Layout::new(&shape, whole.strides(), offset)
    }

    /// Where the rest lies in a row-major tensor of `shape`.
    pub fn layout(&self, shape: &[usize]) -> Result<Layout> {
        self.of(&Layout::contiguous(shape)?)
    }

    /// The rest of `tensor`.
    pub fn view(&self, tensor: &Tensor) -> Result<Tensor> {
        let rest = self.of(tensor.layout())?;
        tensor.as_strided(rest.shape(), rest.strides(), rest.offset())
    }

    /// On the host, a tensor of `shape` whose rest has `values`, with zeros around.
    pub fn restore(&self, values: Vec<f64>, shape: &[usize]) -> Result<Vec<f64>> {
        let mut whole = vec![0.0; shape.iter().product()];
        self.layout(shape)?.positions().zip(values).for_each(|(at, value)| whole[at] = value);
        Ok(whole)
    }
}
