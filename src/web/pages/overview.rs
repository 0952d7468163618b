//! Every pool and provider at a glance.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::benches::{Row, own_rows};
use super::chart::Chart;
use super::show::{Brief, Bytes, Text};
use super::{App, Page, Reply, render};
use crate::pool::{Census, PoolStatus};
use crate::units::Span;

#[derive(Deserialize)]
pub struct Window {
    window: Option<Span>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    page: Page,
    census: Arc<Census>,
    own: Vec<Row>,
    lab_problems: usize,
    lab_error: Option<String>,
    window: String,
    charts: [Chart; 3],
}

impl Overview {
    fn totals(&self) -> [(&'static str, u32); 4] {
        let sum = |count: fn(&PoolStatus) -> u32| self.census.pools.iter().map(count).sum();
        [
            ("warm", sum(|pool| pool.warm)),
            ("starting", sum(|pool| pool.starting)),
            ("leased", sum(|pool| pool.leased)),
            ("waiting", sum(|pool| pool.waiting)),
        ]
    }
}

pub async fn overview(State(app): State<App>, page: Page, Query(wish): Query<Window>) -> Reply<Response> {
    let (window, lab) = (wish.window.unwrap_or(Span(Duration::from_secs(86_400))), app.pool.lab_status());
    render(Overview {
        census: app.pool.census(),
        own: own_rows(&app, &page).await?,
        lab_problems: lab.problems.len(),
        lab_error: lab.error,
        window: window.to_string(),
        charts: Chart::all(&app.pool.usage(window.0).await?),
        page,
    })
}
