//! From a result file on disk to a committed verdict, by the calls that the server makes.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benchyard::ids::ServerId;
use benchyard::store::{LeaseFate, Postgres, Roster, Run, RunState, Store};
use benchyard::term::Term;
use benchyard::{job, results};
use tokio::runtime::Runtime;

use crate::database::Database;
use crate::{Row, Sample, output, seconds};

pub const TESTS: usize = 45_000;
const ROUNDS: usize = 7;

/// Prints the milliseconds until the file is loaded, and until each test has been read from it.
const JUNITPARSER: &str = r#"
import gc, sys, time
from junitparser import JUnitXml
gc.disable()
for _ in range(2):
    xml = tests = None
    start = time.perf_counter()
    xml = JUnitXml.fromfile("report.xml")
    loaded = time.perf_counter()
    tests = [(case.classname, case.name, case.time, case.result) for suite in xml for case in suite]
    end = time.perf_counter()
assert len(tests) == int(sys.argv[1])
print(1000 * (loaded - start), 1000 * (end - start))
"#;

/// As pytest writes it. One test in 200 fails with a trace, and one in 30 is skipped. No two projects share a name.
pub fn write_report(project: usize) -> Result<()> {
    let words =
        ["order", "refund", "invoice", "basket", "coupon", "address", "payment", "stock", "search", "login", "tax"];
    let mut xml =
        format!(r#"<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite name="pytest" tests="{TESTS}">"#);
    for number in 0..TESTS {
        let (class, word) = (number / 25, |salt: usize| words[salt * 2_654_435_761 % 1009 % words.len()]);
        let (area, module, subject, state) = (word(class / 90), word(class / 3), word(number), word(number / 4 + 1));
        write!(
            xml,
            r#"<testcase classname="shop{project}.tests.{area}.test_{module}_{}.TestCase{class}" name="test_{subject}_keeps_its_{state}[case-{}]" time="{:.3}""#,
            class / 3,
            number * 7919 % 100_003,
            (number * 37 % 900) as f64 / 1000.0
        )?;
        if number % 200 == 7 {
            let trace =
                format!("    def test_{subject}(client):\n&gt;       assert client.get(&quot;/{state}&quot;).ok\n");
            write!(xml, r#"><failure message="assert 500 == 200">{}</failure></testcase>"#, trace.repeat(15))?;
        } else if number % 30 == 3 {
            write!(
                xml,
                r#"><skipped type="pytest.skip" message="needs a {state}">test_{module}.py:9: skip</skipped></testcase>"#
            )?;
        } else {
            xml += " />";
        }
    }
    Ok(std::fs::write("report.xml", xml + "</testsuite></testsuites>")?)
}

/// The milliseconds in all, and those for which the writer was held.
pub fn parse_and_store(runtime: &Runtime, store: &Store) -> Result<(f64, f64)> {
    let (run, mut held) = (Run::new(0, "{}".into()), 0.0);
    runtime.block_on(async {
        let mut tx = store.begin().await?;
        store.insert_run(&mut tx, &run).await?;
        anyhow::Ok(tx.commit().await?)
    })?;
    let all = seconds(|| {
        let pack = runtime.block_on(job::pack_tests(store, results::read(Path::new("report.xml"))?.tests));
        let commit = async {
            let mut tx = store.begin().await?;
            store.finish_run(&mut tx, run.id, RunState::Failed, LeaseFate::Stays, &pack, |_| Ok("{}".into())).await?;
            anyhow::Ok(tx.commit().await?)
        };
        seconds(|| runtime.block_on(commit)).map(|took| held = took)
    })?;
    let read = runtime.block_on(async { store.unpack_tests(&store.packed_tests(run.id).await?).await })?;
    ensure!(read.len() == TESTS, "{} tests were stored", read.len());
    Ok((1000.0 * all, 1000.0 * held))
}

async fn postgres() -> Result<(Store, Database)> {
    let server = Database::start().await?;
    let database =
        Postgres(format!("postgres:///postgres?host={}&user=benchyard", server.folder.path().display()).parse()?);
    let mut roster = Roster::open(database.clone()).await?;
    let lead = roster.look().await?.lead;
    let epoch = roster.seize(ServerId::random(), &lead).await?.context("another server leads")?;
    Ok((Store::lead(&database, Term::new(epoch, Duration::MAX)).await?, server))
}

fn compare(runtime: &Runtime, store: &Store, database: &str) -> Result<Vec<Row>> {
    let mut rounds = Vec::new();
    for project in 0..ROUNDS {
        write_report(project)?;
        let python = output(Command::new("/usr/bin/python3").args(["-c", JUNITPARSER, &TESTS.to_string()]))?;
        let (loaded, read) = python.split_once(' ').context("junitparser gave no times")?;
        let (first, first_held) = parse_and_store(runtime, store)?;
        let indexed = 1000.0 * seconds(|| runtime.block_on(store.intern_test_names()))?;
        let (later, _) = parse_and_store(runtime, store)?;
        rounds.push([loaded.parse()?, read.parse()?, first, first_held, indexed, later]);
    }
    let sample = |column: usize| Sample::of(ROUNDS, |round| Ok(rounds[round][column]));
    let (loaded, read, held, indexed) = (sample(0)?, sample(1)?, sample(3)?, sample(4)?);
    let mut rows = Vec::new();
    for (names, ours) in [("all names new", sample(2)?), ("names known", sample(5)?)] {
        for (baseline, theirs) in [("junitparser, reading each test", &read), ("its `fromfile` alone", &loaded)] {
            let row = Row::from(("", ours.clone(), baseline, theirs.clone(), "ms", 2));
            rows.push(Row { path: format!("Parse and store 45,000 results in {database}, {names}"), ..row });
        }
    }
    rows.push(Row::report(&format!("{database}'s writer is held, with all names new"), held.show("ms")));
    rows.push(Row::report(&format!("Indexing those names in {database} after the verdict"), indexed.show("ms")));
    Ok(rows)
}

pub fn measure() -> Result<Vec<Row>> {
    let runtime = Runtime::new()?;
    let sqlite = runtime.block_on(Store::open(&std::env::current_dir()?.join("db")))?;
    let mut rows = compare(&runtime, &sqlite, "SQLite")?;
    let (store, _server) = runtime.block_on(postgres())?;
    rows.extend(compare(&runtime, &store, "PostgreSQL")?);
    runtime.block_on(futures_util::future::join(sqlite.close(), store.close()));
    Ok(rows)
}
