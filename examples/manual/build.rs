//! Turns the Rust blocks of each page of the manual into a file, for `src/lib.rs` to include.
//!
//! A block with a `main` is a program, which the tests run. One that follows `<!-- in a kernel -->` is the body of a
//! kernel, and one that follows `<!-- from PATH -->` must be an excerpt of that file.

use std::{
    env, fs,
    io::Result,
    path::{Path, PathBuf},
};

fn main() -> Result<()> {
    let (root, out) = (Path::new("../.."), PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")));
    let mut pages =
        fs::read_dir(root.join("docs"))?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    pages.push(root.join("README.md"));
    println!("cargo::rerun-if-changed=../../docs\ncargo::rerun-if-changed=../../README.md");
    let (mut index, mut items) = (String::new(), String::new());
    for page in pages.iter().filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('-', "_");
        let (text, mut statements) = (fs::read_to_string(page)?, String::new());
        for (at, opening) in text.match_indices("```rust\n") {
            let block = text[at + opening.len()..].split("```").next().unwrap_or_default();
            let lead = text[..at].trim_end().lines().last().unwrap_or_default();
            if let Some(path) = lead.strip_prefix("<!-- from ").and_then(|rest| rest.strip_suffix(" -->")) {
                println!("cargo::rerun-if-changed=../../{path}");
                assert!(fs::read_to_string(root.join(path))?.contains(block), "{path} lacks {block}");
            } else if block.contains("fn main(") {
                let feature = if ["burn", "candle"].contains(&&*name) { "feature = \"burn\"" } else { "" };
                index += &format!(
                    "#[cfg(all(test, {feature}))] mod {name}_{at} {{ {block} #[test] fn runs() {{ main().unwrap() }} }}\n"
                );
            } else if lead == "<!-- in a kernel -->" {
                let arguments =
                    "map: &TileMap<E>, batch: usize, row: usize, col: usize, #[comptime] team: Team";
                statements += &format!("{{ #[cube] fn kernel<E: Numeric>({arguments}) {{ {block} }} }}\n");
            } else if block.contains("#[cube(launch") {
                // Its launcher is a module, which sees no type that a function declares.
                let (declared, run) = block.split_at(block.find("\nlet ").unwrap_or(block.len()));
                items += declared;
                statements += &format!("{{ {run} }}\n");
            } else {
                statements += &format!("{{ {block} }}\n");
            }
        }
        if !statements.is_empty() {
            fs::write(out.join(format!("{name}.rs")), format!("{{ {statements} }}"))?;
            // A page that `src/lib.rs` does not know is an error.
            index += &format!("use {name} as _;\n");
        }
    }
    // One block builds this in.
    fs::write(out.join("tuning.json"), "")?;
    fs::write(out.join("items.rs"), items)?;
    fs::write(out.join("index.rs"), index)
}
