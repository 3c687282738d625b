//! A residual connection and a layer norm, in one kernel.

use kiln::kernel::*;

/// The layer norm of `x + residual` along the last dimension, times `weight`, plus `bias`. The second result is that `sum`.
pub struct TileNorm {
    pub x: Tensor,
    pub residual: Tensor,
    pub weight: Tensor,
    pub bias: Tensor,
    pub eps: f32,
}

cuts! { Cuts: cpu { rows: 1 } { rows: 4 } gpu { rows: 4 } { rows: 1 } }

impl Op for TileNorm {
    const NAME: &str = "tile_norm";
    type Variant = Cuts;

    fields!(x, residual, weight, bias; eps);

    fn problem(&self) -> Result<Summary> {
        let (check, all, row) = (Check(Self::NAME), Output::like(&self.x), Output::row_of(&self.x));
        check.float("x", &self.x).and(check.like("residual", &self.residual, &all))?;
        check.like("weight", &self.weight, &row).and(check.like("bias", &self.bias, &row))?;
        Ok(Summary::new(all.clone(), 8 * all.numel()).and("sum", all))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, cuts: &Cuts, out: &Tensor) -> Result<()> {
        let (terms, affine) = (launch.maps(&self.x, &self.residual)?, launch.maps(&self.weight, &self.bias)?);
        let (y, sum) = (launch.map_mut(out)?, launch.map_mut(&launch.outputs()[1])?);
        launch!(launch, norm::launch, terms, affine, y, sum, cuts.cut(launch)?, self.eps, launch.elem(out)?);
        Ok(())
    }

    #[cfg(test)]
    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        tests::reference(self)
    }
}

#[cube(launch, address_type = "dynamic")]
fn norm<E: Numeric>(
    terms: &TensorMapInputs<E>,
    affine: &TensorMapInputs<E>,
    out: &mut TileMapMut<E>,
    sum: &mut TileMapMut<E>,
    cut: &Cut,
    eps: f32,
    #[define(E)] _elem: ElemType,
) {
    for at in out.tiles(cut) {
        let total = terms.lhs.load(at.rows, at.cols) + terms.rhs.load(at.rows, at.cols);
        sum.store(at.rows, at.cols, total);
        let (centered, variance) = total.row_moments();
        let scaled = centered * (variance + eps).rsqrt();
        out.store(at.rows, at.cols, scaled * affine.lhs.load_row(at.cols) + affine.rhs.load_row(at.cols));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn reference(op: &TileNorm) -> Result<Vec<f64>> {
        let (weight, bias) = (op.weight.to_f64()?, op.bias.to_f64()?);
        let terms = op.x.to_f64()?.into_iter().zip(op.residual.to_f64()?);
        let sums: Vec<_> = terms.map(|(x, residual)| DType::F32.round(x + residual)).collect();
        let mut values = sums.clone();
        for row in values.chunks_mut(weight.len().max(1)) {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / row.len() as f64;
            for (col, value) in row.iter_mut().enumerate() {
                *value = (*value - mean) / (variance + f64::from(op.eps)).sqrt() * weight[col] + bias[col];
            }
        }
        Ok([values, sums].concat())
    }

    impl Listed for TileNorm {
        /// Their squares must fit an `f32`.
        const MODERATE: &[&str] = &["x", "residual"];

        fn from_args(args: &mut Args) -> Result<Self> {
            let [x, residual, weight, bias] =
                ["x", "residual", "weight", "bias"].map(|name| args.tensor(name));
            Ok(Self { x: x?, residual: residual?, weight: weight?, bias: bias?, eps: args.attr("eps")? })
        }

        fn cases(dtype: DType) -> Vec<Case> {
            vec![
                case(dtype, &[1, 1]),
                case(dtype, &[2, 5, 768]),
                case(dtype, &[7, 1001]),
                case(dtype, &[0, 8]),
            ]
        }

        fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
            case(dtype, &[draw.size(0..=9), draw.width()])
        }
    }

    fn case(dtype: DType, shape: &[usize]) -> Case {
        let (case, row) = (Case::new().attr("eps", 1e-5), &shape[shape.len() - 1..]);
        let case = case.random("x", dtype, shape).random("residual", dtype, shape);
        case.random("weight", dtype, row).random("bias", dtype, row)
    }

    kiln_check::tests!(TileNorm);

    #[test]
    fn a_repeated_call_takes_its_own_eps() {
        let session = kiln::Session::auto().unwrap();
        let row = |values: [f32; 2]| session.tensor(&values, [2]).unwrap();
        for (eps, wanted) in [(3.0, 0.5), (15.0, 0.25)] {
            let [x, residual, weight, bias] = [[-1.0, 1.0], [0.0; 2], [1.0; 2], [0.0; 2]].map(row);
            let out = session.run(&TileNorm { x, residual, weight, bias, eps }).unwrap();
            assert!((out.to_f64().unwrap()[1] - wanted).abs() < 1e-6);
        }
    }
}
