//! Where measurements are kept between runs.

mod disk;
mod format;
#[cfg(test)]
mod tests;

use std::{
    io::Write,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

pub use format::Identity;
use format::{Contents, Record};
use kiln_launch::{Error, Result};

use crate::lock;

const FILE: &str = "tuning.json";

/// The measurements of any number of devices. Clones share them.
///
/// Each new one is written at once. If it cannot be, as in a read-only folder, it is still used in this
/// process.
#[derive(Clone, Debug, Default)]
pub struct Cache(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    path: Option<PathBuf>,
    warning: Option<String>,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    shipped: Contents,
    stored: Contents,
    unsaved: Option<Contents>,
}

impl Cache {
    /// The one in `KILN_CACHE_DIR`, or else in `kiln` under the user's cache folder.
    pub fn from_env() -> Self {
        let chosen =
            std::env::var_os("KILN_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        chosen.or_else(|| Some(dirs::cache_dir()?.join("kiln"))).map_or_else(Self::in_memory, Self::at)
    }

    /// The one in `folder`, as `tuning.json`. A file that is of no use counts as empty, with a warning.
    pub fn at(folder: impl AsRef<Path>) -> Self {
        let path = folder.as_ref().join(FILE);
        // The process may change its folder.
        let path = std::path::absolute(&path).unwrap_or(path);
        let (stored, warning) = match disk::read(&path) {
            Ok(stored) => (stored, None),
            Err(unusable) => {
                let warning =
                    format!("the tuning cache {} is not used: {}", path.display(), unusable.reason());
                warn_once(&warning);
                (Contents::default(), Some(warning))
            }
        };
        Self(Arc::new(Shared {
            path: Some(path),
            warning,
            known: Mutex::new(Known { stored, ..Known::default() }),
        }))
    }

    /// One that has no file.
    pub fn in_memory() -> Self {
        Self::default()
    }

    /// Also takes the contents of a cache file that was shipped with the program. What is measured on this
    /// machine comes first.
    pub fn with_shipped(self, json: &str) -> Result<Self> {
        let shipped = Contents::parse(json.as_bytes()).map_err(|unusable| error(unusable.reason()))?;
        lock(&self.0.known).shipped.absorb_all(&shipped);
        Ok(self)
    }

    /// Its file.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// Why its file was not used.
    pub fn warning(&self) -> Option<&str> {
        self.0.warning.as_deref()
    }

    /// Writes the file, with all that could not be written so far, or says why it cannot.
    pub fn save(&self) -> Result<()> {
        let Some(path) = self.path() else { return Ok(()) };
        let known = &mut *lock(&self.0.known);
        let merged = disk::merge(path, known.unsaved.as_ref().unwrap_or(&Contents::default()));
        known.stored = merged.map_err(|cause| error(&format!("cannot write {}: {cause}", path.display())))?;
        known.unsaved = None;
        Ok(())
    }

    pub(crate) fn record(&self, identity: &Identity) -> Record {
        let (known, mut record) = (lock(&self.0.known), Record::default());
        let layers = [&known.shipped, &known.stored].into_iter().chain(&known.unsaved);
        layers.filter_map(|contents| contents.record(identity)).for_each(|newer| record.absorb(newer));
        record.figures.take_if(|figures| !figures.is_sound());
        record
    }

    /// Stores what `fill` puts into an empty record.
    pub(crate) fn update(&self, identity: &Identity, fill: impl FnOnce(&mut Record)) {
        let mut news = Record::default();
        fill(&mut news);
        lock(&self.0.known).unsaved.get_or_insert_default().absorb(identity, &news);
        if let Err(error) = self.save() {
            tracing::info!(%error, "a measurement is kept in memory only");
        }
    }
}

fn error(reason: &str) -> Error {
    Error::Argument { op: "tuning cache", reason: reason.into() }
}

/// Warns through `tracing` if the program uses it, and else on the terminal.
fn warn_once(warning: &str) {
    static GIVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut given = lock(&GIVEN);
    if !given.iter().any(|other| other == warning) {
        given.push(warning.into());
        match tracing::dispatcher::has_been_set() {
            true => tracing::warn!("{warning}"),
            false => drop(writeln!(std::io::stderr(), "warning: {warning}")),
        }
    }
}
