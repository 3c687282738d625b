//! A model's weights in their files. Each tensor is mapped by itself, so one that the device has copied leaves the
//! process's memory at once.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    ops::Deref,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kiln::{
    DType, Session, Tensor, bf16, f16,
    ops::{Experts, Quantization, Weight},
};
use memmap2::{Mmap, MmapOptions};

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
    pub bytes: Bytes,
}

/// A part of a mapped file, or a copy that has been changed. The file must not change while it is mapped.
pub enum Bytes {
    /// The part.
    Mapped(Mmap),
    /// The copy.
    Owned(Vec<u8>),
}

impl Bytes {
    /// The copy, which is made if there is none.
    pub fn to_mut(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Owned(bytes) => bytes,
            Self::Mapped(map) => {
                *self = Self::Owned(map.to_vec());
                self.to_mut()
            }
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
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

    /// Maps the tensor `name`, which must have `shape`.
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

    /// Its floats, as a read-only tensor of `shape`. The CPU reads them where they are.
    pub fn upload(self, session: &Session, shape: &[usize]) -> Result<Tensor> {
        match self.encoding {
            Encoding::Floats(dtype) => {
                Ok(session.tensor_from_mapped(&Arc::new(self.bytes), 0, shape, dtype)?)
            }
            Encoding::Blocks(format) => bail!("it is {format}, but only a matrix may be quantized"),
        }
    }

    /// Its matrix, as a linear layer's weight of `shape`.
    pub fn weight(self, session: &Session, shape: &[usize]) -> Result<Weight> {
        Ok(match self.encoding {
            Encoding::Floats(dtype) => Weight::from_mapped(session, &Arc::new(self.bytes), dtype, shape)?,
            Encoding::Blocks(format) => Weight::quantized(session, &self.bytes, format, shape)?,
        })
    }

    /// Its matrices, as the experts of a layer of `shape`.
    pub fn experts(self, session: &Session, shape: &[usize]) -> Result<Experts> {
        Ok(match self.encoding {
            Encoding::Floats(dtype) => Experts::from_mapped(session, &Arc::new(self.bytes), dtype, shape)?,
            Encoding::Blocks(format) => Experts::quantized(session, &self.bytes, format, shape)?,
        })
    }

    /// The same values in f32. `name` is for the error.
    pub fn widened(self, name: &str) -> Result<Self> {
        let encoding = Encoding::Floats(DType::F32);
        if self.encoding == encoding {
            return Ok(self);
        }
        Ok(Self {
            encoding,
            bytes: Bytes::Owned(self.floats(name)?.into_iter().flat_map(f32::to_ne_bytes).collect()),
        })
    }
}

impl Entry {
    pub fn read(&self) -> Result<Bytes> {
        let file = File::open(&self.path)?;
        ensure!(self.start + self.len as u64 <= file.metadata()?.len(), "the file has become shorter");
        // SAFETY: like any program that maps its weights, this relies on their file not being changed in place.
        Ok(Bytes::Mapped(unsafe { MmapOptions::new().offset(self.start).len(self.len).map(&file)? }))
    }
}
