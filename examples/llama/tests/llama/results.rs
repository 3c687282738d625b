//! What a sound model gives.

use std::{f64::consts::TAU, fs};

use kiln::DType;
use kiln_llama::{Arithmetic, Batch, Config, Model, Quantize, Sampler, Sampling, Source, Text};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use crate::{
    SESSIONS,
    reference::{Frequencies, plain_frequencies},
    report,
    tiny::{Tiny, VOCABULARY},
};

/// Feeds tokens in pieces of these `lengths` on every backend, and compares the logits after each.
fn agrees(tiny: &Tiny, frequencies: Frequencies, lengths: &[usize], dtype: DType) {
    agrees_from(&Source::open(tiny.name()).unwrap(), None, tiny, frequencies, lengths, dtype);
}

/// The same for `source`, which must hold the weights of `tiny`.
pub fn agrees_from(
    source: &Source,
    quantize: Option<Quantize>,
    tiny: &Tiny,
    frequencies: Frequencies,
    lengths: &[usize],
    dtype: DType,
) {
    let tolerance = match dtype {
        DType::F32 => 1e-4,
        DType::F16 => 1e-2,
        _ => 8e-2,
    };
    let tokens: Vec<u32> = (0..lengths.iter().sum()).map(|at: usize| (at * at % VOCABULARY) as u32).collect();
    let expected = tiny.logits(&tokens, frequencies);
    for session in SESSIONS.iter() {
        let mut model = Model::load(session, source, Config::read(source).unwrap(), quantize).unwrap();
        assert_eq!(model.unused_tensors(), [""; 0]);
        assert_eq!(model.choose_dtype(Some(dtype)).unwrap(), dtype);
        let mut batch =
            Batch::new(&model, &[tokens.len()], Arithmetic { dtype, ..Arithmetic::default() }).unwrap();
        let mut fed = 0;
        for length in lengths {
            let got = batch.feed(0, &tokens[fed..fed + length]).unwrap().to_f64().unwrap();
            fed += length;
            let apart: f64 = got.iter().zip(&expected[fed - 1]).map(|(got, want)| (got - want).powi(2)).sum();
            let error = (apart / expected[fed - 1].iter().map(|want| want * want).sum::<f64>()).sqrt();
            assert!(error < tolerance, "{session:?}, {dtype}: an error of {error} after {fed} tokens");
        }
        assert!(batch.feed(0, &[0]).unwrap_err().to_string().contains("do not fit"));
    }
}

#[test]
fn a_mixture_of_experts_holds_however_its_checkpoint_has_them() {
    let with_a_dense_layer = Tiny::new(json!({ "model_type": "qwen3_moe", "mlp_only_layers": [0] }));
    agrees(&with_a_dense_layer, plain_frequencies(1e4), &[1, 70, 1], DType::F32);

    let mut tiny = Tiny::new(json!({ "model_type": "qwen3_moe", "norm_topk_prob": true })).on_grid(8);
    let stacked =
        tiny.stacked(&[("experts.gate_up_proj", &["gate", "up"]), ("experts.down_proj", &["down"])]);
    let apart = std::mem::replace(&mut tiny.weights, stacked);
    tiny.save("model.safetensors", |_| true);
    tiny.weights = apart;
    let source = Source::open(tiny.name()).unwrap();
    agrees_from(&source, Some(Quantize::Q8_0), &tiny, plain_frequencies(1e4), &[9, 1], DType::F32);
}

#[test]
fn logits_hold_however_the_tokens_are_fed() {
    agrees(&Tiny::new(json!({})), plain_frequencies(1e4), &[1, 2, 530, 1, 9], DType::F32);
}

#[test]
fn half_activations_stay_close() {
    for dtype in [DType::F16, DType::BF16] {
        agrees(&Tiny::new(json!({})), plain_frequencies(1e4), &[1, 1, 120], dtype);
    }
}

#[test]
fn shards_biases_and_a_tied_head_are_honoured() {
    let options =
        json!({ "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true, "rope_theta": 50 });
    agrees(&Tiny::new(options).sharded(), plain_frequencies(50.0), &[9, 1], DType::F32);
}

#[test]
fn a_tied_checkpoint_may_hold_only_its_head() {
    let mut tiny = Tiny::new(json!({ "tie_word_embeddings": true }));
    tiny.weights.insert("lm_head.weight".into(), tiny.weights["model.embed_tokens.weight"].clone());
    tiny.save("model.safetensors", |name| name != "model.embed_tokens.weight");
    agrees(&tiny, plain_frequencies(1e4), &[9, 1], DType::F32);
}

#[test]
fn a_mistral_runs_if_no_window_hides_a_token() {
    let windows = [
        json!({ "sliding_window": null }),
        json!({ "sliding_window": 600 }),
        json!({ "max_position_embeddings": 8192 }),
    ];
    for mut options in windows {
        options["model_type"] = "mistral".into();
        options["architectures"] = json!(["MistralForCausalLM"]);
        agrees(&Tiny::new(options), plain_frequencies(1e4), &[9, 1], DType::F32);
    }
}

#[test]
fn qwen2s_biases_and_qwen3s_norms_are_honoured() {
    for family in ["qwen2", "qwen3"] {
        let options = json!({ "model_type": family, "sliding_window": 4, "use_sliding_window": false });
        agrees(&Tiny::new(options), plain_frequencies(1e4), &[9, 1], DType::F32);
    }
}

#[test]
fn quantizing_loses_nothing_of_weights_that_blocks_can_hold() {
    for (quantize, bits) in [(Quantize::Q8_0, 8), (Quantize::Q4_0, 4)] {
        let tiny = Tiny::new(json!({})).on_grid(bits);
        let source = Source::open(tiny.name()).unwrap();
        agrees_from(&source, Some(quantize), &tiny, plain_frequencies(1e4), &[9, 1], DType::F32);
        agrees_from(&source, Some(quantize), &tiny, plain_frequencies(1e4), &[40], DType::F16);
        let size = |quantize| {
            Model::load(&SESSIONS[0], &source, Config::read(&source).unwrap(), quantize).unwrap().size()
        };
        assert!(size(Some(quantize)).bytes * 16 < size(None).bytes * (bits as usize + 3));
    }
}

#[test]
fn the_perplexity_is_that_of_the_reference() {
    let (tiny, tokens) = (Tiny::new(json!({})), (0..530).map(|at| at * at % 47).collect::<Vec<u32>>());
    fs::write(tiny.path("text"), tokens.iter().map(|token| format!("t{token}\n")).collect::<String>())
        .unwrap();
    let surprise = |(logits, &next): (Vec<f64>, &u32)| {
        logits.iter().map(|logit| logit.exp()).sum::<f64>().ln() - logits[next as usize]
    };
    let total: f64 =
        tiny.logits(&tokens, plain_frequencies(1e4)).into_iter().zip(&tokens[1..]).map(surprise).sum();
    let got = report(tiny.program(&["--perplexity"]).arg(tiny.path("text")))["perplexity"].as_f64().unwrap();
    assert!((got / (total / 529.0).exp() - 1.0).abs() < 1e-4, "{got}");
}

#[test]
fn rope_scaling_is_honoured_in_the_old_and_the_new_spelling() {
    // The wavelengths are 6, 14, 29, 63, 135 and 292: two are kept, two blended and two divided.
    let scaled = plain_frequencies(100.0).map(|frequency| match TAU / frequency {
        ..16.0 => frequency,
        64.0.. => frequency / 8.0,
        wavelength => {
            let smooth = (64.0 / wavelength - 1.0) / 3.0;
            (1.0 - smooth) * frequency / 8.0 + smooth * frequency
        }
    });
    let mut llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    agrees(&Tiny::new(json!({ "rope_theta": 100, "rope_scaling": llama3 })), scaled, &[40, 1], DType::F32);
    llama3["rope_theta"] = json!(100);
    agrees(&Tiny::new(json!({ "rope_parameters": llama3 })), scaled, &[40, 1], DType::F32);
    agrees(
        &Tiny::new(json!({ "rope_parameters": llama3, "rope_scaling": {} })),
        scaled,
        &[40, 1],
        DType::F32,
    );
    // As in transformers, a `rope_scaling` that is not empty replaces all of `rope_parameters`.
    let both = json!({ "rope_parameters": { "rope_theta": 100 }, "rope_scaling": { "type": "default" } });
    agrees(&Tiny::new(both), plain_frequencies(1e4), &[40, 1], DType::F32);
    let linear = Tiny::new(json!({ "rope_scaling": { "type": "linear", "factor": 4 } }));
    agrees(&linear, plain_frequencies(1e4).map(|frequency| frequency / 4.0), &[40, 1], DType::F32);
}

#[test]
fn samples_follow_the_softmax_at_their_temperature() {
    let session = SESSIONS.last().unwrap();
    let logits = session.tensor(&[0.1f32, 0.2, 0.7].map(|share| 2.0 * share.ln()), [3]).unwrap();
    let (logits, mut rng) = (logits.broadcast_to([2000, 3]).unwrap(), StdRng::seed_from_u64(0));
    for (top_k, top_p, means) in
        [(3, 1.0, [200, 400, 1400]), (2, 1.0, [0, 444, 1556]), (2, 0.75, [0, 0, 2000])]
    {
        let mut sampler = Sampler::new(session, Sampling { temperature: 2.0, top_k, top_p }, 2000).unwrap();
        let mut counts = [0i32; 3];
        sampler
            .pick(&logits, |_| rng.random())
            .unwrap()
            .into_iter()
            .for_each(|token| counts[token as usize] += 1);
        // Four standard deviations of the widest count.
        let is_near = |(count, mean): (&i32, i32)| (count - mean).abs() < 82 && (*count == 0) == (mean == 0);
        assert!(counts.iter().zip(means).all(is_near), "{counts:?}");
    }
}

#[test]
fn the_program_reports_the_greedy_tokens_and_streams_their_text() {
    let tiny = Tiny::new(json!({}));
    let options = ["--raw", "--prompt", "t3 t1 t4", "--tokens", "6"];
    let (report, tokens) = (report(&mut tiny.program(&options)), tiny.greedy(&[3, 1, 4], 6));
    let text: String = tokens.iter().map(|token| format!(" t{token}")).collect();
    assert_eq!((&report["tokens"], &report["text"]), (&json!(tokens), &json!(text)));
    for figure in ["first_token_s", "prefill_tok_s", "decode_tok_s"] {
        assert!(report[figure].as_f64().unwrap() > 0.0);
    }
    assert_eq!(String::from_utf8(tiny.program(&options).output().unwrap().stdout).unwrap(), text + "\n");
}

#[test]
fn a_profile_names_the_operators_and_leaves_a_trace() {
    let tiny = Tiny::new(json!({}));
    let run = |trace: &str| {
        let mut program = tiny.program(&["--raw", "--prompt", "t3 t1 t4", "--tokens", "6", "--profile"]);
        program.arg(tiny.path(trace));
        program
    };
    let table = String::from_utf8(run("trace.json").output().unwrap().stderr).unwrap();
    assert!(
        ["linear", "attention", "roofline", "compiles"].iter().all(|word| table.contains(word)),
        "{table}"
    );
    let trace: serde_json::Value =
        serde_json::from_slice(&fs::read(tiny.path("trace.json")).unwrap()).unwrap();
    assert_eq!(
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "sample").count(),
        6
    );
    crate::refused(&mut run("absent/trace.json"), &["cannot write", "absent"]);
}

#[test]
fn an_answer_ends_at_a_stop_token_or_when_the_context_is_full() {
    let tiny = Tiny::new(json!({ "max_position_embeddings": 6 }));
    let (options, tokens) = (["--raw", "--prompt", "t3 t1 t4"], tiny.greedy(&[3, 1, 4], 4));
    assert_eq!(report(&mut tiny.program(&options))["tokens"], json!(tokens));
    tiny.write("generation_config.json", &json!({ "eos_token_id": [999, tokens[0]] }));
    let stopped = report(&mut tiny.program(&options));
    assert_eq!((&stopped["tokens"], &stopped["text"]), (&json!(tokens[..1]), &json!("")));
}

#[test]
fn the_chat_template_wraps_the_prompt() {
    let tiny = Tiny::new(json!({}));
    let template =
        "{{ bos_token }} {{ messages[0].content.strip() }}{% if add_generation_prompt %} t9{% endif %}";
    tiny.write(
        "tokenizer_config.json",
        &json!({ "bos_token": { "content": "t7" }, "chat_template": template }),
    );
    let answer = || report(&mut tiny.program(&["--prompt", "t3", "--tokens", "4"]))["tokens"].take();
    assert_eq!(answer(), json!(tiny.greedy(&[7, 3, 9], 4)));
    fs::write(tiny.path("chat_template.jinja"), "t5 {{ messages[0].content }} t2").unwrap();
    assert_eq!(answer(), json!(tiny.greedy(&[5, 3, 2], 4)));
}

#[test]
fn a_stream_joins_bytes_into_characters_and_survives_invalid_ones() {
    let tiny = Tiny::new(json!({}));
    let vocab = json!({ "a": 0, "<0x0A>": 1, "<0xC3>": 2, "<0xA9>": 3, "\u{fffd}": 4 });
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "a" });
    tiny.write(
        "tokenizer.json",
        &json!({ "version": "1.0", "decoder": { "type": "ByteFallback" }, "model": model }),
    );
    let text = Text::read(&Source::open(tiny.name()).unwrap()).unwrap();
    let mut stream = text.stream(&[4]);
    let pieces = [0, 2, 3, 1, 2, 0, 2].map(|token| stream.push(token).unwrap());
    assert_eq!(pieces, ["a", "", "\u{e9}", "\n", "", "\u{fffd}a", ""]);
    assert_eq!(stream.rest().unwrap(), "\u{fffd}");
}
