//! The folder of compiled kernels. It has one file for each, which appears whole or not at all and never changes, so
//! processes share it with no lock. Whatever goes wrong with it is a miss.
//!
//! A file is named by its key. It holds a checksum, and then a line of JSON and an object file, or for a shortcut
//! another key. The checksum is BLAKE3 of the rest, keyed with the key, so a whole entry under another name fails it too.

#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::Lock;

use super::{code::Object, key::Key};
use crate::cache::folder::{self as cache_folder, Access};

/// The largest entry.
const MAX_ENTRY_BYTES: u64 = 64 << 20;

/// What a file system takes for a file, at least.
const BLOCK_BYTES: u64 = 4096;

/// Starts the name of a file that is being written. One of this age was left by a process that was killed.
const DRAFT: &str = "draft-";
const ABANDONED: Duration = Duration::from_secs(600);

pub(super) struct Disk {
    folder: PathBuf,
    max_bytes: u64,
    /// What this process may write before it measures the folder again.
    allowance: Lock<u64>,
}

impl Disk {
    pub fn new(folder: PathBuf, max_bytes: u64) -> Self {
        Self { folder, max_bytes, allowance: Lock::new(0) }
    }

    pub fn load(&self, key: &Key) -> Option<Object> {
        let mut bytes = self.read(key)?;
        let end = bytes.iter().position(|&byte| byte == b'\n')?;
        let header = serde_json::from_slice(&bytes[..end]).ok()?;
        Some(Object { bytes: bytes.split_off(end + 1), ..header })
    }

    pub fn store(&self, key: &Key, object: &Object) {
        let header = serde_json::to_vec(object).expect("it holds only text and numbers");
        self.write(key, &[&header, &b"\n"[..], &object.bytes].concat());
    }

    /// The key that `shortcut` stands for.
    pub fn follow(&self, shortcut: &Key) -> Option<Key> {
        Key::from_slice(&self.read(shortcut)?).ok()
    }

    pub fn link(&self, shortcut: &Key, key: &Key) {
        self.write(shortcut, key.as_bytes());
    }

    fn read(&self, key: &Key) -> Option<Vec<u8>> {
        cache_folder::trust(&self.folder, Access::Read).ok()?;
        let (file, mut bytes) = (cache_folder::open_trusted(&self.path(key)).ok()?, Vec::new());
        (&file).take(MAX_ENTRY_BYTES).read_to_end(&mut bytes).ok()?;
        let (checksum, contents) = bytes.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        if blake3::keyed_hash(key.as_bytes(), contents) != *checksum {
            return None;
        }
        // The date says when it was last used. A read-only folder has no need of it.
        let _ = file.set_modified(SystemTime::now());
        Some(contents.to_vec())
    }

    fn write(&self, key: &Key, contents: &[u8]) {
        let checksum = blake3::keyed_hash(key.as_bytes(), contents);
        let bytes = ((blake3::OUT_LEN + contents.len()) as u64).next_multiple_of(BLOCK_BYTES);
        let write = || {
            cache_folder::trust(&self.folder, Access::Write)?;
            if bytes > self.max_bytes.min(MAX_ENTRY_BYTES) {
                return Err(io::Error::other("it is larger than the cache admits"));
            }
            let mut allowance = self.allowance.lock();
            if bytes > *allowance {
                *allowance = self.make_room(bytes)?;
            }
            *allowance -= bytes;
            // There is no sync: what a power cut leaves fails its checksum.
            let mut draft =
                tempfile::Builder::new().prefix(DRAFT).make_in(&self.folder, cache_folder::create)?;
            draft.write_all(&[checksum.as_bytes(), contents].concat())?;
            draft.persist(self.path(key)).map(drop::<File>).map_err(|error| error.error)
        };
        if let Err(error) = write() {
            tracing::info!(%error, folder = %self.folder.display(), "a compiled kernel is not stored");
        }
    }

    /// Removes the least recently used entries until `bytes` fit, and gives a new allowance of at least that.
    ///
    /// Measuring takes long, so room is made for a sixteenth of the limit at once. Each further process that writes
    /// meanwhile can put the folder over its limit by that much, until one measures again.
    fn make_room(&self, bytes: u64) -> io::Result<u64> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let Ok((size, used)) = entry.metadata().and_then(|about| Ok((about.len(), about.modified()?)))
            else {
                continue;
            };
            let name = entry.file_name().to_string_lossy().into_owned();
            if Key::from_hex(&name).is_ok() {
                entries.push((used, size.next_multiple_of(BLOCK_BYTES), entry.path()));
            } else if name.starts_with(DRAFT) && used.elapsed().is_ok_and(|age| age > ABANDONED) {
                remove(&entry.path());
            }
        }
        entries.sort_unstable();
        let (allowance, mut held) =
            (bytes.max(self.max_bytes / 16), entries.iter().map(|entry| entry.1).sum::<u64>());
        for (_, size, path) in entries {
            if held <= self.max_bytes - allowance {
                break;
            }
            remove(&path);
            held -= size;
        }
        Ok(allowance)
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.folder.join(key.to_hex().as_str())
    }
}

/// Another process may have been quicker, and a folder that is read-only takes no new entry either.
fn remove(path: &Path) {
    let _ = fs::remove_file(path);
}
