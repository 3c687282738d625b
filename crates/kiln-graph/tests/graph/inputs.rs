//! What a run does with its inputs: weights, updates in place, sizes and memory.

use kiln::{
    DType::{F32, I8, I32},
    Result, Session, Tensor,
    ops::{Binary, Expr, Map, Reduction, Unary},
    tune::{Policy, Timing},
};
use kiln_graph::{ConvOptions, Explanation, Graph, Input, Plan, Slice, freeze};

use crate::{SESSIONS, assert_close, values};

/// `relu(x @ weight.T)`, and the convolution of `images` with `filter`.
fn layers(session: &Session, rows: usize) -> Result<(Plan, [Tensor; 4])> {
    let inputs = [&[rows, 20][..], &[24, 20], &[1, 3, 6, 6], &[4, 3, 3, 3]]
        .map(|shape| values(session, shape, F32, 1));
    let mut g = Graph::new(session);
    let [x, weight, images, filter] = inputs.each_ref().map(|input| g.input(input.shape(), F32).unwrap());
    let y = g.transpose(weight, 0, 1).and_then(|weight| g.matmul(x, weight))?;
    let outputs = [g.unary(Unary::Relu, y)?, g.conv(images, filter, None, ConvOptions::default())?];
    Ok((g.plan(&outputs)?, inputs))
}

#[test]
fn a_changed_weight_is_used_as_changed() -> Result<()> {
    for session in SESSIONS.iter() {
        let (plan, inputs) = layers(session, 5)?;
        let before = plan.run(&inputs)?;
        for weight in [&inputs[1], &inputs[3]] {
            session.run_into(&Map::new(Expr::from(weight) * 2.0), weight)?;
        }
        for (after, before) in plan.run(&inputs)?.iter().zip(before) {
            assert_close(after, &session.eval(Expr::from(before) * 2.0)?, 0.0, "doubled");
        }
    }
    Ok(())
}

#[test]
fn a_frozen_weight_is_packed_once_and_cannot_be_written() -> Result<()> {
    for session in SESSIONS.iter() {
        let (plan, inputs) = layers(session, 5)?;
        let (want, frozen) = (plan.run(&inputs)?, [freeze(&inputs[1]), freeze(&inputs[3])]);
        let mut explanation = Explanation::default();
        for _ in 0..3 {
            let given: [Input; 4] =
                [(&inputs[0]).into(), (&frozen[0]).into(), (&inputs[2]).into(), (&frozen[1]).into()];
            let got = plan.run_explained(given, &mut explanation)?;
            got.iter().zip(&want).for_each(|(got, want)| assert_close(got, want, 0.0, "frozen"));
        }
        assert_eq!(["linear", "conv", "copy"].map(|operator| explanation.count(operator)), [3, 3, 1]);
        let refusal = session.run_into(&Map::like(0, &inputs[1]), &inputs[1]).unwrap_err();
        assert!(refusal.to_string().contains("read-only"), "{refusal}");
    }
    Ok(())
}

#[test]
fn a_filter_is_rearranged_once_and_keeps_its_values() -> Result<()> {
    for (session, may_overwrite) in SESSIONS.iter().flat_map(|session| [(session, true), (session, false)]) {
        let (plan, mut inputs) = layers(session, 5)?;
        let (want, filter) = (plan.run(&inputs)?, inputs[3].to_f64()?);
        assert!(plan.rearrange(1, &inputs[1], true)?.is_none());
        let moved = plan.rearrange(3, &inputs[3], may_overwrite)?.unwrap();
        assert_eq!((moved.to_f64()?, moved.buffer()?.is(&inputs[3].buffer()?)), (filter, may_overwrite));
        assert!(plan.rearrange(3, &moved, true)?.is_none());
        inputs[3] = moved;
        assert_close(&plan.run(&inputs)?[1], &want[1], 0.0, "rearranged");
    }
    Ok(())
}

#[test]
fn only_a_donated_tensor_that_nothing_else_needs_is_updated_in_place() -> Result<()> {
    for session in SESSIONS.iter() {
        for (is_donated, is_seen, is_broadcast) in
            [(true, false, false), (false, false, false), (true, true, false), (true, false, true)]
        {
            let row = session.tensor(&[1, 2], [1, 2])?.broadcast_to([2, 2])?;
            let (cache, mut g) =
                (if is_broadcast { row } else { session.cast(&row, I32)? }, Graph::new(session));
            let (old, part) = (g.input(&[2, 2], I32)?, g.full(&[], 7, I32)?);
            let (view, new) =
                (g.narrow(old, 0, 1..2)?, g.assign(old, &[(1..2).into(), (0..1).into()], part)?);
            let input = if is_donated { Input::Donated(cache.clone()) } else { cache.clone().into() };
            let outputs = g.plan(&[new, view][..1 + usize::from(is_seen)])?.run([input])?;
            assert_eq!(outputs[0].to_vec::<i32>()?, [1, 2, 7, 2]);
            assert_eq!(outputs[0].is(&cache), is_donated && !is_seen && !is_broadcast);
            assert!(outputs[0].is(&cache) || cache.to_vec::<i32>()? == [1, 2, 1, 2]);
        }
    }
    Ok(())
}

#[test]
fn another_size_compiles_nothing() -> Result<()> {
    for shared in SESSIONS.iter() {
        let session = Session::named(shared.backend())?;
        session.tuner().set_policy(Policy::Heuristic);
        let counters = session.counters(Timing::Sampled)?;
        let run = |rows: usize| {
            let (plan, inputs) = layers(&session, rows)?;
            plan.run(&inputs)?[0]
                .wait()
                .and_then(|()| counters.report())
                .map(|report| report.operators.iter().map(|row| row.compiles).sum::<u64>())
        };
        let first = run(65)?;
        assert_eq!([run(67)?, run(93)?, run(121)?], [first; 3]);
    }
    Ok(())
}

#[test]
fn a_long_graph_reuses_its_buffers() -> Result<()> {
    let Some(session) = SESSIONS.iter().find(|session| session.backend() == "cpu") else {
        kiln_check::say("NOT RUN: only the CPU tells its memory");
        return Ok(());
    };
    let (x, mut g) = (values(session, &[1024, 2048], F32, 0), Graph::new(session));
    let first = g.input(x.shape(), F32)?;
    // If they were all kept, these would take 800 MiB.
    let last = (0..100).try_fold(first, |y, _| g.softmax(y, 1, false))?;
    g.plan(&[last])?.run([x])?[0].wait()?;
    let usage = session.memory_usage()?;
    assert!(usage.bytes_reserved < 100 << 20, "{usage:?}");
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused_with_its_cause() -> Result<()> {
    let (session, mut g) = (&SESSIONS[0], Graph::new(&SESSIONS[0]));
    let (x, bytes) = (g.input(&[2, 3], F32)?, g.input(&[4], I8)?);
    let row = g.cast(bytes, F32)?;
    let refusals = [
        (g.binary(Binary::Add, x, bytes), "f32 and i8"),
        (g.binary(Binary::Add, x, row), "do not broadcast"),
        (g.binary(Binary::Div, bytes, bytes), "takes no i8"),
        (g.binary_scalar(Binary::Lt, bytes, 300), "300 is no i8"),
        (g.select(x, x, x), "must be bool"),
        (g.reshape(x, &[usize::MAX, 2]), "number of elements"),
        (g.permute(x, &[0, 0]), "no order"),
        (g.broadcast(x, &[1 << 40, 2, 3]), "past the limit"),
        (g.narrow(x, 1, Slice { start: 1, len: 2, step: usize::MAX }), "out of range"),
        (g.concat(&[x, row], 0), "differ outside"),
        (g.concat(&[], 0), "no parts"),
        (g.matmul(x, x), "inner lengths"),
        (g.reduce(Reduction::Sum, x, &[2]), "out of range"),
        (g.conv(x, x, None, ConvOptions::default()), "`x` has shape"),
        (g.input(&[1; 9], F32), "rank 9"),
    ];
    for (outcome, cause) in refusals {
        assert!(
            outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)),
            "{outcome:?} lacks `{cause}`"
        );
    }
    let (plan, wrong) = (g.plan(&[row])?, values(session, &[2, 3], F32, 0));
    assert!(plan.run([&wrong]).unwrap_err().to_string().contains("2 inputs, but is given 1"));
    assert!(plan.run([&wrong, &wrong]).unwrap_err().to_string().contains("input 1 is f32 of [2, 3]"));
    Ok(())
}
