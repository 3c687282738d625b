//! The small model on the host, in `f64`, sharing no code with the real one.

use crate::tiny::{CHOSEN, HEAD_DIM, HIDDEN, LAYERS, Tiny};

/// RoPE's frequency for each pair of features.
pub type Frequencies = [f64; HEAD_DIM / 2];

pub fn plain_frequencies(theta: f64) -> Frequencies {
    std::array::from_fn(|pair| 1.0 / theta.powf(2.0 * pair as f64 / HEAD_DIM as f64))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &mut [f64], b: &[f64], factor: f64) {
    a.iter_mut().zip(b).for_each(|(a, b)| *a += factor * b);
}

fn head(x: &[f64], index: usize) -> &[f64] {
    &x[index * HEAD_DIM..][..HEAD_DIM]
}

fn turn(mut x: Vec<f64>, position: usize, frequencies: Frequencies) -> Vec<f64> {
    for features in x.chunks_mut(HEAD_DIM) {
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            let (a, b) = (features[pair], features[pair + HEAD_DIM / 2]);
            (features[pair], features[pair + HEAD_DIM / 2]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
    x
}

fn attend(queries: &[f64], cache: &[[Vec<f64>; 2]]) -> Vec<f64> {
    let mut mixed = vec![0.0; queries.len()];
    for (index, sums) in mixed.chunks_mut(HEAD_DIM).enumerate() {
        let shared = index / (queries.len() / cache[0][0].len());
        let weight =
            |keys: &[f64]| (dot(head(queries, index), head(keys, shared)) / (HEAD_DIM as f64).sqrt()).exp();
        let total: f64 = cache.iter().map(|[keys, _]| weight(keys)).sum();
        cache.iter().for_each(|[keys, values]| add(sums, head(values, shared), weight(keys) / total));
    }
    mixed
}

impl Tiny {
    /// The logits after each of `tokens`.
    pub fn logits(&self, tokens: &[u32], frequencies: Frequencies) -> Vec<Vec<f64>> {
        let mut caches = vec![Vec::new(); LAYERS];
        let embedding = self.values("model.embed_tokens.weight").unwrap();
        let head = if self.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
        let step = |(position, &token): (usize, &u32)| {
            let mut x = embedding[token as usize * HIDDEN..][..HIDDEN].to_vec();
            for (layer, cache) in caches.iter_mut().enumerate() {
                let project =
                    |name: &str, x: &[f64]| self.linear(&format!("model.layers.{layer}.{name}_proj"), x);
                let normed = self.norm(&format!("model.layers.{layer}.input_layernorm"), &x);
                let [q, k, v] =
                    ["self_attn.q", "self_attn.k", "self_attn.v"].map(|name| project(name, &normed));
                let [q, k] = [("q", q), ("k", k)].map(|(part, heads)| {
                    match self.config["model_type"].as_str().unwrap().starts_with("qwen3") {
                        true => {
                            let name = format!("model.layers.{layer}.self_attn.{part}_norm");
                            heads.chunks(HEAD_DIM).flat_map(|head| self.norm(&name, head)).collect()
                        }
                        false => heads,
                    }
                });
                cache.push([turn(k, position, frequencies), v]);
                add(&mut x, &project("self_attn.o", &attend(&turn(q, position, frequencies), cache)), 1.0);

                let normed = self.norm(&format!("model.layers.{layer}.post_attention_layernorm"), &x);
                for (unit, weight) in self.route(layer, &normed) {
                    let [gate, up] = ["gate", "up"].map(|part| project(&format!("{unit}.{part}"), &normed));
                    let gated: Vec<_> =
                        gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
                    add(&mut x, &project(&format!("{unit}.down"), &gated), weight);
                }
            }
            self.linear(head, &self.norm("model.norm", &x))
        };
        tokens.iter().enumerate().map(step).collect()
    }

    /// The `count` likeliest tokens to follow `prompt`, with the default RoPE.
    pub fn greedy(&self, prompt: &[u32], count: usize) -> Vec<u32> {
        self.penalized(prompt, count, 1.0)
    }

    /// The same under a repetition `penalty`.
    pub fn penalized(&self, prompt: &[u32], count: usize, penalty: f64) -> Vec<u32> {
        let mut tokens = prompt.to_vec();
        for _ in 0..count {
            let mut logits = self.logits(&tokens, plain_frequencies(1e4)).pop().unwrap();
            for (_, logit) in (0..).zip(&mut logits).filter(|(token, _)| tokens.contains(token)) {
                *logit *= if *logit < 0.0 { penalty } else { 1.0 / penalty };
            }
            tokens.push((0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
        }
        tokens.split_off(prompt.len())
    }

    /// The gated units that `x` goes through in a layer, and their weights.
    fn route(&self, layer: usize, x: &[f64]) -> Vec<(String, f64)> {
        let router = format!("model.layers.{layer}.mlp.gate");
        if !self.weights.contains_key(&format!("{router}.weight")) {
            return vec![("mlp".into(), 1.0)];
        }
        let mut odds: Vec<_> = self.linear(&router, x).into_iter().map(f64::exp).enumerate().collect();
        odds.sort_by(|a, b| b.1.total_cmp(&a.1));
        let counted = if self.config["norm_topk_prob"] == true { &odds[..CHOSEN] } else { &odds };
        let total: f64 = counted.iter().map(|(_, own)| own).sum();
        odds[..CHOSEN].iter().map(|(expert, own)| (format!("mlp.experts.{expert}"), own / total)).collect()
    }

    fn values(&self, name: &str) -> Option<Vec<f64>> {
        Some(self.weights.get(name)?.1.iter().map(|value| value.to_f64()).collect())
    }

    fn linear(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let weight = self.values(&format!("{name}.weight")).unwrap();
        let mut out: Vec<_> = weight.chunks(x.len()).map(|row| dot(row, x)).collect();
        add(&mut out, &self.values(&format!("{name}.bias")).unwrap_or_default(), 1.0);
        out
    }

    fn norm(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let size = (dot(x, x) / x.len() as f64 + self.config["rms_norm_eps"].as_f64().unwrap()).sqrt();
        x.iter()
            .zip(self.values(&format!("{name}.weight")).unwrap())
            .map(|(x, weight)| x / size * weight)
            .collect()
    }
}
