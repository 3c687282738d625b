//! Resizing on the host, in `f64`.

use kiln_launch::Result;

use super::{Filter, Resampling, Resize};

impl Filter {
    /// The pixels of one result, with their weights.
    fn taps(&self, result: usize) -> Vec<(usize, f64)> {
        let (&Self { mode, len, out, .. }, [above, below]) = (self, self.scale());
        let (scale, at) = (above as f64 / below as f64, result as f64);
        let weight = |distance: f64| match (distance.abs(), if self.antialiases { -0.5 } else { -0.75 }) {
            (x, _) if mode == Resampling::Linear => (1.0 - x).max(0.0),
            (x @ ..1.0, a) => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            (x @ ..2.0, a) => ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a,
            _ => 0.0,
        };
        let nearest = |shift: f32| {
            vec![((((result as f32 + shift) * (len as f32 / out as f32)) as usize).min(len - 1), 1.0)]
        };
        match mode {
            Resampling::Nearest => nearest(0.0),
            Resampling::NearestExact => nearest(0.5),
            Resampling::Area | Resampling::Max => {
                let pixels = result * len / out..((result + 1) * len).div_ceil(out);
                pixels.clone().map(|pixel| (pixel, 1.0 / pixels.len() as f64)).collect()
            }
            _ if self.antialiases => {
                let (centre, width) = (scale * (at + 0.5), scale.max(1.0));
                let pixels =
                    (centre - 2.0 * width - 1.0) as usize..len.min((centre + 2.0 * width + 1.0) as usize);
                let taps = pixels.map(|pixel| (pixel, weight((pixel as f64 + 0.5 - centre) / width)));
                let total: f64 = taps.clone().map(|(_, weight)| weight).sum();
                taps.map(|(pixel, weight)| (pixel, weight / total)).collect()
            }
            _ => {
                let centre = if self.aligns_corners { scale * at } else { scale * (at + 0.5) - 0.5 };
                let pixels = (-1..3).map(|tap| centre.floor() + f64::from(tap));
                pixels.map(|pixel| ((pixel as usize).min(len - 1), weight(pixel - centre))).collect()
            }
        }
    }
}

impl Resize {
    /// The result, or with `grad` the gradient.
    pub(super) fn on_host(&self, grad: Option<Vec<f64>>) -> Result<Vec<f64>> {
        let (mut values, mut shape, mut history) = (self.x.to_f64()?, self.x.shape().to_vec(), Vec::new());
        for (dim, filter) in self.filters() {
            let (inner, table) = (
                shape[dim + 1..].iter().product::<usize>(),
                (0..filter.out).map(|result| filter.taps(result)).collect::<Vec<_>>(),
            );
            shape[dim] = filter.out;
            // Each product, as the places of its result and its pixel, and its weight.
            let (mut terms, mut results) = (Vec::new(), vec![0.0; shape.iter().product()]);
            for (at, result) in results.iter_mut().enumerate() {
                let place =
                    |pixel: usize| (at / inner / filter.out * filter.len + pixel) * inner + at % inner;
                let mut taps: Vec<_> = table[at / inner % filter.out]
                    .iter()
                    .filter(|(_, weight)| *weight != 0.0)
                    .map(|&(pixel, weight)| (place(pixel), weight))
                    .collect();
                if self.mode == Resampling::Max {
                    let beats = |own: f64, best: f64| !best.is_nan() && (own.is_nan() || own > best);
                    let best = taps.iter().fold(taps[0].0, |best, &(own, _)| {
                        if beats(values[own], values[best]) { own } else { best }
                    });
                    taps = vec![(best, 1.0)];
                }
                *result = taps.iter().map(|&(from, weight)| values[from] * weight).sum();
                terms.extend(
                    taps.into_iter().filter(|_| grad.is_some()).map(|(from, weight)| (at, from, weight)),
                );
            }
            history.push((std::mem::replace(&mut values, results).len(), terms));
        }
        let back = |grad: Vec<f64>, (len, terms): (usize, Vec<(usize, usize, f64)>)| {
            let mut sums = vec![0.0; len];
            terms.into_iter().for_each(|(at, from, weight)| sums[from] += grad[at] * weight);
            sums
        };
        Ok(grad.map_or(values, |grad| history.into_iter().rev().fold(grad, back)))
    }
}
