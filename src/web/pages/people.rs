//! One's own account, everybody's, and the audit log.

use askama::Template;
use axum::extract::{Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::show::{Brief, Word, unless_empty};
use super::{App, Page, ROWS, Reply, older, render};
use crate::store::{Account, AuditEntry, Token, TokenKind};
use crate::web::visitor::Visitor;

#[derive(Template)]
#[template(path = "account.html")]
struct Own {
    page: Page,
    account: Account,
    tokens: Vec<Token>,
    home: String,
    sends_mail: bool,
}

pub async fn account(State(app): State<App>, page: Page, visitor: Visitor) -> Reply<Response> {
    let (account, mut tokens) =
        (app.people.account(&page.caller.user).await?, app.pool.store.tokens_of(&page.caller.user).await?);
    tokens.retain(|token| token.kind == TokenKind::Personal);
    render(Own { page, account, tokens, home: visitor.home(&app), sends_mail: app.pool.settings.smtp.is_some() })
}

#[derive(Template)]
#[template(path = "people.html")]
struct Everybody {
    page: Page,
    accounts: Vec<Account>,
    tokens: Vec<Token>,
}

pub async fn people(State(app): State<App>, page: Page) -> Reply<Response> {
    render(Everybody { page, accounts: app.pool.store.accounts().await?, tokens: app.pool.store.tokens().await? })
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    #[serde(deserialize_with = "unless_empty")]
    user: Option<String>,
    before: Option<i64>,
}

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit {
    page: Page,
    user: String,
    entries: Vec<AuditEntry>,
    older: Option<i64>,
}

pub async fn audit(State(app): State<App>, page: Page, Query(filter): Query<Filter>) -> Reply<Response> {
    let mut entries = app.people.audit(filter.user.as_deref(), filter.before, ROWS + 1).await?;
    let older = older(&mut entries).map(|entry| entry.position);
    render(Audit { page, user: filter.user.unwrap_or_default(), entries, older })
}
