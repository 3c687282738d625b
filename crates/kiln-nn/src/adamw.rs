//! One step of the AdamW optimizer, for several tensors in one launch.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};
use kiln_tile::{
    expr::{Expr, Formula, map_all},
    order::host_winner,
};

/// The names of each tensor's state, and of its gradient.
const STATES: [[&str; 3]; AdamW::MAX_TENSORS] = [
    ["param", "m", "v"],
    ["param1", "m1", "v1"],
    ["param2", "m2", "v2"],
    ["param3", "m3", "v3"],
    ["param4", "m4", "v4"],
    ["param5", "m5", "v5"],
    ["param6", "m6", "v6"],
    ["param7", "m7", "v7"],
];
const GRADS: [&str; AdamW::MAX_TENSORS] =
    ["grad", "grad1", "grad2", "grad3", "grad4", "grad5", "grad6", "grad7"];

/// What keeps clipping from dividing by zero, as in PyTorch.
const CLIP_EPS: f64 = 1e-6;

/// The numbers of an [`AdamW`] step. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWSettings {
    /// The learning rate.
    pub lr: f64,
    /// How much of the mean gradient is kept, from 0 up to 1.
    pub beta1: f64,
    /// How much of the mean square is kept, from 0 up to 1.
    pub beta2: f64,
    /// What is added to the root of that.
    pub eps: f64,
    /// The share of a parameter that decays, for each unit of `lr`.
    pub weight_decay: f64,
}

impl Default for AdamWSettings {
    fn default() -> Self {
        Self { lr: 1e-3, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 1e-2 }
    }
}

/// The next `param`, `m` and `v` of each tensor, as PyTorch's `AdamW` has them. Those of the second tensor are
/// `param1`, `m1` and `v1`, and so on. Run it into [`state`](Self::state) to update them in place.
///
/// A tensor's four have one shape, and any float types. It is computed in `f32`, and each result is rounded once.
/// NaN spoils its own element.
#[derive(Clone, Debug)]
pub struct AdamW {
    settings: AdamWSettings,
    step: u64,
    /// Each tensor's state, and its gradient.
    tensors: Vec<([Tensor; 3], Tensor)>,
    clip: Option<(Tensor, f64)>,
}

impl AdamW {
    /// The most tensors in one call.
    pub const MAX_TENSORS: usize = 8;

    /// Step number `step`, counted from 1, for no tensor yet.
    pub fn new(settings: AdamWSettings, step: u64) -> Self {
        Self { settings, step, tensors: Vec::new(), clip: None }
    }

    /// Adds a parameter, with its gradient and its two means, which start as zeros.
    pub fn tensor(mut self, param: &Tensor, grad: &Tensor, m: &Tensor, v: &Tensor) -> Self {
        self.tensors.push(([param, m, v].map(Tensor::clone), grad.clone()));
        self
    }

    /// Scales the gradients down by as much as `norm` is above `max_norm`. `norm` is one float of rank 0, such as
    /// a [`GradNorm`](crate::GradNorm), so the host waits for nothing. As in PyTorch, a NaN there spoils every element.
    pub fn clip(self, norm: &Tensor, max_norm: f64) -> Self {
        Self { clip: Some((norm.clone(), max_norm)), ..self }
    }

    /// The tensors that the results replace, in their order.
    pub fn state(&self) -> Vec<&Tensor> {
        self.tensors.iter().flat_map(|(state, _)| state).collect()
    }

    /// What the two means are multiplied by, to make up for their start at zero.
    fn corrections(&self) -> [f64; 2] {
        [self.settings.beta1, self.settings.beta2].map(|beta| (1.0 - beta.powf(self.step as f64)).recip())
    }

    fn formula(&self, (state, grad): &([Tensor; 3], Tensor)) -> Formula {
        let (AdamWSettings { lr, beta1, beta2, eps, weight_decay }, [first, second]) =
            (self.settings, self.corrections());
        let ([param, m, v], mut grad) = (state.each_ref().map(Expr::from), Expr::from(grad));
        if let Some((norm, max_norm)) = &self.clip {
            grad = grad * (*max_norm / (Expr::from(norm) + CLIP_EPS)).minimum(1.0);
        }
        let (m, v) = (m * beta1 + &grad * (1.0 - beta1), v * beta2 + &grad * &grad * (1.0 - beta2));
        let param = param * (1.0 - lr * weight_decay) - &m * (lr * first) / ((&v * second).sqrt() + eps);
        Formula::new([&param, &m, &v])
    }
}

impl Op for AdamW {
    const NAME: &str = "adamw";
    const OUTPUT: &str = "param";
    const IN_PLACE: &[&str] = STATES.as_flattened();
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let grads = GRADS.into_iter().zip(self.tensors.iter().map(|(_, grad)| grad));
        let states = Self::IN_PLACE.iter().copied().zip(self.state());
        states.chain(grads).chain(self.clip.iter().map(|(norm, _)| ("norm", norm))).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, count, AdamWSettings { lr, beta1, beta2, eps, weight_decay }) =
            (Check(Self::NAME), self.tensors.len(), self.settings);
        check.argument(count > 0, || "it has no tensor".into())?;
        check.limit(count, Self::MAX_TENSORS, || format!("a call with {count} tensors"))?;
        check.argument(self.step > 0, || "`step` is 0, but counts from 1".into())?;
        for (name, beta) in [("beta1", beta1), ("beta2", beta2)] {
            check.argument((0.0..1.0).contains(&beta), || {
                format!("`{name}` is {beta}, but must be from 0 up to 1")
            })?;
        }
        let max_norm = self.clip.as_ref().map_or(0.0, |(_, max_norm)| *max_norm);
        for (name, value) in
            [("lr", lr), ("eps", eps), ("weight_decay", weight_decay), ("max_norm", max_norm)]
        {
            check.not_negative(name, value as f32)?;
        }
        self.inputs().into_iter().try_for_each(|(name, input)| check.float(name, input))?;
        self.clip.iter().try_for_each(|(norm, _)| check.has_shape("norm", norm, &[]))?;
        for (at, ([param, m, v], grad)) in self.tensors.iter().enumerate() {
            let others = [(STATES[at][1], m), (STATES[at][2], v), (GRADS[at], grad)];
            others.into_iter().try_for_each(|(name, other)| check.has_shape(name, other, param.shape()))?;
        }
        let (state, flops) = (self.state(), self.tensors.iter().map(|(_, grad)| 12 * grad.numel()).sum());
        let further = Self::IN_PLACE.iter().zip(&state).skip(1);
        Ok(further.fold(Summary::new(Output::like(state[0]), flops), |all, (name, tensor)| {
            all.and(name, Output::like(tensor))
        }))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        // One tensor's results must not replace what another has yet to read.
        let state = self.state();
        let crossed = |(at, out): (usize, &Tensor)| {
            state
                .iter()
                .enumerate()
                .any(|(other, input)| other / 3 != at / 3 && input.numel() > 0 && input.is(out))
        };
        Check(Self::NAME).argument(!outs.iter().enumerate().any(crossed), || {
            "a result is the state of another tensor".into()
        })?;
        let (formulas, outs): (Vec<_>, Vec<_>) =
            (self.tensors.iter().map(|tensor| self.formula(tensor)).collect(), outs.iter().collect());
        map_all(launch, &formulas.iter().zip(outs.chunks(3)).collect::<Vec<_>>(), DType::F32)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (AdamWSettings { lr, beta1, beta2, eps, weight_decay }, [first, second]) =
            (self.settings, self.corrections());
        let scale = match &self.clip {
            Some((norm, max_norm)) => host_winner(max_norm / (norm.to_f64()?[0] + CLIP_EPS), 1.0, false),
            None => 1.0,
        };
        let mut results = Vec::new();
        for ([param, m, v], grad) in &self.tensors {
            let (mut param, mut m, mut v) = (param.to_f64()?, m.to_f64()?, v.to_f64()?);
            for (at, grad) in grad.to_f64()?.into_iter().map(|grad| grad * scale).enumerate() {
                m[at] += (grad - m[at]) * (1.0 - beta1);
                v[at] += (grad * grad - v[at]) * (1.0 - beta2);
                param[at] -=
                    lr * (weight_decay * param[at] + m[at] * first / ((v[at] * second).sqrt() + eps));
            }
            results.extend([param, m, v].concat());
        }
        Ok(results)
    }
}

impl Listed for AdamW {
    /// `v` holds its square.
    const MODERATE: &[&str] = &["grad"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let [lr, beta1, beta2, eps, weight_decay] =
            ["lr", "beta1", "beta2", "eps", "weight_decay"].map(|name| args.attr(name));
        let settings =
            AdamWSettings { lr: lr?, beta1: beta1?, beta2: beta2?, eps: eps?, weight_decay: weight_decay? };
        let mut adamw = Self::new(settings, args.attr("step")?);
        for ([param, m, v], grad) in STATES.into_iter().zip(GRADS) {
            let Some(param) = args.optional_tensor(param) else { break };
            adamw = adamw.tensor(&param, &args.tensor(grad)?, &args.tensor(m)?, &args.tensor(v)?);
        }
        Ok(match args.optional_tensor("norm") {
            Some(norm) => adamw.clip(&norm, args.attr("max_norm")?),
            None => adamw,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let clipped =
            |norm| case(dtype, &[&[70]]).values("norm", DType::F32, [], &[norm]).attr("max_norm", 2.0);
        vec![case(dtype, &[&[9, 2003], &[0], &[], &[70]]), clipped(8.0), clipped(0.5), clipped(f64::NAN)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[&[32 * draw.size(1..=9)]])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[&[256, 512]]), case(DType::F32, &[&[4096, 2048]])]
    }
}

/// The gradients have `dtype`, and the state is `f32`.
fn case(dtype: DType, shapes: &[&[usize]]) -> Case {
    let numbers = [("lr", 0.1), ("beta1", 0.9), ("beta2", 0.999), ("eps", 1e-8), ("weight_decay", 0.1)];
    let case =
        numbers.into_iter().fold(Case::new().attr("step", 3), |case, (name, value)| case.attr(name, value));
    shapes.iter().zip(STATES).zip(GRADS).fold(case, |case, ((shape, [param, m, v]), grad)| {
        let case =
            case.random(grad, dtype, shape).random(param, DType::F32, shape).random(m, DType::F32, shape);
        case.filled(v, DType::F32, shape, Fill::Below(100))
    })
}
