//! Slices picked by index.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, IndexFault, Listed, Op, OpLaunch, Output, Plan,
    Result, Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    elementwise::{copy_piece, merge_rows, piece, pieces, row_count},
    spread::Spread,
};

/// The slices of `x` along `dim` that `index` names, in its order.
///
/// `x` has any type and is copied exactly. `index` is a list of i32, i64 or u32. An index that is
/// negative or past the end touches no other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct IndexSelect {
    x: Tensor,
    dim: isize,
    index: Tensor,
}

impl IndexSelect {
    /// The slices `index` of `x` along `dim`.
    pub fn new(x: &Tensor, dim: isize, index: &Tensor) -> Self {
        Self { x: x.clone(), dim, index: index.clone() }
    }
}

/// A checked [`IndexSelect`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    dim: usize,
    output: Output,
}

impl Op for IndexSelect {
    const NAME: &str = "index_select";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("index", &self.index)]
    }

    fn problem(&self) -> Result<Problem> {
        let check = Check(Self::NAME);
        let dim = check.dim(self.dim, self.x.shape())?;
        check.index("index", &self.index)?;
        if self.index.rank() > 0 {
            check.dims("index", &self.index, ["count"])?;
        }
        let mut shape = self.x.shape().to_vec();
        shape[dim] = self.index.numel();
        Ok(Problem { dim, output: Output::new(shape, self.x.dtype())? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(problem.output.numel(), device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        spread: &Spread,
        out: &Tensor,
    ) -> Result<()> {
        let dim = problem.dim;
        let fault = launch.index_fault("index", self.x.shape()[dim])?;
        let stride = self.x.layout().strides()[dim];
        // Slice 0 stands in for every slice; the kernel adds `index * stride`.
        let first = self.x.slice(dim as isize, 0..1)?.broadcast_to(out.shape())?;
        let [first, out] = [&first, out].map(|tensor| tensor.transpose(0, dim as isize));
        let (first, out) = (first?, out?);
        let [first, out] = merge_rows([&first, &out], 1)?;
        // SAFETY: `first` and `out` have one shape, `index` has an element for each of their
        // slices, and `fault` keeps every index below the length of `dim`.
        unsafe {
            launch!(
                launch,
                select_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&first).also_shifted_by(stride),
                launch.rows(&self.index).scalar(),
                launch.rows_mut(&out)?,
                fault,
                row_count(&out),
                stride,
                *spread,
                [launch.elem(&out)?, launch.elem(&self.index)?],
            );
        }
        Ok(())
    }

    fn cost(problem: &Problem) -> Cost {
        Cost { flops: 0, bytes: 2 * problem.output.bytes() }
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let (x, index) = (self.x.to_f64()?, self.index.to_f64()?);
        let inner: usize = self.x.shape()[problem.dim + 1..].iter().product();
        let mut out = Vec::new();
        for block in x.chunks(self.x.shape()[problem.dim] * inner) {
            for &at in &index {
                out.extend(&block[at as usize * inner..][..inner]);
            }
        }
        Ok(out)
    }
}

impl Listed for IndexSelect {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")?, index: args.tensor("index")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[300, 96], 0, DType::I32, 200),
            case(dtype, &[40], 0, DType::I64, 7),
            case(dtype, &[3, 9, 2100], 1, DType::I32, 2),
            case(dtype, &[5, 4], 1, DType::I32, 0),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=4);
        let dim = draw.size(0..=shape.len() - 1);
        case(dtype, &shape, dim, draw.pick(&[DType::I32, DType::I64, DType::U32]), draw.size(1..=9))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[16384, 1024], 0, DType::I32, 8192)]
    }
}

fn case(dtype: DType, shape: &[usize], dim: usize, index: DType, count: usize) -> Case {
    let case = Case::new().random("x", dtype, shape).attr("dim", dim);
    case.filled("index", index, [count], Fill::Below(shape[dim]))
}

/// An elementwise copy whose source row is moved by the index of the slice that it lies in.
#[cube(launch_unchecked, address_type = "dynamic")]
fn select_kernel<E: Numeric, I: Numeric, N: Size>(
    first: &View<E>,
    index: &View<I>,
    out: &mut ViewMut<E>,
    fault: &mut IndexFault,
    rows: usize,
    stride: usize,
    #[comptime] spread: Spread,
    #[define(E, I)] _elems: [ElemType; 2],
) {
    let rows_in_slice = rows / index.len;
    let items = pieces::<N>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, spread);
        let slice = piece.row / rows_in_slice;
        let chosen = fault.checked::<I>(index.get::<I>(index.start(0usize), slice), slice);
        copy_piece::<E, E, N>(first, first.start(piece.row) + chosen * stride, out, &piece);
    }
}
