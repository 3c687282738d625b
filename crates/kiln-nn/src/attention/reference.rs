//! Attention and its gradients on the host, in `f64`.

use std::ops::Range;

use kiln_launch::{DType, Result, Tensor};
use kiln_tile::{expr::COORDINATES, random::host_uniform};

use super::{Attention, Problem, backward::learned};

/// The results of the backward formula, for a score's coordinates and its value.
type Mods = Box<dyn Fn([i64; COORDINATES], f64) -> Vec<f64>>;

pub(super) struct Host<'a> {
    problem: &'a Problem,
    q: Vec<f64>,
    k: Vec<f64>,
    v: Vec<f64>,
    lengths: Vec<f64>,
    /// Where the queries and the keys of packed sequences start.
    pub offsets: Option<[Vec<f64>; 2]>,
    /// The result and the log-sum-exp that the gradients are made from.
    saved: Option<[Vec<f64>; 2]>,
    sinks: Vec<f64>,
    /// What is added to each score.
    bias: Option<Vec<f64>>,
    mods: Option<Mods>,
    /// The elements of each learned tensor, and the lookups in it.
    learned: Vec<(usize, usize)>,
}

/// A key that a query sees.
struct Term {
    /// Its number among the keys of all heads.
    key: usize,
    /// Its score, and then its weight.
    weight: f64,
    /// What dropout multiplies that by.
    kept: f64,
    /// The slope of the score in the dot product.
    slope: f64,
    /// Its slope in each lookup, and then that one's element.
    lookups: Vec<f64>,
}

/// All the gradients that attention has.
pub(super) struct Gradients {
    pub qkv: [Vec<f64>; 3],
    pub sinks: Vec<f64>,
    /// That of each score.
    pub bias: Vec<f64>,
    pub learned: Vec<Vec<f64>>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(acc: &mut [f64], factor: f64, values: &[f64]) {
    acc.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

impl<'a> Host<'a> {
    pub fn new(op: &Attention, problem: &'a Problem) -> Result<Self> {
        Self::learning(op, problem, &[])
    }

    pub fn learning(op: &Attention, problem: &'a Problem, learned: &[Tensor]) -> Result<Self> {
        let (formula, counts) = learned::formula(op, learned)?.unzip();
        let mods = formula.map(|formula| formula.indexed_reference()).transpose()?;
        let bias = |mask: &Tensor| {
            let values =
                mask.broadcast_to([&problem.output.shape[..3], &[problem.keys]].concat())?.to_f64()?;
            Ok(if mask.dtype() == DType::Bool { values.into_iter().map(f64::ln).collect() } else { values })
        };
        let lengths = op.lengths.as_ref().map_or(Ok(vec![problem.keys as f64]), Tensor::to_f64)?;
        Ok(Self {
            problem,
            q: op.q.to_f64()?,
            k: op.k.to_f64()?,
            v: op.v.to_f64()?,
            lengths,
            offsets: None,
            saved: None,
            sinks: op
                .sinks
                .as_ref()
                .map_or(Ok(vec![f64::NEG_INFINITY; problem.output.shape[1]]), Tensor::to_f64)?,
            bias: op.mask.as_ref().map(bias).transpose()?,
            mods: mods.map(|mods| Box::new(mods) as Mods),
            learned: learned.iter().map(Tensor::numel).zip(counts.into_iter().flatten()).collect(),
        })
    }

    /// Makes the gradients from these forward results.
    pub fn save(&mut self, saved: &Option<[Tensor; 2]>) -> Result<()> {
        if let Some([out, lse]) = saved {
            self.saved = Some([out.to_f64()?, lse.to_f64()?]);
        }
        Ok(())
    }

    /// The keys of the sequence of a query, and the end of its queries.
    fn sequence(&self, query: usize) -> (Range<usize>, usize) {
        let Problem { queries, key_heads, .. } = *self.problem;
        let Some([query_offsets, key_offsets]) = &self.offsets else {
            return (
                0..self.lengths[query / self.problem.rows() * self.lengths.len() / key_heads] as usize,
                queries,
            );
        };
        match query_offsets.iter().position(|&offset| offset as usize > query % queries) {
            None | Some(0) => (0..0, queries),
            Some(next) => {
                (key_offsets[next - 1] as usize..key_offsets[next] as usize, query_offsets[next] as usize)
            }
        }
    }

    /// The number of a query's head in its sequence.
    fn head(&self, query: usize) -> usize {
        query / self.problem.queries % self.sinks.len()
    }

    /// The keys that a query sees, and the logarithm of the sum of `exp` of their scores.
    fn terms(&self, query: usize) -> (Vec<Term>, f64) {
        let Problem { queries, keys, dim, causal, scale, options, .. } = *self.problem;
        let (head, scale) = (query / self.problem.rows(), f64::from(scale));
        let (Range { start, end: length }, query_end) = self.sequence(query);
        let term = |key: usize| {
            let age = (query % queries + length) as i128 - (query_end + key) as i128;
            let bias = self.bias.as_ref().map_or(0.0, |bias| bias[query * keys + key]);
            if causal && age < 0
                || options.window.is_some_and(|window| age >= window as i128)
                || bias == f64::NEG_INFINITY
            {
                return None;
            }
            let score = scale * dot(&self.q[query * dim..][..dim], &self.k[(head * keys + key) * dim..]);
            let capped = |cap: f64| (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2));
            let (score, slope) = options.softcap.map_or((score, 1.0), |cap| capped(cap.into()));
            let (heads, own) = (self.problem.output.shape[1], query % queries);
            let at = [query / queries / heads, query / queries % heads, own, key, own + length]
                .map(|index| index as i64);
            let at = [at[0], at[1], at[2], at[3], at[4] - queries as i64];
            let results = self.mods.as_ref().map_or(vec![score, 1.0], |mods| mods(at, score));
            let (score, slope) =
                (Some(results[0]).filter(|&score| score != f64::NEG_INFINITY)?, slope * results[1]);
            let dropped = options.dropout.is_some_and(|(rate, seed)| {
                host_uniform(seed, (query as u64) << 32 | key as u64) < f64::from(rate)
            });
            Some(Term {
                key: head * keys + key,
                weight: score + bias,
                kept: if dropped { 0.0 } else { options.boost() },
                slope: slope * scale,
                lookups: results[learned::FIRST_LOOKUP..].to_vec(),
            })
        };
        let mut terms: Vec<_> = (start..length).filter_map(term).collect();
        let logits = || terms.iter().map(|term| term.weight).chain([self.sinks[self.head(query)]]);
        let (row_max, denominator) = match &self.saved {
            Some([_, lse]) => (lse[query], 1.0),
            None => {
                let row_max = logits().fold(f64::MIN, f64::max);
                (row_max, logits().map(|logit| (logit - row_max).exp()).sum())
            }
        };
        terms.iter_mut().for_each(|term| term.weight = (term.weight - row_max).exp() / denominator);
        (terms, row_max + denominator.ln())
    }

    pub fn forward(&self) -> Vec<f64> {
        let (width, mut out, mut logs) =
            (self.problem.value_dim, vec![0.0; self.problem.output.numel()], Vec::new());
        for (query, result) in out.chunks_mut(width).enumerate() {
            let (terms, lse) = self.terms(query);
            terms
                .iter()
                .for_each(|term| add_scaled(result, term.weight * term.kept, &self.v[term.key * width..]));
            logs.extend(self.problem.options.lse.then_some(lse));
        }
        [out, logs].concat()
    }

    /// The terms of a query, each with the gradient of its score, given `grad` for its result. Then the gradient of its sink.
    fn score_grads(&self, query: usize, grad: &[f64]) -> (Vec<(Term, f64)>, f64) {
        let (terms, lse) = self.terms(query);
        let grads: Vec<_> =
            terms.iter().map(|term| term.kept * dot(grad, &self.v[term.key * grad.len()..])).collect();
        let mean = match &self.saved {
            Some([out, _]) => dot(grad, &out[query * grad.len()..]),
            None => terms.iter().zip(&grads).map(|(term, grad)| term.weight * grad).sum(),
        };
        let sink =
            if lse == f64::NEG_INFINITY { 0.0 } else { -mean * (self.sinks[self.head(query)] - lse).exp() };
        let grads: Vec<_> = terms.iter().zip(grads).map(|(term, own)| term.weight * (own - mean)).collect();
        (terms.into_iter().zip(grads).collect(), sink)
    }

    /// For each element of the gradients, the most that rounding the weights and the gradient of the scores can add.
    pub fn rounding_bounds(&self, grad: &[f64]) -> Gradients {
        let Problem { dim, value_dim, .. } = *self.problem;
        let relative = 2f64.powi(if self.problem.output.dtype == DType::F16 { -11 } else { -8 });
        let error = |value: f64| relative * value.abs();
        let [q, k, sizes] =
            [&self.q, &self.k, grad].map(|values| values.iter().map(|value| value.abs()).collect::<Vec<_>>());
        let [mut grad_q, mut grad_k, mut grad_v] =
            [&self.q, &self.k, &self.v].map(|values| vec![0.0; values.len()]);
        for (query, (q, sizes)) in q.chunks(dim).zip(sizes.chunks(value_dim)).enumerate() {
            for (term, own) in self.score_grads(query, &grad[query * value_dim..][..value_dim]).0 {
                let slope = error(own * term.slope);
                add_scaled(&mut grad_q[query * dim..][..dim], slope, &k[term.key * dim..]);
                add_scaled(&mut grad_k[term.key * dim..], slope, q);
                add_scaled(&mut grad_v[term.key * value_dim..], error(term.weight * term.kept), sizes);
            }
        }
        Gradients {
            qkv: [grad_q, grad_k, grad_v],
            sinks: vec![0.0; self.sinks.len()],
            bias: Vec::new(),
            learned: Vec::new(),
        }
    }

    pub fn backward(&self, grad: &[f64]) -> Gradients {
        let Problem { dim, value_dim, keys, .. } = *self.problem;
        let [mut grad_q, mut grad_k, mut grad_v] =
            [&self.q, &self.k, &self.v].map(|values| vec![0.0; values.len()]);
        let mut learned: Vec<_> = self.learned.iter().map(|&(len, _)| vec![0.0; len]).collect();
        let (mut sinks, mut bias) =
            (vec![0.0; self.sinks.len()], vec![0.0; self.bias.as_ref().map_or(0, Vec::len)]);
        for (query, q) in self.q.chunks(dim).enumerate() {
            let grad = &grad[query * value_dim..][..value_dim];
            let (terms, sink) = self.score_grads(query, grad);
            sinks[self.head(query)] += sink;
            for (term, own) in terms {
                if self.bias.is_some() {
                    bias[query * keys + term.key % keys] = own;
                }
                let slope = own * term.slope;
                let tensors =
                    self.learned.iter().enumerate().flat_map(|(at, &(_, lookups))| vec![at; lookups]);
                for (tensor, lookup) in tensors.zip(term.lookups.chunks(2)) {
                    learned[tensor][lookup[1] as usize] += own * lookup[0];
                }
                add_scaled(&mut grad_q[query * dim..][..dim], slope, &self.k[term.key * dim..]);
                add_scaled(&mut grad_k[term.key * dim..], slope, q);
                add_scaled(&mut grad_v[term.key * value_dim..], term.weight * term.kept, grad);
            }
        }
        Gradients { qkv: [grad_q, grad_k, grad_v], sinks, bias, learned }
    }
}
