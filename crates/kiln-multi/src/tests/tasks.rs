use std::{
    sync::{Mutex, mpsc},
    time::Duration,
};

use kiln::{DType, Error, Result, Session, Tensor};

use super::{SESSIONS, group, pretending, refused, spoilt};
use crate::{Cost, Graph, Task, TaskId};

const GIGAFLOP: Cost = Cost { flops: 1_000_000_000, bytes: 0 };

fn one(session: &Session, _: &[Tensor]) -> Result<Tensor> {
    session.tensor(&[1.0f32, 1.0], [2])
}

fn sum(inputs: [TaskId; 2]) -> Task<'static> {
    Task::new(inputs, |session, inputs| session.add(&inputs[0], &inputs[1]))
}

#[test]
fn results_travel_along_a_graph_that_crosses_all_devices() {
    let (group, mut graph) = (group(), Graph::new());
    let first = graph.input(&one(&SESSIONS[2], &[]).unwrap());
    let mut tasks = vec![first, first];
    for step in 0..30 {
        tasks.push(graph.add(sum([tasks[step], tasks[step + 1]]).on(step * step % 5 % 3).keep()));
    }
    let freed = graph.add(sum([first, first]).on(1));
    let last = graph.add(sum([freed, freed]).on(2));
    let results = group.run(graph).unwrap();
    let value = |task| results.get(task).unwrap().to_vec::<f32>().unwrap()[1];
    assert_eq!([value(tasks[9]), value(tasks[31]), value(last)], [55.0, 2_178_309.0, 4.0]);
    refused(results.get(freed), "`Task::keep`");
    assert_eq!((0..3).map(|device| group.load(device).unwrap().tasks).sum::<u64>(), 32);
}

#[test]
fn devices_get_tasks_in_proportion_to_their_speed() {
    let (group, mut graph) = (pretending([100.0, 300.0, 0.1]), Graph::new());
    (0..40).for_each(|_| _ = graph.add(Task::new([], one).cost(GIGAFLOP)));
    group.run(graph).unwrap();
    assert_eq!([0, 1, 2].map(|device| group.load(device).unwrap().tasks), [10, 30, 0]);
}

#[test]
fn a_task_stays_with_its_input_unless_the_copy_pays() {
    let (group, large) =
        (pretending([100.0, 1000.0, 1.0]), SESSIONS[0].empty([4 << 20], DType::F32).unwrap());
    for (flops, device) in [(100_000_000, 0), (1_000_000_000, 1)] {
        let mut graph = Graph::new();
        let input = graph.input(&large);
        let task = graph.add(Task::new([input], one).cost(Cost { flops, bytes: 0 }));
        assert_eq!(group.run(graph).unwrap().device(task), Ok(device));
    }
}

#[test]
fn work_stays_off_a_faster_device_that_cannot_hold_it() {
    let (group, mut graph) = (pretending([1.0, 1.0, 1e6]), Graph::new());
    let [own, other] = [0, 2].map(|device| SESSIONS[device].device().max_buffer_bytes);
    if own <= other {
        return kiln_check::say("NOT RUN: placing what a device cannot hold; no device has smaller buffers");
    }
    let large =
        SESSIONS[0].empty([1, 1], DType::F32).unwrap().broadcast_to([other / 4 / 1024 + 1, 1024]).unwrap();
    let (input, cost) = (graph.input(&large), Cost { flops: 1 << 50, bytes: 0 });
    let first = graph.add(Task::new([input], one).cost(cost));
    let second = graph.add(Task::new([first], one).cost(cost));
    assert_eq!(group.run(graph).unwrap().device(second), Ok(0));
}

#[test]
fn a_priority_goes_first_with_all_that_it_needs() {
    let (log, mut graph) = (&Mutex::new(String::new()), Graph::new());
    let task = |name: char, inputs: Vec<TaskId>| {
        let work = move |session: &Session, _: &[Tensor]| {
            log.lock().unwrap().push(name);
            one(session, &[])
        };
        Task::new(inputs, work).on(0)
    };
    graph.add(task('e', vec![]).priority(-1));
    graph.add(task('d', vec![]));
    graph.add(task('c', vec![]).priority(1));
    let needed = graph.add(task('a', vec![]).priority(-5));
    graph.add(task('b', vec![needed]).priority(2));
    group().run(graph).unwrap();
    assert_eq!(*log.lock().unwrap(), "abcde");
}

#[test]
fn devices_work_at_once_and_a_copy_arrives_during_a_task() {
    let (group, mut graph, (sender, started)) = (&group(), Graph::new(), mpsc::channel());
    let busy = move |session: &Session, _: &[Tensor]| {
        sender.send(()).unwrap();
        let has_arrived = (0..6000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            group.load(2).unwrap().bytes_received > 0
        });
        session.tensor(&[f32::from(has_arrived); 2], [2])
    };
    let busy = graph.add(Task::new([], busy).on(2));
    let once_it_is = move |session: &Session, _: &[Tensor]| {
        started.recv_timeout(Duration::from_secs(60)).unwrap();
        one(session, &[])
    };
    let sent = graph.add(Task::new([], once_it_is).on(0));
    let both = graph.add(sum([busy, sent]).on(2));
    assert_eq!(group.run(graph).unwrap().get(both).unwrap().to_vec::<f32>().unwrap(), [2.0; 2]);
}

#[test]
fn a_failure_reaches_its_dependents_with_its_cause_and_no_others() {
    type Work = fn(&Session, &[Tensor]) -> Result<Tensor>;
    let failures: [(Work, &str); 4] = [
        (|session, _| session.tensor(&[1.0f32], [2]), "holds 2 values"),
        (|_, _| panic!("on purpose"), "it panicked: on purpose"),
        (|session, _| spoilt(session), "out of the range"),
        (|_, _| one(&SESSIONS[1], &[]), "on another device"),
    ];
    for ((work, cause), device) in failures.into_iter().flat_map(|failure| [(failure, 0), (failure, 2)]) {
        let mut graph = Graph::new();
        let (good, bad) = (graph.add(Task::new([], one).on(1)), graph.add(Task::new([], work).on(device)));
        let readers = [0, 1, 2].map(|device| graph.add(sum([good, bad]).on(device)));
        let (last, ordered) =
            (graph.add(sum([readers[0], good]).on(1)), graph.add(Task::new([], one).on(device)));
        graph.order(bad, ordered);
        let others = [0, 1, 2].map(|device| graph.add(sum([good, good]).on(device)));
        let results = group().run(graph).unwrap();
        for task in [readers[1], readers[2], last, ordered] {
            assert!(matches!(results.get(task), Err(Error::Task { task, .. }) if task == bad.number()));
            refused(results.get(task), cause);
        }
        assert!(others.iter().all(|&task| results.get(task).unwrap().to_vec::<f32>().unwrap() == [2.0; 2]));
    }
}

#[test]
fn a_bad_graph_is_refused_before_any_of_it_runs() {
    let never = |inputs: &[TaskId]| Task::new(inputs.to_vec(), |_, _| std::process::abort()).on(0);
    let chain = |len| {
        let mut graph = Graph::new();
        let mut tasks = vec![graph.add(never(&[]))];
        (1..len).for_each(|at| tasks.push(graph.add(never(&tasks[at - 1..]))));
        (graph, tasks)
    };
    let cycles = [
        (5, [3, 1], "task 1 waits for 3, which waits for 2, which waits for 1"),
        (2, [1, 1], "task 1 waits for 1"),
        (100_000, [99_999, 0], "others, which wait for 0"),
    ];
    for (len, [first, then], words) in cycles {
        let (mut graph, tasks) = chain(len);
        graph.order(tasks[first], tasks[then]);
        refused(group().run(graph), words);
    }
    for (task, words) in
        [(never(&chain(9).1[8..]), "task 8 belongs to another graph"), (never(&[]).on(3), "no device 3")]
    {
        let (mut graph, _) = chain(2);
        graph.add(task);
        refused(group().run(graph), words);
    }
    refused(group().run(Graph::new()).unwrap().get(chain(1).1[0]), "another graph");
}
