//! The folder in which a model's files lie until they are whole.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

/// One process has the folder at a time, and clears it of what a killed one has left.
pub(crate) struct Staging {
    pub folder: PathBuf,
    _lock: File,
}

impl Staging {
    /// That of the model whose folder in the cache is `root`.
    pub fn lock(root: &Path) -> Result<Self> {
        let take = || -> io::Result<Self> {
            fs::create_dir_all(root)?;
            let lock = File::create(root.join(".kiln.lock"))?;
            // A file system without locks still serves one process at a time.
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                eprintln!("waiting for another process that downloads into {}", root.display());
                lock.lock()?;
            }
            let folder = root.join(".kiln.incomplete");
            fs::create_dir_all(&folder)?;
            Ok(Self { folder, _lock: lock })
        };
        take().with_context(|| unwritable(root))
    }

    /// Moves `file` to the folder `destination`, where it appears whole or not at all.
    pub fn publish(&self, file: &str, destination: &Path) -> Result<()> {
        let (from, to) = (self.folder.join(file), destination.join(file));
        let publish = || {
            File::options().write(true).open(&from)?.sync_all()?;
            create_parent(&to)?;
            fs::rename(&from, &to)
        };
        publish().with_context(|| unwritable(&to))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed is overwritten by the next download.
        _ = fs::remove_dir_all(&self.folder);
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub(crate) fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
