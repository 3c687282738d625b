//! The sine, cosine and tangent of any finite argument.
//!
//! An argument is reduced to a number of quarter turns and an angle of at most `pi / 4`. Cody and Waite's subtraction
//! does that for small ones. A vector that holds a large one also takes Payne and Hanek's integer product.

#![allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use cubecl::prelude::*;

use super::real::{
    Lanes, Real, Width, factorial, flip_sign, from_bits, nan, nearest, number, pattern, polynomial,
    size_bits, to_bits,
};
use crate::math::{Fold, fold_lanes};

/// `pi / 2` in pieces of [`Real::HEAD`] bits.
fn quarter_turn<F: Real>() -> Vec<f64> {
    let pieces: &[(i32, i32)] = F::either(
        &[(3217, -11), (-2391, -29), (-3829, -42), (2242, -55), (3377, -69)],
        &[
            (52_707_179, -25),
            (-62_640_872, -52),
            (37_012_678, -79),
            (51_665_927, -106),
            (-65_220_311, -135),
            (38_668_426, -167),
        ],
    );
    pieces.iter().map(|&(mantissa, exponent)| libm::ldexp(mantissa.into(), exponent)).collect()
}

/// The bits of `2 / pi`, after a word of zeros.
const TURNS: [u32; 38] = [
    0x0000_0000,
    0xa2f9_836e,
    0x4e44_1529,
    0xfc27_57d1,
    0xf534_ddc0,
    0xdb62_9599,
    0x3c43_9041,
    0xfe51_63ab,
    0xdebb_c561,
    0xb724_6e3a,
    0x424d_d2e0,
    0x0649_2eea,
    0x09d1_921c,
    0xfe1d_eb1c,
    0xb129_a73e,
    0xe882_35f5,
    0x2ebb_4484,
    0xe99c_7026,
    0xb45f_7e41,
    0x3991_d639,
    0x8353_39f4,
    0x9c84_5f8b,
    0xbdf9_283b,
    0x1ff8_97ff,
    0xde05_980f,
    0xef2f_118b,
    0x5a0a_6d1f,
    0x6d36_7ecf,
    0x27cb_09b7,
    0x4f46_3f66,
    0x9e5f_ea2d,
    0x7527_bac7,
    0xebe5_f17b,
    0x3d07_39f7,
    0x8a52_92ea,
    0x6bfb_5fb1,
    0x1f8d_5d08,
    0x5603_3046,
];

/// The size of an argument, as whole quarter turns and an angle.
#[derive(CubeType)]
struct Reduced<F: Real> {
    quadrant: Lanes<F::Bits>,
    sine: Lanes<F>,
    cosine: Lanes<F>,
}

#[cube]
fn reduce<F: Real>(x: Lanes<F>) -> Reduced<F> {
    // Up to here the number of quarter turns is a head.
    let (size, small) = (size_bits::<F>(x), pattern::<F>(comptime!(F::bits_of(F::either(6400.0, 1e8)))));
    let mut angle = from_bits::<F>(min(size, small));
    let (turns, pieces) = (nearest::<F>(angle * number::<F>(FRAC_2_PI)), comptime!(quarter_turn::<F>()));
    #[unroll]
    for at in 0..comptime!(pieces.len()) {
        angle = fma(turns, number::<F>(comptime!(-pieces[at])), angle);
    }
    let mut quadrant = Lanes::<F::Bits>::cast_from(turns);
    if fold_lanes::<F::Bits, Width>(size, Fold::Max) > small.extract(0usize) {
        let (far_quadrant, far_angle) = reduce_large::<F>(max(size, small));
        let is_far = size.greater_than(&small);
        quadrant = select_many(is_far, Vector::cast_from(far_quadrant), quadrant);
        let reduced = select_many(is_far, far_angle, angle);
        angle = select_many(size.less_than(&pattern::<F>(comptime!(F::INFINITE))), reduced, nan::<F>());
    }
    let square = angle * angle;
    let odd =
        polynomial::<F>(square, comptime!(F::terms([4, 8], |n| -(-1f64).powi(n) / factorial(2 * n + 3))));
    let cosine =
        polynomial::<F>(square, comptime!(F::terms([6, 10], |n| (-1f64).powi(n) / factorial(2 * n))));
    Reduced::<F> { quadrant, sine: fma(angle * square, odd, angle), cosine }
}

#[cube]
fn is_even<F: Real>(quadrant: Lanes<F::Bits>) -> Lanes<bool> {
    (quadrant & pattern::<F>(1)).equal(&pattern::<F>(0))
}

/// `sin(x)`, or `cos(x)` for the `cosine`.
#[cube]
pub(crate) fn sine<F: Real>(x: Lanes<F>, #[comptime] cosine: bool) -> Lanes<F> {
    let reduced = reduce::<F>(x);
    let quadrant = reduced.quadrant + pattern::<F>(comptime!(i64::from(cosine)));
    let signs = quadrant << pattern::<F>(comptime!(F::either(30, 62)));
    flip_sign::<F>(
        select_many(is_even::<F>(quadrant), reduced.sine, reduced.cosine),
        if comptime!(cosine) { signs } else { signs ^ to_bits::<F>(x) },
    )
}

#[cube]
pub(crate) fn tan<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let reduced = reduce::<F>(x);
    let is_even = is_even::<F>(reduced.quadrant);
    let above = select_many(is_even, reduced.sine, -reduced.cosine);
    flip_sign::<F>(above / select_many(is_even, reduced.cosine, reduced.sine), to_bits::<F>(x))
}

/// The quadrant and the angle of a positive argument of at least `2^HEAD`, given its bits.
#[cube]
fn reduce_large<F: Real>(bits: Lanes<F::Bits>) -> (Lanes<u32>, Lanes<F>) {
    let (zero, one) = (Lanes::<u32>::new(0u32), Lanes::<u32>::new(1u32));
    let (limbs, implicit) = comptime!((F::either(1usize, 2), 1i64 << F::FRACTION));
    let count = comptime!(3 * limbs);
    let mantissa = (bits & pattern::<F>(comptime!(implicit - 1))) | pattern::<F>(implicit);
    // Earlier bits of `2 / pi` give whole turns.
    let exponent = bits >> pattern::<F>(comptime!(F::FRACTION));
    let first = Lanes::<u32>::cast_from(exponent - pattern::<F>(comptime!(F::BIAS + F::FRACTION - 30)));
    // The low words of the product, from the least up: two bits of the quadrant, and below them the fraction.
    let (window, mut product) = (table_words::<F>(first, count), Array::<Lanes<u32>>::new(count));
    #[unroll]
    for limb in 0..limbs {
        let factor = Lanes::<u32>::cast_from(mantissa >> pattern::<F>(comptime!(32 * limb as i64)));
        let mut carried = zero;
        #[unroll]
        for at in limb..count {
            let word = window[comptime!(count - 1 + limb - at)];
            let mut sum = factor * word + carried;
            carried = factor.mul_hi(word) + select_many(sum.less_than(&carried), one, zero);
            if comptime!(limb > 0) {
                sum += product[at];
                carried += select_many(sum.less_than(&product[at]), one, zero);
            }
            product[at] = sum;
        }
    }
    let (two, thirty, top) = (Vector::new(2u32), Vector::new(30u32), product[comptime!(count - 1)]);
    // From a half on, the next quadrant is nearer, and the complement is the distance to it.
    let past_half = (top >> Vector::new(29u32)) & one;
    let mut fraction = number::<F>(0.0);
    #[unroll]
    for at in limbs..count {
        let word = ((product[at] << two) | (product[comptime!(at - 1)] >> thirty)) ^ (zero - past_half);
        fraction = fma(fraction, number::<F>(comptime!(2f64.powi(-32))), Vector::cast_from(word));
    }
    let angle = fraction * number::<F>(comptime!(FRAC_PI_2 * 2f64.powi(-32)));
    ((top >> thirty) + past_half, select_many(past_half.equal(&one), -angle, angle))
}

/// The `count` words of [`TURNS`] that start at bit number `first`.
#[cube]
fn table_words<F: Real>(first: Lanes<u32>, #[comptime] count: usize) -> Sequence<Lanes<u32>> {
    let (index, shift) = (first >> Vector::new(5u32), first & Vector::new(31u32));
    let (mut aligned, mut words) = (Sequence::<Lanes<u32>>::new(), Sequence::<Lanes<u32>>::new());
    #[unroll]
    for skipped in 0..comptime!(count + 1) {
        let mut word = Lanes::<u32>::new(0u32);
        #[unroll]
        for at in 0..comptime!(F::either(5usize, 32)) {
            let is_here = index.equal(&Vector::new(comptime!(at as u32)));
            word = select_many(is_here, Vector::new(comptime!(TURNS[at + skipped])), word);
        }
        aligned.push(word);
    }
    #[unroll]
    for at in 0..count {
        let next = (aligned[comptime!(at + 1)] >> Vector::new(1u32)) >> (Vector::new(31u32) - shift);
        words.push((aligned[at] << shift) | next);
    }
    words
}
