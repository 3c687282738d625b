//! From a JPEG or PNG file to upright RGB pixels.

use std::{
    fs::File,
    io::{Cursor, Read},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use image::{
    DynamicImage, ImageDecoder, ImageFormat, Limits, RgbImage, codecs::png::PngDecoder, metadata::Orientation,
};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions},
};

/// The size of the largest file, and of the largest decoded image.
const MAX_BYTES: u64 = 512 << 20;

/// The image at `path`, whatever the file's extension, turned as its EXIF orientation says.
pub(crate) fn open(path: &Path) -> Result<RgbImage> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "the file is past the limit of {} MiB", MAX_BYTES >> 20);
    let (image, orientation) = match image::guess_format(&bytes) {
        Ok(ImageFormat::Jpeg) => jpeg(&bytes)?,
        Ok(ImageFormat::Png) => png(&bytes)?,
        Ok(other) => bail!("it is {}", other.to_mime_type()),
        Err(_) if bytes.is_empty() => bail!("it is empty"),
        Err(_) => bail!("it starts as neither does"),
    };
    let mut image = DynamicImage::from(image);
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The decoder of `image` cannot be made strict, and fills what a file lacks with grey.
fn jpeg(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    const DAMAGED: &str = "it is cut short or damaged";
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    // Some cameras pad their headers, which harms no pixel. So only the scans are read strictly.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().context(DAMAGED)?;
    let info = decoder.info().context(DAMAGED)?;
    let (width, height) = (info.width.into(), info.height.into());
    check_size(width, height, 3)?;
    decoder.set_options(options.set_strict_mode(true));
    let image = RgbImage::from_raw(width, height, decoder.decode().context(DAMAGED)?).context(DAMAGED)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((image, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// As in Pillow, alpha is dropped, and a sample of 16 bits keeps its high byte.
fn png(bytes: &[u8]) -> Result<(RgbImage, Orientation)> {
    let mut decoder = PngDecoder::with_limits(Cursor::new(bytes), Limits::default())?;
    let ((width, height), color) = (decoder.dimensions(), decoder.color_type());
    check_size(width, height, color.bytes_per_pixel().max(3))?;
    let (orientation, image) = (decoder.orientation()?, DynamicImage::from_decoder(decoder)?);
    if color.bytes_per_pixel() == color.channel_count() {
        return Ok((image.into_rgb8(), orientation));
    }
    let wide = image.into_rgb16();
    let high_bytes = |x, y| wide.get_pixel(x, y).0.map(|sample| (sample >> 8) as u8).into();
    Ok((RgbImage::from_fn(width, height, high_bytes), orientation))
}

fn check_size(width: u32, height: u32, bytes_per_pixel: u8) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(pixels > 0, "its header states {width} by {height} pixels");
    ensure!(
        pixels <= MAX_BYTES / u64::from(bytes_per_pixel),
        "its {width} by {height} pixels are past the limit of {} MiB",
        MAX_BYTES >> 20
    );
    Ok(())
}
