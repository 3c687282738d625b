//! `check-install`: kiln as a stranger gets it, in new projects with no lock file.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    cargo::cargo,
    lavapipe, llvm,
    system::{Result, at, output, root, run, spell},
};

/// Each adapter, and something that its example prints only if kiln has run it.
const ADAPTERS: [(&str, &str); 2] = [("burn", "2 x attention"), ("candle", "rms_norm_backward")];

/// A folder outside the checkout, where projects share their builds.
struct Scratch(PathBuf);

pub fn check(options: &[OsString]) -> Result<()> {
    if let Some(unknown) =
        options.iter().find(|option| !["kiln", "burn", "candle"].iter().any(|part| option == part))
    {
        return Err(format!("check-install takes kiln, burn and candle, not {unknown:?}").into());
    }
    let changes = output(Command::new("git").current_dir(root()).args(["status", "--porcelain"]));
    if !changes.ok_or("check-install needs git, and a checkout made with it")?.is_empty() {
        eprintln!("warning: the projects that use git see only what is committed");
    }
    llvm::ensure()?;
    let (scratch, url) = (Scratch::new()?, format!("file://{}", root().display()));
    let is_wanted = |part: &str| options.is_empty() || options.iter().any(|option| option == part);
    if is_wanted("kiln") {
        check_library(&scratch, &url)?;
    }
    let mut adapters = ADAPTERS.into_iter().filter(|(name, _)| is_wanted(name));
    adapters.try_for_each(|(name, wanted)| check_adapter(&scratch, &url, name, wanted))
}

/// Builds the program of an adapter's page in the manual, with the dependencies that the page gives.
fn check_adapter(scratch: &Scratch, url: &str, name: &str, wanted: &str) -> Result<()> {
    let (path, project) = (root().join(format!("docs/{name}.md")), format!("on-{name}"));
    let page = at(&path, fs::read_to_string(&path))?;
    let dependencies =
        first_block(&page, "toml").replace("[dependencies]\n", "").replace("URL-OF-THIS-REPOSITORY", url);
    run(scratch.cargo("build").current_dir(scratch.project(
        &project,
        &dependencies,
        &first_example(&page)?,
    )?))?;
    expect(&read(&mut scratch.program(&format!("target/debug/{project}")))?, wanted)?;
    eprintln!("check-install: the manual's example for {name} runs on kiln");
    Ok(())
}

fn check_library(scratch: &Scratch, url: &str) -> Result<()> {
    let (vulkan, readme) = (lavapipe::ensure()?, root().join("README.md"));
    let program = first_example(&at(&readme, fs::read_to_string(&readme))?)?;
    let sources = [
        ("git", format!("git = {url:?}"), String::new()),
        ("archives", format!("version = \"{}\"", env!("CARGO_PKG_VERSION")), scratch.unpack_archives()?),
    ];
    for backend in ["cpu", "wgpu"] {
        for (name, source, patches) in &sources {
            let dependency =
                format!("kiln = {{ {source}, default-features = false, features = [\"{backend}\"] }}");
            let project = scratch.project(
                &format!("{name}-{backend}"),
                &format!("{dependency}\n{patches}"),
                &program,
            )?;
            run(scratch.cargo("build").current_dir(&project))?;
            let packages = read(scratch.cargo("tree").current_dir(&project))?;
            if packages.contains("llvm-sys v") != (backend == "cpu") {
                return Err(
                    format!("only `cpu` must need LLVM, but `{backend}` builds these:\n{packages}").into()
                );
            }
            let printed =
                read(scratch.program(&format!("target/debug/{name}-{backend}")).envs(vulkan.clone()))?;
            expect(&printed, "[[14, 32],\n [32, 77]]")?;
            eprintln!("check-install: the README's example runs from {name}, with `{backend}` alone");
        }
    }
    let mut install = scratch.cargo("install");
    run(install.args(["--debug", "--git", url, "kiln-llama", "--root"]).arg(&scratch.0))?;
    let prompt = ["--prompt", "What is the capital of France?", "--tokens", "16"];
    expect(&read(scratch.program("bin/kiln-llama").args(prompt))?, "Paris")?;
    eprintln!("check-install: `cargo install` gives a kiln-llama that generates text");
    Ok(())
}

/// The first block of `language` in `page`.
fn first_block(page: &str, language: &str) -> String {
    let opening = format!("```{language}");
    let lines = page.lines().skip_while(|line| *line != opening).skip(1).take_while(|line| *line != "```");
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// The first block of Rust in `page`.
fn first_example(page: &str) -> Result<String> {
    let program = first_block(page, "rust");
    if program.contains("fn main") {
        Ok(program)
    } else {
        Err("the page's first example is no program".into())
    }
}

fn read(command: &mut Command) -> Result<String> {
    output(command.stderr(std::io::stderr())).ok_or_else(|| format!("`{}` failed", spell(command)).into())
}

fn expect(printed: &str, wanted: &str) -> Result<()> {
    if printed.contains(wanted) {
        Ok(())
    } else {
        Err(format!("it printed {printed:?}, with no {wanted:?}").into())
    }
}

impl Scratch {
    fn new() -> Result<Self> {
        let folder = env::temp_dir().join(format!("kiln-install-{}", std::process::id()));
        at(&folder, fs::create_dir(&folder)).map(|()| Self(folder))
    }

    /// Builds are not optimized, to be quick.
    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo(subcommand);
        command.current_dir(&self.0).env("CARGO_TARGET_DIR", self.0.join("target"));
        command.envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")]);
        command.env("CARGO_INCREMENTAL", "0");
        command
    }

    fn program(&self, path: &str) -> Command {
        let mut command = Command::new(self.0.join(path));
        command.env("KILN_CACHE_DIR", self.0.join("tuning")).env_remove("KILN_BACKEND");
        command
    }

    /// Packages the workspace, and gives the table that puts those archives in the place of a registry's.
    fn unpack_archives(&self) -> Result<String> {
        run(self.cargo("package").current_dir(root()).args(["--workspace", "--no-verify", "--allow-dirty"]))?;
        let (archives, mut patches) = (self.0.join("target/package"), String::from("[patch.crates-io]\n"));
        let crates = root().join("crates");
        for entry in at(&crates, fs::read_dir(&crates))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let stem = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
            run(Command::new("tar")
                .current_dir(&self.0)
                .arg("-xf")
                .arg(archives.join(format!("{stem}.crate"))))?;
            check_package(&self.0.join(&stem))?;
            patches += &format!("{name} = {{ path = \"../{stem}\" }}\n");
        }
        Ok(patches)
    }

    fn project(&self, name: &str, dependencies: &str, program: &str) -> Result<PathBuf> {
        let folder = self.0.join(name);
        let manifest =
            format!("[package]\nname = \"{name}\"\nedition = \"2024\"\n\n[dependencies]\n{dependencies}");
        at(&folder, fs::create_dir_all(folder.join("src")))?;
        at(&folder, fs::write(folder.join("Cargo.toml"), manifest))?;
        at(&folder, fs::write(folder.join("src/main.rs"), program)).map(|()| folder)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Checks that an unpacked archive has its metadata and its licences.
fn check_package(folder: &Path) -> Result<()> {
    let text = |file: &str| at(&folder.join(file), fs::read_to_string(folder.join(file)));
    let manifest = text("Cargo.toml")?;
    for key in ["description", "license", "rust-version", "readme", "keywords", "categories"] {
        if !manifest.lines().any(|line| line.starts_with(&format!("{key} = "))) {
            return Err(format!("{} has no `{key}`", folder.display()).into());
        }
    }
    expect(&text("LICENSE-MIT")?, "Permission is hereby granted")?;
    expect(&text("LICENSE-APACHE")?, "Apache License")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_readmes_first_example_is_the_one_that_the_crate_tests() {
        let read = |file: &str| fs::read_to_string(root().join(file)).unwrap();
        let (example, docs) = (first_example(&read("README.md")).unwrap(), read("crates/kiln/src/lib.rs"));
        assert!(
            example.lines().all(|line| docs.contains(&format!("//! {line}").trim_end().to_string())),
            "{example}"
        );
        assert!(first_example("```rust\nlet x = 1;\n```").is_err());
    }
}
