//! The runs side by side: a table, and a plot of their losses.

use std::fmt::Write;

use crate::run::Run;

/// A colour and a dash for each run, so that curves that coincide all show.
const PENS: [(&str, &str); 3] = [("#d9480f", "none"), ("#1864ab", "8 8"), ("#2b8a3e", "2 6")];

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
pub fn plot(runs: &[Run]) -> String {
    let top =
        runs.iter().flat_map(|run| &run.losses).fold(1.0f32, |top, loss| top.max(loss.ceil())).min(20.0);
    let steps = runs[0].losses.len();
    let x = |step: usize| 50.0 + 560.0 * step as f32 / (steps - 1).max(1) as f32;
    let y = |loss: f32| 310.0 - 280.0 * loss.min(top) / top;
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" font-size="13">
<rect width="640" height="360" fill="white"/><text x="50" y="18">loss, in nats a byte</text>
<text x="330" y="350" text-anchor="middle">step</text>
"#,
    );
    for loss in 0..=top as u8 {
        let y = y(loss.into());
        let _ = writeln!(
            svg,
            r##"<path d="M50 {y}h560" stroke="#ddd"/><text x="28" y="{}">{loss}</text>"##,
            y + 4.0
        );
    }
    for step in (0..=4).map(|quarter| (quarter * steps / 4).max(1)) {
        let _ = writeln!(svg, r#"<text x="{}" y="330" text-anchor="middle">{step}</text>"#, x(step - 1));
    }
    for (at, (run, (colour, dash))) in runs.iter().zip(PENS).enumerate() {
        let point = |(step, &loss)| format!("{:.1},{:.1} ", x(step), y(loss));
        let (points, left) = (run.losses.iter().enumerate().map(point).collect::<String>(), 370 + 85 * at);
        let pen = format!(r#"fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dash}""#);
        let _ = writeln!(svg, r#"<polyline points="{points}" {pen}/><path d="M{left} 14h26" {pen}/>"#);
        let _ = writeln!(svg, r#"<text x="{}" y="18">{}</text>"#, left + 32, run.contestant.name());
    }
    svg + "</svg>\n"
}
