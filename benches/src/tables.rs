//! The manual's tables, from the rows of a run.
//!
//! A table follows a comment `<!-- rows: FILTER -->`, and ends at `<!-- end -->`. It takes the rows that no earlier one
//! has, and whose operator is the first word of one of the filter's parts, or any for `*`. Their labels must hold the
//! part's other words.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result};

use crate::{
    charts,
    report::{Row, significant, time},
};

const START: &str = "<!-- rows: ";
const END: &str = "<!-- end -->";

/// The fewest rows whose geometric mean is given.
const MANY_ROWS: usize = 10;

/// The rows that `--json` wrote to `path`.
pub fn read(path: &Path) -> Result<Vec<Row>> {
    let read = || anyhow::Ok(serde_json::from_str(fs::read_to_string(path)?.leak())?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Fills the tables of the page beside `json` that has its name, and draws the README's chart there.
pub fn publish(json: &Path) -> Result<()> {
    let (rows, page) = (read(json)?, json.with_extension("md"));
    let rewrite = || anyhow::Ok(fs::write(&page, fill(&fs::read_to_string(&page)?, &rows)?)?);
    rewrite().with_context(|| format!("cannot rewrite {}", page.display()))?;
    charts::write_headlines(&json.with_file_name("headlines.svg"), "the CPU", &rows).map(drop)
}

/// `page`, with its tables made of `rows`.
pub fn fill(page: &str, rows: &[Row]) -> Result<String> {
    let (mut sections, mut left) = (page.split(START), rows.iter().collect::<Vec<_>>());
    let mut filled = sections.next().unwrap_or_default().to_string();
    for section in sections {
        let parts =
            section.split_once(" -->").and_then(|(filter, rest)| Some((filter, rest.split_once(END)?.1)));
        let (filter, rest) = parts.context("a table has no end")?;
        let is_wanted = |row: &mut &Row| {
            filter
                .split(',')
                .map(|part| part.trim().split_once(' ').unwrap_or((part.trim(), "")))
                .any(|(op, words)| [row.label.op, "*"].contains(&op) && row.label.matches(words))
        };
        let own: Vec<_> = left.extract_if(.., is_wanted).collect();
        filled += &format!("{START}{filter} -->\n{}{END}{rest}", table(&own));
    }
    Ok(filled)
}

fn table(rows: &[&Row]) -> String {
    let peers: BTreeSet<_> = rows.iter().flat_map(|row| row.peers.keys().copied()).collect();
    let column = |title, cell: &dyn Fn(&Row) -> Option<String>| {
        let cells: Vec<_> = rows.iter().map(|row| cell(row)).collect();
        cells.iter().any(Option::is_some).then_some((title, cells))
    };
    let own = [
        column("row", &|row| Some(format!("`{}`", row.label))),
        column("median", &|row| Some(time(row.seconds))),
        column("spread", &|row| (row.spread > 0.0).then(|| format!("{:.0}%", 100.0 * row.spread))),
        column("rate", &rate),
        column("counts", &|row| {
            Some(row.notes().collect::<Vec<_>>().join(", ")).filter(|notes| !notes.is_empty())
        }),
    ];
    let ratio = |peer| {
        column(peer, &|row| row.peers.get(peer).map(|seconds| format!("{:.2}", seconds / row.seconds)))
    };
    let columns: Vec<_> = own.into_iter().chain(peers.into_iter().map(ratio)).flatten().collect();
    let line = |cells: Vec<&str>| format!("| {} |\n", cells.join(" | "));
    let mut text =
        line(columns.iter().map(|(title, _)| *title).collect()) + "|" + &"---|".repeat(columns.len()) + "\n";
    for at in 0..rows.len() {
        text += &line(columns.iter().map(|(_, cells)| cells[at].as_deref().unwrap_or_default()).collect());
    }
    let ratios: Vec<_> = rows.iter().filter_map(|row| row.beside_fastest()).map(|(_, ratio)| ratio).collect();
    if ratios.len() >= MANY_ROWS {
        let (mean, count) = (charts::geometric_mean(&ratios), ratios.len());
        text += &format!(
            "\nBeside the fastest peer of each, the geometric mean of these {count} rows is **{mean:.2}**.\n"
        );
    }
    text
}

/// Tokens, operations or bytes a second: the last if a row has few operations for each byte.
fn rate(row: &Row) -> Option<String> {
    let (count, unit) = match row.tokens {
        Some(tokens) => (tokens as f64, "tokens/s"),
        None if row.flops > 4 * row.bytes => (row.flops as f64 / 1e9, "GFLOP/s"),
        None => (row.bytes as f64 / 1e9, "GB/s"),
    };
    (count > 0.0).then(|| format!("{} {unit}", significant(count / row.seconds)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_tables_are_those_of_its_json() {
        let json = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/benchmarks.json");
        let page = fs::read_to_string(json.with_extension("md")).unwrap();
        assert!(page.contains(START), "the page has no table to fill");
        let filled = fill(&page, &read(&json).unwrap()).unwrap();
        assert!(filled == page, "run `cargo xtask bench --publish docs/benchmarks.json`");
    }

    #[test]
    fn a_table_takes_the_rows_that_are_left_for_it() {
        let row = |op| {
            format!(
                r#"{{"op": "{op}", "problem": "n=1", "dtype": "f32", "backend": "cpu", "variant": "cores", "seconds": 1.5e-5,
                "spread": 0.05, "flops": 1, "bytes": 1572864, "peers": {{"pytorch": 1.65e-5}}}}"#
            )
        };
        let rows: Vec<Row> =
            serde_json::from_str(format!("[{}, {}]", row("add"), row("adamw")).leak()).unwrap();
        let table = |filter, op| {
            let head = "| row | median | spread | rate | pytorch |\n|---|---|---|---|---|";
            format!(
                "{START}{filter} -->\n{head}\n| `{op} f32 n=1` | 15.0 µs | 5% | 105 GB/s | 1.10 |\n{END}\n"
            )
        };
        let page = format!("{START}add n=1 -->old{END}\n{START}* -->{END}\n");
        assert_eq!(fill(&page, &rows).unwrap(), table("add n=1", "add") + &table("*", "adamw"));
    }
}
