//! Tensors side by side.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};
use kiln_tile::expr::NUMBERED;

use crate::Cast;

/// From 1 to 32 tensors of one type, one after another along `dim`. They are copied exactly, and may be empty.
#[derive(Clone, Debug)]
pub struct Concat {
    parts: Vec<Tensor>,
    dim: isize,
}

impl Concat {
    /// `parts`, whose other dimensions are equal.
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a Tensor>, dim: isize) -> Self {
        Self { parts: parts.into_iter().cloned().collect(), dim }
    }
}

impl Op for Concat {
    const NAME: &str = "concat";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        NUMBERED.into_iter().zip(&self.parts).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.argument(!self.parts.is_empty(), || "it needs at least one tensor".into())?;
        check
            .limit(self.parts.len(), NUMBERED.len(), || format!("a list of {} tensors", self.parts.len()))?;
        let (mut output, mut total) = (Output::like(&self.parts[0]), 0);
        let dim = check.dim(self.dim, &output.shape)?;
        for (name, part) in self.inputs() {
            output.shape[dim] = part.shape().get(dim).copied().unwrap_or(0);
            check.like(name, part, &output)?;
            total += output.shape[dim];
        }
        output.shape[dim] = total;
        Ok(Summary::new(Output::new(output.shape, output.dtype)?, 0).options(self.dim))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (dim, mut start) = (Check(Self::NAME).dim(self.dim, out.shape())?, 0);
        for part in &self.parts {
            launch.run(
                &Cast::new(part, part.dtype()),
                &[&out.slice(self.dim, start..start + part.shape()[dim])?],
            )?;
            start += part.shape()[dim];
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let shape = self.parts[0].shape();
        let outer: usize = shape[..Check(Self::NAME).dim(self.dim, shape)?].iter().product();
        let parts = self.parts.iter().map(Tensor::to_f64).collect::<Result<Vec<_>>>()?;
        let slice = |at: usize| {
            parts.iter().flat_map(move |part| &part[at * part.len() / outer..(at + 1) * part.len() / outer])
        };
        Ok((0..outer).flat_map(slice).copied().collect())
    }
}

impl Listed for Concat {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            parts: NUMBERED.iter().map_while(|name| args.optional_tensor(name)).collect(),
            dim: args.attr("dim")?,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![case(dtype, &[3, 0, 40], 1, &[2, 0, 5]), case(DType::I64, &[4, 0], 1, &[33, 64])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=2);
        case(dtype, &shape, draw.size(0..=shape.len() - 1), &[draw.size(1..=9), draw.size(0..=9)])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[4096, 0], 1, &[1024, 1024])]
    }
}

fn case(dtype: DType, shape: &[usize], dim: usize, lengths: &[usize]) -> Case {
    let part = |case: Case, (name, &len)| {
        case.filled(
            name,
            dtype,
            [&shape[..dim], &[len], &shape[dim + 1..]].concat(),
            kiln_launch::Fill::Uniform(99.0),
        )
    };
    NUMBERED.into_iter().zip(lengths).fold(Case::new().attr("dim", dim), part)
}
