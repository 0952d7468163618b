//! The one check that pages, API calls, streams and sockets pass. A route can't be added without
//! saying who may use it.

use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::MethodRouter;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use utoipa::openapi::extensions::ExtensionsBuilder;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use super::lasting::while_permitted;
use super::visitor::{Visitor, header};
use super::{App, Reply, pages};
use crate::moment::Moment;
use crate::people::{Credential, Permit};
use crate::pool::Refusal;
use crate::store::{Access, AuditEntry, Purpose, Token, TokenKind};

pub const SESSION: &str = "benchyard";

pub(super) type Caller = Extension<Token>;

/// Who may use a route.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Need {
    Anyone,
    Viewer,
    /// A viewer who is signed in, as opposed to a token.
    Person,
    Tester,
    Admin,
}

impl Need {
    pub fn check(self, caller: &Token) -> Result<(), Refusal> {
        let (met, needed) = match self {
            Need::Anyone | Need::Viewer => return Ok(()),
            Need::Person => (caller.kind == TokenKind::Session, "a person who is signed in, not a token"),
            Need::Tester => (caller.access >= Access::Tester, "a tester's access; ask an admin for it"),
            Need::Admin => (caller.is_admin(), "an admin's access"),
        };
        met.then_some(()).ok_or_else(|| Refusal::Forbidden(format!("this needs {needed}")))
    }
}

/// What a handler adds to its request's entry in the audit log.
#[derive(Clone, Default)]
pub(super) struct Note(Arc<Mutex<AuditEntry>>);

pub(super) type Noted = Extension<Note>;

impl Note {
    pub fn add(&self, subject: impl std::fmt::Display) {
        let mut entry = self.0.lock();
        entry.subject = format!("{:.300}", format!("{} {subject}", entry.subject).trim_start());
    }

    pub fn by(&self, user: &str) {
        self.0.lock().user = user.into();
    }
}

#[derive(Clone)]
struct Rule {
    need: Need,
    /// What the audit log calls it, if it is recorded.
    action: Option<String>,
    is_page: bool,
}

pub(super) struct Routes {
    app: App,
    pub api: OpenApiRouter<App>,
    pub others: Router<App>,
    /// Each page's path.
    pub pages: Vec<(&'static str, Need)>,
}

impl Routes {
    pub fn new(app: App) -> Routes {
        Routes { app, api: OpenApiRouter::new(), others: Router::new(), pages: Vec::new() }
    }

    /// One operation of the API. Changes are audited, and so is reaching into a bench.
    pub fn api(self, need: Need, route: UtoipaMethodRouter<App>) -> Routes {
        let reads = route.1.paths.values().all(|path| path.get.is_some());
        self.operation(need, !reads || need == Need::Tester, route)
    }

    /// For what is sent many times in the course of something that is audited.
    pub fn unaudited(self, need: Need, route: UtoipaMethodRouter<App>) -> Routes {
        self.operation(need, false, route)
    }

    fn operation(
        mut self,
        need: Need,
        audited: bool,
        (schemas, mut paths, handler): UtoipaMethodRouter<App>,
    ) -> Routes {
        let mut action = None;
        for operation in paths.paths.values_mut().flat_map(super::operations) {
            action = operation.operation_id.as_ref().filter(|_| audited).map(|id| id.replace('_', " "));
            operation.extensions = Some(ExtensionsBuilder::new().add("x-needs", serde_json::json!(need)).build());
            operation.security = (need == Need::Anyone).then(Vec::new);
        }
        let handler = self.guarded(Rule { need, action, is_page: false }, handler);
        self.api = self.api.routes((schemas, paths, handler));
        self
    }

    pub fn page(self, need: Need, path: &'static str, handler: MethodRouter<App>) -> Routes {
        self.audited_page(need, path, None, handler)
    }

    pub fn audited_page(
        mut self,
        need: Need,
        path: &'static str,
        action: Option<&str>,
        handler: MethodRouter<App>,
    ) -> Routes {
        self.pages.push((path, need));
        let handler = self.guarded(Rule { need, action: action.map(Into::into), is_page: true }, handler);
        self.others = self.others.route(path, handler);
        self
    }

    /// Neither a page nor a part of the API.
    pub fn plain(self, need: Need, path: &'static str, handler: MethodRouter<App>) -> Routes {
        let handler = self.guarded(Rule { need, action: None, is_page: false }, handler);
        self.open(path, handler)
    }

    /// For clients that take a token only as the password in their URL.
    pub fn with_login(
        self,
        need: Need,
        path: &'static str,
        action: Option<&str>,
        handler: MethodRouter<App>,
    ) -> Routes {
        let handler = self.guarded(Rule { need, action: action.map(Into::into), is_page: false }, handler);
        self.open(path, handler.route_layer(from_fn(login_as_token)))
    }

    /// Neither a page nor a part of the API, and open to anyone.
    pub fn open(mut self, path: &'static str, handler: MethodRouter<App>) -> Routes {
        self.others = self.others.route(path, handler);
        self
    }

    fn guarded(&self, rule: Rule, handler: MethodRouter<App>) -> MethodRouter<App> {
        handler.route_layer(from_fn_with_state((self.app.clone(), Arc::new(rule)), guard))
    }
}

/// A browser sends its cookies whichever page asks, so a change must come from one of ours.
fn check_origin(app: &App, visitor: &Visitor, request: &Parts) -> Result<(), Refusal> {
    let safe = matches!(request.method, Method::GET | Method::HEAD) && !request.headers.contains_key(header::UPGRADE);
    let ours = [Some(visitor.origin.clone()), app.pool.settings.public_address()];
    let from_ours = header(request, header::ORIGIN)
        .is_some_and(|origin| ours.iter().flatten().any(|url| url.origin().ascii_serialization() == origin));
    (safe || from_ours).then_some(()).ok_or_else(|| {
        Refusal::Forbidden("this request did not come from Benchyard's own pages; behind a proxy, set `public_url` in the server's settings".into())
    })
}

/// Some clients send the login only when asked for it. A browser is never asked, and never let in:
/// it would remember the login, and send it for any page.
async fn login_as_token(mut request: Request, next: Next) -> Response {
    let headers = request.headers_mut();
    if headers.contains_key(header::ORIGIN)
        || headers.contains_key("sec-fetch-site")
        || headers.contains_key(header::COOKIE)
    {
        return super::Error::new(StatusCode::FORBIDDEN, "this is for programs, not for browsers").into_response();
    }
    let token = || {
        let encoded = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ")?;
        let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        HeaderValue::try_from(format!("Bearer {}", login.split_once(':')?.1)).ok()
    };
    token().map(|token| headers.insert(header::AUTHORIZATION, token));
    let mut response = next.run(request).await;
    if let Some(challenge) = response.headers_mut().get_mut(header::WWW_AUTHENTICATE) {
        *challenge = HeaderValue::from_static("Basic realm=\"Benchyard\"");
    }
    response
}

fn credential(visitor: &Visitor, request: &Parts) -> Option<Credential> {
    let sent = header(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    match sent.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, secret)) => Some(Credential::Token(secret.trim().into())),
        None => visitor.cookie(SESSION).map(|secret| Credential::Pass(secret, Purpose::Session)),
    }
}

async fn admit(app: &App, need: Need, request: &mut Parts, note: &Note) -> Reply<()> {
    let visitor = Visitor::from_request_parts(request, app).await?;
    note.0.lock().address = visitor.address.to_string();
    let credential = credential(&visitor, request);
    let by_cookie = matches!(credential, Some(Credential::Pass(..)));
    if need != Need::Anyone {
        let (caller, permit) = app.people.admit(credential).await?;
        note.by(&caller.user);
        if caller.kind != TokenKind::Session {
            note.0.lock().token = caller.name.clone();
        }
        request.extensions.insert(caller.clone());
        request.extensions.insert(permit);
        need.check(&caller)?;
    }
    if by_cookie || need == Need::Anyone && request.headers.contains_key(header::ORIGIN) {
        check_origin(app, &visitor, request)?;
    }
    Ok(())
}

async fn guard(State((app, rule)): State<(App, Arc<Rule>)>, request: Request, next: Next) -> Reply<Response> {
    let (note, (mut request, body)) = (Note::default(), request.into_parts());
    if rule.action.is_some()
        && let Ok(named) = RawPathParams::from_request_parts(&mut request, &app).await
    {
        named.iter().for_each(|(_, value)| note.add(value));
    }
    request.extensions.insert(note.clone());
    let admitted = admit(&app, rule.need, &mut request, &note).await;
    let place = rule.is_page.then(|| pages::Page::at(&request));
    // A task of its own: a client that hangs up must not stop a handler between its write and what follows.
    let answer = async move {
        let response = match admitted {
            Ok(()) => {
                let permit = request.extensions.get::<Permit>().cloned();
                let permitted = |body| while_permitted(body, permit.as_ref());
                next.run(Request::from_parts(request, permitted(body))).await.map(permitted)
            }
            Err(refusal) => refusal.into_response(),
        };
        let entry = std::mem::take(&mut *note.0.lock());
        // Strangers could otherwise fill the disk.
        if let Some(action) = rule.action.clone().filter(|_| !entry.user.is_empty()) {
            app.people.record(AuditEntry {
                at: Moment::now(),
                action,
                status: response.status().as_u16().into(),
                ..entry
            });
        }
        match place {
            Some(page) => pages::finish(page, response).await,
            None => response,
        }
    };
    Ok(tokio::spawn(answer).await?)
}
