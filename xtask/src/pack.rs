//! `pack`: one archive that tests and times kiln on a GPU machine with no Rust and no network.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    cargo, lavapipe, llvm,
    system::{Result, at, run},
};

const SCRIPT: &str = include_str!("../pack/run.py");
const FOLDER: &str = "kiln-pack";
const MOST_BYTES: u64 = 40_000_000;

/// Makes the archive, and gives its path.
pub fn pack(options: &[OsString]) -> Result<PathBuf> {
    let chosen = match options {
        [] => None,
        [option, file] if option == "--out" => Some(PathBuf::from(file)),
        _ => return Err("usage: cargo xtask pack [--out FILE.tar.xz]".into()),
    };
    llvm::ensure()?;
    let program = cargo::build("kiln-probe", cargo::Mpi::Without)?;
    let build = program.parent().and_then(Path::parent).ok_or("the build has no folder")?;
    let (folder, archive) = (build.join(FOLDER), chosen.unwrap_or_else(|| build.join("kiln-pack.tar.xz")));
    at(&folder, fs::create_dir_all(&folder))?;
    at(&folder, fs::write(folder.join("run.py"), SCRIPT))?;
    run(Command::new("strip").arg("-o").arg(folder.join("kiln-probe")).arg(&program))?;
    let files = ["run.py", "kiln-probe"].map(|file| format!("{FOLDER}/{file}"));
    run(Command::new("tar")
        .env("XZ_OPT", "--x86 --lzma2=preset=6 -T0")
        .arg("-cJf")
        .arg(&archive)
        .arg("-C")
        .arg(build)
        .args(files))?;

    let bytes = at(&archive, fs::metadata(&archive))?.len();
    if bytes > MOST_BYTES {
        return Err(format!("{} has {bytes} bytes, past the limit of {MOST_BYTES}", archive.display()).into());
    }
    println!("{} ({:.1} MB). Unpack it with `tar -xf`, and run", archive.display(), bytes as f64 / 1e6);
    println!("  python3 {FOLDER}/run.py");
    Ok(archive)
}

/// Makes the archive, unpacks it, and runs its one command on lavapipe.
pub fn rehearse() -> Result<()> {
    let archive = pack(&[])?;
    let folder = archive.with_file_name("pack-rehearsal");
    at(&folder, fs::create_dir_all(&folder))?;
    run(Command::new("tar").arg("-xf").arg(&archive).current_dir(&folder))?;
    let mut command = Command::new("python3");
    command.arg(format!("{FOLDER}/run.py")).args(["--backend", "wgpu", "--minutes", "60", "--limit", "600"]);
    run(command.current_dir(&folder).env("KILN_CACHE_DIR", folder.join("cache")).envs(lavapipe::ensure()?))
}
