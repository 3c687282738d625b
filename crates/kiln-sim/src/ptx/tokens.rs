//! PTX's tokens.

use crate::fault::{Fault, Result, fault};

/// The tokens of a module that have not been read yet, each with its line.
pub(super) struct Tokens<'a>(Vec<(&'a str, u32)>);

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            let mut rest = line.trim_start();
            // These two end with their line.
            if matches!(rest.split_whitespace().next(), Some(".loc" | ".file")) {
                continue;
            }
            while !rest.is_empty() && !rest.starts_with("//") {
                let (token, after) = rest.split_at(token_len(rest));
                tokens.push((token, number));
                rest = after.trim_start();
            }
        }
        tokens.reverse();
        Self(tokens)
    }

    /// The next token, or nothing at the end.
    pub fn peek(&self) -> &'a str {
        self.0.last().map_or("", |token| token.0)
    }

    pub fn line(&self) -> u32 {
        self.0.last().map_or(0, |token| token.1)
    }

    pub fn next(&mut self) -> Result<&'a str> {
        self.0.pop().map(|token| token.0).ok_or_else(|| fault!(Unknown, "the module ends too early"))
    }

    /// Takes the next token if it is this one.
    pub fn eat(&mut self, token: &str) -> bool {
        self.0.pop_if(|next| next.0 == token).is_some()
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub fn unexpected(&self) -> Box<Fault> {
        fault!(Unknown, "`{}` in line {}", self.peek(), self.line())
    }

    /// An integer, or the bits of a float in hexadecimal.
    pub fn number(&mut self) -> Result<u64> {
        let is_negative = self.eat("-");
        let text = self.peek().trim_end_matches('U');
        let value = match text.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => u64::from_str_radix(digits, 16),
            _ => text.parse(),
        };
        let value = value.map_err(|_| self.unexpected())?;
        self.next()?;
        Ok(if is_negative { value.wrapping_neg() } else { value })
    }

    /// Items with commas between them, up to `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}

/// An opcode keeps its modifiers, but each directive is a token.
fn token_len(text: &str) -> usize {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$%".contains(&byte);
    let bytes = text.as_bytes();
    match bytes[0] {
        b'"' => text[1..].find('"').map_or(text.len(), |end| end + 2),
        first if first == b'.' || is_word(first) => {
            let mut len = 1;
            loop {
                match bytes[len..] {
                    [b':', b':', ..] => len += 2,
                    [next, ..] if is_word(next) || (next == b'.' && first != b'.') => len += 1,
                    _ => return len,
                }
            }
        }
        _ => text.ceil_char_boundary(1),
    }
}
