//! Between strings and tokens: the tokenizer and the chat template.

mod gguf;

use anyhow::{Context, Error, Result};
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::{Source, Stream};

/// A model's tokenizer.
pub struct Text(Tokenizer);

impl Text {
    /// Reads the tokenizer of the model at `source`.
    pub fn read(source: &Source) -> Result<Self> {
        let name = "tokenizer.json";
        let mut tokenizer: Tokenizer = match source {
            Source::Folder(source) => source.json(name)?.with_context(|| source.lacks(name))?,
            Source::Gguf(file) => gguf::tokenizer(file)
                .with_context(|| format!("cannot use the tokenizer of {}", file.path().display()))?,
        };
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self(tokenizer))
    }

    /// The tokens of `text`, with those that the tokenizer puts round any input.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// For each of `texts`, the tokens of a chat in which the user says that and the model is about to answer, if the
    /// model at `source` has a chat template.
    pub fn encode_chats(&self, source: &Source, texts: &[&str]) -> Result<Option<Vec<Vec<u32>>>> {
        let (settings, file) = match source {
            Source::Folder(source) => (
                source.json("tokenizer_config.json")?.unwrap_or_default(),
                source.text("chat_template.jinja")?,
            ),
            Source::Gguf(file) => (gguf::settings(file), None),
        };
        let Some(template) = file.as_deref().or_else(|| template_in(&settings)) else { return Ok(None) };
        let encode = |text: &&str| {
            let chat =
                render(template, &settings, text).context("the chat template fails; --raw skips it")?;
            // The template writes the opening token itself.
            self.tokens(&chat, false)
        };
        texts.iter().map(encode).collect::<Result<_>>().map(Some)
    }

    /// A stream for the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> Stream<'_> {
        Stream::new(&self.0, prompt)
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.0.encode_fast(text, add_special_tokens).map_err(Error::from_boxed);
        Ok(encoding.context("cannot tokenize the prompt")?.get_ids().to_vec())
    }
}

/// The settings hold one template, or a list of named ones.
fn template_in(settings: &Value) -> Option<&str> {
    match &settings["chat_template"] {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        other => other.as_str(),
    }
}

/// Renders a template as transformers does, but with no `strftime_now`: an answer does not depend on
/// the date.
fn render(template: &str, settings: &Value, text: &str) -> Result<String> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    for (name, value) in settings.as_object().into_iter().flatten() {
        if let (true, Some(token)) = (name.ends_with("_token"), value.as_str().or(value["content"].as_str()))
        {
            jinja.add_global(name, token);
        }
    }
    let variables = context! { messages => [context! { role => "user", content => text }], add_generation_prompt => true };
    Ok(jinja.render_str(template, variables)?)
}
