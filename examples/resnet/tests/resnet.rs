//! The default model, from the hub, and its program.

use std::{io::Write, process::Command};

use image::{Rgb, RgbImage};
use kiln::{Backend, Session};
use kiln_resnet::{DEFAULT_MODEL, Recipe, Source};
use serde_json::{Value, json};

/// Every 50th logit of PyTorch 2.13 in `f64`, for [`board`].
const LOGITS: [f64; 20] = [
    -8.1241, -8.2523, -8.3152, -7.9368, -8.0475, -8.1273, -8.8737, -6.0307, -4.7583, -7.9024, -8.0843,
    -6.557, -3.7015, -3.777, -5.2459, -8.4068, -9.1579, -7.3161, -5.6578, -8.0971,
];

fn board() -> RgbImage {
    RgbImage::from_fn(224, 224, |x, y| {
        Rgb([x / 8, y / 8, 20].map(|tint| ((x / 28 + y / 28) % 2 * 200 + tint) as u8))
    })
}

fn program() -> Command {
    Command::new(env!("CARGO_BIN_EXE_kiln-resnet"))
}

fn config(architecture: &str) -> String {
    let recipe = json!({ "input_size": [3, 224, 224], "crop_pct": 1, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225] });
    json!({ "architecture": architecture, "pretrained_cfg": recipe }).to_string()
}

#[test]
fn every_backend_gives_pytorchs_logits() {
    let weights = match Source::open(DEFAULT_MODEL)
        .and_then(|source| Recipe::read(&source).and(source.find("model.safetensors")))
    {
        Ok(weights) => weights.unwrap(),
        Err(error) => {
            assert!(std::env::var_os("CI").is_none(), "{error:#}");
            return writeln!(std::io::stderr(), "\nNOT RUN: the test of {DEFAULT_MODEL}: {error:#}").unwrap();
        }
    };
    // With nothing to crop or resize, the pixels are PyTorch's too.
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("board.png");
    std::fs::copy(weights, folder.path().join("model.safetensors")).unwrap();
    std::fs::write(folder.path().join("config.json"), config("resnet18")).unwrap();
    board().save(&image).unwrap();
    for backend in Backend::ALL.iter().filter(|&&backend| Session::open(backend).is_ok()) {
        let output = program()
            .arg(&image)
            .arg("--model")
            .arg(folder.path())
            .args(["--json", "--backend", backend.name()])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!([0, 1, 2].map(|at| report["top"][at]["class"].as_u64()), [644, 701, 111].map(Some));
        for (at, want) in LOGITS.into_iter().enumerate() {
            let got = report["logits"][50 * at].as_f64().unwrap();
            assert!(
                (got - want).abs() < 2e-4,
                "on {}, logit {} is {got}, not {want}",
                backend.name(),
                50 * at
            );
        }
    }
}

#[test]
fn a_bad_image_or_another_architecture_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("cut.png");
    board().save(&image).unwrap();
    std::fs::write(&image, &std::fs::read(&image).unwrap()[..100]).unwrap();
    for (architecture, word) in [("resnet18", "cut.png"), ("resnet18d", "`resnet18d`")] {
        std::fs::write(folder.path().join("config.json"), config(architecture)).unwrap();
        let output = program().arg(&image).arg("--model").arg(folder.path()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(word), "{message}");
    }
}
