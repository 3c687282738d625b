//! The rows of Burn and candle models. Each contestant runs in processes of its own, which take turns.

use std::{
    collections::BTreeMap,
    env,
    io::Read,
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kiln::{DType, Session};
use kiln_encoder::Source;
use kiln_launch::Cost;
use serde::Deserialize;

use crate::{
    child,
    model::distance,
    report::{Label, Row},
    timing::Timing,
};

/// The variables in which `cargo xtask` names the programs: `kiln-frameworks`, and candle's own build of its candle models.
const PROGRAM: &str = "KILN_FRAMEWORKS";
const CANDLE_PEER: &str = "KILN_CANDLE_PEER";

/// The processes of each contestant whose figures count. One more comes before kiln's, and fills its caches.
const ROUNDS: usize = 3;

/// What Burn's own CubeCL backend gets for loading a model and for its steps, of which there are at least eight.
const CUBECL_LIMIT: Duration = Duration::from_secs(60);

/// A model of `kiln-frameworks`.
pub struct Model {
    name: &'static str,
    problem: &'static str,
    dtype: DType,
    /// Its weights, if it is candle's.
    weights: Option<&'static str>,
    /// The distance that is allowed between the contestants' results.
    tolerance: f64,
}

const fn burn(name: &'static str, problem: &'static str) -> Model {
    Model { name, problem, dtype: DType::F32, weights: None, tolerance: 1e-3 }
}

/// Both sides round their activations after every layer, to bf16 or to int8, and not to the same values.
const fn smollm2(name: &'static str, problem: &'static str, dtype: DType) -> Model {
    Model { name, problem, dtype, weights: Some(kiln_llama::DEFAULT_MODEL), tolerance: 0.1 }
}

/// What one process measured.
#[derive(Deserialize)]
struct Measured {
    first: f64,
    times: Vec<f64>,
    sample: Vec<f64>,
    peak_bytes: Option<u64>,
    code_bytes: Option<u64>,
}

impl Model {
    pub const ALL: &[Self] = &[
        burn("encoder", "TransformerEncoder texts=8 tokens=128"),
        burn("resnet18", "ResNet-18 batch=8"),
        burn("llama", "Llama with a cache, prompt=32 tokens=32"),
        burn("decoder", "TransformerDecoder with a cache, tokens=32"),
        burn("train_transformer", "training a transformer, texts=8 tokens=128"),
        burn("train_cnn", "training a CNN, batch=64"),
        Self {
            weights: Some(kiln_encoder::DEFAULT_MODEL),
            ..burn("minilm", "all-MiniLM-L6-v2 texts=8 tokens=64")
        },
        smollm2("smollm2_bf16_prompt", "SmolLM2-135M prompt=128", DType::BF16),
        smollm2("smollm2_bf16_decode", "SmolLM2-135M tokens=32", DType::BF16),
        smollm2("smollm2_q4_prompt", "SmolLM2-135M weights=Q4_0 prompt=128", DType::F32),
        smollm2("smollm2_q4_decode", "SmolLM2-135M weights=Q4_0 tokens=32", DType::F32),
    ];

    /// The labels of its rows: a step, the first step, and the memory; and for Burn's, the step beside its CubeCL backend.
    pub fn labels(&self) -> Vec<Label> {
        let ops = match self.weights {
            None => &["burn_model", "burn_first_step", "burn_memory", "burn_cubecl"][..],
            Some(_) => &["candle_model", "candle_first_step", "candle_memory"],
        };
        ops.iter().map(|op| Label { op, problem: self.problem.into(), dtype: self.dtype }).collect()
    }

    /// Checks that the contestants agree, and gives those of its rows that are `wanted`.
    pub fn measure(&self, session: &Session, wanted: impl Fn(Label) -> bool) -> Result<Vec<Row>> {
        ensure!(session.backend() == "cpu", "the frameworks' rows are for the CPU; add `--backend cpu`");
        let (mut ours, mut peers) = self.commands()?;
        child::report::<Measured>(&mut ours)?;
        let mut runs: Vec<Vec<Measured>> = (0..=peers.len()).map(|_| Vec::new()).collect();
        for _ in 0..ROUNDS {
            for (command, runs) in
                [&mut ours].into_iter().chain(peers.iter_mut().map(|peer| &mut peer.1)).zip(&mut runs)
            {
                runs.push(child::report(command)?);
            }
        }
        let named = || peers.iter().map(|peer| peer.0).zip(&runs[1..]);
        named().try_for_each(|(name, theirs)| self.check(&runs[0][0], &theirs[0], name))?;

        let steps = |runs: &[Measured]| Timing::of(runs.iter().flat_map(|run| run.times.clone()).collect());
        let firsts = |runs: &[Measured]| Timing::of(runs.iter().map(|run| run.first).collect());
        let row = |label: &Label, timing: &dyn Fn(&[Measured]) -> Timing| {
            let mut row = Row::new(label.clone(), session, "", Cost::default(), timing(&runs[0]));
            row.peers = named().map(|(name, runs)| (name, timing(runs).median)).collect();
            row
        };
        let labels = self.labels();
        let mut rows = vec![row(&labels[0], &steps), row(&labels[1], &firsts), row(&labels[2], &steps)];
        let peak = |run: &Measured| run.peak_bytes;
        let data = |run: &Measured| run.peak_bytes?.checked_sub(run.code_bytes?);
        for (names, bytes) in [
            (["MiB", "MiB in the peer"], &peak as &dyn Fn(&Measured) -> _),
            (["MiB of data", "MiB of data in the peer"], &data),
        ] {
            let most = |runs: &[Measured]| runs.iter().filter_map(bytes).max().map(|bytes| bytes >> 20);
            let sides = [most(&runs[0]), named().filter_map(|(_, runs)| most(runs)).min()];
            rows[2]
                .counts
                .extend(names.into_iter().zip(sides).filter_map(|(name, side)| Some((name, side?))));
        }
        rows[2].peers.clear();
        if let Some(label) = labels.get(3).filter(|&label| wanted(label.clone())) {
            let mut beside = row(label, &steps);
            beside.peers = BTreeMap::new();
            match within(CUBECL_LIMIT, program(PROGRAM)?.args(["burn", self.name, "cubecl"]))? {
                Some(theirs) => {
                    self.check(&runs[0][0], &theirs, "cubecl")?;
                    beside.peers.insert("cubecl", Timing::of(theirs.times).median);
                }
                None => {
                    _ = beside
                        .counts
                        .insert("seconds were too few for eight steps of CubeCL's", CUBECL_LIMIT.as_secs())
                }
            }
            rows.push(beside);
        }
        rows.retain(|row| wanted(row.label.clone()));
        Ok(rows)
    }

    /// kiln's, and each peer's with its name.
    fn commands(&self) -> Result<(Command, Vec<(&'static str, Command)>)> {
        let command = |variable: &str, arguments: [&str; 3], folder: Option<&PathBuf>| {
            let mut command = program(variable)?;
            command.args(arguments).args(folder);
            anyhow::Ok(command)
        };
        let Some(weights) = self.weights else {
            let burn = |with: &str| command(PROGRAM, ["burn", self.name, with], None);
            return Ok((burn("kiln")?, vec![("flex", burn("flex")?)]));
        };
        let source = Source::open(weights)?;
        for file in ["config.json", "model.safetensors"] {
            source.find(file)?.with_context(|| source.lacks(file))?;
        }
        let folder = source.folder().to_path_buf();
        let candle = |variable: &str, attention: &str| {
            command(variable, ["candle", self.name, attention], Some(&folder))
        };
        let mut peers = vec![("candle", candle(CANDLE_PEER, "pieces")?)];
        // Its flash attention takes no batch with a mask.
        if weights == kiln_llama::DEFAULT_MODEL {
            peers.push(("candle flash", candle(CANDLE_PEER, "flash")?));
        }
        Ok((candle(PROGRAM, "flash")?, peers))
    }

    fn check(&self, ours: &Measured, theirs: &Measured, peer: &str) -> Result<()> {
        let apart = distance(&theirs.sample, &ours.sample);
        ensure!(
            ours.sample.len() == theirs.sample.len() && apart <= self.tolerance,
            "the result is wrong: it is {apart:e} away from that of {peer}"
        );
        Ok(())
    }
}

fn program(variable: &str) -> Result<Command> {
    env::var_os(variable)
        .map(Command::new)
        .with_context(|| format!("`{variable}` is not set; run this through `cargo xtask bench`"))
}

/// What `command` measures, unless it is still running after `limit`.
fn within(limit: Duration, command: &mut Command) -> Result<Option<Measured>> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (mut output, (sender, receiver)) =
        (child.stdout.take().context("it has no output")?, mpsc::channel());
    thread::spawn(move || {
        let mut text = String::new();
        let _ = sender.send(output.read_to_string(&mut text).map(|_| text));
    });
    let text = receiver.recv_timeout(limit).ok();
    if text.is_none() {
        child.kill()?;
    }
    match (text, child.wait()?) {
        (None, _) => Ok(None),
        (Some(text), status) if status.success() => Ok(Some(serde_json::from_str(&text?)?)),
        (_, status) => bail!("`{}` ended with {status}", command.get_program().display()),
    }
}
