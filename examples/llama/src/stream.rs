//! Text from tokens as they come. A token can hold part of a character, and how it is spelt can
//! depend on the one before it.

use anyhow::Result;

use crate::Text;

/// The most tokens that are held back for the rest of a character.
const MAX_PENDING: usize = 16;

/// The text of an answer, piece by piece. Special tokens give none.
pub struct Stream<'a> {
    text: &'a Text,
    /// The tokens of the last piece, or at first of the prompt.
    given: Vec<u32>,
    pending: Vec<u32>,
}

impl<'a> Stream<'a> {
    pub(crate) fn new(text: &'a Text, prompt: &[u32]) -> Self {
        Self { text, given: prompt.to_vec(), pending: Vec::new() }
    }

    /// Takes the next token, and gives the text that it completes.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.pending.push(token);
        let piece = self.rest()?;
        if piece.ends_with(char::REPLACEMENT_CHARACTER) && self.pending.len() < MAX_PENDING {
            return Ok(String::new());
        }
        if !piece.is_empty() {
            self.given.clear();
        }
        self.given.append(&mut self.pending);
        Ok(piece)
    }

    /// The text of the tokens that are held back.
    pub fn rest(&self) -> Result<String> {
        let both = self.text.decode(&[&self.given[..], &self.pending].concat())?;
        // Some tokenizers spoil a whole run of byte tokens if any of it is no UTF-8.
        match both.strip_prefix(&self.text.decode(&self.given)?) {
            Some(piece) => Ok(piece.into()),
            None => self.text.decode(&self.pending),
        }
    }
}
