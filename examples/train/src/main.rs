//! Trains a small transformer in Burn, with Burn's operators and with kiln's.

mod model;
mod report;
mod run;

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use run::{Backend, Contestant, Run};
use serde_json::json;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The text that it learns when it is given none: its own source.
const OWN_TEXT: &str = concat!(include_str!("main.rs"), include_str!("model.rs"), include_str!("run.rs"));

/// The size of the largest text, which is read whole.
const MAX_TEXT: u64 = 1 << 30;

/// The most scores of one head over a batch, which Burn's own attention stores.
const MAX_SCORES: u64 = 1 << 26;

/// A length at which Burn's operators get through their tuning on two cores. One of its candidates for a
/// transposed product has more spinning threads than that.
const SHORT: u32 = 16;

/// Trains a small transformer on the bytes of a text, once for each contestant, from the same weights and batches.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// A text file; by default this program's source
    file: Option<PathBuf>,
    /// The number of steps
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
    steps: u32,
    /// The tokens in a sequence
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..=65_536))]
    length: u32,
    /// The sequences in a step
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    batch: u32,
    /// The seed of the weights and of the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The backend of `kiln` and `burn`
    #[arg(long, value_enum, default_value = "cpu")]
    backend: Backend,
    /// The contestants; the others are compared with the first. On few cores, `burn` needs a short `--length`
    #[arg(long, value_enum, value_delimiter = ',', default_value = "kiln,flex")]
    with: Vec<Contestant>,
    /// Where to write the plot of the losses
    #[arg(long, default_value = "loss.svg")]
    plot: PathBuf,
    /// Print one line of JSON, with every loss
    #[arg(long)]
    json: bool,
    /// Be the process of this one run, and take the text from standard input
    #[arg(long, value_enum, hide = true)]
    child: Option<Contestant>,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if let Some(contestant) = options.child {
        let run = run::train(contestant, &read(io::stdin(), options)?, options)?;
        return Ok(serde_json::to_writer(io::stdout(), &run)?);
    }
    let scores = u64::from(options.batch) * u64::from(options.length).pow(2);
    ensure!(
        scores <= MAX_SCORES || options.with == [Contestant::Kiln],
        "Burn's attention would store {scores} scores a head, past the limit of {MAX_SCORES}; try `--with kiln`"
    );
    let text = match &options.file {
        Some(path) => {
            let text = File::open(path).map_err(Into::into).and_then(|file| read(file, options));
            text.with_context(|| path.display().to_string())?
        }
        None => read(OWN_TEXT.as_bytes(), options)?,
    };
    let cannot_write = || format!("cannot write {}", options.plot.display());
    File::options().append(true).create(true).open(&options.plot).with_context(cannot_write)?;

    if options.with.contains(&Contestant::Burn) && options.backend == Backend::Cpu && options.length > SHORT {
        eprintln!("warning: on few cores Burn's tuner can take hours at this length; try `--length {SHORT}`");
    }
    let runs = options.with.iter().map(|&contestant| apart(contestant, &text)).collect::<Result<Vec<_>>>()?;
    let distances: Vec<_> = runs.iter().map(|run| report::distance(run, &runs[0])).collect();
    match options.json {
        true => writeln!(io::stdout(), "{}", json!({ "runs": runs, "distances": distances }))?,
        false => writeln!(
            io::stdout(),
            "{}The losses are plotted in {}.",
            report::table(&runs),
            options.plot.display()
        )?,
    }
    fs::write(&options.plot, report::plot(&runs)?).with_context(cannot_write)
}

fn read(source: impl Read, options: &Options) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let size = source.take(MAX_TEXT + 1).read_to_end(&mut text)?;
    ensure!(size as u64 <= MAX_TEXT, "the text is past the limit of {MAX_TEXT} bytes");
    ensure!(
        size > options.length as usize,
        "the text has {size} bytes, but must be longer than `--length` {}",
        options.length
    );
    Ok(text)
}

/// Runs `contestant` in a process of its own, so that its memory and its threads are its own.
fn apart(contestant: Contestant, text: &[u8]) -> Result<Run> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--child", contestant.name()]).args(env::args_os().skip(1));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("the run has no input")?.write_all(text)?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "the run of {} ended with {}", contestant.name(), output.status);
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("the losses of {} are not finite", contestant.name()))
}
