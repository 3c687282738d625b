//! The benchmark's rows as charts.

mod svg;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kiln::{ops, tune::Figures};
use svg::{Anchor, Axis, COLOURS, GRID, INK, Svg, WIDTH};

use crate::report::Row;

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
pub fn write(folder: &Path, device: &str, figures: Figures, rows: &[Row]) -> Result<Vec<PathBuf>> {
    let is_kernel =
        |row: &&Row| HEADLINES.contains(&row.label.op) || ops::ALL.iter().any(|op| op.name == row.label.op);
    let rows: Vec<_> = rows.iter().filter(is_kernel).collect();
    let charts = [
        ("roofline.svg", roofline(device, figures, &rows)),
        ("peers.svg", peers(device, &rows)),
        ("headlines.svg", headlines(device, &rows)),
    ];
    let save = |(name, chart): (&str, Option<Svg>)| {
        let path = folder.join(name);
        let written =
            fs::write(&path, chart?.finish()).with_context(|| format!("cannot write {}", path.display()));
        Some(written.map(|()| path))
    };
    charts.into_iter().filter_map(save).collect()
}

/// Each row's rate over its operations for each byte, under the device's two limits.
fn roofline(device: &str, figures: Figures, rows: &[&Row]) -> Option<Svg> {
    let (left, right, top, bottom) = (70.0, WIDTH - 200.0, 64.0, 500.0);
    let point = |row: &Row| [row.flops as f64 / row.bytes as f64, row.flops as f64 / row.seconds / 1e9];
    let rows: Vec<_> = rows.iter().filter(|row| row.flops > 0 && row.bytes > 0).collect();
    rows.first()?;
    let (peak, slope) = (figures.flops / 1e9, figures.bytes / 1e9);
    let ridge = peak / slope;
    let x = Axis::around(rows.iter().map(|row| point(row)[0]).chain([ridge]), 10.0, left..right);
    let [least, most] = x.ends();
    let y =
        Axis::around(rows.iter().map(|row| point(row)[1]).chain([peak, least * slope]), 10.0, bottom..top);

    let ops: BTreeSet<_> = rows.iter().map(|row| row.label.op).collect();
    let height = (top + 20.0 * ops.len() as f64).max(bottom) + 50.0;
    let mut svg = Svg::new(height, &format!("Roofline of {device}"));
    for tick in x.ticks() {
        svg.line([x.at(tick), top], [x.at(tick), bottom], GRID, 1.0);
        svg.text([x.at(tick), bottom + 18.0], Anchor::Middle, &tick.to_string());
    }
    for tick in y.ticks() {
        svg.line([left, y.at(tick)], [right, y.at(tick)], GRID, 1.0);
        svg.text([left - 8.0, y.at(tick) + 4.0], Anchor::End, &tick.to_string());
    }
    svg.text([(left + right) / 2.0, bottom + 40.0], Anchor::Middle, "FLOPs a byte");
    svg.text([16.0, top - 14.0], Anchor::Start, "GFLOP/s");
    let corner = [x.at(ridge), y.at(peak)];
    svg.line([left, y.at(least * slope)], corner, INK, 2.0);
    svg.line(corner, [x.at(most), y.at(peak)], INK, 2.0);
    svg.text(
        [corner[0], corner[1] - 10.0],
        Anchor::Middle,
        &format!("{slope:.0} GB/s, {peak:.0} GFLOP/s in f32"),
    );
    for (series, op) in ops.into_iter().enumerate() {
        let level = top + 8.0 + 20.0 * series as f64;
        svg.dot([right + 24.0, level], series, op);
        svg.text([right + 36.0, level + 4.0], Anchor::Start, op);
        for row in rows.iter().filter(|row| row.label.op == op) {
            let [intensity, rate] = point(row);
            svg.dot([x.at(intensity), y.at(rate)], series, &format!("{}: {rate:.1} GFLOP/s", row.label));
        }
    }
    Some(svg)
}

/// A label, a peer, and the peer's time over kiln's.
type Bar = (String, String, f64);

fn fastest(row: &&Row) -> Option<Bar> {
    let (peer, seconds) = row.peers.iter().min_by(|a, b| a.1.total_cmp(b.1))?;
    Some((row.label.to_string(), peer.to_string(), seconds / row.seconds))
}

/// A bar for each row, beside its fastest peer.
fn peers(device: &str, rows: &[&Row]) -> Option<Svg> {
    bar_chart(device, 500.0, &rows.iter().filter_map(fastest).collect::<Vec<_>>())
}

/// A bar for each headline: the geometric mean of all its rows.
fn headlines(device: &str, rows: &[&Row]) -> Option<Svg> {
    let bar = |op: &str| {
        let own: Vec<_> = rows.iter().filter(|row| row.label.op == op).filter_map(fastest).collect();
        let mean = (own.iter().map(|bar| bar.2.ln()).sum::<f64>() / own.len() as f64).exp();
        let peers: Vec<_> = own.iter().map(|bar| &*bar.1).collect::<BTreeSet<_>>().into_iter().collect();
        let label = if own.len() > 1 { format!("{op}, mean of {} problems", own.len()) } else { op.into() };
        (!own.is_empty()).then(|| (label, peers.join(", "), mean))
    };
    bar_chart(device, 300.0, &HEADLINES.into_iter().filter_map(bar).collect::<Vec<_>>())
}

fn bar_chart(device: &str, left: f64, bars: &[Bar]) -> Option<Svg> {
    let (right, top, pitch) = (WIDTH - 170.0, 48.0, 20.0);
    bars.first()?;
    let x = Axis::around(bars.iter().map(|bar| bar.2).chain([1.0]), 2.0, left..right);
    let bottom = top + pitch * bars.len() as f64;

    let mut svg = Svg::new(bottom + 50.0, &format!("kiln beside the fastest peer, on {device}"));
    for tick in x.ticks() {
        svg.line([x.at(tick), top], [x.at(tick), bottom], if tick == 1.0 { INK } else { GRID }, 1.0);
        svg.text([x.at(tick), bottom + 18.0], Anchor::Middle, &format!("{tick}x"));
    }
    svg.text(
        [(left + right) / 2.0, bottom + 40.0],
        Anchor::Middle,
        "the peer's time over kiln's: above 1, kiln is faster",
    );
    for (at, (label, peer, ratio)) in bars.iter().enumerate() {
        let level = top + pitch * (at as f64 + 0.5);
        svg.text([left - 10.0, level + 4.0], Anchor::End, label);
        svg.line([x.at(1.0), level], [x.at(*ratio), level], COLOURS[usize::from(*ratio < 1.0)], 13.0);
        svg.text([x.at(ratio.max(1.0)) + 6.0, level + 4.0], Anchor::Start, &format!("{ratio:.2}x {peer}"));
    }
    Some(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_spaces_equal_ratios_equally_and_is_never_empty() {
        let axis = Axis::around([0.3, 40.0].into_iter(), 10.0, 300.0..0.0);
        assert_eq!([0.1, 1.0, 100.0].map(|value| axis.at(value).round()), [300.0, 200.0, 0.0]);
        assert_eq!(Axis::around([1.0].into_iter(), 2.0, 0.0..1.0).ends(), [1.0, 2.0]);
    }

    #[test]
    fn markup_in_a_name_is_escaped() {
        assert!(Svg::new(1.0, "<A&B>").finish().contains("<title>&lt;A&amp;B&gt;</title>"));
    }
}
