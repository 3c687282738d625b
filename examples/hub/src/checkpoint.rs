//! A model's weights in their files. Tensors are read one at a time, so a file is never in memory beside the
//! device's copy.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kiln::{DType, Session, Tensor, bf16, f16, ops::Quantization};

use crate::{Source, safetensors};

/// How the values of a tensor are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// One by one.
    Floats(DType),
    /// In quantized blocks.
    Blocks(Quantization),
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Floats(dtype) => dtype.fmt(f),
            Self::Blocks(format) => format.fmt(f),
        }
    }
}

/// A tensor as its file has it.
pub struct Stored {
    /// What its bytes mean.
    pub encoding: Encoding,
    /// Its rows, one after another.
    pub bytes: Vec<u8>,
}

/// Where a tensor's bytes lie.
#[derive(Clone)]
pub(crate) struct Entry {
    pub path: PathBuf,
    pub start: u64,
    pub len: usize,
    pub shape: Vec<usize>,
    /// Or else what it is, and why that is of no use.
    pub encoding: Result<Encoding, String>,
}

pub(crate) type Entries = BTreeMap<String, Entry>;

/// The tensors of a model that have not been taken yet. Several threads may take them at once.
pub struct Checkpoint(pub(crate) Mutex<Entries>);

impl Checkpoint {
    /// The safetensors files of `source`. Every header is checked against the length of its file.
    pub fn open(source: &Source) -> Result<Self> {
        Ok(Self(safetensors::entries(source)?.into()))
    }

    /// Whether it has the tensor `name`.
    pub fn has(&self, name: &str) -> bool {
        self.entries().contains_key(name)
    }

    /// The names of the tensors that have not been taken.
    pub fn remaining(self) -> impl Iterator<Item = String> {
        std::mem::take(&mut *self.entries()).into_keys()
    }

    /// Reads the tensor `name`, which must have `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Stored> {
        let entry = self.entries().remove(name).with_context(|| lacks(name))?;
        ensure!(
            entry.shape == shape,
            "the tensor `{name}` has shape {:?}, but the configuration implies {shape:?}",
            entry.shape
        );
        let encoding = entry.encoding.clone().map_err(|what| anyhow!("the tensor `{name}` is {what}"))?;
        let bytes =
            entry.read().with_context(|| format!("cannot read `{name}` from {}", entry.path.display()))?;
        Ok(Stored { encoding, bytes })
    }

    /// The shape of the tensor `name`.
    pub fn shape(&self, name: &str) -> Result<Vec<usize>> {
        self.entries().get(name).map(|entry| entry.shape.clone()).with_context(|| lacks(name))
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn lacks(name: &str) -> String {
    format!("the checkpoint has no tensor `{name}`")
}

impl Stored {
    /// Its values in f32. `name` is for the error.
    pub fn floats(self, name: &str) -> Result<Vec<f32>> {
        let pairs = self.bytes.as_chunks::<2>().0.iter().copied();
        Ok(match self.encoding {
            Encoding::Floats(DType::F32) => {
                self.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
            }
            Encoding::Floats(DType::F16) => pairs.map(|pair| f16::from_le_bytes(pair).to_f32()).collect(),
            Encoding::Floats(DType::BF16) => pairs.map(|pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            other => bail!("the tensor `{name}` is {other}, but must be f32, f16 or bf16"),
        })
    }

    /// Its floats, as a tensor of `shape`.
    pub fn upload(self, session: &Session, shape: &[usize]) -> Result<Tensor> {
        match self.encoding {
            Encoding::Floats(dtype) => Ok(session.tensor_from_bytes(self.bytes, shape, dtype)?),
            Encoding::Blocks(format) => bail!("it is {format}, but only a matrix may be quantized"),
        }
    }
}

impl Entry {
    pub fn read(&self) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(&self.path)?, Vec::new());
        file.seek(SeekFrom::Start(self.start))?;
        bytes.try_reserve_exact(self.len)?;
        let read = file.take(self.len as u64).read_to_end(&mut bytes)?;
        ensure!(read == self.len, "the file has become shorter");
        Ok(bytes)
    }
}
