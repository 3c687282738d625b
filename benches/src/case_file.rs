//! Case files: one call of an operator, as safetensors. `docs/replay.md` gives the format.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use kiln::{
    Session, Tensor,
    convert::{from_safetensors, to_safetensors},
};
use safetensors::SafeTensors;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

/// The size of the largest case file, which is read whole.
const MAX_BYTES: u64 = 4 << 30;

/// A case file, on a device.
pub struct CaseFile {
    /// The operator's name.
    pub op: String,
    /// The arguments that are not tensors.
    pub attrs: Map<String, Value>,
    /// The input tensors, through their views.
    pub inputs: BTreeMap<String, Tensor>,
    /// Where to write the result, if the case says.
    pub out: Option<Destination>,
}

/// A caller's output.
pub struct Destination {
    /// The view to write through.
    pub view: Tensor,
    /// The memory that it lies in.
    pub storage: Tensor,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct View {
    #[serde(default)]
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl CaseFile {
    /// Reads the file at `path` onto the device of `session`.
    pub fn read(path: &Path, session: &Session) -> Result<Self> {
        let size = fs::metadata(path)?.len();
        ensure!(size <= MAX_BYTES, "the file has {size} bytes, past the limit of {MAX_BYTES}");
        let bytes = fs::read(path)?;
        let (_, header) = SafeTensors::read_metadata(&bytes).context("it is no valid safetensors file")?;
        let metadata = header.metadata().clone().unwrap_or_default();
        let op = metadata.get("op").context("the file's metadata has no `op`")?.clone();
        let mut views: BTreeMap<String, View> = json(&metadata, "views")?;
        let mut case = Self { op, attrs: json(&metadata, "attrs")?, inputs: BTreeMap::new(), out: None };
        for (name, stored) in SafeTensors::deserialize(&bytes)?.iter() {
            let storage = from_safetensors(session, &stored).with_context(|| format!("`{name}`"))?;
            let view = match views.remove(name) {
                Some(View { offset, shape, strides }) => storage
                    .as_strided(shape, strides, offset)
                    .with_context(|| format!("the view of `{name}`"))?,
                None => storage.clone(),
            };
            match name {
                "out" => case.out = Some(Destination { view, storage }),
                _ => drop(case.inputs.insert(name.into(), view)),
            }
        }
        let stray: Vec<_> = views.into_keys().collect();
        ensure!(stray.is_empty(), "`views` names `{}`, but the file has no such tensor", stray.join("`, `"));
        Ok(case)
    }
}

/// Writes `tensors`, row-major, and `metadata` as a safetensors file.
pub fn write<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    let download = |(name, tensor)| Ok((name, to_safetensors(tensor)?));
    let views = tensors.into_iter().map(download).collect::<kiln::Result<Vec<_>>>()?;
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect::<HashMap<_, _>>();
    let bytes = safetensors::serialize(views, Some(metadata).filter(|metadata| !metadata.is_empty()))?;
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

fn json<T: DeserializeOwned + Default>(metadata: &HashMap<String, String>, key: &str) -> Result<T> {
    let parse = |text: &String| {
        serde_json::from_str(text).with_context(|| format!("the metadata `{key}` is invalid"))
    };
    metadata.get(key).map_or_else(|| Ok(T::default()), parse)
}
