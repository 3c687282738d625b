//! The command line, and the files that it names.

use std::{
    fs::File,
    io::Read,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{
    Parser,
    builder::{PossibleValuesParser, TypedValueParser},
};
use kiln::{DType, ops::Precision};
use kiln_llama::{DEFAULT_MODEL, Quantize, Sampling};

/// The size of the largest file of prompts, or of text.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Generates text with a Llama, Mistral or Qwen model, on kiln's kernels.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// A GGUF file, a folder, or a name on the Hugging Face hub
    #[arg(long, default_value = DEFAULT_MODEL)]
    pub model: String,
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    pub backend: String,
    /// What to say to the model
    #[arg(long, default_value = "Why is the sky blue?", allow_hyphen_values = true)]
    pub prompt: String,
    /// Answer the prompts in this file together, one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub batch: Option<PathBuf>,
    /// Generate nothing, and print the model's perplexity on the text in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "batch"])]
    pub perplexity: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// The most new tokens
    #[arg(long, default_value_t = 256)]
    pub tokens: usize,
    /// The type of the activations: f32, f16 or bf16 [default: f32 on a CPU, a half type on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// Quantize the weights as they load
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub quantize: Option<Quantize>,
    /// `reduced` rounds activations for speed: to int8 against quantized weights, or to TF32
    #[arg(long, default_value = "full", value_parser = precision())]
    pub precision: Precision,
    /// Sample at this temperature; 0 takes the likeliest token
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    pub temperature: f32,
    /// Sample only among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Sample only among the likeliest tokens that have this share of the probability
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true)]
    pub top_p: f32,
    /// Make sampling repeatable
    #[arg(long)]
    pub seed: Option<u64>,
    /// Tensor parallelism over so many processes on this machine
    #[arg(long, value_name = "N", conflicts_with = "profile")]
    pub ranks: Option<NonZeroUsize>,
    /// Print a line of JSON for each prompt at the end, in place of the stream of text
    #[arg(long)]
    pub json: bool,
    /// Print where the time went, and write a trace for Perfetto to this file
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "kiln-trace.json")]
    pub profile: Option<PathBuf>,
}

fn precision() -> impl TypedValueParser<Value = Precision> {
    PossibleValuesParser::new(["full", "reduced"])
        .map(|name| if name == "full" { Precision::Full } else { Precision::Reduced })
}

impl Options {
    pub fn dtype(&self) -> Result<Option<DType>> {
        match self.dtype {
            Some(dtype) if !DType::FLOATS.contains(&dtype) => {
                bail!("--dtype cannot be {dtype}; choose f32, f16 or bf16")
            }
            dtype => Ok(dtype),
        }
    }

    pub fn sampling(&self) -> Result<Sampling> {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k.unwrap_or(usize::MAX),
            top_p: self.top_p,
        };
        sampling.check()?;
        if self.temperature == 0.0 && sampling != Sampling::default() {
            eprintln!("warning: --top-k and --top-p do nothing without a --temperature");
        }
        Ok(sampling)
    }
}

/// The UTF-8 text of a file, with CRLF and CR read as LF.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is past the limit of {MAX_FILE_BYTES} bytes");
        let text = String::from_utf8(bytes).context("it is not UTF-8")?;
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
