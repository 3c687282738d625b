//! The GEMM on the host, in `f64`.

use kiln_launch::Result;

use super::{
    Norm, Operands, Problem, Rhs,
    gpu::normalize::{round, round_row},
};
use crate::weight::Panels;

/// The rows that take their turns with one row of B, while it is in the cache.
const ROWS: usize = 16;

impl Operands {
    /// If it `rounds`, normalized inputs and dequantized weights are rounded as for tensor cores.
    pub fn reference(&self, &Problem { m, k, n, parts, .. }: &Problem, rounds: bool) -> Result<Vec<f64>> {
        let (lhs, mut rhs) = (self.normed_lhs(k, rounds)?, self.rhs.to_f64()?);
        if rounds {
            rhs.iter_mut().for_each(|weight| *weight = round(*weight as f32, self.lhs.dtype()));
        }
        let shape = self.result_shape();
        let bias = self.bias.as_ref().map_or(Ok(Vec::new()), |bias| bias.to_f64())?;
        let experts = self.choice.as_ref().map(|choice| choice.experts.to_f64()).transpose()?;
        let expert = |row: usize| experts.as_ref().map(|experts| experts[row] as usize);
        let product = |part: usize| {
            let first =
                |at: usize| bias.get((expert(at / n).unwrap_or(0) * parts + part) * n + at % n).copied();
            let mut acc: Vec<_> = (0..shape.iter().product()).map(|at| first(at).unwrap_or(0.0)).collect();
            for (block, acc) in acc.chunks_mut(ROWS * n).enumerate() {
                for at in 0..k {
                    for (row, acc) in (block * ROWS..).zip(acc.chunks_mut(n)) {
                        let matrix = expert(row).unwrap_or_else(|| row / m);
                        let (a, line) = (lhs[row * k + at], &rhs[((matrix * parts + part) * k + at) * n..]);
                        acc.iter_mut().zip(line).for_each(|(sum, b)| *sum += a * b);
                    }
                }
            }
            acc
        };
        let mut out: Vec<f64> = product(0).into_iter().map(|sum| self.activation.reference(sum)).collect();
        if parts > 1 {
            out.iter_mut().zip(product(1)).for_each(|(value, factor)| *value *= factor);
        }
        if let Some(residual) = &self.residual {
            let terms = residual.broadcast_to(&shape)?.to_f64()?;
            out.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
        }
        self.then
            .as_ref()
            .map_or(Ok(out.clone()), |then| then.reference(&shape, &out, kiln_launch::DType::F32))
    }

    fn normed_lhs(&self, k: usize, rounds: bool) -> Result<Vec<f64>> {
        let mut lhs = self.lhs.to_f64()?;
        if let Some(Norm { weight, eps }) = &self.norm {
            let weight = weight.to_f64()?;
            for row in lhs.chunks_mut(k.max(1)) {
                let size = (row.iter().map(|x| x * x).sum::<f64>() / k as f64 + f64::from(*eps)).sqrt();
                row.iter_mut().zip(&weight).for_each(|(x, weight)| *x *= weight);
                if rounds {
                    round_row(row, self.lhs.dtype());
                }
                row.iter_mut().for_each(|x| *x /= size);
            }
        }
        Ok(lhs)
    }
}

impl Rhs {
    /// Its matrices, each [k, n].
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        let Self::Panels(panels, Panels { outputs, inputs, format, .. }) = self else {
            return self.tensor().to_f64();
        };
        let panels = if panels.rank() == 4 { panels.unsqueeze(0)? } else { panels.clone() };
        let [experts, count, parts, words, lanes] = std::array::from_fn(|dim| panels.shape()[dim]);
        let parts = experts * parts;
        let Some(format) = format else {
            let rows = panels.permute([0, 2, 3, 1, 4])?.to_f64()?;
            return Ok(rows
                .chunks((count * lanes).max(1))
                .flat_map(|row| &row[..*outputs])
                .copied()
                .collect());
        };
        let (rows, mut values) =
            (panels.permute([0, 2, 1, 4, 3])?.to_vec::<i32>()?, vec![0.0; parts * inputs * outputs]);
        for (part, output) in (0..parts).flat_map(|part| (0..*outputs).map(move |output| (part, output))) {
            let row = bytemuck::cast_slice(&rows[(part * count * lanes + output) * words..]);
            (0..*inputs).for_each(|at| {
                values[(part * inputs + at) * outputs + output] = format.value(row, at).into()
            });
        }
        Ok(values)
    }
}
