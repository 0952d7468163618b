//! The pages. They only read: their forms call the API, so each change is written and checked once.

mod assets;
mod benches;
mod chart;
mod jobs;
mod monitors;
mod overview;
mod people;
mod reliability;
mod roles;
mod run;
mod runs;
mod show;
mod sign_in;

use askama::Template;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::get;

use super::Need::{Admin, Anyone, Person, Tester, Viewer};
use super::{API, App, Error, Reply, Routes, error};
use crate::store::Token;
use show::Text;

const POLICY: &str = "default-src 'none'; script-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'self'; frame-ancestors 'none'";
/// How many rows a list shows at a time.
const ROWS: u32 = 25;

pub(super) fn routes(all: Routes) -> Routes {
    all.page(Viewer, "/", get(overview::overview))
        .page(Tester, "/new", get(benches::new))
        .page(Viewer, "/benches", get(benches::list))
        .page(Viewer, "/benches/{bench}", get(benches::bench))
        .page(Viewer, "/roles", get(roles::list))
        .page(Viewer, "/roles/{role}", get(roles::role))
        .page(Viewer, "/jobs", get(jobs::list))
        .page(Viewer, "/jobs/{job}", get(jobs::job))
        .page(Viewer, "/runs", get(runs::list))
        .page(Viewer, "/runs/{run}", get(run::run))
        .page(Viewer, "/tests", get(reliability::overview))
        .page(Viewer, "/tests/{test}", get(reliability::test))
        .page(Viewer, "/monitors", get(monitors::board))
        .page(Viewer, "/incidents/{incident}", get(monitors::incident))
        .page(Person, "/account", get(people::account))
        .page(Admin, "/people", get(people::people))
        .page(Admin, "/audit", get(people::audit))
        .page(Anyone, "/sign-in", get(sign_in::form))
        .page(Anyone, "/sign-in/oidc", get(sign_in::depart))
        .audited_page(Anyone, "/sign-in/oidc/back", Some("sign in"), get(sign_in::arrive))
        .open("/static/{version}/{*file}", get(assets::asset))
}

/// What every page knows.
pub(super) struct Page {
    uri: Uri,
    /// Has no name and a viewer's access until somebody has signed in.
    caller: Token,
}

impl FromRequestParts<App> for Page {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &App) -> Reply<Page> {
        Ok(Page::at(request))
    }
}

impl Page {
    pub fn at(request: &Parts) -> Page {
        let stranger = || Token { access: crate::store::Access::Viewer, ..Token::default() };
        Page { uri: request.uri.clone(), caller: request.extensions.get().cloned().unwrap_or_else(stranger) }
    }

    /// All links start here. It is relative, so a proxy may serve us below any path.
    fn base(&self) -> String {
        format!("./{}", "../".repeat(self.uri.path().matches('/').count().saturating_sub(1)))
    }

    fn assets(&self) -> String {
        format!("static/{}", *assets::VERSION)
    }

    fn is_in(&self, section: &str) -> bool {
        self.uri.path().split('/').nth(1) == Some(section)
    }

    fn here(&self) -> &str {
        self.uri.path_and_query().map_or("", |here| here.as_str().trim_start_matches('/'))
    }

    /// This page with one parameter set, or removed if `value` is empty.
    fn with(&self, key: &str, value: impl ToString) -> String {
        let (mut query, value) = (form_urlencoded::Serializer::new(String::new()), value.to_string());
        query.extend_pairs(
            form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes()).filter(|(other, _)| other != key),
        );
        query.extend_pairs((!value.is_empty()).then_some((key, &value)));
        format!(".{}?{}", self.uri.path(), query.finish()).trim_end_matches('?').into()
    }

    fn is_tester(&self) -> bool {
        Tester.check(&self.caller).is_ok()
    }

    fn is_admin(&self) -> bool {
        self.caller.is_admin()
    }
}

fn render(page: impl Template) -> Reply<Response> {
    Ok(Html(page.render()?).into_response())
}

/// Drops the extra row that was asked for, and returns the last that stays if there was one.
fn older<T>(rows: &mut Vec<T>) -> Option<&T> {
    let more = rows.len() > ROWS as usize;
    rows.truncate(ROWS as usize);
    rows.last().filter(|_| more)
}

#[derive(Template)]
#[template(path = "trouble.html")]
struct Trouble {
    page: Page,
    title: &'static str,
    message: String,
}

/// Adds to the policy of one page.
#[derive(Clone)]
struct Allow(&'static str);

/// Turns a refusal into a page, and adds the headers that all pages have.
pub(super) async fn finish(page: Page, mut response: Response) -> Response {
    let status = response.status();
    if status == StatusCode::UNAUTHORIZED {
        let next = form_urlencoded::byte_serialize(page.here().as_bytes()).collect::<String>();
        response = Redirect::to(&format!("{}sign-in?next={next}", page.base())).into_response();
    } else if status.is_client_error() || status.is_server_error() {
        let message = error::failure_in(status, response.into_body()).await.error;
        let title = status.canonical_reason().unwrap_or("Trouble");
        response = (status, render(Trouble { page, title, message })).into_response();
    }
    let more = response.extensions().get().map_or("style-src 'self'; form-action 'self'", |Allow(more)| more);
    let headers = response.headers_mut();
    headers.extend(
        HeaderValue::try_from(format!("{POLICY}; {more}")).map(|policy| (header::CONTENT_SECURITY_POLICY, policy)),
    );
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert("cross-origin-opener-policy", HeaderValue::from_static("same-origin"));
    response
}

pub(super) async fn nowhere(page: Page) -> Response {
    let (path, missing) = (page.uri.path(), |message| Error::new(StatusCode::NOT_FOUND, message).into_response());
    if path.starts_with("/api/") {
        return missing(format!("there is nothing at {path}; {API}/openapi.json describes the API"));
    }
    let refusal = missing(format!("there is no page at {path}"));
    finish(page, refusal).await
}
