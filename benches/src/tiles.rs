//! The rows of the tile language: its three examples, each beside the operator of kiln's that does the same.

use anyhow::{Context, Error, Result};
use kiln::{
    Case, DType, Op, Session, Tensor, kernel_cache,
    ops::{Activation, Attention, LayerNorm, Linear, Matmul},
};
use kiln_check::Tolerance;
use tile_ops::{attention::TileAttention, matmul::TileMatmul, norm::TileNorm};

use crate::{
    report::{Label, Row},
    timing::{self, Candidate},
};

/// The name of the peer.
const BUILT_IN: &str = "built-in";

#[derive(Clone, Copy)]
enum Work {
    /// M, K and N.
    Matmul([usize; 3]),
    Geglu([usize; 3]),
    /// Batch, heads, length and dim.
    Attention([usize; 4]),
    Norm([usize; 2]),
}

/// One row.
#[derive(Clone, Copy)]
pub struct Example(Work, DType);

impl Example {
    pub const ALL: &[Self] = &[
        Self(Work::Matmul([256, 1024, 1024]), DType::F32),
        Self(Work::Matmul([512, 512, 512]), DType::F32),
        Self(Work::Matmul([512, 4096, 1024]), DType::F32),
        Self(Work::Matmul([1000, 777, 1001]), DType::F32),
        Self(Work::Matmul([2048, 2048, 2048]), DType::F32),
        Self(Work::Matmul([1024, 1024, 1024]), DType::BF16),
        Self(Work::Geglu([256, 1024, 2048]), DType::F32),
        Self(Work::Geglu([512, 768, 3072]), DType::F32),
        Self(Work::Geglu([1024, 1024, 4096]), DType::F32),
        Self(Work::Geglu([512, 768, 3072]), DType::BF16),
        Self(Work::Attention([1, 12, 512, 64]), DType::F32),
        Self(Work::Attention([1, 8, 2048, 64]), DType::F32),
        Self(Work::Attention([1, 8, 1024, 128]), DType::F32),
        Self(Work::Attention([1, 8, 1024, 64]), DType::BF16),
        Self(Work::Norm([512, 768]), DType::F32),
        Self(Work::Norm([4096, 1024]), DType::F32),
        Self(Work::Norm([2048, 4096]), DType::F32),
        Self(Work::Norm([4096, 1024]), DType::BF16),
    ];

    fn case(self) -> Case {
        let inputs = match self.0 {
            Work::Matmul([m, k, n]) => vec![("x", vec![m, k]), ("w", vec![k, n])],
            Work::Geglu([m, k, n]) => vec![("x", vec![m, k]), ("w", vec![2, k, n])],
            Work::Attention(shape) => ["q", "k", "v"].map(|name| (name, shape.into())).into(),
            Work::Norm(shape @ [_, cols]) => {
                vec![
                    ("x", shape.into()),
                    ("residual", shape.into()),
                    ("weight", vec![cols]),
                    ("bias", vec![cols]),
                ]
            }
        };
        inputs.into_iter().fold(Case::new(), |case, (name, shape)| case.random(name, self.1, shape))
    }

    pub fn label(self) -> Label {
        let op = match self.0 {
            Work::Matmul(_) | Work::Geglu(_) => TileMatmul::NAME,
            Work::Attention(_) => TileAttention::NAME,
            Work::Norm(_) => TileNorm::NAME,
        };
        Label { op, problem: self.case().to_string(), dtype: self.1 }
    }

    pub fn measure(self, session: &Session) -> Result<Row> {
        let inputs = kiln_check::dense_inputs(session.context(), &self.case(), 0)?;
        let input = |name: &str| inputs[name].clone();
        match self.0 {
            Work::Matmul(_) => {
                let (x, w) = (input("x"), input("w"));
                self.race(session, &Matmul::new(&x, &w), &TileMatmul { x, w })
            }
            Work::Geglu(_) => {
                let (x, w) = (input("x"), input("w"));
                let built_in = Linear::new(&x, &w.transpose(1, 2)?).gated().activation(Activation::Gelu);
                self.race(session, &built_in, &TileMatmul { x, w })
            }
            Work::Attention(_) => {
                let [q, k, v] = ["q", "k", "v"].map(input);
                self.race(session, &Attention::new(&q, &k, &v).causal(true), &TileAttention { q, k, v })
            }
            Work::Norm(_) => {
                let ([x, residual, weight, bias], eps) =
                    (["x", "residual", "weight", "bias"].map(input), 1e-5);
                let built_in = LayerNorm::new(&x, eps).weight(&weight).bias(&bias).residual(&residual);
                self.race(session, &built_in, &TileNorm { x, residual, weight, bias, eps })
            }
        }
    }

    /// Checks `example` against `built_in`, and times both on their first guesses. If it is compiled, so is that.
    fn race<E: Op>(self, session: &Session, built_in: &impl Op, example: &E) -> Result<Row> {
        let (context, before) = (session.context(), kernel_cache::statistics());
        let (variant, after) = (context.prepare(example, None)?.variant(), kernel_cache::statistics());
        let [got, want] = [context.run_all(example, &[], None)?, context.run_all(built_in, &[], None)?];
        // Both are rounded, and the example's attention rounds its weights too. Each of `v` is below 1.
        let rounding =
            if self.1 == DType::BF16 && E::NAME == TileAttention::NAME { 2f64.powi(-7) } else { 0.0 };
        for ((_, got), (_, want)) in got.iter().zip(want.iter()) {
            let tolerance = Tolerance { floor: E::ERROR_FLOOR, extra_tolerance: rounding };
            let verdict = tolerance.agree(&got.to_bytes()?, &want.to_bytes()?, self.1);
            verdict.map_err(Error::msg).context("the result is wrong")?;
        }
        let outs: Vec<_> = got.iter().map(|(_, out)| out).collect();
        let (ours, peers) =
            (candidate(session, example, &outs), vec![(BUILT_IN, candidate(session, built_in, &outs))]);
        let mut row =
            Row::measure(self.label(), session, variant, E::cost(&example.problem()?), ours, peers)?;
        if after.compiles > before.compiles {
            row.counts.insert("ms to compile", (after.compile_time - before.compile_time).as_millis() as u64);
        }
        Ok(row)
    }
}

fn candidate<'a>(session: &'a Session, op: &'a impl Op, outs: &'a [&Tensor]) -> Candidate<'a> {
    timing::local(move || Ok(session.context().run_all(op, outs, None).map(drop)?), || Ok(session.sync()?))
}
