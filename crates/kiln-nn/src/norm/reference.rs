//! Every norm and its gradients on the host, in `f64`.

use kiln_launch::{Result, Tensor};

/// A norm on the host.
pub struct Host {
    /// The elements that are normalized together.
    pub len: usize,
    /// The neighbours that share a weight, and the number of weights.
    pub spread: usize,
    pub channels: usize,
    pub centered: bool,
    pub eps: f32,
}

impl Host {
    /// Normalizes `row`, and gives what it was divided by.
    fn normalize(&self, row: &mut [f64]) -> f64 {
        let mean = if self.centered { row.iter().sum::<f64>() / self.len as f64 } else { 0.0 };
        let root = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / self.len as f64
            + f64::from(self.eps))
        .sqrt();
        row.iter_mut().for_each(|x| *x = (*x - mean) / root);
        root
    }

    fn channel(&self, at: usize) -> usize {
        at / self.spread % self.channels
    }

    fn values(&self, tensor: &Option<Tensor>, otherwise: f64) -> Result<Vec<f64>> {
        tensor.as_ref().map_or(Ok(vec![otherwise; self.channels]), Tensor::to_f64)
    }

    pub fn forward(
        &self,
        mut x: Vec<f64>,
        weight: &Option<Tensor>,
        bias: &Option<Tensor>,
    ) -> Result<Vec<f64>> {
        let (weight, bias) = (self.values(weight, 1.0)?, self.values(bias, 0.0)?);
        x.chunks_mut(self.len).for_each(|row| _ = self.normalize(row));
        Ok(x.iter()
            .enumerate()
            .map(|(at, x)| x * weight[self.channel(at)] + bias[self.channel(at)])
            .collect())
    }

    pub fn backward(
        &self,
        wanted: &kiln_launch::Wanted,
        x: &Tensor,
        grad: &Tensor,
        weight: &Option<Tensor>,
        bias: &Option<Tensor>,
    ) -> Result<Vec<f64>> {
        let (mut x, grad, scales) = (x.to_f64()?, grad.to_f64()?, self.values(weight, 1.0)?);
        let [mut grad_weight, mut grad_bias] = [(); 2].map(|()| vec![0.0; self.channels]);
        for (number, row) in x.chunks_mut(self.len.max(1)).enumerate() {
            let (root, places) = (self.normalize(row), number * self.len..(number + 1) * self.len);
            let scaled: Vec<_> = places.clone().map(|at| grad[at] * scales[self.channel(at)]).collect();
            let mean = if self.centered { scaled.iter().sum::<f64>() / self.len as f64 } else { 0.0 };
            let slope = scaled.iter().zip(&*row).map(|(grad, x)| grad * x).sum::<f64>() / self.len as f64;
            for ((at, x), scaled) in places.zip(row).zip(scaled) {
                grad_weight[self.channel(at)] += grad[at] * *x;
                grad_bias[self.channel(at)] += grad[at];
                *x = (scaled - mean - *x * slope) / root;
            }
        }
        let parameters = [
            weight.as_ref().map(|_| ("grad_weight", grad_weight)),
            bias.as_ref().map(|_| ("grad_bias", grad_bias)),
        ];
        Ok(wanted.keep([("grad_x", x)].into_iter().chain(parameters.into_iter().flatten())))
    }
}
