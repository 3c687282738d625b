//! A failure on the device reaches whoever reads a result that depends on it, and nobody else.

use kiln::{
    DType, Error,
    ops::{Cast, Rope},
};
use kiln_launch::{Context, MAX_NARROW};

use crate::{SESSIONS, grids::Numbering, say};

#[test]
fn a_bad_index_fails_its_dependents_alone() {
    for s in SESSIONS.iter() {
        let table = s.tensor(&[1.0f32, 2.0, 3.0], [3]).unwrap();
        let select = |index: &[i64]| s.index_select(&table, 0, &s.tensor(index, [2]).unwrap()).unwrap();
        for bad in [3, -1, 1 << 32] {
            let (before, failed, after) = (select(&[2, 0]), select(&[0, bad]), select(&[1, 1]));
            let (dependent, sound) = (s.add(&failed, &before).unwrap(), s.add(&before, &after).unwrap());
            let error =
                Error::IndexOutOfRange { op: "index_select", argument: "index", position: 1, bound: 3 };
            assert_eq!(sound.to_vec::<f32>().unwrap(), [5.0, 3.0]);
            assert_eq!(dependent.to_vec::<f32>(), Err(error.clone()));
            assert_eq!(failed.to_vec::<f32>(), Err(error));
        }
    }
}

#[test]
fn a_bad_position_is_found_among_many_launches() {
    for s in SESSIONS.iter() {
        let (x, table) =
            (s.tensor(&[1.0f32; 2], [1, 1, 1, 2]).unwrap(), s.tensor(&[1.0f32], [1, 1]).unwrap());
        let positions = [0, 1].map(|position| s.tensor(&[position], [1]).unwrap());
        let turn =
            |at: usize| s.run(&Rope::new(&x, &table, &table, &positions[usize::from(at == 100)])).unwrap();
        let results: Vec<_> = (0..300).map(turn).collect();
        let failed: Vec<_> = (0..300).filter(|&at| results[at].to_vec::<f32>().is_err()).collect();
        assert_eq!(failed, [100]);
    }
}

#[test]
fn a_failure_outlasts_a_partial_write_but_not_a_whole_one() {
    for s in SESSIONS.iter() {
        let good = s.tensor(&[1.0f32, 2.0], [2]).unwrap();
        let failed = s.index_select(&good, 0, &s.tensor(&[0, 2], [2]).unwrap()).unwrap();
        s.copy_into(&good.slice(0, 0..1).unwrap(), &failed.slice(0, 0..1).unwrap()).unwrap();
        assert!(failed.to_vec::<f32>().is_err());
        s.copy_into(&good, &failed).unwrap();
        assert_eq!(failed.to_vec::<f32>().unwrap(), [1.0, 2.0]);
    }
}

#[test]
fn a_kernel_that_does_not_compile_is_an_error_and_the_device_survives() {
    for s in SESSIONS.iter() {
        let good = s.tensor(&[1.0f32], [1]).unwrap();
        let dependent = s.add(&s.run(&Numbering { len: 1, broken: true }).unwrap(), &good).unwrap();
        let error = dependent.to_vec::<f32>().unwrap_err();
        assert!(
            matches!(&error, Error::Device { op: "numbering", reason } if reason.contains("on purpose")),
            "{error}"
        );
        assert_eq!(s.add(&good, &good).unwrap().to_vec::<f32>().unwrap(), [2.0]);
    }
}

#[test]
fn a_failed_allocation_is_an_error_and_the_session_survives() {
    for s in SESSIONS.iter() {
        let len = MAX_NARROW;
        if !s.device().name.starts_with("llvmpipe") {
            say(&format!("\nNOT RUN on {}: no tensor is sure to fail to allocate there", s.backend()));
            continue;
        }
        // Without kiln's own check of the limit, the device has to refuse.
        let mut device = s.device().clone();
        device.max_buffer_bytes = usize::MAX;
        let context = Context::new(s.context().client(), device);
        assert!(matches!(context.empty(&[len], DType::I64), Err(Error::Device { .. })));
        let one = context.tensor(&[7i64], &[1]).unwrap();
        let copy =
            |len| context.run(&Cast::new(&one.broadcast_to([len]).unwrap(), DType::I64), None, None).unwrap();
        assert!(matches!(copy(len).slice(0, 0..1).unwrap().to_vec::<i64>(), Err(Error::Device { .. })));
        assert_eq!(copy(2).to_vec::<i64>().unwrap(), [7, 7]);
    }
}
