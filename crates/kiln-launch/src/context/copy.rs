//! The methods of a tensor that copy its elements on the device.

use cubecl::prelude::*;

use crate::{
    Check, DeviceKind, Element, Grid, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, View, ViewMut,
    launch,
};

/// The elements that a thread of the CPU copies at once. A GPU's unit copies one.
const CPU_PIECE: usize = 4096;

/// The units in a GPU's cube, and the most cubes.
const CUBE_UNITS: usize = 128;
const MAX_CUBES: usize = 1 << 15;

impl Tensor {
    /// The tensor itself if it is row-major with no gaps, and else such a copy.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout.is_contiguous() {
            Ok(self.clone())
        } else {
            self.context.run(&CopyOf(self.clone()), None, None)
        }
    }

    /// Queues an upload of `values`, in row-major order, in place of its elements: so a
    /// [`Recording`](crate::Recording) gets its inputs. It may be any view whose elements do not overlap.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        let check = Check("write");
        check.writable("self", self)?;
        check.dtype("self", self, &[T::DTYPE])?;
        check.shape(values.len() == self.numel(), || {
            format!("shape {:?} holds {} values, but {} were given", self.shape(), self.numel(), values.len())
        })?;
        check.argument(self.layout.is_injective(), || format!("{:?} overlaps itself", self.layout))?;
        if self.layout.is_contiguous() && self.bytes() == self.buffer.bytes() {
            return self.context.queue("write")?.write(&self.buffer, bytemuck::cast_slice(values));
        }
        self.context.run(&CopyOf(self.context.tensor(values, self.shape())?), Some(self), None).map(drop)
    }
}

/// A copy of a tensor, bit for bit.
struct CopyOf(Tensor);

impl Op for CopyOf {
    const NAME: &str = "copy";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Summary::new(Output::like(&self.0), 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let x = &self.0;
        let len = x.shape().last().copied().unwrap_or(1);
        let (piece, grid) = match launch.device().kind {
            DeviceKind::Cpu(cpu) => {
                (CPU_PIECE, Grid { cubes: 1, units: cpu.cores.min(x.numel().div_ceil(CPU_PIECE)) })
            }
            DeviceKind::Gpu(_) => {
                (1, Grid { cubes: x.numel().div_ceil(CUBE_UNITS).min(MAX_CUBES), units: CUBE_UNITS })
            }
        };
        launch.regrid(grid)?;
        let pieces = x.numel() / len * len.div_ceil(piece);
        let (from, to) = (launch.rows_of(x, 1), launch.rows_mut_of(out, 1)?);
        // SAFETY: the two views have one shape, and the kernel stays inside it.
        unsafe { launch!(launch, copy_kernel::launch_unchecked, from, to, pieces, piece, launch.elem(x)?) };
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.0.to_f64()
    }
}

/// Each row is cut into pieces. A GPU's units take them in turn, and a thread of the CPU takes one unbroken run.
#[cube(launch_unchecked, address_type = "dynamic")]
fn copy_kernel<E: Numeric>(
    x: &View<E>,
    out: &mut ViewMut<E>,
    pieces: usize,
    #[comptime] piece: usize,
    #[define(E)] _elem: ElemType,
) {
    let units = CUBE_COUNT * CUBE_DIM as usize;
    let each = pieces.div_ceil(units);
    let unit = CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize;
    let in_row = out.len.div_ceil(piece);
    for turn in 0..each {
        let item = if comptime!(piece == 1) { turn * units + unit } else { unit * each + turn };
        if item < pieces {
            let (from, to) = (x.start(item / in_row), out.start(item / in_row));
            let start = item % in_row * piece;
            for col in start..min(start + piece, out.len) {
                out.set::<E>(to, col, x.get::<E>(from, col));
            }
        }
    }
}
