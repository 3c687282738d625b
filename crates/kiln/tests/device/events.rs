//! Events complete by themselves, in order, and carry failures.

use std::time::{Duration, Instant};

use kiln::{Error, Event, KernelHandle, Recording, Session, Tensor, cubecl::future::block_on, ops::Linear};

use crate::{SESSIONS, grids::Numbering};

#[test]
fn what_threads_share_is_send_and_sync() {
    fn shared<T: Send + Sync>() {}
    shared::<(Session, Tensor, Event, KernelHandle<Linear>, Recording)>();
}

/// A session with no other test's failures in it.
fn fresh(session: &Session) -> Session {
    Session::named(session.backend()).unwrap()
}

#[test]
fn an_event_completes_with_nobody_waiting() {
    for s in SESSIONS.iter().map(fresh) {
        let x = s.tensor(&[1.0f32], [1]).unwrap();
        let (first, _sum, last) = (s.event(), s.add(&x, &x).unwrap(), s.event());
        drop((s, x, _sum));
        let deadline = Instant::now() + Duration::from_secs(600);
        while !last.is_done() {
            assert!(Instant::now() < deadline, "the event never completes");
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(first.is_done());
    }
}

#[test]
fn events_can_be_awaited_and_waited_for_on_other_threads() {
    for s in SESSIONS.iter().map(fresh) {
        let x = s.tensor(&[1.0f32; 4096], [64, 64]).unwrap();
        let before = Instant::now();
        let (start, _product, end) = (s.event(), s.matmul(&x, &x).unwrap(), s.event());
        let waiter = std::thread::spawn({
            let end = end.clone();
            move || end.wait()
        });
        assert_eq!((block_on(end.clone()), waiter.join().unwrap()), (Ok(()), Ok(())));
        let time = end.since(&start).unwrap();
        assert!(Duration::ZERO < time && time < before.elapsed());
        assert!(start.since(&end).unwrap_err().to_string().contains("later"));
    }
}

#[test]
fn events_carry_a_failure_until_one_has_returned_it() {
    for s in SESSIONS.iter().map(fresh) {
        let (table, index) = (s.tensor(&[1.0f32], [1]).unwrap(), s.tensor(&[1], [1]).unwrap());
        let before = s.event();
        drop(s.index_select(&table, 0, &index).unwrap());
        let (first, second) = (s.event(), s.event());
        let error = Error::IndexOutOfRange { op: "index_select", argument: "index", position: 0, bound: 1 };
        assert_eq!((before.wait(), first.wait(), block_on(second)), (Ok(()), Err(error.clone()), Err(error)));

        s.add(&table, &table).unwrap();
        assert_eq!(s.event().wait(), Ok(()));
        s.run(&Numbering { len: 1, broken: true }).unwrap();
        assert!(matches!(s.event().wait(), Err(Error::Device { op: "numbering", .. })));
    }
}
