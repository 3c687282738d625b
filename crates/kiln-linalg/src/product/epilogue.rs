//! What happens to a finished sum on its way to memory.

use cubecl::prelude::*;
use kiln_launch::{Result, Tensor, View, ViewArg};
use kiln_tile::activation::{Activation, activate};

use super::Operands;

/// The result of a product, with the steps that are fused into its stores.
#[derive(CubeType, CubeLaunch)]
pub struct Epilogue<E: Numeric, B: Numeric> {
    bias: ComptimeOption<View<B>>,
    residual: ComptimeOption<View<E>>,
    #[cube(comptime)]
    activation: Activation,
    /// Two if the product is gated, else one.
    #[cube(comptime)]
    pub parts: usize,
}

#[cube]
impl<E: Numeric, B: Numeric> Epilogue<E, B> {
    /// Finishes the sums from `col` on of row number `row`, and writes them to `out`. `first` and
    /// `last` are the sums of the first and the last part, which may be the same.
    pub fn store<N: Size>(
        &self,
        out: &mut View<E>,
        row: usize,
        col: usize,
        first: Vector<f32, N>,
        last: Vector<f32, N>,
    ) {
        out.store::<f32, N>(out.start(row), col, self.finish::<N>(row, col, first, last));
    }

    /// What [`store`](Self::store) writes.
    pub fn finish<N: Size>(
        &self,
        row: usize,
        col: usize,
        first: Vector<f32, N>,
        last: Vector<f32, N>,
    ) -> Vector<f32, N> {
        let mut value = activate::<N>(self.biased::<N>(first, 0usize, col), self.activation);
        if comptime!(self.parts > 1) {
            value *= self.biased::<N>(last, 1usize, col);
        }
        #[comptime]
        if let ComptimeOption::Some(residual) = &self.residual {
            value += residual.load::<N>(residual.start(row), col);
        }
        value
    }

    fn biased<N: Size>(&self, sums: Vector<f32, N>, part: usize, col: usize) -> Vector<f32, N> {
        let mut value = sums;
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias {
            value += bias.load::<N>(bias.start(part), col);
        }
        value
    }
}

impl Operands {
    /// The launch argument of the epilogue. `view` makes the argument of each of its tensors.
    pub(super) fn epilogue<E: Numeric, B: Numeric>(
        &self,
        view: impl Fn(&Tensor) -> ViewArg,
    ) -> Result<EpilogueLaunch<E, B>> {
        let residual = self.residual.as_ref().map(|residual| residual.broadcast_to(self.result_shape()));
        let (bias, residual) = (self.bias.as_ref().map(&view), residual.transpose()?.as_ref().map(view));
        Ok(EpilogueLaunch::new(bias.into(), residual.into(), self.activation, self.parts))
    }
}
