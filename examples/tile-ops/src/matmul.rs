//! A matmul, and GEGLU: two of them with the activation fused in.

use kiln::kernel::*;

/// `x @ w`, where `x` is [m, k] and `w` is [k, n]. If `w` is [2, k, n], it is `gelu(x @ w[0]) * (x @ w[1])`.
pub struct TileMatmul {
    pub x: Tensor,
    pub w: Tensor,
}

cuts! { Cuts:
    cpu { rows: 396, cols: 512, depth: 128 } { rows: 192, cols: 256, depth: 128 }
    gpu { rows: 128, cols: 64, depth: 32, stages: 3, warps_across: 2 } { rows: 64, cols: 32, depth: 32 }
    hopper { rows: 128, cols: 128, depth: 64, stages: 3, warps: 8 }
}

impl Op for TileMatmul {
    const NAME: &str = "tile_matmul";
    const ERROR_FLOOR: f64 = 0.1;
    type Variant = Cuts;

    fields!(x, w);

    fn problem(&self) -> Result<Summary> {
        let (check, n) = (Check(Self::NAME), Output::row_of(&self.w).numel());
        let [m, k] = check.dims("x", &self.x, ["m", "k"])?;
        let shape = [2, k, n][usize::from(self.w.rank() < 3)..].to_vec();
        check.float("x", &self.x).and(check.like("w", &self.w, &Output::new(shape, self.x.dtype())?))?;
        Ok(Summary::new(Output::new(vec![m, n], self.x.dtype())?, 2 * m * self.w.numel()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, cuts: &Cuts, out: &Tensor) -> Result<()> {
        let (maps, result, gated) = (launch.maps(&self.x, &self.w)?, launch.map_mut(out)?, self.w.rank() > 2);
        launch!(launch, matmul::launch, maps, result, cuts.cut(launch)?, gated, launch.elem(out)?);
        Ok(())
    }

    #[cfg(test)]
    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        tests::reference(self)
    }
}

#[cube(launch, address_type = "dynamic")]
fn matmul<E: Numeric>(
    inputs: &TensorMapInputs<E>,
    out: &mut TileMapMut<E>,
    cut: &Cut,
    #[comptime] gated: bool,
    #[define(E)] _elem: ElemType,
) {
    for at in out.tiles(cut) {
        let (mut sum, mut up) = (Block::zeros(at.rows, at.cols), Block::zeros(at.rows, at.cols));
        for k in cut.steps(inputs.lhs.cols()) {
            let x = inputs.lhs.load(at.rows, k);
            sum += x.dot(inputs.rhs.load(k, at.cols));
            if gated {
                up += x.dot(inputs.rhs.load_from(1usize, k, at.cols));
            }
        }
        out.store(at.rows, at.cols, if gated { sum.gelu() * up } else { sum });
    }
}

#[cfg(test)]
mod tests {
    use kiln::ops::Activation;

    use super::*;

    pub fn reference(op: &TileMatmul) -> Result<Vec<f64>> {
        let (x, w) = (op.x.to_f64()?, op.w.to_f64()?);
        let (m, k, n) = (op.x.shape()[0], op.x.shape()[1], Output::row_of(&op.w).numel());
        let product = |part: usize, at: usize| -> f64 {
            (0..k).map(|inner| x[at / n * k + inner] * w[(part * k + inner) * n + at % n]).sum()
        };
        let gated = |at| Activation::Gelu.reference(product(0, at)) * product(1, at);
        Ok((0..m * n).map(|at| if op.w.rank() > 2 { gated(at) } else { product(0, at) }).collect())
    }

    impl Listed for TileMatmul {
        /// GELU would magnify the rounding of large sums that cancel.
        const MODERATE: &[&str] = &["x", "w"];

        fn from_args(args: &mut Args) -> Result<Self> {
            Ok(Self { x: args.tensor("x")?, w: args.tensor("w")? })
        }

        fn cases(dtype: DType) -> Vec<Case> {
            let shapes =
                [([1, 0, 1], false), ([140, 136, 72], false), ([70, 200, 136], true), ([403, 131, 70], true)];
            shapes.map(|(lens, gated)| case(dtype, lens, gated)).into()
        }

        fn long_cases() -> Vec<Case> {
            vec![case(DType::F32, [2, 200_003, 3], false).constant(&["x", "w"])]
        }

        fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
            case(dtype, [draw.size(0..=150), draw.width(), draw.size(0..=150)], draw.flag())
        }
    }

    fn case(dtype: DType, [m, k, n]: [usize; 3], gated: bool) -> Case {
        Case::new().random("x", dtype, [m, k]).random("w", dtype, &[2, k, n][usize::from(!gated)..])
    }

    kiln_check::tests!(TileMatmul);
}
