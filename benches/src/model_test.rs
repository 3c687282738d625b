//! The test of a whole model on a device, for a machine that has no Rust and no network. The model is a small Llama with
//! random weights, and the CPU gives the logits to expect.

use std::{fs, path::Path, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use kiln::{DType, Session, tune::Policy};
use kiln_llama::{Arithmetic, Batch, Config, Model, Quantize, Source};
use kiln_multi::{DeviceGroup, ReduceOp};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use crate::{
    case_file,
    model::{TOLERANCE, distance},
};

const VOCABULARY: usize = 512;
const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 512;
const LAYERS: usize = 2;
/// The features of the keys: two heads of the four.
const KEYS: usize = HIDDEN / 2;
const PROMPT: usize = 70;
const STEPS: usize = 5;
/// The most by which logits in bf16 may differ from those in `f32`, relative to their length.
const BF16_TOLERANCE: f64 = 5e-2;

/// What is tested.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Check {
    /// A prompt and then single tokens, which on a GPU must run as a graph
    Graphs,
    /// The same in bf16
    Bf16,
    /// The same with Q4_0 weights
    Quantized,
    /// Two models at once, on streams of their own, timed by events
    Streams,
    /// A sum over all devices of the backend, if there are several
    Collectives,
}

/// Runs `check`, and prints the outcome as JSON.
pub fn run(session: &Session, check: Check) -> Result<()> {
    session.tuner().set_policy(Policy::Heuristic);
    let (cpu, folder) = (Session::named("cpu")?, tempfile::tempdir()?);
    write_model(&cpu, folder.path())?;
    let source = Source::open(folder.path().to_str().context("the temporary folder's name is not UTF-8")?)?;
    let agrees = |session: &Session, quantize, dtype| {
        let ((want, _), (got, is_graph)) =
            (logits(&cpu, &source, quantize, DType::F32)?, logits(session, &source, quantize, dtype)?);
        // Only the first stream makes graphs of calls that check indices.
        let may_be_list = matches!(check, Check::Streams) || session.backend() == "cpu";
        ensure!(is_graph || may_be_list, "a step has not become a graph");
        let apart = distance(&want, &got);
        let tolerance = if dtype == DType::F32 { TOLERANCE } else { BF16_TOLERANCE };
        ensure!(apart <= tolerance, "the logits are {apart:e} from the CPU's, and may be {tolerance:e}");
        Ok(1)
    };
    let passed = match check {
        Check::Graphs => agrees(session, None, DType::F32)?,
        Check::Bf16 => agrees(session, None, DType::BF16)?,
        Check::Quantized => agrees(session, Some(Quantize::Q4_0), DType::F32)?,
        Check::Streams => thread::scope(|scope| {
            let timed = |stream: Session| {
                let (start, passed, end) =
                    (stream.event(), agrees(&stream, None, DType::F32)?, stream.event());
                session.wait(&end)?;
                ensure!(end.since(&start)? > Duration::ZERO, "no time passes between two events");
                Ok(passed)
            };
            let threads = [(); 2].map(|()| scope.spawn(move || timed(session.stream())));
            threads
                .into_iter()
                .map(|thread| thread.join().ok().context("a thread panicked")?)
                .sum::<Result<_>>()
        })?,
        Check::Collectives => sum_over_devices(session)?,
    };
    println!("{}", json!({ "passed": passed }));
    Ok(())
}

fn write_model(cpu: &Session, folder: &Path) -> Result<()> {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": PROMPT + STEPS, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    fs::write(folder.join("config.json"), config.to_string())?;
    let layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[HIDDEN]),
        ("self_attn.q_proj", &[HIDDEN, HIDDEN]),
        ("self_attn.k_proj", &[KEYS, HIDDEN]),
        ("self_attn.v_proj", &[KEYS, HIDDEN]),
        ("self_attn.o_proj", &[HIDDEN, HIDDEN]),
        ("post_attention_layernorm", &[HIDDEN]),
        ("mlp.gate_proj", &[INTERMEDIATE, HIDDEN]),
        ("mlp.up_proj", &[INTERMEDIATE, HIDDEN]),
        ("mlp.down_proj", &[HIDDEN, INTERMEDIATE]),
    ];
    let layers = (0..LAYERS).flat_map(|at| layer.map(|(name, shape)| (format!("layers.{at}.{name}"), shape)));
    let ends: [(String, &[usize]); 2] =
        [("embed_tokens".into(), &[VOCABULARY, HIDDEN]), ("norm".into(), &[HIDDEN])];
    let mut rng = StdRng::seed_from_u64(0);
    let weight = |(name, shape): (String, &[usize])| {
        let range = if shape.len() == 1 { 0.5..1.5 } else { -0.1..0.1 };
        let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.random_range(range.clone())).collect();
        Ok((format!("model.{name}.weight"), cpu.context().tensor_from_f64(&values, shape, DType::BF16)?))
    };
    let weights = layers.chain(ends).map(weight).collect::<Result<Vec<_>>>()?;
    case_file::write(
        &folder.join("model.safetensors"),
        weights.iter().map(|(name, weight)| (&**name, weight)),
        &[],
    )
}

/// The logits after the prompt, and after each further token, and whether those ran as a graph.
fn logits(
    session: &Session,
    source: &Source,
    quantize: Option<Quantize>,
    dtype: DType,
) -> Result<(Vec<f64>, bool)> {
    let model = Model::load(session, source, Config::read(source)?, quantize)?;
    let mut batch = Batch::new(&model, &[PROMPT + STEPS], Arithmetic { dtype, ..Arithmetic::default() })?;
    let tokens: Vec<_> = (0..PROMPT + STEPS).map(|at| (at * at % VOCABULARY) as u32).collect();
    let mut logits = Vec::new();
    for piece in [&tokens[..PROMPT]].into_iter().chain(tokens[PROMPT..].chunks(1)) {
        logits.extend(batch.feed(0, piece)?.to_f64()?);
    }
    Ok((logits, batch.steps_as_graph()))
}

/// The number of devices that got the right sum. One alone is no test.
fn sum_over_devices(session: &Session) -> Result<usize> {
    let mut sessions = Session::all()?;
    sessions.retain(|other| other.backend() == session.backend());
    let count = sessions.len();
    if count < 2 {
        return Ok(0);
    }
    let sums = DeviceGroup::new(sessions)?.on_ranks(|rank| {
        let own = rank.session().tensor(&[rank.rank() as f32 + 1.0; 1001], [1001])?;
        rank.all_reduce(&own, ReduceOp::Sum).and_then(|()| own.to_vec::<f32>())
    })?;
    for sum in sums {
        ensure!(sum? == [(count * (count + 1) / 2) as f32; 1001], "an all-reduce gives wrong values");
    }
    Ok(count)
}
