//! The tests' health, and one test.

use std::collections::BTreeSet;
use std::time::Duration;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::chart::{Chart, count, percent, seconds};
use super::show::{Brief, Word, unless_empty};
use super::{App, Page, Reply, render};
use crate::ids::{RunId, TestId};
use crate::job::reliability::{Bucket, Execution, NamedTest, Reliability, TestHistory};
use crate::store::Tally;
use crate::units::Span;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    #[serde(deserialize_with = "unless_empty")]
    job: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    search: Option<String>,
    window: Option<Span>,
    before: Option<RunId>,
}

#[derive(Template)]
#[template(path = "tests.html")]
struct Overview {
    page: Page,
    job: String,
    jobs: Vec<String>,
    window: String,
    search: String,
    found: Vec<NamedTest>,
    report: Reliability,
}

fn share(part: i64, whole: i64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

impl Overview {
    fn chart(
        &self,
        title: &'static str,
        caption: &'static str,
        show: fn(f64) -> String,
        value: impl Fn(&Bucket) -> Option<f64>,
    ) -> Chart {
        let values = self.report.buckets.iter().map(|bucket| (bucket.since, value(bucket))).collect();
        Chart::new(title, caption, value(&self.report.total), 1.0, values, show)
    }

    fn charts(&self) -> [Chart; 4] {
        let clean = |tally: Tally| share(tally.clean, tally.runs);
        let quarantined = |bucket: &Bucket| (bucket.quarantined > 0).then_some(bucket.quarantined as f64);
        [
            self.chart("Reliability", "of rolling runs had no failure", percent, |bucket| clean(bucket.rolling)),
            self.chart("Other runs", "had no failure", percent, |bucket| clean(bucket.runs)),
            Chart {
                figure: self.report.quarantines.len().to_string(),
                ..self.chart("Open quarantines", "now", count, quarantined)
            },
            self.chart("Time to resolution", "for the median quarantine", seconds, |bucket| {
                bucket.time_to_resolution.map(|span| span.0.as_secs_f64())
            }),
        ]
    }

    fn level_charts(&self, level: &str) -> [Chart; 3] {
        let chart = |title, caption, show, value: fn(&Tally) -> Option<f64>| {
            self.chart(title, caption, show, |bucket| value(bucket.levels.get(level)?))
        };
        [
            chart("Tests", "in a run", count, |sum| share(sum.passed + sum.failed + sum.skipped, sum.runs)),
            chart("Time", "in a run", seconds, |sum| share(sum.milliseconds, 1000 * sum.runs)),
            chart("Pass rate", "of those that ran", percent, |sum| share(sum.passed, sum.passed + sum.failed)),
        ]
    }
}

pub async fn overview(State(app): State<App>, page: Page, Query(filter): Query<Filter>) -> Reply<Response> {
    let window = filter.window.unwrap_or(Reliability::WINDOW);
    let found = match &filter.search {
        Some(text) => app.runs.search_tests(text).await?,
        None => Vec::new(),
    };
    render(Overview {
        page,
        report: app.runs.reliability(filter.job.as_deref(), window).await?,
        job: filter.job.unwrap_or_default(),
        jobs: app.pool.roles().catalog.jobs().keys().cloned().collect(),
        window: window.to_string(),
        search: filter.search.unwrap_or_default(),
        found,
    })
}

#[derive(Template)]
#[template(path = "test.html")]
struct Test {
    page: Page,
    history: TestHistory,
    /// Those that could quarantine it, and haven't.
    jobs: BTreeSet<String>,
}

impl Test {
    fn took(&self, execution: &Execution) -> String {
        Duration::from_millis(execution.milliseconds.into()).brief()
    }
}

pub async fn test(
    State(app): State<App>,
    page: Page,
    Path(test): Path<TestId>,
    Query(filter): Query<Filter>,
) -> Reply<Response> {
    let history = app.runs.test_history(test, filter.job.as_deref(), filter.before).await?;
    let mut jobs: BTreeSet<_> = history.executions.iter().filter_map(|execution| execution.job.clone()).collect();
    jobs.retain(|name| {
        let has_it = history.quarantines.iter().any(|one| one.job == *name && one.closed_at.is_none());
        page.is_tester() && !has_it && app.runs.job(name).is_ok_and(|job| job.quarantine.is_some())
    });
    render(Test { page, history, jobs })
}
