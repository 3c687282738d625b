//! An HTTP server on the loopback interface, which a test tells what to answer.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

#[derive(Clone, Debug)]
pub struct Request {
    pub is_get: bool,
    pub path: String,
    pub host: String,
    pub token: Option<String>,
    /// How often this method and path have been requested before.
    pub repeats: usize,
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Whether the connection then stays open, and silent.
    pub stalls: bool,
}

impl Reply {
    /// The status of a reply that sends nothing at all.
    pub const NONE: u16 = 0;

    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: vec![("content-length", body.len().to_string())], body, stalls: false }
    }

    pub fn redirect(location: impl ToString) -> Self {
        Self::new(307, "moved").with("location", location)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|header| header.0 != name);
        self
    }

    /// Only half of the body is sent.
    pub fn cut(mut self) -> Self {
        self.body.truncate(self.body.len() / 2);
        self
    }

    pub fn chunked(mut self) -> Self {
        self.body = [format!("{:x}\r\n", self.body.len()).as_bytes(), &self.body, b"\r\n0\r\n\r\n"].concat();
        self.without("content-length").with("transfer-encoding", "chunked")
    }

    fn send(&self, mut stream: &TcpStream, has_body: bool) {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} Status\r\nconnection: close\r\n{headers}\r\n", self.status);
        // The client may hang up once it has the headers.
        _ = stream.write_all(&[head.as_bytes(), if has_body { &self.body } else { &[] }].concat());
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests };
        let (log, mut stalled) = (server.requests.clone(), Vec::new());
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let Some(request) = read(&stream, &log.lock().unwrap()) else { continue };
                log.lock().unwrap().push(request.clone());
                let reply = answer(&request);
                if reply.status != Reply::NONE {
                    reply.send(&stream, request.is_get);
                }
                stalled.extend(reply.stalls.then_some(stream));
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read(stream: &TcpStream, earlier: &[Request]) -> Option<Request> {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let after = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix)).map(String::from);
    let (is_get, path) = (lines.first()?.starts_with("GET"), lines[0].split(' ').nth(1)?.to_string());
    let repeats = earlier.iter().filter(|request| request.is_get == is_get && request.path == path).count();
    Some(Request { is_get, path, host: after("host: ")?, token: after("authorization: Bearer "), repeats })
}
