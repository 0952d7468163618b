//! Lists of runs.

use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::show::{Brief, Word, command_line, unless_empty};
use super::{App, Page, ROWS, Reply, older, render};
use crate::ids::RunId;
use crate::job::{Cause, Order, Summary};
use crate::moment::Moment;
use crate::results::Counts;
use crate::store::{Repeats, Run, RunFilter, RunState};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    #[serde(deserialize_with = "unless_empty")]
    pub job: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub state: Option<RunState>,
    pub before: Option<RunId>,
    pub repeats_of: Option<RunId>,
}

/// Only what the run's own row holds, so that a list is one query.
pub struct Row {
    pub run: Run,
    /// Its cause, or its command.
    pub what: String,
    pub tests: Counts,
    pub took: Option<Duration>,
}

impl Row {
    fn of(run: Run) -> anyhow::Result<Row> {
        let what = match Cause::of(&run)? {
            Some(cause) => cause.to_string(),
            None => command_line(&Order::of(&run)?.command),
        };
        let took = run.started_at.map(|start| run.finished_at.unwrap_or_else(Moment::now).since(start));
        Ok(Row { what, tests: Summary::of(&run)?.tests, took, run })
    }
}

pub struct Listing {
    pub filter: Filter,
    pub rows: Vec<Row>,
    pub older: Option<RunId>,
}

impl Listing {
    pub async fn read(app: &App, filter: Filter) -> Reply<Listing> {
        let repeats = filter.repeats_of.map_or(Repeats::Without, Repeats::Of);
        let wanted = RunFilter { job: filter.job.as_deref(), state: filter.state, before: filter.before, repeats };
        let mut runs = app.pool.store.runs(wanted, ROWS + 1).await?;
        let older = older(&mut runs).map(|run| run.id);
        Ok(Listing { filter, older, rows: runs.into_iter().map(Row::of).collect::<Result<_, _>>()? })
    }

    pub fn has_unfinished(&self) -> bool {
        self.rows.iter().any(|row| !row.run.state.is_final())
    }

    /// Each state, and whether it is the one chosen.
    pub fn states(&self) -> impl Iterator<Item = (String, bool)> {
        <RunState as clap::ValueEnum>::value_variants()
            .iter()
            .map(|state| (state.word(), self.filter.state == Some(*state)))
    }
}

#[derive(Template)]
#[template(path = "runs.html")]
struct List {
    page: Page,
    /// Each job, and whether it is the one chosen.
    jobs: Vec<(String, bool)>,
    listing: Listing,
}

pub async fn list(State(app): State<App>, page: Page, Query(filter): Query<Filter>) -> Reply<Response> {
    let names: std::collections::BTreeSet<_> =
        app.pool.roles().catalog.jobs().keys().chain(&filter.job).cloned().collect();
    let jobs = names.into_iter().map(|name| (name.clone(), filter.job == Some(name))).collect();
    render(List { page, jobs, listing: Listing::read(&app, filter).await? })
}
