//! Indices and values, as programs spell them.

use super::{header::Field, lines::quoted};

/// A count or an index. It may be written as a float, if no digit of it can have been rounded away.
pub(super) fn whole(word: &str) -> Option<usize> {
    word.parse().ok().or_else(|| {
        let (digits, exponent) = word.split_once(['e', 'E']).unwrap_or((word, "0"));
        let decimals = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        let (value, exponent) = (word.parse::<f64>().ok()?, exponent.parse::<usize>().ok()?);
        (exponent <= decimals && value >= 0.0 && value.fract() == 0.0).then_some(value as usize)
    })
}

/// From 0, for a `word` that counts from 1.
pub(super) fn index(word: &str, noun: &str, count: usize) -> Result<usize, String> {
    let index = whole(word).filter(|index| (1..=count).contains(index));
    index.map(|index| index - 1).ok_or_else(|| {
        format!("the {noun} is {}, but must be from 1 to {count}, with all its digits", quoted(word))
    })
}

pub(super) fn value(word: &str, field: Field) -> Result<f64, String> {
    let value = word
        .parse()
        .ok()
        .or_else(|| fortran(word))
        .ok_or_else(|| format!("{} is no number", quoted(word)))?;
    if f64::is_infinite(value) && word.contains(|c: char| c.is_ascii_digit()) {
        Err(format!("{} is too large for f64", quoted(word)))
    } else if field == Field::Integer && value.fract() != 0.0 {
        Err(format!("{} is no integer, as the header says", quoted(word)))
    } else if field == Field::Unsigned && (value.fract() != 0.0 || value < 0.0) {
        Err(format!("{} is no unsigned integer, as the header says", quoted(word)))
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
