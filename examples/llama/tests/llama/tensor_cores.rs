//! Where the matmuls of a prompt go by default, on GPUs that are only posed.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::Write,
    sync::{Arc, Mutex},
};

use kiln::{
    DType, Session,
    kernel::kiln_launch::{Observer, Ran},
    tune::Timing,
};
use kiln_check::{
    cuda::Arch,
    offline::{Offline, Target},
    say,
    simulator::in_own_process,
    vulkan::Family,
};
use kiln_llama::{Arithmetic, Batch, Config, Model, Quantize, Source};
use serde_json::json;
use tempfile::TempDir;

const GPUS: [(&str, Target, DType); 8] = [
    ("H100", Target::Cuda(Arch::Sm90a), DType::BF16),
    ("RTX 4090", Target::Cuda(Arch::Sm89), DType::BF16),
    ("T4", Target::Cuda(Arch::Sm75), DType::F16),
    ("NVIDIA under Vulkan", Target::Vulkan(Family::Nvidia), DType::F16),
    ("RDNA 3", Target::Vulkan(Family::Rdna3), DType::F16),
    ("Arc A", Target::Vulkan(Family::Alchemist), DType::F16),
    ("Arc B", Target::Vulkan(Family::Battlemage), DType::F16),
    ("Apple", Target::Metal, DType::F16),
];

/// One of Llama-3-8B's 32 layers and a 32nd of its vocabulary, so the same shares of the work. The weights are zeros in bf16.
fn slice_of_8b() -> TempDir {
    let (hidden, intermediate, keys, vocabulary) = (4096, 14336, 1024, 128_256 / 32);
    let folder = TempDir::new().unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let shapes: [(&str, &[usize]); 12] = [
        ("lm_head", &[vocabulary, hidden]),
        ("model.embed_tokens", &[vocabulary, hidden]),
        ("model.norm", &[hidden]),
        ("model.layers.0.input_layernorm", &[hidden]),
        ("model.layers.0.post_attention_layernorm", &[hidden]),
        ("model.layers.0.self_attn.q_proj", &[hidden, hidden]),
        ("model.layers.0.self_attn.k_proj", &[keys, hidden]),
        ("model.layers.0.self_attn.v_proj", &[keys, hidden]),
        ("model.layers.0.self_attn.o_proj", &[hidden, hidden]),
        ("model.layers.0.mlp.gate_proj", &[intermediate, hidden]),
        ("model.layers.0.mlp.up_proj", &[intermediate, hidden]),
        ("model.layers.0.mlp.down_proj", &[hidden, intermediate]),
    ];
    let mut end = 0;
    let entry = |(name, shape): (&str, &[usize])| {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        (format!("{name}.weight"), json!({ "dtype": "BF16", "shape": shape, "data_offsets": [start, end] }))
    };
    let header = serde_json::to_vec(&BTreeMap::from(shapes.map(entry))).unwrap();
    let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&[&header.len().to_le_bytes()[..], &header].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

/// The variant and the FLOPs of each call that multiplies matrices.
#[derive(Default)]
struct Matmuls(Mutex<Vec<(&'static str, usize)>>);

impl Observer for Matmuls {
    fn ran(&self, call: &Ran) {
        if ["linear", "attention", "paged_attention"].contains(&call.op) {
            self.0.lock().unwrap().push((call.variant, call.cost.flops));
        }
    }
}

#[test]
fn tensor_cores_take_the_prompt_of_an_8b_model_by_default() {
    // A posed GPU keeps its uploads until the process ends.
    let Some(name) = in_own_process(&GPUS.map(|gpu| gpu.0)) else { return };
    let (_, target, expected) = GPUS.into_iter().find(|gpu| gpu.0 == name).unwrap();
    let (folder, gpu) = (slice_of_8b(), Offline::new(target));
    let source = Source::open(folder.path().to_str().unwrap()).unwrap();
    let session = Session::from_client(&gpu.context().client()).unwrap();
    let log = Arc::new(Matmuls::default());
    session.context().observe(log.clone(), Timing::Sampled).unwrap();
    for quantize in [None, Some(Quantize::Q4_0)] {
        let mut model = Model::load(&session, &source, Config::read(&source).unwrap(), quantize).unwrap();
        let dtype = model.choose_dtype(None).unwrap();
        assert_eq!(dtype, expected);
        for tokens in [40, 512, 2000] {
            let mut batch =
                Batch::new(&model, &[tokens], Arithmetic { dtype, ..Arithmetic::default() }).unwrap();
            gpu.launches();
            batch.feed(0, &vec![0; tokens]).unwrap();
            session.sync().unwrap();
            session.context().inform_observer().unwrap();
            let matmuls = std::mem::take(&mut *log.0.lock().unwrap());
            let all: usize = matmuls.iter().map(|(_, flops)| flops).sum();
            assert!(all >= 2 * tokens * model.size().layer_weights, "{matmuls:?}");
            let fast = || matmuls.iter().filter(|(variant, _)| variant.starts_with("mma"));
            let share = fast().map(|(_, flops)| flops).sum::<usize>() as f64 / all as f64;
            assert!(share > 0.95, "{share} of {tokens} tokens with {quantize:?}: {matmuls:?}");

            // Each of those calls must have launched a kernel that has the instruction.
            let (launches, mut kernels) = (gpu.launches(), HashMap::new());
            let multiplies = launches.iter().filter(|launch| {
                *kernels.entry(launch.kernel.id()).or_insert_with(|| {
                    let code = launch.kernel.define().body.to_string();
                    code.contains("mma.sync") || code.contains("matrix.multiply_accumulate")
                })
            });
            assert_eq!(multiplies.count(), fast().count());
            if tokens == 512 {
                let weights = quantize.map_or("float".into(), |quantize| quantize.format().to_string());
                say(&format!("{name}, posed, with {weights} weights: {:.2}% on tensor cores", 100.0 * share));
            }
        }
    }
}
