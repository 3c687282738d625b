//! A sentence encoder from sentence-transformers on kiln's kernels: a [`Tokenizer`] turns texts into tokens, and the
//! [`Model`] those into embeddings.

mod config;
mod model;
mod tokenizer;

pub use config::Config;
pub use kiln_hub::Source;
pub use model::Model;
pub use tokenizer::{Tokenizer, Tokens};

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
