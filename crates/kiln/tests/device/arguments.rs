//! Bad arguments get an error that names the cause, before anything is launched.

use std::fmt::Debug;

use kiln::{
    DType, Error, Session, Tensor,
    ops::{Add, Attention, Expr, Linear, Matmul, Pad, Reduce, Reduction, RmsNorm, Rope, Weight},
};

use crate::SESSIONS;

fn ones(session: &Session, shape: &[usize]) -> Tensor {
    session.tensor(&vec![1.0f32; shape.iter().product()], shape).unwrap()
}

#[track_caller]
fn refused<T: Debug>(result: kiln::Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}

#[test]
fn shapes_that_clash_are_named() {
    let s = &SESSIONS[0];
    let (a, b) = (ones(s, &[2, 3]), ones(s, &[4, 5]));
    refused(s.matmul(&a, &b), &["matmul", "[2, 3]", "[4, 5]"]);
    refused(s.matmul(&ones(s, &[]), &b), &["matmul", "`a`"]);
    refused(s.add(&a, &b), &["add", "[2, 3]", "[4, 5]"]);
    refused(s.swiglu(&a, &b), &["swiglu", "`gate`", "`up`"]);
    refused(s.softmax(&a, 2), &["softmax", "dimension 2"]);
    refused(s.softmax(&a, isize::MIN), &["softmax", "out of range"]);
    refused(s.argmax(&ones(s, &[2, 0]), -1), &["argmax", "empty"]);
    refused(s.rms_norm(&a, &ones(s, &[4]), 1e-5), &["rms_norm", "`weight`", "[4]"]);
    refused(s.run(&Linear::new(&a, Weight::pack(&b).unwrap())), &["linear", "[2, 3]", "5 inputs"]);
    refused(s.run(&Linear::new(&a, &a).bias(&b)), &["linear", "`bias`", "[2]"]);
    refused(s.run(&Linear::new(&a, &a).residual(&b)), &["linear", "`residual`", "[2, 2]"]);
    refused(s.run(&Linear::new(&a, &a).gated()), &["linear", "[2, 3]", "gated"]);
    refused(s.run(&Linear::new(&a, &ones(s, &[2, 4, 3]))), &["linear", "[2, 4, 3]", "gated"]);
    refused(s.run(&Linear::new(&a, &a).rms_norm(&b, 1e-5)), &["linear", "`norm_weight`", "[3]"]);
    refused(s.tensor(&[1.0f32; 5], [2, 3]), &["[2, 3]", "5 were given"]);

    let (q, kv) = (ones(s, &[1, 3, 2, 4]), ones(s, &[1, 2, 2, 4]));
    refused(s.run(&Attention::new(&q, &kv, &kv)), &["attention", "3 heads", "2 heads"]);
    refused(s.run(&Attention::new(&a, &kv, &kv)), &["attention", "`q`", "batch, heads"]);
    refused(
        s.run(&Rope::new(&q, &a, &a, &s.tensor(&[0, 1], [2]).unwrap())),
        &["rope", "3 pairs", "4 features"],
    );
    let [short, table] = [1, 2].map(|rows| ones(s, &[rows, 2]));
    refused(s.run(&Rope::in_order(&q, &short, &short)), &["rope", "2 tokens", "1 positions"]);
    refused(s.run(&Rope::in_order(&q, &table, &table).cache(&q)), &["rope", "needs `positions`"]);
}

#[test]
fn types_and_values_that_make_no_sense_are_named() {
    let s = &SESSIONS[0];
    let (floats, ints) = (ones(s, &[2]), s.tensor(&[0, 1], [2]).unwrap());
    refused(s.add(&floats, &ints), &["add", "`b` is i32", "f32"]);
    refused(s.index_select(&floats, 0, &floats), &["index_select", "`index` is f32"]);
    refused(s.eval(Expr::from(&floats) & &ints), &["map", "`bitwise_and`"]);
    refused(s.eval(Expr::product()), &["`product`"]);
    refused(s.run(&Pad::new(&ints, [[1, 1]]).value(0.5)), &["pad", "0.5", "i32"]);
    let endless = (0..100_000).fold(Expr::from(&floats), |x, _| x.abs());
    refused(s.run(&Reduce::new(Reduction::Sum, endless, [0])), &["reduce", "steps", "256"]);
    refused(floats.to_vec::<i32>(), &["f32", "i32"]);
    refused(s.run(&RmsNorm::new(&floats, f32::NAN)), &["rms_norm", "`eps`"]);
    let q = ones(s, &[1, 1, 1, 2]);
    refused(s.run(&Attention::new(&q, &q, &q).scale(f32::INFINITY)), &["attention", "`scale`"]);
    refused(s.run(&Attention::new(&q, &q, &q).softcap(0.0)), &["attention", "`softcap`"]);
    refused(s.run(&Attention::new(&q, &q, &q).dropout(1.0, 0)), &["attention", "`dropout`"]);
    refused(s.run(&Attention::new(&q, &q, &q).mask(&floats)), &["attention", "`mask`", "[1, 1, 1, 1]"]);
    refused(s.context().run(&Add::new(&floats, &floats), None, Some("fastest")), &["add", "`fastest`"]);
}

#[test]
fn views_stay_inside_their_buffer() {
    let x = ones(&SESSIONS[0], &[2, 3]);
    assert!(x.as_strided([2, 2], [3, 1], 1).is_ok());
    refused(x.as_strided([2, 2], [3, 1], 2), &["as_strided", "6 elements"]);
    refused(x.as_strided([2], [usize::MAX], 0), &["limit"]);
    refused(x.slice(1, 2..4), &["2..4"]);
    refused(x.transpose(0, 1).unwrap().reshape([6]), &["reshape"]);
}

#[test]
fn sizes_past_a_limit_are_refused_without_allocating() {
    for s in SESSIONS.iter() {
        let too_large = |result| assert!(matches!(result, Err(Error::TooLarge { .. })), "{result:?}");
        too_large(s.empty([usize::MAX, 2], DType::F32));
        let column = ones(s, &[1, 1]).broadcast_to([1 << 20, 1]).unwrap();
        too_large(s.matmul(&column, &column.transpose(0, 1).unwrap()));
        too_large(s.add(&column, &column.transpose(0, 1).unwrap()));
        let spread = |shape: &[usize]| ones(s, &[]).broadcast_to(shape).unwrap();
        refused(
            s.matmul(&spread(&[1 << 17, 1 << 17]), &spread(&[128, 1 << 17, 1])),
            &["matmul", "`a`", "[128]"],
        );
        let deep = s.empty([1 << 17], DType::I8).unwrap();
        refused(s.matmul(&deep, &deep), &["131072", "i8"]);
        let wide = ones(s, &[1, 1, 1, 513]);
        too_large(s.run(&Attention::new(&wide, &wide, &wide)));
    }
}

#[test]
fn an_output_that_overlaps_is_refused_and_left_as_it_was() {
    for s in SESSIONS.iter() {
        let both = ones(s, &[4, 2]);
        let rows = |range| both.slice(0, range).unwrap();
        let product = Matmul::new(&rows(0..2), &rows(0..2));
        refused(s.run_into(&product, &rows(1..3)), &["matmul", "overlaps `a`"]);
        refused(s.run_into(&product, &rows(3..4).broadcast_to([2, 2]).unwrap()), &["overlaps itself"]);
        refused(s.run_into(&product, &rows(3..4)), &["`out`", "[1, 2]", "[2, 2]"]);
        refused(s.run_into(&product, &rows(0..2)), &["matmul", "overlaps `a`"]);
        let sum = Add::new(&rows(0..2), &rows(2..4));
        refused(s.run_into(&sum, &rows(0..2).transpose(0, 1).unwrap()), &["add", "overlaps `a`"]);
        assert_eq!(both.to_vec::<f32>().unwrap(), [1.0; 8]);

        s.run_into(&product, &rows(2..4)).unwrap();
        assert_eq!(both.to_vec::<f32>().unwrap(), [1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);
    }
}

#[test]
fn a_tensor_of_another_session_is_refused() {
    let (ours, theirs) = (&SESSIONS[0], Session::named(SESSIONS[0].backend()).unwrap());
    let (own, foreign) = (ones(ours, &[2]), ones(&theirs, &[2]));
    refused(ours.add(&own, &foreign), &["add", "`b`", "another session"]);
    refused(ours.copy_into(&own, &foreign), &["`out`", "another session"]);
    assert!(ours.clone().add(&own, &own).is_ok());
}
