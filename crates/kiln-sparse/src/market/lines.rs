//! A file as numbered lines. Comments may be in any encoding, so lines are bytes until they prove to be data.

use std::io::{self, BufRead};

/// The most bytes in a line.
const MAX_LINE: usize = 1 << 20;

/// The most characters of a file that an error repeats.
const MAX_QUOTE: usize = 60;

pub(super) struct Lines<'a> {
    text: &'a mut dyn BufRead,
    line: Vec<u8>,
    number: usize,
    /// Whether the last line ended in CR, to which an LF may belong.
    after_cr: bool,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a mut dyn BufRead) -> Self {
        Self { text, line: Vec::new(), number: 0, after_cr: false }
    }

    /// The number of the line that was last read, or that could not be.
    pub fn number(&self) -> usize {
        self.number.max(1)
    }

    /// Reads up to an LF, a CRLF or a CR, or until the line is too long. Says whether there was a line.
    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        while self.line.len() <= MAX_LINE {
            let bytes = match self.text.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok([]) => return Ok(!self.line.is_empty()),
                other => other?,
            };
            let start = usize::from(std::mem::take(&mut self.after_cr) && bytes[0] == b'\n');
            let end = (start..bytes.len()).find(|&at| matches!(bytes[at], b'\n' | b'\r'));
            self.line.extend_from_slice(&bytes[start..end.unwrap_or(bytes.len())]);
            self.after_cr = end.is_some_and(|end| bytes[end] == b'\r');
            let taken = end.map_or(bytes.len(), |end| end + 1);
            self.text.consume(taken);
            if end.is_some() {
                break;
            }
        }
        Ok(true)
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> Result<Option<&[u8]>, String> {
        loop {
            self.number += 1;
            if !self.read_line().map_err(|error| format!("cannot read on: {error}"))? {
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
