//! The angles of the rotary position embedding. They are constants of a model, tabulated once.

use std::f64::consts::TAU;

/// How a position becomes an angle for each pair of features.
#[derive(Clone, Debug)]
pub(crate) struct Angles {
    pub theta: f64,
    pub scaling: Scaling,
}

/// How frequencies are lowered to reach a longer context.
#[derive(Clone, Debug)]
pub(crate) enum Scaling {
    None,
    /// All are divided by `factor`.
    Linear {
        factor: f64,
    },
    /// Those that turn fewer than `low` times over the original `context` are divided by `factor`,
    /// those that turn more than `high` times are kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        context: f64,
    },
    /// Each is divided by its own.
    Each {
        divisors: Vec<f64>,
    },
}

impl Angles {
    /// The cosines and the sines, as [position, pair].
    pub fn tables(&self, positions: usize, pairs: usize) -> [Vec<f32>; 2] {
        let frequencies: Vec<f64> = (0..pairs).map(|pair| self.frequency(pair, pairs)).collect();
        let angles =
            (0..positions).flat_map(|at| frequencies.iter().map(move |frequency| at as f64 * frequency));
        [f64::cos, f64::sin].map(|function| angles.clone().map(|angle| function(angle) as f32).collect())
    }

    fn frequency(&self, pair: usize, pairs: usize) -> f64 {
        let plain = self.theta.powf(-(pair as f64) / pairs as f64);
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Each { ref divisors } => plain / divisors[pair],
            Scaling::Llama3 { factor, low, high, context } => {
                let turns = context * plain / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                plain * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
