//! `new-op`: a crate for a new operator. It is a renamed copy of the shortest of `examples/tile-ops`, which CI tests.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::system::{Result, at, root};

const MANIFEST: &str = include_str!("../../examples/tile-ops/Cargo.toml");
const SOURCE: &str = include_str!("../../examples/tile-ops/src/norm.rs");

/// The packages and the types that the new crate uses, and so cannot be called after.
fn is_taken(package: &str, type_name: &str) -> bool {
    let words = SOURCE.split(|c: char| !c.is_ascii_alphanumeric());
    words.chain(["Self", "Block"]).any(|word| word == type_name)
        || ["cubecl", "kiln", "xtask", "std", "core", "alloc", "test"].contains(&package)
        || package.starts_with("kiln-")
}

pub fn new_op(options: &[OsString]) -> Result<()> {
    let (name, parent) = match options {
        [name] => (name, None),
        [name, option, parent] if option == "--in" => (name, Some(Path::new(parent))),
        _ => return Err("usage: cargo xtask new-op NAME [--in FOLDER]".into()),
    };
    let folder = create(&name.to_string_lossy(), parent)?;
    let test = match parent {
        None => "cargo xtask test --lib every_variant".into(),
        Some(_) => format!("cargo test --manifest-path {}", folder.join("Cargo.toml").display()),
    };
    println!("Created {}. Its kernel is in src/lib.rs; test it with\n  {test}", folder.display());
    Ok(())
}

/// Makes the crate in `parent`, or else among the workspace's examples, and gives its folder.
fn create(name: &str, parent: Option<&Path>) -> Result<PathBuf> {
    let words: Vec<_> = name.split(['-', '_']).collect();
    let plain =
        |word: &&str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    if !(words.iter().all(plain) && name.starts_with(|c: char| c.is_ascii_lowercase())) {
        return Err(
            format!("`{name}` must be lower-case words joined by `-` or `_`, such as `layer-scale`").into()
        );
    }
    let package = words.join("-");
    let type_name: String = words.iter().map(|word| word[..1].to_uppercase() + &word[1..]).collect();
    if is_taken(&package, &type_name) {
        return Err(format!("`{name}` clashes with a name that the new crate uses; choose another").into());
    }

    let examples = root().join("examples");
    let parent = parent.filter(|parent| parent.canonicalize().ok() != examples.canonicalize().ok());
    let mut manifest = MANIFEST.replace("tile-ops", &package).replace("Operators in", "An operator in");
    if parent.is_some() {
        let crates = root().join("crates").display().to_string().replace('\\', "/").replace('"', "\\\"");
        manifest = manifest.replace("../../crates", &crates);
        // Kernels are compiled by CubeCL's code at run time, which crawls if that is not optimized.
        manifest += "\n[profile.dev.package.\"*\"]\nopt-level = 2\ndebug = false\n\n[workspace]\n";
    }
    let source = SOURCE.replace("TileNorm", &type_name).replace("tile_norm", &words.join("_"));

    let parent = parent.map_or(examples, Path::to_path_buf);
    let folder = parent.join(&package);
    at(&parent, fs::create_dir_all(&parent))?;
    at(&folder, fs::create_dir(&folder).and_then(|()| fs::create_dir(folder.join("src"))))?;
    at(&folder, fs::write(folder.join("Cargo.toml"), manifest))?;
    at(&folder, fs::write(folder.join("src/lib.rs"), source))?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_crate_is_renamed_throughout_and_never_overwritten() {
        let temporary = tempfile::tempdir().unwrap();
        let parent = temporary.path().join("new");
        let folder = create("layer_scale2", Some(&parent)).unwrap();
        let read = |file| fs::read_to_string(folder.join(file)).unwrap();
        let (manifest, source) = (read("Cargo.toml"), read("src/lib.rs"));
        assert!(manifest.contains("name = \"layer-scale2\"") && !manifest.contains("../"), "{manifest}");
        assert!(source.contains("tests!(LayerScale2)") && source.contains("\"layer_scale2\""));
        assert!(
            ["tile-ops", "TileNorm", "tile_norm"]
                .iter()
                .all(|old| !manifest.contains(old) && !source.contains(old))
        );

        fs::write(folder.join("src/lib.rs"), "mine").unwrap();
        assert!(create("layer-scale2", Some(&parent)).unwrap_err().to_string().contains("exists"));
        assert_eq!(read("src/lib.rs"), "mine");
        for name in ["", "Big", "2x", "a--b", "../up", "é", "tensor", "self", "kiln-nn"] {
            assert!(create(name, Some(&parent)).unwrap_err().to_string().contains(&format!("`{name}`")));
        }
    }
}
