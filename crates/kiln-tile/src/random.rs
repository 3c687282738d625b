//! Counter-based random numbers: Threefry-2x32 with 20 rounds, by Salmon, Moraes, Dror and Shaw (2011). It
//! takes only 32-bit sums, rotations and exclusive ors, so every device gives the same bits.

use cubecl::prelude::*;

const ROTATIONS: [u32; 8] = [13, 15, 26, 6, 17, 29, 16, 24];
const PARITY: u32 = 0x1bd1_1bda;
const ROUNDS: usize = 20;

/// The distance between two uniform values.
const STEP: f32 = 1.0 / (1 << 24) as f32;

/// For each lane's counter, a multiple of 2^-24 from 0 up to, and without, 1.
#[cube]
pub fn uniform<N: Size>(
    seed_low: u32,
    seed_high: u32,
    low: Vector<u32, N>,
    high: Vector<u32, N>,
) -> Vector<f32, N> {
    let mut keys = Sequence::<u32>::new();
    keys.push(seed_low);
    keys.push(seed_high);
    keys.push(seed_low ^ seed_high ^ PARITY);
    let mut a = low + Vector::new(seed_low);
    let mut b = high + Vector::new(seed_high);
    #[unroll]
    for round in 0..ROUNDS {
        let (left, right) = comptime!((ROTATIONS[round % 8], 32 - ROTATIONS[round % 8]));
        a += b;
        b = (b << Vector::new(left) | b >> Vector::new(right)) ^ a;
        if comptime!(round % 4 == 3) {
            let turn = comptime!(round / 4 + 1);
            a += Vector::new(keys[comptime!(turn % 3)]);
            b += Vector::new(keys[comptime!((turn + 1) % 3)] + comptime!(turn as u32));
        }
    }
    Vector::<f32, N>::cast_from(Vector::<i32, N>::cast_from(a >> Vector::new(8u32))) * Vector::new(STEP)
}

/// The low and the high word of a number.
pub fn words(number: u64) -> [u32; 2] {
    [number as u32, (number >> 32) as u32]
}

/// [`uniform()`], on the host.
pub fn host_uniform(seed: u64, counter: u64) -> f64 {
    f64::from(threefry(words(seed), words(counter))[0] >> 8) * f64::from(STEP)
}

fn threefry([low, high]: [u32; 2], [a, b]: [u32; 2]) -> [u32; 2] {
    let keys = [low, high, low ^ high ^ PARITY];
    let (mut a, mut b) = (a.wrapping_add(low), b.wrapping_add(high));
    for round in 0..ROUNDS {
        a = a.wrapping_add(b);
        b = b.rotate_left(ROTATIONS[round % 8]) ^ a;
        if round % 4 == 3 {
            let turn = round / 4 + 1;
            (a, b) = (
                a.wrapping_add(keys[turn % 3]),
                b.wrapping_add(keys[(turn + 1) % 3]).wrapping_add(turn as u32),
            );
        }
    }
    [a, b]
}

#[test]
fn threefry_gives_its_authors_known_answers() {
    assert_eq!(threefry([0; 2], [0; 2]), [0x6b20_0159, 0x99ba_4efe]);
    assert_eq!(threefry([u32::MAX; 2], [u32::MAX; 2]), [0x1cb9_96fc, 0xbb00_2be7]);
    assert_eq!(threefry([0x1319_8a2e, 0x0370_7344], [0x243f_6a88, 0x85a3_08d3]), [0xc492_3a9c, 0x483d_f7a0]);
}
