//! Timing in turns, so that a change in the machine's speed touches every candidate alike.

use std::{
    hint::black_box,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

/// The least length of a sample, in seconds.
const SAMPLE: f64 = 0.1;
/// The same, for a row that is made of many comparisons.
pub const BRIEF: f64 = 0.005;

/// Rounds go on up to this number...
const MOST_ROUNDS: usize = 15;
/// ...but after this many...
const FEWEST_ROUNDS: usize = 5;
/// ...only within this time.
const BUDGET: Duration = Duration::from_secs(30);

/// How long kiln's idle threads may go on spinning.
const SETTLE: Duration = Duration::from_millis(20);

/// Makes a number of calls, and gives the seconds that they took. It leaves no thread running.
pub type Candidate<'a> = Box<dyn FnMut(usize) -> Result<f64> + 'a>;

/// The time of one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// The median of the samples, in seconds.
    pub median: f64,
    /// The distance between their quartiles, as a share of the median.
    pub spread: f64,
}

impl Timing {
    /// That of these samples.
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let at = share * (samples.len() - 1) as f64;
            samples[at as usize] * (1.0 - at.fract()) + samples[at.ceil() as usize] * at.fract()
        };
        let median = quantile(0.5);
        Self { median, spread: (quantile(0.75) - quantile(0.25)) / median }
    }
}

/// The candidate that makes `call` in this process, and then waits with `finish`.
pub fn local<'a>(
    mut call: impl FnMut() -> Result<()> + 'a,
    finish: impl Fn() -> Result<()> + 'a,
) -> Candidate<'a> {
    Box::new(move |calls| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        finish()?;
        let seconds = start.elapsed().as_secs_f64();
        thread::sleep(SETTLE);
        Ok(seconds)
    })
}

/// `candidate`, while a thread for each core spins.
pub fn contended<'a>(mut candidate: Candidate<'a>) -> Candidate<'a> {
    Box::new(move |calls| {
        let (is_over, cores) = (AtomicBool::new(false), thread::available_parallelism()?.get());
        thread::scope(|scope| {
            (0..cores).for_each(|_| {
                drop(scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        black_box(())
                    }
                }))
            });
            let seconds = candidate(calls);
            is_over.store(true, Relaxed);
            seconds
        })
    })
}

/// Warms each candidate up, and then samples them in turns.
pub fn time_in_turns(candidates: &mut [Candidate]) -> Result<Vec<Timing>> {
    time_in_turns_by(candidates, SAMPLE)
}

/// Like [`time_in_turns`], with samples of at least `sample` seconds.
pub fn time_in_turns_by(candidates: &mut [Candidate], sample: f64) -> Result<Vec<Timing>> {
    let calls =
        candidates.iter_mut().map(|candidate| calibrate(candidate, sample)).collect::<Result<Vec<_>>>()?;
    let mut samples = vec![Vec::new(); candidates.len()];
    let start = Instant::now();
    for round in 0..MOST_ROUNDS {
        if round >= FEWEST_ROUNDS && start.elapsed() > BUDGET {
            break;
        }
        for ((candidate, &calls), samples) in candidates.iter_mut().zip(&calls).zip(&mut samples) {
            samples.push(candidate(calls)? / calls as f64);
        }
    }
    Ok(samples.into_iter().map(Timing::of).collect())
}

/// The number of calls that fill a sample.
fn calibrate(candidate: &mut Candidate, sample: f64) -> Result<usize> {
    candidate(1)?;
    let mut calls = 1;
    loop {
        let seconds = candidate(calls)?;
        if seconds >= sample {
            return Ok(calls);
        }
        calls = (calls as f64 * (1.2 * sample / seconds).min(100.0)).ceil() as usize;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let timing = Timing::of(vec![5.0, 1000.0, 4.0, 3.0, 1.0]);
        assert_eq!(timing, Timing { median: 4.0, spread: 0.5 });
    }

    #[test]
    fn contestants_take_turns_and_are_timed_by_the_call() {
        let order = RefCell::new(Vec::new());
        let pretend = |name: char, seconds: f64| -> Candidate {
            let order = &order;
            Box::new(move |calls| {
                order.borrow_mut().push(name);
                Ok(seconds * calls as f64)
            })
        };
        let timings = time_in_turns(&mut [pretend('a', 2.0), pretend('b', 1.0 / 1024.0)]).unwrap();
        assert_eq!([timings[0].median, timings[1].median], [2.0, 1.0 / 1024.0]);
        assert!(order.borrow().iter().collect::<String>().ends_with(&"ab".repeat(MOST_ROUNDS)));
    }
}
