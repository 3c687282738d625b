//! Reading and replacing the cache file, beside other processes.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use kiln_launch::runtime::cache::folder as cache_folder;

use super::format::{Contents, Unusable};

/// The largest file that is read, or written.
const MAX_BYTES: u64 = 64 << 20;

/// The right to replace the file. The system takes it back when this closes, or its process dies.
pub(super) struct Turn(#[expect(dead_code, reason = "it holds the lock")] File);

/// A missing file is an empty cache. No lock is needed, since a file is never changed, only replaced.
pub(super) fn read(path: &Path) -> Result<Contents, Unusable> {
    let untouchable = |reason: &dyn ToString| Unusable::Untouchable(reason.to_string());
    match fs::metadata(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Contents::default())
        }
        Err(error) => Err(untouchable(&error)),
        Ok(about) if !about.is_file() => Err(untouchable(&"it is not a plain file")),
        Ok(about) if about.len() > MAX_BYTES => {
            Err(untouchable(&format!("it is past the limit of {MAX_BYTES} bytes")))
        }
        Ok(_) => Contents::parse(&fs::read(path).map_err(|error| untouchable(&error))?),
    }
}

/// Adds `news` to what the file holds now, and gives the sum. A damaged file is set aside first.
pub(super) fn merge(path: &Path, news: &Contents, _: Turn) -> io::Result<Contents> {
    let mut contents = match read(path) {
        Ok(contents) => contents,
        Err(Unusable::Damaged(_)) => {
            fs::rename(path, path.with_extension("json.bad")).map(|()| Contents::default())?
        }
        Err(Unusable::Untouchable(reason)) => return Err(io::Error::other(reason)),
    };
    contents.absorb_all(news);
    let text = serde_json::to_string_pretty(&contents)? + "\n";
    if text.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it would pass the limit of {MAX_BYTES} bytes")));
    }
    let draft = path.with_extension("json.new");
    // One may be left by a process that was killed.
    let _ = fs::remove_file(&draft);
    let mut file = File::create_new(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_data()?;
    fs::rename(draft, path).map(|()| contents)
}

/// Waits up to `duration` for a turn at the file `path`, and then fails with [`ErrorKind::WouldBlock`].
pub(super) fn take_turn(path: &Path, duration: Duration) -> io::Result<Turn> {
    cache_folder::make(path.parent().unwrap_or(path))?;
    let path = &path.with_extension("lock");
    // Another user's lock file can still be locked.
    let file = File::options().create(true).truncate(false).read(true).write(true).open(path);
    let (file, start) = (file.or_else(|error| File::open(path).map_err(|_| error))?, Instant::now());
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Turn(file)),
            Err(TryLockError::WouldBlock) if start.elapsed() < duration => {
                thread::sleep(Duration::from_millis(1))
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(ErrorKind::WouldBlock, "another process keeps it locked"));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
