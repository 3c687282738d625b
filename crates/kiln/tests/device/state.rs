//! An error destroys no good state, and is never silent.

use std::thread;

use kiln::cubecl::{self, prelude::*};
use kiln::{
    DType, Error, Result, Session, Tensor,
    ops::{
        AdamW, AdamWSettings, Add, CrossEntropy, IndexSelect, Linear, PageTable, PagedAppend, PagedAttention,
        Rope, ScatterAdd,
    },
};
use kiln_launch::{IndexFault, Op, OpLaunch, Output, Steps, Summary, View, ViewMut, launch};

use crate::SESSIONS;

fn floats(s: &Session, values: &[f32]) -> Tensor {
    s.tensor(values, [values.len()]).unwrap()
}

fn read(x: &Tensor) -> Result<Vec<f32>> {
    x.to_vec()
}

/// `[10, 20, 30][index]`.
fn pick(s: &Session, index: i32) -> Tensor {
    s.index_select(&floats(s, &[10.0, 20.0, 30.0]), 0, &s.tensor(&[index], [1]).unwrap()).unwrap()
}

fn increase(s: &Session, sum: &Tensor, by: &Tensor) {
    s.run_into(&Add::new(sum, by), sum).unwrap();
}

const BAD_PICK: Error =
    Error::IndexOutOfRange { op: "index_select", argument: "index", position: 0, bound: 3 };

#[test]
fn a_skipped_update_is_reported_once_by_its_state() {
    for s in SESSIONS.iter() {
        let sum = floats(s, &[1.0]);
        [0, 3, 1].into_iter().for_each(|index| increase(s, &sum, &pick(s, index)));
        let doubled = s.add(&sum, &sum).unwrap();
        assert_eq!(read(&doubled), Ok(vec![62.0]));
        assert_eq!([read(&sum), read(&sum)], [Err(BAD_PICK), Ok(vec![31.0])]);
    }
}

#[test]
fn a_failed_result_reports_only_the_updates_before_its_read() {
    for s in SESSIONS.iter() {
        let (sum, failed) = (floats(s, &[1.0]), pick(s, 3));
        increase(s, &sum, &failed);
        assert_eq!([read(&failed), read(&sum)], [Err(BAD_PICK), Ok(vec![1.0])]);
        increase(s, &sum, &failed);
        assert_eq!([read(&sum), read(&sum), read(&failed)], [Err(BAD_PICK), Ok(vec![1.0]), Err(BAD_PICK)]);

        let (first, second) = (pick(s, 3), pick(s, 3));
        [&first, &second].into_iter().for_each(|failed| increase(s, &sum, failed));
        assert_eq!([read(&first), read(&sum), read(&sum)], [Err(BAD_PICK), Err(BAD_PICK), Ok(vec![1.0])]);
    }
}

#[test]
fn a_result_of_stale_state_reports_the_failure_if_nothing_else_can() {
    for s in SESSIONS.iter() {
        let forward = |index| {
            let hidden = floats(s, &[1.0]);
            increase(s, &hidden, &pick(s, index));
            s.add(&hidden, &hidden).unwrap()
        };
        let (bad, good) = (forward(3), forward(0));
        assert_eq!([read(&good), read(&bad)], [Ok(vec![22.0]), Err(BAD_PICK)]);
    }
}

#[test]
fn hundreds_of_unread_failures_leave_the_state_readable() {
    for s in SESSIONS.iter() {
        let sum = floats(s, &[0.0]);
        (0..300).for_each(|at| increase(s, &sum, &pick(s, at % 2 * 3)));
        assert_eq!([read(&sum), read(&sum)], [Err(BAD_PICK), Ok(vec![1500.0])]);
    }
}

#[test]
fn a_failed_copy_into_one_view_spares_the_rest_of_the_buffer() {
    for s in SESSIONS.iter() {
        let cache = s.tensor(&[0.0f32; 6], [2, 3]).unwrap();
        let column = |at| cache.select(1, at).unwrap();
        [(0, 0), (1, 3), (2, 1)].into_iter().for_each(|(at, index)| {
            s.copy_into(&pick(s, index).broadcast_to([2]).unwrap(), &column(at)).unwrap()
        });
        assert_eq!(read(&s.add(&column(0), &column(2)).unwrap()), Ok(vec![30.0; 2]));
        assert_eq!([read(&column(1)), read(&cache), read(&cache)], [BAD_PICK; 3].map(Err));
        column(1).write(&[1.0f32, 2.0]).unwrap();
        assert_eq!(read(&cache), Ok(vec![10.0, 1.0, 20.0, 10.0, 2.0, 20.0]));
    }
}

#[test]
fn a_failed_output_recovers_when_its_views_are_overwritten_one_by_one() -> Result<()> {
    for s in SESSIONS.iter() {
        let out = s.empty([2, 4], DType::F32)?;
        s.copy_into(&pick(s, 3).broadcast_to([2, 4])?, &out)?;
        let halves = out.chunk(2, 1)?;
        halves[0].write(&[1.0f32; 4])?;
        assert_eq!([read(&halves[0]), read(&halves[1])], [Ok(vec![1.0; 4]), Err(BAD_PICK)]);
        (0..2).try_for_each(|row| halves[1].select(0, row)?.write(&[2.0f32; 2]))?;
        assert_eq!(read(&out), Ok([1.0, 1.0, 2.0, 2.0].repeat(2)));
    }
    Ok(())
}

#[test]
fn many_failed_views_spare_what_lies_between_them() -> Result<()> {
    for s in SESSIONS.iter() {
        let cache = s.tensor(&[5.0f32; 200], [2, 100])?;
        for at in (0..100).step_by(2) {
            s.copy_into(&pick(s, 3).broadcast_to([2])?, &cache.select(1, at)?)?;
        }
        for at in 0..100 {
            assert_eq!(
                read(&cache.select(1, at)?),
                if at % 2 == 0 { Err(BAD_PICK) } else { Ok(vec![5.0; 2]) }
            );
        }
    }
    Ok(())
}

#[test]
fn a_bad_label_leaves_the_weights_as_if_its_step_had_not_been_taken() -> Result<()> {
    for s in SESSIONS.iter() {
        let train = |labels: &[i32]| {
            let (x, one) = (s.tensor(&[1.0f32, -2.0], [1, 2])?, floats(s, &[1.0]));
            let [weight, m, v] = [0.5f32, 0.0, 0.0].map(|value| s.tensor(&[value; 6], [3, 2]).unwrap());
            for &label in labels {
                let layer = Linear::new(&x, &weight);
                let loss = CrossEntropy::new(&s.run(&layer)?, &s.tensor(&[label], [1])?);
                let grads = s.run_all(&layer.backward(&s.run(&loss.backward(&one))?), &[])?;
                let adamw = AdamW::new(AdamWSettings::default(), 1).tensor(
                    &weight,
                    grads.get("grad_weight")?,
                    &m,
                    &v,
                );
                s.run_all(&adamw, &adamw.state())?;
            }
            Ok::<_, Error>([weight, m, v])
        };
        let (clean, interrupted) = (train(&[0, 2])?, train(&[0, 7, 2])?);
        assert!(matches!(read(&interrupted[0]), Err(Error::IndexOutOfRange { argument: "target", .. })));
        assert_eq!(interrupted.each_ref().map(read), clean.each_ref().map(read));
        assert_ne!(read(&clean[0])?, [0.5; 6]);
    }
    Ok(())
}

/// Appends the value of `token` to the sequence in `page`, and gives the mean of its `length` values.
fn decode(s: &Session, [keys, values]: &[Tensor; 2], page: i32, length: i32, token: i32) -> Result<Tensor> {
    let table =
        PageTable::new(&s.tensor(&[page], [1, 1])?, &s.tensor(&[0, 1], [2])?, &s.tensor(&[length], [1])?);
    let (value, zero) = (pick(s, token).reshape([1, 1, 1])?, s.tensor(&[0.0f32], [1, 1, 1])?);
    s.run_all(&PagedAppend::new(&zero, &value, keys, values, &table), &[keys, values])?;
    s.run(&PagedAttention::new(&s.add(&value, &zero)?, keys, values, &table))
}

#[test]
fn two_threads_share_a_paged_cache_through_one_threads_errors() {
    for s in SESSIONS.iter() {
        let pools = [(); 2].map(|()| s.tensor(&[0.0f32; 32], [2, 1, 16, 1]).unwrap());
        let mean = |page, length, token| decode(s, &pools, page, length, token).and_then(|mean| read(&mean));
        thread::scope(|scope| {
            scope.spawn(|| {
                (1..=16).for_each(|length| assert!((mean(0, length, 1).unwrap()[0] - 20.0).abs() < 1e-4))
            });
            for length in 1..=16 {
                assert_eq!(mean(1, length, 3), Err(BAD_PICK));
                assert!((mean(1, length, 2).unwrap()[0] - 30.0).abs() < 1e-4);
            }
        });
        let want = [[20.0; 16], [30.0; 16]].concat();
        assert_eq!(read(&pools[1]), Ok(want.clone()));

        // A bad table is found before anything is appended.
        drop(decode(s, &pools, 0, 17, 0).unwrap());
        assert!(matches!(read(&pools[1]), Err(Error::IndexOutOfRange { op: "paged_append", .. })));
        assert_eq!(read(&pools[1]), Ok(want));
    }
}

#[test]
fn operators_check_their_indices_before_they_update_in_place() -> Result<()> {
    for s in SESSIONS.iter() {
        let (index, ones) = (s.tensor(&[1, 2], [2])?, floats(s, &[1.0; 4]));
        let (x, source) = (floats(s, &[5.0, 6.0]), ones.slice(0, 0..2)?);
        for op in [ScatterAdd::new(&x, 0, &index, &source), ScatterAdd::slices(&x, 0, &index, &source)] {
            s.run_into(&op, &x)?;
            let error =
                Error::IndexOutOfRange { op: "scatter_add", argument: "index", position: 1, bound: 2 };
            assert_eq!([read(&x), read(&x)], [Err(error), Ok(vec![5.0, 6.0])]);
        }
        let (cache, table) = (s.tensor(&[7.0f32; 4], [1, 1, 2, 2])?, ones.reshape([4, 1])?);
        s.run_into(&Rope::new(&ones.reshape([1, 1, 2, 2])?, &table, &table, &index).cache(&cache), &cache)?;
        let error = Error::IndexOutOfRange { op: "rope", argument: "positions", position: 1, bound: 2 };
        assert_eq!([read(&cache), read(&cache)], [Err(error), Ok(vec![7.0; 4])]);
    }
    Ok(())
}

/// Sets one element of a row to 1, in the kernel that checks the index.
struct Hasty(Tensor, Tensor);

impl Op for Hasty {
    const NAME: &str = "hasty";
    const IN_PLACE: &[&str] = &["x"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0), ("index", &self.1)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Summary::new(Output::like(&self.0), 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let fault = launch.index_fault("index", self.0.numel())?;
        launch!(launch, hasty_kernel::launch, launch.rows_of(&self.1, 1), launch.rows_mut_of(out, 1)?, fault);
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let mut x = self.0.to_f64()?;
        x[self.1.to_f64()?[0] as usize] = 1.0;
        Ok(x)
    }
}

#[cube(launch, address_type = "dynamic")]
fn hasty_kernel(index: &View<i32>, x: &mut ViewMut<f32>, fault: &mut IndexFault) {
    let (start, at) =
        (x.start(0usize), fault.checked::<i32>(index.get::<i32>(index.start(0usize), 0usize), 0usize));
    x.set::<f32>(start, at, 1.0f32);
}

#[test]
fn state_that_a_faulting_kernel_has_written_stays_failed() -> Result<()> {
    for s in SESSIONS.iter() {
        let x = floats(s, &[0.0; 2]);
        s.run_into(&Hasty(x.clone(), s.cast(&pick(s, 3), DType::I32)?), &x)?;
        s.run_into(&Hasty(x.clone(), s.tensor(&[1], [1])?), &x)?;
        assert_eq!([read(&x), read(&x)], [Err(BAD_PICK), Ok(vec![0.0, 1.0])]);
        s.run_into(&Hasty(x.clone(), s.tensor(&[2], [1])?), &x)?;
        assert!(read(&x).is_err() && read(&x).is_err());
    }
    Ok(())
}

#[test]
fn a_replay_with_an_error_fails_as_a_whole_and_spares_the_others() -> Result<()> {
    for s in SESSIONS.iter() {
        let (index, mut recording) = (s.empty([1], DType::I32)?, s.recording());
        let [picked, sum, doubled] = [(); 3].map(|()| floats(s, &[0.0]));
        recording.push(IndexSelect::new(&floats(s, &[10.0, 20.0, 30.0]), 0, &index), &picked)?;
        recording.push(Add::new(&sum, &picked), &sum)?;
        recording.push(Add::new(&sum, &sum), &doubled)?;
        let mut replay = |at: i32| index.write(&[at]).and_then(|()| recording.replay());
        for round in 1..=4 {
            // Each replay is read, and then none is.
            replay(0)?;
            assert_eq!(read(&doubled), Ok(vec![round as f32 * 120.0 - 100.0]));
            replay(3)?;
            assert_eq!([read(&doubled), read(&sum)], [Err(BAD_PICK), Ok(vec![round as f32 * 60.0 - 50.0])]);
            [1, 3, 2].into_iter().try_for_each(&mut replay)?;
            assert_eq!(read(&doubled), Ok(vec![round as f32 * 120.0]));
            assert_eq!([read(&sum), read(&sum)], [Err(BAD_PICK), Ok(vec![round as f32 * 60.0])]);
        }
        assert_eq!(recording.is_graph(), s.backend() != "cpu");
    }
    Ok(())
}

#[test]
fn a_bad_index_in_a_replay_skips_only_the_updates_that_depend_on_it() -> Result<()> {
    for s in SESSIONS.iter() {
        let (table, mut recording) = (floats(s, &[10.0, 20.0, 30.0]), s.recording());
        let requests = [(); 3].map(|()| (s.tensor(&[0], [1]).unwrap(), floats(s, &[0.0]), floats(s, &[0.0])));
        // There are more checks than a graph has flags, but only three differ.
        for (index, picked, sum) in requests.iter().cycle().take(60) {
            recording.push(IndexSelect::new(&table, 0, index), picked)?;
            recording.push(Add::new(sum, picked), sum)?;
        }
        for round in 1..=3 {
            // A replay that follows a failure runs as a list.
            [0, 3]
                .into_iter()
                .try_for_each(|at| requests[1].0.write(&[at]).and_then(|()| recording.replay()))?;
            let ([first, bad, last], total) = (&requests, Ok(vec![round as f32 * 400.0]));
            assert_eq!([read(&first.2), read(&last.2)], [total.clone(), total]);
            assert_eq!([read(&bad.2), read(&bad.2)], [Err(BAD_PICK), Ok(vec![round as f32 * 200.0])]);
        }
        assert_eq!(recording.is_graph(), s.backend() != "cpu");
    }
    Ok(())
}
