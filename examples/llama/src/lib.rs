//! A language model of the Llama family on kiln's kernels.
//!
//! A [`Source`] finds the files, and [`Model`] loads the weights. A [`Batch`] turns the tokens of its sequences into
//! logits, a [`Sampler`] picks the next ones, and a [`Generation`] does both until every prompt has its answer.
//! [`Text`] goes between strings and tokens.

mod batch;
mod config;
mod dtype;
mod generation;
mod load;
mod matrix;
mod mixture;
mod model;
mod pass;
mod penalty;
mod quantize;
mod rope;
mod sampler;
mod share;
mod source;
mod stream;
mod text;

pub use batch::Batch;
pub use config::Config;
pub use generation::{End, Generation, Token};
pub use model::{Model, Size};
pub use pass::Arithmetic;
pub use quantize::Quantize;
pub use sampler::{Sampler, Sampling};
pub use source::Source;
pub use stream::Stream;
pub use text::{Budgeted, Text};

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
