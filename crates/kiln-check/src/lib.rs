//! The test kit: runs every variant of any [`Operator`] against its reference.
//!
//! Inputs lie in buffers of NaN, so a read outside a view shows in the result. Outputs lie in
//! buffers of a poison value, so a missed or a stray write shows too.

#[cfg(feature = "offline")]
#[doc(hidden)]
pub mod cuda;
#[cfg(feature = "offline")]
#[doc(hidden)]
pub mod metal;
mod nvrtc;
#[cfg(feature = "offline")]
#[doc(hidden)]
pub mod offline;
mod parallel;
mod place;
mod report;
mod sample;
#[doc(hidden)]
pub mod simulator;
mod suite;
mod support;
mod values;
#[cfg(feature = "offline")]
#[doc(hidden)]
pub mod vulkan;

use kiln_launch::{
    Call, Case, Context, DType, Device, Draw, Error, Output, Outputs, Rounded, Steps, Variant,
};
pub use kiln_launch::{Operator, Tolerance, compare};
use proptest::{
    collection::vec,
    prelude::any,
    test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner},
};

pub use place::dense_inputs;
use place::{Placed, Placement};
pub use report::Report;
pub use suite::{assert_conforms, present, say};
pub use support::support_table;
use values::{Class, Twist, Values};

/// How hard to look. Build one with `..Effort::default()`.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// The float types to test.
    pub dtypes: &'static [DType],
    /// In how many of an operator's fixed cases each variant runs, and in one with long rows; otherwise in all. They
    /// are spread over the cases and the types.
    pub fixed_cases: Option<usize>,
    /// The number of random cases for each operator.
    pub random_cases: u32,
    /// In how many of the five classes of values each random case runs again: constant, far from zero, huge, tiny and
    /// whole.
    pub classes: usize,
    /// Whether to run the cases with very long rows.
    pub long_rows: bool,
    /// The seed of their shapes, strides and values.
    pub seed: u64,
    /// The one variant to test. Otherwise all the proven ones are.
    pub variant: Option<&'static str>,
    /// Whether the unproven ones are too.
    pub unproven: bool,
    /// The most FLOPs plus bytes in a case that is run.
    pub most_work: usize,
}

impl Default for Effort {
    fn default() -> Self {
        Self {
            dtypes: DType::FLOATS,
            fixed_cases: None,
            random_cases: 24,
            classes: 2,
            long_rows: true,
            seed: 0,
            variant: None,
            unproven: false,
            most_work: usize::MAX,
        }
    }
}

impl Effort {
    /// Whether it tests that variant of `operator`.
    fn covers(self, operator: &Operator, variant: &str, device: &Device) -> bool {
        self.variant.map_or(self.unproven || (operator.is_proven)(variant, device), |only| only == variant)
    }
}

/// The bytes that decide one random case.
const DRAWS: usize = 96;

/// The length of the row that each operator's smallest random case is stretched to.
const LONG_ROW: usize = 300_007;

/// Runs the fixed and the random cases of `operator` on `context`, and records the outcome in
/// `report` under the name `backend`.
pub fn check(operator: &Operator, backend: &str, context: &Context, effort: Effort, report: &Report) {
    let plain = Values { seed: effort.seed, twist: None };
    let run = |case: &Case, values: Values, effort: Effort, place: &mut dyn FnMut() -> Placement| {
        let ran = |variant| report.ran(operator, variant, backend);
        let is_lacking = |error: &Error| lacks_type(context.device(), error);
        check_case(operator, context, case, values, effort, place, ran)
            .or_else(|error| if error.downcast_ref().is_some_and(is_lacking) { Ok(()) } else { Err(error) })
            .map_err(|reason| format!("{} {case}{values}: {reason}", case.inputs[0].dtype))
    };
    // Any other type that it takes is tested along with the half ones.
    let others = support::TYPES
        .into_iter()
        .filter(|dtype| !DType::FLOATS.contains(dtype) && effort.dtypes == DType::FLOATS);
    let others = others.filter_map(|dtype| support::retyped(operator, context, dtype));
    let cases: Vec<_> =
        effort.dtypes.iter().flat_map(|&dtype| (operator.cases)(dtype)).chain(others).collect();
    let mut long = Vec::new();
    if effort.long_rows {
        let stretched = (operator.arbitrary)(DType::F32, &mut Draw::long(LONG_ROW));
        let is_past_limit = matches!(operator.blank(context, &stretched), Err(Error::TooLarge { .. }));
        long.extend((operator.long_cases)().into_iter().chain((!is_past_limit).then_some(stretched)));
    }
    let one_long = Effort { fixed_cases: effort.fixed_cases.map(|_| 1), ..effort };
    let chosen = [(&cases, effort), (&long, one_long)]
        .map(|(cases, effort)| sample::of(operator, context, cases, effort));
    for (case, variant) in chosen.into_iter().flatten() {
        if let Err(reason) = run(case, plain, Effort { variant, ..effort }, &mut || Placement::ALIGNED) {
            report.failed(operator, backend, reason);
        }
    }
    let mut runner = TestRunner::new(Config {
        cases: effort.random_cases,
        rng_seed: RngSeed::Fixed(effort.seed),
        max_shrink_time: 30_000,
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(&vec(any::<u8>(), DRAWS), |bytes| {
        let (class, input) = (usize::from(bytes[DRAWS - 1]), usize::from(bytes[DRAWS - 2]));
        // Each new layout compiles every kernel of an operator that is made of steps.
        let is_strided = operator.variants != Steps::NAMES || bytes[DRAWS - 3] % 3 == 2;
        let mut draw = Draw::new(bytes);
        let case = (operator.arbitrary)(draw.pick(effort.dtypes), &mut draw);
        let twists = Twist::all(operator, &case, input);
        let chosen = twists.iter().cycle().skip(class).take(effort.classes.min(twists.len()));
        // All have the same layouts, and so the same kernels.
        std::iter::once(None).chain(chosen.copied().map(Some)).try_for_each(|twist| {
            let mut draw = draw.clone();
            run(&case, Values { twist, ..plain }, effort, &mut || {
                if is_strided { Placement::arbitrary(&mut draw) } else { Placement::ALIGNED }
            })
            .map_err(TestCaseError::fail)
        })
    });
    if let Err(TestError::Fail(reason, _) | TestError::Abort(reason)) = outcome {
        report.failed(operator, backend, format!("{reason} (seed {})", effort.seed));
    }
}

/// Whether `error` only says that `device` has no such type, which is no fault of an operator.
fn lacks_type(device: &Device, error: &Error) -> bool {
    matches!(error, &Error::UnsupportedDType { dtype, .. } if device.storage_type(dtype).is_err())
}

fn check_case(
    operator: &Operator,
    context: &Context,
    case: &Case,
    values: Values,
    effort: Effort,
    place: &mut dyn FnMut() -> Placement,
    ran: impl Fn(&'static str),
) -> Result<(), Box<dyn std::error::Error>> {
    let inputs = place::inputs(context, case, values, place)?;
    let call = operator.call(inputs.clone(), case.attrs.clone())?;
    let mut variants = call.variants(context.device());
    if variants.iter().all(|variant| operator.unproven.contains(variant)) {
        return Err("it has no proven plan".into());
    }
    if (1..variants.len()).any(|at| variants[..at].contains(&variants[at])) {
        return Err(format!("two of its plans have one name: {variants:?}").into());
    }
    variants.retain(|name| effort.covers(operator, name, context.device()));
    if variants.is_empty() || call.cost().flops.saturating_add(call.cost().bytes) > effort.most_work {
        return Ok(());
    }
    let (outputs, want) = (call.outputs(), Rounded::from(call.reference()?));
    let floors = floors(operator, context, case, values, &outputs)?;
    let placements: Vec<_> = outputs.iter().map(|_| place()).collect();
    let poisoned = || {
        let pairs = outputs.iter().zip(&placements);
        pairs
            .map(|((_, output), &placement)| Placed::poisoned(context, output, placement, &[]))
            .collect::<Result<Vec<_>, _>>()
    };
    for variant in variants {
        let extra_tolerance = call.extra_tolerance(context.device(), variant)?;
        let rounded = call.rounded_reference(context.device(), variant)?;
        let want = rounded.as_ref().unwrap_or(&want);
        let judge = |call: &dyn Call, outs: &[Placed]| {
            let views: Vec<_> = outs.iter().map(|out| &out.view).collect();
            let verdict = call.run(context, &views, Some(variant)).map_err(Into::into).and_then(|results| {
                compare_each(
                    &results,
                    want,
                    floors.iter().map(|&floor| Tolerance { floor, extra_tolerance }),
                )?;
                outs.iter().try_for_each(Placed::check_surroundings)
            });
            verdict.map_err(|reason| format!("variant {variant}: {reason}; {inputs:?} into {views:?}"))
        };
        judge(&*call, &poisoned()?)?;
        for &name in operator.in_place.iter().filter(|_| !want.values.is_empty()) {
            // It takes the place of the result of its name, or else of the first.
            let at = outputs.iter().position(|(output, _)| *output == name).unwrap_or(0);
            let Some(input) = inputs.get(name).filter(|input| Output::like(input) == outputs[at].1) else {
                continue;
            };
            let (mut outs, mut inputs) = (poisoned()?, inputs.clone());
            outs[at] = Placed::poisoned(context, &outputs[at].1, placements[at], &input.to_f64()?)?;
            inputs.insert(name.into(), outs[at].view.clone());
            judge(&*operator.call(inputs, case.attrs.clone())?, &outs)
                .map_err(|reason| format!("in place of `{name}`, {reason}"))?;
        }
        if !want.values.is_empty() {
            ran(variant);
        }
    }
    Ok(())
}

/// The error floor of each output. An operator states it for inputs of order 1, so with an input of another magnitude
/// it grows or shrinks as the output does when that input is scaled.
fn floors(
    operator: &Operator,
    context: &Context,
    case: &Case,
    values: Values,
    outputs: &[(&str, Output)],
) -> Result<Vec<f64>, Error> {
    let Some(twist) = values.twist.filter(|_| operator.error_floor > 0.0) else {
        return Ok(vec![operator.error_floor; outputs.len()]);
    };
    let sizes = |factor: f64| {
        let values = Values { twist: Some(Twist { class: Class::Scaled(factor), ..twist }), ..values };
        let inputs = place::inputs(context, case, values, &mut || Placement::ALIGNED)?;
        let mut all = operator.call(inputs, case.attrs.clone())?.reference()?.into_iter().map(f64::abs);
        let size = |(_, output): &(&str, Output)| {
            all.by_ref().take(output.numel()).filter(|size| size.is_finite()).sum()
        };
        Ok::<Vec<f64>, Error>(outputs.iter().map(size).collect())
    };
    let magnitude = twist.class.magnitude(case.inputs[twist.input].dtype);
    let growth = |(scaled, plain): (f64, f64)| if plain > 0.0 { scaled / plain } else { magnitude };
    Ok(sizes(magnitude)?
        .into_iter()
        .zip(sizes(1.0)?)
        .map(|sizes| operator.error_floor * growth(sizes))
        .collect())
}

/// [`compare`]s each of `results` with its part of an operator's reference.
#[doc(hidden)]
pub fn compare_all(
    results: &Outputs,
    want: &Rounded,
    tolerance: Tolerance,
) -> Result<(), Box<dyn std::error::Error>> {
    compare_each(results, want, std::iter::repeat(tolerance))
}

fn compare_each(
    results: &Outputs,
    Rounded { values, bounds }: &Rounded,
    tolerances: impl Iterator<Item = Tolerance>,
) -> Result<(), Box<dyn std::error::Error>> {
    let (mut want, mut bounds) = (&values[..], bounds.iter());
    for ((name, result), tolerance) in results.iter().zip(tolerances) {
        let own = want.split_off(..result.numel()).ok_or("the reference is too short")?;
        let mut got = result.to_f64()?;
        for ((got, want), bound) in got.iter_mut().zip(own).zip(&mut bounds) {
            *got -= Some(*got - want)
                .filter(|error| error.is_finite())
                .map_or(0.0, |error| error.max(-bound).min(*bound));
        }
        compare(&got, own, result.dtype(), tolerance).map_err(|reason| format!("`{name}`: {reason}"))?;
    }
    if want.is_empty() { Ok(()) } else { Err("the reference is too long".into()) }
}
