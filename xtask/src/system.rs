//! Folders, programs and packages of the machine.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The root of the workspace.
pub fn root() -> PathBuf {
    // Read at run time where cargo says it, since one build folder may serve several checkouts.
    let xtask = variable("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    xtask.parent().unwrap_or(&xtask).to_path_buf()
}

/// The path in an environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The folder that `xdg` names, or else `fallback` in the home folder.
pub fn user_folder(xdg: &str, fallback: &str) -> Result<PathBuf> {
    let folder = variable(xdg).or_else(|| Some(env::home_dir()?.join(fallback)));
    folder.ok_or_else(|| format!("neither {xdg} nor a home folder is set").into())
}

/// Where set-up keeps the tool `name`.
pub fn tool_folder(name: &str) -> Result<PathBuf> {
    Ok(user_folder("XDG_CACHE_HOME", ".cache")?.join("kiln").join(name))
}

/// The program `name` on the `PATH`.
pub fn find(name: &str) -> Option<PathBuf> {
    let file = format!("{name}{}", env::consts::EXE_SUFFIX);
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(&file)).find(|path| path.is_file())
}

/// `command` as one would type it.
pub fn spell(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let quote = |word: String| if word.contains([' ', '<', '>', '*']) { format!("'{word}'") } else { word };
    words.map(|word| quote(word.to_string_lossy().into_owned())).collect::<Vec<_>>().join(" ")
}

/// Runs `command`, which must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("`{}` failed with {status}", spell(command)).into()),
        Err(error) => Err(format!("cannot run `{}`: {error}", spell(command)).into()),
    }
}

/// Announces and runs a step of set-up. Its output goes to stderr, since stdout is the task's.
pub fn install(command: &mut Command) -> Result<()> {
    eprintln!("setup: running {}", spell(command));
    run(command.stdin(Stdio::null()).stdout(std::io::stderr()))
}

/// What `command` prints, if it succeeds.
pub fn output(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

/// Installs those of the Debian `packages` that are missing, as root or through a `sudo` that needs
/// no password. Otherwise the error gives the command.
pub fn install_debian(packages: &[&str]) -> Result<()> {
    let installed = |package: &str| {
        let status = output(Command::new("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]));
        status.as_deref() == Some("installed")
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let by_hand = format!("sudo apt-get install {}", missing.join(" "));
    let is_root = output(Command::new("id").arg("-u")).is_some_and(|id| id.trim() == "0");
    let may_sudo = || output(Command::new("sudo").args(["-n", "true"])).is_some();
    if find("apt-get").is_none() || !(is_root || may_sudo()) {
        return Err(
            format!("cannot install system packages here; run this, or its like:\n  {by_hand}").into()
        );
    }
    let apt = |arguments: &[&str]| {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        install(command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]).args(arguments))
    };
    // One unreachable source fails the update, although the packages may be in another.
    if let Err(error) = apt(&["update"]) {
        eprintln!("warning: {error}");
    }
    apt(&[&["install", "-y", "--no-install-recommends"], &missing[..]].concat()).map_err(|error| {
        format!("{error}; add a source that has these packages, and run:\n  {by_hand}").into()
    })
}

/// Adds the path to an error about it.
pub fn at<T>(path: &Path, result: std::io::Result<T>) -> Result<T> {
    result.map_err(|error| format!("{}: {error}", path.display()).into())
}
