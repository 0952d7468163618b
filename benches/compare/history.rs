//! Storing a run and opening a test's history, with a large team's day stored, and a tenth of that.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use benchyard::ids::TestId;
use benchyard::store::Store;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::results::{TESTS, parse_and_store, write_report};
use crate::{Row, Sample, Server, commit, containers, seconds, sh};

const ROUNDS: usize = 15;
const JOB: &str = "role: plain\nsteps: [run: cp /report.xml .]\nresults: [report.xml]\nlevel: L1\nquarantine: true";
/// Copies of the first run and its tests, each older than it.
const GROW: &str = "
    CREATE TEMP TABLE n AS WITH RECURSIVE up(i) AS (SELECT FIRST UNION ALL SELECT i + 1 FROM up WHERE i < LAST)
        SELECT i, printf('r-%012d', i) AS id FROM up;
    CREATE TEMP TABLE one AS SELECT * FROM runs WHERE job = 'suite' AND id NOT LIKE 'r-000000%' ORDER BY created_at LIMIT 1;
    INSERT INTO runs (id, job, cell, batch, cause, held, slot, snapshot, state, request, summary, created_at, started_at, finished_at)
        SELECT n.id, job, cell, n.id, cause, 0, 0, snapshot, state, request, summary, created_at - i * 1000000, started_at, finished_at FROM n, one;
    INSERT INTO test_outcomes SELECT n.id, packed FROM n, one JOIN test_outcomes ON run = one.id;
    INSERT INTO test_details SELECT n.id, position, details FROM n, one JOIN test_details ON run = one.id;
    DROP TABLE n; DROP TABLE one;";

struct Figures {
    stored: Sample,
    run: Sample,
    history: Sample,
    /// With the names and all else, but the failures' text.
    bytes: f64,
}

/// With so many runs stored.
fn figures(runtime: &Runtime, first: usize, last: usize) -> Result<Figures> {
    let (file, grow) =
        (Path::new("data/benchyard.db"), GROW.replace("FIRST", &first.to_string()).replace("LAST", &last.to_string()));
    let store = runtime.block_on(Store::open(&std::path::absolute(file)?))?;
    let (executions, text): (i64, i64) = runtime.block_on(async {
        let mut tx = store.begin().await?;
        sqlx::raw_sql(sqlx::AssertSqlSafe(grow)).execute(&mut *tx).await?;
        let sizes =
            "SELECT SUM(LENGTH(packed)) / 13, (SELECT SUM(LENGTH(details)) FROM test_details) FROM test_outcomes";
        let sizes = sqlx::query_as(sizes).fetch_one(&mut *tx).await?;
        anyhow::Ok(tx.commit().await.map(|()| sizes)?)
    })?;
    runtime.block_on(store.close());
    let bytes = (fs::metadata(file)?.len() as i64 - text) as f64 / executions as f64;
    // On a copy, as these runs are no job's.
    fs::copy(file, "copy.db")?;
    let store = runtime.block_on(Store::open(&std::path::absolute("copy.db")?))?;
    parse_and_store(runtime, &store)?;
    runtime.block_on(store.intern_test_names())?;
    let stored = Sample::of(ROUNDS, |_| Ok(parse_and_store(runtime, &store)?.0))?;
    runtime.block_on(store.close());
    sh("rm copy.db*")?;

    let server = Server::start()?;
    server.at_rest(1)?;
    let test = &benchyard::results::read(Path::new("report.xml"))?.tests[TESTS - 1];
    let line = format!("history {} --job suite --json", TestId::of(&test.suite, &test.name));
    let history = Sample::of(ROUNDS, |_| Ok(1000.0 * seconds(|| server.by(&line))?))?;
    let page: Value = serde_json::from_str(&server.by(&line)?)?;
    ensure!(page["executions"][24].is_object(), "the history is short: {page}");
    let run = Sample::of(3, |_| server.at_rest(1).and_then(|()| Ok(1000.0 * seconds(|| suite(&server))?)))?;
    Ok(Figures { stored, run, history, bytes })
}

fn suite(server: &Server) -> Result<()> {
    let said = server.by("start suite --follow").err().map(|failed| failed.to_string()).unwrap_or_default();
    ensure!(said.contains(&format!("{TESTS} tests")), "the suite did not fail as it should: {said}");
    Ok(())
}

pub fn measure() -> Result<Vec<Row>> {
    let (server, runtime) = (containers::serve()?, Runtime::new()?);
    write_report(0)?;
    sh("mkdir -p lab/recipes/report/files; cp report.xml lab/recipes/report/files")?;
    fs::write("lab/recipes/report/recipe.yaml", "steps: [{ file: /report.xml, source: report.xml }]")?;
    server.set_warm(&format!("{}\nrecipes: report", containers::ROLE), 1)?;
    fs::write("lab/jobs/suite.yaml", JOB)?;
    commit()?;
    suite(&server)?;
    server.at_rest(1)?;
    drop(server);
    let (tenth, whole) = (figures(&runtime, 1, 44)?, figures(&runtime, 45, 449)?);
    let growth = |path: &str, small: Sample, large: Sample| {
        let ratio = large.median() / small.median();
        let (ours, baseline) = (large.show("ms"), format!("at a tenth: {}", small.show("ms")));
        Row { path: path.into(), ours, baseline, target: format!("{ratio:.2}x, against at most 2x"), met: ratio <= 2.0 }
    };
    Ok(vec![
        growth("Parse and store a run", tenth.stored, whole.stored),
        growth("The whole job that reports it", tenth.run, whole.run),
        growth("`history`", tenth.history, whole.history),
        Row {
            target: "under 20".into(),
            met: whole.bytes < 20.0,
            ..Row::report("Bytes an execution", format!("{:.1}", whole.bytes))
        },
    ])
}
