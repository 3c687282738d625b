//! Says what an image shows.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kiln::{Session, ops::Sort};
use kiln_resnet::{DEFAULT_MODEL, Model, Recipe, Source};
use serde::Deserialize;
use serde_json::json;

/// timm's files do not name the classes, but this model's `config.json` does.
const IMAGENET_NAMES: &str = "microsoft/resnet-50";
const IMAGENET_CLASSES: usize = 1000;

/// Classifies an image with a ResNet, on kiln's kernels.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// A JPEG or PNG file
    image: PathBuf,
    /// A ResNet from timm: a folder, or a name on the Hugging Face hub
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// The number of classes to show
    #[arg(long, default_value_t = 5)]
    top: usize,
    /// Print one line of JSON, with those classes and all logits
    #[arg(long)]
    json: bool,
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
    let (session, source) = (Session::named(&options.backend)?, Source::open(&options.model)?);
    let recipe = Recipe::read(&source)?;
    let image = session.tensor(&recipe.pixels(&options.image)?, recipe.shape())?;
    let logits = Model::load(&session, &source)?.logits(&image)?;
    let values = logits.to_vec::<f32>()?;
    ensure!(values.iter().all(|logit| logit.is_finite()), "the logits overflow: the weights are damaged");
    let top = session
        .run_all(&Sort::top(&session.softmax(&logits, -1)?, options.top.min(logits.numel()), -1), &[])?;
    let names = if logits.numel() == IMAGENET_CLASSES { imagenet_names() } else { Ok(BTreeMap::new()) };
    let names = names
        .inspect_err(|error| eprintln!("warning: the classes have no names: {error:#}"))
        .unwrap_or_default();
    let classes = top.get("indices")?.to_vec::<i32>()?.into_iter().zip(top.get("values")?.to_vec::<f32>()?);
    let text = if options.json {
        let top: Vec<_> = classes
            .map(|(class, share)| json!({ "class": class, "name": names.get(&class), "probability": share }))
            .collect();
        format!("{}\n", json!({ "backend": session.backend(), "top": top, "logits": values }))
    } else {
        classes
            .map(|(class, share)| {
                format!(
                    "{:5.1}%  {class:3}  {}\n",
                    100.0 * share,
                    names.get(&class).map_or("", String::as_str)
                )
            })
            .collect()
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn imagenet_names() -> Result<BTreeMap<i32, String>> {
    #[derive(Deserialize)]
    struct Config {
        id2label: BTreeMap<i32, String>,
    }
    let source = Source::open(IMAGENET_NAMES)?;
    Ok(source.json::<Config>("config.json")?.with_context(|| source.lacks("config.json"))?.id2label)
}
