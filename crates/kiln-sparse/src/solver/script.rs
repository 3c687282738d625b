//! A list of steps on vectors and scalars that stay on the device.

use kiln_array::{Expr, Map, Reduce, Reduction};
use kiln_launch::{Recording, Result, Tensor};

use crate::{Csr, Spmm};

/// Calls that are recorded once, and replayed in each iteration.
pub(super) struct Script(pub Recording);

impl Script {
    pub fn beside(tensor: &Tensor) -> Self {
        Self(tensor.context().recording())
    }

    pub fn set(&mut self, out: &Tensor, value: impl Into<Expr>) -> Result<()> {
        self.0.push(Map::like(value, out), out)
    }

    pub fn dot(&mut self, out: &Tensor, a: &Tensor, b: impl Into<Expr>) -> Result<()> {
        self.0.push(Reduce::new(Reduction::Sum, Expr::from(a) * b, [0]), out)
    }

    pub fn product(&mut self, out: &Tensor, a: &Csr, x: &Tensor) -> Result<()> {
        self.0.push(Spmm::new(a, x), out)
    }
}

/// `N` new tensors with the shape and type of `other`.
pub(super) fn like<const N: usize>(other: &Tensor) -> Result<[Tensor; N]> {
    let all = [(); N].map(|()| other.context().empty(other.shape(), other.dtype()));
    let all = all.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|at| all[at].clone()))
}

/// `a / b`, or 0 where `b` is. So a step that breaks down leaves the solution as it was.
pub(super) fn ratio(a: &Tensor, b: &Tensor) -> Expr {
    Expr::from(b).select(Expr::from(a) / b, 0)
}
