//! The sine and cosine of any finite argument.
//!
//! An argument is reduced to a number of quarter turns and an angle of at most `pi / 4`. Cody and Waite's subtraction
//! does that for small ones. A vector that holds a large one also takes Payne and Hanek's integer product.

#![allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]

use std::f32::consts::{FRAC_2_PI, FRAC_PI_2};

use cubecl::prelude::*;

use super::{INFINITY, NAN, SIGN, flip_sign, from_bits, nearest, polynomial, reciprocals};
use crate::math::{Fold, fold_lanes};

/// The largest argument whose number of quarter turns has 12 bits.
const SMALL: f32 = 6400.0;

/// `pi / 2` in pieces of 12 bits, each with its binary exponent.
const QUARTER_TURN: [(f32, i32); 5] =
    [(3217.0, -11), (-2391.0, -29), (-3829.0, -42), (2242.0, -55), (3377.0, -69)];

/// The bits of `2 / pi`, after a word of zeros.
const TURNS: [u32; 8] =
    [0, 0xa2f9_836e, 0x4e44_1529, 0xfc27_57d1, 0xf534_ddc0, 0xdb62_9599, 0x3c43_9041, 0xfe51_63ab];

/// `sin(x)`, or `cos(x)` for the `cosine`.
#[cube]
pub(crate) fn sine<N: Size>(x: Vector<f32, N>, #[comptime] cosine: bool) -> Vector<f32, N> {
    let raw = Vector::<u32, N>::reinterpret(x);
    let (size, small) = (raw & Vector::new(comptime!(!SIGN)), comptime!(SMALL.to_bits()));
    let mut angle = Vector::<f32, N>::reinterpret(min(size, Vector::new(small)));
    let turns = nearest::<N>(angle * Vector::new(FRAC_2_PI));
    #[unroll]
    for at in 0..comptime!(QUARTER_TURN.len()) {
        angle =
            fma(turns, Vector::new(comptime!(-QUARTER_TURN[at].0 * 2f32.powi(QUARTER_TURN[at].1))), angle);
    }
    let mut quadrant = Vector::<u32, N>::reinterpret(Vector::<i32, N>::cast_from(turns));
    if fold_lanes::<u32, N>(size, Fold::Max) > small {
        let (far_quadrant, far_angle) = reduce_large::<N>(max(size, Vector::new(small)));
        let is_far = size.greater_than(&Vector::new(small));
        quadrant = select_many(is_far, far_quadrant, quadrant);
        let reduced = select_many(is_far, far_angle, angle);
        angle = select_many(size.less_than(&Vector::new(INFINITY)), reduced, from_bits::<N>(NAN));
    }
    if comptime!(cosine) {
        quadrant += Vector::new(1u32);
    }
    let square = angle * angle;
    let odd = polynomial::<N>(square, comptime!(reciprocals(&[-6.0, 120.0, -5040.0, 362_880.0])));
    let even =
        polynomial::<N>(square, comptime!(reciprocals(&[1.0, -2.0, 24.0, -720.0, 40320.0, -3_628_800.0])));
    let is_even = (quadrant & Vector::new(1u32)).equal(&Vector::new(0u32));
    let signs = quadrant << Vector::new(30u32);
    flip_sign::<N>(
        select_many(is_even, fma(angle * square, odd, angle), even),
        if comptime!(cosine) { signs } else { signs ^ raw },
    )
}

/// The quadrant and the angle of a positive argument of at least 1, given its bits.
#[cube]
fn reduce_large<N: Size>(bits: Vector<u32, N>) -> (Vector<u32, N>, Vector<f32, N>) {
    let mantissa = (bits & Vector::new(0x007f_ffffu32)) | Vector::new(0x0080_0000u32);
    // Earlier bits of `2 / pi` give whole turns.
    let first = (bits >> Vector::new(23u32)) - Vector::new(120u32);
    let (top, middle, bottom) =
        (table_word::<N>(first, 0usize), table_word::<N>(first, 1usize), table_word::<N>(first, 2usize));
    // The low 96 bits of the product: two of the quadrant, and then the fraction.
    let (low, carried) = (mantissa * bottom, mantissa.mul_hi(bottom));
    let mid = mantissa * middle + carried;
    let (zero, one) = (Vector::new(0u32), Vector::new(1u32));
    let high = mantissa * top + mantissa.mul_hi(middle) + select_many(mid.less_than(&carried), one, zero);
    let (two, thirty) = (Vector::new(2u32), Vector::new(30u32));
    let (upper, lower) = ((high << two) | (mid >> thirty), (mid << two) | (low >> thirty));
    // From a half on, the next quadrant is nearer, and the complement is the distance to it.
    let past_half = upper >> Vector::new(31u32);
    let (complement, word) = (zero - past_half, Vector::new(comptime!(2f32.powi(-32))));
    let fraction = fma(
        Vector::<f32, N>::cast_from(lower ^ complement),
        word,
        Vector::<f32, N>::cast_from(upper ^ complement),
    );
    let angle = fraction * Vector::new(comptime!(FRAC_PI_2 * 2f32.powi(-32)));
    ((high >> thirty) + past_half, flip_sign::<N>(angle, upper))
}

/// The 32 bits of [`TURNS`] that start `skipped` words after bit number `first`, which is below 160.
#[cube]
fn table_word<N: Size>(first: Vector<u32, N>, #[comptime] skipped: usize) -> Vector<u32, N> {
    let (index, shift) = (first >> Vector::new(5u32), first & Vector::new(31u32));
    let mut word = Vector::<u32, N>::new(0u32);
    let mut next = Vector::<u32, N>::new(0u32);
    #[unroll]
    for at in 0..5usize {
        let is_here = index.equal(&Vector::new(comptime!(at as u32)));
        word = select_many(is_here, Vector::new(comptime!(TURNS[at + skipped])), word);
        next = select_many(is_here, Vector::new(comptime!(TURNS[at + skipped + 1])), next);
    }
    (word << shift) | ((next >> Vector::new(1u32)) >> (Vector::new(31u32) - shift))
}
