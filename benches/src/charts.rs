//! The benchmark's rows as charts.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kiln::{ops, tune::Figures};
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::report::Row;

const WIDTH: u32 = 1100;
const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE: (&str, u32) = ("sans-serif", 19);

/// The colours of a row that kiln wins, and of one that it loses. Colour-blind readers can tell them apart.
const VERDICTS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];

/// The operators and models of the short chart.
const HEADLINES: [&str; 14] = [
    "matmul",
    "linear",
    "attention",
    "attention_backward",
    "conv",
    "map",
    "rms_norm",
    "cross_entropy",
    "adamw",
    "spmm",
    "cg",
    "classify",
    "prefill",
    "decode",
];

/// Writes those of the three charts that have something to show, and gives their paths. They hold the rows of
/// the operators and of the models.
pub fn write(folder: &Path, device: &str, figures: Figures, all: &[Row]) -> Result<Vec<PathBuf>> {
    let is_kernel =
        |row: &&Row| HEADLINES.contains(&row.label.op) || ops::ALL.iter().any(|op| op.name == row.label.op);
    let rows: Vec<_> = all.iter().filter(is_kernel).collect();
    let bar =
        |row: &&Row| row.beside_fastest().map(|(peer, ratio)| (row.label.to_string(), peer.into(), ratio));
    let bars: Vec<_> = rows.iter().filter_map(bar).collect();
    let drawn = [
        draw(&folder.join("roofline.svg"), |path| roofline(path, device, figures, &rows))?,
        draw(&folder.join("peers.svg"), |path| bar_chart(path, device, 640, &bars))?,
        write_headlines(&folder.join("headlines.svg"), device, all)?,
    ];
    Ok(drawn.into_iter().flatten().collect())
}

/// Writes a bar for each headline, the geometric mean of all its rows, and gives `path` if there is one.
pub fn write_headlines(path: &Path, device: &str, rows: &[Row]) -> Result<Option<PathBuf>> {
    let bar = |op: &str| {
        let own = rows.iter().filter(|row| row.label.op == op).filter_map(Row::beside_fastest);
        let (peers, ratios): (BTreeSet<_>, Vec<_>) = own.unzip();
        let label =
            if ratios.len() > 1 { format!("{op}, mean of {} problems", ratios.len()) } else { op.into() };
        (!ratios.is_empty()).then(|| (label, Vec::from_iter(peers).join(", "), geometric_mean(&ratios)))
    };
    draw(path, |path| {
        bar_chart(path, device, 300, &HEADLINES.into_iter().filter_map(bar).collect::<Vec<_>>())
    })
}

/// That of `values`, which are positive.
pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// `path`, if `chart` had something to draw there.
fn draw(path: &Path, chart: impl FnOnce(&Path) -> Result<bool>) -> Result<Option<PathBuf>> {
    let is_drawn = chart(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(is_drawn.then(|| path.into()))
}

/// A logarithmic range that holds all of `values` with some room.
fn around(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (low, high) =
        values.fold((f64::INFINITY, 0.0f64), |(low, high), value| (low.min(value), high.max(value)));
    low / 1.5..high * 1.5
}

/// Each row's rate over its operations for each byte, under the device's two limits.
fn roofline(path: &Path, device: &str, figures: Figures, rows: &[&Row]) -> Result<bool> {
    let point = |row: &&Row| (row.flops as f64 / row.bytes as f64, row.flops as f64 / row.seconds / 1e9);
    let rows: Vec<_> = rows.iter().copied().filter(|row| row.flops > 0 && row.bytes > 0).collect();
    if rows.is_empty() {
        return Ok(false);
    }
    let (peak, slope) = (figures.flops / 1e9, figures.bytes / 1e9);
    let x = around(rows.iter().map(|row| point(row).0).chain([peak / slope]));
    let y = around(rows.iter().map(|row| point(row).1).chain([peak, x.start * slope]));
    let area = SVGBackend::new(path, (WIDTH, 860)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("Roofline of {device}: {slope:.0} GB/s, {peak:.0} GFLOP/s in f32"), TITLE)
        .margin(16)
        .set_label_area_size(LabelAreaPosition::Left, 60)
        .set_label_area_size(LabelAreaPosition::Bottom, 44)
        .build_cartesian_2d(x.clone().log_scale(), y.log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_desc("FLOPs a byte")
        .y_desc("GFLOP/s")
        .draw()?;
    let roof = vec![(x.start, x.start * slope), (peak / slope, peak), (x.end, peak)];
    chart.draw_series([PathElement::new(roof, BLACK.stroke_width(2))])?;
    for (series, op) in rows.iter().map(|row| row.label.op).collect::<BTreeSet<_>>().into_iter().enumerate() {
        let style = ShapeStyle {
            filled: series < Palette99::COLORS.len(),
            ..Palette99::pick(series).stroke_width(2)
        };
        let dots = rows.iter().filter(|row| row.label.op == op).map(|row| Circle::new(point(row), 4, style));
        chart.draw_series(dots)?.label(op).legend(move |at| Circle::new(at, 4, style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).label_font(FONT).background_style(WHITE).draw()?;
    area.present()?;
    Ok(true)
}

/// A bar for each label, peer, and peer's time over kiln's. The labels get `left` pixels.
fn bar_chart(path: &Path, device: &str, left: u32, bars: &[(String, String, f64)]) -> Result<bool> {
    if bars.is_empty() {
        return Ok(false);
    }
    let area = SVGBackend::new(path, (WIDTH, 110 + 22 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    // The axis counts doublings.
    let x = around(bars.iter().map(|bar| bar.2).chain([1.0]));
    let x = x.start.log2().floor()..x.end.log2().ceil();
    let mut chart =
        ChartBuilder::on(&area.titled(&format!("kiln beside the fastest peer, on {device}"), TITLE)?)
            .margin(12)
            .margin_left(left)
            .margin_right(150)
            .set_label_area_size(LabelAreaPosition::Bottom, 44)
            .build_cartesian_2d(x.clone(), bars.len() as f64..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_labels((x.end - x.start) as usize + 1)
        .x_label_formatter(&|doublings| format!("{}x", doublings.exp2()))
        .x_desc("the peer's time over kiln's: above 1, kiln is faster")
        .draw()?;
    for (at, (label, peer, ratio)) in bars.iter().enumerate() {
        let (level, colour) = (at as f64 + 0.5, VERDICTS[usize::from(*ratio < 1.0)]);
        chart.draw_series([Rectangle::new(
            [(0.0, level - 0.3), (ratio.log2(), level + 0.3)],
            colour.filled(),
        )])?;
        let texts = [
            (label.clone(), x.start, -8, HPos::Right),
            (format!("{ratio:.2}x {peer}"), ratio.log2().max(0.0), 6, HPos::Left),
        ];
        for (text, place, gap, side) in texts {
            let (x, y) = chart.backend_coord(&(place, level));
            area.draw_text(&text, &TextStyle::from(FONT).pos(Pos::new(side, VPos::Center)), (x + gap, y))?;
        }
    }
    area.present()?;
    Ok(true)
}
