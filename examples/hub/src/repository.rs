//! One commit of a model, in the cache that the hub's other clients use.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    client::{Client, Presence},
    safetensors,
    settings::Settings,
    staging::{Staging, create_parent, unwritable},
};

const RETRIES: usize = 5;

/// A cached model runs without the hub, so it does not wait as long for one that is out of reach.
const RETRIES_IF_CACHED: usize = 2;
const MAX_TIMEOUT_IF_CACHED: Duration = Duration::from_secs(5);

pub(crate) struct Repository {
    settings: Settings,
    name: String,
    commit: String,
    /// The model's folder in the cache.
    root: PathBuf,
    snapshot: PathBuf,
    /// Whether the weights were there from the start. They are the last files that a program asks for.
    is_cached: bool,
    connection: Mutex<Connection>,
}

enum Connection {
    Unopened,
    Open(Box<Client>),
    /// The hub is not asked, and a file that is not in the cache counts as absent.
    Offline,
}

impl Repository {
    /// The model `name`. Once it is in the cache, the hub is not asked for a newer commit.
    pub fn open(settings: Settings, name: &str) -> Result<Self> {
        let root = settings.cache.join(format!("models--{}", name.replace('/', "--")));
        let known = fs::read_to_string(root.join("refs/main")).map(|commit| commit.trim().to_string());
        let (commit, connection) = match known.ok().filter(|commit| is_commit(commit)) {
            Some(commit) if settings.offline => (commit, Connection::Offline),
            Some(commit) => (commit, Connection::Unopened),
            None => {
                ensure!(
                    !settings.offline,
                    "it is not in {}, and HF_HUB_OFFLINE is set",
                    settings.cache.display()
                );
                let client = Client::new(&settings, name, settings.timeout, RETRIES)?;
                let commit = client.main_commit()?;
                ensure!(is_commit(&commit), "{} names `{commit}`, which is no commit", settings.endpoint);
                let staging = Staging::lock(&root)?;
                fs::write(staging.folder.join("main"), &commit).with_context(|| unwritable(&root))?;
                staging.publish("main", &root.join("refs"))?;
                (commit, Connection::Open(client.into()))
            }
        };
        let snapshot = root.join("snapshots").join(&commit);
        let is_cached = safetensors::is_complete(&snapshot);
        Ok(Self {
            settings,
            name: name.into(),
            commit,
            root,
            snapshot,
            is_cached,
            connection: connection.into(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.snapshot
    }

    /// Downloads `file` into the folder, unless it is there or the commit lacks it.
    pub fn fetch(&self, file: &str) -> Result<()> {
        let mut connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_known(file) {
            return Ok(());
        }
        self.ask(&mut connection, file).with_context(|| format!("cannot download {file} of `{}`", self.name))
    }

    fn ask(&self, connection: &mut Connection, file: &str) -> Result<()> {
        if let Connection::Unopened = connection {
            let (timeout, retries) = match self.is_cached {
                true => (self.settings.timeout.min(MAX_TIMEOUT_IF_CACHED), RETRIES_IF_CACHED),
                false => (self.settings.timeout, RETRIES),
            };
            *connection = Connection::Open(Client::new(&self.settings, &self.name, timeout, retries)?.into());
        }
        let Connection::Open(client) = connection else { return Ok(()) };
        match client.look_up(&self.commit, file) {
            Ok(Presence::Present) => self.download(client, file)?,
            Ok(Presence::Absent) => {
                // The marker only saves a request, so the cache may be read-only.
                let marker = self.absence_marker(file);
                _ = create_parent(&marker).and_then(|()| fs::write(&marker, ""));
            }
            Ok(Presence::NotFound) => {}
            Err(cause) if self.is_cached => {
                eprintln!("warning: `{}` runs on its cached files, without {file}: {cause:#}", self.name);
                *connection = Connection::Offline;
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    fn download(&self, client: &Client, file: &str) -> Result<()> {
        let staging = Staging::lock(&self.root)?;
        // Another process may have held the lock for the same file.
        if self.is_known(file) {
            return Ok(());
        }
        client.download(&self.commit, file, &staging.folder)?;
        staging.publish(file, &self.snapshot)
    }

    /// Whether the cache has `file`, or knows that the commit lacks it.
    fn is_known(&self, file: &str) -> bool {
        self.snapshot.join(file).exists() || self.absence_marker(file).exists()
    }

    fn absence_marker(&self, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(&self.commit).join(file)
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}
