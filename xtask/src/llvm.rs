//! The LLVM that CubeCL's CPU and CUDA backends link.
//!
//! CubeCL's build downloads its own from GitHub. Where GitHub is out of reach, a small folder in the
//! place of that download points it at the system's LLVM.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::system::{Result, at, find, install_debian, output, root, user_folder};

/// The system's LLVM that is known to work with CubeCL, and what linking it statically takes.
const CONFIG: &str = "llvm-config-22";
const PACKAGES: &[&str] =
    &["llvm-22-dev", "libpolly-22-dev", "libzstd-dev", "libz3-dev", "libxml2-dev", "zlib1g-dev"];
const SYSTEM_LIBS: &str = "-lrt -ldl -lm -lz3 -lz -lzstd -lxml2";

/// The file that tells CubeCL's build that an install is complete.
const COMPLETE: &str = ".tracel-llvm-installed";
/// The file that tells a link to the system's LLVM from a real install.
const OURS: &str = ".kiln-system-llvm";

/// Makes sure that CubeCL's build will find or fetch an LLVM.
pub fn ensure() -> Result<()> {
    // Elsewhere there is no system LLVM to fall back on, so CubeCL is left to itself.
    if !cfg!(target_os = "linux") {
        return Ok(());
    }
    let version = bundler_version()?;
    let folder = folder(&version)?;
    if folder.join(OURS).exists() {
        // The user's folders can outlive the system's packages.
        return if find(CONFIG).is_some() { Ok(()) } else { install_debian(PACKAGES) };
    }
    if folder.join(COMPLETE).exists() {
        return Ok(());
    }
    if can_download(&version) {
        eprintln!("setup: CubeCL's build will download its LLVM into {}", folder.display());
        return Ok(());
    }
    eprintln!("setup: CubeCL's own LLVM cannot be downloaded here, so the system's will be used");
    if find("dpkg-query").is_some() || find(CONFIG).is_none() {
        install_debian(PACKAGES)?;
    }
    link(&folder)?;
    eprintln!("setup: {} points at {CONFIG}; undo with `cargo xtask setup --undo-llvm`", folder.display());
    Ok(())
}

/// Removes the link to the system's LLVM.
pub fn undo() -> Result<()> {
    let folder = folder(&bundler_version()?)?;
    match unlink(&folder)? {
        true => eprintln!("setup: removed {}; the system's packages stay installed", folder.display()),
        false => eprintln!("setup: {} is no link of kiln's, so nothing was removed", folder.display()),
    }
    Ok(())
}

fn bundler_version() -> Result<String> {
    let path = root().join("Cargo.lock");
    let lock = at(&path, fs::read_to_string(&path))?;
    let mut entry = lock.lines().skip_while(|line| *line != r#"name = "tracel-llvm-bundler""#);
    let version = entry.nth(1).and_then(|line| line.split('"').nth(1));
    Ok(version.ok_or("Cargo.lock does not list tracel-llvm-bundler")?.to_string())
}

fn folder(version: &str) -> Result<PathBuf> {
    Ok(user_folder("XDG_DATA_HOME", ".local/share")?.join(format!("tracel/tracel-llvm-{version}")))
}

/// Whether the first file of CubeCL's download answers. With no curl to ask, CubeCL is left to try.
fn can_download(version: &str) -> bool {
    let machine = if cfg!(target_arch = "aarch64") { "AArch64" } else { "x64" };
    let releases = "https://github.com/tracel-ai/tracel-llvm/releases/download";
    let url = format!("{releases}/v{version}/linux-{machine}.checksums.json");
    let mut curl = Command::new("curl");
    find("curl").is_none() || output(curl.args(["--fail", "--location", "--max-time", "15", &url])).is_some()
}

/// Makes `folder`, which must not exist, pass for an install. It appears whole or not at all.
fn link(folder: &Path) -> Result<()> {
    if folder.symlink_metadata().is_ok() {
        return Err(
            format!("{} holds an unfinished LLVM; move it away and try again", folder.display()).into()
        );
    }
    let staged = folder.with_file_name(format!(".kiln-{}", std::process::id()));
    let script = staged.join("bin/llvm-config");
    // Debian's answer to --system-libs has paths in it, which CubeCL's build misreads.
    let text = format!(
        "#!/bin/sh\ncase \" $* \" in\n*\" --system-libs \"*) echo {SYSTEM_LIBS:?} ;;\n*) exec {CONFIG} \"$@\" ;;\nesac\n"
    );
    let write = || {
        fs::create_dir_all(staged.join("bin"))?;
        fs::write(&script, text)?;
        #[cfg(unix)]
        fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        fs::write(staged.join(OURS), "Made by `cargo xtask setup`; `--undo-llvm` removes it.\n")?;
        fs::write(staged.join(COMPLETE), "")?;
        fs::rename(&staged, folder)
    };
    at(folder, write())
}

/// Removes `folder` if [`link`] made it, and says whether it did.
fn unlink(folder: &Path) -> Result<bool> {
    let ours = folder.join(OURS).exists();
    if ours {
        at(folder, fs::remove_dir_all(folder))?;
    }
    Ok(ours)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_link_answers_for_the_system_libraries_and_can_be_undone() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("tracel/llvm");
        link(&folder).unwrap();
        assert!(folder.join(COMPLETE).exists());
        let mut config = Command::new(folder.join("bin/llvm-config"));
        assert_eq!(output(config.args(["--link-static", "--system-libs"])).unwrap().trim(), SYSTEM_LIBS);
        assert!(unlink(&folder).unwrap());
        assert_eq!(fs::read_dir(home.path().join("tracel")).unwrap().count(), 0);
    }

    #[test]
    fn another_install_is_neither_overwritten_nor_removed() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("libLLVM.a");
        fs::write(&file, "theirs").unwrap();
        assert!(link(folder.path()).unwrap_err().to_string().contains("move it away"));
        assert!(!unlink(folder.path()).unwrap());
        assert_eq!(fs::read_to_string(file).unwrap(), "theirs");
    }
}
