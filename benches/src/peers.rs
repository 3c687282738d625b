//! The libraries that kiln is timed beside. Each runs `peers/serve.py` in a process of its own, so
//! that their thread pools never meet.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env, fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use kiln::{Session, Tensor};
use kiln_launch::DeviceKind;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{case_file, timing::Candidate};

/// The peers' names, and their scripts.
const PEERS: [(&str, &str); 8] = [
    ("faer", include_str!("../peers/peer_faer.py")),
    ("onnxruntime", include_str!("../peers/peer_onnxruntime.py")),
    ("openblas", include_str!("../peers/peer_openblas.py")),
    ("openvino", include_str!("../peers/peer_openvino.py")),
    ("pytorch", include_str!("../peers/peer_pytorch.py")),
    ("scipy", include_str!("../peers/peer_scipy.py")),
    ("transformers", include_str!("../peers/peer_transformers.py")),
    ("llama.cpp", include_str!("../peers/peer_llama_cpp.py")),
];
/// The modules that they import.
const MODULES: [(&str, &str); 9] = [
    ("export_resnet.py", include_str!("../peers/export_resnet.py")),
    ("graph_runtime.py", include_str!("../peers/graph_runtime.py")),
    ("random_model.py", include_str!("../peers/random_model.py")),
    ("serve.py", include_str!("../peers/serve.py")),
    ("torch_flex.py", include_str!("../peers/torch_flex.py")),
    ("torch_layers.py", include_str!("../peers/torch_layers.py")),
    ("torch_matrices.py", include_str!("../peers/torch_matrices.py")),
    ("torch_operators.py", include_str!("../peers/torch_operators.py")),
    ("torch_resnet.py", include_str!("../peers/torch_resnet.py")),
];

/// A peer's name, and its way to do the task at hand.
pub type NamedCandidate<'a> = (&'static str, Candidate<'a>);

/// What peers are asked to do.
pub struct Task {
    /// An operator, or a phase of the model.
    pub op: &'static str,
    /// Its arguments that are not tensors.
    pub attrs: Value,
    /// Its tensors.
    pub inputs: BTreeMap<String, Tensor>,
    /// kiln's result, which a peer must reproduce before it is timed.
    pub expected: Tensor,
}

/// The running peers. By default there are none.
#[derive(Default)]
pub struct Peers {
    peers: Vec<Peer>,
    folder: Option<TempDir>,
}

struct Peer {
    name: &'static str,
    description: String,
    process: Child,
    pipes: RefCell<(ChildStdin, BufReader<ChildStdout>)>,
}

impl Peers {
    /// Starts every peer, or `only` one, with as many threads as the session's device has cores.
    pub fn start(session: &Session, only: Option<&str>) -> Result<Self> {
        let chosen: Vec<_> =
            PEERS.into_iter().filter(|(name, _)| only.is_none_or(|only| only == *name)).collect();
        ensure!(!chosen.is_empty(), "choose a peer from {}", PEERS.map(|(name, _)| name).join(", "));
        let device = if session.backend() == "cuda" { "cuda" } else { "cpu" };
        let missing = "the peers are not set up; run `cargo xtask bench --peers`, or name their Python in KILN_PEERS_PYTHON";
        let python = env::var_os("KILN_PEERS_PYTHON").context(missing)?;
        let threads = match session.device().kind {
            DeviceKind::Cpu(cpu) => cpu.cores,
            DeviceKind::Gpu(_) => std::thread::available_parallelism()?.get(),
        };
        let folder = TempDir::new()?;
        MODULES.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
        let start =
            |(name, script)| Peer::start(name, script, python.as_ref(), folder.path(), threads, device);
        Ok(Self { peers: chosen.into_iter().map(start).collect::<Result<_>>()?, folder: Some(folder) })
    }

    /// A line about each peer: its version and how it was built.
    pub fn descriptions(&self) -> impl Iterator<Item = String> {
        self.peers.iter().map(|peer| format!("{}: {}", peer.name, peer.description))
    }

    /// The answer of the first peer that has one.
    pub fn ask<T: DeserializeOwned>(&self, question: &str, attrs: Value) -> Result<Option<T>> {
        let answers = self.peers.iter().map(|peer| peer.ask(json!({ "question": question, "attrs": attrs })));
        { answers }.find_map(Result::transpose).transpose()
    }

    /// The answer of each peer that has one.
    pub fn ask_all<T: DeserializeOwned>(
        &self,
        question: &str,
        attrs: Value,
    ) -> Result<Vec<(&'static str, T)>> {
        let ask = |peer: &Peer| peer.ask::<Option<T>>(json!({ "question": question, "attrs": attrs }));
        self.peers
            .iter()
            .filter_map(|peer| Some(ask(peer).transpose()?.map(|answer| (peer.name, answer))))
            .collect()
    }

    /// Whether none runs.
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// Hands `task` to every peer, and gives those that can do it.
    pub fn enter(&self, task: &Task) -> Result<Vec<NamedCandidate<'_>>> {
        let Some(folder) = &self.folder else { return Ok(Vec::new()) };
        let file = folder.path().join("task.safetensors");
        let inputs = task.inputs.iter().map(|(name, tensor)| (name.as_str(), tensor));
        case_file::write(&file, inputs.chain([("expected", &task.expected)]), &[])?;
        let mut rivals: Vec<NamedCandidate> = Vec::new();
        for peer in &self.peers {
            if peer.ask(json!({ "op": task.op, "attrs": task.attrs, "file": file }))? {
                rivals.push((peer.name, Box::new(|calls| peer.ask(json!({ "calls": calls })))));
            }
        }
        Ok(rivals)
    }
}

impl Peer {
    fn start(
        name: &'static str,
        script: &str,
        python: &Path,
        folder: &Path,
        threads: usize,
        device: &str,
    ) -> Result<Self> {
        let path = folder.join(format!("peer_{}.py", name.replace('.', "_")));
        fs::write(&path, script)?;
        let mut command = Command::new(python);
        command.arg(path).arg(device).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.envs(
            ["OMP", "OPENBLAS", "MKL", "RAYON"]
                .map(|library| (format!("{library}_NUM_THREADS"), threads.to_string())),
        );
        // OpenBLAS falls back to AVX2 on a processor that it does not know.
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512vl") && env::var_os("OPENBLAS_CORETYPE").is_none() {
            command.env("OPENBLAS_CORETYPE", "SkylakeX");
        }
        // Like kiln, the peers reuse their memory, and have it in huge pages.
        command.env("MALLOC_MMAP_MAX_", "0").env("MALLOC_TRIM_THRESHOLD_", (1u64 << 40).to_string());
        command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
        command.env("ORT_DISABLE_TELEMETRY", "1");
        // It may point at lavapipe's libraries, but on a GPU machine it may be how the driver is found.
        if device == "cpu" {
            command.env_remove("LD_LIBRARY_PATH");
        }
        let mut process = command.spawn().with_context(|| format!("cannot run {}", python.display()))?;
        let (requests, answers) =
            process.stdin.take().zip(process.stdout.take()).context("a peer has no pipes")?;
        let pipes = RefCell::new((requests, BufReader::new(answers)));
        let mut peer = Self { name, description: String::new(), process, pipes };
        peer.description = peer.ask(json!({}))?;
        Ok(peer)
    }

    fn ask<T: DeserializeOwned>(&self, request: Value) -> Result<T> {
        let (requests, answers) = &mut *self.pipes.borrow_mut();
        let mut answer = String::new();
        let read = writeln!(requests, "{request}").and_then(|()| answers.read_line(&mut answer));
        ensure!(read.is_ok_and(|bytes| bytes > 0), "the peer {} failed, as it says above", self.name);
        serde_json::from_str(&answer).with_context(|| format!("the peer {} answered {answer:?}", self.name))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // It fails only if the process is gone already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
