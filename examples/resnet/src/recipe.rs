//! From an image file to a model's input.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, imageops::FilterType};
use kiln_hub::Source;
use serde::Deserialize;

const CONFIG: &str = "config.json";

/// The models that have the plain layers which [`Model`](crate::Model) runs.
const ARCHITECTURES: [&str; 5] = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"];

/// The longest side of a model's input.
const MAX_SIDE: u32 = 2048;

#[derive(Deserialize)]
struct Config {
    architecture: String,
    pretrained_cfg: Recipe,
}

/// How a model wants its images.
#[derive(Clone, Debug, Deserialize)]
pub struct Recipe {
    input_size: [u32; 3],
    crop_pct: f32,
    mean: [f32; 3],
    std: [f32; 3],
}

impl Recipe {
    /// That of the model in `source`, if this example can run it.
    pub fn read(source: &Source) -> Result<Self> {
        let Config { architecture, pretrained_cfg: recipe } =
            source.json(CONFIG)?.with_context(|| source.lacks(CONFIG))?;
        ensure!(
            ARCHITECTURES.contains(&&*architecture),
            "the model is a `{architecture}`, but must be one of {}",
            ARCHITECTURES.join(", ")
        );
        let size @ [channels, height, width] = recipe.input_size;
        ensure!(
            channels == 3 && height == width && (1..=MAX_SIDE).contains(&width),
            "`input_size` is {size:?}, but must be 3 channels of a square of up to {MAX_SIDE}"
        );
        ensure!(
            recipe.crop_pct > 0.0 && recipe.crop_pct <= 1.0,
            "`crop_pct` is {}, but must be above 0 and at most 1",
            recipe.crop_pct
        );
        Ok(recipe)
    }

    /// The shape of one input: [1, height, width, channels].
    pub fn shape(&self) -> [usize; 4] {
        [1, self.input_size[1] as usize, self.input_size[2] as usize, 3]
    }

    /// The middle of a JPEG or PNG file, upright, resized and normalized. One that needs over 512 MiB is refused.
    pub fn pixels(&self, path: &Path) -> Result<Vec<f32>> {
        let decode = || -> Result<DynamicImage> {
            let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
            Limits::default().reserve(decoder.total_bytes())?;
            let (orientation, mut image) = (decoder.orientation()?, DynamicImage::from_decoder(decoder)?);
            image.apply_orientation(orientation);
            Ok(image)
        };
        let image =
            decode().with_context(|| format!("cannot read {} as a JPEG or PNG image", path.display()))?;
        let (side, crop) =
            (self.input_size[1], (image.width().min(image.height()) as f32 * self.crop_pct).ceil() as u32);
        let middle = image.crop_imm(
            image.width().saturating_sub(crop) / 2,
            image.height().saturating_sub(crop) / 2,
            crop,
            crop,
        );
        let bytes = middle.resize_exact(side, side, FilterType::CatmullRom).into_rgb8().into_raw();
        Ok(bytes
            .into_iter()
            .enumerate()
            .map(|(at, byte)| (f32::from(byte) / 255.0 - self.mean[at % 3]) / self.std[at % 3])
            .collect())
    }
}
