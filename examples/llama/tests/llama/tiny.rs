//! A small model with random weights, written as a checkpoint. Its tokens are the words `t0`, `t1`...

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use kiln::bf16;
use rand::{Rng, SeedableRng, rngs::StdRng};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const VOCABULARY: usize = 50;
pub const HIDDEN: usize = 64;
pub const INTERMEDIATE: usize = 160;
pub const LAYERS: usize = 2;
pub const HEADS: usize = 8;
pub const KEY_HEADS: usize = 2;
/// Not `HIDDEN / HEADS`, so that the two are never confused.
pub const HEAD_DIM: usize = 12;

pub const EXPERTS: usize = 6;
pub const CHOSEN: usize = 2;
pub const OF_EXPERT: usize = 96;

pub struct Tiny {
    pub config: Value,
    /// The shape and the values of each tensor.
    pub weights: BTreeMap<String, (Vec<usize>, Vec<bf16>)>,
    folder: TempDir,
}

impl Tiny {
    /// The model whose config.json has `options` too, in one file.
    pub fn new(options: Value) -> Self {
        let mut config = json!({
            "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
            "num_key_value_heads": KEY_HEADS, "head_dim": HEAD_DIM, "max_position_embeddings": 600,
            "rms_norm_eps": 1e-3,
        });
        if options["model_type"] == "qwen3_moe" {
            let sizes = [
                ("num_experts", EXPERTS),
                ("num_experts_per_tok", CHOSEN),
                ("moe_intermediate_size", OF_EXPERT),
            ];
            sizes.into_iter().for_each(|(name, size)| config[name] = size.into());
        }
        config.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let mut rng = StdRng::seed_from_u64(0);
        let fill = |(name, shape): (String, Vec<usize>)| {
            let range = if name.ends_with("norm.weight") { 0.5..1.5 } else { -0.25..0.25 };
            let values = (0..shape.iter().product()).map(|_| bf16::from_f32(rng.random_range(range.clone())));
            let values = values.collect();
            (name, (shape, values))
        };
        let weights = shapes(&config).into_iter().map(fill).collect();
        let tiny = Self { config, weights, folder: TempDir::new().unwrap() };

        let vocab: BTreeMap<_, _> = (0..VOCABULARY).map(|id| (format!("t{id}"), id)).collect();
        let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "t0" });
        tiny.write(
            "tokenizer.json",
            &json!({ "version": "1.0", "pre_tokenizer": { "type": "WhitespaceSplit" }, "model": model }),
        );
        tiny.write("config.json", &tiny.config);
        tiny.save("model.safetensors", |_| true);
        tiny
    }

    /// The same model with its matrices rounded to what blocks of these `bits` hold exactly, and its tables to 8.
    pub fn on_grid(mut self, bits: u32) -> Self {
        for (name, (_, values)) in self.weights.iter_mut().filter(|(_, (shape, _))| shape.len() == 2) {
            let (steps, extreme) =
                if bits == 4 && name.contains("layers") { (32.0, -8.0) } else { (512.0, 127.0f32) };
            for (at, value) in values.iter_mut().enumerate() {
                let most = extreme.abs() - 1.0;
                let number = if at % 32 == at / 32 % 32 {
                    extreme
                } else {
                    (value.to_f32() * steps).round().clamp(-most, most)
                };
                *value = bf16::from_f32(number / steps);
            }
        }
        self.save("model.safetensors", |_| true);
        self
    }

    /// Its weights, with each layer's experts in one tensor of each of these names, which holds these parts of each.
    pub fn stacked(&self, stacks: &[(&str, &[&str])]) -> BTreeMap<String, (Vec<usize>, Vec<bf16>)> {
        let mut weights = self.weights.clone();
        for (layer, (name, parts)) in
            (0..LAYERS).flat_map(|layer| stacks.iter().map(move |stack| (layer, stack)))
        {
            let names = (0..EXPERTS).flat_map(|expert| {
                parts
                    .iter()
                    .map(move |part| format!("model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"))
            });
            let (shapes, values): (Vec<_>, Vec<_>) = names.map(|name| weights.remove(&name).unwrap()).unzip();
            let shape = vec![EXPERTS, parts.len() * shapes[0][0], shapes[0][1]];
            weights.insert(format!("model.layers.{layer}.mlp.{name}"), (shape, values.concat()));
        }
        weights
    }

    /// The same model in two files and an index.
    pub fn sharded(self) -> Self {
        let shard = |name: &str| if name.contains("k_proj") { "a.safetensors" } else { "b.safetensors" };
        for file in ["a.safetensors", "b.safetensors"] {
            self.save(file, |name| shard(name) == file);
        }
        let map: BTreeMap<_, _> = self.weights.keys().map(|name| (name, shard(name))).collect();
        self.write("model.safetensors.index.json", &json!({ "weight_map": map }));
        fs::remove_file(self.path("model.safetensors")).unwrap();
        self
    }

    pub fn name(&self) -> &str {
        self.folder.path().to_str().unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, json: &Value) {
        fs::write(self.path(file), json.to_string()).unwrap();
    }

    /// Writes the weights that `keep` names to `file`.
    pub fn save(&self, file: &str, keep: impl Fn(&str) -> bool) {
        let bytes = |values: &[bf16]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        let kept = self.weights.iter().filter(|(name, _)| keep(name));
        let tensors: Vec<_> = kept.map(|(name, (shape, values))| (name, shape, bytes(values))).collect();
        let views = tensors
            .iter()
            .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::BF16, shape.to_vec(), bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &self.path(file)).unwrap();
    }

    /// The program, on this model.
    pub fn program(&self, options: &[&str]) -> Command {
        crate::program(&[&["--model", self.name()], options].concat())
    }
}

fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let mut shapes = vec![
        ("model.embed_tokens.weight".into(), vec![VOCABULARY, HIDDEN]),
        ("model.norm.weight".into(), vec![HIDDEN]),
    ];
    if config["tie_word_embeddings"] != true {
        shapes.push(("lm_head.weight".into(), vec![VOCABULARY, HIDDEN]));
    }
    let [queries, keys] = ["num_attention_heads", "num_key_value_heads"]
        .map(|name| HEAD_DIM * config[name].as_u64().unwrap_or(1) as usize);
    let projections = [
        ("self_attn.q", queries, HIDDEN),
        ("self_attn.k", keys, HIDDEN),
        ("self_attn.v", keys, HIDDEN),
        ("self_attn.o", HIDDEN, queries),
        ("mlp.gate", INTERMEDIATE, HIDDEN),
        ("mlp.up", INTERMEDIATE, HIDDEN),
        ("mlp.down", HIDDEN, INTERMEDIATE),
    ];
    for index in 0..LAYERS {
        let layer = format!("model.layers.{index}");
        let is_sparse = config["model_type"] == "qwen3_moe" && config["mlp_only_layers"] != json!([index]);
        if is_sparse {
            shapes.push((format!("{layer}.mlp.gate.weight"), vec![EXPERTS, HIDDEN]));
            for (part, shape) in
                [("gate", [OF_EXPERT, HIDDEN]), ("up", [OF_EXPERT, HIDDEN]), ("down", [HIDDEN, OF_EXPERT])]
            {
                shapes.extend((0..EXPERTS).map(|expert| {
                    (format!("{layer}.mlp.experts.{expert}.{part}_proj.weight"), shape.to_vec())
                }));
            }
        }
        shapes.extend(
            ["input", "post_attention"]
                .map(|norm| (format!("{layer}.{norm}_layernorm.weight"), vec![HIDDEN])),
        );
        if config["model_type"] == "qwen3" || config["model_type"] == "qwen3_moe" {
            shapes.extend(
                ["q", "k"].map(|part| (format!("{layer}.self_attn.{part}_norm.weight"), vec![HEAD_DIM])),
            );
        }
        for (name, outputs, inputs) in projections.into_iter().take(if is_sparse { 4 } else { 7 }) {
            shapes.push((format!("{layer}.{name}_proj.weight"), vec![outputs, inputs]));
            let has_bias = config["model_type"] == "qwen2" && name.ends_with(['q', 'k', 'v']);
            if has_bias || config[if name.starts_with("mlp") { "mlp_bias" } else { "attention_bias" }] == true
            {
                shapes.push((format!("{layer}.{name}_proj.bias"), vec![outputs]));
            }
        }
    }
    shapes
}
