//! Each page on a nearly empty server, and on one that stores 10,000 benches and 100,000 runs.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use benchyard::store::Store;
use reqwest::header::{COOKIE, SET_COOKIE};
use serde_json::{Value, json};

use crate::{BENCHYARD, Row, Sample, Server, commit, output, sh};

const ROUNDS: usize = 201;
const JOB: &str = r#"
role: plain
results: [tests.xml]
steps:
  - run: |
      { echo '<testsuite>'; seq 50 | sed 's/.*/<testcase name="t&"\/>/'
        echo '<testcase name="odd"><failure/></testcase></testsuite>'; } > tests.xml
"#;

/// Copies of the real rows, each older than they are.
const GROW: &str = "
    CREATE TEMP TABLE n AS WITH RECURSIVE up(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM up WHERE i < 100000)
        SELECT i, printf('%012d', i) AS id FROM up;
    INSERT INTO benches (id, snapshot, state, created_at)
        SELECT 'b-' || n.id, s.id, 'leased', i FROM n, snapshots s WHERE i <= 10000 AND s.state = 'serving';
    INSERT INTO leases (id, owner, token, priority, state, ttl, require_current, open, deadline, created_at)
        SELECT 'l-' || n.id, 'user-' || (i % 500), 'ci', 'normal', iif(i <= 10000, 'active', 'released'), ttl, 0, 0, deadline, created_at - i * 1000000
        FROM n, leases WHERE name = 'first';
    INSERT INTO slots (lease, position, name, role, bench, snapshot)
        SELECT 'l-' || id, 0, 'plain-' || id, role, 'b-' || id, snapshot FROM n, slots WHERE name = 'first';
    INSERT INTO runs (id, job, cell, batch, cause, held, lease, slot, bench, snapshot, state, request, summary, created_at, started_at, finished_at)
        SELECT 'r-' || n.id, job, cell, 'r-' || n.id, cause, 0, 'l-' || n.id, 0, 'b-' || n.id, snapshot, iif(i % 20, 'passed', 'failed'),
            request, summary, created_at - i * 1000000, started_at - i * 1000000, finished_at - i * 1000000
        FROM n, (SELECT * FROM runs ORDER BY created_at LIMIT 1);
    INSERT INTO test_outcomes SELECT 'r-' || id, packed FROM n, (SELECT packed FROM test_outcomes LIMIT 1);
    INSERT INTO audit SELECT 1000 + i, a.at, 'user-' || (i % 500), 'ci', address, action, subject, status FROM n, (SELECT * FROM audit LIMIT 1) a;
";

struct Visitor {
    http: reqwest::Client,
    url: String,
    session: String,
}

impl Visitor {
    async fn sign_in(port: u16, link: &str) -> Result<Visitor> {
        let (http, url) = (reqwest::Client::new(), format!("http://127.0.0.1:{port}"));
        let wish = json!({ "link": link.split_once('#').context("no link")?.1 });
        for _ in 0..600 {
            if let Ok(answer) = http.post(format!("{url}/api/v1/session")).json(&wish).send().await {
                let cookie = answer.headers().get(SET_COOKIE).context("no session")?.to_str()?;
                return Ok(Visitor { session: cookie.split(';').take(1).collect(), http, url });
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        anyhow::bail!("the server did not start")
    }

    async fn read(&self, path: &str) -> Result<String> {
        let answer = self.http.get(format!("{}{path}", self.url)).header(COOKIE, &self.session).send().await?;
        ensure!(answer.status() == 200 && !answer.url().path().contains("sign-in"), "{path}: {answer:?}");
        Ok(answer.text().await?)
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn measure() -> Result<Vec<Row>> {
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    sh("cd lab; rm roles/web.yaml roles/chrome.yaml roles/toolbox.yaml jobs/*")?;
    fs::write("lab/images/tiny.yaml", "container: { rootfs: /run/fixtures/tiny/rootfs.tar }")?;
    fs::write("lab/roles/plain.yaml", "image: tiny\nsize: { memory: 128MiB }\npool: { warm: 1 }")?;
    fs::write("lab/jobs/check.yaml", JOB)?;
    fs::write("benchyard.yaml", "providers: { here: { kind: podman, capacity: { cpus: 8, memory: 8GiB } } }")?;
    commit()?;
    let server = Server::start()?;
    server.at_rest(1)?;
    for name in ["first", "second", "third"] {
        server.by(&format!("lease plain --name {name} --ttl 1d"))?;
        ensure!(server.by("start check --follow").is_err(), "one of its tests should fail");
    }
    let run =
        serde_json::from_str::<Value>(&server.by("runs --json")?)?[0]["id"].as_str().context("no run")?.to_owned();
    let link = server.by("user link admin")?;
    drop(server);

    // No machine holds so many benches, so both servers find their provider away, and keep its leases.
    let away = "providers: { here: { kind: libvirt, uri: 'qemu+unix:///system?socket=/none' } }\nlab: { url: ../lab }";
    sh("mkdir small large; cp -a data small; cp -a data large")?;
    let store = Store::open(&std::path::absolute("large/data/benchyard.db")?).await?;
    let mut tx = store.begin().await?;
    sqlx::raw_sql(GROW).execute(&mut *tx).await?;
    tx.commit().await?;
    store.close().await;
    let (mut servers, mut visitors) = (Vec::new(), Vec::new());
    for (folder, port) in [("small", 7071), ("large", 7072)] {
        fs::write(format!("{folder}/benchyard.yaml"), format!("listen: 127.0.0.1:{port}\n{away}"))?;
        servers.push(Server(
            Command::new(&*BENCHYARD)
                .arg("serve")
                .current_dir(folder)
                .stderr(fs::File::create(format!("{folder}.log"))?)
                .spawn()?,
        ));
        visitors.push(Visitor::sign_in(port, &link).await?);
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    ensure!(visitors[1].read("/").await?.contains("<dd>10003</dd>"), "the large server does not show its benches");

    let mut rows = Vec::new();
    let pages = "/ /new /benches /benches/first /roles /roles/plain /jobs /jobs/check /runs /runs?state=failed /runs/RUN /account /people /audit";
    for page in pages.split(' ') {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (visitor, times) in visitors.iter().zip(&mut times) {
                let started = Instant::now();
                visitor.read(&page.replace("RUN", &run)).await?;
                times.push(started.elapsed().as_secs_f64() * 1000.0);
            }
        }
        let [small, large] = times.map(|times| Sample::of(ROUNDS, |round| Ok(times[round])));
        let (small, large) = (small?, large?);
        let ratio = large.median() / small.median();
        rows.push(Row {
            path: format!("`{page}`"),
            ours: large.show("ms"),
            baseline: small.show("ms"),
            target: format!("{ratio:.2}x, against 2x and 30 ms"),
            met: ratio <= 2.0 && large.median() < 30.0,
        });
    }
    Ok(rows)
}
