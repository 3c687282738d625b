//! Approximate inverses.

use kiln_array::{ArgMax, Expr, Map};
use kiln_launch::{DType, Error, Result, Tensor};

use super::script::{Script, like};
use crate::{Csr, Diagonal, Ilu0, Triangle, TriangularSolve, arrange::run};

/// What a [`Solver`](crate::Solver) takes for the matrix's inverse in each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preconditioner {
    /// Nothing.
    None,
    /// That of the diagonal. It costs little, and evens out rows of unlike scale.
    Jacobi,
    /// That of the [`Ilu0`] factors. It takes fewer steps, each with two triangular solves.
    Ilu0,
}

/// A [`Preconditioner`] of one matrix.
#[derive(Clone, Debug)]
pub(super) enum Inverse {
    Identity,
    Diagonal(Tensor),
    Factors(Csr),
}

impl Inverse {
    /// It waits for the device, to learn of a zero pivot.
    pub fn of(a: &Csr, preconditioner: Preconditioner) -> Result<Self> {
        let values = a.values();
        Ok(match preconditioner {
            Preconditioner::None => Self::Identity,
            Preconditioner::Jacobi => {
                let diagonal = run(values, Diagonal::new(a))?;
                let zeros = run(values, Map::new(Expr::from(&diagonal).eq(0)).dtype(DType::F32))?;
                let row = run(values, ArgMax::new(&zeros, 0))?.to_f64()?[0] as usize;
                if diagonal.slice(0, row..row + 1)?.to_f64()? == [0.0] {
                    return Err(Error::ZeroPivot { op: super::NAME, row });
                }
                Self::Diagonal(run(values, Map::new(1.0 / Expr::from(diagonal)))?)
            }
            Preconditioner::Ilu0 => {
                let a = a.coalesce()?;
                let factors = run(values, Ilu0::new(&a)?)?;
                factors.slice(0, 0..1)?.to_bytes()?;
                Self::Factors(Csr::on(a.pattern(), &factors)?)
            }
        })
    }

    /// It times `x`, as an expression that holds until `x` changes.
    pub fn times(&self, script: &mut Script, x: &Tensor) -> Result<Expr> {
        match self {
            Self::Diagonal(inverse) => Ok(Expr::from(x) * inverse),
            _ => self.stored(script, x).map(Expr::from),
        }
    }

    /// The same, as a tensor.
    pub fn stored(&self, script: &mut Script, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Identity => Ok(x.clone()),
            Self::Diagonal(inverse) => {
                let [out] = like(x)?;
                script.set(&out, Expr::from(x) * inverse).map(|()| out)
            }
            Self::Factors(factors) => {
                let [half, out] = like(x)?;
                script
                    .0
                    .push(TriangularSolve::new(factors, Triangle::Lower, x)?.unit_diagonal(true), &half)?;
                script.0.push(TriangularSolve::new(factors, Triangle::Upper, &half)?, &out).map(|()| out)
            }
        }
    }
}
