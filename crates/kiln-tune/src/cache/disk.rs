//! Reading and replacing the cache file, beside other processes.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use super::format::{Contents, Unusable};

/// The largest file that is read, or written.
const MAX_BYTES: u64 = 64 << 20;

/// The longest wait for another process to finish its write.
const PATIENCE: Duration = Duration::from_secs(2);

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
pub(super) fn merge(path: &Path, news: &Contents) -> io::Result<Contents> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let _turn = take_turn(&path.with_extension("lock"))?;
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

/// The system releases the lock when the file closes, or its process dies.
fn take_turn(path: &Path) -> io::Result<File> {
    // Another user's lock file can still be locked.
    let file = File::options().create(true).truncate(false).read(true).write(true).open(path);
    let (file, start) = (file.or_else(|error| File::open(path).map_err(|_| error))?, Instant::now());
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {
                thread::sleep(Duration::from_millis(1))
            }
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process keeps it locked")),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
