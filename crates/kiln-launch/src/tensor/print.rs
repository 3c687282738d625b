//! Tensors as text, in the layout of `ndarray`.

use std::{
    fmt::{self, Display, Formatter},
    ops::Range,
};

use half::{bf16, f16};

use crate::{DType, Element, Tensor};

/// A tensor with this many elements is abridged.
const MANY: usize = 500;

/// Waits for the elements, and prints them as `ndarray` does. Options such as a precision apply to each.
///
/// From 500 elements on only the edges are read and shown, unless it is printed with `{:#}`. A tensor that has
/// failed prints its error.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (rank, layout) = (self.rank(), &self.layout);
        if self.numel() == 0 {
            return write!(f, "{}{}", "[".repeat(rank), "]".repeat(rank));
        }
        let first = self.as_strided([], [], layout.offset()).and_then(|first| first.to_bytes());
        if let Err(error) = first {
            return write!(f, "<{error}>");
        }
        print(self, 0, !f.alternate() && self.numel() >= MANY, f)
    }
}

/// Prints `part`, whose first `dim` dimensions have one element each.
fn print(part: &Tensor, dim: usize, abridged: bool, f: &mut Formatter<'_>) -> fmt::Result {
    let Some(inner) = part.rank().checked_sub(dim + 1) else { return elements(part, f) };
    let (len, most) = (part.shape()[dim], if inner < 2 { 11 } else { 6 });
    let separator = match inner {
        0 => ", ".into(),
        _ => format!(",{}{}", "\n".repeat(inner), " ".repeat(dim + 1)),
    };
    let run = |range: Range<usize>, f: &mut Formatter<'_>| {
        let slice = |range| part.slice(dim as isize, range).map_err(|_| fmt::Error);
        if inner == 0 {
            return elements(&slice(range)?, f);
        }
        range.clone().try_for_each(|at| {
            f.write_str(if at > range.start { &separator } else { "" })?;
            print(&slice(at..at + 1)?, dim + 1, abridged, f)
        })
    };
    f.write_str("[")?;
    if abridged && len > most {
        run(0..most / 2, f)?;
        write!(f, "{separator}...{separator}")?;
        run(len - most / 2..len, f)?;
    } else {
        run(0..len, f)?;
    }
    f.write_str("]")
}

fn elements(run: &Tensor, f: &mut Formatter<'_>) -> fmt::Result {
    fn of<T: Element + Display>(run: &Tensor, f: &mut Formatter<'_>) -> fmt::Result {
        match run.to_vec::<T>() {
            Ok(values) => values.iter().enumerate().try_for_each(|(at, value)| {
                f.write_str(if at > 0 { ", " } else { "" })?;
                value.fmt(f)
            }),
            Err(error) => write!(f, "<{error}>"),
        }
    }
    match run.dtype() {
        DType::F64 => of::<f64>(run, f),
        DType::F32 => of::<f32>(run, f),
        DType::F16 => of::<f16>(run, f),
        DType::BF16 => of::<bf16>(run, f),
        DType::I8 => of::<i8>(run, f),
        DType::U8 => of::<u8>(run, f),
        DType::U32 => of::<u32>(run, f),
        DType::I32 => of::<i32>(run, f),
        DType::I64 => of::<i64>(run, f),
        DType::Bool => of::<bool>(run, f),
        other => write!(f, "<{other} cannot be printed>"),
    }
}
