//! The product on the host, in `f64`.

use kiln_launch::{Result, Tensor};

use super::{Norm, Operands, Problem, Right};

impl Operands {
    pub fn reference(&self, &Problem { m, k, n, .. }: &Problem) -> Result<Vec<f64>> {
        let mut left = self.left.to_f64()?;
        if let Some(Norm { weight, eps }) = &self.norm {
            let weight = weight.to_f64()?;
            for row in left.chunks_mut(k.max(1)) {
                let size = (row.iter().map(|x| x * x).sum::<f64>() / k as f64 + f64::from(*eps)).sqrt();
                row.iter_mut().zip(&weight).for_each(|(x, weight)| *x *= weight / size);
            }
        }
        let right = match &self.right {
            Right::Matrices(matrices) => matrices.to_f64()?,
            Right::Panels { panels, .. } => {
                let rows = panels.transpose(0, 1)?.to_f64()?;
                let padded = panels.shape()[0] * panels.shape()[2];
                rows.chunks(padded).flat_map(|row| &row[..n]).copied().collect()
            }
        };
        let shape = self.result_shape();
        let everywhere = |term: &Option<Tensor>| match term {
            Some(term) => term.broadcast_to(&shape)?.to_f64(),
            None => Ok(vec![0.0; shape.iter().product()]),
        };
        let mut out = everywhere(&self.bias)?;
        for (row, sums) in out.chunks_mut(n).enumerate() {
            let matrix = &right[row / m * k * n..][..k * n];
            for (a, line) in left[row * k..][..k].iter().zip(matrix.chunks(n)) {
                for (sum, b) in sums.iter_mut().zip(line) {
                    *sum += a * b;
                }
            }
        }
        let finish = |(sum, residual)| self.activation.reference(sum) + residual;
        Ok(out.into_iter().zip(everywhere(&self.residual)?).map(finish).collect::<Vec<f64>>())
    }
}
