//! `repeat`, `history`, `reliability` and `quarantine`.

use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::Method;

use super::client::Client;
use super::interruption;
use super::screen::{age, or_dash, print, print_json, print_table, say, word};
use crate::ids::{RunId, TestId};
use crate::job::ERRORED;
use crate::job::reliability::{Execution, NamedTest, Reliability, Repetition, TestHistory};
use crate::store::{Quarantine, Tally};
use crate::units::Span;
use crate::web::reliability::{
    ExportWish, HistoryWish, QuarantineFilter, QuarantineWish, ReliabilityWish, RepeatFilter, RepeatWish, Search,
};

/// How many pages `history` reads in search of a test that few runs have.
const MAX_PAGES: usize = 100;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if no repeat failed, 1 if any did, and 125 if none had a verdict. Leaving cancels the rest."
)]
pub struct Repeat {
    run: RunId,
    #[arg(long, default_value_t = 50, value_name = "COUNT")]
    times: u32,
}

impl Repeat {
    pub async fn execute(self, client: &Client, json: bool) -> Result<u8> {
        let (id, mut interrupted) = (self.run.to_string(), std::pin::pin!(interruption()?));
        let (path, mut left) = (["runs", &id, "repeats"], 0);
        let mut now: Repetition = client.post(&path, &RepeatWish { times: Some(self.times) }).await?;
        let (filter, mut cut_short) = (RepeatFilter { batch: now.batch }, None);
        while !now.unfinished.is_empty() {
            if std::mem::replace(&mut left, now.unfinished.len()) != now.unfinished.len() {
                say(format_args!("{} failed of {}; {left} to go", now.runs.failures, now.runs.of));
            }
            tokio::select! {
                () = tokio::time::sleep(Duration::from_millis(300)) => {}
                status = &mut interrupted, if cut_short.is_none() => {
                    cut_short = Some(status);
                    for run in &now.unfinished {
                        client.once(client.request(Method::POST, &["runs", &run.to_string(), "cancel"])).await?;
                    }
                }
            }
            now = client.call(Method::GET, &path, &filter).await?;
        }
        if now.without_verdict > 0 {
            let (count, of) = (now.without_verdict, now.of);
            say(format_args!("{count} had no verdict, and are left out; see `benchyard runs --repeats-of {of}`"));
        }
        let tests = now.tests.iter().map(|one| [one.test.to_string(), one.rate.to_string()]);
        let rows = [["the run".into(), now.runs.to_string()]].into_iter().chain(tests);
        if json { print_json(&now) } else { print_table(["WHAT FAILED", "HOW OFTEN (95% CONFIDENCE)"], rows) }?;
        Ok(cut_short.unwrap_or(if now.runs.of == 0 { ERRORED } else { (now.runs.failures > 0).into() }))
    }
}

/// By its id, its whole name with or without the suite, or a part that only one test has.
async fn find(client: &Client, text: &str) -> Result<TestId> {
    if let Ok(id) = text.parse() {
        return Ok(id);
    }
    let found: Vec<NamedTest> = client.call(Method::GET, &["tests"], &Search { search: text.into() }).await?;
    let exact: Vec<_> = found.iter().filter(|test| test.name == text || test.to_string() == text).collect();
    match (&exact[..], &found[..]) {
        (&[test], _) | (_, [test]) => Ok(test.id),
        (_, []) => bail!("no run has had a test whose name holds `{text}`"),
        _ => {
            let some: String = found.iter().take(10).map(|test| format!("\n  {}  {test}", test.id)).collect();
            bail!("several tests' names hold `{text}`; give one's id or whole name:{some}")
        }
    }
}

#[derive(clap::Args)]
pub struct History {
    /// Its id, or its name or a part of `suite::name`
    test: String,
    /// Only in this job's runs
    #[arg(long)]
    job: Option<String>,
    #[arg(long, default_value_t = 25, value_name = "COUNT")]
    limit: usize,
}

impl History {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let id = find(client, &self.test).await?.to_string();
        let page = async |before| -> Result<TestHistory> {
            client.call(Method::GET, &["tests", &id], &HistoryWish { job: self.job.clone(), before }).await
        };
        let (mut history, mut pages) = (page(None).await?, 1..MAX_PAGES);
        while history.older.is_some() && history.executions.len() < self.limit && pages.next().is_some() {
            let more = page(history.older).await?;
            history.executions.extend(more.executions);
            history.older = more.older;
        }
        if history.executions.len() > self.limit {
            history.executions.truncate(self.limit);
            history.older = history.executions.last().map(|last| last.run);
        }
        if json {
            return print_json(&history);
        }
        say(format_args!("test {id} is {}", history.test));
        for open in history.quarantines.iter().filter(|one| one.closed_at.is_none()) {
            say(format_args!("job {} has it in quarantine: {}", open.job, open.reason));
        }
        let row = |one: Execution| {
            [
                one.run.to_string(),
                format!("{} {}", or_dash(one.job), one.cell),
                word(one.outcome) + if one.flaky { ", flaky" } else { "" },
                Span(Duration::from_millis(one.milliseconds.into())).to_string(),
                or_dash(one.level),
                format!("{:.12}", or_dash(one.commit)),
                or_dash(one.role_version),
                age(one.at),
            ]
        };
        let header = ["RUN", "JOB", "OUTCOME", "TOOK", "LEVEL", "COMMIT", "ROLE VERSION", "AGE"];
        print_table(header, history.executions.into_iter().map(row))
    }
}

pub async fn report(client: &Client, wish: ReliabilityWish, json: bool) -> Result<()> {
    let report: Reliability = client.call(Method::GET, &["reliability"], &wish).await?;
    if json {
        return print_json(&report);
    }
    let row = |(name, sum): (String, Tally)| {
        let each = |amount: i64| amount.checked_div(sum.runs);
        let rate =
            (sum.passed * 1000).checked_div(sum.passed + sum.failed).map(|rate| format!("{}%", rate as f64 / 10.0));
        let time = each(sum.milliseconds).map(|millis| Span(Duration::from_millis(millis.unsigned_abs())));
        let tests = each(sum.passed + sum.failed + sum.skipped);
        [name, sum.runs.to_string(), sum.clean.to_string(), or_dash(tests), or_dash(time), or_dash(rate)]
    };
    let (total, named) =
        (report.total, |level: String| if level.is_empty() { "no level".into() } else { format!("level {level}") });
    if total.runs.runs + total.rolling.runs == 0 {
        say("no run counts: only those of jobs do, if they passed or failed with `results`");
    }
    let has_levels = total.levels.keys().any(|level| !level.is_empty());
    let levels = total.levels.into_iter().filter(|_| has_levels).map(|(level, sum)| (named(level), sum));
    let lines = [("rolling runs".into(), total.rolling), ("other runs".into(), total.runs)].into_iter().chain(levels);
    print_table(["OF", "RUNS", "WITHOUT FAILURE", "TESTS A RUN", "TIME A RUN", "PASS RATE"], lines.map(row))?;
    let median = total.time_to_resolution.map(|span| format!(", the median after {span}")).unwrap_or_default();
    print(format_args!("\nQuarantines: {} open, {} ended{median}\n", report.quarantines.len(), total.resolved))?;
    let offenders = report.offenders.into_iter().map(|one| {
        [
            one.job,
            one.test.to_string(),
            one.failures.to_string(),
            if one.quarantined { "in quarantine" } else { "" }.into(),
        ]
    });
    print_table(["JOB", "FLAKY TEST", "FAILURES, WITH REPEATS", ""], offenders)
}

#[derive(clap::Subcommand)]
pub enum Quarantines {
    /// List the tests in quarantine
    List(QuarantineFilter),
    /// Put a test into a job's quarantine, and file its bug
    Add {
        /// The job whose runs it no longer fails
        job: String,
        /// Its id, or its name or a part of `suite::name`
        test: String,
        /// Why; it goes into the bug
        #[arg(long)]
        reason: String,
    },
    /// Let a test's failures count again
    Lift { job: String, test: String },
    /// Print a job's list for a framework to skip
    Export {
        job: String,
        #[command(flatten)]
        wish: ExportWish,
    },
}

impl Quarantines {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let of_test = async |method, job: &str, test: &str| {
            anyhow::Ok(client.request(method, &["jobs", job, "quarantine", &find(client, test).await?.to_string()]))
        };
        let open: Vec<Quarantine> = match self {
            Quarantines::List(filter) => client.call(Method::GET, &["quarantines"], &filter).await?,
            Quarantines::Add { job, test, reason } => {
                let request = of_test(Method::PUT, &job, &test).await?.json(&QuarantineWish { reason });
                vec![client.once(request).await?.json().await?]
            }
            Quarantines::Lift { job, test } => {
                client.once(of_test(Method::DELETE, &job, &test).await?).await?;
                say(format_args!("its failures count again in job {job}"));
                return Ok(());
            }
            Quarantines::Export { job, wish } => {
                let list = client.once(client.request(Method::GET, &["jobs", &job, "quarantine"]).query(&wish)).await?;
                return list.text().await?.lines().try_for_each(print);
            }
        };
        let row = |one: &Quarantine| {
            [one.job.clone(), one.name.clone(), age(one.opened_at), or_dash(one.bug_url.as_ref()), one.reason.clone()]
        };
        if json { print_json(&open) } else { print_table(["JOB", "TEST", "AGE", "BUG", "WHY"], open.iter().map(row)) }
    }
}
