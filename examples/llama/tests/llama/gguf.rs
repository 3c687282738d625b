//! GGUF files: sound ones give what their checkpoint does, and damaged ones a quick error.

use std::{fs, path::Path};

use kiln::{DType, f16};
use kiln_llama::{Config, DEFAULT_MODEL, Source, Text};
use serde_json::{Value, json};

use crate::{
    not_run, program,
    reference::plain_frequencies,
    refused, report,
    results::agrees_from,
    tiny::{
        CHOSEN, EXPERTS, HEAD_DIM, HEADS, HIDDEN, INTERMEDIATE, KEY_HEADS, LAYERS, OF_EXPERT, Tiny,
        VOCABULARY,
    },
};

const F32: u32 = 0;
const F16: u32 = 1;
const Q4_0: u32 = 2;
const Q8_0: u32 = 8;

/// A file's keys, and the name, shape, type and bytes of each tensor.
#[derive(Clone)]
struct File {
    keys: Value,
    tensors: Vec<(String, Vec<usize>, u32, Vec<u8>)>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The number of its type, and its bytes.
fn value(json: &Value) -> (u32, Vec<u8>) {
    match json {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let head = [&value(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| value(item).1)).collect())
        }
        _ if json.is_u64() => (4, (json.as_u64().unwrap() as u32).to_le_bytes().into()),
        _ => (6, (json.as_f64().unwrap() as f32).to_le_bytes().into()),
    }
}

/// `values` as `kind`. Blocks need those of [`Tiny::on_grid`].
fn encode(values: &[f32], kind: u32) -> Vec<u8> {
    let blocks = |steps: f32, numbers: &dyn Fn(&[f32]) -> Vec<u8>| {
        values
            .chunks(32)
            .flat_map(|block| [&f16::from_f32(1.0 / steps).to_le_bytes()[..], &numbers(block)].concat())
            .collect()
    };
    let nibble = |value: f32| (value * 32.0 + 8.0) as u8;
    match kind {
        F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        Q4_0 => blocks(32.0, &|block| {
            (0..16).map(|at| nibble(block[at]) | (nibble(block[at + 16]) << 4)).collect()
        }),
        _ => blocks(512.0, &|block| block.iter().map(|value| (value * 512.0) as i8 as u8).collect()),
    }
}

impl File {
    /// `tiny`, in a mix of types that keeps the values and the gate apart from their neighbours in its first layer.
    fn of(tiny: &Tiny) -> Self {
        let family = &*tiny.config["model_type"].as_str().unwrap().replace('_', "");
        let mut keys = json!({ "general.architecture": family });
        let sizes = json!({
            "block_count": LAYERS, "embedding_length": HIDDEN, "feed_forward_length": INTERMEDIATE, "context_length": 600,
            "attention.head_count": HEADS, "attention.head_count_kv": KEY_HEADS, "attention.key_length": HEAD_DIM,
            "attention.layer_norm_rms_epsilon": 1e-3,
        });
        sizes
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, size)| keys[format!("{family}.{key}")] = size.clone());
        let mut weights = tiny.weights.clone();
        if family == "qwen3moe" {
            let sizes = [("count", EXPERTS), ("used_count", CHOSEN), ("feed_forward_length", OF_EXPERT)];
            sizes.into_iter().for_each(|(key, size)| keys[format!("{family}.expert_{key}")] = size.into());
            weights = tiny.stacked(&[
                ("gate_exps.weight", &["gate"]),
                ("up_exps.weight", &["up"]),
                ("down_exps.weight", &["down"]),
            ]);
        }
        let mut tokens: Vec<_> =
            "<unk> <s> </s> ▁ a b ▁a ab ▁ab ba <0xC3> <0xA9>".split(' ').map(String::from).collect();
        tokens.extend((tokens.len()..VOCABULARY).map(|id| format!("▁t{id}")));
        let tokenizer = json!({
            "model": "llama", "tokens": tokens, "bos_token_id": 1, "token_type": [2, 3, 3],
            "scores": (0..VOCABULARY).map(|id| if id == 9 { 1.0 } else { -(id as f64) - 0.5 }).collect::<Vec<_>>(),
        });
        let file = Self { keys, tensors: Vec::new() }.with("tokenizer.ggml.", tokenizer);
        let tensor = |(name, (shape, values)): (&String, &(Vec<usize>, Vec<kiln::bf16>))| {
            let renames = "model.embed_tokens token_embd lm_head output model.norm output_norm model.layers blk \
                input_layernorm attn_norm post_attention_layernorm ffn_norm self_attn. attn_ mlp.gate. ffn_gate_inp. mlp. ffn_ o_proj output _proj. .";
            let renames: Vec<_> = renames.split_whitespace().collect();
            let name = renames.chunks(2).fold(name.clone(), |name, pair| name.replace(pair[0], pair[1]));
            let (row, is_woven) = (values.len() / shape[0], name.contains("_q.") || name.contains("_k."));
            let source = |at: usize| match (at / row % HEAD_DIM, is_woven && family == "llama") {
                (own, true) => at - own * row + (own / 2 + own % 2 * HEAD_DIM / 2) * row,
                _ => at,
            };
            let kind = match (shape.len(), &*name) {
                (1, _) => F32,
                (_, "blk.0.ffn_gate.weight" | "blk.0.ffn_gate_exps.weight") => F16,
                (_, "blk.0.attn_v.weight" | "token_embd.weight" | "output.weight") => Q8_0,
                _ => Q4_0,
            };
            let values: Vec<_> = (0..values.len()).map(|at| values[source(at)].to_f32()).collect();
            (name, shape.clone(), kind, encode(&values, kind))
        };
        Self { tensors: weights.iter().map(tensor).collect(), ..file }
    }

    fn with(mut self, prefix: &str, keys: Value) -> Self {
        keys.as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| self.keys[format!("{prefix}{key}")] = value.clone());
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let (keys, mut data) = (self.keys.as_object().unwrap(), Vec::new());
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend(
            [self.tensors.len(), keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()),
        );
        for (key, (kind, value)) in keys.iter().map(|(key, json)| (key, value(json))) {
            bytes.extend([string(key), kind.to_le_bytes().into(), value].concat());
        }
        for (name, shape, kind, stored) in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            bytes.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            bytes.extend(shape.iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
            bytes.extend(kind.to_le_bytes().into_iter().chain((data.len() as u64).to_le_bytes()));
            data.extend(stored);
        }
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, data].concat()
    }
}

fn open(path: &Path, bytes: &[u8]) -> anyhow::Result<Source> {
    fs::write(path, bytes).unwrap();
    Source::open(path.to_str().unwrap())
}

#[test]
fn a_file_of_mixed_types_gives_the_logits_of_its_checkpoint() {
    let biased = json!({ "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true });
    let experts = json!({ "model_type": "qwen3_moe", "norm_topk_prob": true });
    for options in [biased, experts, json!({ "model_type": "qwen2" }), json!({ "model_type": "qwen3" })] {
        let tiny = Tiny::new(options).on_grid(4);
        let (mut file, divisors) = (File::of(&tiny), [1.0, 1.0, 2.0, 4.0, 8.0, 8.0]);
        file.tensors.push(("rope_freqs.weight".into(), vec![6], F32, encode(&divisors, F32)));
        let frequencies =
            std::array::from_fn(|pair| plain_frequencies(1e4)[pair] / f64::from(divisors[pair]));
        agrees_from(
            &open(&tiny.path("m.gguf"), &file.bytes()).unwrap(),
            None,
            &tiny,
            frequencies,
            &[9, 1],
            DType::F32,
        );
    }
}

#[test]
fn a_file_in_parts_opens_by_any_of_them() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let (whole, path) =
        (File::of(&tiny), |number: usize| tiny.path(&format!("my-model-{number:05}-of-00003.gguf")));
    let part = |number: usize, tensors: &[_]| {
        let keys = json!({ "no": number, "count": 3, "tensors.count": whole.tensors.len() });
        File { keys: if number == 0 { whole.keys.clone() } else { json!({}) }, tensors: tensors.to_vec() }
            .with("split.", keys)
            .bytes()
    };
    let (head, tail) = whole.tensors.split_at(7);
    fs::write(path(1), part(0, &[])).unwrap();
    let refusal = |number, bytes: &[u8]| format!("{:#}", open(&path(number), bytes).err().unwrap());
    assert!(refusal(2, &part(1, head)).contains("my-model-00003-of-00003.gguf"));
    assert!(refusal(3, &part(1, head)).contains("another part"));
    assert!(refusal(3, &part(2, head)).contains("two of them have"));
    assert!(refusal(3, &part(2, &tail[1..])).contains("but the first says"));
    let source = open(&path(3), &part(2, tail)).unwrap();
    agrees_from(&source, None, &tiny, plain_frequencies(1e4), &[9, 1], DType::F32);
}

#[test]
fn the_program_takes_its_tokenizer_template_and_stop_token_from_the_file() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let (path, answer) = (tiny.path("m.gguf"), tiny.greedy(&[1, 8, 2], 2));
    let template = json!({ "chat_template": "{{ bos_token }}{{ messages[0].content }}</s>", "ggml.eos_token_id": answer[1] });
    let source = open(&path, &File::of(&tiny).with("tokenizer.", template).bytes()).unwrap();
    // `ba` has the best score, and a letter that is no piece becomes its bytes.
    assert_eq!(Text::read(&source).unwrap().encode("ab aba é").unwrap(), [1, 8, 6, 9, 3, 10, 11]);
    let run = || program(&["--model", path.to_str().unwrap(), "--prompt", "ab"]);
    assert_eq!(report(&mut run())["tokens"], json!(answer[..if answer[0] == answer[1] { 1 } else { 2 }]));
    refused(run().args(["--quantize", "q8_0"]), &["token_embd.weight", "Q8_0 already"]);
}

#[test]
fn a_files_template_may_have_crlf() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let template = json!({ "chat_template": "{% if true %}\r\n{{ bos_token }}\r\n{% endif %}\r\na\r\n" });
    let source = open(&tiny.path("m.gguf"), &File::of(&tiny).with("tokenizer.", template).bytes()).unwrap();
    assert_eq!(Text::read(&source).unwrap().chats(&source, &[""]).unwrap().unwrap(), ["<s>\na"]);
}

#[test]
fn byte_pairs_group_digits_as_their_kind_does() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let tokenizer = json!({ "model": "gpt2", "tokens": ["1", "<s>", "11", "1111", "Ġ"], "merges": ["1 1", "11 11"], "token_type": [1, 3] });
    for (pre, tokens) in
        [("gpt-2", &[3, 4][..]), ("llama-bpe", &[1, 2, 0, 0, 4]), ("qwen2", &[0, 0, 0, 0, 4])]
    {
        let file = File::of(&tiny)
            .with("tokenizer.ggml.", tokenizer.clone())
            .with("tokenizer.ggml.", json!({ "pre": pre }));
        let text = Text::read(&open(&tiny.path("m.gguf"), &file.bytes()).unwrap()).unwrap();
        assert_eq!(text.encode("1111 ").unwrap(), tokens, "{pre}");
    }
}

#[test]
fn the_default_models_tokenizer_is_the_same_from_a_file() {
    let (source, text) =
        match Source::open(DEFAULT_MODEL).and_then(|source| Ok((Text::read(&source)?, source))) {
            Ok((text, source)) => (source, text),
            Err(error) => return not_run(&format!("the test of {DEFAULT_MODEL}: {error:#}")),
        };
    let json: Value =
        serde_json::from_slice(&fs::read(source.path().join("tokenizer.json")).unwrap()).unwrap();
    let mut tokens: Vec<_> = json["model"]["vocab"].as_object().unwrap().iter().collect();
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let keys = json!({
        "model": "gpt2", "pre": "smollm", "tokens": tokens.iter().map(|(token, _)| token).collect::<Vec<_>>(),
        "merges": json["model"]["merges"], "token_type": vec![3; json["added_tokens"].as_array().unwrap().len()],
    });
    let (file, folder) = (
        File { keys: json!({}), tensors: Vec::new() }.with("tokenizer.ggml.", keys),
        tempfile::tempdir().unwrap(),
    );
    let ours = Text::read(&open(&folder.path().join("m.gguf"), &file.bytes()).unwrap()).unwrap();
    let sample = "<|im_start|>It's 1,024.5 °C  in\tthe kiln — 窯 🔥\r\n\n  fn main() {}<|im_end|>";
    assert_eq!(ours.encode(sample).unwrap(), text.encode(sample).unwrap());
}

#[test]
fn a_damaged_or_unsupported_file_is_refused_with_the_cause() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let (file, path) = (File::of(&tiny), tiny.path("m.gguf"));
    let whole = file.bytes();
    let after = |name: &str| {
        whole.windows(name.len()).position(|bytes| bytes == name.as_bytes()).unwrap() + name.len()
    };
    let patched = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    let (huge, tensor) = ((1u64 << 60).to_le_bytes(), after("token_embd.weight"));
    let keyed = |keys| file.clone().with("", keys).bytes();
    let cases = [
        (Vec::new(), "cut short"),
        (whole[..300].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "the tensor `output_norm.weight` ends at"),
        (patched(0, b"GGML"), "no GGUF file"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(4, &[1]), "version 1"),
        (patched(8, &huge), "the number of tensors is 1152921504606846976, beyond the file's size"),
        (patched(24, &huge), "key number 0: it is cut short or damaged: the length of a string"),
        (
            patched(after("ggml.tokens") + 8, &huge),
            "`tokenizer.ggml.tokens`: it is cut short or damaged: the length of a list",
        ),
        (patched(tensor, &[9]), "9 dimensions"),
        (patched(tensor + 12, &huge), "beyond the file's size"),
        (patched(tensor + 20, &[16]), "`token_embd.weight`: its type is IQ2_XXS"),
        (patched(tensor + 20, &[12]), "no whole Q4_K blocks"),
        (patched(tensor + 24, &[0xff; 8]), "`token_embd.weight` ends at"),
        (patched(tensor + 24, &[0; 8]), "overlap"),
        (keyed(json!({ "general.alignment": 0 })), "`general.alignment`"),
        (keyed(json!({ "general.architecture": "gemma" })), "`gemma`"),
        (keyed(json!({ "split.count": 2 })), "`-00001-of-00002.gguf`"),
        (keyed(json!({ "llama.expert_count": 8 })), "`llama.expert_count`"),
        (keyed(json!({ "llama.rope.scaling.type": "yarn" })), "`yarn`"),
        (keyed(json!({ "llama.block_count": 4_000_000_000u32 })), "no tensor `blk.2."),
        (keyed(json!({ "tokenizer.ggml.model": "bert" })), "`bert`"),
        (keyed(json!({ "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "tekken" })), "`tekken`"),
    ];
    for (bytes, words) in cases {
        fs::write(&path, bytes).unwrap();
        refused(&mut program(&["--model", path.to_str().unwrap(), "--raw", "--prompt", "ab"]), &[words]);
    }
    refused(&mut program(&["--model", "absent/model.gguf"]), &["no file `absent/model.gguf`"]);
}

#[test]
fn no_byte_of_a_header_can_make_a_reader_panic() {
    let tiny = Tiny::new(json!({})).on_grid(4);
    let mut file = File::of(&tiny);
    file.tensors.retain(|(name, ..)| name == "token_embd.weight");
    let whole = file.bytes();
    let read = |bytes: &[u8]| {
        open(&tiny.path("m.gguf"), bytes).and_then(|source| Config::read(&source).and(Text::read(&source)))
    };
    let mut refusals = 0;
    for at in 0..whole.len() - file.tensors[0].3.len() {
        assert!(read(&whole[..at]).is_err());
        refusals += [0, 0xff]
            .into_iter()
            .filter(|&byte| read(&[&whole[..at], &[byte], &whole[at + 1..]].concat()).is_err())
            .count();
    }
    assert!(read(&whole).is_ok() && refusals > 500);
}
