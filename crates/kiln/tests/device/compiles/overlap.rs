//! What runs while a kernel compiles, and what must not. Each test has factors of its own.

use std::{thread, time::Duration};

use super::*;

fn await_compile(factor: f32) {
    let has_begun = |_| {
        thread::sleep(Duration::from_millis(1));
        is_being_compiled(factor)
    };
    assert!((0..50_000).any(has_begun), "the compile for {factor} never began");
}

#[test]
fn other_work_runs_while_a_thread_waits_for_a_compile() {
    let (s, gate) = (cpu(), hold(101.0));
    let slow = scale(&s, &number(&s, 2.0), 101.0);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| read(&slow));
        await_compile(101.0);
        let (sibling, apart) = (s.stream(), cpu());
        for (other, factor) in [(&s, 102.0), (&sibling, 103.0), (&apart, 104.0)] {
            assert_eq!(read(&scale(other, &number(other, 1.0), factor)), factor);
        }
        sibling.sync().and(sibling.event().wait()).and(apart.sync()).unwrap();
        assert!(!waiter.is_finished());
        drop(gate);
        assert_eq!(waiter.join().unwrap(), 202.0);
    });
}

#[test]
fn the_kernels_of_queued_work_compile_side_by_side() {
    if thread::available_parallelism().unwrap().get() < 2 {
        return crate::say("\nNOT RUN: compiling side by side takes two cores");
    }
    // Other tests' compiles would take the threads.
    if role().is_none() {
        return drop(succeed(&mut child("alone")));
    }
    let (s, gates) = (cpu(), [hold(201.0), hold(202.0)]);
    let result = scale(&s, &scale(&s, &number(&s, 1.0), 201.0), 202.0);
    let event = s.event();
    [201.0, 202.0].into_iter().for_each(await_compile);
    drop(gates);
    assert_eq!((event.wait(), read(&result)), (Ok(()), 201.0 * 202.0));
}

#[test]
fn nothing_overtakes_a_compiling_call_whose_buffers_it_shares() {
    let (s, gate) = (cpu(), hold(301.0));
    let (sibling, [x, y, z]) = (s.stream(), [2.0, 0.0, 5.0].map(|value| number(&s, value)));
    assert_eq!(read(&s.add(&z, &z).unwrap()), 10.0);
    s.run_into(&Scale(x.clone(), 301.0), &y).unwrap();
    let done = s.event();
    // A read after the write, a write after that read, and a write after the compiling call's own read.
    let sum = sibling.add(&y, &z).unwrap();
    [(&y, 7.0f32), (&z, 1.0), (&x, 9.0)]
        .into_iter()
        .for_each(|(tensor, value)| tensor.write(&[value]).unwrap());
    let follower = s.stream();
    follower.wait(&done).unwrap();
    let followed = follower.event();
    await_compile(301.0);
    let free = s.stream();
    assert_eq!(read(&number(&free, 4.0)), 4.0);
    assert!(!done.is_done() && !followed.is_done());
    drop(gate);
    assert_eq!([&sum, &x, &y, &z].map(read), [607.0, 9.0, 7.0, 1.0]);
    assert!(followed.wait().is_ok() && done.is_done());
}
