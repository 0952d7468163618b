//! A git host on loopback: git's own HTTP server, plain files under `/files`, and
//! a forge's API that answers as it is told.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, Response, Uri};
use axum::serve::ListenerExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

/// `ci:git-secret`, which a repository with `private` in its path asks for.
const LOGIN: &str = "Basic Y2k6Z2l0LXNlY3JldA==";

#[derive(Clone, Debug)]
pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    pub body: serde_json::Value,
}

#[derive(Default)]
pub struct Record {
    pub calls: Vec<Call>,
    /// For the API: a part of a path, a status and a body. Each is given once.
    pub answers: Vec<(&'static str, u16, String)>,
}

pub struct GitHost {
    pub url: String,
    /// Holds the repositories.
    pub root: tempfile::TempDir,
    pub record: Arc<Mutex<Record>>,
    _runtime: tokio::runtime::Runtime,
}

impl GitHost {
    pub fn start() -> GitHost {
        GitHost::at("127.0.0.1")
    }

    pub fn at(address: &str) -> GitHost {
        let (root, record) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Record>>::default());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind((address, 0))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        let router = axum::Router::new().fallback(answer).with_state((root.path().to_owned(), record.clone()));
        runtime.spawn(axum::serve(listener, router).into_future());
        GitHost { url, root, record, _runtime: runtime }
    }

    pub fn calls(&self, part_of_path: &str) -> Vec<Call> {
        self.record.lock().calls.iter().filter(|call| call.path.contains(part_of_path)).cloned().collect()
    }
}

async fn answer(
    State((root, record)): State<(PathBuf, Arc<Mutex<Record>>)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response<axum::body::Body> {
    let (path, reply) = (uri.path(), Response::builder());
    let call =
        Call { path: path.into(), headers: headers.clone(), body: serde_json::from_slice(&body).unwrap_or_default() };
    record.lock().calls.push(call);
    if path.starts_with("/api/") {
        let answers = &mut record.lock().answers;
        let told = answers.iter().position(|(part, ..)| path.contains(part)).map(|index| answers.remove(index));
        let (_, status, body) = told.unwrap_or(("", if method == Method::POST { 201 } else { 404 }, "{}".into()));
        return reply.status(status).body(body.into()).unwrap();
    }
    if path.starts_with("/files/") {
        let file = std::fs::read(root.join(&path[1..]));
        return reply.status(if file.is_ok() { 200 } else { 404 }).body(file.unwrap_or_default().into()).unwrap();
    }
    let header = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
    if path.contains("private") && header("authorization") != LOGIN {
        return reply.status(401).header("www-authenticate", "Basic realm=\"git\"").body("".into()).unwrap();
    }
    let mut git = tokio::process::Command::new("git");
    git.arg("http-backend").env("GIT_PROJECT_ROOT", root).stdin(Stdio::piped()).stdout(Stdio::piped());
    git.stderr(Stdio::null()).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REQUEST_METHOD", method.as_str()),
        ("PATH_INFO", path),
        ("QUERY_STRING", uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut git = git.spawn().unwrap();
    git.stdin.take().unwrap().write_all(&body).await.unwrap();
    let mut head = git.wait_with_output().await.unwrap().stdout;
    let body = head.split_off(head.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
    let fields = str::from_utf8(&head).unwrap().lines().filter_map(|line| line.split_once(": "));
    let reply = fields.fold(reply, |reply, (name, value)| match name {
        "Status" => reply.status(&value[..3]),
        _ => reply.header(name, value),
    });
    reply.body(body.into()).unwrap()
}
