//! What a new process does for the rows on starting up, and what it reports.

use std::time::Instant;

use anyhow::{Context, Result};
use kiln::{
    DType, Session, kernel_cache,
    ops::{Conv, Expr, Precision},
};
use kiln_llama::{Arithmetic, Batch, Config, Model, Sampler, Sampling, Source};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde::{Deserialize, Serialize};

use crate::encoder::{self, Load};

/// If it is set, the benchmark's program does that [`Order`], prints its [`Report`], and ends.
pub const ORDER_VARIABLE: &str = "KILN_BENCH_START";

/// The passes through the encoder's requests after the first.
const REPEATS: usize = 3;

pub const PROMPT_TOKENS: usize = 40;
pub const DECODED_TOKENS: usize = 32;
pub const CONVOLUTIONS: usize = 300;
pub const EXPRESSIONS: usize = 2000;

/// A program's work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// The encoder's forty requests.
    Encoder,
    /// A prompt, and then some tokens.
    Generate,
    /// Small convolutions of random sizes.
    Convolutions,
    /// Expressions that all differ.
    Expressions,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub work: Work,
    pub backend: String,
    /// The language model.
    pub model: String,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// The seconds from before the session opened until the first result was read.
    pub first_result: f64,
    /// The seconds of each request in each pass.
    pub passes: Vec<Vec<f64>>,
    pub compiles: u64,
    /// The seconds spent waiting for kernels to be compiled or loaded, in all passes.
    pub wait: f64,
    /// By how many bytes the process has grown since its first result, where the system tells.
    pub growth: Option<u64>,
}

/// Does what `KILN_BENCH_START` asks for, if it is set.
pub fn serve() -> Option<Result<()>> {
    let order = std::env::var(ORDER_VARIABLE).ok()?;
    let report = || Ok(serde_json::to_string(&serde_json::from_str::<Order>(&order)?.run()?)?);
    Some(report().map(|report| println!("{report}")))
}

type Server = Box<dyn FnMut(usize) -> Result<()>>;

impl Order {
    fn run(&self) -> Result<Report> {
        let start = Instant::now();
        let session = Session::named(&self.backend)?;
        match self.work {
            Work::Encoder => {
                let (model, requests) = (encoder::load(&session)?, Load::Service.requests());
                let serve = |at: usize| Ok(model.embed(&requests[at])?.to_vec::<f32>().map(drop)?);
                time(start, 1 + REPEATS, requests.len(), serve)
            }
            Work::Generate => {
                let source = Source::open(&self.model)?;
                let model = Model::load(&session, &source, Config::read(&source)?, None)?;
                let arithmetic = Arithmetic { dtype: DType::F32, precision: Precision::Full };
                let mut batch = Batch::new(&model, &[PROMPT_TOKENS + DECODED_TOKENS], arithmetic)?;
                let mut sampler = Sampler::new(&session, Sampling::default(), 1)?;
                time(start, 1, 1 + DECODED_TOKENS, |at| {
                    let tokens = if at == 0 { (1..=PROMPT_TOKENS as u32).collect() } else { vec![at as u32] };
                    sampler.pick(&batch.feed(0, &tokens)?, |_| 0.0).map(drop)
                })
            }
            Work::Convolutions => time(start, 1, CONVOLUTIONS, convolutions(session)),
            Work::Expressions => time(start, 1, EXPRESSIONS, expressions(session)?),
        }
    }
}

fn time(
    start: Instant,
    passes: usize,
    requests: usize,
    mut serve: impl FnMut(usize) -> Result<()>,
) -> Result<Report> {
    let mut first = None;
    let mut request = |at| {
        let begun = Instant::now();
        serve(at)?;
        let seconds = begun.elapsed().as_secs_f64();
        first.get_or_insert_with(|| (start.elapsed().as_secs_f64(), resident_bytes()));
        Ok(seconds)
    };
    let passes = (0..passes).map(|_| (0..requests).map(&mut request).collect()).collect::<Result<_>>()?;
    let ((first_result, before), statistics) =
        (first.context("there was no request")?, kernel_cache::statistics());
    let growth = resident_bytes().zip(before).map(|(after, before)| after.saturating_sub(before));
    Ok(Report {
        first_result,
        passes,
        compiles: statistics.compiles,
        wait: statistics.wait_time.as_secs_f64(),
        growth,
    })
}

fn resident_bytes() -> Option<u64> {
    crate::runtime::status("/proc/self", "VmRSS").ok().map(|kibibytes| kibibytes << 10)
}

fn convolutions(session: Session) -> Server {
    let mut random = StdRng::seed_from_u64(0);
    Box::new(move |_| {
        let [batch, inputs, outputs, height, width] =
            [1..=4, 1..=64, 1..=64, 5..=32, 5..=32].map(|range| random.random_range(range));
        let (size, stride) = (*[1, 3, 5].choose(&mut random).context("no size")?, random.random_range(1..=2));
        let padding = if random.random() { size / 2 } else { 0 };
        let ones = |shape: &[usize]| session.tensor(&vec![1.0f32; shape.iter().product()], shape);
        let conv = Conv::new(&ones(&[batch, inputs, height, width])?, &ones(&[outputs, inputs, size, size])?);
        Ok(session.run(&conv.bias(&ones(&[outputs])?).stride([stride; 2]).padding([padding; 2]))?.wait()?)
    })
}

/// The bits of an expression's number choose its steps.
fn expressions(session: Session) -> Result<Server> {
    let x = session.tensor(&[1.0f32; 64], [64])?;
    Ok(Box::new(move |number| {
        let step = |expr: Expr, bit| if number >> bit & 1 == 1 { expr * &x } else { expr + &x };
        Ok(session.eval((0..=EXPRESSIONS.ilog2()).fold(Expr::from(&x), step))?.wait()?)
    }))
}
