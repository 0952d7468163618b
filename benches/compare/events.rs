//! Times jobs that start themselves, on Podman and a git host on loopback. `--small` only shows that it works,
//! and `--no-idle` leaves out the long wait.

#[path = "../../tests/real/git_host.rs"]
#[expect(dead_code, reason = "the tests use all of it")]
mod git_host;

use std::fmt::Write;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{BENCHYARD, Row, Sample, Server, commit, output, seconds, sh};
use git_host::GitHost;

const URL: &str = "http://127.0.0.1:7070";
const GIT: &str = "git -c user.name=Benchmark -c user.email=benchmark@example.com";

struct Size {
    rounds: usize,
    files: usize,
    repositories: usize,
    stanzas: usize,
    poll: Duration,
}

pub fn measure() -> Result<Vec<Row>> {
    let is_given = |flag| std::env::args().any(|word| word == flag);
    let size = match is_given("--small") {
        true => Size { rounds: 5, files: 200, repositories: 50, stanzas: 1000, poll: Duration::from_secs(10) },
        false => Size { rounds: 21, files: 2000, repositories: 1000, stanzas: 63_000, poll: Duration::from_mins(5) },
    };
    let host = GitHost::start();
    output(Command::new(&*BENCHYARD).args(["init", "."]))?;
    std::os::unix::fs::symlink(host.root.path(), "host")?;
    let forge =
        json!({ "kind": "gitlab", "url": host.url, "token": { "file": "key" }, "webhook_secret": { "file": "key" } });
    let provider = json!({ "kind": "podman", "capacity": { "cpus": 8 } });
    fs::write("benchyard.yaml", json!({ "forges": { "lab": forge }, "providers": { "here": provider } }).to_string())?;
    fs::write("key", "key")?;
    sh(&format!("rm -rf lab/roles/* lab/jobs; mkdir lab/jobs; {GIT} init -q -b main host/shop"))?;
    fs::write("lab/images/tiny.yaml", "container: { rootfs: /run/fixtures/tiny/rootfs.tar }")?;
    fs::write("lab/roles/tiny.yaml", "image: tiny\nsize: { memory: 128MiB }\npool: { warm: 1 }")?;
    write_sources(0..size.files, 0)?;
    sh(&format!("git -C host/shop repack -adq; git clone -q --bare {}/shop clone", host.url))?;
    let mut rows = vec![webhook(&host, &size)?];
    if !is_given("--no-idle") {
        rows.push(idle(&host, &size)?);
    }
    Ok(rows)
}

fn noise(seed: impl std::fmt::Debug) -> String {
    hex::encode(Sha256::digest(format!("{seed:?}")))
}

/// Commits files of 4 KiB, 50 to a folder, and returns the commit.
fn write_sources(files: impl Iterator<Item = usize>, round: usize) -> Result<String> {
    for file in files {
        let line = |line| {
            format!("    let value_{line:02} = compute(context, arguments, \"{:.10}\");\n", noise((file, line, round)))
        };
        fs::create_dir_all(format!("host/shop/{}", file / 50))?;
        fs::write(format!("host/shop/{}/{file}.rs", file / 50), (0..66).map(line).collect::<String>())?;
    }
    sh(&format!("cd host/shop; git add .; {GIT} -c gc.auto=0 commit -qm change; git rev-parse HEAD"))
}

fn write_job(name: &str, event: &str) -> Result<()> {
    Ok(fs::write(
        format!("lab/jobs/{name}.yaml"),
        format!("role: tiny\non: {{ {event} }}\nsteps: [run: echo began-$((1+1))]"),
    )?)
}

fn serve(watches: usize) -> Result<Server> {
    commit()?;
    let server = Server::start()?;
    wait("the first looks", || Ok(fs::read_to_string("server.log")?.matches("now watches http").count() >= watches))?;
    server.at_rest(1)?;
    Ok(server)
}

fn wait(what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds()? {
        ensure!(started.elapsed() < Duration::from_mins(10), "never saw {what}:\n{}", sh("tail server.log")?);
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

/// Sends the webhook, and returns when the step's first line has arrived.
async fn until_output(client: &reqwest::Client, token: &str, commit: &str) -> Result<()> {
    let body = json!({ "ref": "refs/heads/main", "after": commit, "project": { "path_with_namespace": "shop" } });
    let hook = client.post(format!("{URL}/hooks/lab")).header("X-Gitlab-Event", "Push Hook");
    hook.header("X-Gitlab-Token", "key").json(&body).send().await?.error_for_status()?;
    let get = |path: String| client.get(format!("{URL}/api/v1/{path}")).bearer_auth(token).send();
    let run = loop {
        tokio::time::sleep(Duration::from_millis(10)).await;
        let runs: Value = get("runs?limit=1".into()).await?.error_for_status()?.json().await?;
        let newest = &runs[0];
        if newest["cause"]["commit"]["id"] == commit {
            break newest["id"].as_str().context("no id")?.to_owned();
        }
    };
    let (mut log, mut text) = (get(format!("runs/{run}/log?follow=true")).await?, String::new());
    while !text.contains("began-2") {
        text += &String::from_utf8_lossy(&log.chunk().await?.with_context(|| format!("run {run} gave no output"))?);
    }
    Ok(())
}

fn webhook(host: &GitHost, size: &Size) -> Result<Row> {
    eprintln!("measuring webhooks");
    write_job("shop", &format!("push: {{ repo: '{}/shop', poll: 1h }}", host.url))?;
    let (server, client) = (serve(1)?, reqwest::Client::builder().timeout(Duration::from_mins(2)).build()?);
    let token = fs::read_to_string("data/admin.token")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let round = |round: usize| {
        let commit = write_sources((round..size.files).step_by(size.files / 20), round + 1)?;
        server.at_rest(1)?;
        let git = |line: &str| output(Command::new("git").args(["-C", "clone"]).args(line.split(' ')));
        let plain = seconds(|| git("fetch -q origin main:main").and_then(|_| git("archive -o ../commit.tar main")))?;
        let ours = seconds(|| {
            runtime.block_on(async {
                tokio::time::timeout(Duration::from_mins(2), until_output(&client, token.trim(), &commit)).await?
            })
        })?;
        server.at_rest(1)?;
        let hand_over = seconds(|| server.by(&format!("lease tiny --name round-{round}")))?;
        server.by(&format!("release round-{round}"))?;
        anyhow::Ok([ours, plain, hand_over])
    };
    // The first makes the server's copy, as the clone did for git.
    let rounds = (0..=size.rounds).map(round).collect::<Result<Vec<_>>>()?;
    let sample = |column: usize| Sample::of(size.rounds, |round| Ok(rounds[round + 1][column]));
    let (ours, plain, hand_over) = (sample(0)?, sample(1)?, sample(2)?);
    let target = 2.0 * plain.median() + hand_over.median();
    server.at_rest(1)?;
    Ok(Row {
        path: format!("Webhook to the first step's output, {} files", size.files),
        ours: ours.show("s"),
        baseline: format!(
            "`git fetch` and `git archive`: {}; warm hand-over: {}",
            plain.show("s"),
            hand_over.show("s")
        ),
        target: format!("{target:.3} s"),
        met: ours.median() <= target,
    })
}

/// An APT repository whose stanzas are as long as Debian's, 800 bytes, with Debian's xz dictionary.
fn write_index(folder: &str, stanzas: usize, edition: usize) -> Result<()> {
    let mut index = String::new();
    for n in 0..stanzas {
        let (sum, version) = (noise(n), if n == 0 { 1 } else { edition });
        write!(
            index,
            "Package: package{n}\nSource: source{n}\nVersion: {version}.{n}-1\nInstalled-Size: {n}
Maintainer: Package Team <team{}@example.com>\nArchitecture: amd64
Depends: libc6 (>= 2.34), libgcc-s1 (>= 3.0), libstdc++6 (>= 11), package{} (>= 1.0), zlib1g (>= 1:1.1.4)
Description: one of many programs that together make up a large index\nHomepage: https://example.com/{sum:.16}
Description-md5: {:.32}\nTag: devel::library, implemented-in::c, interface::commandline, role::program,
 scope::utility, works-with::text\nSection: utils\nPriority: optional
Filename: pool/main/p/source{n}/package{n}_{version}.{n}-1_amd64.deb\nSize: 1{n}\nMD5sum: {:.32}\nSHA256: {sum}\n\n",
            n % 500,
            n / 2,
            noise(&sum),
            noise((n, n)),
        )?;
    }
    let packages = "main/binary-amd64/Packages";
    fs::create_dir_all(format!("host/{folder}/dists/stable/main/binary-amd64"))?;
    fs::write(format!("host/{folder}/dists/stable/{packages}"), index)?;
    sh(&format!(
        "cd host/{folder}/dists/stable; xz --lzma2=preset=0,dict=8MiB {packages}
        printf 'Suite: stable\\nSHA256:\\n %.64s %s %s\\n' \"$(sha256sum < {packages}.xz)\" $(wc -c {packages}.xz) > Release"
    ))
    .map(drop)
}

/// User and system time of all threads.
fn cpu_seconds(server: &Server) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", server.0.id()))?;
    let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / sh("getconf CLK_TCK")?.parse::<f64>()?)
}

fn idle(host: &GitHost, size: &Size) -> Result<Row> {
    let Size { repositories, stanzas, poll, .. } = *size;
    eprintln!("measuring an idle server for {poll:?}");
    sh("cd host/shop; for n in $(seq 20); do git branch branch-$n; git tag v$n; done; git pack-refs --all")?;
    let every = format!("poll: {}s", poll.as_secs());
    for n in 0..repositories {
        std::os::unix::fs::symlink("shop", format!("host/repository-{n}"))?;
        let repo = format!("{}/repository-{n}", host.url);
        write_job(&format!("job-{n}"), &format!("push: {{ repo: '{repo}', branches: true, tags: true, {every} }}"))?;
    }
    write_index("files", stanzas, 1)?;
    write_index("next", stanzas, 2)?;
    write_job("package", &format!("package: {{ apt: '{}/files', suite: stable, name: package0, {every} }}", host.url))?;
    let server = serve(repositories)?;
    wait("the index's download", || Ok(!host.calls("Packages.xz").is_empty()))?;
    std::thread::sleep(poll / 30);

    // Debian publishes four times a day; here it happens once while we measure.
    sh("mv host/files host/former; mv host/next host/files")?;
    let (polls, runs) = (host.calls("info/refs").len(), server.by("runs --json")?);
    let (started, before) = (Instant::now(), cpu_seconds(&server)?);
    std::thread::sleep(poll);
    let percent = 100.0 * (cpu_seconds(&server)? - before) / started.elapsed().as_secs_f64();
    let peak =
        sh(&format!("awk '/^VmHWM/ {{ print $2 }}' /proc/{}/status", server.0.id()))?.parse::<f64>()? * 1024.0 / 1e6;
    let polls = host.calls("info/refs").len() - polls;
    ensure!(polls >= repositories * 95 / 100, "only {polls} polls");
    ensure!(host.calls("Packages.xz").len() >= 2, "the new index was not read");
    ensure!(server.by("runs --json")? == runs, "a run was started");
    ensure!(!fs::read_to_string("server.log")?.contains("cannot watch"), "{}", sh("grep 'cannot watch' server.log")?);
    Ok(Row {
        path: format!("Idle, polling {repositories} repositories and an index of {stanzas} packages every {poll:?}"),
        ours: format!("{percent:.2}% of a core, {peak:.0} MB at most"),
        baseline: String::new(),
        target: "2% and 150 MB".into(),
        met: percent < 2.0 && peak < 150.0,
    })
}
