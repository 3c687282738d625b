//! The tokenizer in `tokenizer.json`, with what its settings add.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use kiln_hub::{Source, panics};
use serde_json::{Map, Value, from_value, json, to_value};
use tokenizers::{AddedToken, Tokenizer};

use super::{
    settings::{self, Settings},
    steps,
};
use crate::config::Fields;

pub(super) const FILE: &str = "tokenizer.json";

pub(super) fn read(source: &Source) -> Result<(Tokenizer, Settings)> {
    let mut json = Value::Object(source.json::<Map<_, _>>(FILE)?.with_context(|| source.lacks(FILE))?);
    let added = check(&json).and_then(|()| added_tokens(&json)).with_context(|| source.unreadable(FILE))?;
    let settings = Settings::read(source, &json)?;
    let unusable = || format!("cannot use {}", source.folder().join(settings::FILE).display());
    let splits_special_tokens = apply(&settings, added, &mut json).with_context(unusable)?;
    // Settings left over from training would cut or pad a prompt, or split it at random.
    json["truncation"] = Value::Null;
    json["padding"] = Value::Null;
    json["model"]["dropout"] = Value::Null;
    let mut tokenizer: Tokenizer =
        panics::catch(|| Ok(from_value(json)?)).with_context(|| source.unreadable(FILE))?;
    tokenizer.set_encode_special_tokens(splits_special_tokens);
    Ok((tokenizer, settings))
}

/// Requires what the `tokenizers` crate takes for granted.
fn check(json: &Value) -> Result<()> {
    ensure!(json["model"].is_object(), "`model` is missing");
    for processor in steps::of(&json["post_processor"]) {
        for piece in processor["single"].as_array().into_iter().flatten() {
            ensure!(piece["Sequence"]["id"] != "B", "`post_processor` puts a second text in `single`");
            if let Some(name) = piece["SpecialToken"]["id"].as_str() {
                ensure!(
                    processor["special_tokens"][name].is_object(),
                    "`post_processor` uses `{name}`, which its `special_tokens` lack"
                );
            }
        }
    }
    Ok(())
}

fn added_tokens(json: &Value) -> Result<Vec<AddedToken>> {
    let tokens: Option<_> = from_value(json["added_tokens"].clone()).context("`added_tokens` is invalid")?;
    Ok(tokens.unwrap_or_default())
}

/// Changes `json`, whose tokens are `added`, as the settings say. Gives `split_special_tokens`.
fn apply(settings: &Settings, added: Vec<AddedToken>, json: &mut Value) -> Result<bool> {
    let fields = Fields(&settings.fields);
    fields.only("fast_tokenizer_files", Value::Null)?;
    // transformers saves the setting with a tokenizer that has the fix, whose pattern tells the cases of letters apart.
    if settings.is_mistral && !json["pre_tokenizer"].to_string().contains("p{Lu}") {
        fields.only("fix_mistral_regex", json!(false))?;
    }
    settings.class.apply(fields, json)?;
    let entry = |token| {
        let mut entry = to_value(token)?;
        // The crate requires an id and ignores it: a new token gets the next free one, as in transformers.
        entry["id"] = 0.into();
        Ok(entry)
    };
    json["added_tokens"] = merge(added, settings)?.iter().map(entry).collect::<Result<_>>()?;
    Ok(fields.optional("split_special_tokens")?.unwrap_or(false))
}

/// `tokens`, and after them those that only the settings have. The options in `added_tokens_decoder` overrule theirs.
fn merge(mut tokens: Vec<AddedToken>, settings: &Settings) -> Result<Vec<AddedToken>> {
    let mut places: HashMap<_, _> = tokens.iter().map(|token| token.content.clone()).zip(0..).collect();
    let special = settings.special_tokens()?;
    let listed = settings.added_tokens()?.into_iter().map(|(token, has_options)| {
        let is_special = special.iter().any(|other| other.content == token.content);
        (if is_special && !has_options { AddedToken::from(token.content, true) } else { token }, has_options)
    });
    for (token, overrules) in listed.chain(special.iter().map(|token| (token.clone(), false))) {
        match places.get(&token.content) {
            Some(&place) if overrules => tokens[place] = token,
            Some(_) => {}
            None => {
                places.insert(token.content.clone(), tokens.len());
                tokens.push(token);
            }
        }
    }
    Ok(tokens)
}
