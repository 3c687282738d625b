//! Turns a case into tensors, in layouts that make mistakes show.

use std::collections::BTreeMap;

use kiln_launch::{Case, Context, DType, Draw, Fill, Input, Layout, Output, Result, Tensor};

use crate::values::Values;

/// What surrounds an output, and fills it at first. Unlike NaN it is no operator's right answer.
fn poison(dtype: DType) -> f64 {
    match dtype {
        DType::I8 => -128.0,
        DType::U8 | DType::U32 => 201.0,
        DType::Bool => 1.0,
        _ => -4096.0,
    }
}

/// The elements after the last one of a view.
const FENCE: usize = 256;

/// How a view lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    offset: usize,
    strides: Strides,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Strides {
    RowMajor,
    /// This many unused elements follow each run of every dimension.
    Padded(usize),
    /// The last two dimensions are swapped in memory.
    Transposed,
    /// The first dimension is the innermost.
    ColumnMajor,
    /// Every other element is unused.
    Stepped,
    /// The first dimension has stride 0. An output takes this as row-major, and so do values that a case spells out.
    Broadcast,
}

impl Placement {
    /// Row-major, at an offset that suits any vector.
    pub const ALIGNED: Self = Self { offset: 64, strides: Strides::RowMajor };

    pub fn arbitrary(draw: &mut Draw) -> Self {
        use Strides::*;
        let strides = [RowMajor, Padded(32), Padded(3), Transposed, ColumnMajor, Stepped, Broadcast];
        Self { offset: draw.pick(&[0, 64, 1, 6]), strides: draw.pick(&strides) }
    }

    /// The same, with a place for every element.
    fn injective(self) -> Self {
        if self.strides == Strides::Broadcast { Self { strides: Strides::RowMajor, ..self } } else { self }
    }

    fn layout(self, shape: &[usize]) -> Result<Layout> {
        let mut inner_first: Vec<usize> = (0..shape.len()).rev().collect();
        match self.strides {
            Strides::Transposed if shape.len() > 1 => inner_first.swap(0, 1),
            Strides::ColumnMajor => inner_first.reverse(),
            _ => {}
        }
        let padding = if let Strides::Padded(padding) = self.strides { padding } else { 0 };
        let mut strides = vec![0; shape.len()];
        let mut stride = if self.strides == Strides::Stepped { 2 } else { 1 };
        for dim in inner_first {
            strides[dim] = if self.strides == Strides::Broadcast && dim == 0 { 0 } else { stride };
            stride = stride * shape[dim] + padding;
        }
        Layout::new(shape, &strides, self.offset)
    }
}

/// A view, and the whole buffer that it lies in.
pub(crate) struct Placed {
    pub view: Tensor,
    buffer: Tensor,
}

impl Placed {
    fn new(context: &Context, dtype: DType, layout: Layout, values: &[f64], around: f64) -> Result<Self> {
        let mut all = vec![around; layout.span().end + FENCE];
        layout.positions().zip(values).for_each(|(at, &value)| all[at] = value);
        let buffer = context.tensor_from_f64(&all, &[all.len()], dtype)?;
        Ok(Self { view: buffer.as_strided(layout.shape(), layout.strides(), layout.offset())?, buffer })
    }

    /// An output among poison. It holds `values`, and poison where they run out.
    pub fn poisoned(
        context: &Context,
        output: &Output,
        placement: Placement,
        values: &[f64],
    ) -> Result<Self> {
        Self::new(
            context,
            output.dtype,
            placement.injective().layout(&output.shape)?,
            values,
            poison(output.dtype),
        )
    }

    /// Requires all of a poisoned buffer outside the view to be untouched.
    pub fn check_surroundings(&self) -> Result<(), Box<dyn std::error::Error>> {
        let mut all = self.buffer.to_f64()?;
        let poison = poison(self.view.dtype());
        self.view.layout().positions().for_each(|at| all[at] = poison);
        match all.iter().position(|&value| value != poison) {
            Some(at) => Err(format!("it wrote {} outside its output, at {at}", all[at]).into()),
            None => Ok(()),
        }
    }
}

fn tensors(
    case: &Case,
    values: Values,
    mut upload: impl FnMut(&Input, &[f64]) -> Result<Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    values.of(case).map(|(input, values)| Ok((input.name.to_string(), upload(input, &values)?))).collect()
}

/// The tensors of `case`, each placed by `place` among NaN, or among -1 if it holds integers.
pub(crate) fn inputs(
    context: &Context,
    case: &Case,
    values: Values,
    place: &mut dyn FnMut() -> Placement,
) -> Result<BTreeMap<String, Tensor>> {
    tensors(case, values, |input, values| {
        let around = if input.dtype.is_float() { f64::NAN } else { -1.0 };
        let placement = if matches!(input.fill, Fill::Values(_)) { place().injective() } else { place() };
        Ok(Placed::new(context, input.dtype, placement.layout(&input.shape)?, values, around)?.view)
    })
}

/// The tensors of `case`, row-major, with values drawn from `seed`.
#[doc(hidden)]
pub fn dense_inputs(context: &Context, case: &Case, seed: u64) -> Result<BTreeMap<String, Tensor>> {
    tensors(case, Values { seed, twist: None }, |input, values| {
        context.tensor_from_f64(values, &input.shape, input.dtype)
    })
}
