//! Opening devices, and sharing them.

use kiln::{
    DType, DynOp, Error, Session, bf16, json,
    ops::{Add, Expr, Matmul},
};

use crate::SESSIONS;

#[test]
fn auto_prefers_any_hardware_to_a_software_adapter() {
    let is_software = |session: &Session| session.device().name.contains("llvmpipe");
    assert_eq!(is_software(&Session::auto().unwrap()), SESSIONS.iter().all(is_software));
}

#[test]
#[cfg(feature = "cuda")]
fn cuda_opens_or_says_what_the_machine_lacks() {
    if let Err(error) = Session::named("cuda") {
        let message = error.to_string();
        assert!(["driver", "NVRTC", "headers"].iter().any(|part| message.contains(part)), "{message}");
        assert!(Session::auto().ok().is_none_or(|session| session.backend() != "cuda"));
    }
}

#[test]
fn an_unknown_backend_lists_the_choices() {
    let message = Session::named("tpu").unwrap_err().to_string();
    assert!(
        ["`tpu`", "cuda", "wgpu", "cpu", "feature"].iter().all(|word| message.contains(word)),
        "{message}"
    );
}

#[test]
#[cfg(feature = "cpu")]
fn a_runtime_opens_by_type() {
    let session = Session::on::<kiln::cubecl::cpu::CpuRuntime>(&Default::default()).unwrap();
    let x = session.tensor(&[1.5f32], []).unwrap();
    assert_eq!(session.backend(), "cpu");
    assert_eq!(session.add(&x, &x).unwrap().to_vec::<f32>().unwrap(), [3.0]);
}

#[test]
fn views_read_back_in_row_major_order() {
    for s in SESSIONS.iter() {
        let x = s.tensor(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0].map(bf16::from_f32), [2, 3]).unwrap();
        let view = x.slice(1, 1..3).unwrap().transpose(0, 1).unwrap();
        assert_eq!(view.to_f64().unwrap(), [1.0, 4.0, 2.0, 5.0]);
        assert_eq!(
            x.slice(0, 1..2).unwrap().broadcast_to([2, 3]).unwrap().to_f64().unwrap(),
            [3.0, 4.0, 5.0].repeat(2)
        );
        assert_eq!(s.empty([3, 0], DType::I64).unwrap().to_vec::<i64>().unwrap(), [0i64; 0]);
    }
}

#[test]
fn work_is_ordered_across_threads() {
    for s in SESSIONS.iter() {
        let (sum, one) = (s.tensor(&[0.0f32; 64], [64]).unwrap(), s.tensor(&[1.0f32; 64], [64]).unwrap());
        for round in 1..=20 {
            let increase = || s.copy_into(&s.add(&sum, &one).unwrap(), &sum).unwrap();
            std::thread::scope(|scope| scope.spawn(increase).join().unwrap());
            assert_eq!(sum.to_vec::<f32>().unwrap(), [round as f32; 64]);
        }
    }
}

#[test]
fn an_operator_runs_boxed_by_name_and_on_a_named_variant() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let x = s.tensor(&[1.0f32, -2.0, 3.0, 4.0], [2, 2])?;
        let boxed: Vec<Box<dyn DynOp + Send + Sync>> =
            vec![Box::new(Matmul::new(&x, &x)), Box::new(Add::new(&x, &x))];
        for (op, want) in boxed.iter().zip([[-5.0, -10.0, 15.0, 10.0], [2.0, -4.0, 6.0, 8.0]]) {
            let variant = s.variants(op)?[0];
            let named = s.call(op.op_name(), &[("a", &x), ("b", &x)], json!(null))?;
            for result in [&s.run(op)?, s.run_variant(&**op, variant, &[])?.first(), named.first()] {
                assert_eq!(result.to_vec::<f32>()?, want);
            }
            assert!(matches!(s.run_variant(op, "none", &[]), Err(Error::UnsupportedVariant { .. })));
        }
        assert_eq!(s.call("relu", &[("x", &x)], json!({}))?.first().to_vec::<f32>()?, [1.0, 0.0, 3.0, 4.0]);
        let refusal = |name, attributes| s.call(name, &[("x", &x)], attributes).unwrap_err().to_string();
        assert!(refusal("sofmax", json!({})).contains("softmax"));
        assert!(refusal("softmax", json!({ "dim": 0, "dims": 0 })).contains("`dims`"));
        assert!(refusal("softmax", json!(0)).contains("an object"));
    }
    Ok(())
}

#[test]
fn calls_of_one_layout_keep_their_own_options_and_buffers() -> kiln::Result<()> {
    for s in SESSIONS.iter() {
        let (x, y) = (s.tensor(&[3.0f32; 4], [4])?, s.tensor(&[2.0f32; 4], [4])?);
        let sums = [s.add(&x, &x)?, s.add(&x, &y)?, s.add(&y, &y)?, s.add(&y, &x)?];
        assert_eq!(sums.map(|sum| sum.to_vec::<f32>().unwrap()[0]), [6.0, 5.0, 4.0, 5.0]);
        // More constants than the cache keeps for one layout, twice over.
        for factor in (0..24).map(|at| (at % 12) as f32) {
            assert_eq!(s.eval(Expr::from(&x) * factor)?.to_vec::<f32>()?, [3.0 * factor; 4]);
        }
        let zeros =
            [0.0f32, -0.0].map(|zero| s.eval(Expr::from(&x) * zero).unwrap().to_vec::<f32>().unwrap()[0]);
        assert_eq!(zeros.map(f32::is_sign_negative), [false, true]);
    }
    Ok(())
}
