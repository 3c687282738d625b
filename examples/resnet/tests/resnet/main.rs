//! The model and its program. They are one binary, because each links LLVM.

mod images;
mod pretrained;
mod weights;

use std::{fs, path::PathBuf, process::Command};

use image::{Rgb, RgbImage};
use kiln_resnet::{Recipe, Source};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A model's folder, which also holds an image.
struct Folder(TempDir);

impl Folder {
    /// That of a ResNet-18 for 32 by 32 pixels, but for these `fields` of `config.json`.
    fn new(fields: Value) -> Self {
        let mut config =
            json!({ "architecture": "resnet18", "pretrained_cfg": { "input_size": [3, 32, 32] } });
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("config.json"), config.to_string()).unwrap();
        pattern([75, 50]).save(folder.image()).unwrap();
        folder
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn image(&self) -> PathBuf {
        self.path("image.png")
    }

    fn recipe(&self) -> anyhow::Result<Recipe> {
        Recipe::read(&Source::open(self.0.path().to_str().unwrap())?)
    }

    fn program(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kiln-resnet"));
        command.arg(self.image()).arg("--model").arg(self.0.path());
        command
    }

    /// The JSON of a run that must succeed.
    #[track_caller]
    fn report(&self, backend: &str) -> Value {
        let output = self.program().args(["--json", "--backend", backend]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Requires a run to fail in good order, with a message that holds `words`.
    #[track_caller]
    fn refuses(&self, words: &str) {
        let output = self.program().output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{message}");
        assert!(message.contains(words), "`{message}` lacks `{words}`");
    }
}

/// Ramps and hard edges, on which no two filters agree.
fn pattern([width, height]: [u32; 2]) -> RgbImage {
    let pixel = |x: u32, y: u32| [x * x * 3 + y * 7, x * 5 + y * y, (x / 3 + y / 5) % 2 * 255];
    RgbImage::from_fn(width, height, |x, y| Rgb(pixel(x, y).map(|sample| sample as u8)))
}

fn checksum(bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes.into_iter().fold(0, |sum: u32, byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
}
