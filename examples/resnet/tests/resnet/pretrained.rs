//! The default model, from the hub.

use std::{fs, io::Write, path::PathBuf};

use image::{Rgb, RgbImage};
use kiln::{Backend, Session};
use kiln_resnet::{DEFAULT_MODEL, Source};
use serde_json::json;

use crate::Folder;

/// Every 50th logit of timm in `f64`, for a [`board`] of 224 by 224 that is neither resized nor cropped.
const UNTOUCHED: [f64; 20] = [
    -8.1241, -8.2523, -8.3152, -7.9368, -8.0475, -8.1273, -8.8737, -6.0307, -4.7583, -7.9024, -8.0843,
    -6.557, -3.7015, -3.777, -5.2459, -8.4068, -9.1579, -7.3161, -5.6578, -8.0971,
];

/// The same for one of 500 by 375, with the model's own `crop_pct`.
const RESIZED: [f64; 20] = [
    -7.7278, -7.1904, -8.8239, -7.846, -10.1622, -10.2413, -8.3554, -8.6444, -7.546, -8.7373, -9.8834, -8.6,
    -6.0645, -4.9621, -6.3932, -4.6882, -10.4925, -6.861, -9.1858, -8.1396,
];

fn board([width, height]: [u32; 2]) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb([x / 8, y / 8, 20].map(|tint| ((x / 28 + y / 28) % 2 * 200 + tint) as u8))
    })
}

fn download() -> anyhow::Result<Option<PathBuf>> {
    let source = Source::open(DEFAULT_MODEL)?;
    source.find("config.json").and(source.find("model.safetensors"))
}

#[test]
fn every_backend_gives_timms_logits() {
    let weights = match download() {
        Ok(weights) => weights.unwrap(),
        Err(error) => {
            assert!(std::env::var_os("CI").is_none(), "{error:#}");
            return writeln!(std::io::stderr(), "\nNOT RUN: the test of {DEFAULT_MODEL}: {error:#}").unwrap();
        }
    };
    for (size, crop_pct, top, logits) in
        [([224, 224], 1.0, [644, 701, 111], UNTOUCHED), ([500, 375], 0.95, [794, 443, 591], RESIZED)]
    {
        let folder = Folder::new(json!({ "pretrained_cfg": { "crop_pct": crop_pct } }));
        fs::copy(&weights, folder.path("model.safetensors")).unwrap();
        board(size).save(folder.image()).unwrap();
        for backend in Backend::ALL.iter().filter(|&&backend| Session::open(backend).is_ok()) {
            let report = folder.report(backend.name());
            assert_eq!([0, 1, 2].map(|at| report["top"][at]["class"].as_u64()), top.map(Some));
            for (class, want) in (0..).step_by(50).zip(logits) {
                let got = report["logits"][class].as_f64().unwrap();
                assert!(
                    (got - want).abs() < 2e-4,
                    "on {}, logit {class} is {got}, not {want}",
                    backend.name()
                );
            }
        }
    }
}
