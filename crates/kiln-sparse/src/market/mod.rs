//! Matrix Market files.
//!
//! It reads coordinate and array files of real, integer and pattern matrices, which may be symmetric or
//! skew-symmetric, and may be compressed with gzip. Memory grows with the entries that a file really holds.

mod header;
mod lines;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
pub use header::Symmetry;
use header::{Field, Format, Header};
use lines::Lines;

use crate::{MAX_SIZE, Triplets};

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
    let header @ Header { shape: [rows, cols], symmetry, count, .. } = Header::read(lines)?;
    let top = |col: usize| match symmetry {
        Symmetry::General => 0,
        Symmetry::Symmetric => col,
        Symmetry::Skew => col + 1,
    };
    let mut array = (0..cols).flat_map(|col| (top(col)..rows).map(move |row| [row, col]));
    let (mut entries, mut is_lower) = (Vec::new(), None);
    for done in 0..count {
        let line =
            lines.data()?.ok_or_else(|| format!("the file ends after {done} of its {count} entries"))?;
        let ([row, col], value) = match (header.format, header.field) {
            (Format::Coordinate, Field::Pattern) => {
                let [row, col] = lines::words(line, "a row and a column")?;
                ([index(row, "row", rows)?, index(col, "column", cols)?], 1.0)
            }
            (Format::Coordinate, field) => {
                let [row, col, value] = lines::words(line, "a row, a column and a value")?;
                ([index(row, "row", rows)?, index(col, "column", cols)?], number(value, field)?)
            }
            (Format::Array, field) => {
                let [value] = lines::words(line, "one value")?;
                (array.next().unwrap_or_default(), number(value, field)?)
            }
        };
        if header.format == Format::Array && value == 0.0 {
            continue;
        }
        entries.push((row as u32, col as u32, value));
        if symmetry == Symmetry::Skew && row == col && value != 0.0 {
            return Err(format!("a skew-symmetric matrix has a zero diagonal, but here is {value}"));
        } else if symmetry != Symmetry::General && row != col {
            if *is_lower.get_or_insert(row > col) != (row > col) {
                return Err("there are entries on both sides of the diagonal; keep one side, or call the matrix `general`".into());
            }
            entries.push((col as u32, row as u32, if symmetry == Symmetry::Skew { -value } else { value }));
        }
        if entries.len() > MAX_SIZE {
            return Err(format!("the matrix is past the limit of {MAX_SIZE} entries"));
        }
    }
    match lines.data()? {
        Some(_) => Err(format!("there are more than the {count} entries that the header gives")),
        None => Ok(MatrixFile { matrix: Triplets { shape: [rows, cols], entries }, symmetry }),
    }
}

/// From 0, for a `word` that counts from 1.
fn index(word: &str, noun: &str, count: usize) -> Result<usize, String> {
    let index = word.parse::<usize>().ok().filter(|index| (1..=count).contains(index));
    index
        .map(|index| index - 1)
        .ok_or_else(|| format!("the {noun} is {}, but must be from 1 to {count}", lines::quoted(word)))
}

fn number(word: &str, field: Field) -> Result<f64, String> {
    let value = word
        .parse()
        .ok()
        .or_else(|| fortran(word))
        .ok_or_else(|| format!("{} is no number", lines::quoted(word)))?;
    if f64::is_infinite(value) && word.contains(|c: char| c.is_ascii_digit()) {
        Err(format!("{} is too large for f64", lines::quoted(word)))
    } else if field == Field::Integer && value.fract() != 0.0 {
        Err(format!("{} is no integer, as the header says", lines::quoted(word)))
    } else {
        Ok(value)
    }
}

/// Fortran writes an exponent after `D` or `Q`, and one of three digits with no letter at all.
fn fortran(word: &str) -> Option<f64> {
    let bare = || {
        let (digits, exponent) = word.split_at_checked(word.len().checked_sub(4)?)?;
        (digits.contains('.') && exponent.starts_with(['+', '-'])).then_some((digits, exponent))
    };
    let (digits, exponent) = word.split_once(['d', 'D', 'q', 'Q']).or_else(bare)?;
    format!("{digits}e{exponent}").parse().ok()
}
