//! A W3C WebDriver endpoint. Each session is a lease, whose bench runs the real driver.
//!
//! A session's id is the lease's and the driver's own, so the server keeps nothing, and sessions
//! outlive its restart. An idle session ends as any lease expires.

mod capabilities;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Need::Tester;
use super::error::{MAX_BODY, failure_in};
use super::{App, Caller, Error, Noted, Routes, download, sites};
use crate::guest::Guest;
use crate::ids::LeaseId;
use crate::moment::Moment;
use crate::pool::{LeaseRequest, Refusal};
use crate::store::{Lease, Token};

const SESSIONS: &str = "/webdriver/session";
/// Where a browser role's driver listens.
const PORT: u16 = 4444;
/// Where a role may leave a session that it has opened ahead, as a [`Prepared`].
const PREPARED: &str = "/run/webdriver-session.json";
const STARTING: Duration = Duration::from_secs(300);
const JSON: &str = "application/json; charset=utf-8";

pub(super) fn routes(all: Routes) -> Routes {
    let status = async || answer(StatusCode::OK, &json!({ "value": { "ready": true, "message": "Benchyard" } }));
    all.open("/webdriver/status", get(status))
        .with_login(Tester, SESSIONS, Some("open browser"), post(new_session))
        .with_login(Tester, "/webdriver/session/{*rest}", None, get(command).post(command).delete(command))
}

#[derive(Deserialize)]
struct Prepared {
    /// What it was asked for with.
    capabilities: Value,
    /// The driver's answer.
    answer: Value,
}

fn answer(status: StatusCode, body: &Value) -> Response {
    (status, download(JSON, body.to_string().into())).into_response()
}

/// In the standard's shape, from which clients choose their exception.
async fn refusal(status: StatusCode, code: &str, error: anyhow::Error) -> Response {
    let (head, body) = Error::from(error).into_response().into_parts();
    let message = failure_in(head.status, body).await.error;
    let status = if head.status == StatusCode::FORBIDDEN { head.status } else { status };
    answer(status, &json!({ "value": { "error": code, "message": message, "stacktrace": "" } }))
}

/// No header of the client's goes on, since one is its token.
async fn to_driver(
    app: &App,
    guest: &Guest,
    method: Method,
    path: &str,
    length: Option<usize>,
    body: Body,
) -> Result<Response> {
    let mut request = Request::builder().method(method).uri(path).header(header::HOST, format!("localhost:{PORT}"));
    request = length.iter().fold(request, |request, length| request.header(header::CONTENT_LENGTH, *length));
    let (head, body) =
        sites::ask(app, guest, PORT, request.header(header::CONTENT_TYPE, JSON).body(body)?).await?.into_parts();
    Ok((head.status, download(JSON, Body::new(body))).into_response())
}

/// Keeps the lease for as long as `work` takes, and for the idle time after that.
async fn while_leased<T>(app: &App, mut lease: Lease, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (idle, mut work, mut done) = (app.pool.settings.webdriver.idle.0, std::pin::pin!(work), None);
    loop {
        // A quarter more, so that few commands cost a write.
        if lease.deadline < Moment::now() + idle {
            lease = app.pool.extend(lease.id, idle + idle / 4).await?;
        }
        match done {
            Some(done) => return done,
            None => done = tokio::time::timeout(idle / 4, &mut work).await.ok(),
        }
    }
}

/// The driver's answer, from the session that was opened ahead if that will do.
async fn open_browser(app: &App, guest: &Guest, wanted: Value) -> Result<Value> {
    let mut unwanted = None;
    if let Some(text) = guest.read_text(PREPARED).await? {
        let prepared: Prepared = serde_json::from_str(&text)
            .with_context(|| Refusal::Unreachable(format!("cannot read the bench's {PREPARED}")))?;
        if capabilities::covers(&prepared.capabilities, &wanted) {
            return Ok(prepared.answer);
        }
        unwanted = prepared.answer["value"]["sessionId"].as_str().map(|id| format!("/session/{id}"));
    }
    let wish = json!({ "capabilities": { "alwaysMatch": wanted } }).to_string();
    let answer = to_driver(app, guest, Method::POST, "/session", Some(wish.len()), wish.into()).await;
    let answer = answer.with_context(|| format!("the role must run a WebDriver on port {PORT}"))?;
    if let Some(path) = unwanted {
        // The client need not wait for this. If it fails, an idle browser stays until the bench goes.
        let (app, guest) = (app.clone(), guest.clone());
        tokio::spawn(async move { to_driver(&app, &guest, Method::DELETE, &path, None, Body::empty()).await.is_ok() });
    }
    Ok(serde_json::from_slice(&to_bytes(answer.into_body(), MAX_BODY).await?)?)
}

async fn open_session(app: &App, caller: &Token, note: &Noted, wish: &[u8]) -> Result<Value> {
    let (settings, roles) = (&app.pool.settings.webdriver, app.pool.roles());
    let (role, wanted) =
        capabilities::choose(wish, |name| roles.catalog.role(name).is_some()).map_err(Refusal::Invalid)?;
    let request = LeaseRequest {
        roles: vec![role],
        name: None,
        image: None,
        reference: None,
        with_secrets: false,
        priority: None,
        ttl: settings.idle.0 + settings.idle.0 / 4,
        wait: settings.wait.0,
        require_current: false,
        personal: false,
        tentative: false,
    };
    let id = app.pool.lease(caller, request).await?.id;
    note.add(id);
    let open = async {
        let lease = app.pool.await_answer(id).await?;
        lease.leased(0)?;
        let start = async { open_browser(app, &app.pool.enter(caller, &id.to_string()).await?, wanted).await };
        let late = |_| Refusal::Unreachable("the browser did not start within 5m".into());
        let mut value =
            tokio::time::timeout(STARTING, while_leased(app, lease, start)).await.map_err(late)??["value"].take();
        let refused = || {
            Refusal::Unreachable(format!("the driver says: {:.2000}", value["message"].as_str().unwrap_or("nothing")))
        };
        value["sessionId"] = format!("{id}.{}", value["sessionId"].as_str().ok_or_else(refused)?).into();
        capabilities::hide_addresses(&mut value["capabilities"]);
        Ok(json!({ "value": value }))
    };
    let opened = open.await;
    if opened.is_err() {
        app.pool.release(id).await?;
    }
    opened
}

async fn new_session(State(app): State<App>, caller: Caller, note: Noted, wish: Bytes) -> Response {
    match open_session(&app, &caller, &note, &wish).await {
        Ok(session) => answer(StatusCode::OK, &session),
        Err(error) => refusal(StatusCode::INTERNAL_SERVER_ERROR, "session not created", error).await,
    }
}

/// The lease, and the path that the driver knows.
async fn session(app: &App, caller: &Token, path: &str) -> Result<(Lease, String)> {
    let (id, rest) = path[SESSIONS.len() + 1..].split_once('.').unwrap_or_default();
    let id: LeaseId = id.parse().map_err(|_| Refusal::NotFound("that is no session of this server's".into()))?;
    let lease = app.pool.own_lease(caller, &id.to_string()).await?;
    let idle = app.pool.settings.webdriver.idle;
    lease.leased(0).map_err(|why| {
        anyhow!(why).context(format!("the session has ended, as each does after {idle} without a command"))
    })?;
    // Selenium uploads to its grid, and Chromium's driver takes the same under an older name.
    Ok((lease, format!("/session/{}", rest.replace("/se/file", "/file"))))
}

async fn command(State(app): State<App>, caller: Caller, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let (lease, path) = match session(&app, &caller, head.uri.path()).await {
        Ok(found) => found,
        Err(error) => return refusal(StatusCode::NOT_FOUND, "invalid session id", error).await,
    };
    let (id, length) = (lease.id, hyper::body::Body::size_hint(&body).exact().map(|length| length as usize));
    let perform = async {
        if head.method == Method::DELETE && path.trim_end_matches('/').matches('/').count() == 2 {
            caller.may_end(&lease)?;
            return app.pool.release(id).await.map(|_| answer(StatusCode::OK, &json!({ "value": null })));
        }
        let guest = app.pool.enter(&caller, &id.to_string()).await?;
        while_leased(&app, lease, to_driver(&app, &guest, head.method, &path, length, body)).await
    };
    match perform.await {
        Ok(response) => response,
        Err(error) => refusal(StatusCode::INTERNAL_SERVER_ERROR, "unknown error", error).await,
    }
}
