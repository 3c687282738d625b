//! The RMS norm that a GEMM can apply to A as it reads it.
//!
//! The norm is a weight for each column and a scale for each row. Kernels apply the two apart, and
//! without a norm neither leaves any code.

use cubecl::{intrinsic, prelude::*};
use kiln_launch::{Tensor, View, ViewArg};
use kiln_tile::team::{self, Team};

use super::Operands;

/// An RMS norm, on the host.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Tensor,
    pub eps: f32,
}

/// The norm of A, if there is one.
#[derive(CubeType, CubeLaunch)]
pub struct Prologue<G: Numeric> {
    weight: ComptimeOption<View<G>>,
    pub eps: f32,
}

#[cube]
impl<G: Numeric> Prologue<G> {
    /// Whether there is a norm.
    pub fn is_normed(&self) -> comptime_type!(bool) {
        intrinsic!(|_| matches!(self.weight, ComptimeOptionExpand::Some(_)))
    }

    /// `values`, the elements of a row from `col` on, times their weights.
    pub fn weigh<N: Size>(&self, values: Vector<f32, N>, col: usize) -> Vector<f32, N> {
        let mut result = values;
        #[comptime]
        if let ComptimeOption::Some(weight) = &self.weight {
            result *= weight.load::<N>(weight.start(0usize), col);
        }
        result
    }

    /// The scale of the row of `lhs` that begins at `start`. The whole team must call it.
    pub fn scale<E: Numeric, N: Size>(&self, lhs: &View<E>, start: usize, #[comptime] team: Team) -> f32 {
        let mut scale = 1.0f32;
        #[comptime]
        if let ComptimeOption::Some(_weight) = &self.weight {
            scale = team::inverse_rms::<E, N>(lhs, start, self.eps, team);
        }
        scale
    }
}

impl Operands {
    /// The launch argument of the prologue. `view` makes the argument of its weight.
    pub(super) fn prologue<G: Numeric>(&self, view: impl Fn(&Tensor) -> ViewArg) -> PrologueLaunch<G> {
        let norm = self.norm.as_ref();
        PrologueLaunch::new(norm.map(|norm| view(&norm.weight)).into(), norm.map_or(0.0, |norm| norm.eps))
    }
}
