//! The HTTP client that `hf-hub` is given, and the requests that `hf-hub` 1.0 cannot make: it returns only the last
//! response of a chain of redirects, whereas the hub states a file's commit and size before it redirects to a CDN.

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, bail};
use reqwest::{
    Client, Response, Url,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderValue, LOCATION},
    redirect::{Action, Attempt, Policy},
};
use tokio::runtime::{Builder, Runtime};

const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// A client that follows redirects, but fails at one that would give the token to another host.
pub(crate) fn following_client(timeout: Duration) -> Result<Client> {
    client(timeout, Policy::custom(guard_token))
}

/// It trusts the system's certificates, and obeys the usual proxy variables.
fn client(timeout: Duration, redirects: Policy) -> Result<Client> {
    // A size can be checked only if the body is not compressed.
    let headers = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
    let builder = Client::builder()
        .user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(redirects)
        .connect_timeout(timeout.min(MAX_CONNECT_TIME))
        .read_timeout(timeout);
    builder.build().context("cannot set up an HTTP client")
}

/// `reqwest` 0.13 withholds the token only on a hop between two hosts, and sends it again if the second host redirects
/// to itself.
fn guard_token(attempt: Attempt) -> Action {
    let is_next = |url: Option<&Url>| url.is_some_and(|url| url.origin() == attempt.url().origin());
    if is_next(attempt.previous().last()) && !is_next(attempt.previous().first()) {
        return attempt.error("a host other than the hub redirects to itself");
    }
    Policy::limited(MAX_REDIRECTS).redirect(attempt)
}

/// Follows redirects one at a time, and gives the token only to the host that it starts at.
pub(crate) struct Redirects {
    client: Client,
    token: Option<String>,
    runtime: Runtime,
}

impl Redirects {
    pub fn new(timeout: Duration, token: Option<String>) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: client(timeout, Policy::none())?, token, runtime })
    }

    /// The first response to a GET of `url` that `is_wanted`, or else the last. Its body is not read.
    pub fn follow(&self, url: &str, is_wanted: impl Fn(&Response) -> bool) -> Result<Response> {
        let start = Url::parse(url)?;
        let mut next = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.client.get(next.clone());
            if let Some(token) = self.token.as_ref().filter(|_| next.origin() == start.origin()) {
                request = request.bearer_auth(token);
            }
            let response = self.runtime.block_on(async { request.send().await })?;
            match header(&response, LOCATION.as_str()) {
                Some(to) if response.status().is_redirection() && !is_wanted(&response) => {
                    next = next.join(to).with_context(|| format!("{url} redirects to `{to}`"))?;
                }
                _ => return Ok(response),
            }
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    /// Writes the body of `response` to `out`.
    pub fn copy(&self, mut response: Response, mut out: impl Write) -> Result<()> {
        while let Some(chunk) = self.runtime.block_on(response.chunk())? {
            out.write_all(&chunk)?;
        }
        Ok(())
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
