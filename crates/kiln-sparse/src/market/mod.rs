//! Matrix Market files.
//!
//! It reads coordinate and array files of real, integer, unsigned and pattern matrices, which may be symmetric or
//! skew-symmetric, and may be compressed with gzip. Memory grows with the entries that a file really holds,
//! and a lack of it is an error.

mod entries;
mod header;
mod lines;
mod numbers;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead, BufReader, Read};

use entries::Entries;
use flate2::bufread::MultiGzDecoder;
pub use header::Symmetry;
use header::{Field, Format, Header};
use lines::{Lines, words};
use numbers::{index, value};

use crate::Triplets;

const GZIP: [u8; 2] = [0x1f, 0x8b];

/// What a file holds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MatrixFile {
    /// The whole matrix: a stored triangle is mirrored. A pattern's values are 1, and an array's zeros are left out.
    pub matrix: Triplets,
    /// What its header says of it.
    pub symmetry: Symmetry,
}

/// Why a file cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct ReadError {
    /// Where, counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub reason: String,
}

/// Reads a whole file.
pub fn read(mut file: impl Read) -> Result<MatrixFile, ReadError> {
    let mut start = Vec::new();
    let failed = |error: io::Error| ReadError { line: 1, reason: error.to_string() };
    file.by_ref().take(GZIP.len() as u64).read_to_end(&mut start).map_err(failed)?;
    let whole = BufReader::new(start.chain(file));
    let text: &mut dyn BufRead =
        if start == GZIP { &mut BufReader::new(MultiGzDecoder::new(whole)) } else { &mut { whole } };
    let mut lines = Lines::new(text);
    parse(&mut lines).map_err(|reason| ReadError { line: lines.number(), reason })
}

fn parse(lines: &mut Lines) -> Result<MatrixFile, String> {
    let header @ Header { shape: [rows, cols], format, field, symmetry, count } = Header::read(lines)?;
    let top = |col: usize| match symmetry {
        Symmetry::General => 0,
        Symmetry::Symmetric => col,
        Symmetry::Skew => col + 1,
    };
    let mut array = (0..cols).flat_map(|col| (top(col)..rows).map(move |row| [row, col]));
    let mut entries = Entries::new(&header);
    for done in 0..count {
        let line =
            lines.data()?.ok_or_else(|| format!("the file ends after {done} of its {count} entries"))?;
        let (place, value) = match (format, field) {
            (Format::Coordinate, Field::Pattern) => {
                let [row, col] = words(line, "a row and a column")?;
                ([index(row, "row", rows)?, index(col, "column", cols)?], 1.0)
            }
            (Format::Coordinate, _) => {
                let [row, col, number] = words(line, "a row, a column and a value")?;
                ([index(row, "row", rows)?, index(col, "column", cols)?], value(number, field)?)
            }
            (Format::Array, _) => {
                let [number] = words(line, "one value")?;
                (array.next().unwrap_or_default(), value(number, field)?)
            }
        };
        if format == Format::Coordinate || value != 0.0 {
            entries.add(place, value)?;
        }
    }
    match lines.data()? {
        Some(_) => Err(format!("there are more than the {count} entries that the header gives")),
        None => Ok(MatrixFile { matrix: Triplets { shape: [rows, cols], entries: entries.all }, symmetry }),
    }
}
