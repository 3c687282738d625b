//! The tensors in safetensors files, whole or in shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use kiln::DType;
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;

use crate::{
    Encoding, Source,
    checkpoint::{Entries, Entry},
};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The format's own limit on the size of a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Whether `folder` holds every file of a checkpoint.
pub(crate) fn is_complete(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let index = || serde_json::from_slice::<Index>(&fs::read(folder.join(INDEX)).ok()?).ok();
    has(WHOLE) || index().is_some_and(|index| index.weight_map.values().all(|shard| has(shard)))
}

/// Reads every header, and checks it against the length of its file.
pub(crate) fn entries(source: &Source) -> Result<Entries> {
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
            let encoding = match info.dtype {
                Dtype::F32 => Ok(Encoding::Floats(DType::F32)),
                Dtype::F16 => Ok(Encoding::Floats(DType::F16)),
                Dtype::BF16 => Ok(Encoding::Floats(DType::BF16)),
                other => Err(format!("{other}, but only F32, F16 and BF16 are supported")),
            };
            let ((start, end), shape) = (info.data_offsets, info.shape.clone());
            let (start, len) = (header + start as u64, end - start);
            entries.insert(tensor, Entry { path: path.clone(), start, len, shape, encoding });
        }
    }
    Ok(entries)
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
