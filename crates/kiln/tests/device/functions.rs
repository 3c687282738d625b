//! The error of each elementwise function over the whole range of `f32` and `f64`, against the manual's table.

use kiln::{
    DType, Session,
    ops::{Binary, Expr, Map, Unary},
};

use crate::{SESSIONS, say};

/// A type that functions are computed in.
#[derive(Clone, Copy, PartialEq)]
struct Format {
    dtype: DType,
    digits: u32,
    /// The exponent at which it overflows.
    end: i32,
}

const SINGLE: Format = Format { dtype: DType::F32, digits: f32::MANTISSA_DIGITS, end: f32::MAX_EXP };
const DOUBLE: Format = Format { dtype: DType::F64, digits: f64::MANTISSA_DIGITS, end: f64::MAX_EXP };

impl Format {
    /// Every n-th bit pattern, for an odd n, with the ends of the range and the arguments nearest to multiples of `pi / 2`.
    /// `KILN_TEST_SWEEP` is the binary logarithm of their number in `f32`.
    fn sweep(self, s: &Session) -> Vec<f64> {
        let bits: u32 = std::env::var("KILN_TEST_SWEEP").map_or(18, |bits| bits.parse().unwrap());
        let patterns = (0..=u32::MAX).step_by((1 << (32 - bits)) - 3);
        let mut all: Vec<f64> = patterns.clone().map(|bits| f32::from_bits(bits).into()).collect();
        if self == DOUBLE {
            let wide = patterns.step_by(4).map(|bits| f64::from_bits(u64::from(bits) * 0x1_0000_0001));
            all = all.into_iter().step_by(4).map(|x| x * (1.0 + 1e-9)).chain(wide).collect();
        }
        all.extend((1..5000).map(|turns| f64::from(turns) * std::f64::consts::FRAC_PI_2));
        // The last two are the nearest of all to such a multiple.
        let hardest = [f32::from_bits(0x6f79_be45).into(), 6_381_956_970_095_103.0 * 2f64.powi(797)];
        let ends = [0.0, 0.5, 1.0, 2.5, 20.0, 1_048_577.0, 1e9, f32::MAX.into(), f64::MAX, f64::INFINITY];
        all.extend(ends.into_iter().chain(hardest).flat_map(|end| [end, -end]));
        let is_kept =
            |x: &f64| s.backend() == "cpu" || *x == 0.0 || x.is_nan() || x.abs() >= 2f64.powi(2 - self.end);
        all.into_iter().map(|x| self.dtype.round(x)).filter(is_kept).collect()
    }

    fn ulps(self, got: f64, want: f64) -> f64 {
        if want.is_nan() || got.is_nan() {
            return if want.is_nan() && got.is_nan() { 0.0 } else { f64::INFINITY };
        }
        // Infinity counts as the largest float. A GPU may flush what leads to a tiny result.
        let (least, most) = (2f64.powi(28 - self.end), 2f64.powi(self.end).min(f64::MAX));
        let error = (got.clamp(-most, most) - want.clamp(-most, most)).abs();
        let exponent = want.abs().clamp(least, most).log2().floor();
        let is_flushed =
            want.abs() < least && error < least * 2f64.powi(if self == SINGLE { -18 } else { -14 });
        if is_flushed { 0.0 } else { error / exponent.exp2() * f64::from(self.digits - 1).exp2() }
    }

    /// The bound that the manual states for the function of this name.
    fn stated(self, name: &str) -> f64 {
        let manual = include_str!("../../../../docs/operators.md");
        let rows = manual.lines().skip_while(|line| !line.starts_with("| function | ulps"));
        let mut cells =
            rows.map(|row| row.split('|').collect::<Vec<_>>()).take_while(|cells| cells.len() > 2);
        let row = cells.find(|cells| cells[1].contains(&format!("`{name}`")));
        let row = row.unwrap_or_else(|| panic!("the manual has no row for `{name}`"));
        row[if self == SINGLE { 2 } else { 3 }].trim().parse().unwrap()
    }

    /// Says what is wrong if `expr` of `arguments` is further from `exact` than the manual's bound for `name`.
    fn judge<const N: usize>(
        self,
        s: &Session,
        name: &str,
        arguments: &[[f64; N]],
        expr: impl Fn([Expr; N]) -> Expr,
        exact: impl Fn([f64; N]) -> f64,
    ) -> Option<String> {
        let part = |part: &[[f64; N]]| {
            let all = s.context().tensor_from_f64(part.as_flattened(), &[part.len(), N], self.dtype).unwrap();
            s.eval(expr(std::array::from_fn(|at| all.select(1, at as isize).unwrap().into())))
                .unwrap()
                .to_f64()
                .unwrap()
        };
        let errors = arguments
            .chunks(1 << 22)
            .flat_map(part)
            .zip(arguments)
            .map(|(got, &at)| (self.ulps(got, exact(at)), at));
        let (worst, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let line = format!("{name} in {} on {}: {worst:.2} ulps at {at:?}", self.dtype, s.backend());
        say(&line);
        (worst > self.stated(name)).then_some(line)
    }
}

fn assert_none_fails(failures: impl Fn(&Session, Format) -> Vec<String>) {
    let pairs = SESSIONS.iter().flat_map(|s| [(s, SINGLE), (s, DOUBLE)]);
    let held = pairs.filter(|(s, format)| s.device().storage_type(format.dtype).is_ok());
    let failures: Vec<_> = held.flat_map(|(s, format)| failures(s, format)).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn each_function_is_within_its_stated_ulps_for_every_argument() {
    assert_none_fails(|s, format| {
        let arguments: Vec<_> = format.sweep(s).into_iter().map(|x| [x]).collect();
        let judge = |&function: &Unary| {
            format.judge(s, function.name(), &arguments, |[x]| x.unary(function), |[x]| function.reference(x))
        };
        Unary::OF_FLOATS.iter().filter_map(judge).collect()
    });
}

#[test]
fn each_function_of_two_is_within_its_stated_ulps() {
    assert_none_fails(|s, format| {
        let all = format.sweep(s);
        let golden = |at: usize| (at as f64 * 0.618_033_988_749).fract();
        // The exponents spread each base's powers over the whole range, and some are whole.
        let power = |(at, &base): (usize, &f64)| {
            let exponent = (golden(at) - 0.5) * 2.1 * f64::from(format.end) / base.abs().log2();
            [base, format.dtype.round(if at % 3 == 0 { exponent.round() } else { exponent })]
        };
        // The other is any value, or else within 2^20 of the first.
        let pair = |(at, &a): (usize, &f64)| {
            let near = format
                .dtype
                .round(a * (40.0 * golden(at) - 20.0).exp2() * if at % 4 == 0 { -1.0 } else { 1.0 });
            [
                a,
                if at % 2 == 0 && near.abs() > 1e-30 {
                    near
                } else {
                    all[(golden(at) * all.len() as f64) as usize]
                },
            ]
        };
        let (powers, mut pairs): (Vec<_>, Vec<_>) =
            all.iter().enumerate().map(|x| (power(x), pair(x))).unzip();
        // What such a divisor leaves may be subnormal.
        pairs.retain(|[_, b]| {
            s.backend() == "cpu" || b.is_nan() || *b == 0.0 || b.abs() > 2f64.powi(60 - format.end)
        });
        let judge = |(function, arguments): (Binary, &Vec<_>)| {
            let exact = |[a, b]: [f64; 2]| function.reference(a, b);
            format.judge(s, function.name(), arguments, |[a, b]| a.binary(function, b), exact)
        };
        let others = [Binary::Atan2, Binary::Fmod, Binary::Remainder].map(|function| (function, &pairs));
        [(Binary::Pow, &powers)].into_iter().chain(others).filter_map(judge).collect()
    });
}

#[test]
fn whole_logarithms_and_quotients_are_exact() {
    for s in SESSIONS.iter() {
        let eval = |values: &[f32], expr: fn(Expr) -> Expr| {
            s.eval(expr(s.tensor(values, [values.len()]).unwrap().into())).unwrap().to_vec::<f32>().unwrap()
        };
        let counts = |end: u8| (0..end).map(f32::from).collect::<Vec<_>>();
        let powers = |base: f32, end| (0..end).map(|power| base.powi(power)).collect::<Vec<_>>();
        assert_eq!(eval(&powers(10.0, 11), |x| x.log10()), counts(11));
        assert_eq!(eval(&powers(2.0, 128), |x| x.log2()), counts(128));
        assert_eq!(eval(&counts(128), |x| x.exp2()), powers(2.0, 128));
        assert_eq!(eval(&[1.0, -1.0, 0.0], |x| x.floor_divide(0.1)), [9.0, -10.0, 0.0]);
    }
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
