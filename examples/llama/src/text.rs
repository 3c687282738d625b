//! Between strings and tokens: the tokenizer and the chat template.

use anyhow::{Context, Error, Result};
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::Source;

/// A model's tokenizer.
pub struct Text(Tokenizer);

impl Text {
    /// Reads the tokenizer of the model at `source`.
    pub fn read(source: &Source) -> Result<Self> {
        let name = "tokenizer.json";
        let mut tokenizer: Tokenizer = source.json(name)?.with_context(|| source.lacks(name))?;
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self(tokenizer))
    }

    /// The tokens of `text`, with those that the tokenizer puts round any input.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// The tokens of a chat in which the user says `text` and the model is about to answer, if the
    /// model at `source` has a chat template.
    pub fn encode_chat(&self, source: &Source, text: &str) -> Result<Option<Vec<u32>>> {
        let settings: Value = source.json("tokenizer_config.json")?.unwrap_or_default();
        let file = source.text("chat_template.jinja")?;
        let Some(template) = file.as_deref().or_else(|| template_in(&settings)) else { return Ok(None) };
        let chat = render(template, &settings, text).context("the chat template fails; --raw skips it")?;
        // The template writes the opening token itself.
        self.tokens(&chat, false).map(Some)
    }

    /// A function that takes the tokens which follow `prompt`, and gives the text that each one
    /// completes. Special tokens give none.
    pub fn stream(&self, prompt: &[u32]) -> Result<impl FnMut(u32) -> Result<String>> {
        let mut stream = self.0.decode_stream(true);
        let mut step = move |token| Ok(stream.step(token).map_err(Error::from_boxed)?.unwrap_or_default());
        // Whether a token begins with a space can depend on what comes before it.
        prompt.iter().try_for_each(|&token| step(token).map(drop))?;
        Ok(step)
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

/// Renders a template with the options and helpers that transformers gives it.
fn render(template: &str, settings: &Value, text: &str) -> Result<String> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    let token =
        |name: &str| settings[name].as_str().or(settings[name]["content"].as_str()).unwrap_or_default();
    let variables = context! {
        messages => [context! { role => "user", content => text }],
        add_generation_prompt => true,
        bos_token => token("bos_token"),
        eos_token => token("eos_token"),
    };
    Ok(jinja.render_str(template, variables)?)
}
