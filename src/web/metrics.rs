//! `GET /metrics`, for Prometheus. A scrape reads the census and one query, whatever the number of benches.

use std::fs;
use std::path::Path;

use anyhow::Result;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, getrlimit};

use super::{App, Need, Reply, Routes, word};
use crate::moment::Moment;
use crate::pool::{PoolStatus, ProviderStatus};
use crate::store::{Backlog, Events};

pub(super) fn routes(all: Routes) -> Routes {
    all.plain(Need::Viewer, "/metrics", get(metrics))
}

async fn metrics(State(app): State<App>) -> Reply<Response> {
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], scrape(&app).await?).into_response())
}

async fn scrape(App { pool, peers, .. }: &App) -> Result<String> {
    let (mut scrape, census) = (Scrape::default(), pool.census());
    scrape.0.register("benchyard_build", "The server's version", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    let servers = peers.as_ref().map_or(1, |peers| peers.roll().servers.len());
    scrape.gauge("benchyard_servers", "The servers that share the database", servers as i64);
    scrape.pools(&census.pools);
    scrape.providers(&census.providers);
    scrape.backlog(&pool.store.backlog().await?);
    scrape.events(pool.store.events());
    let lab = pool.lab_status();
    scrape.gauge("benchyard_lab_fetch_failing", "Whether the last fetch of the lab failed", lab.error.is_some().into());
    scrape.gauge("benchyard_lab_problems", "Mistakes at the lab's head", lab.problems.len() as i64);
    scrape.disk(&pool.settings.data)?;
    scrape.process()?;
    let mut text = String::new();
    encode(&mut text, &scrape.0)?;
    Ok(text)
}

type Labels = Vec<(&'static str, String)>;

/// Made anew each time, so that a role that is gone leaves no series behind.
#[derive(Default)]
struct Scrape(Registry);

impl Scrape {
    fn gauge(&mut self, name: &str, help: &str, value: i64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, i64)>) {
        let family = Family::<Labels, Gauge>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn pools(&mut self, pools: &[PoolStatus]) {
        let role = |pool: &PoolStatus| ("role", pool.role.clone());
        let benches = pools.iter().flat_map(|pool| {
            [("starting", pool.starting), ("warm", pool.warm), ("leased", pool.leased)]
                .map(|(state, count)| (vec![role(pool), ("state", state.into())], count.into()))
        });
        self.gauges("benchyard_benches", "Benches by role and state", benches);
        let mut each = |name, help, value: fn(&PoolStatus) -> u32| {
            self.gauges(name, help, pools.iter().map(|pool| (vec![role(pool)], value(pool).into())));
        };
        each("benchyard_benches_wanted_warm", "How many should be warm", |pool| pool.target);
        each("benchyard_benches_awaited", "How many the waiting leases ask for", |pool| pool.waiting);
        each("benchyard_role_broken", "Whether it is invalid, fails to build or can run nowhere", |pool| {
            pool.error.is_some().into()
        });
    }

    fn providers(&mut self, providers: &[ProviderStatus]) {
        let mut each = |name: &str, help, value: fn(&ProviderStatus) -> Option<i64>| {
            let series = providers.iter().filter_map(|one| Some((vec![("provider", one.name.clone())], value(one)?)));
            self.gauges(&format!("benchyard_provider_{name}"), help, series);
        };
        each("up", "Whether it answers", |one| Some(one.error.is_none().into()));
        each("draining", "Whether it takes no new benches", |one| Some(one.draining.into()));
        each("benches", "Its benches, in any state", |one| Some(one.benches.into()));
        each("strays", "Machines that a restored database doesn't know", |one| Some(one.strays.len() as i64));
        each("capacity_cpus", "The CPUs that it may give out", |one| Some(one.capacity?.cpus));
        each("capacity_memory_bytes", "The memory that it may give out", |one| Some(one.capacity?.memory));
        each("used_cpus", "The CPUs of its running benches", |one| Some(one.used.cpus));
        each("used_memory_bytes", "The memory of its running benches", |one| Some(one.used.memory));
    }

    fn backlog(&mut self, backlog: &Backlog) {
        let age = |oldest: Option<Moment>| oldest.map_or(0, |at| Moment::now().since(at).as_secs() as i64);
        let by_state = |counts: [(&str, i64); 2]| counts.map(|(state, count)| (vec![("state", state.into())], count));
        self.gauge("benchyard_leases_waiting", "Leases that wait for benches", backlog.waiting_leases);
        self.gauge("benchyard_leases_oldest_wait_seconds", "How long the oldest has waited", age(backlog.oldest_lease));
        let runs = by_state([("queued", backlog.queued_runs), ("running", backlog.running_runs)]);
        self.gauges("benchyard_runs", "Runs that are not over", runs);
        let messages = by_state([("waiting", backlog.waiting_messages), ("failed", backlog.failed_messages)]);
        self.gauges("benchyard_outbox_messages", "Messages that wait or were given up", messages);
        self.gauge(
            "benchyard_outbox_oldest_wait_seconds",
            "How long the oldest has waited",
            age(backlog.oldest_message),
        );
    }

    fn events(&mut self, Events { waits, warm_hits, verdicts }: &Events) {
        self.0.register("benchyard_hand_over_wait_seconds", "From asking for a lease to getting it", waits.clone());
        self.0.register("benchyard_warm_hand_overs", "Those whose benches were warm when asked for", warm_hits.clone());
        let finished = Family::<Labels, Counter>::default();
        for (verdict, count) in verdicts {
            finished.get_or_create(&vec![("verdict", word(verdict))]).inc_by(count.get());
        }
        self.0.register("benchyard_runs_finished", "Runs by verdict", finished);
    }

    fn disk(&mut self, data: &Path) -> Result<()> {
        let disk = rustix::fs::statvfs(data)?;
        let bytes = |blocks: u64| (blocks * disk.f_frsize) as i64;
        self.gauge("benchyard_data_free_bytes", "What the data folder may still grow by", bytes(disk.f_bavail));
        self.gauge("benchyard_data_size_bytes", "The size of the data folder's file system", bytes(disk.f_blocks));
        Ok(())
    }

    /// Under the names that Prometheus's own libraries use.
    fn process(&mut self) -> Result<()> {
        let status = fs::read_to_string("/proc/self/status")?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        let resident: i64 = resident.unwrap_or_default().trim().parse()?;
        self.gauge("process_resident_memory_bytes", "The server's resident memory", resident << 10);
        self.gauge("process_open_fds", "Its open descriptors", fs::read_dir("/proc/self/fd")?.count() as i64);
        let most = getrlimit(Resource::Nofile).current.map_or(i64::MAX, |most| most as i64);
        self.gauge("process_max_fds", "How many it may open", most);
        Ok(())
    }
}
