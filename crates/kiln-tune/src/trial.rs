//! A call on scratch data, and the check of a variant against the baseline.

use std::{ops::Range, time::Duration};

use kiln_launch::{
    Candidates, Check, DType, Error, Fill, Placeholder, Result, Tensor, Tolerance,
    runtime::{try_copy, try_vec},
};

use crate::{Figures, Verdict};

/// The most bytes of scratch tensors. The host holds about twice as much while it checks them.
const MAX_SCRATCH: usize = 1 << 30;

/// What an output holds at first. Unlike NaN it is no operator's right answer.
const POISON: f64 = -4096.0;

/// Random values repeat after this many, so that a large buffer fills at the speed of a copy. It is prime, so
/// that no stride falls in step with it.
const PERIOD: usize = 65_521;

/// The scratch data of a call, and the baseline's result on them.
pub(crate) struct Trial<'a> {
    candidates: &'a Candidates<'a>,
    baseline: &'static str,
    buffers: Vec<Buffer>,
    placeholders: Vec<Placeholder>,
    want: Vec<Vec<u8>>,
    /// Whether a bad variant has left the placeholders unfit even for timing: a failure sticks to a buffer.
    unfit: bool,
}

/// What a placeholder holds before a run.
struct Buffer {
    /// The inputs that lie in it.
    inputs: Vec<&'static str>,
    /// Whether a result does.
    written: bool,
    contents: Vec<u8>,
    largest: f64,
    /// Whether a run may have changed it.
    spoiled: bool,
}

impl<'a> Trial<'a> {
    /// Makes the data, and runs `baseline` on them.
    pub fn new(candidates: &'a Candidates<'a>, baseline: &'static str) -> Result<Self> {
        let reals = reals(candidates)?;
        let bytes = reals.iter().map(Tensor::bytes).sum();
        Check(candidates.op).limit(bytes, MAX_SCRATCH, || format!("scratch data of {bytes} bytes"))?;
        let buffers: Vec<_> = reals
            .iter()
            .zip(1..)
            .map(|(real, seed)| Buffer::new(candidates, real, seed))
            .collect::<Result<_>>()?;
        let placeholder =
            |(real, buffer): (Tensor, &Buffer)| Ok(Placeholder { scratch: buffer.upload(&real)?, real });
        let placeholders = reals.into_iter().zip(&buffers).map(placeholder).collect::<Result<_>>()?;
        let mut trial = Self { candidates, baseline, buffers, placeholders, want: Vec::new(), unfit: false };
        trial.want = trial.result(baseline)?.map_err(|reason| Error::Device { op: candidates.op, reason })?;
        Ok(trial)
    }

    /// Why `variant` must not be used, if there is a reason.
    pub fn objection(&mut self, variant: &str) -> Option<Verdict> {
        if variant == self.baseline {
            return None;
        }
        // Memory that runs out here is not the variant's fault.
        if self.refresh().is_err() {
            return Some(Verdict::Untried);
        }
        let objection = match self.result(variant).map(|result| self.agrees(variant, &result?)) {
            Ok(verdict) => verdict.err().map(|reason| Verdict::Wrong { reason }),
            Err(error) => Some(Verdict::Failed { reason: error.to_string() }),
        };
        self.unfit = objection.is_some();
        objection
    }

    /// The time of a number of calls.
    pub fn time(&mut self, variant: &str, launches: usize) -> Result<Duration> {
        if self.unfit {
            self.refresh()?;
        }
        self.buffers.iter_mut().for_each(|buffer| buffer.spoiled |= buffer.written);
        self.candidates.trial_run(variant, &self.placeholders, launches).inspect_err(|_| self.unfit = true)
    }

    /// Replaces the placeholders that a run may have changed.
    fn refresh(&mut self) -> Result<()> {
        for (buffer, pair) in
            self.buffers.iter_mut().zip(&mut self.placeholders).filter(|(buffer, _)| buffer.spoiled)
        {
            (pair.scratch, buffer.spoiled) = (buffer.upload(&pair.real)?, false);
        }
        self.unfit = false;
        Ok(())
    }

    fn agrees(&self, variant: &str, got: &[Vec<u8>]) -> Result<(), String> {
        let largest = |name: &str| {
            self.buffers
                .iter()
                .find(|buffer| buffer.inputs.contains(&name))
                .map_or(0.0, |buffer| buffer.largest)
        };
        let extra_tolerance = self.candidates.extra_tolerance(variant, &largest)
            + self.candidates.extra_tolerance(self.baseline, &largest);
        let tolerance = Tolerance { floor: self.candidates.error_floor, extra_tolerance };
        let mut results = got.iter().zip(&self.want).zip(self.candidates.outs.iter());
        results
            .try_for_each(|((got, want), (_, out))| tolerance.agree(got, want, out.dtype()))
            .map_err(|how| format!("beside `{}`, {how}", self.baseline))
    }

    /// The results of `variant` on the placeholders, which must be fresh, or else where it wrote that it must not.
    fn result(&mut self, variant: &str) -> Result<Result<Vec<Vec<u8>>, String>> {
        self.buffers.iter_mut().for_each(|buffer| buffer.spoiled = true);
        self.candidates.trial_run(variant, &self.placeholders, 1)?;
        let results = self.candidates.outs.iter().map(|(_, out)| try_vec(self.candidates.op, out.bytes()));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        for (buffer, pair) in self.buffers.iter_mut().zip(&self.placeholders) {
            let mut now = pair.scratch.to_bytes()?;
            for ((_, out), result) in
                self.candidates.outs.iter().zip(&mut results).filter(|((_, out), _)| lies_in(out, &pair.real))
            {
                for_each_run(out, |run| {
                    result.extend_from_slice(&now[run.clone()]);
                    now[run.clone()].copy_from_slice(&buffer.contents[run]);
                });
            }
            if now != buffer.contents {
                let place = if buffer.written {
                    "outside its output".into()
                } else {
                    format!("to `{}`", buffer.inputs[0])
                };
                return Ok(Err(format!("`{variant}` writes {place}")));
            }
            buffer.spoiled = buffer.written;
        }
        Ok(Ok(results))
    }
}

impl Buffer {
    /// The contents of the placeholder for `real`: values for the inputs in it, and poison for the output.
    fn new(candidates: &Candidates, real: &Tensor, seed: u64) -> Result<Self> {
        let inputs = candidates.inputs.iter().filter(|(_, input)| lies_in(input, real));
        let mut parts: Vec<_> =
            inputs.clone().map(|&(name, input)| (input, candidates.sample(name))).collect();
        let largest = parts.iter().map(|(_, fill)| largest(fill.as_ref(), real.dtype())).fold(0.0, f64::max);
        let outs = candidates.outs.iter().map(|(_, out)| out).filter(|out| lies_in(out, real));
        let apart = outs.clone().filter(|out| !inputs.clone().any(|(_, input)| input.is(out)));
        parts.extend(apart.map(|out| (out, Some(Fill::Values(vec![POISON])))));
        let mut contents = pattern(parts[0].1.as_ref(), real, seed)?;
        for (tensor, fill) in parts[1..].iter().filter(|(_, fill)| fill.is_some() || parts[0].1.is_some()) {
            let values = pattern(fill.as_ref(), real, seed)?;
            for_each_run(tensor, |run| contents[run.clone()].copy_from_slice(&values[run]));
        }
        Ok(Self {
            inputs: inputs.map(|&(name, _)| name).collect(),
            written: outs.count() > 0,
            contents,
            largest,
            spoiled: false,
        })
    }

    fn upload(&self, real: &Tensor) -> Result<Tensor> {
        real.context().tensor_from_bytes(try_copy("tune", &self.contents)?, real.shape(), real.dtype())
    }
}

fn lies_in(tensor: &Tensor, buffer: &Tensor) -> bool {
    tensor.buffer().is_ok_and(|own| own.is(buffer))
}

/// The buffers of a call that need a placeholder.
fn reals(candidates: &Candidates) -> Result<Vec<Tensor>> {
    let mut reals: Vec<Tensor> = Vec::new();
    for (_, tensor) in candidates.outs.iter().chain(candidates.inputs.iter().copied()) {
        let buffer = tensor.buffer()?;
        if !buffer.is_frozen() && !reals.iter().any(|other| other.is(&buffer)) {
            reals.push(buffer);
        }
    }
    Ok(reals)
}

/// The least time of an autotuning run: one upload, and the check and three samples of the baseline and one other
/// variant.
pub(crate) fn least_seconds(candidates: &Candidates, figures: &Figures) -> f64 {
    let bytes = reals(candidates).map_or(0.0, |reals| reals.iter().map(|real| real.bytes() as f64).sum());
    8.0 * figures.seconds(candidates.cost) + 3.0 * bytes / figures.transfer
}

/// Visits the bytes of a view within its buffer, in row-major order.
fn for_each_run(tensor: &Tensor, mut visit: impl FnMut(Range<usize>)) {
    let (layout, size) = (tensor.layout(), tensor.dtype().size());
    match layout.is_contiguous() {
        true => visit(layout.span().start * size..layout.span().end * size),
        false => layout.positions().for_each(|at| visit(at * size..(at + 1) * size)),
    }
}

fn largest(fill: Option<&Fill>, dtype: DType) -> f64 {
    match fill {
        None if dtype.is_float() => 1.0,
        None => 100.0,
        Some(Fill::Uniform(bound) | Fill::Diagonal(bound)) => bound.abs(),
        Some(Fill::Below(bound)) => *bound as f64,
        Some(Fill::Values(values)) => values.iter().fold(0.0, |largest, value| value.abs().max(largest)),
    }
}

/// Bytes for all of `buffer`. Given values repeat.
fn pattern(fill: Option<&Fill>, buffer: &Tensor, seed: u64) -> Result<Vec<u8>> {
    let (dtype, bound) = (buffer.dtype(), largest(fill, buffer.dtype()));
    let shares = (0..PERIOD.min(buffer.numel()) as u64).map(|at| share(seed << 32 | at));
    let period = match fill {
        Some(Fill::Values(values)) if !values.is_empty() => dtype.encode(values.iter().copied()),
        Some(Fill::Below(_)) => dtype.encode(shares.map(|share| (share * bound).floor())),
        _ => dtype.encode(shares.map(|share| (2.0 * share - 1.0) * bound)),
    };
    let mut bytes = try_vec("tune", buffer.bytes())?;
    while bytes.len() < buffer.bytes() {
        bytes.extend_from_slice(&period[..period.len().min(buffer.bytes() - bytes.len())]);
    }
    Ok(bytes)
}

/// A number from 0 up to 1 that looks random: SplitMix64's mix of `counter`.
fn share(counter: u64) -> f64 {
    let bits = counter.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits ^ bits >> 31) >> 11) as f64 / (1u64 << 53) as f64
}
