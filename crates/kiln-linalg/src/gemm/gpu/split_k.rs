//! Split-K, for a result too small to fill a GPU.
//!
//! Each split's accumulators go to scratch memory as `f32`. A second kernel adds them up in order, so the result
//! is the same on every run, and applies the epilogue.

use cubecl::prelude::*;
use kiln_launch::{Gpu, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    elementwise::{piece, pieces},
    lang::MAX_TENSOR_CORE_TERMS,
    spread::{CUBE_UNITS, Spread, cube_grid},
    sum::PLAIN_TERMS,
};
use serde::{Deserialize, Serialize};

use crate::Activation;
use crate::gemm::{Operands, Problem, epilogue::Epilogue};

/// The least K of a split. Each is also a multiple of `GRAIN`, which every kernel's slice divides.
const MIN_K: usize = 256;
const GRAIN: usize = 128;
const MAX_SPLITS: usize = 64;

/// The number of splits of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SplitK(pub(crate) usize);

impl SplitK {
    pub(crate) const WHOLE: Self = Self(1);

    /// The split that gives each multiprocessor two cubes, where the result makes only `tiles`.
    pub(crate) fn of(problem: &Problem, tiles: usize, gpu: Gpu) -> Self {
        let wanted = if problem.is_splittable() { 2 * gpu.multiprocessors / tiles.max(1) } else { 1 };
        Self(wanted.min(problem.k / MIN_K).clamp(1, MAX_SPLITS))
    }

    /// This split, or a finer one if that is what makes it [suit tensor cores](Self::suits_tensor_cores).
    pub(crate) fn for_tensor_cores(self, problem: &Problem) -> Self {
        let least = if problem.is_splittable() { problem.k.div_ceil(MAX_TENSOR_CORE_TERMS) } else { 1 };
        Self(self.0.max(least).min(MAX_SPLITS))
    }

    pub(crate) fn suits_tensor_cores(self, problem: &Problem) -> bool {
        self.k_len(problem) <= MAX_TENSOR_CORE_TERMS
    }

    /// Whether a split's accumulators need high parts.
    pub(crate) fn is_long(self, problem: &Problem) -> bool {
        self.k_len(problem) > PLAIN_TERMS
    }

    /// The length of one split of K.
    pub(crate) fn k_len(self, problem: &Problem) -> usize {
        problem.k.div_ceil(self.0).next_multiple_of(GRAIN)
    }

    /// The scratch memory of a kernel that writes the result itself if it is whole.
    pub(crate) fn scratch(self, problem: &Problem) -> usize {
        if self == Self::WHOLE { 0 } else { self.0 * problem.output.numel() }
    }
}

impl Problem {
    pub(crate) fn is_splittable(&self) -> bool {
        self.parts == 1 && self.experts.is_none() && !self.is_exact()
    }
}

impl Operands {
    /// Queues `gemm`, which writes each split's rows after those of the one before, for `out`.
    pub(crate) fn run_split(
        &self,
        launch: &mut Launch,
        split: SplitK,
        out: &Tensor,
        gemm: impl FnOnce(&mut Launch, &Operands, &Tensor) -> Result<()>,
    ) -> Result<()> {
        if split == SplitK::WHOLE {
            return gemm(launch, self, out);
        }
        let n = self.rhs.size().1;
        let (rows, splits) = (out.numel() / n, split.0);
        let partial = launch.scratch_tensor(&[splits * rows, n])?;
        let plain = Self {
            scales: None,
            bias: None,
            residual: None,
            then: None,
            activation: Activation::Identity,
            ..self.clone()
        };
        gemm(launch, &plain, &partial)?;
        launch.regrid(cube_grid(out.numel().div_ceil(launch.lanes() * CUBE_UNITS)))?;
        // SAFETY: `partial` has `splits` times the rows of `out`, and the kernel stays inside those.
        unsafe {
            launch!(
                launch,
                gather_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&partial),
                self.epilogue(launch, launch.lanes())?,
                launch.rows_mut(out)?,
                rows,
                splits,
                [launch.elem(out)?, self.elems(launch)?[3]],
            );
        }
        Ok(())
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn gather_kernel<E: Numeric, B: Numeric, N: Size>(
    partial: &View<f32>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    rows: usize,
    splits: usize,
    #[define(E, B)] _elems: [ElemType; 2],
) {
    let items = pieces::<N>(rows, out.len, Spread::Units);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, Spread::Units);
        let mut acc = Vector::<f32, N>::new(0.0f32);
        for split in 0..splits {
            acc += partial.load::<N>(partial.start(split * rows + piece.row), piece.start);
        }
        epilogue.store::<N>(out, piece.row, piece.start, acc, acc);
    }
}
