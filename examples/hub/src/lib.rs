//! The model files of kiln's examples: a [`Source`] finds them, and a [`Checkpoint`] reads the weights. A [`Gguf`]
//! file is both at once.

mod checkpoint;
mod client;
mod gguf;
mod http;
pub mod panics;
mod progress;
mod repository;
mod safetensors;
mod settings;
mod source;
mod staging;

pub use checkpoint::{Bytes, Checkpoint, Encoding, Stored};
pub use gguf::Gguf;
pub use source::Source;
