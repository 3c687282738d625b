//! The two forms that a model comes in.

use std::path::Path;

use anyhow::{Result, ensure};
use kiln_hub::{Checkpoint, Gguf};

/// The files of a model.
pub enum Source {
    /// As transformers saves one.
    Folder(kiln_hub::Source),
    /// As llama.cpp does.
    Gguf(Gguf),
}

impl Source {
    /// Opens the GGUF file or the folder `name` if there is one, and otherwise the hub's `owner/model`.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.is_file() {
            return Gguf::open(path).map(Self::Gguf);
        }
        ensure!(path.exists() || !name.to_lowercase().ends_with(".gguf"), "there is no file `{name}`");
        kiln_hub::Source::open(name).map(Self::Folder)
    }

    /// Its tensors. A hub's are downloaded if they are not here yet.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        match self {
            Self::Folder(source) => Checkpoint::open(source),
            Self::Gguf(file) => Ok(file.checkpoint()),
        }
    }

    /// The file, or the folder that holds the files which have been read.
    pub fn path(&self) -> &Path {
        match self {
            Self::Folder(source) => source.folder(),
            Self::Gguf(file) => file.path(),
        }
    }
}
