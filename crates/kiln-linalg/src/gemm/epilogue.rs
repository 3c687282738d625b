//! What happens to a finished sum on its way to memory.

use cubecl::prelude::*;
use kiln_launch::{Check, DType, Launch, Result, Tensor, View, ViewMut};
use kiln_tile::{
    activation::{Activation, activate},
    expr::{Formula, Fused},
};

use super::{
    Operands,
    routing::{Routing, routing},
};

/// The result of a GEMM, with the steps that are fused into its stores.
#[derive(CubeType, CubeLaunch)]
pub struct Epilogue<E: Numeric, B: Numeric> {
    pub routing: Routing,
    /// What each slot's accumulators are multiplied by first.
    scales: ComptimeOption<View<f32>>,
    bias: ComptimeOption<View<B>>,
    residual: ComptimeOption<View<E>>,
    then: ComptimeOption<Fused>,
    #[cube(comptime)]
    activation: Activation,
    /// Two if the GEMM is gated, else one.
    #[cube(comptime)]
    pub parts: usize,
}

#[cube]
impl<E: Numeric, B: Numeric> Epilogue<E, B> {
    /// Finishes the accumulators from `col` on of a [slot](Routing), and writes them to `out`. `first` and
    /// `last` are the accumulators of the first and the last part, which may be the same.
    pub fn store<N: Size>(
        &self,
        out: &mut ViewMut<E>,
        slot: usize,
        col: usize,
        first: Vector<f32, N>,
        last: Vector<f32, N>,
    ) {
        out.store::<f32, N>(out.start(self.routing.row(slot)), col, self.finish::<N>(slot, col, first, last));
    }

    /// What [`store`](Self::store) writes.
    pub fn finish<N: Size>(
        &self,
        slot: usize,
        col: usize,
        first: Vector<f32, N>,
        last: Vector<f32, N>,
    ) -> Vector<f32, N> {
        let row = self.routing.row(slot);
        let mut value = activate::<N>(self.biased::<N>(first, 0usize, slot, col), self.activation);
        if comptime!(self.parts > 1) {
            value *= self.biased::<N>(last, 1usize, slot, col);
        }
        #[comptime]
        if let ComptimeOption::Some(residual) = &self.residual {
            value += residual.load::<N>(residual.start(row), col);
        }
        #[comptime]
        if let ComptimeOption::Some(then) = &self.then {
            value = then.value::<f32, N>(&then.starts(row), col, value);
        }
        value
    }

    fn biased<N: Size>(&self, acc: Vector<f32, N>, part: usize, slot: usize, col: usize) -> Vector<f32, N> {
        let mut value = acc;
        #[comptime]
        if let ComptimeOption::Some(scales) = &self.scales {
            value *= Vector::new(scales.get::<f32>(scales.start(0usize), slot));
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = &self.bias {
            value += bias.load::<N>(bias.start(self.routing.expert_of(slot) * self.parts + part), col);
        }
        value
    }
}

/// Checks the expression that follows a GEMM whose result has `shape` and `dtype`.
pub(crate) fn check_then(check: Check, then: &Formula, shape: &[usize], dtype: DType) -> Result<()> {
    check.argument(DType::FLOATS.contains(&dtype), || format!("a product of {dtype} takes no expression"))?;
    then.check_leaves(check, true, false)?;
    then.check(check, DType::F32)?;
    check.argument(!then.divides_integers(DType::F32), || {
        "an epilogue cannot divide integers; use `Map`".into()
    })?;
    then.inputs().try_for_each(|(name, tensor)| {
        check.argument(tensor.dtype() != DType::F64, || {
            format!("`{name}` is f64, but an epilogue is computed in f32")
        })?;
        check.broadcast(name, tensor, shape).map(drop)
    })
}

impl Operands {
    /// The launch argument of the epilogue, for a kernel that stores vectors of `lanes`.
    pub(super) fn epilogue<E: Numeric, B: Numeric>(
        &self,
        launch: &Launch,
        lanes: usize,
    ) -> Result<EpilogueLaunch<E, B>> {
        let (shape, view) = (self.result_shape(), |tensor: &Tensor| launch.rows_of(tensor, lanes));
        let residual = self.residual.as_ref().map(|residual| residual.broadcast_to(&shape));
        let (bias, residual) = (self.bias.as_ref().map(view), residual.transpose()?.as_ref().map(view));
        let then =
            self.then.as_ref().map(|then| then.epilogue(&shape, |tensor| launch.any_rows_of(&tensor, lanes)));
        Ok(EpilogueLaunch::new(
            routing(launch, self.choice.as_ref()),
            self.scales.as_ref().map(|scales| launch.rows_of(scales, 1)).into(),
            bias.into(),
            residual.into(),
            then.transpose()?.into(),
            self.activation,
            self.parts,
        ))
    }
}
