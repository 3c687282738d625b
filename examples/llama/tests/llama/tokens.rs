//! A folder's tokenizer files give the ids that they give in transformers, or an error.

use kiln_llama::{Source, Text};
use serde_json::{Value, json};

use crate::{refused, tiny::Tiny};

/// A SentencePiece `tokenizer.json` in the old form, which puts a space before each stretch of text.
fn pieces() -> Value {
    let special = |id: u32, content: &str| {
        json!({
            "id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let normalizers = json!([
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    json!({
        "version": "1.0",
        "added_tokens": [special(0, "<unk>"), special(1, "<s>"), special(2, "</s>")],
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "model": {
            "type": "BPE", "unk_token": "<unk>", "merges": ["▁ a"],
            "vocab": { "<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5 },
        },
    })
}

/// A model with [`pieces`] and these `files`.
fn model(files: Value) -> Tiny {
    let tiny = Tiny::new(json!({}));
    tiny.write("tokenizer.json", &pieces());
    files.as_object().unwrap().iter().for_each(|(name, json)| tiny.write(name, json));
    tiny
}

fn read(tiny: &Tiny) -> Text {
    Text::read(&Source::open(tiny.name()).unwrap()).unwrap()
}

#[test]
fn legacy_and_add_prefix_space_decide_where_spaces_go() {
    let cases = [
        (json!({ "tokenizer_class": "LlamaTokenizer", "legacy": true }), [5, 1, 5]),
        (json!({ "tokenizer_class": "LlamaTokenizer", "legacy": false }), [5, 1, 4]),
        (json!({ "tokenizer_class": "LlamaTokenizerFast" }), [5, 1, 4]),
        (json!({ "tokenizer_class": "LlamaTokenizer", "add_prefix_space": false }), [4, 1, 4]),
        // Only Llama's class has the setting.
        (json!({ "tokenizer_class": "PreTrainedTokenizerFast", "legacy": false }), [5, 1, 5]),
    ];
    for (settings, ids) in cases {
        let tiny = model(json!({ "tokenizer_config.json": settings }));
        assert_eq!(read(&tiny).encode("a<s>a").unwrap(), ids, "{settings}");
    }
}

#[test]
fn a_byte_level_tokenizer_is_not_changed_by_llamas_class() {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let bpe = json!({ "type": "BPE", "vocab": { "a": 0, "Ġ": 1, "Ġa": 2 }, "merges": ["Ġ a"] });
    let tiny = model(json!({
        "tokenizer.json": { "version": "1.0", "pre_tokenizer": bytes, "model": bpe },
        "tokenizer_config.json": { "tokenizer_class": "LlamaTokenizerFast", "legacy": true },
    }));
    assert_eq!(read(&tiny).encode("a a").unwrap(), [0, 2]);
}

#[test]
fn a_template_knows_the_tokens_of_special_tokens_map() {
    let chat = |mut settings: Value| {
        settings["chat_template"] = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}".into();
        let map = json!({ "bos_token": { "content": "<s>" }, "eos_token": "<end>" });
        let tiny = model(json!({ "tokenizer_config.json": settings, "special_tokens_map.json": map }));
        read(&tiny).encode_chats(&Source::open(tiny.name()).unwrap(), &["a"]).unwrap().unwrap().remove(0)
    };
    assert_eq!(chat(json!({})), [1, 5, 6]);
    assert_eq!(chat(json!({ "bos_token": "</s>" })), [1, 5, 6]);
    // Settings in the newer form replace the file.
    assert_eq!(chat(json!({ "bos_token": "</s>", "added_tokens_decoder": {} })), [2, 5]);
}

#[test]
fn tokens_that_tokenizer_json_lacks_are_matched_whole() {
    let token = |content| json!({ "content": content, "special": true });
    let decoder = json!({ "10": token("<y>"), "6": token("<x>") });
    for files in [
        json!({ "tokenizer_config.json": { "added_tokens_decoder": decoder } }),
        json!({ "tokenizer_config.json": { "pad_token": "<x>", "additional_special_tokens": ["<y>"] } }),
        json!({ "tokenizer_config.json": { "extra_special_tokens": ["<x>", "<y>"] } }),
        json!({
            "added_tokens.json": { "<y>": 7, "<x>": 6 },
            "special_tokens_map.json": { "pad_token": "<x>", "mask_token": "<y>" },
        }),
    ] {
        let text = read(&model(files.clone()));
        assert_eq!(text.encode("<y>a<x>").unwrap(), [7, 5, 6], "{files}");
        assert_eq!(text.stream(&[]).push(6).unwrap(), "", "{files}");
    }
}

#[test]
fn code_llamas_class_brings_its_infilling_tokens() {
    let tiny = model(json!({ "tokenizer_config.json": { "tokenizer_class": "CodeLlamaTokenizer" } }));
    assert_eq!(read(&tiny).encode("a▁<PRE>▁<EOT>").unwrap(), [5, 6, 9]);
}

#[test]
fn the_settings_overrule_how_a_special_token_is_matched() {
    let encode =
        |settings| read(&model(json!({ "tokenizer_config.json": settings }))).encode("<s>  a").unwrap();
    assert_eq!(encode(json!({})), [1, 3, 3, 5]);
    let stripping = json!({ "1": { "content": "<s>", "special": true, "rstrip": true } });
    assert_eq!(encode(json!({ "added_tokens_decoder": stripping })), [1, 5]);
    assert_eq!(encode(json!({ "split_special_tokens": true })), [3, 0, 0, 0, 3, 5]);
}

#[test]
fn settings_left_from_training_do_not_touch_a_prompt() {
    let mut json = pieces();
    json["truncation"] = json!({ "max_length": 1, "stride": 5, "strategy": "LongestFirst" });
    json["model"]["dropout"] = json!(1.0);
    assert_eq!(read(&model(json!({ "tokenizer.json": json }))).encode("a a").unwrap(), [5, 5]);
}

#[test]
fn an_inconsistent_tokenizer_is_an_error() {
    let processor =
        |piece| json!({ "type": "TemplateProcessing", "single": [piece], "pair": [], "special_tokens": {} });
    let bpe = |merge, prefix| {
        let vocab = json!({ "a": 0, "b": 1 });
        json!({ "type": "BPE", "vocab": vocab, "merges": [merge], "continuing_subword_prefix": prefix })
    };
    let cases = [
        ("post_processor", processor(json!({ "SpecialToken": { "id": "<b>", "type_id": 0 } })), "uses `<b>`"),
        ("post_processor", processor(json!({ "Sequence": { "id": "B", "type_id": 0 } })), "second text"),
        ("normalizer", json!({ "type": "Precompiled", "precompiled_charsmap": "" }), "inconsistent"),
        ("model", bpe("a b", "###"), "inconsistent"),
        ("model", bpe("a c", ""), "`c` out of vocabulary"),
        ("model", json!({ "type": "WordLevel", "vocab": {}, "unk_token": "?" }), "[UNK]"),
        ("model", Value::Null, "`model` is missing"),
        ("added_tokens", json!([1]), "`added_tokens` is invalid"),
    ];
    for (key, value, words) in cases {
        let mut json = pieces();
        json[key] = value;
        let tiny = model(json!({ "tokenizer.json": json }));
        refused(&mut tiny.program(&["--raw", "--prompt", "a"]), &["tokenizer.json", words]);
    }
}

#[test]
fn an_invalid_or_unsupported_setting_is_named() {
    let cases = [
        (json!({ "tokenizer_class": "LlamaTokenizer", "legacy": "no" }), "`legacy` is invalid"),
        (json!({ "bos_token": 1 }), "`bos_token` is invalid"),
        (json!({ "added_tokens_decoder": { "6": {} } }), "token 6 of `added_tokens_decoder`"),
        (json!({ "fast_tokenizer_files": ["tokenizer.4.0.0.json"] }), "`fast_tokenizer_files`"),
    ];
    for (settings, words) in cases {
        let tiny = model(json!({ "tokenizer_config.json": settings }));
        refused(&mut tiny.program(&["--raw", "--prompt", "a"]), &["tokenizer_config.json", words]);
    }
}
