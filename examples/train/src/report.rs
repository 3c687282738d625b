//! The runs side by side: a table, and a plot of their losses.

use std::fmt::Write;

use plotters::prelude::*;

use crate::run::Run;

/// A colour and a width for each run, so that curves that coincide all show.
const PENS: [(RGBColor, u32); 3] = [(RGBColor(230, 159, 0), 7), (RGBColor(0, 114, 178), 4), (BLACK, 1)];

/// The greatest difference between the losses of one step, as a share of that of `other`.
pub fn distance(run: &Run, other: &Run) -> f32 {
    let shares = run.losses.iter().zip(&other.losses).map(|(ours, theirs)| (ours / theirs - 1.0).abs());
    shares.max_by(f32::total_cmp).unwrap_or(0.0)
}

/// Each run beside the first.
pub fn table(runs: &[Run]) -> String {
    let mut table = String::from(
        "      last loss  differs by      step  slower by  first step  kiln waits  tensors  process\n",
    );
    let megabytes =
        |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| format!("{} MB", bytes / 1_000_000));
    for run in runs {
        let _ = writeln!(
            table,
            "{} {:10.4} {:10.3}% {:6.0} ms {:9.2}x {:9.1} s {:9.2} s {:>8} {:>8}",
            run.contestant.name(),
            run.losses[run.losses.len() - 1],
            100.0 * distance(run, &runs[0]),
            1e3 * run.step_seconds,
            run.step_seconds / runs[0].step_seconds,
            run.first_step_seconds,
            run.kernel_wait_seconds,
            megabytes(run.held_bytes),
            megabytes(run.peak_bytes),
        );
    }
    table
}

/// The losses by step, as an SVG file.
pub fn plot(runs: &[Run]) -> anyhow::Result<String> {
    let top =
        runs.iter().flat_map(|run| &run.losses).fold(1.0f32, |top, loss| top.max(loss.ceil())).min(20.0);
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (640, 360)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .set_label_area_size(LabelAreaPosition::Left, 44)
        .set_label_area_size(LabelAreaPosition::Bottom, 36)
        .build_cartesian_2d(1.0..runs[0].losses.len().max(2) as f32, 0.0..top)?;
    // With no light lines, plotters never returns from an axis of integers.
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&f32::to_string)
        .x_desc("step")
        .y_desc("loss, in nats a byte")
        .draw()?;
    for (run, (colour, width)) in runs.iter().zip(PENS) {
        let (pen, points) = (
            colour.stroke_width(width),
            (1..).map(|step| step as f32).zip(run.losses.iter().map(|loss| loss.min(top))),
        );
        let curve = chart.draw_series([PathElement::new(points.collect::<Vec<_>>(), pen)])?;
        curve.label(run.contestant.name()).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
