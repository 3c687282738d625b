//! What `tokenizer_config.json` says, with the two files that older models have beside it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use kiln_hub::Source;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;
use crate::config::Fields;

pub(super) const FILE: &str = "tokenizer_config.json";

/// The special tokens that every tokenizer may have, and Code Llama's, in the order in which new ones get their ids.
const STANDARD: [&str; 12] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "prefix_token",
    "middle_token",
    "suffix_token",
    "eot_token",
    "fill_token",
];

/// A tokenizer's settings, under transformers' names.
pub(super) struct Settings {
    pub fields: Map<String, Value>,
    pub class: Class,
    pub is_mistral: bool,
}

/// The keys of a token. All but the first may be left out.
#[derive(Deserialize)]
struct Token {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

/// Reads a token, which is a string or an object. It is `special`, or else as the object says.
fn token(value: &Value, special: bool) -> Result<AddedToken> {
    if let Some(content) = value.as_str() {
        return Ok(AddedToken::from(content, special));
    }
    let token = Token::deserialize(value)?;
    let (Token { content, single_word, lstrip, rstrip, normalized, .. }, special) =
        (&token, special || token.special);
    let token = AddedToken::from(content, special).single_word(*single_word).lstrip(*lstrip).rstrip(*rstrip);
    Ok(token.normalized(normalized.unwrap_or(!special)))
}

impl Settings {
    /// The settings for `tokenizer`, which is the contents of `tokenizer.json`.
    pub fn read(source: &Source, tokenizer: &Value) -> Result<Self> {
        let object = |name| source.json::<Map<_, _>>(name).map(Option::unwrap_or_default);
        let mut fields = object(FILE)?;
        if !fields.contains_key("added_tokens_decoder") {
            let mut map = object("special_tokens_map.json")?;
            if fields.contains_key("additional_special_tokens") {
                map.remove("additional_special_tokens");
            }
            fields.extend(map);
            let added: Option<BTreeMap<String, u32>> = source.json("added_tokens.json")?;
            let by_id = added.into_iter().flatten().map(|(token, id)| (id.to_string(), token.into()));
            fields.insert("added_tokens_decoder".into(), Value::Object(by_id.collect()));
        }
        let config = object("config.json")?;
        let class = Class::of(tokenizer, Fields(&fields), Fields(&config))
            .with_context(|| source.unreadable(FILE))?;
        for &(name, token) in class.default_tokens() {
            fields.entry(name).or_insert(token.into());
        }
        Ok(Self { fields, class, is_mistral: config.get("model_type").is_some_and(|name| name == "mistral") })
    }

    /// The special tokens that have a name, such as `bos_token`.
    pub fn named_tokens(&self) -> Result<Vec<(&str, AddedToken)>> {
        let standard = STANDARD.iter().filter_map(|name| self.fields.get_key_value(*name));
        // A flag such as `add_bos_token` is no token.
        let others = self.fields.iter().filter(|(name, value)| {
            name.ends_with("_token")
                && !STANDARD.contains(&name.as_str())
                && (value.is_string() || value["content"].is_string())
        });
        let extra = self.fields.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let all = standard.chain(others).chain(extra).filter(|(_, value)| !value.is_null());
        all.map(|(name, value)| {
            Ok((name.as_str(), token(value, true).with_context(|| format!("`{name}` is invalid"))?))
        })
        .collect()
    }

    /// All special tokens: the named ones, and then the listed ones.
    pub fn special_tokens(&self) -> Result<Vec<AddedToken>> {
        let mut tokens: Vec<_> = self.named_tokens()?.into_iter().map(|(_, token)| token).collect();
        let list = |name| Some((name, self.fields.get(name)?.as_array().filter(|list| !list.is_empty())?));
        if let Some((name, list)) = list("extra_special_tokens").or(list("additional_special_tokens")) {
            for value in list {
                tokens.push(token(value, true).with_context(|| format!("`{name}` is invalid"))?);
            }
        }
        Ok(tokens)
    }

    /// The tokens of `added_tokens_decoder` in the order of their ids, and whether each comes with its options.
    pub fn added_tokens(&self) -> Result<Vec<(AddedToken, bool)>> {
        let name = "added_tokens_decoder";
        let by_id: BTreeMap<u32, Value> = Fields(&self.fields).optional(name)?.unwrap_or_default();
        let read = |(id, value): (&u32, &Value)| {
            let token = token(value, false).with_context(|| format!("token {id} of `{name}` is invalid"))?;
            Ok((token, value.is_object()))
        };
        by_id.iter().map(read).collect()
    }

    /// The chat template. There may be one, or several with names.
    pub fn template(&self) -> Result<Option<&str>> {
        let template = match self.fields.get("chat_template") {
            None | Some(Value::Null) => return Ok(None),
            Some(Value::Array(named)) => {
                named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
            }
            Some(Value::Object(named)) => named.get("default"),
            one => one,
        };
        match template {
            Some(Value::String(template)) => Ok(Some(template)),
            Some(_) => bail!("`chat_template` is not a string"),
            None => bail!("`chat_template` has no template named `default`"),
        }
    }
}
