//! Counting and timing what runs.

use std::sync::{Arc, Mutex};

use kiln::{
    DType,
    ops::Add,
    tune::{Policy, Timing},
};
use serde_json::Value;
use tracing::{Event, Id, Metadata, Subscriber, span};

use crate::process;
use crate::{
    doubling::{Doubling, MEASURE, Way, sessions},
    grids::Numbering,
};

#[test]
fn every_way_of_launching_is_counted_and_timed() {
    for s in sessions(Policy::Heuristic) {
        let (x, out) = (s.tensor(&[1.0f32; 64], [64]).unwrap(), s.empty([64], DType::F32).unwrap());
        let add = Add::new(&x, &x);
        let (handle, mut recording) = (s.prepare(&add).unwrap(), s.recording());
        recording.push(add.clone(), &out).unwrap();
        (0..3).for_each(|_| recording.replay().unwrap());

        let counters = s.counters(Timing::Every).unwrap();
        assert!(s.counters(Timing::Every).is_err_and(|error| error.to_string().contains("already")));
        s.run_into(&add, &out).unwrap();
        s.stream().run_into(&add, &out).unwrap();
        handle.run_into(&add, &out).unwrap();
        recording.replay().unwrap();
        s.run(&Numbering { len: 1, broken: true }).unwrap();
        let report = counters.report().unwrap();
        let [row] = &report.operators[..] else { panic!("{report}") };
        assert_eq!((row.op, row.calls, row.flops, row.bytes), ("add", 4, 4 * 64, 4 * 3 * 256));
        assert_eq!((row.timed_calls, row.compiles, row.kernel_hits), (4, 0, 4), "{report}");
        let seconds = row.seconds.unwrap();
        assert!(0.0 < seconds && seconds < report.seconds, "{report}");
        let least = report.figures.roofline(row.flops as f64, row.bytes as f64);
        assert!((row.roofline.unwrap() * seconds / least - 1.0).abs() < 1e-9);
        if !std::path::Path::new("/dev/nvidiactl").exists() {
            assert_eq!(report.gpu, Default::default());
        }

        let mut trace = Vec::new();
        counters.write_trace(&mut trace).unwrap();
        let trace: Value = serde_json::from_slice(&trace).unwrap();
        let slices: Vec<_> =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
        assert!(slices.len() == 4 && slices.iter().all(|slice| slice["name"] == "add"), "{trace}");
        let starts = |track| {
            slices
                .iter()
                .filter(move |slice| slice["tid"] == track)
                .map(|slice| slice["ts"].as_f64().unwrap())
        };
        assert!(
            starts(1).is_sorted_by(|a, b| a < b) && starts(1).all(|start| start < 1e6 * report.seconds),
            "{trace}"
        );

        drop(counters);
        assert!(s.counters(Timing::Every).unwrap().report().unwrap().operators.is_empty());
    }
}

#[test]
fn sampling_counts_all_calls_and_times_a_few() {
    // The first call must find its kernel in no cache.
    if process::role().is_none() {
        return drop(process::succeed(process::child("uncached").env("KILN_KERNEL_CACHE_MB", "0")));
    }
    for s in sessions(Policy::Heuristic) {
        let counters = s.counters(Timing::Sampled).unwrap();
        let x = s.empty([2, 3, 2, 3, 2, 3], DType::F16).unwrap();
        let y = x.transpose(0, 2).unwrap().transpose(1, 5).unwrap();
        s.add(&x, &y).unwrap();
        let first = &counters.report().unwrap().operators[0];
        assert_eq!((first.compiles, first.seconds, first.roofline), (1, None, None));
        assert!(first.compile_seconds > 0.0);
        (1..1000).for_each(|_| drop(s.add(&x, &y).unwrap()));
        let row = &counters.report().unwrap().operators[0];
        assert_eq!((row.calls, row.compiles, row.kernel_hits), (1000, 1, 999));
        assert!((5..40).contains(&row.timed_calls), "{row:?}");
    }
}

/// It keeps the names of spans.
struct Names(Arc<Mutex<Vec<&'static str>>>);

impl Subscriber for Names {
    fn enabled(&self, about: &Metadata) -> bool {
        about.target().starts_with("kiln")
    }

    fn new_span(&self, span: &span::Attributes) -> Id {
        let (mut names, name) = (self.0.lock().unwrap(), span.metadata().name());
        if !names.contains(&name) {
            names.push(name);
        }
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn tuning_batches_and_launches_are_spans() {
    let names = Arc::default();
    // Launches run on the device's thread.
    tracing::subscriber::set_global_default(Names(Arc::clone(&names))).unwrap();
    sessions(MEASURE).for_each(|s| drop(Doubling::new(&s, 9, &[Way::Fast, Way::Wrong]).run()));
    let names = names.lock().unwrap().clone();
    assert!(["tune", "batch", "launch"].iter().all(|name| names.contains(name)), "{names:?}");
}
