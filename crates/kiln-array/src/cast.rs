//! Strided copies, with or without a change of type.

use kiln_launch::{
    Args, Case, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, OpLaunch, Output, Plan, Result, Tensor,
};
use kiln_tile::{elementwise::copy, spread::Spread};

use crate::Map;

/// A copy of `x`, as any type.
///
/// The same type keeps every bit. A narrower float rounds to nearest even, overflows to infinity, and
/// keeps NaN; f64 goes to a half type through f32. Other conversions are those of [`Map::dtype`].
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

    /// Within another operator: `x` if it is row-major and of `dtype`, and else such a copy in a temporary.
    pub fn dense(launch: &mut Launch, x: &Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype() == dtype && x.layout().is_contiguous() {
            Ok(x.clone())
        } else {
            launch.run(&Self::new(x, dtype), &[])
        }
    }

    /// Within another operator: copies `x` into `out`, as its type.
    pub fn store(launch: &mut Launch, x: &Tensor, out: &Tensor) -> Result<()> {
        launch.run(&Self::new(x, out.dtype()), &[out]).map(drop)
    }

    /// Whether every device converts in the same way.
    fn is_plain(&self) -> bool {
        self.dtype == self.x.dtype()
            || self.dtype.is_float()
            || !self.x.dtype().is_float() && self.dtype != DType::Bool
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
        Ok(Problem { from, output: Output::new(self.x.shape().to_vec(), to)? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(problem.output.numel(), device)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Problem, spread: &Spread, out: &Tensor) -> Result<()> {
        match self.is_plain() {
            true => copy(launch, *spread, &self.x, out),
            false => launch.run(&Map::like(&self.x, out), &[out]).map(drop),
        }
    }

    fn cost(Problem { from, output }: &Problem) -> Cost {
        Cost { flops: 0, bytes: output.numel() * from.size() + output.bytes() }
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        let (least, most) = self.dtype.range().into_inner();
        let convert = |value: f64| match self.dtype {
            DType::Bool => f64::from(value != 0.0),
            _ if self.dtype.is_float() => value,
            _ if value.is_nan() => 0.0,
            _ if self.x.dtype().is_float() => value.trunc().clamp(least as f64, most as f64),
            _ => self.dtype.wrap(value as i64) as f64,
        };
        Ok(self.x.to_f64()?.into_iter().map(convert).collect())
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
        let others = [DType::F64, DType::I8, DType::I32, DType::I64, DType::U8, DType::U32, DType::Bool];
        let there = others.iter().map(convert);
        let back = others.into_iter().map(|from| {
            Case::new().filled("x", from, [37], Fill::Uniform(100.0)).attr("dtype", dtype.to_string())
        });
        let cut = Case::new().filled("x", dtype, [37], Fill::Uniform(100.0)).attr("dtype", "i64");
        let between = |(from, to): (DType, &DType)| {
            Case::new().filled("x", from, [37], Fill::Uniform(4e9)).attr("dtype", to.to_string())
        };
        let wrapped = [DType::I8, DType::I32, DType::I64, DType::U8, DType::U32]
            .into_iter()
            .filter(|_| dtype == DType::F32);
        let wrapped = wrapped.flat_map(|from| {
            [DType::F32, DType::I32, DType::I64, DType::U8, DType::U32].iter().map(move |to| (from, to))
        });
        DType::FLOATS
            .iter()
            .map(convert)
            .chain(there)
            .chain(back)
            .chain(integers)
            .chain(wrapped.map(between))
            .chain([cut, long])
            .collect()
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
