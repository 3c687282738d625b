//! From an image file to a model's input, as timm's evaluation transform does it: resize, crop the center, normalize.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::{Rgb, RgbImage, imageops};
use kiln_hub::Source;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    config::Config,
    decode,
    resize::{Axis, Interpolation, resize},
};

/// The longest side of a model's input.
const MAX_SIDE: u32 = 2048;

/// The longest side of an image, before and after it is resized.
const MAX_IMAGE_SIDE: u32 = 1 << 24;

/// timm's `crop_mode`: which sides of the image are resized to `input_size / crop_pct`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CropMode {
    /// The shorter.
    Center,
    /// Both.
    Squash,
    /// The longer. The rest is padded with the mean color.
    Border,
}

/// How a model wants its images.
#[derive(Clone, Debug)]
pub struct Recipe {
    side: u32,
    /// `side` over `crop_pct`.
    scaled_side: u32,
    crop_mode: CropMode,
    interpolation: Interpolation,
    mean: [f64; 3],
    std: [f64; 3],
}

impl Recipe {
    /// That of the model in `source`, if this example can run it.
    pub fn read(source: &Source) -> Result<Self> {
        let fields = &Config::read(source)?.pretrained_cfg;
        let size @ [channels, height, side] = field(fields, "input_size", [3, 224, 224])?;
        ensure!(
            channels == 3 && height == side && (1..=MAX_SIDE).contains(&side),
            "`input_size` is {size:?}, but must be 3 channels of a square of up to {MAX_SIDE}"
        );
        let crop_pct: f64 = field(fields, "crop_pct", 0.875)?;
        let scaled_side = (f64::from(side) / crop_pct) as u32;
        ensure!(
            (1..=MAX_IMAGE_SIDE).contains(&scaled_side),
            "`crop_pct` is {crop_pct}, but must scale an image to between 1 and {MAX_IMAGE_SIDE} pixels"
        );
        let recipe = Self {
            side,
            scaled_side,
            crop_mode: field(fields, "crop_mode", CropMode::Center)?,
            interpolation: field(fields, "interpolation", Interpolation::Bicubic)?,
            mean: field(fields, "mean", [0.485, 0.456, 0.406])?,
            std: field(fields, "std", [0.229, 0.224, 0.225])?,
        };
        ensure!(
            (0..3).all(|channel| [0, 255].iter().all(|&byte| recipe.normalize(byte, channel).is_finite())),
            "a `mean` of {:?} and a `std` of {:?} give pixels that are not finite",
            recipe.mean,
            recipe.std
        );
        Ok(recipe)
    }

    /// The shape of one input: [1, height, width, channels].
    pub fn shape(&self) -> [usize; 4] {
        [1, self.side as usize, self.side as usize, 3]
    }

    /// A JPEG or PNG file, upright, resized, cropped and normalized. One that needs over 512 MiB is refused.
    pub fn pixels(&self, path: &Path) -> Result<Vec<f32>> {
        let image = decode::open(path)
            .with_context(|| format!("cannot read {} as a JPEG or PNG image", path.display()))?;
        let size @ [width, height] = [image.width(), image.height()];
        let resized @ [new_width, new_height] = self.resized(size);
        ensure!(
            size.iter().chain(&resized).all(|len| (1..=MAX_IMAGE_SIDE).contains(len)),
            "{} has {width} by {height} pixels and would be resized to {new_width} by {new_height}, \
             but each side must be from 1 to {MAX_IMAGE_SIDE}",
            path.display()
        );
        let window = resize(&image, &resized.map(|len| self.center_crop(len)), self.interpolation);
        let mut input = RgbImage::from_pixel(self.side, self.side, self.padding());
        let [left, top] = [window.width(), window.height()].map(|len| i64::from((self.side - len) / 2));
        imageops::replace(&mut input, &window, left, top);
        Ok(input.iter().enumerate().map(|(at, &byte)| self.normalize(byte, at % 3)).collect())
    }

    /// The width and height that an image is resized to. The roundings are those of torchvision and timm.
    fn resized(&self, size: [u32; 2]) -> [u32; 2] {
        let (size @ [width, height], target) = (size.map(f64::from), f64::from(self.scaled_side));
        size.map(|len| match self.crop_mode {
            CropMode::Center => (target * len / width.min(height)) as u32,
            CropMode::Squash => self.scaled_side,
            CropMode::Border => (len / (width.max(height) / target)).round_ties_even() as u32,
        })
    }

    fn center_crop(&self, len: u32) -> Axis {
        let start = (f64::from(len.saturating_sub(self.side)) / 2.0).round_ties_even() as u32;
        Axis { len, window: start..start + len.min(self.side) }
    }

    /// The color around a resized image that is smaller than the input.
    fn padding(&self) -> Rgb<u8> {
        match self.crop_mode {
            CropMode::Border => Rgb(self.mean.map(|mean| (255.0 * mean).round_ties_even() as u8)),
            CropMode::Center | CropMode::Squash => Rgb([0; 3]),
        }
    }

    fn normalize(&self, byte: u8, channel: usize) -> f32 {
        (f32::from(byte) / 255.0 - self.mean[channel] as f32) / self.std[channel] as f32
    }
}

/// A field of `pretrained_cfg`, or timm's `default` if it is missing or null.
fn field<T: DeserializeOwned>(fields: &Map<String, Value>, name: &str, default: T) -> Result<T> {
    match fields.get(name) {
        None | Some(Value::Null) => Ok(default),
        Some(value) => T::deserialize(value).with_context(|| format!("`{name}` cannot be {value}")),
    }
}
