//! Takes a run's steps in order. A step is recorded before it starts, and starting it again attaches.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::{HEADER, Kind};
use benchyard_agent::protocol::{Exit, Spec};
use tokio::time::timeout;

use super::WORK;
use super::admit::token_of;
use super::attempt::{Attempt, process_id};
use super::cause::variables;
use super::drive::Driver;
use super::log::Log;
use super::progress::{PASS, StepRecord};
use super::shards::Share;
use super::verdict::TIMED_OUT;
use crate::guest::{Event, Guest};
use crate::lab::JobAction;
use crate::moment::Moment;
use crate::pool::{Change, Refusal};

/// How long past the time-out the agent may take to report it.
const PATIENCE: Duration = Duration::from_secs(90);

impl Attempt<'_> {
    pub async fn take_steps(&self) -> Result<()> {
        let progress = &self.driver.progress;
        let first = progress.lock().steps.len().saturating_sub(1);
        for (index, step) in self.steps.iter().enumerate().skip(first) {
            let (begun, failed) = {
                let progress = progress.lock();
                (progress.steps.get(index).copied().flatten(), progress.failure().is_some())
            };
            let record = match begun {
                Some(record) => record,
                None if failed && !step.always => {
                    progress.lock().steps.push(None);
                    continue;
                }
                None => self.begin(index).await?,
            };
            let clock = Instant::now();
            let exit = self.execute(index, record).await?;
            let (end, took) = (Some((exit, Moment::now())), clock.elapsed());
            let excused = !failed && self.is_excused(index, exit).await?;
            let mut progress = progress.lock();
            progress.steps[index] = Some(StepRecord { end, excused, ..record });
            progress.spent += if step.always { Duration::ZERO } else { took };
        }
        Ok(())
    }

    /// What stands before a step's output in the log. The same after a restart.
    fn heading(&self, index: usize) -> String {
        let (Driver { order, progress, .. }, step) = (self.driver, &self.steps[index]);
        let progress = progress.lock();
        let share = progress.share.as_ref().map(Share::heading).unwrap_or_default();
        if order.job.is_none() {
            return share;
        }
        let before = match (index, progress.faults.last()) {
            (0, None) => share,
            (0, Some(fault)) => format!("\n--- starting over on a fresh bench: {fault:.500}\n{share}"),
            _ => "\n".into(),
        };
        let bench = order.bench_name(step.bench).map(|name| format!(" on {name}")).unwrap_or_default();
        format!("{before}--- step {} of {}{bench}: {}\n", index + 1, self.steps.len(), step.title())
    }

    async fn log(&self) -> Result<Log> {
        let from = self.driver.progress.lock().logged;
        self.driver.runs.folders.open_log(self.run.id, from).await
    }

    async fn begin(&self, index: usize) -> Result<StepRecord> {
        let Driver { runs, order, progress, .. } = self.driver;
        let (logged, heading) = (self.log().await?.length, self.heading(index));
        // Once this step is recorded, nobody attaches to the one before it.
        runs.folders.ship_log(self.run.id).await?;
        let mut next = progress.lock().clone();
        let record = StepRecord {
            started_at: Moment::now(),
            allowed: self.steps[index].allowed(order.timeout.0.saturating_sub(next.spent)),
            output: logged + if heading.is_empty() { 0 } else { (HEADER + heading.len()) as u64 },
            end: None,
            excused: false,
        };
        next.steps.push(Some(record));
        next.logged = logged;
        next.stamps = self.stamps_before(index).await?;
        let (store, main) = (&runs.pool.store, self.benches[&self.run.slot]);
        let mut tx = store.begin().await?;
        let on = (main.bench, main.snapshot);
        let run = store.advance_run(&mut tx, self.run.id, on, &serde_json::to_string(&next)?).await?;
        let started = match run.parent {
            _ if index > 0 || self.run.started_at.is_some() => None,
            Some(whole) => store.start_sharded_run(&mut tx, whole, on).await?,
            None => Some(run),
        };
        if let Some(run) = started.filter(|run| run.job.is_some()) {
            runs.announce(&mut tx, &run).await?;
        }
        tx.commit().await?;
        *progress.lock() = next;
        Ok(record)
    }

    fn say(&self, log: &mut Log, text: &str) -> Result<()> {
        log.append(Kind::Stderr, text.as_bytes())?;
        self.driver.live.over.send_modify(|_| ());
        Ok(())
    }

    async fn execute(&self, index: usize, record: StepRecord) -> Result<Exit> {
        let (step, mut log) = (&self.steps[index], self.log().await?);
        if log.length < record.output {
            self.say(&mut log, &self.heading(index))?;
        }
        if matches!(step.action, JobAction::Reboot) {
            let rebooted = timeout(record.allowed, self.reboot(step.bench, &mut log)).await;
            return rebooted.unwrap_or(Ok(Exit { status: TIMED_OUT, timed_out: true }));
        }
        // Or a bench that has rebooted under the step would run it a second time.
        let started = AtomicBool::new(log.length > record.output);
        loop {
            // The agent keeps the time, but a guest's word is not enough.
            let left = (record.started_at + record.allowed).since(Moment::now()) + PATIENCE;
            let follow = self.on_bench(step.bench, |guest| self.follow(guest, index, record, &started));
            let followed = tokio::select! {
                followed = timeout(left, follow) => followed,
                failure = log.shipper() => return Err(failure),
            };
            if followed.is_ok() || !log.was_held_up() {
                return followed.context("the bench did not end the command at its time-out")?;
            }
            // It may be we who are late.
            self.driver.runs.folders.ship_log(self.run.id).await?;
        }
    }

    /// Fails as a step if the bench comes back, but not ready.
    async fn reboot(&self, slot: usize, log: &mut Log) -> Result<Exit> {
        let (pool, bench) = (&self.driver.runs.pool, self.benches[&slot].bench);
        let token = token_of(self.driver.order.job.as_ref().context("only a job reboots")?);
        let lease = pool.change(&token, &bench.to_string(), Change::Reboot).await?;
        pool.await_running(bench).await?;
        match &pool.lease_by_id(lease.id).await?.slots[slot].note {
            Some(note) => self.say(log, &format!("{note:.2000}\n")).map(|()| Exit { status: 1, timed_out: false }),
            None => Ok(PASS),
        }
    }

    /// `None` if the command of a `benchyard run` is known to have started.
    async fn spec(&self, guest: &Guest, index: usize, allowed: Duration) -> Result<Option<Spec>> {
        let (Driver { runs, order, .. }, step) = (self.driver, &self.steps[index]);
        let Some((job, cause)) = order.job.as_ref().zip(self.cause.as_ref()) else {
            return runs.folders.spec(self.driver.whole_id());
        };
        let mut spec = match &step.action {
            JobAction::Run(script) => Spec {
                argv: ["sh", "-e", "-c", script].map(str::to_owned).into(),
                env: self.secrets.clone(),
                ..Spec::default()
            },
            JobAction::Install(names) => runs.packages.install(guest, job, cause, names).await?,
            JobAction::Reboot => return Ok(None),
        };
        let written = job.env.clone().into_iter().chain(step.env.clone());
        let facts = cause.env().into_iter().chain(variables("MATRIX", &order.cell));
        spec.env = written.chain(facts).chain([("BENCHYARD_JOB".into(), job.name.clone())]).chain(spec.env).collect();
        spec.mask.extend(self.secrets.values().cloned());
        Ok(Some(Spec { cwd: Some(WORK.into()), timeout: Some(allowed), ..spec }))
    }

    /// Starts the step's process unless it was started before, and logs it to its end.
    async fn follow(&self, guest: Guest, index: usize, record: StepRecord, started: &AtomicBool) -> Result<Exit> {
        let (Driver { runs, live, .. }, id, mut log) = (self.driver, self.run.id, self.log().await?);
        if let Some(exit) = log.exit {
            return Ok(exit);
        }
        let mut spec = match started.load(Ordering::Relaxed) {
            true => None,
            false => self.spec(&guest, index, record.allowed).await?,
        };
        if let Some(spec) = &mut spec {
            spec.env.entry("BENCHYARD_RUN".into()).or_insert(self.driver.whole_id().to_string());
            let share = self.driver.progress.lock().share.clone();
            if let (Some(share), JobAction::Run(_)) = (share, &self.steps[index].action) {
                share.hand_to(&guest, spec).await?;
            }
        }
        let mut process = guest.attach(&process_id(id, index), spec, log.length - record.output).await?;
        started.store(true, Ordering::Relaxed);
        runs.folders.started(id)?;
        // What earlier attachments had saved up would add up to a full spool.
        process.acknowledge_now(log.safe().await?.saturating_sub(record.output)).await?;
        let limit = runs.pool.settings.runs.max_log;
        loop {
            match process.next().await? {
                Event::Output(frame) => {
                    ensure!(
                        log.length + frame.encoded_len() <= limit.0,
                        Refusal::TooLarge(format!(
                            "the command's output is over this server's limit of {limit} (`runs.max_log`)"
                        ))
                    );
                    log.append(frame.kind, &frame.payload)?;
                }
                Event::Exit(exit) => return log.append(Kind::Exit, &serde_json::to_vec(&exit)?).map(|()| exit),
            }
            live.over.send_modify(|_| ());
            process.acknowledge(log.safe().await?.saturating_sub(record.output)).await?;
        }
    }
}
