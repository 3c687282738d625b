//! The folder in which kiln keeps what it has measured and compiled, and who may have written to it.

use std::{
    fs::{self, DirBuilder, File, Metadata},
    io::{self, Write},
    path::{self, Path, PathBuf},
};

#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};

use crate::Lock;

/// `KILN_CACHE_DIR`, or else `kiln` under the user's cache folder.
pub fn from_env() -> Option<PathBuf> {
    let chosen = std::env::var_os("KILN_CACHE_DIR").filter(|folder| !folder.is_empty());
    // The process may change its working folder.
    chosen.map_or_else(|| Some(dirs::cache_dir()?.join("kiln")), |folder| path::absolute(folder).ok())
}

/// What a folder is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It must exist.
    Read,
    /// It is made if it does not.
    Write,
}

/// Requires that only this user and root can change `folder`, which holds code to execute, and the cache folder that it
/// lies in. If someone else can, there is a warning.
pub fn trust(folder: &Path, access: Access) -> io::Result<()> {
    for (path, is_outer) in [(folder.parent().unwrap_or(folder), true), (folder, false)] {
        if access == Access::Write {
            make(path)?;
        }
        if let Some(doubt) = doubt(&fs::metadata(path)?, is_outer) {
            let warning = format!("compiled kernels are not cached, because {} {doubt}", path.display());
            warn_once(&warning);
            return Err(io::Error::other(warning));
        }
    }
    Ok(())
}

/// Makes a folder that only its owner may write, whatever the umask. Others may read it, as in an image that root built.
pub fn make(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o755);
    builder.recursive(true).create(folder)
}

/// Makes such a file.
pub fn create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o644);
    options.write(true).create_new(true).open(path)
}

/// Opens a plain file that only this user and root can have written.
pub fn open_trusted(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    // Opening a pipe would wait for a writer.
    #[cfg(unix)]
    options.custom_flags(libc::O_NONBLOCK);
    let file = options.read(true).open(path)?;
    let about = file.metadata()?;
    let doubt = if about.is_file() { doubt(&about, false) } else { Some("is not a plain file") };
    doubt.map_or(Ok(file), |doubt| Err(io::Error::other(format!("{} {doubt}", path.display()))))
}

/// Why someone else may have written this.
#[cfg(unix)]
fn doubt(about: &Metadata, is_outer: bool) -> Option<&'static str> {
    // SAFETY: neither call has a precondition.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    // Where each user has a group of their own, the usual umask lets that write every new folder.
    let is_own_group = is_outer && user != 0 && [about.uid(), about.gid(), group] == [user; 3];
    if ![user, 0].contains(&about.uid()) {
        Some("belongs to another user")
    } else if about.mode() & if is_own_group { 0o002 } else { 0o022 } != 0 {
        Some("can be written by other users; `chmod go-w` ends that")
    } else {
        None
    }
}

#[cfg(not(unix))]
fn doubt(_: &Metadata, _: bool) -> Option<&'static str> {
    Some("has access rights that kiln cannot check on this system")
}

/// Warns through `tracing` if the program uses it, and else on the terminal.
pub fn warn_once(warning: &str) {
    static GIVEN: Lock<Vec<String>> = Lock::new(Vec::new());
    let mut given = GIVEN.lock();
    if !given.iter().any(|other| other == warning) {
        given.push(warning.into());
        match tracing::dispatcher::has_been_set() {
            true => tracing::warn!("{warning}"),
            false => drop(writeln!(std::io::stderr(), "warning: {warning}")),
        }
    }
}
