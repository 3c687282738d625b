//! Where a model's files come from.

use std::{
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use crate::{repository::Repository, settings::Settings};

/// The size of the largest text file that is read: several times that of any known tokenizer.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The files of a model: a folder, or a repository on the Hugging Face hub.
pub struct Source {
    name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Source {
    /// Opens the folder `name` if there is one, and otherwise the hub's `owner/model`.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let place = if path.is_dir() {
            Place::Folder(path.into())
        } else if path.exists() {
            bail!("`{name}` is a file; name the folder that holds config.json and the weights");
        } else {
            ensure!(is_hub_name(name), "`{name}` is neither a folder nor a hub name such as `owner/model`");
            let repository = Repository::open(Settings::from_env()?, name).map(Box::new);
            Place::Hub(
                repository.with_context(|| format!("`{name}` is no folder, and the hub does not give it"))?,
            )
        };
        Ok(Self { name: name.into(), place })
    }

    /// The folder that holds the files which have been asked for.
    pub fn folder(&self) -> &Path {
        match &self.place {
            Place::Folder(folder) => folder,
            Place::Hub(repository) => repository.folder(),
        }
    }

    /// The path of the file `name`, downloaded if need be, if the model has one.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        // An index of shards supplies names, and must not reach outside the model.
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "the file `{name}` lies outside the model's folder");
        if let Place::Hub(repository) = &self.place {
            repository.fetch(name)?;
        }
        Ok(Some(self.folder().join(name)).filter(|path| path.is_file()))
    }

    /// The text of the file `name`, if the model has one.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(path) = self.find(name)? else { return Ok(None) };
        let read = || {
            let mut file = File::open(&path)?;
            ensure!(
                file.metadata()?.len() <= MAX_TEXT_BYTES,
                "it is past the limit of {MAX_TEXT_BYTES} bytes"
            );
            let mut text = String::new();
            file.read_to_string(&mut text)?;
            Ok(text.trim_start_matches('\u{feff}').to_string())
        };
        read().map(Some).with_context(|| self.unreadable(name))
    }

    /// The JSON file `name`, if the model has one.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| serde_json::from_str(&text).with_context(|| self.unreadable(name));
        self.text(name)?.map(parse).transpose()
    }

    /// The message for a file that must be there and is not.
    pub fn lacks(&self, name: &str) -> String {
        format!("the model `{}` has no {name}", self.name)
    }

    /// The message that leads an error about the contents of a file.
    pub fn unreadable(&self, name: &str) -> String {
        format!("cannot read {}", self.folder().join(name).display())
    }
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}
