//! A bench's own web ports. Each is served at a host name of its own, so that the bench's pages
//! share no origin and no cookie with ours.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use reqwest::Url;
use serde::Deserialize;

use super::lasting::while_permitted;
use super::visitor::{Visitor, header};
use super::{App, Caller, Need, Noted, Reply, Routes, TEXT, download, error};
use crate::guest::Guest;
use crate::ids::BenchId;
use crate::people::Credential;
use crate::pool::Refusal;
use crate::settings::Settings;
use crate::store::Purpose;

const COOKIE: &str = "benchyard-site";
const ENTRY: &str = "/.benchyard/enter";
const ENTRY_LIFETIME: Duration = Duration::from_secs(60);
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

pub(super) fn routes(all: Routes) -> Routes {
    all.audited_page(Need::Tester, "/benches/{bench}/site", Some("open site"), get(open))
}

/// Browsers resolve all below `localhost` by themselves.
pub(super) fn domain<'a>(app: &'a App, visitor: &Visitor) -> Option<&'a str> {
    app.pool.settings.web.bench_domain.as_deref().or(visitor.is_local().then_some("localhost"))
}

#[derive(Deserialize)]
struct Wanted {
    port: std::num::NonZeroU16,
}

async fn open(
    State(app): State<App>,
    visitor: Visitor,
    caller: Caller,
    note: Noted,
    Path(bench): Path<String>,
    Query(wanted): Query<Wanted>,
) -> Reply<Redirect> {
    note.add(wanted.port);
    Need::Person.check(&caller)?;
    let bench = app.pool.find_bench(&caller, &bench).await?.bench;
    let missing =
        || Refusal::Conflict("this server has no `web.bench_domain` in its settings; use `benchyard forward`".into());
    let mut site = app
        .pool
        .settings
        .public_address()
        .filter(|_| !visitor.is_local() || visitor.proxied)
        .unwrap_or(visitor.origin.clone());
    site.set_host(Some(&format!("{}-{bench}.{}", wanted.port, domain(&app, &visitor).ok_or_else(missing)?)))?;
    site.set_path(ENTRY);
    site.set_query(Some(&app.pool.store.issue_pass(&caller.user, Purpose::EnterSite(bench), ENTRY_LIFETIME).await?));
    Ok(Redirect::to(site.as_str()))
}

/// The port and the bench that a host name stands for.
fn named(settings: &Settings, host: &str) -> Option<(u16, BenchId)> {
    let (label, domain) = host.split(':').next()?.split_once('.')?;
    let ours = settings.web.bench_domain.as_deref().unwrap_or("localhost");
    let (port, bench) = label.split_once('-').filter(|_| domain.eq_ignore_ascii_case(ours))?;
    Some((port.parse().ok()?, bench.to_ascii_lowercase().parse().ok()?))
}

pub(super) fn asked_for(settings: &Settings, headers: &HeaderMap) -> Option<(u16, BenchId)> {
    named(settings, headers.get(header::HOST)?.to_str().ok()?)
}

/// Takes every request for a bench's host name, so that none of our routes answers there.
pub(super) async fn divert(State(app): State<App>, request: Request, next: Next) -> Response {
    let Some((port, bench)) = asked_for(&app.pool.settings, request.headers()) else { return next.run(request).await };
    match pass_on(&app, bench, port, request).await {
        Ok(response) => response,
        Err(refusal) => {
            let (head, body) = refusal.into_response().into_parts();
            (head.status, download(TEXT, error::failure_in(head.status, body).await.error.into())).into_response()
        }
    }
}

/// Sends one request to a port of a bench.
pub(super) async fn ask(app: &App, guest: &Guest, port: u16, request: Request) -> anyhow::Result<Response<Incoming>> {
    let silent = |error| Refusal::Unreachable(format!("port {port} of the bench did not answer in HTTP: {error}"));
    let (mut inside, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(guest.connect(port).await?)).await.map_err(silent)?;
    // Its failure shows in the response.
    app.pool.spawn(async move { _ = connection.with_upgrades().await });
    Ok(inside.send_request(request).await.map_err(silent)?)
}

async fn pass_on(app: &App, bench: BenchId, port: u16, request: Request) -> Reply<Response> {
    let (mut head, body) = request.into_parts();
    let (visitor, store) = (Visitor::from_request_parts(&mut head, app).await?, &app.pool.store);
    let closed = || Refusal::Forbidden(format!("open this from the page of bench {bench} in Benchyard"));
    if head.uri.path() == ENTRY {
        let account = store.redeem_pass(head.uri.query().unwrap_or_default(), Purpose::EnterSite(bench)).await?;
        let pass = store.issue_pass(&account.ok_or_else(closed)?.name, Purpose::Site(bench), LIFETIME).await?;
        return Ok(([visitor.set_cookie(COOKIE, &pass, LIFETIME)], Redirect::to("/")).into_response());
    }
    let pass = Credential::Pass(visitor.cookie(COOKIE).ok_or_else(closed)?, Purpose::Site(bench));
    let admitted = app.people.admit(Some(pass)).await;
    let (caller, permit) = admitted.map_err(|error| if error.is::<Refusal>() { closed().into() } else { error })?;
    Need::Tester.check(&caller)?;
    // Other benches are neighbours, whose pages the browser would send this cookie for.
    let is_own = |origin| {
        Url::parse(origin)
            .ok()
            .and_then(|url| named(&app.pool.settings, url.host_str()?))
            .is_some_and(|(_, from)| from == bench)
    };
    if !header(&head, header::ORIGIN).is_none_or(is_own) && header(&head, "sec-fetch-site") != Some("same-origin") {
        Err(closed())?;
    }
    let guest = app.pool.enter(&caller, &bench.to_string()).await?;

    let cookies =
        head.headers.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    let ours = format!("{}=", visitor.cookie_name(COOKIE));
    let theirs: Vec<_> =
        cookies.map(<[u8]>::trim_ascii).filter(|cookie| !cookie.starts_with(ours.as_bytes())).collect();
    match HeaderValue::from_bytes(&theirs.join(&b"; "[..]))? {
        none if none.is_empty() => head.headers.remove(header::COOKIE),
        theirs => head.headers.insert(header::COOKIE, theirs),
    };
    head.headers.insert("x-forwarded-proto", HeaderValue::from_str(visitor.origin.scheme())?);
    let mut request = Request::from_parts(head, while_permitted(body, Some(&permit)));
    let outside = hyper::upgrade::on(&mut request);

    let mut response = ask(app, &guest, port, request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (inside, withdrawn) = (hyper::upgrade::on(&mut response), permit.clone().withdrawn());
        app.pool.spawn(async move {
            if let (Ok(outside), Ok(inside)) = tokio::join!(outside, inside) {
                let (mut outside, mut inside) = (TokioIo::new(outside), TokioIo::new(inside));
                tokio::select! {
                    // Either side may leave at any time.
                    _ = tokio::io::copy_bidirectional(&mut outside, &mut inside) => {}
                    _ = withdrawn => {}
                }
            }
        });
    }
    // They would reach beyond this host: to its whole domain, or through a proxy in front of us.
    let reaching: Vec<_> = response
        .headers()
        .keys()
        .filter(|name| {
            ["clear-site-data", "x-accel-", "x-sendfile"].iter().any(|start| name.as_str().starts_with(start))
        })
        .cloned()
        .collect();
    reaching.into_iter().for_each(|name| _ = response.headers_mut().remove(name));
    Ok(response.map(|body| while_permitted(Body::new(body), Some(&permit))))
}
