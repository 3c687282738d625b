//! Casts and shifts of integers, which the compilers for the CPU and for Vulkan get wrong when left alone.

use kiln::{
    DType, Result,
    cubecl::{self, prelude::*},
    ops::{Cast, Expr},
};
use kiln_launch::{Grid, Lend, launch};

use crate::SESSIONS;

#[derive(Lend)]
struct Numbers {
    word: u32,
    int: i32,
    ints: Vec<i32>,
    words: Vec<u32>,
    longs: Vec<i64>,
    floats: Vec<f32>,
}

#[cube(launch, address_type = "dynamic")]
fn convert(own: &mut NumbersLent) {
    own.longs[0usize] = own.word as i64;
    own.longs[1usize] = ((own.int as u64) >> 32u64) as i64;
    own.longs[2usize] = (own.word as usize) as i64;
    own.longs[3usize] = own.int as i64;
    own.floats[0usize] = own.int as f32;
    // Each of these values is used with both signs.
    let (int, word) = (own.ints[0usize], own.words[0usize]);
    let (as_word, as_int) = (int as u32, i32::reinterpret(word));
    own.floats[1usize] = as_word as f32;
    own.floats[2usize] = int as f32;
    own.longs[4usize] = as_int as i64;
    own.longs[5usize] = word as i64;
    own.longs[6usize] = (as_word >> 8u32) as i64;
    own.longs[7usize] = (int >> 8i32) as i64;
    own.longs[8usize] = ((word as i32) >> 8i32) as i64;
    own.longs[9usize] = (word >> 8u32) as i64;
    own.longs[10usize] = (own.int >> 1i32) as i64;
    own.longs[11usize] = ((own.int as usize) & 255usize) as i64 + own.int as i64;
    let long = own.longs[3usize];
    own.longs[12usize] = ((long as usize) & 255usize) as i64;
    own.floats[3usize] = long as f32;
    own.floats[4usize] = as_int as f32;
}

#[test]
fn casts_and_shifts_go_by_the_sign_of_their_operand() -> Result<()> {
    for s in SESSIONS.iter() {
        let (ints, words, longs, floats) = (vec![-256], vec![u32::MAX], vec![0; 13], vec![0.0; 5]);
        let mut own = Numbers { word: u32::MAX, int: -7, ints, words, longs, floats };
        let loan = s.lend_mut(&mut own)?;
        s.launch_on("convert", Grid { cubes: 1, units: 1 }, |launch| {
            launch!(launch, convert::launch, launch.lent_mut(&loan)?);
            Ok(())
        })?;
        loan.end()?;
        let most = i64::from(u32::MAX);
        assert_eq!(own.longs[..6], [most, most, most, -7, -1, most], "on {}", s.backend());
        assert_eq!(own.longs[6..], [most >> 8, -1, -1, most >> 8, -4, 242, 249], "on {}", s.backend());
        assert_eq!(own.floats, [-7.0, 4_294_967_040.0, -256.0, -7.0, -1.0], "on {}", s.backend());
    }
    Ok(())
}

/// Shifts four lanes by a constant, and by the lanes of `by`. The results replace the two.
#[cube]
fn shift_lanes<T: Int>(values: &mut Vector<T, Const<4>>, by: &mut Vector<T, Const<4>>) {
    *by = *values >> *by;
    *values >>= Vector::new(T::from_int(3));
}

#[cube(launch, address_type = "dynamic")]
fn shift(own: &mut NumbersLent) {
    let (mut ints, mut int_shifts) = (Vector::<i32, Const<4>>::empty(), Vector::<i32, Const<4>>::empty());
    let (mut longs, mut long_shifts) = (Vector::<i64, Const<4>>::empty(), Vector::<i64, Const<4>>::empty());
    #[unroll]
    for lane in 0usize..4 {
        ints.insert(lane, own.ints[lane]);
        int_shifts.insert(lane, own.ints[lane + 4]);
        longs.insert(lane, own.longs[lane]);
        long_shifts.insert(lane, own.longs[lane + 4]);
    }
    shift_lanes::<i32>(&mut ints, &mut int_shifts);
    shift_lanes::<i64>(&mut longs, &mut long_shifts);
    #[unroll]
    for lane in 0usize..4 {
        own.ints[lane] = ints.extract(lane);
        own.ints[lane + 4] = int_shifts.extract(lane);
        own.longs[lane] = longs.extract(lane);
        own.longs[lane + 4] = long_shifts.extract(lane);
    }
}

#[test]
fn a_signed_vector_shifts_in_its_sign() -> Result<()> {
    for s in SESSIONS.iter() {
        let ints = vec![-9, i32::MIN, i32::MAX, -256, 0, 31, 30, 4];
        let longs = vec![-9, i64::MIN, i64::MAX, -256, 0, 63, 62, 4];
        let mut own = Numbers { word: 0, int: 0, ints, words: vec![0], longs, floats: vec![0.0] };
        let loan = s.lend_mut(&mut own)?;
        s.launch_on("shift", Grid { cubes: 1, units: 1 }, |launch| {
            launch!(launch, shift::launch, launch.lent_mut(&loan)?);
            Ok(())
        })?;
        loan.end()?;
        assert_eq!(own.ints, [-2, i32::MIN >> 3, i32::MAX >> 3, -32, -9, -1, 1, -16], "on {}", s.backend());
        assert_eq!(own.longs, [-2, i64::MIN >> 3, i64::MAX >> 3, -32, -9, -1, 1, -16], "on {}", s.backend());
    }
    Ok(())
}

#[test]
fn a_large_u32_stays_positive_as_an_i64() -> Result<()> {
    for s in SESSIONS.iter() {
        let (words, ints) = (s.tensor(&[7, u32::MAX], [2])?, s.tensor(&[-8, -1], [2])?);
        assert_eq!(s.run(&Cast::new(&words, DType::I64))?.to_vec::<i64>()?, [7, 4_294_967_295]);
        assert_eq!(s.eval(&(Expr::from(&words) + &ints))?.to_vec::<i64>()?, [-1, 4_294_967_294]);
    }
    Ok(())
}
