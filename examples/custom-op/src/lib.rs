//! An operator with a kernel by hand and a host struct, for every backend: the Gaussian similarity of each row of `a` to each row of `b`.

#![forbid(unsafe_code)]

use kiln::kernel::{parts::registers::zeros, *};

/// A team takes this many rows of `a`, rows of `b` and features at a time.
const SIDE: usize = 32;

/// Kernels see this struct as `MetricLent`, with the same fields.
#[derive(Clone, Debug, Lend)]
pub struct Metric {
    pub gamma: f32,
    /// One for each feature.
    pub weights: Vec<f32>,
}

/// `out[i][j] = exp(-gamma * sum(weights * (a[i] - b[j])^2))`.
pub struct CustomOp {
    a: Tensor,
    b: Tensor,
    metric: Metric,
    lent: Lent<Metric>,
}

impl CustomOp {
    pub fn new(a: &Tensor, b: &Tensor, metric: Metric) -> Result<Self> {
        Ok(Self { a: a.clone(), b: b.clone(), lent: a.context().lend(metric.clone())?, metric })
    }
}

impl Op for CustomOp {
    const NAME: &str = "custom_op";
    type Problem = Summary;
    type Variant = Tiling;

    inputs!(a, b);

    fn problem(&self) -> Result<Summary> {
        let (check, features) = (Check(Self::NAME), self.metric.weights.len());
        check.float("a", &self.a)?;
        check.dtype("b", &self.b, &[self.a.dtype()])?;
        let [m, _] = check.dims("a", &self.a, ["rows", "features"])?;
        let [n, _] = check.dims("b", &self.b, ["rows", "features"])?;
        check.has_shape("a", &self.a, &[m, features])?;
        check.has_shape("b", &self.b, &[n, features])?;
        let output = Output::new(vec![m, n], self.a.dtype())?;
        Ok(Summary::new(output.clone(), output.numel().saturating_mul(4 * features)))
    }

    fn plans(summary: &Summary, device: &Device) -> Vec<Plan<Tiling>> {
        Tiling::plans(summary.output().shape.iter().map(|len| len.div_ceil(SIDE)).product(), device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        _: &Summary,
        &Tiling(team): &Tiling,
        out: &Tensor,
    ) -> Result<()> {
        let map = |tensor: &Tensor| TensorMapBuilder::matrices(tensor, [SIDE, SIDE]).build(launch);
        let inputs = TensorMapInputsLaunch::new(map(&self.a)?, map(&self.b.transpose(0, 1)?)?);
        let result = TensorMapBuilder::matrices(out, [SIDE, SIDE]).build_mut(launch)?;
        launch!(launch, kernel::launch, inputs, launch.lent(&self.lent)?, result, team, launch.elem(out)?);
        Ok(())
    }

    fn reference(&self, summary: &Summary) -> Result<Vec<f64>> {
        let (output, features) = (summary.output(), self.metric.weights.len());
        let (a, b, n) = (self.a.to_f64()?, self.b.to_f64()?, output.shape[1]);
        let similarity = |at: usize| {
            let gap = |k: usize| a[at / n * features + k] - b[at % n * features + k];
            let distance: f64 =
                (0..features).map(|k| f64::from(self.metric.weights[k]) * gap(k).powi(2)).sum();
            (-f64::from(self.metric.gamma) * distance).exp()
        };
        Ok((0..output.numel()).map(similarity).collect())
    }
}

/// A team (a CPU's core, or a GPU's cube) takes a tile of the result, and each member some of its vectors.
/// Loads give zeros past the edges and the store drops what lies there, so no index needs a test.
#[cube(launch, address_type = "dynamic")]
fn kernel<E: Numeric>(
    inputs: &TensorMapInputs<E, E>,
    metric: &MetricRef,
    out: &mut TileMapMut<E>,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let size!(N) = comptime!(if team == Team::Core { SIDE } else { 4 });
    let (mut a, mut b) = (Tile::<E>::new(&inputs.lhs, team), Tile::<E>::new(&inputs.rhs, team));
    let mut result = Tile::<E>::new(&*out, team);
    let across = out.cols().div_ceil(SIDE);
    let tasks = team::rows(out.rows().div_ceil(SIDE) * across, team);
    let own = team::columns::<N>(SIDE * SIDE, team);
    let count = team::share_of::<N>(SIDE * SIDE, team);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (top, left) = (task / across * SIDE, task % across * SIDE);
        let mut sums = zeros::<N>(count);
        for first in range_stepped(0, metric.weights.len(), SIDE) {
            a.load(&inputs.lhs, inputs.lhs.matrix(0usize, top, first));
            b.load(&inputs.rhs, inputs.rhs.matrix(0usize, first, left));
            for k in 0..min(SIDE, metric.weights.len() - first) {
                let weight = Vector::new(metric.weights[first + k]);
                for index in 0..count {
                    let at = own.start + index * own.step;
                    let gap = Vector::new(a.get::<f32>(at / SIDE, k)) - b.vector::<f32, N>(k, at % SIDE);
                    sums[index] = fma(gap * weight, gap, sums[index]);
                }
            }
        }
        for index in 0..count {
            let at = own.start + index * own.step;
            result.set_vector::<f32, N>(
                at / SIDE,
                at % SIDE,
                (sums[index] * Vector::new(-metric.gamma)).exp(),
            );
        }
        let corner = out.matrix(0usize, top, left);
        result.store(out, corner);
    }
}

impl Listed for CustomOp {
    fn from_args(args: &mut Args) -> Result<Self> {
        let metric = Metric { gamma: args.attr("gamma")?, weights: args.tensor("weights")?.to_vec()? };
        Self::new(&args.tensor("a")?, &args.tensor("b")?, metric)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![case(dtype, 1, 1, 0), case(dtype, 70, 96, 100)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, draw.width(), draw.width(), draw.width())
    }
}

fn case(dtype: DType, m: usize, n: usize, features: usize) -> Case {
    let case = Case::new().random("a", dtype, [m, features]).random("b", dtype, [n, features]);
    case.filled("weights", DType::F32, [features], Fill::Below(3)).attr("gamma", 0.03)
}

#[cfg(test)]
kiln_check::tests!(CustomOp);
