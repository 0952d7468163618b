//! The board of runners, and one incident.

use askama::Template;
use axum::extract::{Path, State};
use axum::response::Response;

use super::show::{Brief, Text, Word, file_link};
use super::{App, Page, ROWS, Reply, render};
use crate::ids::IncidentId;
use crate::job::monitor::{IncidentView, RunnerView};

#[derive(Template)]
#[template(path = "monitors.html")]
struct Board {
    page: Page,
    runners: Vec<RunnerView>,
    incidents: Vec<IncidentView>,
}

pub async fn board(State(app): State<App>, page: Page) -> Reply<Response> {
    render(Board { page, runners: app.runs.board(None).await?, incidents: app.runs.incidents(ROWS).await? })
}

#[derive(Template)]
#[template(path = "incident.html")]
struct Incident {
    page: Page,
    incident: IncidentView,
}

pub async fn incident(State(app): State<App>, page: Page, Path(id): Path<IncidentId>) -> Reply<Response> {
    render(Incident { page, incident: app.runs.incident(id).await? })
}
