//! One run.

use std::time::Duration;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::show::{Brief, Bytes, Text, Word, file_link, web_link};
use super::{App, Page, Reply, render};
use crate::job::reliability::Repetition;
use crate::job::{RankedTests, RunFile, TestOutcome, is_picture};
use crate::lab::Variant;
use crate::moment::Moment;
use crate::store::Blob;
use crate::web::runs::{RunPath, RunView, view};

const TESTS: usize = 100;
const FILES: usize = 200;
const PICTURES: usize = 24;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Paging {
    tests: usize,
    files: usize,
}

/// A stretch of the timeline.
struct Stage {
    title: String,
    state: String,
    took: Option<Duration>,
    /// In percent of the whole.
    start: f64,
    width: f64,
    log_offset: Option<u64>,
}

fn timeline(run: &RunView) -> Vec<Stage> {
    let end = run.finished_at.unwrap_or_else(Moment::now);
    let percent = |span: Duration| 100.0 * span.as_secs_f64() / end.since(run.created_at).as_secs_f64().max(1e-3);
    let stage = |title: String, state: String, from: Option<Moment>, to: Option<Moment>, log_offset| {
        let took = from.map(|from| to.unwrap_or(end).since(from));
        let start = percent(from.unwrap_or(end).since(run.created_at)).min(99.0);
        Stage { title, state, took, start, width: took.map_or(0.0, |took| percent(took).max(1.0)), log_offset }
    };
    let mut stages = vec![stage("Getting a bench".into(), "other".into(), Some(run.created_at), run.started_at, None)];
    stages.extend(run.steps.iter().map(|step| {
        let title = step.bench.as_ref().map_or(step.name.clone(), |bench| format!("{} (on {bench})", step.name));
        stage(title, step.state.word(), step.started_at, step.finished_at, step.log_offset)
    }));
    stages.extend((1..).zip(&run.shards).map(|(number, shard)| {
        stage(format!("Shard {number}"), shard.state.word(), shard.started_at, shard.finished_at, None)
    }));
    if let Some(last) = run.steps.iter().filter_map(|step| step.finished_at).max().filter(|_| run.state.is_final()) {
        stages.push(stage("Collecting".into(), "other".into(), Some(last), None, None));
    }
    stages
}

#[derive(Template)]
#[template(path = "run.html")]
struct Shown {
    page: Page,
    run: RunView,
    may_steer: bool,
    timeline: Vec<Stage>,
    ranked: RankedTests,
    /// If it has been repeated.
    repetition: Option<Repetition>,
    files: Vec<RunFile>,
    /// Why they are gone.
    files_gone: Option<String>,
    paging: Paging,
}

impl Shown {
    fn role(&self) -> &str {
        Variant::of(&self.run.role).role
    }

    fn link(&self) -> Option<&str> {
        web_link(&self.run.link)
    }

    fn file(&self, path: &str) -> String {
        file_link(&self.run.id, path)
    }

    fn history(&self, test: &TestOutcome) -> String {
        format!("tests/{}?job={}", test.id, self.run.job.as_deref().unwrap_or_default())
    }

    fn failures(&self) -> Vec<(&TestOutcome, bool)> {
        self.ranked.tests.iter().filter_map(|(test, is_new)| Some((test, (*is_new)?))).collect()
    }

    fn other_tests(&self) -> Vec<&TestOutcome> {
        self.ranked.tests.iter().filter(|(_, is_new)| is_new.is_none()).map(|(test, _)| test).collect()
    }

    fn took(&self, test: &TestOutcome) -> String {
        Duration::from_millis(test.milliseconds.into()).brief()
    }

    /// Those that were collected, and whether each is a picture.
    fn attachments<'a>(&self, test: &'a TestOutcome) -> Vec<(&'a str, bool)> {
        let kept = test.more.attachments.iter().filter(|path| self.files.iter().any(|file| file.path == **path));
        kept.map(|path| (path.as_str(), is_picture(path))).collect()
    }

    /// Those that no failure shows.
    fn pictures(&self) -> Vec<&str> {
        let failures = self.failures();
        let loose =
            |path: &&String| is_picture(path) && !failures.iter().any(|(test, _)| test.more.attachments.contains(path));
        self.files.iter().map(|file| &file.path).filter(loose).map(String::as_str).take(PICTURES).collect()
    }

    fn listed_files(&self) -> impl Iterator<Item = &RunFile> {
        self.files.iter().skip(self.paging.files).take(FILES)
    }

    fn test_pages(&self) -> Vec<(&'static str, String)> {
        self.neighbours("tests", self.paging.tests, TESTS, self.run.tests.total as usize)
    }

    fn file_pages(&self) -> Vec<(&'static str, String)> {
        self.neighbours("files", self.paging.files, FILES, self.files.len())
    }

    fn neighbours(&self, key: &str, at: usize, step: usize, total: usize) -> Vec<(&'static str, String)> {
        let both = [
            ("Previous", (at > 0).then(|| at.saturating_sub(step))),
            ("Next", Some(at.saturating_add(step)).filter(|&next| next < total)),
        ];
        both.into_iter().filter_map(|(label, to)| Some((label, self.page.with(key, to?)))).collect()
    }
}

pub async fn run(
    State(app): State<App>,
    page: Page,
    Path(at): Path<RunPath>,
    Query(paging): Query<Paging>,
) -> Reply<Response> {
    let stored = app.runs.get(at.run).await?;
    let ranked = app.runs.ranked_tests(&stored, paging.tests, TESTS).await?;
    let may_steer = page.is_tester() && app.runs.own(&page.caller, at.run).await.is_ok();
    let files_gone = app.runs.still_has(at.run, Blob::Files).await.err().map(|why| why.to_string());
    let run = view(&app, stored).await?.0;
    // The rest of the page is worth showing while the storage is away.
    let (files, files_gone) = match app.runs.files(at.run).await {
        Ok(files) => (files, files_gone),
        Err(why) => (Vec::new(), Some(why.to_string())),
    };
    let repetition = match run.job.is_some() && run.repeat_of.is_none() {
        true => Some(app.runs.repetition(at.run, None).await?),
        false => None,
    };
    let repetition = repetition.filter(|all| all.runs.of + all.without_verdict > 0 || !all.unfinished.is_empty());
    render(Shown { page, timeline: timeline(&run), run, may_steer, ranked, repetition, files, files_gone, paging })
}
