//! Between strings and tokens: the tokenizer and the chat template.

mod budget;
mod class;
mod folder;
mod gguf;
mod jinja;
mod python;
mod settings;
mod steps;
mod template;

use anyhow::{Context, Error, Result};
pub use budget::Budgeted;
use kiln_hub::panics;
use serde_json::json;
use settings::Settings;
use tokenizers::Tokenizer;

use crate::{Source, Stream, config::Fields};

/// A model's tokenizer.
pub struct Text {
    tokenizer: Tokenizer,
    settings: Settings,
    /// The file that holds the tokenizer, for errors.
    file: String,
}

impl Text {
    /// Reads the tokenizer of the model at `source`.
    pub fn read(source: &Source) -> Result<Self> {
        Ok(match source {
            Source::Folder(source) => {
                let (tokenizer, settings) = folder::read(source)?;
                Self { tokenizer, settings, file: source.folder().join(folder::FILE).display().to_string() }
            }
            Source::Gguf(gguf) => {
                let file = gguf.path().display().to_string();
                let tokenizer = panics::catch(|| gguf::tokenizer(gguf))
                    .with_context(|| format!("cannot use the tokenizer of {file}"))?;
                Self { tokenizer, settings: gguf::settings(gguf), file }
            }
        })
    }

    /// The tokens of `text`, with those that the tokenizer puts round any input.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// For each of `texts`, a chat in which the user says that and the model is about to answer, if the model at
    /// `source` has a chat template. A template that passes its limit of time or memory leaves a thread behind.
    pub fn chats(&self, source: &Source, texts: &[&str]) -> Result<Option<Vec<String>>> {
        let file = match source {
            Source::Folder(source) => source.text("chat_template.jinja")?,
            Source::Gguf(_) => None,
        };
        let render = || {
            let template = file.as_deref().map_or_else(|| self.settings.template(), |file| Ok(Some(file)))?;
            let Some(template) = template else { return Ok(None) };
            Fields(&self.settings.fields).only("sanitize_control_tokens", json!(false))?;
            let tokens = self.settings.named_tokens()?.into_iter();
            let tokens = tokens.map(|(name, token)| (name.into(), token.content)).collect();
            template::render(template, tokens, texts).map(Some)
        };
        render().context("the chat template fails; --raw skips it")
    }

    /// The tokens of the [`chats`](Self::chats).
    pub fn encode_chats(&self, source: &Source, texts: &[&str]) -> Result<Option<Vec<Vec<u32>>>> {
        // The template writes the opening token itself.
        let encode = |chats: Vec<String>| chats.iter().map(|chat| self.tokens(chat, false)).collect();
        self.chats(source, texts)?.map(encode).transpose()
    }

    /// A stream for the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> Stream<'_> {
        Stream::new(self, prompt)
    }

    /// The text of `tokens`. Special tokens give none.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        panics::catch(|| self.tokenizer.decode(tokens, true).map_err(Error::from_boxed))
            .with_context(|| format!("cannot decode tokens with {}", self.file))
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encode = || self.tokenizer.encode_fast(text, add_special_tokens).map_err(Error::from_boxed);
        let encoding = panics::catch(encode)
            .with_context(|| format!("cannot tokenize the prompt with {}", self.file))?;
        Ok(encoding.get_ids().to_vec())
    }
}
