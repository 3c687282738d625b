//! A file as numbered lines. Comments may be in any encoding, so lines are bytes until they prove to be data.

use std::io::{BufRead, Read};

/// The most bytes in a line.
const MAX_LINE: usize = 1 << 20;

/// The most characters of a file that an error repeats.
const MAX_QUOTE: usize = 60;

pub(super) struct Lines<'a> {
    text: &'a mut dyn BufRead,
    line: Vec<u8>,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a mut dyn BufRead) -> Self {
        Self { text, line: Vec::new(), number: 0 }
    }

    /// The number of the line that was last read, or that could not be.
    pub fn number(&self) -> usize {
        self.number.max(1)
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> Result<Option<&[u8]>, String> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.text.take(MAX_LINE as u64 + 1).read_until(b'\n', &mut self.line);
            if read.map_err(|error| format!("cannot read on: {error}"))? == 0 {
                self.number -= 1;
                return Ok(None);
            } else if self.line.len() > MAX_LINE {
                return Err(format!("the line is past the limit of {MAX_LINE} bytes"));
            } else if self.number == 1 && self.line.starts_with("\u{feff}".as_bytes()) {
                self.line.drain(..3);
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(self.line.trim_ascii()));
            }
        }
    }

    /// The next line that is no comment either.
    pub fn data(&mut self) -> Result<Option<&str>, String> {
        while let Some(line) = self.next()? {
            if !line.starts_with(b"%") {
                return str::from_utf8(&self.line).map(Some).map_err(|_| "the line is not text".into());
            }
        }
        Ok(None)
    }
}

/// The words of a line that must hold `what`, before any comment.
pub(super) fn words<'a, const N: usize>(line: &'a str, what: &str) -> Result<[&'a str; N], String> {
    let mut words = line.split_ascii_whitespace().take_while(|word| !word.starts_with('%')).fuse();
    let found = [(); N].map(|()| words.next().unwrap_or_default());
    match found[N - 1].is_empty() || words.next().is_some() {
        true => Err(format!("expected {what}, but found {}", quoted(line.trim()))),
        false => Ok(found),
    }
}

pub(super) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTE).collect();
    format!("`{}{}`", shown.escape_debug(), if shown.len() < text.len() { "…" } else { "" })
}
