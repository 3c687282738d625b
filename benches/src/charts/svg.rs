//! Just enough SVG for the charts.

use std::ops::Range;

pub const WIDTH: f64 = 960.0;
pub const INK: &str = "#222";
pub const GRID: &str = "#ddd";

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000"];

/// A drawing on white.
pub struct Svg(Vec<String>);

/// Which part of a text lies at its point.
#[derive(Clone, Copy, Debug)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

impl Svg {
    pub fn new(height: f64, title: &str) -> Self {
        let title = escape(title);
        Self(vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
            ),
            format!(r#"<title>{title}</title><rect width="{WIDTH}" height="{height}" fill="white"/>"#),
            format!(r#"<text x="16" y="26" font-size="15" font-weight="bold" fill="{INK}">{title}</text>"#),
        ])
    }

    pub fn text(&mut self, [x, y]: [f64; 2], anchor: Anchor, text: &str) {
        let anchor = format!("{anchor:?}").to_lowercase();
        self.0.push(format!(
            r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{INK}">{}</text>"#,
            escape(text)
        ));
    }

    pub fn line(&mut self, [x1, y1]: [f64; 2], [x2, y2]: [f64; 2], colour: &str, width: f64) {
        self.0.push(format!(r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" stroke="{colour}" stroke-width="{width}"/>"#));
    }

    /// A mark in the style of series number `series`, with a text that shows under the pointer.
    pub fn dot(&mut self, [x, y]: [f64; 2], series: usize, tip: &str) {
        let colour = COLOURS[series % COLOURS.len()];
        let fill = if series < COLOURS.len() { colour } else { "white" };
        self.0.push(format!(
            r#"<circle cx="{x:.1}" cy="{y:.1}" r="4.5" fill="{fill}" stroke="{colour}" stroke-width="2"><title>{}</title></circle>"#,
            escape(tip)
        ));
    }

    pub fn finish(self) -> String {
        self.0.join("\n") + "\n</svg>\n"
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// A logarithmic axis that ends at whole powers of its base.
pub struct Axis {
    base: f64,
    powers: [i32; 2],
    pixels: Range<f64>,
}

impl Axis {
    /// The shortest that holds all of `values`, which are positive. There must be one.
    pub fn around(values: impl Iterator<Item = f64> + Clone, base: f64, pixels: Range<f64>) -> Self {
        let low = values.clone().fold(f64::INFINITY, f64::min).log(base).floor() as i32;
        let high = values.fold(0.0, f64::max).log(base).ceil() as i32;
        Self { base, powers: [low, high.max(low + 1)], pixels }
    }

    pub fn at(&self, value: f64) -> f64 {
        let [low, high] = self.powers.map(f64::from);
        self.pixels.start
            + (value.log(self.base) - low) / (high - low) * (self.pixels.end - self.pixels.start)
    }

    pub fn ends(&self) -> [f64; 2] {
        self.powers.map(|power| self.base.powi(power))
    }

    pub fn ticks(&self) -> impl Iterator<Item = f64> {
        (self.powers[0]..=self.powers[1]).map(|power| self.base.powi(power))
    }
}
