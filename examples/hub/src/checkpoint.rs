//! Weights in safetensors files, whole or in shards. Tensors are read one at a time, so the file is
//! never in memory beside the device's copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use kiln::{DType, Session, Tensor};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use serde::Deserialize;

use crate::Source;

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The format's own limit on the size of a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Where a tensor's bytes lie.
struct Entry {
    path: PathBuf,
    /// The length of the file's header, from whose end offsets count.
    header: u64,
    info: TensorInfo,
}

/// The tensors of a model that have not been taken yet.
pub struct Checkpoint {
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    /// Reads every header, and checks it against the length of its file.
    pub fn open(source: &Source) -> Result<Self> {
        let names: BTreeSet<String> = match source.find(WHOLE)? {
            Some(_) => [WHOLE.to_string()].into(),
            None => {
                let index: Option<Index> = source.json(INDEX)?;
                let index = index.with_context(|| source.lacks(&format!("{WHOLE} or {INDEX}")))?;
                index.weight_map.into_values().collect()
            }
        };
        let mut entries = BTreeMap::new();
        for name in names {
            let path = source.find(&name)?.with_context(|| source.lacks(&name))?;
            let file = File::open(&path).with_context(|| source.unreadable(&name))?;
            let (header, metadata) =
                read_header(file).with_context(|| format!("{} is damaged", path.display()))?;
            for (tensor, info) in metadata.tensors() {
                ensure!(
                    !entries.contains_key(&tensor),
                    "the tensor `{tensor}` is in {name} and in another shard"
                );
                entries.insert(tensor, Entry { path: path.clone(), header, info: info.clone() });
            }
        }
        Ok(Self { entries })
    }

    /// Whether it has the tensor `name`.
    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The names of the tensors that have not been taken.
    pub fn remaining(self) -> impl Iterator<Item = String> {
        self.entries.into_keys()
    }

    /// Uploads the tensor `name`, whatever its shape.
    pub fn take_one(&mut self, session: &Session, name: &str) -> Result<Tensor> {
        let shape = self.entries.get(name).map_or(Vec::new(), |entry| entry.info.shape.clone());
        let (rows, row) = shape.split_first().unwrap_or((&1, &[]));
        self.take(session, &[(name.into(), *rows)], row)
    }

    /// Uploads the tensors `parts`, each given with its number of rows, stacked into one. `row` is
    /// the shape of a row.
    pub fn take(&mut self, session: &Session, parts: &[(String, usize)], row: &[usize]) -> Result<Tensor> {
        let mut bytes = Vec::new();
        let mut common = None;
        for (name, rows) in parts {
            let entry = self
                .entries
                .remove(name)
                .with_context(|| format!("the checkpoint has no tensor `{name}`"))?;
            let (found, wanted) = (&entry.info.shape, [&[*rows], row].concat());
            ensure!(
                *found == wanted,
                "the tensor `{name}` has shape {found:?}, but config.json implies {wanted:?}"
            );
            let dtype = match entry.info.dtype {
                Dtype::F32 => DType::F32,
                Dtype::F16 => DType::F16,
                Dtype::BF16 => DType::BF16,
                other => bail!("the tensor `{name}` is {other}, but only F32, F16 and BF16 are supported"),
            };
            let first = *common.get_or_insert(dtype);
            ensure!(dtype == first, "the tensor `{name}` is {dtype}, but `{}` is {first}", parts[0].0);
            entry
                .append_to(&mut bytes)
                .with_context(|| format!("cannot read `{name}` from {}", entry.path.display()))?;
        }
        let shape = [&[parts.iter().map(|(_, rows)| rows).sum()], row].concat();
        let tensor = session.tensor_from_bytes(bytes, shape, common.context("no tensor was asked for")?);
        tensor.with_context(|| format!("cannot load `{}`", parts[0].0))
    }
}

impl Entry {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let (start, end) = self.info.data_offsets;
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.header + start as u64))?;
        bytes.try_reserve_exact(end - start)?;
        let read = file.take((end - start) as u64).read_to_end(bytes)?;
        ensure!(read == end - start, "the file has become shorter");
        Ok(())
    }
}

/// The length of a file's header, and what it says.
fn read_header(mut file: File) -> Result<(u64, Metadata)> {
    let size = file.metadata()?.len();
    let mut prefix = [0; 8];
    ensure!(size >= 8, "it is cut short: {size} bytes cannot hold a header");
    file.read_exact(&mut prefix)?;
    ensure!(&prefix != b"version ", "it is a Git LFS pointer; run `git lfs pull`");
    let length = u64::from_le_bytes(prefix);
    ensure!(
        length <= size - 8,
        "it is cut short or no safetensors file: it has {size} bytes, and its header claims {length}"
    );
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header of {length} bytes is past the limit of {MAX_HEADER_BYTES}"
    );
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;
    // Parsing also checks that the tensors tile the data, and that each has the size of its shape.
    let metadata: Metadata = serde_json::from_slice(&json).context("its header is invalid")?;
    let wanted = (8 + length).saturating_add(metadata.data_len() as u64);
    let fault = if size < wanted { "cut short" } else { "too long" };
    ensure!(size == wanted, "it is {fault}: it has {size} bytes, and its header describes {wanted}");
    Ok((8 + length, metadata))
}
