//! Splitting the depth, for a result too small to fill a GPU.
//!
//! Each share's sums go to scratch memory as `f32`. A second kernel adds them up in order, so the result
//! is the same on every run, and applies the epilogue.

use cubecl::prelude::*;
use kiln_launch::{Gpu, Launch, Result, Tensor, View, launch};
use kiln_tile::{
    elementwise::{piece, pieces},
    spread::{CUBE_UNITS, Spread, cube_grid},
    sum::PLAIN_TERMS,
};
use serde::{Deserialize, Serialize};

use super::{Operands, Problem, epilogue::Epilogue};
use crate::Activation;

/// The least depth of a share. Each is also a multiple of `GRAIN`, which every kernel's slice divides.
const LEAST_DEPTH: usize = 256;
const GRAIN: usize = 64;
const MOST_SHARES: usize = 64;

/// The most depth in a share on tensor cores. Their accumulators have no high part, and past this their drift would
/// near the rounding of a half result.
const MOST_TENSOR_DEPTH: usize = 1 << 15;

/// The number of shares of the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split(pub(super) usize);

impl Split {
    pub(super) const WHOLE: Self = Self(1);

    /// The split that gives each multiprocessor two cubes, where the result makes only `tiles`.
    pub(super) fn of(problem: &Problem, tiles: usize, gpu: Gpu) -> Self {
        let wanted = if problem.is_splittable() { 2 * gpu.multiprocessors / tiles.max(1) } else { 1 };
        Self(wanted.min(problem.k / LEAST_DEPTH).clamp(1, MOST_SHARES))
    }

    /// This split, or a finer one if that is what makes it [suit tensor cores](Self::suits_tensor_cores).
    pub(super) fn for_tensor_cores(self, problem: &Problem) -> Self {
        let least = if problem.is_splittable() { problem.k.div_ceil(MOST_TENSOR_DEPTH) } else { 1 };
        Self(self.0.max(least).min(MOST_SHARES))
    }

    pub(super) fn suits_tensor_cores(self, problem: &Problem) -> bool {
        self.depth(problem) <= MOST_TENSOR_DEPTH
    }

    /// Whether a share's accumulators need high parts.
    pub(super) fn is_long(self, problem: &Problem) -> bool {
        self.depth(problem) > PLAIN_TERMS
    }

    /// The depth of a share.
    pub(super) fn depth(self, problem: &Problem) -> usize {
        problem.k.div_ceil(self.0).next_multiple_of(GRAIN)
    }

    /// The scratch memory of a kernel that writes the result itself if it is whole.
    pub(super) fn scratch(self, problem: &Problem) -> usize {
        if self == Self::WHOLE { 0 } else { self.0 * problem.output.numel() }
    }
}

impl Problem {
    pub(super) fn is_splittable(&self) -> bool {
        self.parts == 1 && self.eps.is_none() && !self.is_exact()
    }
}

impl Operands {
    /// Queues `product`, which writes each share's rows after those of the one before, for `out`.
    pub(super) fn in_shares(
        &self,
        launch: &mut Launch,
        split: Split,
        out: &Tensor,
        product: impl FnOnce(&mut Launch, &Operands, &Tensor) -> Result<()>,
    ) -> Result<()> {
        if split == Split::WHOLE {
            return product(launch, self, out);
        }
        let n = self.right.size().1;
        let (rows, shares) = (out.numel() / n, split.0);
        let partial = launch.scratch_tensor(&[shares * rows, n])?;
        let plain =
            Self { bias: None, residual: None, then: None, activation: Activation::Identity, ..self.clone() };
        product(launch, &plain, &partial)?;
        launch.regrid(cube_grid(out.numel().div_ceil(launch.lanes() * CUBE_UNITS)))?;
        // SAFETY: `partial` has `shares` times the rows of `out`, and the kernel stays inside those.
        unsafe {
            launch!(
                launch,
                gather_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&partial),
                self.epilogue(launch, launch.lanes())?,
                launch.rows(out),
                rows,
                shares,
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
    out: &mut View<E>,
    rows: usize,
    shares: usize,
    #[define(E, B)] _elems: [ElemType; 2],
) {
    let items = pieces::<N>(rows, out.len, Spread::Units);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, Spread::Units);
        let mut sums = Vector::<f32, N>::new(0.0f32);
        for share in 0..shares {
            sums += partial.load::<N>(partial.start(share * rows + piece.row), piece.start);
        }
        epilogue.store::<N>(out, piece.row, piece.start, sums, sums);
    }
}
