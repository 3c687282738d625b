//! The RMS norm that a GEMM can apply to A as it reads it.
//!
//! The norm is a weight for each column and a scale for each row. Kernels apply the two apart, and
//! without a norm neither leaves any code.

use cubecl::prelude::*;
use kiln_launch::{Tensor, View, ViewArg};
use kiln_tile::{
    math::inverse_root_mean,
    sum::{RESCALE, Sum, rescaling},
    team::{self, Team},
};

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
    eps: f32,
}

#[cube]
impl<G: Numeric> Prologue<G> {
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

    /// Adds the square of one more element of a row to `squares`, whose lanes are in each unit that [`rescaling`] may
    /// ask for.
    pub fn measure(&self, squares: &mut Sum<f32, Const<4>>, value: f32) {
        #[comptime]
        if let ComptimeOption::Some(_weight) = &self.weight {
            let mut scaled = Vector::<f32, Const<4>>::new(value);
            scaled.insert(1usize, value * RESCALE);
            scaled.insert(2usize, value * comptime!(RESCALE.recip()));
            squares.add_product(scaled, scaled);
        }
    }

    /// The scale of a row of `len` elements that have been measured.
    pub fn scale_of(&self, squares: &Sum<f32, Const<4>>, len: usize) -> f32 {
        let mut scale = 1.0f32;
        #[comptime]
        if let ComptimeOption::Some(_weight) = &self.weight {
            let acc = squares.value();
            let unit = rescaling(0.0f32, acc.extract(0usize) / f32::cast_from(max(len, 1usize)), self.eps);
            let rescaled = select(unit > 1.0f32, acc.extract(1usize), acc.extract(2usize));
            let sum = select(unit == 1.0f32, acc.extract(0usize), rescaled);
            scale = unit * inverse_root_mean(sum, len, self.eps * unit * unit);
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
