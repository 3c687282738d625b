//! The error of each elementwise function over the whole range of `f32`, against the manual's table.

use kiln::{
    DType, Session,
    ops::{Expr, Map, Unary},
};

use crate::{SESSIONS, say};

/// Results are judged in ulps down to this size, and below it in ulps of this size: a GPU may flush what leads to them.
const SMALLEST: f64 = 1.0 / (1u128 << 100) as f64;

/// Every n-th bit pattern, for an odd n, with the ends of the range and the arguments nearest to multiples of `pi / 2`.
/// `KILN_TEST_SWEEP` is the binary logarithm of their number.
fn sweep() -> Vec<f32> {
    let bits: u32 = std::env::var("KILN_TEST_SWEEP").map_or(20, |bits| bits.parse().unwrap());
    let patterns = (0..=u32::MAX).step_by((1 << (32 - bits)) - 3).map(f32::from_bits);
    let quarter_turns = (1..5000).map(|turns| (f64::from(turns) * std::f64::consts::FRAC_PI_2) as f32);
    let ends =
        [0.0, f32::MIN_POSITIVE, 1.0, 1_048_577.0, 1e9, f32::from_bits(0x6f79_be45), f32::MAX, f32::INFINITY];
    patterns.chain(quarter_turns).chain(ends).chain(ends.map(|end| -end)).collect()
}

fn ulps(got: f32, want: f64) -> f64 {
    if want.is_nan() || got.is_nan() {
        return if want.is_nan() && got.is_nan() { 0.0 } else { f64::INFINITY };
    }
    // Infinity counts as the float after the largest.
    let bounded = |value: f64| value.clamp(-2f64.powi(128), 2f64.powi(128));
    let exponent = want.abs().clamp(SMALLEST, f32::MAX.into()).log2().floor();
    let error = (bounded(got.into()) - bounded(want)).abs();
    if want.abs() < SMALLEST && error < 2f64.powi(-118) { 0.0 } else { error / (exponent - 23.0).exp2() }
}

/// The bound that the manual states for the function of this name.
fn stated(name: &str) -> f64 {
    let manual = include_str!("../../../../docs/operators.md");
    let rows = manual.lines().skip_while(|line| !line.starts_with("| function | ulps"));
    let mut cells = rows.map(|row| row.split('|').collect::<Vec<_>>()).take_while(|cells| cells.len() > 2);
    let row = cells.find(|cells| cells[1].contains(&format!("`{name}`")));
    row.unwrap_or_else(|| panic!("the manual has no row for `{name}`"))[2].trim().parse().unwrap()
}

/// Says what is wrong if the worst of `errors` is past the manual's bound.
fn judge<A: std::fmt::Debug>(
    s: &Session,
    name: &str,
    errors: impl Iterator<Item = (f64, A)>,
) -> Option<String> {
    let (worst, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    let line = format!("{name} on {}: {worst:.2} ulps at {at:?}", s.backend());
    say(&line);
    (worst > stated(name)).then_some(line)
}

fn is_kept(s: &Session, value: f32) -> bool {
    s.backend() == "cpu" || !value.is_subnormal()
}

#[test]
fn each_function_is_within_its_stated_ulps_for_every_argument() {
    use Unary::*;
    let functions =
        [Neg, Abs, Relu, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Erf, Tanh, Sigmoid, Silu, Gelu, GeluTanh];
    let (all, mut failures) = (sweep(), Vec::new());
    for s in SESSIONS.iter() {
        let arguments: Vec<_> = all.iter().copied().filter(|&x| is_kept(s, x)).collect();
        for function in functions {
            let name = serde_json::to_value(function).unwrap();
            let results = arguments.chunks(1 << 22).flat_map(|part| {
                let x = s.tensor(part, [part.len()]).unwrap();
                s.eval(Expr::from(x).unary(function)).unwrap().to_vec::<f32>().unwrap()
            });
            let errors =
                results.zip(&arguments).map(|(got, &x)| (ulps(got, function.reference(x.into())), x));
            failures.extend(judge(s, name.as_str().unwrap(), errors));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn powers(s: &Session, pairs: &[(f32, f32)]) -> Vec<f32> {
    let part = |pairs: &[(f32, f32)]| {
        let (bases, exponents): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let [base, exponent] = [bases, exponents].map(|values| s.tensor(&values, [pairs.len()]).unwrap());
        s.eval(Expr::from(base).pow(exponent)).unwrap().to_vec::<f32>().unwrap()
    };
    pairs.chunks(1 << 22).flat_map(part).collect()
}

#[test]
fn a_power_is_within_its_stated_ulps_for_every_base() {
    // The exponents spread each base's powers over the whole range, and some are whole.
    let pair = |(at, base): (usize, f32)| {
        let exponent = (((at % (1 << 21)) as f32 * 0.618_034).fract() * 270.0 - 135.0) / base.abs().log2();
        (base, if at % 3 == 0 { exponent.round() } else { exponent })
    };
    let all: Vec<_> = sweep().into_iter().enumerate().map(pair).collect();
    for s in SESSIONS.iter() {
        let pairs: Vec<_> = all.iter().copied().filter(|&(base, _)| is_kept(s, base)).collect();
        let error = |(got, &(base, exponent)): (f32, &(f32, f32))| {
            (ulps(got, f64::from(base).powf(exponent.into())), (base, exponent))
        };
        assert_eq!(judge(s, "pow", powers(s, &pairs).into_iter().zip(&pairs).map(error)), None);
    }
}

#[test]
fn a_power_is_exact_wherever_f32_holds_it() {
    // `(root^q)^(p / q)` for every odd root whose powers have 24 bits, times powers of two.
    let mut cases = Vec::new();
    for (root, q) in (1..4096u32).step_by(2).flat_map(|root| [1, 2, 4].map(|q| (f64::from(root), q))) {
        for p in (1..=15).filter(|&p| root.powi(p.max(q)) < 2f64.powi(24)) {
            for shift in (-126..=127).step_by(if root < 100.0 { 1 } else { 7 }) {
                let scaled = root * 2f64.powi(shift);
                cases.push((scaled.powi(q), f64::from(p) / f64::from(q), scaled.powi(p)));
            }
        }
    }
    cases.extend((-126..=127).flat_map(|p| [2.0, -2.0, 0.5].map(|base: f64| (base, p.into(), base.powi(p)))));
    cases.extend((1..1 << 24).step_by(101).map(|whole| (whole.into(), 1.0, whole.into())));
    cases.retain(|&(base, _, power)| (base as f32).is_normal() && (power as f32).is_normal());
    let pairs: Vec<_> = cases.iter().map(|&(base, exponent, _)| (base as f32, exponent as f32)).collect();
    for s in SESSIONS.iter() {
        let wrong: Vec<_> = powers(s, &pairs)
            .into_iter()
            .zip(&cases)
            .filter(|(got, case)| f64::from(*got) != case.2)
            .collect();
        assert!(
            wrong.is_empty(),
            "{} of {} on {}, such as {:?}",
            wrong.len(),
            cases.len(),
            s.backend(),
            wrong[0]
        );

        let [base, exponent] = [[13f32, 2.0], [2.0, 15.0]].map(|values| s.tensor(&values, [2]).unwrap());
        let whole = s.run(&Map::new(Expr::from(base).pow(exponent)).dtype(DType::I32)).unwrap();
        assert_eq!(whole.to_vec::<i32>().unwrap(), [169, 32768]);
    }
}
