//! Attention on the host, in `f64`.

use super::Problem;

pub(super) fn attend(q: &[f64], k: &[f64], v: &[f64], lengths: &[f64], problem: &Problem) -> Vec<f64> {
    let Problem { queries, keys, dim, value_dim, causal, scale, .. } = *problem;
    let mut out = vec![0.0; problem.output.numel()];
    for (row, (query, result)) in q.chunks(dim).zip(out.chunks_mut(value_dim)).enumerate() {
        let first_key = row / problem.rows() * keys;
        let length = lengths[row / problem.rows() * lengths.len() / problem.key_heads] as usize;
        let seen = if causal { (row % queries + 1 + length).saturating_sub(queries) } else { length };
        let score = |key: &[f64]| f64::from(scale) * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
        let scores: Vec<f64> = k[first_key * dim..].chunks(dim).take(seen).map(score).collect();
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        for (score, value) in scores.iter().zip(v[first_key * value_dim..].chunks(value_dim)) {
            let weight = (score - peak).exp() / total;
            result.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    out
}
