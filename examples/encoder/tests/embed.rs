//! The program, on the default model from the hub.

use std::{
    fs,
    io::Write,
    process::{Command, Output},
};

use kiln::{Backend, Session, kernel_cache, tune::Policy};
use kiln_encoder::{Config, DEFAULT_MODEL, Model, Source};
use serde_json::{Value, json};
use tempfile::TempDir;

const FILES: [&str; 7] = [
    "model.safetensors",
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

/// For each of the [`texts`], what transformers gives in `f64`: the number of tokens, and every 48th value of their
/// normalized mean.
const EMBEDDINGS: [(usize, [f64; 8]); 4] = [
    (11, [0.001721, 0.008522, 0.033789, -0.036769, -0.111523, 0.006213, 0.000106, 0.036744]),
    (13, [-0.088626, -0.081054, 0.014165, -0.038555, 0.031447, 0.11164, 0.028414, 0.017346]),
    (2, [-0.118838, 0.063324, 0.029042, 0.007964, -0.086478, 0.069688, -0.022747, -0.104721]),
    (256, [0.012821, -0.03, 0.013879, 0.091949, 0.017037, 0.080728, -0.040569, -0.006733]),
];

/// The same values of the state of the first text's first token.
const FIRST_TOKEN: [f64; 8] = [0.03289, 0.02203, 0.07713, -0.11497, -0.54591, -0.03447, -0.18394, 0.17756];

fn texts() -> [String; 4] {
    let long = "The potter stacks it in the morning. ".repeat(60);
    ["A kiln is an oven for clay.", "Crème brûlée, 陶芸 & [MASK]!", "", &long].map(String::from)
}

/// A copy of the model.
struct Folder(TempDir);

impl Folder {
    fn new() -> Option<Self> {
        let copy = || {
            let (source, folder) = (Source::open(DEFAULT_MODEL)?, TempDir::new()?);
            fs::create_dir(folder.path().join("1_Pooling"))?;
            for file in FILES {
                fs::copy(source.find(file)?.unwrap(), folder.path().join(file))?;
            }
            anyhow::Ok(Self(folder))
        };
        let report = |error: &anyhow::Error| {
            assert!(std::env::var_os("CI").is_none(), "{error:#}");
            let _ = writeln!(std::io::stderr(), "\nNOT RUN: a test of {DEFAULT_MODEL}: {error:#}");
        };
        copy().inspect_err(report).ok()
    }

    /// Changes a JSON file, and gives what it held.
    fn edit(&self, file: &str, change: impl FnOnce(&mut Value)) -> Vec<u8> {
        let (path, before) = (self.0.path().join(file), fs::read(self.0.path().join(file)).unwrap());
        let mut json = serde_json::from_slice(&before).unwrap();
        change(&mut json);
        fs::write(path, json.to_string()).unwrap();
        before
    }

    fn program(&self, backend: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kiln-encoder"));
        command.args(["--json", "--backend", backend, "--model"]).arg(self.0.path());
        command
    }
}

#[track_caller]
fn report(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_near(embedding: &Value, want: [f64; 8], tolerance: f64) {
    let got: [f64; 8] = std::array::from_fn(|at| embedding[48 * at].as_f64().unwrap());
    assert!(
        got.iter().zip(want).all(|(got, want)| (got - want).abs() < tolerance),
        "{got:?} is not {want:?}"
    );
}

#[test]
fn every_backend_gives_the_embeddings_of_transformers_for_a_padded_batch() {
    let Some(folder) = Folder::new() else { return };
    for backend in Backend::ALL.iter().filter(|&&backend| Session::open(backend).is_ok()) {
        // A software GPU takes long over the last.
        let count = if *backend == Backend::Cpu { 4 } else { 3 };
        let output = folder.program(backend.name()).args(&texts()[..count]).output().unwrap();
        let report = report(&output);
        for (at, (tokens, values)) in EMBEDDINGS.into_iter().enumerate().take(count) {
            assert_eq!(report["tokens"][at].as_array().unwrap().len(), tokens);
            assert_near(&report["embeddings"][at], values, 2e-6);
        }
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("text 4 is cut"), count == 4);
    }
}

#[test]
fn a_second_process_compiles_nothing_and_gives_the_same_bits() {
    let (Some(folder), cache) = (Folder::new(), TempDir::new().unwrap()) else { return };
    let run = || {
        let mut program = folder.program("cpu");
        report(&program.arg(&texts()[0]).env("KILN_CACHE_DIR", cache.path().join("kiln")).output().unwrap())
    };
    let [first, second] = [run(), run()];
    assert!(first["compiles"].as_u64() > Some(0));
    assert_eq!((&second["compiles"], &second["embeddings"]), (&json!(0), &first["embeddings"]));
}

/// No other test here runs a kernel in this process.
#[test]
fn the_manuals_warm_up_leaves_no_kernel_for_other_shapes() {
    let Some(folder) = Folder::new() else { return };
    let (session, source) =
        (Session::open(Backend::Cpu).unwrap(), Source::open(folder.0.path().to_str().unwrap()).unwrap());
    session.tuner().set_policy(Policy::Heuristic);
    let model = Model::load(&session, &source, Config::read(&source).unwrap()).unwrap();
    let kernels = |(batch, length): (usize, usize)| {
        model.embed(&vec![vec![101; length]; batch]).unwrap().wait().unwrap();
        kernel_cache::statistics().compiles + kernel_cache::statistics().disk_hits
    };
    let warm_up = (1..=33).map(|length| (1, length)).chain([(1, 256), (2, 4), (2, 256), (32, 4), (32, 33)]);
    let filled = warm_up.map(kernels).max().unwrap();
    for shape in [2, 3, 5, 8, 17, 32]
        .into_iter()
        .flat_map(|batch| [2, 7, 9, 16, 43, 64, 131].map(|length| (batch, length)))
    {
        assert!(shape.0 * shape.1 > 1200 || kernels(shape) == filled, "{shape:?} takes a new kernel");
    }
}

#[test]
fn lines_saved_on_windows_are_texts_and_pooling_follows_the_models_modules() {
    let Some(folder) = Folder::new() else { return };
    folder.edit("modules.json", |modules| drop(modules.as_array_mut().unwrap().pop()));
    folder.edit("1_Pooling/config.json", |pooling| *pooling = json!({ "pooling_mode_cls_token": true }));
    let lines = folder.0.path().join("lines.txt");
    fs::write(&lines, format!("\u{feff}{}\r\n", texts()[..2].join("\r\n"))).unwrap();
    let report = report(&folder.program("cpu").stdin(fs::File::open(lines).unwrap()).output().unwrap());
    assert_eq!(report["embeddings"].as_array().unwrap().len(), 2);
    assert_near(&report["embeddings"][0], FIRST_TOKEN, 2e-5);
}

#[test]
fn a_model_that_would_be_run_wrongly_is_refused_with_the_cause() {
    let Some(folder) = Folder::new() else { return };
    let changes = [
        ("config.json", "/model_type", json!("mpnet"), "`model_type` is \"mpnet\""),
        ("config.json", "/hidden_act", json!("relu"), "`hidden_act`"),
        ("config.json", "/num_attention_heads", json!(0), "0 heads"),
        ("config.json", "/num_hidden_layers", json!(5), "encoder.layer.5"),
        ("config.json", "/intermediate_size", json!(7), "has shape"),
        ("modules.json", "/2/type", json!("sentence_transformers.models.Dense"), "Dense"),
        ("1_Pooling/config.json", "/pooling_mode_max_tokens", json!(true), "max_tokens"),
        ("tokenizer.json", "/model/vocab/clay", json!(99_999), "the token 99999"),
    ];
    for (file, field, value, words) in changes {
        let before = folder.edit(file, |json| *json.pointer_mut(field).unwrap() = value);
        let output = folder.program("cpu").arg(&texts()[0]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(words), "`{message}` lacks `{words}`");
        fs::write(folder.0.path().join(file), before).unwrap();
    }
}
