//! GGUF files, of versions 2 and 3. No length in one is believed before it is held against the size of the file.

use std::{
    fs::File,
    io::{BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kiln::{DType, ops::Quantization};
use serde_json::{Map, Value};

use crate::{
    Checkpoint, Encoding,
    checkpoint::{Entries, Entry},
};

/// Limits of a header, each several times that of any known model.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 1 << 22;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NESTING: usize = 4;
const MAX_RANK: u32 = 4;

/// The names of ggml's tensor types, by their numbers.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 ? ? Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 ? ? ? TQ1_0 TQ2_0 ? ? ? MXFP4";

/// The header of a GGUF file.
pub struct Gguf {
    path: PathBuf,
    metadata: Map<String, Value>,
    entries: Entries,
}

impl Gguf {
    /// Reads the header at `path`, and checks that every tensor lies in the file and has a supported type. If the file is one
    /// of several parts, it reads all of them.
    pub fn open(path: &Path) -> Result<Self> {
        let own = Self::open_part(path)?;
        match own.metadata.get("split.count").and_then(Value::as_u64) {
            Some(count @ 2..) => Self::open_parts(path, count)
                .with_context(|| format!("{} is one of {count} parts", path.display())),
            _ => Ok(own),
        }
    }

    /// The first part has the keys, and each has some of the tensors.
    fn open_parts(path: &Path, count: u64) -> Result<Self> {
        let (name, ending) =
            (path.file_name().unwrap_or_default().to_string_lossy(), format!("-of-{count:05}.gguf"));
        let stem = name.strip_suffix(&ending).and_then(|numbered| numbered.rsplit_once('-'));
        let (stem, _) =
            stem.with_context(|| format!("the names of the parts must end as in `-00001{ending}`"))?;
        let open = |number: u64| {
            let part = Self::open_part(&path.with_file_name(format!("{stem}-{:05}{ending}", number + 1)))?;
            let has = |key: &str, value: u64| part.metadata.get(key).is_some_and(|own| *own == value);
            ensure!(
                has("split.no", number) && has("split.count", count),
                "{} is another part than its name says",
                part.path.display()
            );
            Ok(part)
        };
        let mut whole = open(0)?;
        for number in 1..count {
            for (name, entry) in open(number)?.entries {
                ensure!(
                    whole.entries.insert(name.clone(), entry).is_none(),
                    "two of them have the tensor `{name}`"
                );
            }
        }
        let (found, stated) =
            (whole.entries.len(), whole.metadata.get("split.tensors.count").and_then(Value::as_u64));
        let stated = stated.unwrap_or(found as u64);
        ensure!(stated == found as u64, "they have {found} tensors, but the first says {stated}");
        Ok(whole)
    }

    fn open_part(path: &Path) -> Result<Self> {
        let read = || {
            let file = File::open(path)?;
            Reader { size: file.metadata()?.len(), file: BufReader::new(file), at: 0, values: 0 }.header(path)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its keys and their values.
    pub fn metadata(&self) -> &Map<String, Value> {
        &self.metadata
    }

    /// The shape of the tensor `name`, outermost dimension first, if there is one.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// Its tensors.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.entries.clone().into())
    }
}

struct Reader {
    file: BufReader<File>,
    size: u64,
    at: u64,
    /// The number of values in all lists so far.
    values: u64,
}

impl Reader {
    fn header(&mut self, path: &Path) -> Result<Gguf> {
        let magic = self.array()?;
        ensure!(&magic != b"vers", "it is a Git LFS pointer; run `git lfs pull`");
        ensure!(
            &magic == b"GGUF",
            "it is no GGUF file; name such a file, or the folder that holds config.json"
        );
        let version = self.word()?;
        ensure!(!(2..=3).contains(&version.swap_bytes()), "it is big-endian, which is not supported");
        ensure!((2..=3).contains(&version), "it has version {version} of GGUF; only 2 and 3 are supported");
        let tensors = self.count("the number of tensors", 24, MAX_ENTRIES)?;
        let (keys, mut metadata) = (self.count("the number of keys", 13, MAX_ENTRIES)?, Map::new());
        for index in 0..keys {
            let key = self.text().with_context(|| format!("in the name of key number {index}"))?;
            let value =
                self.word().and_then(|kind| self.value(kind, 0)).with_context(|| format!("in `{key}`"))?;
            ensure!(metadata.insert(key.clone(), value).is_none(), "it has the key `{key}` twice");
        }
        let mut entries = Entries::new();
        for index in 0..tensors {
            let name = self.text().with_context(|| format!("in the name of tensor number {index}"))?;
            let entry = self.entry(path).with_context(|| format!("in the tensor `{name}`"))?;
            ensure!(entries.insert(name.clone(), entry).is_none(), "it has the tensor `{name}` twice");
        }
        let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two());
        let data = self.at.next_multiple_of(alignment.context("`general.alignment` is no power of two")?);
        for (name, entry) in &mut entries {
            entry.start = entry.start.saturating_add(data);
            let (end, size) = (entry.start.saturating_add(entry.len as u64), self.size);
            ensure!(
                end <= size,
                "it is cut short: it has {size} bytes, and the tensor `{name}` ends at {end}"
            );
        }
        let mut places: Vec<_> =
            entries.iter().map(|(name, entry)| (entry.start, entry.len as u64, name)).collect();
        places.sort_unstable();
        for [(start, len, first), (next, _, second)] in places.array_windows() {
            ensure!(start + len <= *next, "the tensors `{first}` and `{second}` overlap");
        }
        Ok(Gguf { path: path.into(), metadata, entries })
    }

    /// A tensor, whose start still counts from that of the data.
    fn entry(&mut self, path: &Path) -> Result<Entry> {
        let rank = self.word()?;
        ensure!(rank <= MAX_RANK, "it claims {rank} dimensions, past the limit of {MAX_RANK}");
        let mut shape = (0..rank).map(|_| Ok(usize::try_from(self.long()?)?)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (encoding, row) = (encoding(self.word()?)?, *shape.last().unwrap_or(&1));
        let (count, bytes) = match encoding {
            Encoding::Floats(dtype) => (1, dtype.size()),
            Encoding::Blocks(format) => (format.block_len(), format.block_bytes()),
        };
        ensure!(row.is_multiple_of(count), "its rows of {row} are no whole {encoding} blocks of {count}");
        let len = shape.iter().try_fold(bytes, |len, &dim| len.checked_mul(dim));
        let len = len.with_context(|| format!("its shape {shape:?} is beyond the file's size"))? / count;
        Ok(Entry { path: path.into(), start: self.long()?, len, shape, encoding: Ok(encoding) })
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            8 => self.text()?.into(),
            9 => {
                ensure!(nesting < MAX_NESTING, "its lists nest past the limit of {MAX_NESTING}");
                let (kind, len) = (self.word()?, self.count("the length of a list", 1, MAX_VALUES)?);
                self.values += len;
                ensure!(
                    self.values <= MAX_VALUES,
                    "the lists are past the limit of {MAX_VALUES} values in all"
                );
                (0..len).map(|_| self.value(kind, nesting + 1)).collect::<Result<_>>()?
            }
            10 => self.long()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => bail!("there is no type of value with the number {kind}"),
        })
    }

    fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count("the length of a string", 1, MAX_HEADER_BYTES / 8)? as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    /// The number of things that follow, each of at least `least` bytes.
    fn count(&mut self, what: &str, least: u64, limit: u64) -> Result<u64> {
        let (count, size) = (self.long()?, self.size);
        ensure!(
            count <= (size - self.at) / least,
            "it is cut short or damaged: {what} is {count}, beyond the file's size of {size} bytes"
        );
        ensure!(count <= limit, "{what} is {count}, past the limit of {limit}");
        Ok(count)
    }

    fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.at += bytes.len() as u64;
        ensure!(self.at <= self.size, "it is cut short: its {} bytes end inside the header", self.size);
        ensure!(self.at <= MAX_HEADER_BYTES, "its header is past the limit of {MAX_HEADER_BYTES} bytes");
        Ok(self.file.read_exact(bytes)?)
    }
}

/// JSON's null would pass for a key that is left out.
fn float(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

fn encoding(number: u32) -> Result<Encoding> {
    let floats = DType::FLOATS.iter().map(|&dtype| Encoding::Floats(dtype));
    let known: Vec<_> =
        floats.chain(Quantization::ALL.iter().map(|&format| Encoding::Blocks(format))).collect();
    let names: Vec<_> = known.iter().map(|encoding| encoding.to_string().to_uppercase()).collect();
    let name = TYPES.split_whitespace().nth(number as usize).filter(|name| *name != "?");
    let name = name.map_or_else(|| format!("number {number}"), String::from);
    let found = names.iter().position(|other| *other == name).map(|at| known[at]);
    found.with_context(|| format!("its type is {name}, but only {} are supported", names.join(", ")))
}
