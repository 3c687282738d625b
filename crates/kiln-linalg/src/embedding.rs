//! Rows of a weight, however it is held.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Draw, Fill, IndexFault, Launch, Listed, Op, OpLaunch, Output, Result, Steps,
    Summary, Tensor, View, ViewMut, launch,
};
use kiln_tile::spread::{Spread, share};

use crate::{
    Quantization, Weight,
    gemm::Rhs,
    quantized::{GROUP, QUADS, decode::Group},
};

/// The rows `index` of `weight`, as [.., inputs] of any float type.
///
/// `index` has any shape, and is i32, i64 or u32. The weight may be packed or quantized, so one copy serves a model's first layer
/// and its last. An index that is out of range touches no other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Weight,
    index: Tensor,
    dtype: DType,
}

impl Embedding {
    /// The rows `index` of `weight`, which is a `&Tensor` of [rows, inputs] or a [`&Weight`](Weight).
    pub fn new(weight: impl Into<Weight>, index: &Tensor, dtype: DType) -> Self {
        Self { weight: weight.into(), index: index.clone(), dtype }
    }

    fn rhs(&self) -> Result<Rhs> {
        let (rhs, parts) = self.weight.rhs(Check(Self::NAME))?;
        Check(Self::NAME).shape(parts == 1, || "`weight` is gated, but must be [rows, inputs]".into())?;
        Ok(rhs)
    }
}

impl Op for Embedding {
    const NAME: &str = "embedding";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("weight", self.weight.tensor()), ("index", &self.index)]
    }

    fn problem(&self) -> Result<Summary> {
        let (check, (inputs, _)) = (Check(Self::NAME), self.rhs()?.size());
        check.index("index", &self.index)?;
        check.argument(DType::FLOATS.contains(&self.dtype), || {
            format!("the result cannot be {}; choose f32, f16 or bf16", self.dtype)
        })?;
        Ok(Summary::new(Output::new([self.index.shape(), &[inputs]].concat(), self.dtype)?, 0).at_most())
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        copy_rows(launch, &self.rhs()?, &self.index, out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let rhs = self.rhs()?;
        let ((inputs, rows), values) = (rhs.size(), &rhs.to_f64()?);
        let row = |index: f64| (0..inputs).map(move |at| values[at * rows + index as usize]);
        Ok(self.index.to_f64()?.into_iter().flat_map(row).collect())
    }
}

/// Queues a copy of the rows `index` of a weight into `out`.
fn copy_rows(launch: &mut Launch, rhs: &Rhs, index: &Tensor, out: &Tensor) -> Result<()> {
    let (inputs, outputs) = rhs.size();
    let panels = match rhs {
        Rhs::Panels(panels, _) => panels.clone(),
        Rhs::Matrices(matrix) => matrix.transpose(0, 1)?.reshape([outputs, 1, inputs, 1])?,
    };
    let rows = out.numel() / inputs;
    let spread = Spread::tasks(launch, rows * inputs.div_ceil(GROUP), out.numel(), 1)?;
    let fault = launch.index_fault("index", outputs)?;
    let elems = [launch.elem(&panels)?, launch.elem(index)?, launch.elem(out)?];
    // SAFETY: `out` has the weight's inputs and a row for each index, which `fault` keeps among the weight's rows.
    unsafe {
        launch!(
            launch,
            rows_kernel::launch_unchecked,
            launch.matrices(&panels),
            launch.rows(&index.unsqueeze(-1)?).scalar(),
            launch.rows_mut(out)?,
            fault,
            rows,
            rhs.format(),
            spread,
            elems,
        );
    }
    Ok(())
}

/// A task is a group of one row. Neighbouring units have neighbouring rows, as the panels do.
#[cube(launch_unchecked, address_type = "dynamic")]
fn rows_kernel<W: Numeric, I: Numeric, E: Numeric>(
    panels: &View<W>,
    index: &View<I>,
    out: &mut ViewMut<E>,
    fault: &mut IndexFault,
    rows: usize,
    #[comptime] format: Option<Quantization>,
    #[comptime] spread: Spread,
    #[define(W, I, E)] _elems: [ElemType; 3],
) {
    let tasks = share(rows * out.len.div_ceil(GROUP), spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (row, number) = (task % rows, task / rows);
        let (output, to) =
            (fault.checked::<I>(index.get::<I>(index.start(row), 0usize), row), out.start(row));
        let (top, lane) = (panels.start(output / panels.len), output % panels.len);
        if comptime!(format.is_some()) {
            let group = Group::<Const<1>>::read::<W>(panels, top, lane, number, comptime!(format.unwrap()));
            for quad in 0..QUADS {
                let numbers = group.quad::<W>(panels, quad);
                #[unroll]
                for byte in 0..4usize {
                    out.store::<f32, Const<1>>(
                        to,
                        number * GROUP + 4 * quad + byte,
                        group.weight(numbers, quad, byte),
                    );
                }
            }
        } else {
            for col in number * GROUP..min(number * GROUP + GROUP, out.len) {
                out.set::<f32>(to, col, panels.get::<f32>(top + col * panels.pitch, lane));
            }
        }
    }
}

impl Listed for Embedding {
    fn from_args(args: &mut Args) -> Result<Self> {
        let weight = match Weight::from_block_args(Check(Self::NAME), args, false)? {
            Some(weight) => weight,
            None if args.optional_attr("packed")?.unwrap_or(false) => Weight::pack(&args.tensor("weight")?)?,
            None => Weight::from(&args.tensor("weight")?),
        };
        Ok(Self::new(weight, &args.tensor("index")?, args.optional_attr("dtype")?.unwrap_or(DType::F32)))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let floats = |packed| case(Case::new().random("weight", dtype, [70, 45]), 70).attr("packed", packed);
        let mut cases = vec![floats(false), floats(true).attr("dtype", dtype.to_string())];
        if dtype == DType::F32 {
            let quantized = |format: &Quantization| format.case(Case::new(), &[70, 3 * format.block_len()]);
            cases.extend(Quantization::ALL.iter().map(|format| case(quantized(format), 70)));
        }
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let rows = draw.width();
        let weight = Case::new().random("weight", dtype, [rows, draw.width()]).attr("packed", draw.flag());
        weight.filled(
            "index",
            draw.pick(&[DType::I32, DType::I64, DType::U32]),
            draw.shape(0..=3),
            Fill::Below(rows),
        )
    }
}

fn case(weight: Case, rows: usize) -> Case {
    weight.filled("index", DType::I32, [8, 25], Fill::Below(rows))
}
