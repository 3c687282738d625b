//! A process's resident memory under a framework's load, and its wake-ups while idle. Linux tells both.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kiln::{DType, Session, ops::Map};
use kiln_launch::Cost;
use serde::{Deserialize, Serialize};

use crate::{
    child,
    report::{Label, Row},
    timing::Timing,
};

/// If it is set, the benchmark's program does that [`Trial`] on that backend, prints its figures, and ends.
const VARIABLE: &str = "KILN_BENCH_FOOTPRINT";

const MB: usize = 1_000_000;

/// The time that freed memory has to go back to the system.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Trial {
    Requests,
    Weights,
    Idle,
}

impl Trial {
    /// What its label says, and the names of its counts.
    fn describe(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Requests => ("requests=80 largest=160MB", &["MB-at-peak"]),
            Self::Weights => {
                ("weights=1240MB result=1000MB", &["MB-with-weights", "MB-after-them", "MB-after-result"])
            }
            Self::Idle => ("idle", &["wake-ups"]),
        }
    }

    /// Its seconds, and its counts. Memory counts from after the session has run its first kernels.
    fn run(self, session: &Session) -> Result<(f64, Vec<u64>)> {
        let values = vec![1.0f32; 40 * MB];
        let request = |megabytes: usize| {
            let x = session.tensor(&values[..megabytes * MB / 4], [megabytes * MB / 4])?;
            let kept = session.cast(&session.add(&x, &x)?.slice(0, 0..32 << 10)?, DType::F32)?;
            kept.wait().map(|()| kept)
        };
        let result = |megabytes: usize| session.run(&Map::new(1.0).shape([megabytes * MB / 4]))?.wait();
        request(2).and_then(|_| result(1))?;
        let (before, start) = (status("/proc/self", "VmRSS")?, Instant::now());
        let grown =
            |field| anyhow::Ok((status("/proc/self", field)?.saturating_sub(before) << 10) / MB as u64);
        let settled = || {
            thread::sleep(GRACE);
            session.sync()?;
            grown("VmRSS")
        };
        Ok(match self {
            Self::Requests => {
                let kept = (1..=80).map(|number| request(2 * number)).collect::<kiln::Result<Vec<_>>>()?;
                ensure!(kept[79].to_vec::<f32>()? == [2.0; 32 << 10], "the result is wrong");
                (start.elapsed().as_secs_f64(), vec![grown("VmHWM")?])
            }
            Self::Weights => {
                // Layers of 62 MB, in tensors of unlike sizes.
                let sizes = [4_500_000, 4_500_000, 4_500_000, 1_100_000, 600_000, 290_000, 10_000].repeat(20);
                let weights = sizes.into_iter().map(|len| session.tensor(&values[..len], [len]));
                let weights = weights.collect::<kiln::Result<Vec<_>>>()?;
                session.sync()?;
                let (seconds, loaded) = (start.elapsed().as_secs_f64(), grown("VmRSS")?);
                drop(weights);
                let dropped = settled()?;
                result(1000)?;
                (seconds, vec![loaded, dropped, settled()?])
            }
            Self::Idle => {
                let all = || {
                    fs::read_dir("/proc/self/task")?
                        .map(|task| status(task?.path(), "voluntary_ctxt_switches"))
                        .sum::<Result<u64>>()
                };
                thread::sleep(Duration::from_secs(1));
                let (before, start) = (all()?, Instant::now());
                thread::sleep(GRACE);
                // That sleep is one.
                (start.elapsed().as_secs_f64(), vec![all()?.saturating_sub(before + 1)])
            }
        })
    }
}

/// A number from the file `status` in `folder`. Sizes are in KiB.
pub fn status(folder: impl AsRef<Path>, field: &str) -> Result<u64> {
    let text = fs::read_to_string(folder.as_ref().join("status"))?;
    let value =
        text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok());
    value.with_context(|| format!("the system does not tell {field}"))
}

/// The rows, on a device whose memory is the host's.
pub(super) fn measure(session: &Session, label: &Label) -> Result<Vec<Row>> {
    let row = |trial: Trial| {
        let order = serde_json::to_string(&(trial, session.backend()))?;
        let (seconds, counts): (f64, Vec<u64>) =
            child::report(Command::new(std::env::current_exe()?).env(VARIABLE, order))?;
        let (problem, names) = trial.describe();
        let label = Label { problem: format!("{} {problem}", label.problem), ..*label };
        let mut row = Row::new(label, session, "default", Cost::default(), Timing::of(vec![seconds]));
        row.counts = names.iter().copied().zip(counts).collect::<BTreeMap<_, _>>();
        Ok(row)
    };
    let can_tell = cfg!(target_os = "linux") && session.runs_on_host();
    [Trial::Requests, Trial::Weights, Trial::Idle].into_iter().filter(|_| can_tell).map(row).collect()
}

/// Does what `KILN_BENCH_FOOTPRINT` asks for, if it is set.
pub fn serve() -> Option<Result<()>> {
    let order = std::env::var(VARIABLE).ok()?;
    let report = || {
        let (trial, backend): (Trial, String) = serde_json::from_str(&order)?;
        Ok(serde_json::to_string(&trial.run(&Session::named(&backend)?)?)?)
    };
    Some(report().map(|report| println!("{report}")))
}
