//! A file's banner and sizes.

use super::{
    lines::{Lines, quoted, words},
    numbers::whole,
};
use crate::MAX_SIZE;

/// How a matrix's two triangles are related.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Symmetry {
    /// In no stated way.
    General,
    /// It equals its transpose.
    Symmetric,
    /// It is minus its transpose.
    Skew,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Coordinate,
    Array,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Real,
    Integer,
    Unsigned,
    Pattern,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub format: Format,
    pub field: Field,
    pub symmetry: Symmetry,
    pub shape: [usize; 2],
    /// The lines of data.
    pub count: usize,
}

impl Header {
    pub fn read(lines: &mut Lines) -> Result<Self, String> {
        let banner = lines.next()?.ok_or("the file is empty")?;
        if banner.contains(&0) {
            return Err("the file is binary, or in UTF-16; it must be ASCII or UTF-8 text".into());
        }
        let banner = String::from_utf8_lossy(banner);
        let (lower, example) =
            (banner.to_ascii_lowercase(), "a banner such as `%%MatrixMarket matrix coordinate real general`");
        let Ok(["matrixmarket", "matrix", format, field, symmetry]) =
            words(lower.trim_start_matches('%'), example)
        else {
            return Err(format!("expected {example}, but found {}", quoted(&banner)));
        };
        let format =
            choose("format", format, &[("coordinate", Format::Coordinate), ("array", Format::Array)])?;
        let fields = [
            ("real", Field::Real),
            ("double", Field::Real),
            ("integer", Field::Integer),
            ("unsigned-integer", Field::Unsigned),
            ("pattern", Field::Pattern),
        ];
        let field = choose("field", field, &fields[..fields.len() - usize::from(format == Format::Array)])?;
        let symmetries = [
            ("general", Symmetry::General),
            ("symmetric", Symmetry::Symmetric),
            ("hermitian", Symmetry::Symmetric),
            ("skew-symmetric", Symmetry::Skew),
        ];
        let symmetry = choose("symmetry", symmetry, &symmetries)?;
        // SciPy calls an unsigned matrix so if it is its own negative after wrapping, at a width that it does not write.
        if field == Field::Unsigned && symmetry == Symmetry::Skew {
            return Err("an unsigned matrix cannot be skew-symmetric; write it as `general`".into());
        }

        let line = lines.data()?.ok_or("the file ends before the matrix's size")?;
        let (rows, cols, count) = match format {
            Format::Coordinate => {
                let [rows, cols, count] = words(line, "the numbers of rows, columns and entries")?;
                (size(rows, "rows")?, size(cols, "columns")?, size(count, "entries")?)
            }
            Format::Array => {
                let [rows, cols] = words(line, "the numbers of rows and columns")?;
                let (rows, cols) = (size(rows, "rows")?, size(cols, "columns")?);
                let all = rows.saturating_mul(cols);
                let count = match symmetry {
                    Symmetry::General => all,
                    Symmetry::Symmetric => all.saturating_add(rows) / 2,
                    Symmetry::Skew => all.saturating_sub(rows) / 2,
                };
                (rows, cols, count)
            }
        };
        if symmetry != Symmetry::General && rows != cols {
            return Err(format!("the matrix is {rows} by {cols}, but one with a symmetry must be square"));
        }
        Ok(Self { format, field, symmetry, shape: [rows, cols], count })
    }
}

fn choose<T: Copy>(what: &str, word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    choices.iter().find(|(name, _)| *name == word).map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("the {what} is {}, but must be one of {}", quoted(word), names.join(", "))
    })
}

fn size(word: &str, what: &str) -> Result<usize, String> {
    let size = whole(word).filter(|&size| size <= MAX_SIZE);
    size.ok_or_else(|| {
        format!("the number of {what} is {}, but must be from 0 to the limit of {MAX_SIZE}", quoted(word))
    })
}
