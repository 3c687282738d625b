//! Floating-point arithmetic. An approximate instruction gives the nearest result, and nothing is contracted.

use super::{
    format::{Exact, Format, Rounding},
    map,
};
use crate::{
    fault::Result,
    ptx::{Action, Operands, Type},
};

/// How an instruction reads its operands and writes its result.
#[derive(Clone, Copy)]
pub(super) struct Modifiers {
    pub rounding: Rounding,
    pub flushes: bool,
    /// The range that the result is clamped to.
    range: Option<(f64, f64)>,
    /// Whether a NaN becomes zero.
    saturates: bool,
}

impl Modifiers {
    pub fn take(op: &mut Operands, result: Format) -> Self {
        let (saturates, relu, finite) = (op.has("sat"), op.has("relu"), op.has("satfinite"));
        let bound = if finite { result.largest() } else { f64::INFINITY };
        let range = (if saturates || relu { 0.0 } else { -bound }, if saturates { 1.0 } else { bound });
        let rounding = op.find(Rounding::named).unwrap_or(Rounding::NearestEven);
        Self {
            rounding,
            flushes: op.has("ftz"),
            range: (saturates || relu || finite).then_some(range),
            saturates,
        }
    }

    pub fn finish(self, format: Format, result: Exact) -> u64 {
        let bits = format.round(result, self.rounding);
        if !self.flushes && self.range.is_none() {
            return bits;
        }
        let value = format.flush(format.value(bits), self.flushes);
        let value = if self.saturates && value.is_nan() { 0.0 } else { value };
        format.nearest(self.range.map_or(value, |(least, most)| value.clamp(least, most)))
    }
}

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    let ty = op.ty()?;
    let (Type::Float(format) | Type::Pair(format)) = ty else { return Err(op.unknown()) };
    let how = Modifiers::take(op, format);
    let is_nearest = how.rounding == Rounding::NearestEven;
    if format == Format::F32 && is_nearest && !how.flushes && how.range.is_none() {
        let (value, bits) =
            (|bits: u64| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits()));
        match op.name {
            "add" => return map(op, ty, move |[a, b]| bits(value(a) + value(b))),
            "sub" => return map(op, ty, move |[a, b]| bits(value(a) - value(b))),
            "mul" => return map(op, ty, move |[a, b]| bits(value(a) * value(b))),
            "fma" => return map(op, ty, move |[a, b, c]| bits(value(a).mul_add(value(b), value(c)))),
            _ => {}
        }
    }
    let is_approximate = op.one_of(&["approx", "full"]).is_some();
    let sign: u64 = if ty == Type::Pair(format) { 0x8000_8000 } else { 1 << (format.bits() - 1) };
    let rounded = |op: &mut Operands, function: fn(f64) -> f64| {
        lanewise(op, ty, how, move |[a]| Exact(function(a), 0.0))
    };
    let quotient = |a: f64, b: f64| Exact(a / b, (-a / b).mul_add(b, a) / b);
    match op.name {
        "add" => lanewise(op, ty, how, |[a, b]| Exact::sum(a, b)),
        "sub" => lanewise(op, ty, how, |[a, b]| Exact::sum(a, -b)),
        "mul" => lanewise(op, ty, how, |[a, b]| Exact(a * b, a.mul_add(b, -a * b))),
        "fma" | "mad" if format != Format::F64 => lanewise(op, ty, how, |[a, b, c]| Exact::sum(a * b, c)),
        "fma" | "mad" if is_nearest => lanewise(op, ty, how, |[a, b, c]| Exact(a.mul_add(b, c), 0.0)),
        "div" => lanewise(op, ty, how, move |[a, b]| quotient(a, b)),
        "rcp" => lanewise(op, ty, how, move |[a]| quotient(1.0, a)),
        "sqrt" => lanewise(op, ty, how, |[a]| Exact(a.sqrt(), (-a.sqrt()).mul_add(a.sqrt(), a))),
        "min" | "max" => {
            let (is_max, spreads_nan) = (op.name == "max", op.has("NaN"));
            lanewise(op, ty, how, move |[a, b]| {
                let takes_a = if a.is_nan() || b.is_nan() {
                    a.is_nan() == spreads_nan
                } else {
                    a.total_cmp(&b).is_gt() == is_max
                };
                Exact(if takes_a { a } else { b }, 0.0)
            })
        }
        "abs" if how.flushes => rounded(op, f64::abs),
        "neg" if how.flushes => rounded(op, |a| -a),
        "abs" => map(op, ty, move |[a]| a & !sign & (sign << 1).wrapping_sub(1)),
        "neg" => map(op, ty, move |[a]| (a ^ sign) & (sign << 1).wrapping_sub(1)),
        "copysign" => map(op, ty, move |[a, b]| a & sign | b & (sign - 1)),
        "rsqrt" if is_approximate => rounded(op, |a| a.sqrt().recip()),
        "ex2" if is_approximate => rounded(op, f64::exp2),
        "lg2" if is_approximate => rounded(op, f64::log2),
        "sin" if is_approximate => rounded(op, f64::sin),
        "cos" if is_approximate => rounded(op, f64::cos),
        "tanh" if is_approximate => rounded(op, f64::tanh),
        _ => Err(op.unknown()),
    }
}

/// An instruction that computes each element of its result from those of `N` sources.
fn lanewise<const N: usize>(
    op: &mut Operands,
    ty: Type,
    how: Modifiers,
    compute: impl Fn([f64; N]) -> Exact + Send + Sync + 'static,
) -> Result<Action> {
    let (Type::Float(format) | Type::Pair(format)) = ty else { return Err(op.unknown()) };
    map(op, ty, move |sources: [u64; N]| {
        let element = |shift: u32| {
            how.finish(
                format,
                compute(sources.map(|bits| format.flush(format.value(bits >> shift), how.flushes))),
            ) << shift
        };
        if ty == Type::Pair(format) { element(0) | element(16) } else { element(0) }
    })
}
