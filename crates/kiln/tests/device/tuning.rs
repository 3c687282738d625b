//! The choice of a variant.

use std::time::Duration;

use kiln::{
    Case, DType, ops,
    tune::{Cache, Policy, Timing, Verdict},
};

use crate::{
    CORES,
    doubling::{Doubling, MEASURE, Way::*, numbers, sessions},
};

/// Every problem is hot at its eighth call.
const EAGER: Policy = Policy::Hot { after: Duration::ZERO, budget: Duration::from_secs(600) };

#[test]
fn wrong_and_failing_variants_are_excluded_with_the_reason_and_touch_nothing_of_the_callers() {
    let _turn = CORES.lock();
    for s in sessions(MEASURE) {
        let op = Doubling::new(&s, 40, &[Wrong, Vandal, Lazy, Stray, Broken, Panicky, Plain, Fast]);
        let buffer = s.tensor(&[7.0f32; 48], [48]).unwrap();
        // A recording chooses now, and runs later.
        let mut recording = s.recording();
        recording.push(op.clone(), &buffer.slice(0, 4..44).unwrap()).unwrap();
        assert_eq!((op.x.to_vec().unwrap(), buffer.to_vec().unwrap()), (numbers(40, 1.0), vec![7.0f32; 48]));
        s.event().wait().unwrap();

        let [entry] = &s.tuner().entries()[..] else { panic!("{:?}", s.tuner().refusals()) };
        assert_eq!(entry.choice, "fast");
        let finding = |variant| match entry.verdict(variant).unwrap() {
            Verdict::Wrong { reason } => format!("wrong: {reason}"),
            Verdict::Failed { reason } => format!("failed: {reason}"),
            other => format!("{other:?}"),
        };
        for (variant, words) in [
            ("wrong", "wrong: beside `plain`, 1 of 40 wrong; element 39"),
            ("vandal", "wrong: `vandal` writes to `x`"),
            ("lazy", "wrong: beside `plain`, 40 of 40 wrong; element 0 is -4096"),
            ("stray", "wrong: `stray` writes outside its output"),
            ("broken", "this kernel fails on purpose"),
            ("panicky", "this variant panics on purpose"),
            ("plain", "Timed"),
        ] {
            assert!(finding(variant).contains(words), "{variant}: {}", finding(variant));
        }
        let log = op.log.lock().unwrap().clone();
        assert_eq!(
            log.iter().filter(|way| ![Plain, Fast].contains(way)).count(),
            6,
            "one was timed: {log:?}"
        );
        recording.replay().unwrap();
        assert_eq!(buffer.to_vec::<f32>().unwrap(), [&[7.0; 4], &numbers(40, 2.0)[..], &[7.0; 4]].concat());
    }
}

#[test]
fn a_variant_that_fails_does_not_take_the_others_with_it() {
    for (s, ways) in
        sessions(MEASURE).flat_map(|s| [(s.clone(), [Wrong, Broken, Plain]), (s, [Fast, Plain, Broken])])
    {
        // A failure sticks to a buffer that is written only in part.
        let (op, out) =
            (Doubling::new(&s, 9, &ways), s.empty([20], DType::F32).unwrap().slice(0, 0..9).unwrap());
        s.run_into(&op, &out).unwrap();
        assert_eq!((out.to_vec().unwrap(), s.tuner().refusals()), (numbers(9, 2.0), vec![]));
        assert!(
            s.tuner()
                .entries()
                .iter()
                .all(|entry| matches!(entry.verdict("plain"), Some(Verdict::Timed { .. })))
        );
    }
}

#[test]
fn a_call_in_place_is_applied_once_whatever_the_trial_runs() {
    for s in sessions(MEASURE) {
        let op = Doubling::new(&s, 9, &[Lazy, Plain, Fast]);
        s.run_into(&op, &op.x).unwrap();
        assert_eq!(op.x.to_vec::<f32>().unwrap(), numbers(9, 2.0));
        assert!(matches!(s.tuner().entries()[0].verdict("fast"), Some(Verdict::Timed { .. })));
    }
}

#[test]
fn a_problem_whose_baseline_fails_keeps_its_guess_and_is_not_tried_again() {
    for s in sessions(MEASURE) {
        // With no plain way the guess is the baseline, and this one writes to its input.
        let op = Doubling::new(&s, 9, &[Vandal, Fast]);
        assert_eq!(
            [(); 2].map(|()| s.context().recording().push(op.clone(), &s.empty([9], DType::F32).unwrap())),
            [Ok(()), Ok(())]
        );
        let [(_, reason)] = &s.tuner().refusals()[..] else { panic!() };
        assert!(reason.contains("`vandal` writes to `x`"), "{reason}");
        assert_eq!((s.tuner().tally().races, s.tuner().entries().len()), (1, 0));
    }
}

#[test]
fn by_default_a_problem_runs_its_guess_until_it_is_hot() {
    let _turn = CORES.lock();
    for s in sessions(Policy::default()) {
        let op = Doubling::new(&s, 9, &[Plain, Fast]);
        (0..10).for_each(|_| assert_eq!(op.run(), [Plain]));
        s.tuner().set_policy(EAGER);
        (0..7).for_each(|_| assert_eq!(op.run(), [Plain]));
        assert!(matches!(op.run()[..], [Plain, .., Fast]));
        assert_eq!(op.run(), [Fast]);
        assert_eq!(s.prepare(&op).unwrap().variant(), "fast");
    }
}

#[test]
fn a_problem_half_way_to_hot_has_its_variants_compiled_once_and_runs_none_of_them() {
    for s in sessions(Policy::Hot { after: Duration::from_nanos(1), budget: Duration::from_secs(600) }) {
        let op = Doubling::new(&s, 9, &[Plain, Panicky, Fast]);
        let built: Vec<_> = (0..7).map(|_| op.run().len()).collect();
        assert_eq!((built, s.tuner().tally().races), (vec![1, 1, 1, 4, 1, 1, 1], 0));
    }
}

#[test]
fn replays_make_a_recorded_problem_hot() {
    let _turn = CORES.lock();
    for s in sessions(EAGER) {
        let (op, out) = (Doubling::new(&s, 9, &[Plain, Fast]), s.empty([9], DType::F32).unwrap());
        let (counters, mut recording) = (s.counters(Timing::Sampled).unwrap(), s.recording());
        recording.push(op, &out).unwrap();
        (0..70).for_each(|_| recording.replay().unwrap());
        assert_eq!(out.to_vec::<f32>().unwrap(), numbers(9, 2.0));
        let mut calls: Vec<_> =
            counters.report().unwrap().operators.iter().map(|row| (row.variant, row.calls)).collect();
        calls.sort_unstable();
        assert_eq!(calls, [("fast", 7), ("plain", 63)]);
    }
}

#[test]
fn a_cached_choice_serves_a_later_session_unless_its_policy_fixes_the_plan() {
    let _turn = CORES.lock();
    for (first, later) in sessions(MEASURE).zip(sessions(Policy::Cached)) {
        let folder = tempfile::tempdir().unwrap();
        first.tuner().set_cache(Cache::at(&folder));
        Doubling::new(&first, 9, &[Plain, Fast]).run();
        later.tuner().set_cache(Cache::at(&folder));
        let op = Doubling::new(&later, 9, &[Plain, Fast]);
        assert_eq!((op.run(), later.tuner().tally().hits), (vec![Fast], 1));
        assert_eq!(Doubling::new(&later, 900, &[Plain, Fast]).run(), [Plain]);
        for policy in [Policy::Heuristic, Policy::Deterministic] {
            later.tuner().set_policy(policy);
            assert_eq!(op.run(), [Plain]);
        }

        // A file that names an excluded or unknown variant is not obeyed.
        let path = folder.path().join("tuning.json");
        let text = std::fs::read_to_string(&path).unwrap();
        std::fs::write(path, text.replace(r#""choice": "fast""#, r#""choice": "lazy""#)).unwrap();
        later.tuner().set_cache(Cache::at(&folder));
        later.tuner().set_policy(Policy::Cached);
        assert_eq!(op.run(), [Plain]);
    }
}

#[test]
fn a_growing_size_is_tuned_once_for_each_doubling_and_starts_from_its_neighbour() {
    let _turn = CORES.lock();
    for s in sessions(MEASURE) {
        (17..=128).for_each(|len| drop(Doubling::new(&s, len, &[Plain, Fast]).run()));
        let entries = s.tuner().entries();
        assert_eq!((s.tuner().tally().races, entries.len()), (3, 3));
        assert!(entries.iter().any(|entry| entry.verdict("plain") == Some(&Verdict::Skipped)), "{entries:?}");
        s.tuner().set_policy(Policy::Cached);
        assert_eq!(Doubling::new(&s, 300, &[Plain, Fast]).run(), [Fast]);
        // What cannot be checked does not keep a borrowed choice.
        s.tuner().set_policy(Policy::Measure { budget: Duration::ZERO });
        assert_eq!(Doubling::new(&s, 300, &[Plain, Fast]).run(), [Plain]);
    }
}

#[test]
fn an_operator_that_another_runs_is_tuned() {
    let _turn = CORES.lock();
    let s = sessions(MEASURE).last().unwrap();
    let [q, k, v, grad] = [0; 4].map(|_| s.tensor(&numbers(8 * 32, 0.01), [1, 1, 8, 32]).unwrap());
    s.run_all(&ops::Attention::new(&q, &k, &v).backward(&grad), &[]).unwrap();
    let entries = s.tuner().entries();
    assert!(entries.iter().any(|entry| entry.key.op == "matmul"), "{entries:?}");
}

#[test]
fn a_budget_that_is_too_small_launches_nothing_more() {
    for s in sessions(Policy::Measure { budget: Duration::ZERO }) {
        assert_eq!(Doubling::new(&s, 9, &[Plain, Fast]).run(), [Plain]);
        assert!(s.tuner().refusals()[0].1.contains("budget"));
    }
}

#[test]
fn an_unproven_variant_competes_only_on_request() {
    let _turn = CORES.lock();
    for s in sessions(MEASURE) {
        let op = Doubling::new(&s, 9, &[Novel, Plain, Wrong]);
        assert!(!op.run().contains(&Novel));
        s.tuner().try_unproven(true);
        assert_eq!(op.run().last(), Some(&Novel));
        s.tuner().try_unproven(false);
        assert_eq!(op.run(), [Plain]);
    }
}

#[test]
fn a_choice_that_becomes_slow_for_good_is_replaced() {
    let _turn = CORES.lock();
    // Drift is the same code on every backend, and thousands of launches are slow in software.
    let s = sessions(MEASURE).last().unwrap();
    let (_counters, mut op) = (s.counters(Timing::Every).unwrap(), Doubling::new(&s, 9, &[Plain, Fast]));
    (0..20).for_each(|_| assert_eq!(op.run().last(), Some(&Fast)));
    op.sluggish = true;
    assert_eq!(op.run(), [Fast]);
    assert!((0..100).any(|_| op.run().last() == Some(&Plain)), "{:?}", s.tuner().tally());
    assert!(s.tuner().tally().drifts > 0);
}

#[test]
fn no_variant_of_kilns_own_is_excluded_or_left_untuned() {
    let _turn = CORES.lock();
    for s in sessions(MEASURE) {
        for op in ops::ALL {
            // The fixed cases of one type. A quick run takes the first that has several variants.
            let competes = |case: &Case| op.blank(s.context(), case).unwrap().variants(s.device()).len() > 1;
            let cases = (op.cases)(DType::F16).into_iter().filter(competes);
            for case in cases.take(crate::fixed_cases().map_or(usize::MAX, |_| 1)) {
                op.blank(s.context(), &case).unwrap().choice(s.context()).unwrap();
            }
        }
        assert_eq!(s.tuner().refusals(), []);
        let entries = s.tuner().entries();
        assert!(entries.len() > crate::fixed_cases().map_or(10, |_| 3), "{entries:?}");
        for entry in entries {
            let is_right = |verdict: &Verdict| matches!(verdict, Verdict::Timed { .. } | Verdict::Skipped);
            assert!(entry.outcomes.iter().all(|outcome| is_right(&outcome.verdict)), "{entry:?}");
        }
    }
}
