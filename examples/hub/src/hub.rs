//! Downloads from the Hugging Face hub, into the cache that its other clients use.
//!
//! The `hf-hub` crate would do this, but it ignores the system's certificates, and so fails behind
//! the proxies of many companies.

use std::{
    env, fs,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

/// How many seconds a server may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE: u32 = 60;

/// A hub, and the folder that keeps its files.
pub(crate) struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    patience: Duration,
    agent: Agent,
}

/// One commit of a model on the hub.
pub(crate) struct Repository {
    hub: Hub,
    /// The address of its files.
    url: String,
    snapshot: PathBuf,
    /// Holds an empty file for each name that the commit is known to lack.
    absent: PathBuf,
}

impl Hub {
    /// The hub that the usual `HF_*` variables describe.
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let caches =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home.as_ref()?.join("hub")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let patience = Duration::from_secs(seconds.unwrap_or(PATIENCE).into());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().tls_config(tls).http_status_as_error(false);
        Ok(Self {
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            cache: cache.context("there is no home folder to keep models in; set HF_HOME")?,
            token: token.map(|token| token.trim().into()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            patience,
            agent: config.timeout_connect(Some(patience)).build().into(),
        })
    }

    /// The model `name`. Once it is in the cache, the hub is not asked for a newer commit.
    pub fn repository(self, name: &str) -> Result<Repository> {
        let root = self.cache.join(format!("models--{}", name.replace('/', "--")));
        let main = root.join("refs/main");
        let commit = match fs::read_to_string(&main).ok().filter(|commit| is_commit(commit)) {
            Some(commit) => commit,
            None => {
                let commit = self.newest_commit(name)?;
                store(&main, |file| Ok(file.write_all(commit.as_bytes())?))?;
                commit
            }
        };
        let [snapshot, absent] = ["snapshots", ".no_exist"].map(|folder| root.join(folder).join(&commit));
        Ok(Repository {
            url: format!("{}/{name}/resolve/{commit}", self.endpoint),
            hub: self,
            snapshot,
            absent,
        })
    }

    fn newest_commit(&self, name: &str) -> Result<String> {
        ensure!(!self.offline, "it is not in {}, and HF_HUB_OFFLINE is set", self.cache.display());
        let mut url = format!("{}/{name}/resolve/main/config.json", self.endpoint);
        // A renamed model redirects once before the answer that names the commit.
        for _ in 0..3 {
            let request = self.authorized(self.agent.head(&url)).config().max_redirects(0);
            let response =
                request.timeout_global(Some(self.patience)).build().call().with_context(|| url.clone())?;
            refuse_failure(&url, &response)?;
            match (header(&response, "x-repo-commit"), header(&response, "location")) {
                (Some(commit), _) if is_commit(commit) => return Ok(commit.into()),
                (_, Some(path)) if path.starts_with('/') => url = format!("{}{path}", self.endpoint),
                _ => break,
            }
        }
        bail!("{url} names no commit")
    }

    /// The response to a GET of `url`, once its headers are in. The agent's own limit on that wait
    /// would run on through the body.
    fn get(&self, url: &str) -> Result<Response<Body>> {
        let (request, (sender, answer)) = (self.authorized(self.agent.get(url)), mpsc::channel());
        thread::spawn(move || drop(sender.send(request.call())));
        let response =
            answer.recv_timeout(self.patience).with_context(|| format!("{url} does not answer"))?;
        response.with_context(|| url.to_string())
    }

    /// Adds the token. It does not follow a redirect.
    fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        // Lengths can be checked only if the body is not compressed.
        let request = request.header("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

impl Repository {
    pub fn folder(&self) -> &Path {
        &self.snapshot
    }

    /// Downloads the file `name` into the folder, unless it is there or the commit lacks it.
    pub fn fetch(&self, name: &str) -> Result<()> {
        let (path, absent) = (self.snapshot.join(name), self.absent.join(name));
        if path.exists() || absent.exists() || self.hub.offline {
            return Ok(());
        }
        let url = format!("{}/{name}", self.url);
        let response = self.hub.get(&url)?;
        if response.status() == 404 {
            // A proxy's 404 may pass, so only the hub's own is remembered.
            let certain = header(&response, "x-repo-commit").is_some();
            return if certain { store(&absent, |_| Ok(())) } else { Ok(()) };
        }
        refuse_failure(&url, &response)?;
        let bar = progress(name, response.body().content_length())?;
        let body = bar.wrap_read(response.into_body().into_reader());
        store(&path, |file| {
            copy(body, file, self.hub.patience).with_context(|| format!("the download of {url} broke off"))
        })?;
        bar.finish();
        Ok(())
    }
}

/// Copies all of `body`, unless it fails, ends before its stated length or stalls. A read cannot be
/// timed out, so another thread does the reading.
fn copy(mut body: impl Read + Send + 'static, file: &mut impl Write, patience: Duration) -> Result<()> {
    let (sender, pieces) = mpsc::sync_channel(16);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while sender.send(body.read(&mut buffer).map(|len| buffer[..len].to_vec())).is_ok() {}
    });
    loop {
        let piece =
            pieces.recv_timeout(patience).with_context(|| format!("nothing came for {patience:?}"))??;
        if piece.is_empty() {
            return Ok(());
        }
        file.write_all(&piece)?;
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn refuse_failure(url: &str, response: &Response<Body>) -> Result<()> {
    let status = response.status();
    match status.as_u16() {
        401 | 403 => bail!("{url} answers {status}: check the name, and set HF_TOKEN for a gated model"),
        400.. => bail!("{url} answers {status}"),
        _ => Ok(()),
    }
}

/// A bar on a terminal, and elsewhere one line.
fn progress(name: &str, bytes: Option<u64>) -> Result<ProgressBar> {
    if !io::stderr().is_terminal() {
        let size = bytes.map(|bytes| format!(" ({})", HumanBytes(bytes)));
        eprintln!("downloading {name}{}", size.unwrap_or_default());
    }
    let style =
        ProgressStyle::with_template("{msg:24} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    Ok(bytes
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_message(name.to_string()))
}

/// Writes a file that appears whole or not at all.
fn store(path: &Path, write: impl FnOnce(&mut NamedTempFile) -> Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let unwritable = || format!("cannot write {}", path.display());
    let mut file =
        fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder)).with_context(unwritable)?;
    write(&mut file)?;
    file.as_file().sync_all().with_context(unwritable)?;
    file.persist(path).with_context(unwritable)?;
    Ok(())
}
