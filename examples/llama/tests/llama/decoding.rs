//! The settings of generation are honoured as in transformers, or refused by name.

use std::fs;

use kiln_llama::{Config, Model, Sampling, Source};
use serde_json::{Value, json};

use crate::{
    SESSIONS,
    batches::{answers, prompts},
    refused, report,
    tiny::Tiny,
};

const PROMPT: &[&str] = &["--raw", "--prompt", "t3 t1 t4", "--tokens", "6"];

fn config(tiny: &Tiny) -> Config {
    Config::read(&Source::open(tiny.name()).unwrap()).unwrap()
}

#[test]
fn the_repetition_penalty_falls_on_the_tokens_of_each_prompt_and_its_own_answer() {
    let (tiny, prompts) = (Tiny::new(json!({})), prompts());
    let expected =
        |penalty| prompts.iter().map(|prompt| tiny.penalized(prompt, 6, penalty)).collect::<Vec<_>>();
    let (source, plain) = (Source::open(tiny.name()).unwrap(), expected(1.0));
    for penalty in [1.5, 0.75] {
        tiny.write("generation_config.json", &json!({ "repetition_penalty": penalty }));
        let expected = expected(penalty);
        assert_ne!(expected, plain);
        for session in SESSIONS.iter() {
            let model = Model::load(session, &source, config(&tiny), None).unwrap();
            assert_eq!(answers(&model, &prompts, Sampling::default(), 0), expected, "{session:?}");
            let sampling = Sampling { temperature: 1.0, top_k: 1, top_p: 1.0 };
            assert_eq!(answers(&model, &prompts[1..2], sampling, 0), expected[1..2], "{session:?}");
        }
    }
}

#[test]
fn the_penalty_multiplies_a_negative_logit() {
    // The head's rows differ only in scale, so all logits have one sign. It is negative for one of the two heads.
    for sign in [1.0, -1.0] {
        let mut tiny = Tiny::new(json!({ "repetition_penalty": 4.0 }));
        let (shape, head) = tiny.weights.get_mut("lm_head.weight").unwrap();
        for (at, value) in head.iter_mut().enumerate() {
            let scale = if at % shape[1] == 0 { 1.0 + (at / shape[1]) as f32 / 64.0 } else { 0.0 };
            *value = kiln::bf16::from_f32(sign * scale);
        }
        tiny.save("model.safetensors", |_| true);
        let options = ["--raw", "--prompt", "t0 t49", "--tokens", "1"];
        let expected = tiny.penalized(&[0, 49], 1, 4.0);
        assert!(expected == [1] || expected == [48]);
        assert_eq!(report(&mut tiny.program(&options))["tokens"], json!(expected));
    }
}

#[test]
fn generation_config_replaces_all_such_settings_of_config() {
    let tiny = Tiny::new(json!({ "eos_token_id": 7, "repetition_penalty": 2, "max_length": 20 }));
    let settings = || {
        let config = config(&tiny);
        (config.stops, config.repetition_penalty)
    };
    assert_eq!(settings(), (vec![7], 2.0));
    tiny.write("generation_config.json", &json!({ "eos_token_id": [8, 9] }));
    assert_eq!(settings(), (vec![8, 9], 1.0));
    tiny.write("generation_config.json", &json!({ "repetition_penalty": 1.25 }));
    assert_eq!(settings(), (vec![], 1.25));
}

#[test]
fn a_setting_that_would_change_a_greedy_answer_is_refused_by_name() {
    let tiny = Tiny::new(json!({}));
    let settings = json!({
        "repetition_penalty": 0, "eos_token_id": "t1", "num_beams": 4, "no_repeat_ngram_size": 2, "min_length": 9,
        "min_new_tokens": 2, "bad_words_ids": [[1]], "suppress_tokens": [1], "begin_suppress_tokens": [1],
        "sequence_bias": [[[1], 2.0]], "forced_bos_token_id": 0, "forced_eos_token_id": 0, "stop_strings": "t1",
        "encoder_repetition_penalty": 1.5, "guidance_scale": 2.0, "penalty_alpha": 0.6,
        "exponential_decay_length_penalty": [1, 1.5], "cache_implementation": "quantized",
    });
    for (name, value) in settings.as_object().unwrap() {
        tiny.write("generation_config.json", &json!({ name: value }));
        refused(&mut tiny.program(PROMPT), &["generation_config.json", &format!("`{name}`")]);
    }
    refused(&mut Tiny::new(json!({ "num_beams": 4 })).program(PROMPT), &["config.json", "`num_beams`"]);
}

#[test]
fn settings_that_leave_a_greedy_answer_alone_are_accepted() {
    let tiny = Tiny::new(json!({}));
    let settings = json!({
        "do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "max_new_tokens": 2, "num_beams": 1,
        "min_length": 0, "no_repeat_ngram_size": 0, "bad_words_ids": Value::Null, "suppress_tokens": [],
        "length_penalty": 2.0, "repetition_penalty": 1.0, "cache_implementation": "static",
    });
    tiny.write("generation_config.json", &settings);
    assert_eq!(report(&mut tiny.program(PROMPT))["tokens"], json!(tiny.greedy(&[3, 1, 4], 6)));
}

#[test]
fn a_text_is_scored_whatever_the_settings_of_generation() {
    let tiny = Tiny::new(json!({}));
    fs::write(tiny.path("text"), "t1 t2 t1 t2").unwrap();
    let score =
        || report(tiny.program(&["--perplexity"]).arg(tiny.path("text")))["perplexity"].as_f64().unwrap();
    let plain = score();
    tiny.write("generation_config.json", &json!({ "num_beams": 4, "repetition_penalty": 2.0 }));
    assert!((score() / plain - 1.0).abs() < 1e-5);
}
