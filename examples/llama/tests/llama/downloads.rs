//! Downloads, from a stand-in for the hub on the loopback interface.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use serde_json::json;
use tempfile::TempDir;

use crate::{program, refused, report, tiny::Tiny};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct Hub {
    requests: AtomicUsize,
    /// Whether the connection breaks half way through the weights.
    flaky: AtomicBool,
    /// Whether it then stays open, and silent.
    stalls: AtomicBool,
}

impl Hub {
    fn answer(&self, mut stream: TcpStream, folder: &Path) {
        let lines: Vec<_> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
        self.requests.fetch_add(1, SeqCst);
        let file = path.strip_prefix("/some/model/resolve/").and_then(|rest| rest.split_once('/'));
        let body = file.and_then(|(_, name)| fs::read(folder.join(name)).ok());
        let (status, mut body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
        let headers =
            format!("connection: close\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}", body.len());
        if method == "HEAD" {
            body.clear();
        } else if self.flaky.load(SeqCst) && path.ends_with(".safetensors") {
            body.truncate(body.len() / 2);
        }
        stream
            .write_all(&[format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").into_bytes(), body].concat())
            .unwrap();
        if self.stalls.load(SeqCst) && path.ends_with(".safetensors") {
            std::mem::forget(stream);
        }
    }
}

#[test]
fn a_broken_download_leaves_nothing_and_a_whole_one_is_kept() {
    let (tiny, home) = (Tiny::new(json!({})).sharded(), TempDir::new().unwrap());
    let (hub, listener) = (Arc::new(Hub::default()), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (server, folder) = (hub.clone(), tiny.path(""));
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| server.answer(stream.unwrap(), &folder))
    });
    let run = |model: &str| -> Command {
        let mut command = program(&["--model", model, "--raw", "--prompt", "t1", "--tokens", "3"]);
        command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", home.path()).env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_HUB_CACHE").env("HF_HUB_OFFLINE", "false").env_remove("HF_TOKEN");
        command
    };

    refused(&mut run("other/model"), &["`other/model`", "404"]);
    refused(run("some/model").env("HF_HUB_OFFLINE", "1"), &["HF_HUB_OFFLINE"]);
    hub.flaky.store(true, SeqCst);
    hub.stalls.store(true, SeqCst);
    refused(run("some/model").env("HF_HUB_DOWNLOAD_TIMEOUT", "2"), &["broke off", "nothing came for 2s"]);
    hub.stalls.store(false, SeqCst);
    refused(&mut run("some/model"), &["a.safetensors broke off"]);
    let snapshot = home.path().join("hub/models--some--model/snapshots").join(COMMIT);
    let mut names = fs::read_dir(snapshot).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(names.all(|name| name.to_string_lossy().ends_with(".json")));

    hub.flaky.store(false, SeqCst);
    let tokens = json!(tiny.greedy(&[1], 3));
    assert_eq!(report(&mut run("some/model"))["tokens"], tokens);
    let requests = hub.requests.load(SeqCst);
    assert_eq!(report(&mut run("some/model"))["tokens"], tokens);
    assert_eq!(hub.requests.load(SeqCst), requests);
}
