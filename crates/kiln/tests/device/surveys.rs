//! The choice of a device.

use std::cell::RefCell;

use kiln::{
    Case, DType, Error, Result,
    ops::{Add, Matmul},
    tune::{Cache, Candidate, Depth, Figures, Identity, Survey, Workload, survey},
};
use kiln_launch::{Context, runtime::RecordingClient};
use serde_json::json;

use crate::SESSIONS;

/// A cache that knows some devices, by their FLOPs a second and the seconds of a launch.
fn cache(devices: &[(&str, f64, f64)]) -> Cache {
    let section = |&(name, flops, launch): &(&str, f64, f64)| {
        let mut section = json!(identity(name));
        section["figures"] =
            json!({ "flops": flops, "bytes": flops / 10.0, "transfer": 1e5 / launch, "launch": launch });
        (section["self_tested"], section["problems"]) = (json!(true), json!([]));
        section
    };
    let file = json!({ "format": "kiln-tuning", "version": 1, "devices": devices.iter().map(section).collect::<Vec<_>>() });
    Cache::in_memory().with_shipped(&file.to_string()).unwrap()
}

fn identity(name: &str) -> Identity {
    Identity::new("test", name, "none")
}

/// A device that runs nothing, and gives zeros.
fn dead() -> Context {
    let client = SESSIONS[0].context().client();
    let tap =
        RecordingClient::new("recording", client.properties().clone(), client.target_properties().clone());
    Context::new(tap.client().clone(), SESSIONS[0].device().clone())
}

fn self_test(context: &Context) -> Result<()> {
    let x = context.tensor(&[1.0f32], &[1])?;
    let sum = context.run(&Add::new(&x, &x), None, None)?.to_vec::<f32>()?;
    if sum == [2.0] { Ok(()) } else { Err(Error::Device { op: "add", reason: format!("1 + 1 is {sum:?}") }) }
}

/// Surveys devices that behave as their names say, and also gives the names of those that were opened.
fn look(
    names: &[&'static str],
    workload: &Workload,
    cache: &Cache,
    depth: Depth,
) -> Result<(Survey, Vec<&'static str>)> {
    let opened = &RefCell::new(Vec::new());
    let candidate = |&name: &&'static str| {
        let open = move || {
            opened.borrow_mut().push(name);
            let mut device = SESSIONS[0].device().clone();
            match name {
                "dead" => return Ok(dead()),
                "gone" => {
                    return Err(Error::Backend { backend: "test".into(), reason: "it is unplugged".into() });
                }
                "small" => device.max_buffer_bytes = 1 << 10,
                _ => {}
            }
            Ok(Context::new(SESSIONS[0].context().client(), device))
        };
        Candidate { identity: identity(name), software: name == "software", open: Box::new(open) }
    };
    let candidates: Vec<_> = names.iter().map(candidate).collect();
    let (survey, context) = survey(&candidates, self_test, workload, cache, depth)?;
    assert_eq!(context.is_some(), survey.choice.is_some());
    Ok((survey, opened.take()))
}

fn products(count: usize, side: usize) -> Workload {
    let case = Case::new().random("a", DType::F32, [side, side]).random("b", DType::F32, [side, side]);
    Workload::new().calls::<Matmul>(count, case)
}

#[test]
fn the_workload_decides_between_a_strong_device_and_a_near_one() {
    let cache = cache(&[("strong", 1e13, 1e-5), ("near", 1e11, 1e-6)]);
    let choice = |workload| look(&["strong", "near"], &workload, &cache, Depth::Choice).unwrap().0.choice;
    assert_eq!(choice(products(10, 1024)), Some(0));
    assert_eq!(choice(products(10_000, 8)), Some(1));
    assert_eq!(choice(products(10, 1024).host_bytes(10 << 30)), Some(1));
}

#[test]
fn a_warm_survey_opens_its_choice_alone_and_a_near_tie_goes_to_the_earlier() {
    let cache = cache(&[
        ("slow", 1e11, 1e-5),
        ("first", 1e13, 1e-5),
        ("second", 1.1e13, 1e-5),
        ("software", 1e15, 1e-7),
    ]);
    let names = ["software", "slow", "first", "second"];
    let (survey, opened) = look(&names, &Workload::new(), &cache, Depth::Choice).unwrap();
    assert_eq!((survey.choice, opened), (Some(2), vec!["first"]));
    assert!(survey.reason.contains("about as fast") && survey.reason.contains("second"), "{survey}");
    assert_eq!(look(&names, &Workload::new(), &cache, Depth::All).unwrap().0.choice, Some(2));
    assert_eq!(look(&names, &Workload::new(), &cache, Depth::First).unwrap().1, ["slow"]);
}

#[test]
fn a_device_that_is_wrong_gone_or_too_small_is_dropped_with_the_reason() {
    let cache = cache(&[("gone", 1e14, 1e-6), ("small", 1e14, 1e-6), ("software", 1e9, 1e-3)]);
    let (survey, _) =
        look(&["dead", "gone", "small", "software"], &products(1, 64), &cache, Depth::Choice).unwrap();
    assert_eq!(survey.choice, Some(3));
    for (found, words) in survey.devices.iter().zip(["self-test fails", "unplugged", "past the limit"]) {
        assert!(found.dropped.as_ref().unwrap().contains(words), "{survey}");
    }
    assert_eq!(look(&["gone", "small"], &Workload::new(), &cache, Depth::Choice).unwrap().0.choice, Some(1));
    assert_eq!(look(&["dead", "gone"], &Workload::new(), &cache, Depth::First).unwrap().0.choice, None);
}

#[test]
fn a_failed_self_test_undoes_an_earlier_pass() {
    let cache = cache(&[("dead", 1e14, 1e-6)]);
    let choice = |depth| look(&["dead"], &Workload::new(), &cache, depth).unwrap().0.choice;
    assert_eq!([Depth::Choice, Depth::Afresh, Depth::Choice].map(choice), [Some(0), None, None]);
}

#[test]
fn a_workload_that_makes_no_sense_is_an_error() {
    let workload = Workload::new().calls::<Matmul>(1, Case::new().random("a", DType::F32, [2, 2]));
    let error = look(&["any"], &workload, &Cache::in_memory(), Depth::Choice).unwrap_err();
    assert!(error.to_string().contains("`b` is missing"), "{error}");
}

#[test]
fn a_device_that_skips_its_work_gets_no_figures() {
    let error = Figures::measure(&dead(), Figures::DURATION).unwrap_err();
    assert!(error.to_string().contains("a sum is 0"), "{error}");
}
