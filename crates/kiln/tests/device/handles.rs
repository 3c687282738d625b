//! Handles run the problem that they were prepared for, and no other.

use kiln::{
    DType, Error, Session,
    ops::{Activation, Add, IndexSelect, Linear, Matmul, RmsNorm},
};

use crate::{CORES, SESSIONS, grids::Numbering};

#[test]
fn a_handle_runs_new_tensors_on_its_variant() {
    for s in SESSIONS.iter() {
        let blank = s.empty([2, 2], DType::F32).unwrap();
        let variant = if s.backend() == "cpu" { "cores" } else { "tiles" };
        assert_ne!(s.prepare(&Matmul::new(&blank, &blank)).unwrap().variant(), variant);
        let handle = s.context().prepare(&Matmul::new(&blank, &blank), Some(variant)).unwrap();
        assert_eq!(handle.variant(), variant);

        let a = s.tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]).unwrap();
        let square = handle.run(&Matmul::new(&a, &a)).unwrap();
        handle.clone().run_into(&Matmul::new(&square, &a), &blank).unwrap();
        assert_eq!(blank.to_vec::<f32>().unwrap(), [37.0, 54.0, 81.0, 118.0]);
    }
}

#[test]
fn a_handle_tells_apart_views_and_buffers_that_were_one() {
    for s in SESSIONS.iter() {
        let all = s.tensor(&(0..16).map(|at| at as f32).collect::<Vec<_>>(), [16]).unwrap();
        let (one, hundred) = (s.tensor(&[1.0f32], [1]).unwrap(), s.tensor(&[100.0f32], [1]).unwrap());
        let handle = s.prepare(&Add::new(&one, &one)).unwrap();
        let sum = |a, b| handle.run(&Add::new(a, b)).unwrap().to_vec::<f32>().unwrap()[0];
        assert_eq!([sum(&one, &one), sum(&one, &hundred), sum(&hundred, &hundred)], [2.0, 101.0, 200.0]);
        // More offsets than it keeps arguments for, twice over.
        let elements: Vec<_> = (0..16).map(|at| all.slice(0, at..at + 1).unwrap()).collect();
        for at in (0..16).chain(0..16) {
            assert_eq!(sum(&elements[at], &hundred), 100.0 + at as f32);
        }
    }
}

#[test]
fn a_handle_refuses_other_options() {
    let s = &SESSIONS[0];
    let (x, row) = (s.empty([2, 2], DType::F32).unwrap(), s.empty([2], DType::F32).unwrap());
    let linear = |eps| Linear::new(&x, &x).rms_norm(&row, eps);
    let handle = s.prepare(&linear(0.5)).unwrap();
    assert!(handle.run(&linear(0.5)).is_ok() && handle.run(&linear(0.25)).is_err());
    assert!(handle.run(&linear(0.5).activation(Activation::Relu)).is_err());
    assert!(s.prepare(&RmsNorm::new(&x, 0.5)).unwrap().run(&RmsNorm::new(&x, 0.25)).is_err());
}

#[test]
fn a_handle_checks_every_call() {
    let s = &SESSIONS[0];
    let (small, large) = (s.empty([2, 2], DType::F32).unwrap(), s.empty([3, 3], DType::F32).unwrap());
    let handle = s.prepare(&Matmul::new(&small, &small)).unwrap();
    let message = handle.run(&Matmul::new(&large, &large)).unwrap_err().to_string();
    assert!(["prepared for", "[2, 2]", "[3, 3]"].iter().all(|word| message.contains(word)), "{message}");
    assert!(matches!(handle.run_into(&Matmul::new(&small, &small), &small), Err(Error::Aliasing { .. })));
    let foreign = Session::named(s.backend()).unwrap().empty([2, 2], DType::F32).unwrap();
    assert!(matches!(handle.run(&Matmul::new(&small, &foreign)), Err(Error::ForeignTensor { .. })));
}

#[test]
fn preparing_finds_a_broken_kernel_but_ignores_the_contents_of_inputs() {
    for s in SESSIONS.iter().map(|s| Session::named(s.backend()).unwrap()) {
        let broken = s.prepare(&Numbering { len: 1, broken: true });
        assert!(broken.unwrap_err().to_string().contains("on purpose"));
        let (table, index) = (s.tensor(&[1.0f32], [1]).unwrap(), s.tensor(&[7], [1]).unwrap());
        s.prepare(&IndexSelect::new(&table, 0, &index)).unwrap();
        assert_eq!(s.event().wait(), Ok(()));
    }
}

#[test]
fn eight_threads_share_a_handle_for_many_launches() {
    let _turn = CORES.lock();
    for s in SESSIONS.iter() {
        // A software GPU is too slow for more.
        let launches = if s.backend() == "cpu" { 12_500 } else { 500 };
        let one = s.tensor(&[1.0f32; 1024], [1024]).unwrap();
        let handle = s.prepare(&Add::new(&one, &one)).unwrap();
        let count = |start: f32| {
            let first = s.tensor(&[start; 1024], [1024]).unwrap();
            let sum = (0..launches).fold(first, |sum, _| handle.run(&Add::new(&sum, &one)).unwrap());
            assert_eq!(sum.to_vec::<f32>().unwrap(), [start + launches as f32; 1024]);
        };
        std::thread::scope(|scope| {
            for start in 0..8 {
                scope.spawn(move || count(start as f32));
            }
        });
    }
}
