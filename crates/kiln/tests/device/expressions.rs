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
