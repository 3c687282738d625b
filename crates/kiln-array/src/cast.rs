//! Strided copies, with or without a change of float type.

use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, Output, Plan, Result, Tensor,
};
use kiln_tile::{elementwise::copy, spread::Spread};

/// A copy of `x`, as the same type or, for floats, as another.
///
/// The same type keeps every bit. A narrower one rounds to nearest even, overflows to infinity, and
/// keeps NaN.
#[derive(Clone, Debug)]
pub struct Cast {
    x: Tensor,
    dtype: DType,
}

impl Cast {
    /// A copy of `x` as `dtype`.
    pub fn new(x: &Tensor, dtype: DType) -> Self {
        Self { x: x.clone(), dtype }
    }
}

/// A checked [`Cast`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    from: DType,
    output: Output,
}

impl Op for Cast {
    const NAME: &str = "copy";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Problem> {
        let (from, to) = (self.x.dtype(), self.dtype);
        Check(Self::NAME).argument(from == to || from.is_float() && to.is_float(), || {
            format!("`x` cannot change from {from} to {to}: only floats change type")
        })?;
        Ok(Problem { from, output: Output::new(self.x.shape().to_vec(), to)? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(problem.output.numel(), device)
    }

    fn launch(&self, launch: &mut Launch, _: &Problem, spread: &Spread, out: &Tensor) -> Result<()> {
        copy(launch, *spread, &self.x, out)
    }

    fn cost(Problem { from, output }: &Problem) -> Cost {
        Cost { flops: 0, bytes: output.numel() * from.size() + output.bytes() }
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        self.x.to_f64()
    }
}

impl Listed for Cast {
    fn from_args(args: &mut Args) -> Result<Self> {
        let x = args.tensor("x")?;
        Ok(Self { dtype: args.optional_attr("dtype")?.unwrap_or(x.dtype()), x })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let specials = vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e6, -0.0, 1e-3];
        let convert = |to: &DType| {
            let values = Fill::Values(specials.clone());
            Case::new().filled("x", dtype, [6], values).attr("dtype", to.to_string())
        };
        let integers = [DType::I32, DType::I64]
            .map(|dtype| Case::new().filled("x", dtype, [3, 21], Fill::Below(1 << 31)));
        let long = Case::new().random("x", dtype, [7, 5003]);
        DType::FLOATS.iter().map(convert).chain(integers).chain([long]).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let case = Case::new().random("x", dtype, draw.shape(0..=5));
        case.attr("dtype", draw.pick(DType::FLOATS).to_string())
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            // The bandwidth that softmax and the norms are held against.
            return vec![Case::new().random("x", DType::F32, [16384, 4096]).attr("dtype", "f32")];
        }
        vec![Case::new().random("x", DType::F32, [4096, 2048]).attr("dtype", "bf16")]
    }
}
