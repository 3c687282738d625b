//! Elements picked by index.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, IndexFault, Layout, Listed, Op, OpLaunch, Output, Result,
    Steps, Summary, Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    elementwise::{merge_rows, piece, pieces, row_count},
    spread::Spread,
};

/// For each element of `index`, that of `x` at the same place but for `dim`, where the index says.
///
/// `x` has any type and is copied exactly. `index` is i32, i64 or u32, of the same rank, and elsewhere no longer. An
/// index that is negative or past the end touches no other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct Gather {
    x: Tensor,
    dim: isize,
    index: Tensor,
}

impl Gather {
    /// The elements `index` of `x` along `dim`.
    pub fn new(x: &Tensor, dim: isize, index: &Tensor) -> Self {
        Self { x: x.clone(), dim, index: index.clone() }
    }

    fn operands(&self) -> Result<[Tensor; 2]> {
        Ok([at_least_1d(&self.x)?, at_least_1d(&self.index)?])
    }
}

/// As in PyTorch, a tensor of rank 0 is indexed as one element in a line.
pub(crate) fn at_least_1d(tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 0 { tensor.unsqueeze(0) } else { Ok(tensor.clone()) }
}

/// Checks an index with the rank of `x`, and gives the dimension that it selects from.
pub(crate) fn check_index(check: Check, x: &Tensor, dim: isize, index: &Tensor) -> Result<usize> {
    let dim = check.dim(dim, x.shape())?;
    check.index("index", index)?;
    let fits = |at: usize| at == dim || index.shape()[at] <= x.shape()[at];
    check.shape(index.rank() == x.rank() && (0..x.rank()).all(fits), || {
        format!(
            "`index` has shape {:?}, which does not fit in shape {:?} beside dimension {dim}",
            index.shape(),
            x.shape()
        )
    })?;
    Ok(dim)
}

/// For each element of `index` in turn, the row-major position in `x` that it names.
pub(crate) fn targets(x: &Tensor, dim: usize, index: &Tensor) -> Result<Vec<usize>> {
    let mut strides = Layout::contiguous(x.shape())?.strides().to_vec();
    let stride = std::mem::take(&mut strides[dim]);
    let lines = Layout::new(index.shape(), &strides, 0)?.positions();
    Ok(lines.zip(index.to_f64()?).map(|(line, at)| line + at as usize * stride).collect())
}

impl Op for Gather {
    const NAME: &str = "gather";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("index", &self.index)]
    }

    fn problem(&self) -> Result<Summary> {
        let [x, index] = self.operands()?;
        check_index(Check(Self::NAME), &x, self.dim, &index)?;
        Ok(Summary::new(Output { dtype: self.x.dtype(), ..Output::like(&self.index) }, 0).options(self.dim))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let ([x, index], out) = (self.operands()?, at_least_1d(out)?);
        let (dim, layout) = (Check(Self::NAME).dim(self.dim, x.shape())?, x.layout());
        let fault = launch.index_fault("index", layout.shape()[dim])?;
        // Index 0 stands in for every index; the kernel adds `index * stride`.
        let mut strides = layout.strides().to_vec();
        let stride = std::mem::take(&mut strides[dim]);
        let first = x.as_strided(index.shape(), strides, layout.offset())?;
        let [first, index, out] = merge_rows([&first, &index, &out], 0)?;
        let spread = Spread::tasks(launch, out.numel(), out.numel(), 1)?;
        let elems = [launch.elem(&out)?, launch.elem(&index)?];
        // SAFETY: the views have one shape, and `fault` keeps every index below the length of `dim`.
        unsafe {
            launch!(
                launch,
                gather_kernel::launch_unchecked,
                launch.rows(&first).also_shifted_by(stride),
                launch.rows(&index),
                launch.rows_mut(&out)?,
                fault,
                row_count(&out),
                stride,
                spread,
                elems
            );
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let [x, index] = self.operands()?;
        let (values, dim) = (x.to_f64()?, Check(Self::NAME).dim(self.dim, x.shape())?);
        Ok(targets(&x, dim, &index)?.into_iter().map(|at| values[at]).collect())
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn gather_kernel<E: Numeric, I: Numeric>(
    first: &View<E>,
    index: &View<I>,
    out: &mut ViewMut<E>,
    fault: &mut IndexFault,
    rows: usize,
    stride: usize,
    #[comptime] spread: Spread,
    #[define(E, I)] _elems: [ElemType; 2],
) {
    let items = pieces::<Const<1>>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<Const<1>>(item, out.len, spread);
        let (from, indices, to) = (first.start(piece.row), index.start(piece.row), out.start(piece.row));
        for col in piece.start..piece.end {
            let chosen = fault.checked::<I>(index.get::<I>(indices, col), piece.row * out.len + col);
            out.set::<E>(to, col, first.get::<E>(from + chosen * stride, col));
        }
    }
}

impl Listed for Gather {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")?, index: args.tensor("index")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[7, 40], 1, DType::I32, &[7, 3000]),
            case(dtype, &[9, 40], 0, DType::I64, &[3, 20]),
            case(dtype, &[3], 0, DType::I32, &[0]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        let index: Vec<_> = shape.iter().map(|&len| draw.size(1..=len)).collect();
        case(dtype, &shape, draw.size(0..=shape.len() - 1), DType::I32, &index)
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[2048, 2048], 1, DType::I64, &[2048, 2048])]
    }
}

pub(crate) fn case(dtype: DType, shape: &[usize], dim: usize, index: DType, count: &[usize]) -> Case {
    Case::new().random("x", dtype, shape).attr("dim", dim).filled(
        "index",
        index,
        count,
        Fill::Below(*shape.get(dim).unwrap_or(&1)),
    )
}
