//! Requests to the hub, through `hf-hub`, which retries them.
//!
//! Files go to a folder of the caller's, and not through the cache code of `hf-hub` 1.0. That code checks neither the
//! status nor the length of a body, and sends its first request past our HTTP client, with no timeout.

use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, bail};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel, split_id};
use reqwest::{Response, StatusCode, Version};

use crate::{
    http::{self, Redirects, header},
    progress::Progress,
    settings::Settings,
};

/// Every model has this file.
const CONFIG: &str = "config.json";

/// The header that marks a response as the hub's own, and not a proxy's or a CDN's.
const COMMIT: &str = "x-repo-commit";

/// How often a body that breaks off is requested. `hf-hub` retries only up to the headers.
const BODY_ATTEMPTS: usize = 3;

/// A connection to one model of a hub.
pub(crate) struct Client {
    model: HFRepositorySync<RepoTypeModel>,
    redirects: Redirects,
    endpoint: String,
    timeout: Duration,
}

/// Whether a commit has a file.
pub(crate) enum Presence {
    Present,
    /// The hub says that it has none.
    Absent,
    /// The answer was 404, but perhaps only a proxy's.
    NotFound,
}

/// A body ended cleanly, but not at the file's size.
#[derive(Debug, thiserror::Error)]
#[error("{len} of {size} bytes came")]
struct WrongLength {
    len: u64,
    size: u64,
}

impl Client {
    /// A server may be silent for `timeout`. A request that fails in a way that may pass is repeated `retries` times.
    pub fn new(settings: &Settings, model: &str, timeout: Duration, retries: usize) -> Result<Self> {
        let Settings { endpoint, token, .. } = settings;
        let mut builder = HFClient::builder()
            .client(http::following_client(timeout)?)
            .endpoint(endpoint)
            .retry_max_attempts(retries);
        if let Some(token) = token {
            builder = builder.token(token);
        }
        let hub = builder.build_sync().with_context(|| format!("cannot use HF_ENDPOINT, `{endpoint}`"))?;
        let (owner, name) = split_id(model);
        let redirects = Redirects::new(timeout, token.clone())?;
        Ok(Self { model: hub.model(owner, name), redirects, endpoint: endpoint.clone(), timeout })
    }

    /// The commit of the main branch.
    pub fn main_commit(&self) -> Result<String> {
        match self.model.get_file_metadata().filepath(CONFIG).send() {
            Ok(metadata) => Ok(metadata.commit_hash),
            // A CDN's response does not repeat the commit.
            Err(error)
                if is_refused_redirect(&error) || matches!(error, HFError::MalformedResponse { .. }) =>
            {
                let response = self.hub_response("main", CONFIG)?;
                let commit = header(&response, COMMIT).map(String::from);
                commit.with_context(|| {
                    format!("{} answers {}, with no commit", response.url(), response.status())
                })
            }
            Err(error) => Err(self.explain(error.into())),
        }
    }

    /// Asks whether `commit` has `file`.
    pub fn look_up(&self, commit: &str, file: &str) -> Result<Presence> {
        let response = match self.model.get_file_metadata().filepath(file).revision(commit).send() {
            Ok(_) | Err(HFError::MalformedResponse { .. }) => return Ok(Presence::Present),
            // The 404 may be a CDN's, about a file that the hub has.
            Err(HFError::EntryNotFound { .. }) => match self.hub_response(commit, file) {
                Ok(response) if is_from_hub(&response) && !response.status().is_server_error() => response,
                _ => return Ok(Presence::NotFound),
            },
            Err(error) if is_refused_redirect(&error) => self.hub_response(commit, file)?,
            Err(error) => return Err(self.explain(error.into())),
        };
        Ok(match response.status() {
            StatusCode::NOT_FOUND if is_from_hub(&response) => Presence::Absent,
            StatusCode::NOT_FOUND => Presence::NotFound,
            _ => response.error_for_status().map(|_| Presence::Present)?,
        })
    }

    /// Downloads `file` into `folder`. A failure may leave a part of it there.
    pub fn download(&self, commit: &str, file: &str, folder: &Path) -> Result<()> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.transfer(commit, file, folder) {
                Err(error) if !is_broken_body(&error) => return Err(self.explain(error)),
                Err(error) if attempts == BODY_ATTEMPTS => {
                    return Err(self.explain(error).context(format!("{file} broke off {attempts} times")));
                }
                Err(_) => {}
                Ok(()) => return Ok(()),
            }
        }
    }

    /// One attempt at a download.
    fn transfer(&self, commit: &str, file: &str, folder: &Path) -> Result<()> {
        let (path, progress) = (folder.join(file), Arc::new(Progress::new(file)));
        let request = self.model.download_file().filename(file).revision(commit).local_dir(folder);
        match request.progress(progress.clone()).send() {
            Err(error) if is_refused_redirect(&error) => {
                let response =
                    self.redirects.follow(&self.url(commit, file), |_| false)?.error_for_status()?;
                let bar = progress.start(response.content_length().unwrap_or(0));
                fs::create_dir_all(path.parent().unwrap_or(folder))?;
                self.redirects.copy(response, bar.wrap_write(File::create(&path)?))?;
            }
            outcome => _ = outcome?,
        }
        let size = match progress.size() {
            None | Some(0) => self.stated_size(commit, file)?,
            size => size,
        };
        let len = fs::metadata(path)?.len();
        size.filter(|&size| size != len).map_or(Ok(()), |size| Err(WrongLength { len, size }.into()))
    }

    /// The size of a file for which `hf-hub` has seen none. A body that marks its own end needs none.
    fn stated_size(&self, commit: &str, file: &str) -> Result<Option<u64>> {
        const SIZE: &str = "x-linked-size";
        let response =
            self.redirects.follow(&self.url(commit, file), |response| header(response, SIZE).is_some())?;
        let response = response.error_for_status()?;
        let size = header(&response, SIZE).or_else(|| header(&response, "content-length"));
        let marks_end =
            response.version() >= Version::HTTP_2 || header(&response, "transfer-encoding").is_some();
        match size.and_then(|size| size.parse().ok()) {
            None if !marks_end => {
                bail!("the server states no size for it, so a cut body would pass unnoticed")
            }
            size => Ok(size),
        }
    }

    /// The hub's own response about `file`, be that a 404 or a redirect to a CDN.
    fn hub_response(&self, revision: &str, file: &str) -> Result<Response> {
        self.redirects.follow(&self.url(revision, file), is_from_hub)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.model.repo_path())
    }

    fn explain(&self, error: Error) -> Error {
        if request_error(&error).is_some_and(|error| error.is_timeout() && !error.is_connect()) {
            return anyhow!("nothing came for {:?} from {}", self.timeout, self.endpoint);
        }
        match error.downcast() {
            Ok(HFError::AuthRequired { context } | HFError::Forbidden { context }) => anyhow!(
                "{} answers {}: check the name, and set HF_TOKEN for a gated model",
                context.url,
                context.status
            ),
            Ok(HFError::EntryNotFound { context: Some(context), .. }) => {
                anyhow!("{} answers {}", context.url, context.status)
            }
            Ok(HFError::Request { source, .. }) => source.into(),
            Ok(error) => error.into(),
            Err(error) => error,
        }
    }
}

fn request_error(error: &Error) -> Option<&reqwest::Error> {
    error.chain().find_map(|cause| cause.downcast_ref())
}

fn is_refused_redirect(error: &HFError) -> bool {
    matches!(error, HFError::Request { source, .. } if source.is_redirect())
}

fn is_from_hub(response: &Response) -> bool {
    header(response, COMMIT).is_some()
}

fn is_broken_body(error: &Error) -> bool {
    error.is::<WrongLength>()
        || request_error(error).is_some_and(|error| error.is_body() || error.is_decode())
}
