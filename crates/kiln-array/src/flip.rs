//! A tensor in reverse order.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};

use crate::remap::{Rule, remap, sources};

/// `x`, of any type, with the order along some dimensions reversed. It is its own gradient.
#[derive(Clone, Debug)]
pub struct Flip {
    x: Tensor,
    dims: Vec<isize>,
    result: &'static str,
}

impl Flip {
    /// `x`, reversed along each of `dims`.
    pub fn new(x: &Tensor, dims: impl IntoIterator<Item = isize>) -> Self {
        Self { x: x.clone(), dims: dims.into_iter().collect(), result: Self::OUTPUT }
    }

    fn rules(&self) -> Result<Vec<(Rule, usize)>> {
        let (check, shape) = (Check(Self::NAME), if self.x.rank() == 0 { &[1] } else { self.x.shape() });
        let mut rules = vec![(Rule::Same, 0); shape.len()];
        for &dim in &self.dims {
            let before = std::mem::replace(&mut rules[check.dim(dim, shape)?].0, Rule::Reverse);
            check.argument(before == Rule::Same, || {
                format!("dimension {dim} is named twice in {:?}", self.dims)
            })?;
        }
        rules.truncate(self.x.rank());
        Ok(rules)
    }
}

impl Op for Flip {
    const NAME: &str = "flip";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Summary;
    type Variant = Steps;

    kiln_launch::inputs!(x);

    fn problem(&self) -> Result<Summary> {
        Ok(Summary::new(Output::like(&self.x), 0).named(self.result).options(self.rules()?))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        remap(launch, &self.x, out, &self.rules()?)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let x = self.x.to_f64()?;
        Ok(sources(&self.x, self.x.shape(), &self.rules()?)?.into_iter().map(|at| x[at]).collect())
    }
}

impl Listed for Flip {
    const ALIASES: &[&str] = &["flip_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let forward = Self::new(&args.tensor("x")?, crate::dims_from_args(args)?);
        Ok(match args.optional_alias(Self::ALIASES)? {
            Some(_) => Self { x: args.tensor("grad")?, result: "grad_x", ..forward },
            None => forward,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[4, 9, 35], &[0, 2]),
            case(dtype, &[3, 5, 2, 48], &[1]),
            case(dtype, &[5003], &[-1]),
            case(dtype, &[], &[0]),
            case(dtype, &[2, 0], &[0]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=4);
        case(dtype, &shape, &(0..shape.len() as isize).filter(|_| draw.flag()).collect::<Vec<_>>())
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        [0, 1].map(|dim| case(DType::F32, &[4096, 2048], &[dim])).into()
    }
}

fn case(dtype: DType, shape: &[usize], dims: &[isize]) -> Case {
    Case::new().random("x", dtype, shape).attr("dim", dims)
}
