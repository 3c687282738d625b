//! Recordings give what their calls would, as a list and as a graph.

use kiln::{
    DType, Error, Recording, Session, Tensor,
    ops::{Add, Attention, Cast, IndexSelect, Rope},
};
use kiln_launch::{Op, OpLaunch, Output, Steps, Summary};

use crate::{SESSIONS, grids::Numbering};

/// `sum += table[index]`, with `picked` between. Gives the recording, `index` and `sum`.
fn accumulator(s: &Session) -> (Recording, Tensor, Tensor) {
    let table = s.tensor(&[1.0f32, 10.0, 100.0], [3]).unwrap();
    let (index, sum) = (s.empty([1], DType::I32).unwrap(), s.tensor(&[0.0f32], [1]).unwrap());
    let picked = s.empty([1], DType::F32).unwrap();
    let mut recording = s.recording();
    recording.push(IndexSelect::new(&table, 0, &index), &picked).unwrap();
    recording.push(Add::new(&sum, &picked), &sum).unwrap();
    (recording, index, sum)
}

#[test]
fn each_replay_runs_once_on_the_contents_of_its_time() {
    for s in SESSIONS.iter() {
        let (mut recording, index, sum) = accumulator(s);
        assert_eq!(sum.to_vec::<f32>().unwrap(), [0.0]);
        for value in [0, 1, 2, 1, 2, 2] {
            index.write(&[value]).unwrap();
            recording.replay().unwrap();
            // Memory that the recording let go of would be reused here.
            s.add(&sum, &s.tensor(&[5.0f32], [1]).unwrap()).unwrap();
        }
        assert_eq!(sum.to_vec::<f32>().unwrap(), [321.0]);
        assert_eq!(recording.is_graph(), s.backend() != "cpu");
    }
}

#[test]
fn a_bad_index_fails_any_replay_and_the_next_one_works() {
    for s in SESSIONS.iter() {
        let (mut recording, index, sum) = accumulator(s);
        let error = Error::IndexOutOfRange { op: "index_select", argument: "index", position: 0, bound: 3 };
        for (value, expected) in [(3, Err(error)), (1, Ok(vec![10.0f32]))].into_iter().cycle().take(6) {
            s.copy_into(&s.tensor(&[0.0f32], [1]).unwrap(), &sum).unwrap();
            index.write(&[value]).unwrap();
            recording.replay().unwrap();
            assert_eq!(sum.to_vec(), expected);
        }
    }
}

#[test]
fn a_failed_input_fails_a_replay() {
    for s in SESSIONS.iter() {
        let (mut recording, index, sum) = accumulator(s);
        index.write(&[0]).unwrap();
        (0..3).for_each(|_| recording.replay().unwrap());
        s.run_into(
            &IndexSelect::new(&s.tensor(&[0], [1]).unwrap(), 0, &s.tensor(&[5], [1]).unwrap()),
            &index,
        )
        .unwrap();
        recording.replay().unwrap();
        assert!(matches!(sum.to_vec::<f32>(), Err(Error::IndexOutOfRange { bound: 1, .. })));
    }
}

#[test]
fn a_broken_kernel_makes_no_graph_and_spares_the_device() {
    for s in SESSIONS.iter() {
        let (mut recording, out) = (s.recording(), s.empty([1], DType::F32).unwrap());
        assert!(matches!(
            recording.push(Numbering { len: 2, broken: false }, &out),
            Err(Error::Shape { .. })
        ));
        recording.push(Numbering { len: 1, broken: true }, &out).unwrap();
        for _ in 0..3 {
            recording.replay().unwrap();
            assert!(out.to_vec::<f32>().unwrap_err().to_string().contains("on purpose"));
        }
        assert!(!recording.is_graph());
        assert_eq!(s.run(&Numbering { len: 2, broken: false }).unwrap().to_vec::<f32>().unwrap(), [0.0, 1.0]);
    }
}

#[test]
fn a_step_past_the_cache_is_an_error() {
    for s in SESSIONS.iter() {
        let (x, cache) =
            (s.tensor(&[1.0f32; 2], [1, 1, 1, 2]).unwrap(), s.tensor(&[1.0f32; 4], [1, 1, 2, 2]).unwrap());
        let (table, at) =
            (s.tensor(&[1.0f32; 9], [9, 1]).unwrap(), |value: i32| s.tensor(&[value], [1]).unwrap());
        let message = |result: kiln::Result<Tensor>| result.unwrap().to_vec::<f32>().unwrap_err().to_string();
        assert!(message(s.run(&Rope::new(&x, &table, &table, &at(2)).cache(&cache))).contains("0..2"));
        assert!(
            message(s.run(&Rope::new(&x, &table, &table, &at(8)).cache(&cache).slots(&at(2))))
                .contains("`slots`")
        );
        for length in [-1, 3] {
            assert!(
                message(s.run(&Attention::new(&x, &cache, &cache).lengths(&at(length))))
                    .contains("`lengths`")
            );
        }
    }
}

#[test]
fn a_write_replaces_a_whole_tensor_and_its_failure() {
    for s in SESSIONS.iter() {
        let all =
            s.index_select(&s.tensor(&[0], [1]).unwrap(), 0, &s.tensor(&[0, 5, 0], [3]).unwrap()).unwrap();
        let later = s.add(&all, &all).unwrap();
        all.write(&[1, 2, 3]).unwrap();
        assert_eq!((all.to_vec(), later.to_vec::<i32>().is_err()), (Ok(vec![1, 2, 3]), true));
        assert!(all.write(&[1, 2]).is_err() && all.write(&[1.0f32; 3]).is_err());
    }
}

/// A copy that asks for this many values of scratch memory.
pub struct Hungry(pub Tensor, pub usize);

impl Op for Hungry {
    const NAME: &str = "hungry";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> kiln::Result<Summary> {
        Ok(Summary::new(Output::like(&self.0), 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> kiln::Result<()> {
        let between = launch.temporary(&[self.1], DType::F32)?.slice(0, self.1 - 1..self.1)?;
        Cast::store(launch, &self.0, &between)?;
        Cast::store(launch, &between, out)
    }

    fn reference(&self, _: &Summary) -> kiln::Result<Vec<f64>> {
        self.0.to_f64()
    }
}

#[test]
fn calls_with_much_scratch_memory_stay_a_list() {
    for s in SESSIONS.iter() {
        let (x, out) = (s.tensor(&[7.0f32], [1]).unwrap(), s.empty([1], DType::F32).unwrap());
        let mut recording = s.recording();
        // Each is also more than a CPU keeps from call to call.
        (0..4).for_each(|_| recording.push(Hungry(x.clone(), 17 << 20), &out).unwrap());
        (0..3).for_each(|_| recording.replay().unwrap());
        assert_eq!((out.to_vec(), recording.is_graph()), (Ok(vec![7.0f32]), false));
    }
}
