//! Where measurements are kept between runs.

mod disk;
mod format;
#[cfg(test)]
mod tests;

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use disk::Turn;
pub use format::Identity;
use format::{Contents, Record};
use kiln_launch::{
    Error, Result,
    runtime::cache::folder::{self as cache_folder, warn_once},
};

use crate::lock;

const FILE: &str = "tuning.json";

/// How long a call that has measured something waits for another process to finish its write...
const BRIEF_WAIT: Duration = Duration::from_millis(20);
/// ...and how long [`Cache::save`] does, or the thread that takes over from that call.
const FULL_WAIT: Duration = Duration::from_secs(2);

/// The measurements of any number of devices. Clones share them.
///
/// Each new one is written at once, or in the background if another process holds the file. If it cannot be, as in a
/// read-only folder, it is still used in this process.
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
    /// Whether a thread waits for a turn to write that.
    has_writer: bool,
}

impl Cache {
    /// The one in `KILN_CACHE_DIR`, or else in `kiln` under the user's cache folder.
    pub fn from_env() -> Self {
        cache_folder::from_env().map_or_else(Self::in_memory, Self::at)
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
        let written = disk::take_turn(path, FULL_WAIT).and_then(|turn| self.write(path, turn));
        written.map_err(|cause| error(&format!("cannot write {}: {cause}", path.display())))
    }

    fn write(&self, path: &Path, turn: Turn) -> io::Result<()> {
        let known = &mut *lock(&self.0.known);
        known.stored = disk::merge(path, known.unsaved.as_ref().unwrap_or(&Contents::default()), turn)?;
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
        let mut known = lock(&self.0.known);
        known.unsaved.get_or_insert_default().absorb(identity, &news);
        let Some(path) = self.path().filter(|_| !known.has_writer) else { return };
        drop(known);
        match disk::take_turn(path, BRIEF_WAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.write_in_background(path.into()),
            turn => note_failure(turn.and_then(|turn| self.write(path, turn))),
        }
    }

    fn write_in_background(&self, path: PathBuf) {
        let cache = self.clone();
        let write = move || {
            let turn = disk::take_turn(&path, FULL_WAIT);
            lock(&cache.0.known).has_writer = false;
            note_failure(turn.and_then(|turn| cache.write(&path, turn)));
        };
        let mut known = lock(&self.0.known);
        known.has_writer = thread::Builder::new().name("kiln-tuning".into()).spawn(write).is_ok();
    }
}

fn note_failure(written: io::Result<()>) {
    if let Err(error) = written {
        tracing::info!(%error, "a measurement is kept in memory only");
    }
}

fn error(reason: &str) -> Error {
    Error::Argument { op: "tuning cache", reason: reason.into() }
}
