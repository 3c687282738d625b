//! A Llama-architecture language model on kiln's kernels.
//!
//! A [`Source`] finds the files, [`Model`] loads the weights, a [`Sequence`] turns tokens into
//! logits, and a [`Sampler`] picks the next token. [`Text`] goes between strings and tokens.

mod config;
mod model;
mod rope;
mod sampler;
mod sequence;
mod stream;
mod text;

pub use config::Config;
pub use kiln_hub::Source;
pub use model::{Model, Size};
pub use sampler::Sampler;
pub use sequence::Sequence;
pub use stream::Stream;
pub use text::Text;

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
