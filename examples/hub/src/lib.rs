//! The model files of kiln's examples: a [`Source`] finds them, and a [`Checkpoint`] uploads the weights.

mod checkpoint;
mod hub;
mod source;

pub use checkpoint::Checkpoint;
pub use source::Source;
