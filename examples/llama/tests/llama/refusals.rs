//! What cannot be run gets an error that names the cause.

use std::fs;

use kiln::bf16;
use serde_json::json;

use crate::{program, refused, tiny::Tiny};

const PROMPT: &[&str] = &["--raw", "--prompt", "t1 t2 t3"];

#[test]
fn an_unsupported_or_senseless_option_is_named() {
    let cases = [
        (json!({ "model_type": "gpt2" }), "architecture `gpt2`"),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "LlamaForSequenceClassification"),
        (json!({ "hidden_act": "gelu" }), "`hidden_act` is \"gelu\""),
        (json!({ "sliding_window": 8 }), "`sliding_window`"),
        (json!({ "model_type": "mistral", "sliding_window": 599 }), "`sliding_window` is 599"),
        (json!({ "is_causal": false }), "`is_causal`"),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 9 } } }), "`full_attention`"),
        (json!({ "rope_parameters": { "rope_type": "yarn" }, "rope_scaling": {} }), "`yarn`"),
        (json!({ "model_type": "qwen2", "use_sliding_window": true }), "`use_sliding_window`"),
        (json!({ "model_type": "qwen3", "layer_types": ["sliding_attention"] }), "`sliding_attention`"),
        (json!({ "quantization_config": { "bits": 4 } }), "`quantization_config`"),
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": 2 } }), "`yarn`"),
        (json!({ "rope_scaling": { "rope_type": "llama3", "factor": 2 } }), "`low_freq_factor` is missing"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "`partial_rotary_factor`"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is invalid"),
        (json!({ "num_key_value_heads": 3 }), "no multiple"),
        (json!({ "hidden_size": null }), "`hidden_size` is missing"),
        (json!({ "head_dim": 514 }), "`head_dim` is 514"),
        (json!({ "intermediate_size": 4_000_000_000u32 }), "has shape [160, 64]"),
        (json!({ "num_hidden_layers": 4_000_000_000u32 }), "no tensor `model.layers.2."),
        (json!({ "max_position_embeddings": 2 }), "3 tokens, beyond the model's context of 2"),
    ];
    for (options, words) in cases {
        refused(&mut Tiny::new(options).program(PROMPT), &[words]);
    }
}

#[test]
fn a_mistral_stays_within_its_default_window() {
    let tiny = Tiny::new(json!({ "model_type": "mistral", "max_position_embeddings": 8192 }));
    let words = ["4097 tokens", "context of 4096", "`sliding_window`"];
    refused(&mut tiny.program(&["--raw", "--prompt", &"t1 ".repeat(4097)]), &words);
}

#[test]
fn an_adapter_is_not_passed_over() {
    let tiny = Tiny::new(json!({}));
    tiny.write("adapter_config.json", &json!({ "peft_type": "LORA" }));
    refused(&mut tiny.program(PROMPT), &["adapter_config.json", "merge"]);
}

#[test]
fn a_damaged_file_is_named() {
    let tiny = Tiny::new(json!({}));
    let whole = fs::read(tiny.path("model.safetensors")).unwrap();
    let cases = [
        (Vec::new(), "cut short"),
        (whole[..100].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        ([&whole[..], &[0]].concat(), "too long"),
        ([&[0xff; 8], &whole[8..]].concat(), "header claims"),
        ([&whole[..8], b"?", &whole[9..]].concat(), "header is invalid"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
    ];
    for (bytes, words) in cases {
        fs::write(tiny.path("model.safetensors"), bytes).unwrap();
        refused(&mut tiny.program(PROMPT), &["model.safetensors is damaged", words]);
    }
    for file in ["model.safetensors", "tokenizer.json", "config.json"] {
        fs::write(tiny.path(file), "{\"cut").unwrap();
        refused(&mut tiny.program(PROMPT), &[file]);
        fs::remove_file(tiny.path(file)).unwrap();
        refused(&mut tiny.program(PROMPT), &[&format!("has no {file}")]);
    }
}

#[test]
fn a_missing_or_spoilt_weight_gives_no_text() {
    let mut tiny = Tiny::new(json!({}));
    tiny.save("model.safetensors", |name| name != "lm_head.weight");
    refused(&mut tiny.program(PROMPT), &["no tensor `lm_head.weight`"]);
    tiny.weights.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().1[7] = bf16::NAN;
    tiny.save("model.safetensors", |_| true);
    refused(&mut tiny.program(PROMPT), &["NaN", "damaged"]);
    refused(tiny.program(PROMPT).args(["--quantize", "q4_0"]), &["mlp.up_proj.weight", "NaN", "damaged"]);
}

#[test]
fn a_shard_must_be_in_the_folder() {
    let tiny = Tiny::new(json!({})).sharded();
    fs::remove_file(tiny.path("b.safetensors")).unwrap();
    refused(&mut tiny.program(PROMPT), &["has no b.safetensors"]);
    tiny.write("model.safetensors.index.json", &json!({ "weight_map": { "x": "../a.safetensors" } }));
    refused(&mut tiny.program(PROMPT), &["outside the model's folder"]);
}

#[test]
fn a_bad_command_line_is_explained() {
    let tiny = Tiny::new(json!({}));
    refused(&mut tiny.program(&["--raw", "--prompt", ""]), &["prompt is empty"]);
    refused(&mut tiny.program(&["--backend", "tpu"]), &["`tpu`", "cpu"]);
    refused(&mut tiny.program(&["--dtype", "i32"]), &["--dtype", "i32"]);
    refused(&mut tiny.program(&["--temperature", "-1"]), &["temperature is -1"]);
    refused(&mut tiny.program(&["--temperature", "1", "--top-p", "0"]), &["top-p is 0"]);
    refused(&mut tiny.program(&["--temperature", "1", "--top-k", "0"]), &["top-k is 0"]);
    refused(&mut program(&["--model", "./no/such/folder"]), &["neither a folder nor a hub name"]);
    tiny.write("tokenizer_config.json", &json!({ "chat_template": "{{ raise_exception('no users') }}" }));
    refused(&mut tiny.program(&[]), &["no users", "--raw"]);
}
