//! A layer's experts, from any of the three ways that checkpoints hold them.

use anyhow::{Context, Result, ensure};
use kiln::ops::Experts;
use kiln_hub::{Bytes, Stored};

use super::Loader;
use crate::{config::Mixture, matrix::Matrix, model::Mlp};

impl Loader<'_> {
    /// Those of the layer whose tensors' names start with `layer`.
    pub(super) fn experts(&self, layer: &str, mixture: &Mixture) -> Result<Mlp> {
        let (&Mixture { experts, intermediate, .. }, hidden) = (mixture, self.config.hidden);
        let router = format!("{layer}.{}", ["mlp.gate", "ffn_gate_inp"][self.spelling]);
        let router = self.upload(self.matrix(router, [experts, hidden], false, None)?, &[experts], 0)?.weight;
        let (widening, narrowing, own) =
            ([intermediate, hidden], [hidden, intermediate], &self.share.of_expert);
        let fused = format!("{layer}.mlp.experts.gate_up_proj");
        let [gates, ups, downs]: [Vec<_>; 3] = if self.checkpoint.has(&fused) {
            let mut both = self.stack(&fused, &[experts, 2 * intermediate, hidden], widening)?.into_iter();
            let (gates, ups) = std::iter::from_fn(|| both.next().zip(both.next())).unzip();
            [
                gates,
                ups,
                self.stack(
                    &format!("{layer}.mlp.experts.down_proj"),
                    &[experts, hidden, intermediate],
                    narrowing,
                )?,
            ]
        } else {
            let all = |part: &str, shape: [usize; 2]| match self.spelling {
                0 => {
                    let name = |expert| format!("{layer}.mlp.experts.{expert}.{part}_proj");
                    (0..experts)
                        .map(|expert| self.matrix(name(expert), shape, false, self.quantize))
                        .collect()
                }
                _ => self.stack(
                    &format!("{layer}.ffn_{part}_exps.weight"),
                    &[experts, shape[0], shape[1]],
                    shape,
                ),
            };
            [all("gate", widening)?, all("up", widening)?, all("down", narrowing)?]
        };
        let is_fused = gates[0].is_like(&ups[0]);
        let [gates, ups] = [gates, ups].map(|all| all.into_iter().map(|matrix| matrix.with_outputs(own)));
        let gate_up = if is_fused {
            vec![self.joined(
                gates.zip(ups).flat_map(|(gate, up)| [gate, up]).collect(),
                &[experts, 2, own.len()],
            )?]
        } else {
            vec![
                self.joined(gates.collect(), &[experts, own.len()])?,
                self.joined(ups.collect(), &[experts, own.len()])?,
            ]
        };
        let downs = downs.into_iter().map(|matrix| matrix.with_inputs(own)).collect::<Result<_>>()?;
        Ok(Mlp::Sparse { router, gate_up, down: self.joined(downs, &[experts, hidden])? })
    }

    /// The tensor `name` of `shape`, cut into matrices of [outputs, inputs].
    fn stack(&self, name: &str, shape: &[usize], [outputs, inputs]: [usize; 2]) -> Result<Vec<Matrix>> {
        let mut all = self.checkpoint.read(name, shape)?;
        if let Some(quantize) = self.quantize {
            all = quantize.apply(all, inputs).with_context(|| format!("cannot quantize `{name}`"))?;
        }
        let matrix = |bytes: &[u8]| {
            let weight = Stored { encoding: all.encoding, bytes: Bytes::Owned(bytes.to_vec()) };
            Matrix { name: name.into(), weight, bias: None, outputs, inputs }
        };
        Ok(all.bytes.chunks(all.bytes.len() / (shape[0] * shape[1] / outputs)).map(matrix).collect())
    }

    /// `matrices` as one weight, whose shape without the inputs is `outputs`.
    fn joined(&self, mut matrices: Vec<Matrix>, outputs: &[usize]) -> Result<Experts> {
        let mut all = matrices.remove(0);
        for next in matrices {
            ensure!(
                all.is_like(&next),
                "`{}` is {}, but `{}` is {}",
                all.name,
                all.weight.encoding,
                next.name,
                next.weight.encoding
            );
            all.append(next);
        }
        all.weight
            .experts(self.session, &[outputs, &[all.inputs]].concat())
            .with_context(|| format!("cannot load `{}`", all.name))
    }
}
