//! Hand-overs of simulated benches through the API, against Duffy.

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{Method, StatusCode};
use base64::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::clients::{Client, Timings};
use crate::database::Database;
use crate::memory::mebibytes;
use crate::{BENCHYARD, Row, Sample, Server, commit, output, sh, until};

const CLIENTS: usize = 16;
const TOTAL: usize = 20_000;
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Deserialize)]
struct Lease {
    id: String,
    state: String,
    benches: Vec<Bench>,
}

#[derive(Deserialize)]
struct Bench {
    id: String,
}

/// A server whose pools are at their `max`, so that nothing is refilled before it is released.
struct Yard {
    server: Server,
    clients: Vec<Client>,
    roles: usize,
    benches: usize,
    seen: HashSet<String>,
    held: Vec<Lease>,
}

fn daemon(command: &mut Command, log: &str) -> Result<Server> {
    Ok(Server(command.stdout(Stdio::null()).stderr(fs::File::create(log)?).spawn()?))
}

async fn admin() -> Result<Client> {
    Client::connect(7070, format!("Bearer {}", fs::read_to_string("data/admin.token")?.trim())).await
}

async fn take(client: &mut Client, role: usize) -> Result<Lease> {
    let (_, body) = client.ask(Method::POST, "/api/v1/leases", format!(r#"{{"roles":["r{role}"]}}"#)).await?;
    serde_json::from_slice(&body).with_context(|| format!("{body:?}"))
}

async fn release(client: &mut Client, lease: &Lease) -> Result<()> {
    let (status, body) = client.ask(Method::DELETE, &format!("/api/v1/leases/{}", lease.id), String::new()).await?;
    ensure!(status == StatusCode::OK, "{body:?}");
    Ok(())
}

impl Yard {
    async fn start(name: &str, roles: usize, benches: usize, settings: &str) -> Result<Yard> {
        eprintln!("measuring {name}");
        fs::create_dir(format!("../{name}"))?;
        std::env::set_current_dir(format!("../{name}"))?;
        output(Command::new(&*BENCHYARD).args(["init", "."]))?;
        sh("rm lab/roles/* lab/jobs/*")?;
        for role in 0..roles {
            let pool = format!("pool: {{ warm: {0}, max: {0} }}", benches / roles);
            fs::write(format!("lab/roles/r{role}.yaml"), format!("image: debian-12\n{pool}"))?;
        }
        fs::write("benchyard.yaml", format!("providers: {{ pretend: {{ kind: simulated }} }}\n{settings}"))?;
        commit()?;
        let (server, mut clients) = (Server::start()?, Vec::new());
        until("the server", async || server.by("pools")).await?;
        let mut admin = admin().await?;
        for number in 0..CLIENTS {
            let wish = json!({ "name": format!("ci-{number}"), "access": "tester" });
            let (_, made) = admin.ask(Method::POST, "/api/v1/tokens", wish.to_string()).await?;
            let made: Value = serde_json::from_slice(&made)?;
            let secret = made["secret"].as_str().with_context(|| format!("no token: {made}"))?;
            clients.push(Client::connect(7070, format!("Bearer {secret}")).await?);
            for holder in [format!("token:ci-{number}"), "user:*".into()] {
                let wish = json!({ "holder": holder, "benches": benches }).to_string();
                ensure!(admin.ask(Method::PUT, "/api/v1/quotas", wish).await?.0.is_success(), "no quota");
            }
        }
        let mut yard = Yard { server, clients, roles, benches, seen: HashSet::new(), held: Vec::new() };
        yard.await_full().await.map(|()| yard)
    }

    async fn await_full(&mut self) -> Result<()> {
        until("full pools", async || {
            let (_, body) = self.clients[0].ask(Method::GET, "/api/v1/pools", String::new()).await?;
            let pools: Vec<Value> = serde_json::from_slice(&body)?;
            let warm: u64 = pools.iter().filter_map(|pool| pool["warm"].as_u64()).sum();
            ensure!(warm == self.benches as u64, "{warm} are warm");
            Ok(())
        })
        .await
    }

    async fn refill(&mut self) -> Result<()> {
        let mut admin = admin().await?;
        for lease in std::mem::take(&mut self.held) {
            release(&mut admin, &lease).await?;
        }
        self.await_full().await?;
        // Lets the audit log of the releases be written.
        tokio::time::sleep(Duration::from_millis(600)).await;
        Ok(())
    }

    /// Empties the pools again and again. Releasing and refilling are not timed.
    async fn hand_over(&mut self, clients: usize, total: usize) -> Result<Timings> {
        let (mut timings, roles) = (Timings::default(), self.roles);
        while timings.milliseconds.len() < total {
            self.refill().await?;
            let (count, take) = (self.benches.min(total), async |client: &mut Client, n| take(client, n % roles).await);
            let leases = timings.add(&mut self.clients[..clients], count, take).await?;
            for lease in &leases {
                ensure!(lease.state == "active" && self.seen.insert(lease.benches[0].id.clone()), "no new bench");
            }
            self.held = leases;
        }
        eprintln!("  {clients} at a time: {:.0} a second, 99% within {:.1} ms", timings.rate(), timings.p99());
        Ok(timings)
    }

    /// With the release, the destruction and the refill.
    async fn recycle(&mut self) -> Result<Timings> {
        self.refill().await?;
        let (mut timings, roles) = (Timings::default(), self.roles);
        let cycle = async |client: &mut Client, n| {
            let mut lease = take(client, n % roles).await?;
            while lease.state == "waiting" {
                let path = format!("/api/v1/leases/{}?wait=1m", lease.id);
                lease = serde_json::from_slice(&client.ask(Method::GET, &path, String::new()).await?.1)?;
            }
            ensure!(lease.state == "active", "the lease is {}", lease.state);
            release(client, &lease).await
        };
        timings.add(&mut self.clients, 4 * self.benches, cycle).await.map(|_| timings)
    }
}

/// With one client, and with all.
async fn duffy(folder: &str) -> Result<(Timings, Timings)> {
    eprintln!("measuring Duffy");
    let programs = std::env::var("BENCHYARD_PROGRAMS")?;
    let mut redis = Command::new(format!("{programs}/redis/bin/redis-server"));
    let _redis = daemon(redis.args(["--port", "0", "--unixsocket", &format!("{folder}/redis")]), "redis.log")?;
    let mut duffy = Command::new(format!("{programs}/duffy/bin/python"));
    let _duffy =
        daemon(duffy.args([&format!("{REPOSITORY}/benches/compare/duffy_peer.py"), folder, "500"]), "duffy.log")?;
    let key = base64::prelude::BASE64_STANDARD.encode("admin:00000000-0000-0000-0000-000000000000");
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let client = until("Duffy", async || Client::connect(7080, format!("Basic {key}")).await).await;
        clients.push(client.with_context(|| fs::read_to_string("duffy.log").unwrap_or_default())?);
    }
    // Under load it refuses some for conflicts between transactions, and closes idle connections.
    let take = async |client: &mut Client, _| {
        let mut refusal = None;
        for _ in 0..50 {
            let wish = json!({ "nodes_specs": [{ "pool": "plain", "quantity": 1 }] }).to_string();
            match client.ask(Method::POST, "/api/v1/sessions", wish).await {
                Ok((StatusCode::CREATED, _)) => return Ok(()),
                Ok(answer) => refusal = Some(answer),
                Err(_) => *client = Client::connect(7080, format!("Basic {key}")).await?,
            }
        }
        anyhow::bail!("Duffy keeps refusing: {refusal:?}")
    };
    let (mut one, mut many) = (Timings::default(), Timings::default());
    Timings::default().add(&mut clients[..1], 10, &take).await?;
    one.add(&mut clients[..1], 101, &take).await?;
    many.add(&mut clients, 300, &take).await?;
    Ok((one, many))
}

fn at_least(path: &str, ours: &Timings, name: &str, theirs: &Timings, target: f64) -> Row {
    let show = |timings: &Timings| format!("{:.0} a second (n={})", timings.rate(), timings.milliseconds.len());
    let ratio = ours.rate() / theirs.rate();
    let (baseline, words) = (format!("{name}: {}", show(theirs)), format!("{ratio:.2}x, against {target}x"));
    Row { path: path.into(), ours: show(ours), baseline, target: words, met: ratio >= target }
}

#[tokio::main(flavor = "current_thread")]
pub async fn measure() -> Result<Vec<Row>> {
    fs::create_dir("peer")?;
    std::env::set_current_dir("peer")?;
    let postgres = Database::start().await?;
    let folder = postgres.folder.path().display().to_string();
    let (duffy_one, duffy_many) = duffy(&folder).await?;

    let mut yard = Yard::start("sqlite", 1, 500, "").await?;
    tokio::time::sleep(crate::vms::REST).await;
    let megabytes = |field| mebibytes(&yard.server.0.id().to_string(), field).map(|size| size * 1.048576);
    let (idle, own) = (megabytes("Rss:")?, megabytes("Anonymous:")?);
    let (one, many) = (yard.hand_over(1, 1000).await?, yard.hand_over(CLIENTS, TOTAL).await?);
    let recycled = yard.recycle().await?;
    drop(yard);
    let large = Yard::start("large", 200, 10_000, "").await?.hand_over(CLIENTS, TOTAL).await?;
    sh(&format!("$BENCHYARD_PROGRAMS/postgres/bin/createdb -h {folder} -U benchyard yard"))?;
    let database = format!("database: 'postgres:///yard?host={folder}&user=benchyard'");
    let shared = Yard::start("postgres", 1, 500, &database).await?.hand_over(CLIENTS, TOTAL).await?;

    let (one, duffy_one) = (Sample(one.milliseconds), Sample(duffy_one.milliseconds));
    let tail = many.p99() / one.median();
    Ok(vec![
        ("One hand-over", one.clone(), "Duffy", duffy_one, "ms", 10).into(),
        at_least("16 clients, 500 benches", &many, "Duffy", &duffy_many, 100.0),
        Row {
            path: "Their 99th percentile".into(),
            ours: format!("{:.2} ms", many.p99()),
            baseline: format!("one client's median: {:.2} ms", one.median()),
            target: format!("{tail:.1}x, against at most 10x"),
            met: tail <= 10.0,
        },
        at_least("10,000 benches of 200 roles", &large, "500 benches", &many, 0.7),
        at_least("500 benches, on PostgreSQL", &shared, "SQLite", &many, 0.4),
        Row::report("Lease, release, destroy and refill", format!("{:.0} a second", recycled.rate())),
        Row {
            path: "Idle server with 500 warm benches, resident".into(),
            ours: format!("{idle:.1} MB; {own:.1} MB without the program's file"),
            baseline: "resalloc, measured apart: 60 MB".into(),
            target: "half".into(),
            met: idle <= 30.0,
        },
    ])
}
