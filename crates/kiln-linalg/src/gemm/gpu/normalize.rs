//! The norm of a GEMM of many rows on a GPU, as a pass of its own over A.
//!
//! A team writes a row times the norm's weights, scaled by a power of two that puts its largest element near the top of what
//! the type holds well. The epilogue applies the rest of the norm, in `f32`. So rounding to a half type cannot overflow, and the
//! GEMM's loop is the same as with no norm.

use cubecl::prelude::*;
use kiln_launch::{DType, Launch, Plan, Result, View, ViewMut, launch};
use kiln_tile::{
    math::Fold,
    team::{self, Team},
};

use crate::gemm::{Operands, prologue::Prologue};

/// The exponent that a row's largest element gets in `dtype`.
fn exponent(dtype: DType) -> u32 {
    if dtype == DType::F16 { 14 } else { 0 }
}

/// The power of two that gives a size with these `bits` that `exponent`, as far as it and its inverse stay normal numbers.
#[cube]
fn gain_bits(bits: u32, exponent: u32) -> u32 {
    (254 + exponent - (bits >> 23).clamp(exponent + 1, 253u32)) << 23
}

/// What becomes of a row of `products` with the norm's weights in `dtype`, on the host.
pub(crate) fn round_row(products: &mut [f64], dtype: DType) {
    let largest = products.iter().map(|&product| (product as f32).abs().to_bits()).max().unwrap_or(0);
    let gain = f32::from_bits(gain_bits(largest, exponent(dtype)));
    products.iter_mut().for_each(|product| *product = round(*product as f32 * gain, dtype) / f64::from(gain));
}

/// The value of the half type `dtype` that is nearest to `value`.
pub(crate) fn round(value: f32, dtype: DType) -> f64 {
    if dtype == DType::F16 { half::f16::from_f32(value).into() } else { half::bf16::from_f32(value).into() }
}

impl Operands {
    /// The same GEMM with `scales` in place of any norm, and then with an A of `dtype`. With experts, A is copied into blocks.
    pub(crate) fn normalized(&self, launch: &mut Launch, dtype: DType) -> Result<Self> {
        let source =
            self.choice.as_ref().map_or(Ok(self.lhs.clone()), |choice| choice.gather(launch, &self.lhs))?;
        if self.norm.is_none() {
            return Ok(Self { lhs: source, ..self.clone() });
        }
        let (rows_shape, k) = (&source.shape()[..source.rank() - 1], self.rhs.size().0);
        let rows = rows_shape.iter().product();
        // TMA needs rows that start at multiples of 16 bytes.
        let pitch = k.next_multiple_of(16 / dtype.size());
        let lhs = launch.temporary(&[rows_shape, &[pitch]].concat(), dtype)?.slice(-1, 0..k)?;
        let scales = launch.temporary(&[rows], DType::F32)?;
        launch.scope(|launch| {
            let plan = Team::plans(rows, k, launch.device()).swap_remove(0);
            launch.replan(&Plan { lanes: launch.device().lanes_of(dtype), ..plan.clone() })?;
            let [elem, weight, ..] = self.elems(launch)?;
            // SAFETY: the result has the shape of A, and `scales` an element for each of its rows.
            unsafe {
                launch!(
                    launch,
                    normalize_kernel::launch_unchecked,
                    launch.lanes(),
                    launch.rows(&source),
                    self.prologue(|tensor| launch.rows(tensor)),
                    launch.rows_mut(&lhs)?,
                    launch.rows_mut_of(&scales, 1)?,
                    exponent(dtype),
                    plan.variant,
                    [elem, weight, launch.elem(&lhs)?],
                );
            }
            Ok(())
        })?;
        Ok(Self { lhs, norm: None, scales: Some(scales), ..self.clone() })
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn normalize_kernel<E: Numeric, G: Numeric, O: Numeric, N: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    out: &mut ViewMut<O>,
    scales: &mut ViewMut<f32>,
    exponent: u32,
    #[comptime] team: Team,
    #[define(E, G, O)] _elems: [ElemType; 3],
) {
    let (rows, cols) = (team::rows(scales.len, team), team::columns::<N>(lhs.len, team));
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let (from, to) = (lhs.start(row), out.start(row));
        let mut sizes = Vector::<u32, N>::new(0u32);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let bits = Vector::<u32, N>::reinterpret(prologue.weigh::<N>(lhs.load::<N>(from, col), col));
            sizes = max(sizes, bits & Vector::new(0x7fff_ffffu32));
        }
        let gain = gain_bits(team::reduce::<u32, N>(sizes, Fold::Max, team), exponent);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let products = prologue.weigh::<N>(lhs.load::<N>(from, col), col);
            out.store::<f32, N>(to, col, products * Vector::new(f32::reinterpret(gain)));
        }
        let scale = prologue.scale::<E, N>(lhs, from, team) * f32::reinterpret(0x7f00_0000u32 - gain);
        if team::member(team) == 0 {
            let start = scales.start(0usize);
            scales.set::<f32>(start, row, scale);
        }
    }
}
