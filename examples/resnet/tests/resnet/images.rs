//! From a file to the model's input. The expected values are those of timm 1.0 with Pillow 12.

use std::{fs, io::Cursor};

use image::{DynamicImage, ImageEncoder, ImageFormat, codecs::jpeg::JpegEncoder, imageops};
use serde_json::{Value, json};

use crate::{Folder, checksum, pattern};

/// `pattern([40, 24])`, as Pillow saves it with `progressive=True` and 4:2:0 chroma.
const PROGRESSIVE: &[u8] = include_bytes!("progressive.jpg");

/// A model whose input is not normalized.
fn folder(side: u32, mut recipe: Value) -> Folder {
    recipe["input_size"] = json!([3, side, side]);
    (recipe["mean"], recipe["std"]) = (json!([0.485, 0.456, 0.406]), json!([1, 1, 1]));
    Folder::new(json!({ "pretrained_cfg": recipe }))
}

/// The bytes that the model of [`folder`] gets for this file.
fn input(folder: &Folder, file: &[u8]) -> Result<Vec<u8>, String> {
    fs::write(folder.image(), file).unwrap();
    let pixels = folder.recipe().unwrap().pixels(&folder.image()).map_err(|error| format!("{error:#}"))?;
    let means = [0.485, 0.456, 0.406].into_iter().cycle();
    Ok(pixels.into_iter().zip(means).map(|(pixel, mean)| ((pixel + mean) * 255.0).round() as u8).collect())
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[test]
fn every_filter_and_crop_mode_gives_timms_bytes() {
    for (size, crop_pct, crop_mode, interpolation, expected) in [
        ([75, 50], 0.875, "center", "nearest", 2896902912),
        ([75, 50], 0.875, "center", "box", 165098144),
        ([75, 50], 0.875, "center", "bilinear", 3258327885),
        ([75, 50], 0.875, "center", "hamming", 214396464),
        ([75, 50], 0.875, "center", "bicubic", 2028266575),
        ([75, 50], 0.875, "center", "lanczos", 4063274220),
        ([50, 77], 0.95, "center", "bicubic", 455869908),
        ([7, 5], 0.875, "center", "bicubic", 3853428800),
        ([40, 40], 1.15, "center", "bicubic", 3887960393),
        ([75, 50], 0.875, "squash", "bilinear", 2281853280),
        ([3, 400], 1.0, "squash", "bicubic", 4168006247),
        ([75, 50], 0.875, "border", "bicubic", 4239619521),
        ([29, 64], 1.0, "border", "bilinear", 3936812515),
    ] {
        let recipe = json!({ "crop_pct": crop_pct, "crop_mode": crop_mode, "interpolation": interpolation });
        let bytes = input(&folder(32, recipe.clone()), &encoded(pattern(size), ImageFormat::Png)).unwrap();
        assert_eq!(checksum(bytes), expected, "{size:?} {recipe}");
    }
}

#[test]
fn missing_settings_take_timms_defaults() {
    let folder = Folder::new(json!({}));
    let pixels = folder.recipe().unwrap().pixels(&folder.image()).unwrap();
    assert_eq!(pixels[(5 * 32 + 9) * 3..][..3], [-0.06293353, 1.7107843, 1.7859696]);
}

#[test]
fn a_setting_that_cannot_be_followed_is_named() {
    for (name, value) in [
        ("interpolation", json!("random")),
        ("crop_mode", json!("rrc")),
        ("crop_pct", json!(-1)),
        ("crop_pct", json!(1e-30)),
        ("input_size", json!([1, 32, 32])),
        ("std", json!([1, 0, 1])),
    ] {
        let error = Folder::new(json!({ "pretrained_cfg": { name: value } })).recipe().unwrap_err();
        assert!(format!("{error:#}").contains(&format!("`{name}`")), "{error:#}");
    }
}

#[test]
fn a_jpeg_gives_pillows_bytes() {
    assert_eq!(checksum(input(&folder(24, json!({ "crop_pct": 1 })), PROGRESSIVE).unwrap()), 3946835361);
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let folder = folder(8, json!({}));
    let [baseline, png] =
        [ImageFormat::Jpeg, ImageFormat::Png].map(|format| encoded(pattern([24, 16]), format));
    // The last bytes of a PNG file hold no pixel.
    for (file, end) in [(&baseline[..], 0), (PROGRESSIVE, 0), (&png, 12)] {
        input(&folder, file).unwrap();
        for len in 0..file.len() - end {
            assert!(input(&folder, &file[..len]).is_err(), "{len} of {} bytes pass", file.len());
        }
    }
    let closed_early = [&baseline[..baseline.len() - 100], b"\xff\xd9"].concat();
    assert!(input(&folder, &closed_early).unwrap_err().contains("cut short"));
    fs::write(folder.image(), &baseline[..baseline.len() - 100]).unwrap();
    folder.refuses("image.png as a JPEG or PNG image: it is cut short");
}

#[test]
fn padding_and_trailing_data_change_no_pixel() {
    let folder = folder(24, json!({}));
    for file in [&encoded(pattern([40, 24]), ImageFormat::Jpeg), PROGRESSIVE] {
        let (header, rest) = file.split_at(20);
        let expected = input(&folder, file).unwrap();
        for variant in [[header, &[0; 9], rest], [file, b"\0a video", &file[..300]]] {
            assert_eq!(input(&folder, &variant.concat()).unwrap(), expected);
        }
    }
}

#[test]
fn alpha_and_sixteen_bits_change_no_pixel() {
    let (folder, image) = (folder(32, json!({})), DynamicImage::from(pattern([75, 50])));
    let mut transparent = image.to_rgba8();
    transparent.pixels_mut().for_each(|pixel| pixel[3] = pixel[0]);
    let expected = input(&folder, &encoded(image.clone(), ImageFormat::Png)).unwrap();
    for variant in [DynamicImage::from(transparent), image.to_rgb16().into()] {
        assert_eq!(input(&folder, &encoded(variant, ImageFormat::Png)).unwrap(), expected);
    }
}

#[test]
fn a_photo_is_turned_as_its_exif_says() {
    let (folder, mut file) = (folder(24, json!({ "crop_pct": 1 })), Vec::new());
    let mut encoder = JpegEncoder::new(&mut file);
    // One entry: the orientation is 6.
    encoder
        .set_exif_metadata(b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".into())
        .unwrap();
    encoder.encode_image(&pattern([24, 24])).unwrap();
    let unturned = input(&folder, &encoded(pattern([24, 24]), ImageFormat::Jpeg)).unwrap();
    let turned = imageops::rotate90(&image::RgbImage::from_raw(24, 24, unturned).unwrap());
    assert_eq!(input(&folder, &file).unwrap(), turned.into_raw());
}

#[test]
fn a_header_that_states_a_huge_image_is_refused() {
    let mut file = PROGRESSIVE.to_vec();
    let frame = file.windows(2).position(|marker| marker == b"\xff\xc2").unwrap();
    file[frame + 5..][..4].fill(0xf0);
    assert!(input(&folder(8, json!({})), &file).unwrap_err().contains("past the limit of 512 MiB"));
}
