//! Streams share tensors, and keep the order of the calls wherever it matters.

use kiln::{Error, Session, ops::Add};

use crate::SESSIONS;

#[test]
fn reads_and_writes_on_any_stream_keep_their_order() {
    for s in SESSIONS.iter() {
        // More streams than lanes, so that some share one.
        let streams: Vec<_> = (0..5).map(|_| s.stream()).chain([s.clone()]).collect();
        let (sum, one) = (s.tensor(&[0.0f32; 4096], [4096]).unwrap(), s.tensor(&[1.0f32], [1]).unwrap());
        let mut copies = Vec::new();
        for round in 0..60 {
            let [writer, reader] = [round, round * round + 1].map(|at| &streams[at % streams.len()]);
            writer.run_into(&Add::new(&sum, &one), &sum).unwrap();
            copies.push(reader.add(&sum, &sum).unwrap());
            if round % 7 == 0 {
                assert_eq!(sum.to_vec::<f32>().unwrap(), [(round + 1) as f32; 4096]);
            }
        }
        for (round, copy) in copies.iter().enumerate() {
            assert_eq!(copy.to_vec::<f32>().unwrap(), [2.0 * (round + 1) as f32; 4096]);
        }
    }
}

#[test]
fn a_recording_sees_the_writes_of_other_streams() {
    for s in SESSIONS.iter() {
        let (other, one) = (s.stream(), s.tensor(&[1.0f32], [1]).unwrap());
        let [x, y] = [(); 2].map(|()| s.tensor(&[0.0f32], [1]).unwrap());
        let mut recording = s.stream().recording();
        recording.push(Add::new(&x, &x), &y).unwrap();
        for _ in 0..5 {
            other.run_into(&Add::new(&y, &one), &x).unwrap();
            recording.replay().unwrap();
        }
        assert_eq!(y.to_vec::<f32>().unwrap(), [62.0]);
    }
}

#[test]
fn a_failure_reaches_only_the_streams_that_wait_for_it() {
    for s in SESSIONS.iter().map(|s| Session::named(s.backend()).unwrap()) {
        let (table, index) = (s.tensor(&[1.0f32], [1]).unwrap(), s.tensor(&[1], [1]).unwrap());
        let (failing, apart) = (s.stream(), s.stream());
        drop(failing.index_select(&table, 0, &index).unwrap());
        drop(apart.add(&table, &table).unwrap());
        let failed = failing.event();
        let error = Error::IndexOutOfRange { op: "index_select", argument: "index", position: 0, bound: 1 };
        for waiting in [s.stream(), Session::named(s.backend()).unwrap()] {
            waiting.wait(&failed).unwrap();
            assert_eq!(waiting.event().wait(), Err(error.clone()));
            assert!(failed.is_done());
            assert_eq!(waiting.event().wait(), Ok(()));
        }
        assert_eq!((apart.event().wait(), s.event().wait()), (Ok(()), Ok(())));
        assert_eq!(failing.event().wait(), Err(error));
    }
}
