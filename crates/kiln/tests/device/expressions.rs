//! What expressions promise beyond their values.

use kiln::{
    DType,
    ops::{Expr, Map, Reduce, Reduction},
};
use kiln_check::{cuda::Arch, offline::Offline};

use crate::SESSIONS;

#[test]
fn a_chain_is_one_kernel_whatever_its_constants() {
    let gpu = Offline::new(Arch::Sm80);
    let context = gpu.context();
    let x = context.empty(&[64, 64], DType::F32).unwrap();
    for constant in [0.5, 7.0] {
        context
            .run(
                &Map::new(((Expr::from(&x) * constant).gelu() + &x).dropout(0.1, constant as u64)),
                None,
                None,
            )
            .unwrap();
    }
    context.event().wait().unwrap();
    let kernels: Vec<_> = gpu.launches().iter().map(|launch| launch.kernel.id()).collect();
    assert!(kernels.len() == 2 && kernels[0] == kernels[1], "{kernels:?}");
}

#[test]
fn dropout_keeps_its_share_and_the_same_elements_on_every_backend() {
    let dropped = |s: &kiln::Session, seed| {
        s.run(&Map::new(Expr::from(1.0).dropout(0.75, seed)).shape([100_000]))
            .unwrap()
            .to_vec::<f32>()
            .unwrap()
    };
    let first = dropped(&SESSIONS[0], 1);
    assert!(first.iter().all(|value| [0.0, 4.0].contains(value)));
    assert!((first.iter().sum::<f32>() / 1e5 - 1.0).abs() < 0.03);
    assert!(SESSIONS.iter().all(|s| dropped(s, 1) == first && dropped(s, 2) != first));
}

#[test]
fn a_count_is_exact_past_what_an_f32_holds() {
    let (s, count) = (&SESSIONS[0], (1 << 24) + 1);
    let ones = s.tensor(&[1.0f32], []).unwrap().broadcast_to([count]).unwrap();
    let sum = s.run(&Reduce::new(Reduction::Sum, Expr::from(ones).gt(0.0), [0])).unwrap();
    assert_eq!(sum.to_vec::<i64>().unwrap(), [count as i64]);
}

#[test]
fn a_fill_converts_like_any_result() {
    let s = &SESSIONS[0];
    let fill = |value: Expr, dtype| s.run(&Map::new(value).dtype(dtype)).unwrap();
    assert_eq!(fill(300.0.into(), DType::I8).to_vec::<i8>().unwrap(), [127]);
    assert_eq!(fill((-2.5).into(), DType::I32).to_vec::<i32>().unwrap(), [-2]);
    assert_eq!(fill(i64::MAX.into(), DType::I64).to_vec::<i64>().unwrap(), [i64::MAX]);
}

#[test]
fn integers_and_floats_are_promoted_as_in_pytorch() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let (bytes, words) =
            (Expr::from(s.tensor(&[3u8, 200], [2])?), Expr::from(s.tensor(&[7u32, u32::MAX], [2])?));
        let ints = Expr::from(s.tensor(&[16_777_217, -7], [2])?);
        let halves = Expr::from(s.tensor(&[0.5, 2.0].map(half::bf16::from_f32), [2])?);
        let cases = [
            (&bytes - 4, DType::U8, [255.0, 196.0]),
            ((&bytes * 2) >> 1, DType::U8, [3.0, 72.0]),
            (!&bytes, DType::U8, [252.0, 55.0]),
            (bytes.gt(-1) & !bytes.gt(100), DType::Bool, [1.0, 0.0]),
            (&bytes / 8, DType::F32, [0.375, 25.0]),
            (&bytes * 2.0, DType::F32, [6.0, 400.0]),
            (&bytes * &halves, DType::BF16, [1.5, 400.0]),
            (&bytes + &ints, DType::I32, [16_777_220.0, 193.0]),
            ((&words * 2_654_435_761u32) >> 16, DType::U32, [21380.0, 25032.0]),
            (&words + &ints, DType::I64, [16_777_224.0, 4_294_967_288.0]),
            // The integer steps are exact before they meet a float.
            ((&ints - 16_777_216) * 0.5, DType::F32, [0.5, -8_388_612.0]),
            (halves.gt(1).select(0, &ints), DType::I32, [16_777_217.0, 0.0]),
            (ints.floor_divide(2), DType::I32, [8_388_608.0, -4.0]),
            (ints.sign() * 1e10 + 10_000_000_000i64, DType::F32, [2e10, 0.0]),
        ];
        for (expr, dtype, values) in cases {
            let result = s.eval(&expr)?;
            assert_eq!(
                (result.dtype(), result.to_f64()?),
                (dtype, values.to_vec()),
                "{expr:?} on {}",
                s.backend()
            );
        }
        assert!(s.eval(&halves & 1).unwrap_err().to_string().contains("`bitwise_and` takes integers"));
    }
    Ok(())
}

#[test]
fn dividing_an_integer_by_zero_is_an_error_that_spares_the_state() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let (x, by) = (s.tensor(&[i32::MIN, 5, 6], [3])?, s.tensor(&[-1, 0, 4], [3])?);
        let fails = |result: kiln::Tensor| matches!(result.wait(), Err(kiln::Error::DivisionByZero { .. }));
        let quotient = Expr::from(&x).floor_divide(&by);
        assert!(fails(s.eval(&quotient)?) && fails(s.eval(Expr::from(&x).fmod(0) * 0.5)?));
        assert!(fails(s.run(&Reduce::new(Reduction::Sum, &quotient, [0]))?));
        s.run_into(&Map::new(&quotient), &x)?;
        assert!(fails(x.clone()));
        assert_eq!(x.to_vec::<i32>()?, [i32::MIN, 5, 6]);
        let safe = Expr::from(&x).floor_divide(Expr::from(&by).eq(0).select(1, &by));
        assert_eq!(s.eval(&safe)?.to_vec::<i32>()?, [i32::MIN, 5, 1]);
        assert_eq!(s.run(&Reduce::new(Reduction::Max, &safe, [0]))?.to_vec::<i32>()?, [5]);
    }
    Ok(())
}

#[test]
fn round_to_gives_what_a_store_of_that_type_would() {
    // Every pattern of the upper half, with ties and their neighbours in both types.
    let lows = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000];
    let values = (0..=0xffffu32).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)));
    let values: Vec<_> = values.filter(|value| !value.is_subnormal()).collect();
    for session in SESSIONS.iter() {
        let x = session.tensor(&values, [values.len()]).unwrap();
        for &dtype in DType::FLOATS {
            let rounded = session.eval(Expr::from(&x).round_to(dtype)).unwrap().to_vec::<f32>().unwrap();
            for (&value, got) in values.iter().zip(rounded) {
                let want = match dtype {
                    DType::F16 => kiln::f16::from_f32(value).to_f32(),
                    DType::BF16 => kiln::bf16::from_f32(value).to_f32(),
                    _ => value,
                };
                assert!(
                    got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                    "{value:e} as {dtype}: {got:e}"
                );
            }
        }
        let refusal = session.eval(Expr::from(&x).round_to(DType::I32)).unwrap_err();
        assert!(refusal.to_string().contains("`round_to` takes f32, f16 or bf16"), "{refusal}");
    }
}
