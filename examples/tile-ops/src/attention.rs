//! Causal flash attention.

use kiln::kernel::*;

/// `softmax(q @ k.T / sqrt(dim)) @ v`, where each query sees the keys up to its own. All are [batch, heads, length, dim].
pub struct TileAttention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

cuts! { Cuts:
    cpu { rows: 128, depth: 128 } { rows: 192, depth: 128 }
    gpu { rows: 64, depth: 32 } { rows: 64, depth: 64 }
    hopper { rows: 128, depth: 64, stages: 3, warps: 8 }
}

impl Op for TileAttention {
    const NAME: &str = "tile_attention";
    const ERROR_FLOOR: f64 = 0.1;
    type Variant = Cuts;

    fields!(q, k, v);

    fn problem(&self) -> Result<Summary> {
        let (check, out) = (Check(Self::NAME), Output::like(&self.q));
        let [_, _, length, dim] = check.dims("q", &self.q, ["batch", "heads", "length", "dim"])?;
        check.float("q", &self.q)?;
        check.like("k", &self.k, &out).and(check.like("v", &self.v, &out))?;
        check.limit(dim, 128, || format!("a head of {dim}"))?;
        Ok(Summary::new(out, 2 * self.q.numel() * (length + 1)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, cuts: &Cuts, out: &Tensor) -> Result<()> {
        let (inputs, v) = (launch.maps(&self.q, &self.k)?, launch.map(&self.v)?);
        let (result, cut, dim) = (launch.map_mut(out)?, cuts.cut(launch)?, out.shape()[3]);
        let (scale, width) = ((dim as f32).sqrt().recip(), dim.next_multiple_of(32));
        launch!(launch, attention::launch, inputs, v, result, cut, scale, width, launch.elem(out)?);
        Ok(())
    }

    #[cfg(test)]
    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let built_in = kiln::ops::Attention::new(&self.q, &self.k, &self.v).causal(true);
        built_in.reference(&built_in.problem()?)
    }

    /// The weights are rounded to the inputs' type before they meet `v`.
    #[cfg(test)]
    fn extra_tolerance(summary: &Summary, _: &Cuts, largest: &dyn Fn(&str) -> f64) -> f64 {
        largest("v") * tests::rounding(summary.output().dtype)
    }
}

#[cube(launch, address_type = "dynamic")]
fn attention<E: Numeric>(
    inputs: &TensorMapInputs<E>,
    v: &TileMap<E>,
    out: &mut TileMapMut<E>,
    cut: &Cut,
    scale: f32,
    #[comptime] width: usize,
    #[define(E)] _elem: ElemType,
) {
    let features = cut.first(width, out.cols());
    for at in out.tiles(cut) {
        let q = inputs.lhs.load(at.rows, features);
        let mut row_max = Block::column(at.rows, f32::min_value());
        let mut denominator = Block::column(at.rows, 0.0f32);
        let mut sum = Block::zeros(at.rows, features);
        for keys in cut.steps(at.rows.end()) {
            let scores = q.dot(inputs.rhs.load(keys, features).transpose()) * scale;
            let is_seen = scores.col_indices().le(scores.row_indices());
            let scores = is_seen.select::<f32>(scores, minus_infinity());
            let new_max = row_max.maximum(scores.row_max());
            let (rescale, weights) = ((row_max - new_max).exp(), (scores - new_max).exp());
            denominator *= rescale;
            denominator += weights.row_sum();
            sum *= rescale;
            sum += weights.round_to::<E>().dot(v.load(keys, features));
            row_max = new_max;
        }
        out.store(at.rows, features, sum / denominator);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn rounding(dtype: DType) -> f64 {
        match dtype {
            DType::F16 => 2f64.powi(-11),
            DType::BF16 => 2f64.powi(-8),
            _ => 0.0,
        }
    }

    impl Listed for TileAttention {
        const MODERATE: &[&str] = &["q", "k"];

        fn from_args(args: &mut Args) -> Result<Self> {
            Ok(Self { q: args.tensor("q")?, k: args.tensor("k")?, v: args.tensor("v")? })
        }

        fn cases(dtype: DType) -> Vec<Case> {
            [[1, 2, 200, 64], [2, 1, 70, 128], [1, 1, 1, 1], [1, 3, 33, 20]]
                .map(|shape| case(dtype, shape))
                .into()
        }

        fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
            case(dtype, [draw.size(1..=2), draw.size(1..=3), draw.size(0..=150), draw.size(1..=128)])
        }
    }

    fn case(dtype: DType, shape: [usize; 4]) -> Case {
        Case::new()
            .filled("q", dtype, shape, Fill::Uniform(4.0))
            .random("k", dtype, shape)
            .random("v", dtype, shape)
    }

    kiln_check::tests!(TileAttention);

    /// Lavapipe has 32 KiB of shared memory, which these heads nearly fill.
    #[test]
    fn every_variant_fits_with_heads_of_128_in_f16() -> Result<()> {
        let linked = kiln::Backend::ALL.iter().filter(|backend| backend.is_linked());
        for (name, s) in
            kiln_check::present(linked.map(|&backend| (backend.name(), kiln::Session::open(backend))))
        {
            let device = s.context().device();
            if device.storage_type(DType::F16).is_err() {
                kiln_check::say(&format!("\nNOT RUN on {name}: it has no f16"));
                continue;
            }
            let ones = s.tensor(&[kiln::f16::ONE; 64 * 128], [1, 1, 64, 128])?;
            let op = TileAttention { q: ones.clone(), k: ones.clone(), v: ones };
            let variants =
                TileAttention::plans(&op.problem()?, device).into_iter().map(|plan| plan.variant.name());
            for variant in variants.filter(|variant| Cuts::is_proven(variant, device)) {
                let out = s.context().run(&op, None, Some(variant))?;
                assert_eq!(out.to_f64()?, [1.0; 64 * 128], "{variant} on {name}");
            }
        }
        Ok(())
    }
}
