//! A server that moves only when it is told to. Each step lets one thing happen, waits until every
//! task is at rest again, and checks the promises.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::calls::{Call, Fate, Fated, Host, Pending};
use super::lab::Lab;
use super::promises::{Memory, View};
use super::trace::Trace;
use crate::moment::Moment;
use crate::pool::{LeaseRequest, Pool};
use crate::provider::simulated::Simulated;
use crate::provider::{Images, Provider};
use crate::seeded::{CLOCK, Dice, IDS};
use crate::settings::Settings;
use crate::store::turnstile::Turnstile;
use crate::store::{Store, Token};

pub const CAPACITY: u32 = 6;
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Gates {
    pub reads: Turnstile,
    pub writes: Turnstile,
    at_rest: Notify,
}

/// What becomes of a call while the server is left to itself; `None` keeps it waiting.
pub type Rule = Box<dyn FnMut(&Call, &View) -> Option<Fate>>;

pub struct Yard {
    pub dice: Dice,
    pub lab: Lab,
    pub hosts: [Arc<Host>; 2],
    pub gates: Arc<Gates>,
    pub pending: Arc<Mutex<Vec<Pending>>>,
    /// Calls that may yet take effect, although their callers have moved on.
    pub strays: Vec<(Arc<Host>, Call)>,
    pub rule: Rule,
    /// The store as of the last write.
    pub view: View,
    pub memory: Memory,
    /// Past the turnstiles.
    pub observer: Store,
    pub trace: Trace,
    pub steps: u64,
    settings: Arc<Settings>,
    store: Store,
    pool: Option<Arc<Pool>>,
    alive: CancellationToken,
}

/// Runs a script on a new server, and returns the hash of its trace.
pub fn simulate(seed: u64, script: impl AsyncFnOnce(&mut Yard) -> Result<()>) -> Result<u64> {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
    let gates = Arc::new(Gates::default());
    let watched = gates.clone();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .on_thread_park(move || {
            if !watched.reads.is_busy() && !watched.writes.is_busy() {
                watched.at_rest.notify_waiters();
            }
        })
        .build()?;
    // While a blocking task lasts, tokio doesn't move its paused clock by itself.
    let (_hold, held) = std::sync::mpsc::channel::<()>();
    runtime.spawn_blocking(move || held.recv());
    IDS.set(Some(Dice(!seed)));
    CLOCK.set(Some("2030-01-01T00:00:00Z".parse()?));
    let outcome = runtime.block_on(async {
        let mut yard = Yard::new(seed, folder.path(), gates).await?;
        let outcome = async {
            yard.restart().await?;
            script(&mut yard).await
        }
        .await;
        let (steps, hash) = (yard.steps, yard.trace.hash());
        outcome.map_err(|error| anyhow!("seed {seed}, step {steps}: {error:#}\nafter:{}", yard.trace.tail()))?;
        println!("seed {seed}: {steps} steps, {} benches leased, trace {hash:016x}", yard.memory.served.len());
        Ok(hash)
    });
    IDS.set(None);
    CLOCK.set(None);
    outcome
}

pub fn user(name: &str) -> Token {
    Token { name: name.into(), user: name.into(), ..Token::default() }
}

pub fn request(roles: &[&str]) -> LeaseRequest {
    LeaseRequest {
        roles: roles.iter().map(|&role| role.into()).collect(),
        name: None,
        image: None,
        reference: None,
        with_secrets: false,
        priority: None,
        ttl: HOUR,
        wait: HOUR,
        require_current: false,
        personal: false,
        tentative: false,
    }
}

impl Yard {
    async fn new(seed: u64, folder: &std::path::Path, gates: Arc<Gates>) -> Result<Yard> {
        let provider = format!("{{ kind: simulated, capacity: {{ cpus: {CAPACITY} }} }}");
        let settings = format!(
            "{{ data: ., lab: {{ url: lab, poll: 10m }}, check_every: 1m, layer_after: 0s, leases: {{ grace: 10m }},
               providers: {{ vms: {provider}, pods: {provider} }} }}"
        );
        std::fs::write(folder.join("benchyard.yaml"), settings)?;
        let settings = Arc::new(Settings::load(&folder.join("benchyard.yaml"))?);
        let observer = Store::open(&folder.join("db")).await?;
        let host = |name| {
            let machines = Simulated::on_shared_host(name, &settings);
            Arc::new(Host { name, has_pods: name == "pods", machines, last_listing: Mutex::default() })
        };
        Ok(Yard {
            dice: Dice(seed),
            lab: Lab::new(&folder.join("lab"))?,
            hosts: ["vms", "pods"].map(host),
            pending: Arc::default(),
            strays: Vec::new(),
            rule: Box::new(|_, _| Some(Fate::Succeeds)),
            view: View::default(),
            memory: Memory::default(),
            store: observer.behind(&gates.reads, &gates.writes),
            observer,
            gates,
            trace: Trace::new(),
            steps: 0,
            settings,
            pool: None,
            alive: CancellationToken::new(),
        })
    }

    pub fn pool(&self) -> Arc<Pool> {
        self.pool.clone().expect("the server runs")
    }

    /// Ends a step that has just been set off.
    pub async fn step(&mut self, what: String) -> Result<()> {
        self.steps += 1;
        self.trace.note(what);
        self.memory.latest = self.memory.latest.max(Moment::now());
        self.gates.at_rest.notified().await;
        // No two rows are of the same age.
        CLOCK.set(Some(Moment::now() + Duration::from_micros(1)));
        let abandoned: Vec<_> = self.pending.lock().extract_if(.., |pending| pending.decide.is_closed()).collect();
        for Pending { host, call, .. } in abandoned {
            if self.dice.percent(50) {
                self.stray(host, call);
            }
        }
        if let Some(error) = self.trace.logged_error() {
            bail!("the server logged an error:{error}");
        }
        self.check_hosts()
    }

    fn stray(&mut self, host: Arc<Host>, call: Call) {
        if !matches!(call, Call::Ask(_) | Call::Prepare | Call::List) {
            self.strays.push((host, call));
        }
    }

    pub async fn land_stray(&mut self, index: usize) -> Result<()> {
        let (host, call) = self.strays.remove(index);
        if let Call::Create(machine) = &call {
            self.memory.made_late.insert(machine.bench);
        }
        host.take_effect(&call).await;
        self.step(format!("{}: {call} takes effect late", host.name)).await
    }

    pub fn store_is_awaited(&self) -> bool {
        self.gates.reads.is_awaited() || self.gates.writes.is_awaited()
    }

    /// Lets the next read or the next write run.
    pub async fn admit(&mut self) -> Result<()> {
        if self.gates.writes.is_awaited() && (!self.gates.reads.is_awaited() || self.dice.percent(50)) {
            self.gates.writes.admit();
            self.step("write".into()).await?;
            self.check_write().await?;
        } else {
            self.gates.reads.admit();
            self.step("read".into()).await?;
        }
        if self.pool.is_some() && !self.store_is_awaited() {
            self.check_plan().await?;
        }
        Ok(())
    }

    pub async fn decide(&mut self, index: usize, fate: Fate) -> Result<()> {
        let Pending { host, call, decide } = self.pending.lock().remove(index);
        self.check_call(&host, &call)?;
        let what = format!("{}: {call}: {fate:?}", host.name);
        self.memory.hung_prepare |= matches!((&call, fate), (Call::Prepare, Fate::Hangs));
        if matches!(fate, Fate::Late | Fate::Twice) {
            self.stray(host, call);
        }
        _ = decide.send(fate);
        self.step(what).await
    }

    pub async fn pass(&mut self, time: Duration) -> Result<()> {
        CLOCK.set(Some(Moment::now() + time));
        tokio::time::advance(time).await;
        self.step(format!("{time:?} pass")).await
    }

    pub async fn step_clock(&mut self, hours: i64) -> Result<()> {
        CLOCK.set(Some(Moment::from_micros(Moment::now().micros() + hours * HOUR.as_micros() as i64)));
        self.step(format!("the wall clock steps by {hours}h")).await
    }

    /// Drops every task where it stands, and opens the pool anew on the same store.
    pub async fn restart(&mut self) -> Result<()> {
        self.pool = None;
        std::mem::take(&mut self.alive).cancel();
        self.step("the server is killed".into()).await?;
        let provider = |host: &Arc<Host>| {
            let fated: Arc<dyn Provider> = Arc::new(Fated { host: host.clone(), pending: self.pending.clone() });
            (host.name.to_owned(), fated)
        };
        let (providers, images) = (self.hosts.iter().map(provider).collect(), Images::new(&self.settings));
        let open =
            tokio::spawn(Pool::open(self.settings.clone(), self.store.clone(), self.alive.clone(), images, providers));
        self.step("the server starts".into()).await?;
        while !open.is_finished() {
            self.admit().await?;
        }
        let pool = open.await??;
        pool.spawn(pool.clone().run());
        self.pool = Some(pool);
        self.step("the server runs".into()).await
    }

    /// Begins a request, which ends with the server.
    pub async fn begin<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &mut self,
        what: String,
        request: impl FnOnce(Arc<Pool>) -> F,
    ) -> Result<oneshot::Receiver<T>> {
        let ((answer, answered), request) = (oneshot::channel(), request(self.pool()));
        self.pool().spawn(async move { _ = answer.send(request.await) });
        self.step(what).await.map(|()| answered)
    }

    /// A request, and all that follows from it without time passing.
    pub async fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &mut self,
        what: &str,
        request: impl FnOnce(Arc<Pool>) -> F,
    ) -> Result<T> {
        let mut answered = self.begin(what.into(), request).await?;
        self.settle().await?;
        answered.try_recv().with_context(|| format!("`{what}` got no answer"))?
    }

    /// Lets all happen that needs no time, with calls going by [`Self::rule`].
    pub async fn settle(&mut self) -> Result<()> {
        for _ in 0..5000 {
            let ruled = |(index, pending): (usize, &Pending)| Some((index, (self.rule)(&pending.call, &self.view)?));
            let call = self.pending.lock().iter().enumerate().find_map(ruled);
            match call {
                Some((index, fate)) => self.decide(index, fate).await?,
                None if self.store_is_awaited() => self.admit().await?,
                None => return Ok(()),
            }
        }
        bail!("the server is busy without end, although no time passes")
    }

    /// Leaves the server to itself until `goal` has no more objection. Time goes in growing strides.
    pub async fn until(&mut self, patience: Duration, goal: impl AsyncFn(&mut Yard) -> Result<()>) -> Result<()> {
        let mut waited = Duration::ZERO;
        loop {
            self.settle().await?;
            match goal(self).await {
                Err(objection) if waited >= patience => return Err(objection.context(format!("after {patience:?}"))),
                Err(_) => {}
                Ok(()) => return Ok(()),
            }
            let stride = Duration::from_secs((waited.as_secs() / 4).clamp(1, 15));
            self.pass(stride).await?;
            waited += stride;
        }
    }

    pub async fn idle_for(&mut self, time: Duration) -> Result<()> {
        let end = tokio::time::Instant::now() + time;
        self.until(time, async |_| (tokio::time::Instant::now() >= end).then_some(()).context("too early")).await
    }

    /// Commits the lab as it stands, and tells the server as a webhook would.
    pub async fn push(&mut self) -> Result<()> {
        self.lab.commit()?;
        self.begin(format!("push {:?}", self.lab.roles), async |pool| pool.fetch_lab().await).await.map(drop)
    }
}
