//! The benchmark's options, and its run.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kiln::{
    Session,
    ops::{self, Quantization},
    tune::{Figures, Policy},
};

use crate::{
    charts,
    encoder::Load,
    experts::Mixture,
    formats, frameworks, fused_loss,
    model::{Subject, Trial},
    multi::Job,
    operators,
    overhead::Overhead,
    peers::Peers,
    perplexity,
    report::{self, Label, Row},
    resnet, runtime,
    sparse::{self, Kind, Work},
    startup, tables,
    tiles::Example,
    tuning,
};

/// The time that each limit of the roofline is measured for.
const ROOFLINE: Duration = Duration::from_millis(1500);

/// Checks and times kiln's operators and a language model.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// Only the rows whose operator, problem and type hold every word of this; commas part alternatives
    #[arg(long, value_name = "TEXT", default_value = "")]
    filter: String,
    /// Also time OpenBLAS, faer, PyTorch, SciPy, llama.cpp, ONNX Runtime and OpenVINO, in turns with kiln
    #[arg(long)]
    peers: bool,
    /// Also time this one peer; `pytorch` runs on the GPU if the backend is cuda
    #[arg(long, value_name = "NAME", conflicts_with = "peers")]
    peer: Option<String>,
    /// Also time Burn and candle models, with kiln and without
    #[arg(long)]
    frameworks: bool,
    /// Only the rows of operators
    #[arg(long)]
    operators: bool,
    /// Only the rows of operators whose first guess would be an unproven variant, on that variant
    #[arg(long)]
    unproven: bool,
    /// Also write the rows to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// The folder for the charts; by default `charts`, beside this program
    #[arg(long, value_name = "FOLDER")]
    charts: Option<PathBuf>,
    /// Measure nothing, and fill the tables of the page beside this file from its rows
    #[arg(long, value_name = "FILE", exclusive = true)]
    publish: Option<PathBuf>,
    /// The language model, with float weights: a folder, or a name on the Hugging Face hub
    #[arg(long, default_value = kiln_llama::DEFAULT_MODEL)]
    model: String,
}

/// Measures the rows that `options` choose, and prints them.
pub fn run(options: &Options) -> Result<()> {
    if let Some(json) = &options.publish {
        return tables::publish(json);
    }
    let wanted = |label: Label| label.matches(&options.filter);
    let session = Session::named(&options.backend)?;
    // The figures must not depend on what the user's cache holds.
    session.tuner().set_policy(Policy::Heuristic);
    let cases = ops::ALL
        .iter()
        .flat_map(|op| (op.benchmarks)(session.device()).into_iter().map(move |case| (op, case)));
    let mut cases: Vec<_> = cases.filter(|(op, case)| wanted(operators::label(op, case))).collect();
    cases.sort_by_key(|(op, case)| {
        options.filter.split(',').position(|part| operators::label(op, case).matches(part))
    });
    let others = !(options.operators || options.unproven);
    let works = Kind::ALL.map(|kind| {
        let is_wanted =
            |&work: &Work| !options.unproven && (others || work != Work::Cg) && wanted(work.label(kind));
        (kind, Work::on(kind).filter(is_wanted).collect::<Vec<_>>())
    });
    let works: Vec<_> = works.into_iter().filter(|(_, works)| !works.is_empty()).collect();
    let wanted = |label| others && wanted(label);
    let trials: Vec<_> = Trial::all().filter(|trial| wanted(trial.label(&options.model))).collect();
    let mixes: Vec<_> =
        perplexity::MIXES.into_iter().filter(|&mix| wanted(perplexity::label(&options.model, mix))).collect();
    let overheads: Vec<_> = Overhead::ALL.into_iter().filter(|kind| wanted(kind.label())).collect();
    let tasks: Vec<_> = tuning::Task::ALL.into_iter().filter(|task| wanted(task.label())).collect();
    let jobs: Vec<_> = Job::all().filter(|job| wanted(job.label())).collect();
    let batches: Vec<_> = resnet::BATCHES.into_iter().filter(|&batch| wanted(resnet::label(batch))).collect();
    let examples: Vec<_> = Example::ALL.iter().filter(|example| wanted(example.label())).collect();
    let loads: Vec<_> = Load::ALL.into_iter().filter(|load| wanted(load.label())).collect();
    let mixtures: Vec<_> = Mixture::ALL.into_iter().filter(|mixture| wanted(mixture.label())).collect();
    let formats: Vec<_> =
        Quantization::ALL.iter().filter(|&&format| wanted(formats::label(format))).collect();
    let is_wanted = |model: &&frameworks::Model| options.frameworks && model.labels().into_iter().any(wanted);
    let hosted: Vec<_> = frameworks::Model::ALL.iter().filter(is_wanted).collect();
    let has_loss = wanted(fused_loss::label());
    let pressures: Vec<_> = runtime::Load::ALL.into_iter().filter(|load| wanted(load.label())).collect();
    let starts: Vec<_> =
        startup::Work::ALL.into_iter().filter(|work| wanted(work.label(&options.model))).collect();
    ensure!(
        cases.len()
            + examples.len()
            + loads.len()
            + mixtures.len()
            + formats.len()
            + hosted.len()
            + usize::from(has_loss)
            + pressures.len()
            + starts.len()
            + works.len()
            + batches.len()
            + overheads.len()
            + tasks.len()
            + jobs.len()
            + trials.len()
            + mixes.len()
            > 0,
        "no row matches `{}`",
        options.filter
    );

    // The file is written after every row, so that a late failure loses nothing.
    let save = |rows: &[Row]| match &options.json {
        Some(path) => fs::write(path, serde_json::to_string_pretty(rows)? + "\n")
            .with_context(|| format!("cannot write {}", path.display())),
        None => Ok(()),
    };
    let peers = match options.peers || options.peer.is_some() {
        true => Peers::start(&session, options.peer.as_deref())?,
        false => Peers::default(),
    };
    let mut rows = Vec::new();
    save(&rows)?;
    let folder = options
        .charts
        .clone()
        .map_or_else(|| std::env::current_exe().map(|path| path.with_file_name("charts")), Ok)?;
    fs::create_dir_all(&folder).with_context(|| format!("cannot write {}", folder.display()))?;
    let roofline = Figures::measure(session.context(), ROOFLINE)?;
    println!("{}", report::heading(&session, roofline, &peers));
    let mut record = |row: Row| {
        println!("{}", row.line(roofline));
        rows.push(row);
        save(&rows)
    };
    let mut failed = 0;
    for (op, case) in &cases {
        let guess = operators::first_guess(&session, op, case, options.unproven).transpose();
        match guess.map(|variant| operators::measure(&session, op, case, variant?, &peers)) {
            Some(Ok(row)) => record(row)?,
            Some(Err(error)) => {
                eprintln!("error: {}: {error:#}", operators::label(op, case));
                failed += 1;
            }
            None => {}
        }
    }
    for example in examples {
        record(example.measure(&session).with_context(|| example.label())?)?;
    }
    for (kind, works) in works {
        sparse::measure(&session, kind, &works, &peers, &mut record)?;
    }
    for load in pressures {
        load.measure(&session, &peers)
            .with_context(|| load.label())?
            .into_iter()
            .try_for_each(&mut record)?;
    }
    for task in tasks {
        task.measure(&session).with_context(|| task.label())?.into_iter().try_for_each(&mut record)?;
    }
    for job in jobs {
        job.measure(&session).with_context(|| job.label())?.into_iter().try_for_each(&mut record)?;
    }
    for batch in batches {
        record(resnet::measure(&session, batch, &peers).with_context(|| resnet::label(batch))?)?;
    }
    for load in loads {
        record(load.measure(&session, &peers).with_context(|| load.label())?)?;
    }
    for mixture in mixtures {
        record(mixture.measure(&session).with_context(|| mixture.label())?)?;
    }
    if has_loss {
        record(fused_loss::measure(session.backend(), &peers).with_context(fused_loss::label)?)?;
    }
    for &format in formats {
        match formats::measure(&session, format, &peers).with_context(|| formats::label(format))? {
            Some(row) => record(row)?,
            None => println!("{:74} NOT RUN: it needs the peer llama.cpp", formats::label(format)),
        }
    }
    for work in starts {
        let measured =
            work.measure(&session, &options.model, &peers).with_context(|| work.label(&options.model))?;
        measured.into_iter().try_for_each(&mut record)?;
    }
    for trials in trials.chunk_by(|a, b| a.quantize == b.quantize) {
        let subject = Subject::load(&session, &options.model, trials[0].quantize)?;
        for &trial in trials {
            record(subject.measure(trial, &peers).with_context(|| trial.label(&options.model))?)?;
        }
    }
    for model in hosted {
        let measured = model.measure(&session, wanted).with_context(|| model.labels().swap_remove(0))?;
        measured.into_iter().try_for_each(&mut record)?;
    }
    // These start CubeCL's own CPU runtime, whose thread would poll beside any later row.
    for kind in overheads {
        record(kind.measure(&session).with_context(|| kind.label())?)?;
    }
    for path in charts::write(&folder, &session.device().name, roofline, &rows)? {
        println!("chart: {}", path.display());
    }
    for mix in mixes {
        println!("{}", perplexity::compare(&session, &options.model, mix, &peers)?);
    }
    ensure!(failed == 0, "{failed} rows of operators failed");
    Ok(())
}
