//! The tokenizer in a GGUF file's keys.

use anyhow::{Context, Error, Result, bail, ensure};
use kiln_hub::Gguf;
use serde_json::{from_value, json};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
    models::bpe::{BPE, Vocab},
};

use super::{
    class::Class,
    settings::Settings,
    steps::{self, SPACE},
};
use crate::config::Fields;

/// The kinds of token that are matched whole, before the text is split. The first two are never printed.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// The longest piece that SentencePiece's merges are looked for in, in bytes.
const MAX_PIECE: usize = 512;

pub(super) fn tokenizer(file: &Gguf) -> Result<Tokenizer> {
    let (fields, key) = (Fields(file.metadata()), |name: &str| format!("tokenizer.ggml.{name}"));
    let model: &str = fields.required(&key("model"))?;
    ensure!(
        ["gpt2", "llama"].contains(&model),
        "its model `{model}` is not supported; `gpt2` and `llama` are"
    );
    let tokens: Vec<&str> = fields.required(&key("tokens"))?;
    let kinds: Vec<i64> = fields.optional(&key("token_type"))?.unwrap_or_default();
    let vocab: Vocab = tokens.iter().map(|token| token.to_string()).zip(0..).collect();
    let (mut tokenizer, opens) = match model {
        "gpt2" => byte_pairs(fields, vocab)?,
        _ => (pieces(fields, &tokens, vocab)?, true),
    };
    let whole = tokens.iter().zip(kinds).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    let whole = whole.map(|(token, kind)| AddedToken::from(*token, kind != USER_DEFINED).normalized(false));
    tokenizer.add_tokens(whole).map_err(anyhow::Error::from_boxed)?;

    let (mut template, mut specials) = (vec![json!({ "Sequence": { "id": "A", "type_id": 0 } })], json!({}));
    for (name, default) in [("bos", opens), ("eos", false)] {
        if fields.optional(&key(&format!("add_{name}_token")))?.unwrap_or(default) {
            let id: usize = fields.required(&key(&format!("{name}_token_id")))?;
            let token =
                tokens.get(id).with_context(|| format!("its {name} token {id} is outside the vocabulary"))?;
            specials[name] = json!({ "id": name, "ids": [id], "tokens": [token] });
            let place = if name == "bos" { 0 } else { template.len() };
            template.insert(place, json!({ "SpecialToken": { "id": name, "type_id": 0 } }));
        }
    }
    let processor =
        json!({ "type": "TemplateProcessing", "single": template, "pair": [], "special_tokens": specials });
    tokenizer.with_post_processor(Some(from_value::<PostProcessorWrapper>(processor)?));
    Ok(tokenizer)
}

/// What transformers would have in `tokenizer_config.json`.
pub(super) fn settings(file: &Gguf) -> Settings {
    let token = |name: &str| {
        let id = file.metadata().get(&format!("tokenizer.ggml.{name}_token_id"))?.as_u64()?;
        file.metadata().get("tokenizer.ggml.tokens")?.get(id as usize)
    };
    let fields = [
        ("chat_template", file.metadata().get("tokenizer.chat_template")),
        ("bos_token", token("bos")),
        ("eos_token", token("eos")),
        ("unk_token", token("unknown")),
        ("pad_token", token("padding")),
    ];
    let fields = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?.clone()))).collect();
    Settings { fields, class: Class::Generic, is_mistral: false }
}

/// GPT-2's kind, and whether it opens a text with a token unless the file says otherwise.
fn byte_pairs(fields: Fields, vocab: Vocab) -> Result<(Tokenizer, bool)> {
    let bytes = |splits| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
    let words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        vec![
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
            bytes(false),
        ]
    };
    let (steps, is_llama3) = match fields.required("tokenizer.ggml.pre")? {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" | "starcoder" => {
            (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], false)
        }
        "llama-bpe" | "llama3" | "llama-v3" => (words("{1,3}"), true),
        "qwen2" | "deepseek-r1-qwen" => (words(""), false),
        other => bail!(
            "its pre-tokenizer `{other}` is not supported; `gpt-2`, `smollm`, `llama-bpe` and `qwen2` are"
        ),
    };
    let split = |merge: &str| {
        let pair = merge.split_once(' ').filter(|(a, b)| vocab.contains_key(&[*a, *b].concat()));
        pair.map(|(a, b)| (a.into(), b.into())).with_context(|| format!("its merge `{merge}` makes no token"))
    };
    let merges = fields
        .required::<Vec<&str>>("tokenizer.ggml.merges")?
        .into_iter()
        .map(split)
        .collect::<Result<_>>()?;
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(is_llama3).build();
    let mut tokenizer = Tokenizer::new(model.map_err(Error::from_boxed)?);
    let steps = json!({ "type": "Sequence", "pretokenizers": steps });
    tokenizer.with_pre_tokenizer(Some(from_value::<PreTokenizerWrapper>(steps)?));
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(bytes(true))?));
    Ok((tokenizer, is_llama3))
}

/// SentencePiece's kind. It always joins the neighbours that make the piece with the best score.
fn pieces(fields: Fields, tokens: &[&str], vocab: Vocab) -> Result<Tokenizer> {
    let scores: Vec<f64> = fields.required("tokenizer.ggml.scores")?;
    ensure!(scores.len() == tokens.len(), "it has {} scores for {} tokens", scores.len(), tokens.len());
    let mut ranked: Vec<_> =
        scores.into_iter().zip(tokens).filter(|(_, token)| token.len() <= MAX_PIECE).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let cuts = ranked
        .into_iter()
        .flat_map(|(_, token)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = cuts.filter(|(a, b)| vocab.contains_key(*a) && vocab.contains_key(*b));
    let merges = merges.map(|(a, b)| (a.into(), b.into())).collect();
    let unknown = fields.optional("tokenizer.ggml.unknown_token_id")?.unwrap_or(0);
    let unknown = tokens.get::<usize>(unknown).context("its unknown token is outside the vocabulary")?;
    let model =
        BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true).unk_token(unknown.to_string());
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::from_boxed)?);

    let prefix = fields.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let mut encoders = vec![steps::replace(" ", SPACE)];
    if prefix {
        encoders.push(json!({ "type": "Prepend", "prepend": SPACE }));
    }
    let encoders = json!({ "type": "Sequence", "normalizers": encoders });
    tokenizer
        .with_normalizer(Some(from_value::<NormalizerWrapper>(encoders)?))
        .map_err(anyhow::Error::from_boxed)?;
    tokenizer.with_decoder(Some(from_value::<DecoderWrapper>(steps::piece_decoder(prefix))?));
    Ok(tokenizer)
}
