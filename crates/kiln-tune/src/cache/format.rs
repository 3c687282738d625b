//! The cache file's contents.

use serde::{Deserialize, Serialize};

use crate::{Entry, Figures, Verdict};

const FORMAT: &str = "kiln-tuning";

/// Raise it with any change that an older release could not read, or would drop when it writes.
const VERSION: u64 = 1;

/// The most devices in a file, and the most problems for each. Past that, the oldest go.
const MOST_DEVICES: usize = 64;
const MOST_PROBLEMS: usize = 8192;

/// All that a measurement depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Identity {
    /// The runtime.
    pub backend: String,
    /// The device's name.
    pub device: String,
    /// Its driver and version. For a processor, its features and cores.
    pub driver: String,
    /// The version of kiln.
    pub kernels: String,
}

impl Identity {
    /// That of a device under this version of kiln.
    pub fn new(backend: &str, device: &str, driver: &str) -> Self {
        let kernels = env!("CARGO_PKG_VERSION").into();
        Self { backend: backend.into(), device: device.into(), driver: driver.into(), kernels }
    }
}

/// What is known of one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Whether it passed its last self-test, if it has had one.
    pub self_tested: Option<bool>,
    pub figures: Option<Figures>,
    pub problems: Vec<Entry>,
}

impl Record {
    /// Adds `entry`, in place of any for the same problem. An unfinished autotuning run does not displace a finished
    /// one, unless it found that one's choice wrong.
    pub fn add(&mut self, entry: Entry) {
        let stands = |old: &Entry| {
            old.is_complete() && !matches!(entry.verdict(&old.choice), Some(Verdict::Wrong { .. }))
        };
        if !entry.is_complete() && self.problems.iter().any(|old| old.key == entry.key && stands(old)) {
            return;
        }
        self.problems.retain(|other| other.key != entry.key);
        self.problems.drain(..(self.problems.len() + 1).saturating_sub(MOST_PROBLEMS));
        self.problems.push(entry);
    }

    /// Adds all that `newer` knows.
    pub fn absorb(&mut self, newer: &Record) {
        self.self_tested = newer.self_tested.or(self.self_tested);
        self.figures = newer.figures.or(self.figures);
        match self.problems.is_empty() {
            true => self.problems.clone_from(&newer.problems),
            false => newer.problems.iter().for_each(|entry| self.add(entry.clone())),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Section {
    #[serde(flatten)]
    identity: Identity,
    #[serde(flatten)]
    record: Record,
}

/// A whole file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Contents {
    format: String,
    version: u64,
    devices: Vec<Section>,
}

/// Why a file is of no use.
pub(super) enum Unusable {
    /// It is empty, cut or foreign, and may be set aside.
    Damaged(String),
    /// It is newer, or cannot be read, and must be left alone.
    Untouchable(String),
}

impl Unusable {
    pub fn reason(&self) -> &str {
        let (Self::Damaged(reason) | Self::Untouchable(reason)) = self;
        reason
    }
}

impl Default for Contents {
    fn default() -> Self {
        Self { format: FORMAT.into(), version: VERSION, devices: Vec::new() }
    }
}

impl Contents {
    pub fn parse(bytes: &[u8]) -> Result<Self, Unusable> {
        #[derive(Deserialize)]
        struct Heading {
            format: String,
            version: u64,
        }
        // Some editors add a byte-order mark.
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |error: serde_json::Error| {
            Unusable::Damaged(match error.is_eof() {
                true if bytes.trim_ascii().is_empty() => "it is empty".into(),
                true => "it is cut short".into(),
                false => format!("it is not a tuning cache ({error})"),
            })
        };
        let Heading { format, version } = serde_json::from_slice(bytes).map_err(damaged)?;
        match version {
            _ if format != FORMAT => Err(Unusable::Damaged(format!("its format is not `{FORMAT}`"))),
            0 => Err(Unusable::Damaged("there is no format version 0".into())),
            VERSION => serde_json::from_slice(bytes).map_err(damaged),
            _ => Err(Unusable::Untouchable(format!(
                "it has format version {version}, and this kiln reads {VERSION}"
            ))),
        }
    }

    pub fn record(&self, identity: &Identity) -> Option<&Record> {
        self.devices.iter().find(|section| section.identity == *identity).map(|section| &section.record)
    }

    /// Adds all that `news` knows of a device.
    pub fn absorb(&mut self, identity: &Identity, news: &Record) {
        let known = self.devices.iter().position(|section| section.identity == *identity);
        let mut record = known.map(|at| self.devices.remove(at).record).unwrap_or_default();
        record.absorb(news);
        self.devices.drain(..(self.devices.len() + 1).saturating_sub(MOST_DEVICES));
        self.devices.push(Section { identity: identity.clone(), record });
    }

    /// Adds all that `newer` knows.
    pub fn absorb_all(&mut self, newer: &Self) {
        newer.devices.iter().for_each(|section| self.absorb(&section.identity, &section.record));
    }
}
