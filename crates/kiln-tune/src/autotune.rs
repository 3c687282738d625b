//! The search for the fastest right variant.

use std::time::{Duration, Instant};

use kiln_launch::Result;

use crate::{Entry, Key, Outcome, Verdict, trial::Trial};

/// The least length of a sample, in seconds. Shorter ones measure the hand-over.
const SAMPLE: f64 = 2e-3;

/// The most calls in a sample.
const MOST_LAUNCHES: usize = 256;

/// After each round, a variant whose best time is this many times the leader's is dropped. The first round
/// is a single call.
const MARGINS: [f64; 8] = [3.0, 2.5, 2.0, 1.4, 1.25, 1.15, 1.1, 1.0];

/// The seconds that a busy system can add to any one sample...
const HICCUP: f64 = 0.02;
/// ...which is allowed for until there are this many.
const TRUSTED: usize = 3;

/// A variant takes the place of the favourite only if it is faster by more than noise.
const UPSET: f64 = 0.97;

/// A variant is not tried if it took this many times as long as a neighbour's choice, and twice that for each
/// doubling between the two problems.
const HOPELESS: f64 = 1.5;

/// What an autotuning run needs of a [`Trial`].
pub(crate) trait Track {
    fn objection(&mut self, variant: &str) -> Option<Verdict>;
    fn time(&mut self, variant: &str, launches: usize) -> Result<Duration>;
}

impl Track for Trial<'_> {
    fn objection(&mut self, variant: &str) -> Option<Verdict> {
        Trial::objection(self, variant)
    }

    fn time(&mut self, variant: &str, launches: usize) -> Result<Duration> {
        Trial::time(self, variant, launches)
    }
}

/// The terms of an autotuning run.
pub(crate) struct Autotune {
    pub key: Key,
    /// The variants, the favourite first, each with what is already known of it.
    pub shortlist: Vec<(&'static str, Verdict)>,
    pub baseline: &'static str,
    /// Once two variants have been checked, no step begins after it. Without one, nothing is dropped either.
    pub deadline: Option<Instant>,
}

/// The shortlist of an autotuning run among `variants`, given an `earlier` one for the same problem, or a
/// `neighbour`'s.
pub(crate) fn shortlist(
    variants: &[&'static str],
    favourite: &str,
    earlier: Option<&Entry>,
    neighbour: Option<(u32, &Entry)>,
) -> Vec<(&'static str, Verdict)> {
    let handicap = |variant: &str| neighbour.and_then(|(_, entry)| entry.handicap(variant));
    let hopeless = HOPELESS * 2f64.powi(neighbour.map_or(0, |(distance, _)| distance as i32));
    let known = |variant: &str| match earlier.and_then(|entry| entry.verdict(variant)) {
        Some(wrong @ Verdict::Wrong { .. }) => wrong.clone(),
        _ if variant == favourite => Verdict::Untried,
        // An unfinished autotuning run goes on where it stopped. A finished one is run anew.
        Some(verdict) if earlier.is_some_and(|entry| !entry.is_complete()) => verdict.clone(),
        None if handicap(variant).is_some_and(|handicap| handicap > hopeless) => Verdict::Skipped,
        _ => Verdict::Untried,
    };
    let mut shortlist: Vec<_> = variants.iter().map(|&variant| (variant, known(variant))).collect();
    let rank = |variant: &str| if variant == favourite { 0.0 } else { handicap(variant).unwrap_or(hopeless) };
    shortlist.sort_by(|(a, _), (b, _)| rank(a).total_cmp(&rank(b)));
    shortlist
}

impl Autotune {
    /// Checks the variants one by one, and then times the right ones in turns. It gives nothing if not even
    /// the baseline can be timed.
    pub fn run(mut self, track: &mut impl Track) -> Option<Entry> {
        let untried: Vec<_> =
            (0..self.shortlist.len()).filter(|&at| self.shortlist[at].1 == Verdict::Untried).collect();
        let mut running = Vec::new();
        for (turn, at) in untried.into_iter().enumerate() {
            // Every autotuning run tries a new variant, however late, so that a series of them comes to an end.
            if turn < 2 || !self.is_late() {
                running.extend(self.admit(track, at).then_some(at));
            }
        }
        if running.is_empty() {
            let at = self.shortlist.iter().position(|&(variant, _)| variant == self.baseline)?;
            running.extend(self.admit(track, at).then_some(at));
        }
        let mut finalists = running.clone();
        for (round, margin) in MARGINS.into_iter().enumerate() {
            // Fewer samples are too few to choose by, so those are taken even if it is late.
            if self.deadline.is_some() && (finalists.len() < 2 || round >= TRUSTED && self.is_late()) {
                break;
            }
            let mut launches = 1;
            if round > 0 {
                launches = ((SAMPLE / self.least(&finalists)).ceil() as usize).clamp(1, MOST_LAUNCHES);
                finalists.retain(|&at| self.sample(track, at, launches));
            }
            let doubt = if round + 1 < TRUSTED { HICCUP / launches as f64 } else { 0.0 };
            let (limit, shortlist) = (self.least(&finalists) * margin / UPSET + doubt, &self.shortlist);
            finalists.retain(|&at| {
                self.deadline.is_none() || shortlist[at].1.seconds().is_some_and(|time| time <= limit)
            });
        }

        let time =
            |&at: &usize| Some((self.shortlist[at].1.seconds()? * if at == 0 { UPSET } else { 1.0 }, at));
        let (_, winner) = running.iter().filter_map(time).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let choice = self.shortlist[winner].0.into();
        let outcome = |(variant, verdict): (&str, Verdict)| Outcome { variant: variant.into(), verdict };
        Some(Entry { key: self.key, choice, outcomes: self.shortlist.into_iter().map(outcome).collect() })
    }

    /// Checks a variant and times one call, and says whether it is still a candidate.
    fn admit(&mut self, track: &mut impl Track, at: usize) -> bool {
        let (variant, verdict) = &mut self.shortlist[at];
        match track.objection(variant) {
            Some(objection) => {
                tracing::warn!(problem = %self.key, variant, ?objection, "a variant is excluded");
                *verdict = objection;
                false
            }
            None => self.sample(track, at, 1),
        }
    }

    /// Times a variant, and says whether it is still a candidate.
    fn sample(&mut self, track: &mut impl Track, at: usize, launches: usize) -> bool {
        let (variant, verdict) = &mut self.shortlist[at];
        let best = verdict.seconds().unwrap_or(f64::INFINITY);
        *verdict = match track.time(variant, launches) {
            // Other work only ever adds time, so the fastest sample is the truest.
            Ok(time) => Verdict::Timed { seconds: best.min(time.as_secs_f64() / launches as f64) },
            Err(error) => Verdict::Failed { reason: error.to_string() },
        };
        verdict.seconds().is_some()
    }

    fn least(&self, among: &[usize]) -> f64 {
        among.iter().filter_map(|&at| self.shortlist[at].1.seconds()).fold(f64::INFINITY, f64::min)
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::tests::key;

    /// Variants that take as many milliseconds as their names say. One that is no number is wrong.
    #[derive(Default)]
    struct Pretend(Vec<String>);

    impl Track for Pretend {
        fn objection(&mut self, variant: &str) -> Option<Verdict> {
            variant.parse::<f64>().err().map(|_| Verdict::Wrong { reason: variant.into() })
        }

        fn time(&mut self, variant: &str, launches: usize) -> Result<Duration> {
            self.0.push(variant.into());
            Ok(Duration::from_secs_f64(variant.parse::<f64>().unwrap() * 1e-3 * launches as f64))
        }
    }

    /// The outcome, and how often each variant was timed. The last is the baseline.
    fn autotune(shortlist: Vec<(&'static str, Verdict)>, budget: Option<u64>) -> (Entry, Vec<usize>) {
        let names: Vec<_> = shortlist.iter().map(|&(name, _)| name).collect();
        let deadline = budget.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        let mut track = Pretend::default();
        let autotune = Autotune { key: key("x=1"), baseline: names[names.len() - 1], shortlist, deadline };
        let entry = autotune.run(&mut track).unwrap();
        (entry, names.iter().map(|name| track.0.iter().filter(|timed| timed == name).count()).collect())
    }

    fn fresh(variants: &[&'static str]) -> Vec<(&'static str, Verdict)> {
        shortlist(variants, variants[0], None, None)
    }

    #[test]
    fn the_slower_a_variant_the_sooner_it_is_dropped_and_a_wrong_one_is_never_timed() {
        let variants = ["13.5", "10", "wrong", "30", "90"];
        let (entry, samples) = autotune(fresh(&variants), Some(1000));
        assert_eq!((&*entry.choice, samples), ("10", vec![5, 5, 0, 3, 1]));
        assert_eq!(autotune(fresh(&variants), None).1, [8, 8, 0, 8, 8]);
    }

    #[test]
    fn two_disturbed_samples_do_not_decide() {
        struct Disturbed(Pretend);
        impl Track for Disturbed {
            fn objection(&mut self, _: &str) -> Option<Verdict> {
                None
            }

            fn time(&mut self, variant: &str, launches: usize) -> Result<Duration> {
                let is_early = variant == "0.03" && self.0.0.len() < 4;
                Ok(self.0.time(variant, launches)? + Duration::from_millis(if is_early { 10 } else { 0 }))
            }
        }
        let deadline = Some(Instant::now());
        let autotune =
            Autotune { key: key("x=1"), shortlist: fresh(&["0.03", "0.1"]), baseline: "0.1", deadline };
        assert_eq!(autotune.run(&mut Disturbed(Pretend::default())).unwrap().choice, "0.03");
    }

    #[test]
    fn the_favourite_keeps_its_place_in_a_tie() {
        assert_eq!(autotune(fresh(&["10.1", "10"]), Some(1000)).0.choice, "10.1");
        assert_eq!(autotune(fresh(&["11", "10"]), Some(1000)).0.choice, "10");
    }

    #[test]
    fn a_race_that_ran_out_of_time_goes_on_where_it_stopped() {
        let variants = ["wrong", "bad", "10", "20"];
        let (cut, _) = autotune(fresh(&variants), Some(0));
        assert_eq!((&*cut.choice, cut.is_complete()), ("20", false));
        let (whole, _) = autotune(shortlist(&variants, "20", Some(&cut), None), Some(0));
        assert_eq!((&*whole.choice, whole.is_complete()), ("10", true));
    }

    #[test]
    fn a_neighbour_orders_the_field_and_spares_the_hopeless() {
        let variants = ["50", "15", "wrong", "12", "10"];
        let (neighbour, _) = autotune(fresh(&variants), Some(1000));
        let (untried, skipped) = (Verdict::Untried, Verdict::Skipped);
        let order = ["10", "12", "15", "wrong"].map(|name| (name, untried.clone()));
        assert_eq!(
            shortlist(&variants, "10", None, Some((1, &neighbour))),
            [&order[..], &[("50", skipped)]].concat()
        );
    }
}
