//! The jobs, and one job.

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::response::Response;

use super::runs::{Filter, Listing};
use super::show::{Brief, Text, Word};
use super::{App, Page, Reply, render};
use crate::job::JobStatus;
use crate::pool::Refusal;

#[derive(Template)]
#[template(path = "jobs.html")]
struct List {
    page: Page,
    jobs: Vec<JobStatus>,
}

pub async fn list(State(app): State<App>, page: Page) -> Reply<Response> {
    render(List { page, jobs: app.runs.job_statuses(None).await? })
}

#[derive(Template)]
#[template(path = "job.html")]
struct Job {
    page: Page,
    job: JobStatus,
    listing: Listing,
}

pub async fn job(
    State(app): State<App>,
    page: Page,
    Path(name): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply<Response> {
    let missing =
        || Refusal::NotFound(format!("the lab has no job `{name}`; any runs that it had are listed under Runs"));
    let job = app.runs.job_statuses(Some(&name)).await?.pop().ok_or_else(missing)?;
    render(Job { page, job, listing: Listing::read(&app, Filter { job: Some(name), ..filter }).await? })
}
