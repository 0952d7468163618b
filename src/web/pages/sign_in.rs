//! Signing in, here or at the identity provider.

use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde::Deserialize;

use super::{App, Page, Reply, render};
use crate::people::Departure;
use crate::pool::Refusal;
use crate::web::Noted;
use crate::web::accounts::open_session;
use crate::web::visitor::{Visitor, local_home};

const AWAY: &str = "benchyard-away";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Onward {
    next: String,
}

impl Onward {
    /// A place among our own pages, whatever the link said.
    fn place(&self) -> String {
        let next = self.next.trim_start_matches("./");
        let plain = |c: char| c.is_ascii_alphanumeric() || "/?&=%+~@_.-".contains(c);
        let ours = next.chars().all(plain) && !next.starts_with('/') && !next.contains("..");
        format!("./{}", if ours { next } else { "" })
    }
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct Form {
    page: Page,
    next: String,
    provider: Option<String>,
}

pub async fn form(
    State(app): State<App>,
    page: Page,
    visitor: Visitor,
    Query(onward): Query<Onward>,
) -> Reply<Response> {
    let settings = &app.pool.settings;
    if let Some(home) = local_home(settings, &visitor.origin).filter(|_| !visitor.proxied) {
        return Ok(Redirect::to(&format!("{home}{}", page.here())).into_response());
    }
    let provider = settings.web.oidc.as_ref().map(|oidc| oidc.name.clone().unwrap_or("single sign-on".into()));
    render(Form { page, next: onward.place(), provider })
}

pub async fn depart(State(app): State<App>, visitor: Visitor, Query(onward): Query<Onward>) -> Reply<Response> {
    let (provider, departure) = app.people.depart().await?;
    let held = BASE64.encode(serde_json::to_vec(&(departure, onward.place()))?);
    Ok(([visitor.set_cookie(AWAY, &held, Duration::from_secs(900))], Redirect::to(provider.as_str())).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Answer {
    state: String,
    code: Option<String>,
}

pub async fn arrive(
    State(app): State<App>,
    page: Page,
    visitor: Visitor,
    note: Noted,
    Query(answer): Query<Answer>,
) -> Reply<Response> {
    // Its own words for why are not shown: anybody could put them in a link.
    let code = answer.code.ok_or_else(|| Refusal::Forbidden("the identity provider did not sign you in".into()))?;
    let held = visitor
        .cookie(AWAY)
        .and_then(|held| serde_json::from_slice::<(Departure, String)>(&BASE64.decode(held).ok()?).ok());
    let (departure, next) = held.unzip();
    let account = app.people.arrive(departure, &answer.state, code).await?;
    note.by(&account.name);
    let cookies = [open_session(&app, &visitor, &account.name).await?, visitor.set_cookie(AWAY, "", Duration::ZERO)];
    let next = Onward { next: next.unwrap_or_default() }.place();
    Ok((AppendHeaders(cookies), Redirect::to(&format!("{}{next}", page.base()))).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signing_in_leads_only_to_our_own_pages() {
        let place = |next: &str| Onward { next: next.into() }.place();
        assert_eq!(place("runs?job=a&state=failed"), "./runs?job=a&state=failed");
        for foreign in
            ["//example.com", "https://example.com", "\\example.com", "javascript:alert(1)", "../other", "a\r\nb"]
        {
            assert_eq!(place(foreign), "./", "{foreign}");
        }
    }
}
