//! Downloads, from a mock of the hub.

mod server;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

use serde_json::json;
use server::{Reply, Request, Server};
use tempfile::TempDir;

use crate::{program, refused, report, tiny::Tiny};

const MODEL: &str = "some/model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_test";

/// A file that the model can run without, but with other results.
const OPTIONAL: &str = "generation_config.json";
const SHARD: &str = "a.safetensors";
const FILES: [&str; 6] =
    ["config.json", OPTIONAL, "tokenizer.json", "model.safetensors.index.json", SHARD, "b.safetensors"];

/// A model, and a user whose cache starts empty.
struct User {
    tiny: Arc<Tiny>,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        let tiny = Tiny::new(json!({})).sharded();
        tiny.write(OPTIONAL, &json!({ "do_sample": false }));
        Self { tiny: tiny.into(), home: TempDir::new().unwrap() }
    }

    /// A server that answers as the hub does, but for what `change` makes of each reply.
    fn hub(&self, change: impl Fn(&Request, Reply) -> Reply + Send + 'static) -> Server {
        let tiny = self.tiny.clone();
        Server::start(move |request| {
            let file =
                request.path.split_once("/some/model/resolve/").and_then(|(_, rest)| rest.split_once('/'));
            let reply = match file.map(|(_, name)| fs::read(tiny.path(name))) {
                Some(Ok(body)) => Reply::new(200, body).with("etag", "\"1\"").with("x-repo-commit", COMMIT),
                Some(Err(_)) => Reply::new(404, "").with("x-repo-commit", COMMIT),
                None => Reply::new(404, ""),
            };
            change(request, reply)
        })
    }

    /// A hub that changes only its replies about `file`.
    fn hub_for(
        &self,
        file: &'static str,
        change: impl Fn(&Request, Reply) -> Reply + Send + 'static,
    ) -> Server {
        self.hub(
            move |request, reply| if request.path.ends_with(file) { change(request, reply) } else { reply },
        )
    }

    fn command(&self, hub: &Server, model: &str) -> Command {
        let mut command = program(&["--model", model, "--raw", "--prompt", "t1", "--tokens", "3"]);
        for name in ["HF_HUB_CACHE", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &hub.url).env("HF_HOME", self.home.path()).env("HF_HUB_OFFLINE", "false");
        command.env("NO_PROXY", "127.0.0.1");
        command
    }

    fn root(&self) -> PathBuf {
        self.home.path().join("hub/models--some--model")
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.root().join("snapshots").join(COMMIT).join(file)
    }

    /// Requires the right tokens, and every file whole in the cache.
    #[track_caller]
    fn succeeds(&self, command: &mut Command) {
        assert_eq!(report(command)["tokens"], json!(self.tiny.greedy(&[1], 3)));
        for file in FILES {
            assert!(
                fs::read(self.cached(file)).ok() == fs::read(self.tiny.path(file)).ok(),
                "{file} differs"
            );
        }
    }
}

#[test]
fn a_model_is_downloaded_once_with_the_permissions_of_any_new_file() {
    let user = User::new();
    let hub = user.hub(|_, reply| reply);
    user.succeeds(&mut user.command(&hub, MODEL));
    let requests = hub.requests().len();
    user.succeeds(&mut user.command(&hub, MODEL));
    assert_eq!(hub.requests().len(), requests);

    let permissions = |path| fs::metadata(path).unwrap().permissions();
    for path in FILES.map(|file| user.cached(file)).into_iter().chain([user.root().join("refs/main")]) {
        assert_eq!(permissions(path), permissions(user.tiny.path("config.json")));
    }
}

#[test]
fn processes_that_start_together_download_each_file_once() {
    let user = User::new();
    let hub = user.hub(|_, reply| reply);
    let start = || user.command(&hub, MODEL).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut other = start();
    user.succeeds(&mut user.command(&hub, MODEL));
    assert!(other.wait().unwrap().success());
    let downloads = |file| {
        hub.requests()
            .iter()
            .filter(|request| request.is_get && request.path.ends_with(&format!("/{file}")))
            .count()
    };
    assert_eq!(FILES.map(downloads), [1; 6]);
}

#[test]
fn a_body_that_is_not_the_whole_file_is_never_cached() {
    type Fault = fn(&Request, Reply) -> Reply;
    let faults: [(Fault, &str); 7] = [
        (|_, reply| reply.cut(), "broke off 3 times"),
        (|_, reply| reply.chunked().cut(), "broke off 3 times"),
        (|_, reply| Reply { stalls: true, ..reply.cut() }, "nothing came for 1s"),
        (
            |request, reply| if request.is_get { reply.without("content-length").cut() } else { reply },
            "bytes came",
        ),
        (|_, reply| reply.without("content-length").cut(), "states no size"),
        (|request, reply| if request.is_get { Reply::new(403, "<html>") } else { reply }, "403"),
        // A CDN's 404 does not mean that the model lacks the file.
        (
            |request, _| match request.path.starts_with("/cdn") {
                true => Reply::new(404, ""),
                false => Reply::redirect(format!("/cdn{}", request.path)).with("x-repo-commit", COMMIT),
            },
            "404",
        ),
    ];
    let user = User::new();
    for (fault, cause) in faults {
        let hub = user.hub_for(OPTIONAL, fault);
        refused(user.command(&hub, MODEL).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"), &[OPTIONAL, cause]);
        assert!(!user.cached(OPTIONAL).exists(), "{cause}");
    }
    user.succeeds(&mut user.command(&user.hub(|_, reply| reply), MODEL));
}

#[test]
fn failures_that_pass_are_retried() {
    let user = User::new();
    let hub = user.hub(|request, reply| match (request.is_get, request.repeats) {
        _ if reply.status == 404 => reply,
        (false, 0) => Reply::new(503, "busy"),
        (true, 0) if request.path.ends_with(SHARD) => reply.cut(),
        (true, 1) if request.path.ends_with(SHARD) => Reply::new(429, "slow down"),
        (true, 0) if request.path.ends_with(OPTIONAL) => Reply::new(Reply::NONE, ""),
        _ => reply,
    });
    user.succeeds(&mut user.command(&hub, MODEL));
}

#[test]
fn a_chunked_body_needs_no_size_and_a_file_may_be_empty() {
    let user = User::new();
    let hub = user.hub(|_, reply| if reply.body.is_empty() { reply } else { reply.chunked() });
    user.succeeds(&mut user.command(&hub, MODEL));

    fs::remove_file(user.cached(SHARD)).unwrap();
    fs::write(user.tiny.path(SHARD), "").unwrap();
    refused(&mut user.command(&hub, MODEL), &["0 bytes cannot hold a header"]);
}

#[test]
fn the_token_follows_relative_and_absolute_redirects_on_the_hub() {
    let user = User::new();
    let hub = user.hub(|Request { path, host, token, .. }, reply| match path.split('/').nth(1) {
        _ if token.as_deref() != Some(TOKEN) => Reply::new(401, ""),
        Some("renamed") => Reply::redirect(format!("http://{host}/stored{path}")),
        Some("stored") => reply,
        _ => Reply::redirect(format!("/renamed{path}")),
    });
    refused(&mut user.command(&hub, MODEL), &["401", "HF_TOKEN"]);
    fs::write(user.home.path().join("token"), format!("{TOKEN}\r\n")).unwrap();
    user.succeeds(&mut user.command(&hub, MODEL));
}

#[test]
fn a_cdn_serves_the_files_and_never_gets_the_token() {
    for entrance in ["/stored", "/edge"] {
        let user = User::new();
        let cdn = user.hub(|request, reply| match request.path.strip_prefix("/edge") {
            Some(rest) => Reply::redirect(format!("/stored{rest}")),
            None => reply.without("x-repo-commit").without("content-length"),
        });
        let url = format!("{}{entrance}", cdn.url);
        let hub = user.hub(move |request, reply| match reply.status {
            _ if request.token.as_deref() != Some(TOKEN) => Reply::new(401, ""),
            200 => Reply::redirect(format!("{url}{}", request.path))
                .with("x-repo-commit", COMMIT)
                .with("x-linked-size", reply.body.len()),
            _ => reply,
        });
        user.succeeds(user.command(&hub, MODEL).env("HF_TOKEN", TOKEN));
        let requests = cdn.requests();
        assert!(requests.len() >= FILES.len() && requests.iter().all(|request| request.token.is_none()));
    }
}

#[test]
fn a_cached_model_runs_when_the_hub_does_not_answer() {
    // The cache does not say which files the model lacks.
    let user = User::new();
    fs::create_dir_all(user.cached("")).unwrap();
    fs::create_dir(user.root().join("refs")).unwrap();
    fs::write(user.root().join("refs/main"), COMMIT).unwrap();
    for file in FILES {
        fs::copy(user.tiny.path(file), user.cached(file)).unwrap();
    }
    for (status, stalls) in [(Reply::NONE, false), (Reply::NONE, true), (503, false)] {
        let hub = user.hub(move |_, _| Reply { stalls, ..Reply::new(status, "") });
        user.succeeds(user.command(&hub, MODEL).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
        assert_eq!(hub.requests().len(), 3);
    }
    let hub = user.hub(|_, reply| reply);
    user.succeeds(user.command(&hub, MODEL).env("HF_HUB_OFFLINE", "1"));
    assert!(hub.requests().is_empty());
}

#[test]
fn a_model_that_cannot_be_had_is_refused_with_the_cause() {
    let user = User::new();
    let hub = user.hub(|_, reply| reply);
    refused(&mut user.command(&hub, "other/model"), &["`other/model`", "404"]);
    refused(user.command(&hub, MODEL).env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE"]);
    refused(user.command(&hub, MODEL).env("HF_ENDPOINT", "no address"), &["HF_ENDPOINT"]);
    let endless = user.hub(|request, _| Reply::redirect(&request.path));
    refused(&mut user.command(&endless, MODEL), &["redirects more than 10 times"]);
    // The file may exist, so the model must not run as if it did not.
    refused(
        &mut user.command(&user.hub_for(OPTIONAL, |_, _| Reply::new(400, "")), MODEL),
        &[OPTIONAL, "400"],
    );
}
