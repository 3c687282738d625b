//! The model files of kiln's examples: a [`Source`] finds them, and a [`Checkpoint`] reads the weights. A [`Gguf`]
//! file is both at once.

mod checkpoint;
mod gguf;
mod hub;
mod safetensors;
mod source;

pub use checkpoint::{Checkpoint, Encoding, Stored};
pub use gguf::Gguf;
pub use source::Source;
