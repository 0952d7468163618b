//! Asking for a bench, the list of them, and one bench.

use std::time::Duration;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::show::{Brief, Text, Word};
use super::{Allow, App, Page, ROWS, Reply, older, render};
use crate::ids::LeaseId;
use crate::lab::Variant;
use crate::pool::{BuildStep, PoolStatus, Waiting};
use crate::store::{Lease, LeaseState, Phase, Slot};
use crate::units::Span;
use crate::web::sites;
use crate::web::visitor::Visitor;

/// One of a lease's benches.
pub struct Row {
    pub lease: Lease,
    pub slot: Slot,
    pub expires_soon: bool,
}

impl Row {
    fn new(app: &App, lease: &Lease, slot: usize) -> Row {
        Row { expires_soon: app.pool.expires_soon(lease), slot: lease.slots[slot].clone(), lease: lease.clone() }
    }

    fn all(app: &App, leases: impl IntoIterator<Item = Lease>) -> Vec<Row> {
        leases
            .into_iter()
            .flat_map(|lease| (0..lease.slots.len()).map(|slot| Row::new(app, &lease, slot)).collect::<Vec<_>>())
            .collect()
    }

    /// Stays the same through a reset, and never comes to mean a later lease of the same name.
    pub fn link(&self, slot: &Slot) -> String {
        let query = if self.lease.slots.len() > 1 { format!("?bench={}", slot.name) } else { String::new() };
        format!("benches/{}{query}", self.lease.id)
    }

    pub fn role(&self) -> &str {
        Variant::of(&self.slot.role).role
    }

    pub fn is_active(&self) -> bool {
        self.lease.state == LeaseState::Active
    }

    pub fn state(&self) -> String {
        match (self.is_active(), self.slot.bench, self.slot.phase) {
            (false, ..) => self.lease.state.word(),
            _ if self.lease.grace_until.is_some() => "expired".into(),
            (_, None, _) => "resetting".into(),
            (_, _, None) => "lost".into(),
            (_, _, Some(phase)) => phase.word(),
        }
    }
}

pub async fn own_rows(app: &App, page: &Page) -> Reply<Vec<Row>> {
    Ok(Row::all(app, app.pool.store.leases_of(&page.caller.user).await?))
}

#[derive(Deserialize)]
pub struct Chosen {
    role: Option<String>,
}

#[derive(Template)]
#[template(path = "new.html")]
struct New {
    page: Page,
    pools: Vec<PoolStatus>,
    chosen: String,
    images: Vec<String>,
    ttl: Span,
    max_ttl: Span,
}

pub async fn new(State(app): State<App>, page: Page, Query(wish): Query<Chosen>) -> Reply<Response> {
    let roles = app.pool.roles();
    let pools: Vec<_> =
        app.pool.census().pools.iter().filter(|pool| roles.named.contains_key(&pool.role)).cloned().collect();
    let readiest = pools.iter().min_by_key(|pool| (pool.warm == 0, pool.target == 0)).map(|pool| pool.role.clone());
    render(New {
        page,
        chosen: wish.role.or(readiest).unwrap_or_default(),
        pools,
        images: roles.catalog.image_names().map(Into::into).collect(),
        ttl: Span(app.pool.ttl_or_default(None)?),
        max_ttl: app.pool.settings.leases.max_ttl,
    })
}

#[derive(Deserialize)]
pub struct Paging {
    before: Option<LeaseId>,
}

#[derive(Template)]
#[template(path = "benches.html")]
struct List {
    page: Page,
    own: Vec<Row>,
    all: Vec<Row>,
    older: Option<LeaseId>,
}

pub async fn list(State(app): State<App>, page: Page, Query(paging): Query<Paging>) -> Reply<Response> {
    let mut leases = app.pool.store.live_leases_page(paging.before, ROWS + 1).await?;
    let older = older(&mut leases).map(|lease| lease.id);
    render(List { own: own_rows(&app, &page).await?, all: Row::all(&app, leases), older, page })
}

#[derive(Deserialize)]
pub struct Member {
    bench: Option<String>,
}

#[derive(Template)]
#[template(path = "bench.html")]
struct Bench {
    page: Page,
    row: Row,
    /// How long it can be recovered after it has expired.
    grace: Option<Span>,
    waiting: Option<Waiting>,
    steps: Vec<BuildStep>,
    may_use: bool,
    may_end: bool,
    can_stop: bool,
    has_sites: bool,
    home: String,
    /// Times to live that would make it last longer.
    extensions: Vec<Span>,
}

impl Bench {
    fn is_live(&self) -> bool {
        matches!(self.row.lease.state, LeaseState::Waiting | LeaseState::Active)
    }

    fn is_in(&self, phase: Phase) -> bool {
        self.row.lease.is_usable() && self.row.slot.phase == Some(phase)
    }
}

pub async fn bench(
    State(app): State<App>,
    page: Page,
    visitor: Visitor,
    Path(reference): Path<String>,
    Query(member): Query<Member>,
) -> Reply<Response> {
    let (pool, lease) = (&app.pool, app.pool.find_lease(&reference).await?);
    let row = Row::new(&app, &lease, lease.slot_named(member.bench.as_ref().unwrap_or(&reference)).unwrap_or(0));
    let (left, max) = (lease.deadline.since(crate::moment::Moment::now()), pool.settings.leases.max_ttl);
    let offered = [2, 8, 24, 72, 168].map(|hours| Span(Duration::from_secs(3600 * hours)));
    let is_longer = |ttl: &Span| lease.grace_until.is_some() || ttl.0 > left + Duration::from_secs(15 * 60);
    let bench = Bench {
        grace: pool.grace_of(&lease).map(Span),
        waiting: pool.waiting(&lease),
        steps: pool.waiting_steps(&lease),
        may_use: page.is_tester() && page.caller.may_use(&lease).is_ok(),
        may_end: page.is_tester() && page.caller.may_end(&lease).is_ok(),
        can_stop: row.slot.provider.as_ref().is_some_and(|provider| pool.cannot_stop(provider).is_none()),
        has_sites: sites::domain(&app, &visitor).is_some(),
        home: visitor.home(&app),
        extensions: offered.into_iter().filter(|ttl| *ttl < max && is_longer(ttl)).chain([max]).collect(),
        row,
        page,
    };
    // The terminal writes its own styles, and one form leads to the bench's own host name.
    Ok((Extension(Allow("style-src 'self' 'unsafe-inline'")), render(bench)?).into_response())
}
