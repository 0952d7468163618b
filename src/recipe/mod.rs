//! Applies a role's steps through a [`Guest`]. Every step looks before it acts, and says whether
//! it changed anything.

mod ansible;
mod command;
mod package;
mod service;
mod step;
mod unit;
mod user;
mod volatile;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::Instant;

use crate::guest::Guest;
use crate::lab::{Action, Facts, LabLine, Role, Scope, Step};
use crate::progress::{Progress, StepOutcome};
use crate::provider::MachineKind;
use crate::settings::Settings;
use crate::units::Span;
use command::Shell;
pub use package::{installed, package_process};
use service::Service;
pub use volatile::Volatile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Changed,
    Unchanged,
    Skipped,
}

impl Outcome {
    fn changed_if(changed: bool) -> Outcome {
        if changed { Outcome::Changed } else { Outcome::Unchanged }
    }
}

/// Where [`Applier::build`] has left off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    End,
    /// For the caller to reboot and go on.
    Reboot,
    /// At the end of a recipe, as the caller asked.
    Pause,
}

/// One role being applied to one bench.
pub struct Applier<'a> {
    guest: &'a Guest,
    role: &'a Role,
    settings: &'a Settings,
    progress: &'a Progress,
    facts: Facts,
    scope: Scope,
    systemd: bool,
    /// Whether the package index was fetched by an earlier step.
    refreshed: std::sync::atomic::AtomicBool,
}

fn steps(role: &Role) -> impl DoubleEndedIterator<Item = &Step> {
    role.recipes.iter().flat_map(|recipe| &recipe.steps)
}

fn restarts_on_clone(step: &Step) -> bool {
    matches!(step.action, Action::Service { restart_on_clone: true, .. }) && !step.each_bench
}

fn is_frozen_service(step: &Step) -> bool {
    matches!(step.action, Action::Service { .. }) && !step.each_bench
}

/// Whether a bench resumed from memory has anything left to do once it has its identity.
pub fn has_work_after_resume(role: &Role) -> bool {
    role.ready.is_some() || steps(role).any(|step| step.each_bench || restarts_on_clone(step))
}

/// Waits until the init system has finished booting, so that no step races with it.
pub async fn settle(guest: &Guest) -> Result<()> {
    if guest.facts().await?.systemd {
        let wait =
            "until case $(systemctl is-system-running --wait 2>/dev/null) in running | degraded) ;; *) false ;; esac
            do sleep 0.05; done";
        Shell::plain(guest, None).succeed(wait, &[]).await?;
    }
    Ok(())
}

impl<'a> Applier<'a> {
    pub async fn new(
        guest: &'a Guest,
        role: &'a Role,
        kind: MachineKind,
        settings: &'a Settings,
        progress: &'a Progress,
    ) -> Result<Applier<'a>> {
        let found = guest.facts().await?;
        let release = |key: &str| {
            let value = found.os_release.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='))?;
            Some(value.trim_matches(['"', '\'']).to_owned())
        };
        let facts = Facts {
            os: release("ID").unwrap_or_else(|| "linux".into()),
            os_version: release("VERSION_ID").unwrap_or_default(),
            arch: found.arch,
            kernel: found.kernel,
            hostname: found.hostname,
            cpus: role.size.cpus,
            memory: role.size.memory,
            machine: kind.word().into(),
            init: if found.systemd { "systemd" } else { "none" }.into(),
        };
        Ok(Applier {
            guest,
            role,
            settings,
            progress,
            scope: Scope::new(role, &facts),
            facts,
            systemd: found.systemd,
            refreshed: false.into(),
        })
    }

    /// All but the host name, as the steps see them.
    pub fn lasting_facts(&self) -> String {
        let Facts { os, os_version, arch, kernel, init, .. } = &self.facts;
        format!("{os} {os_version} {arch} {kernel} init={init}")
    }

    /// The steps that a snapshot holds, but for the first `done`. Returns how many are done then.
    /// `pauses` is asked with that number after each recipe that has steps after it.
    pub async fn build(&self, done: usize, pauses: impl Fn(usize) -> bool) -> Result<(usize, Halt)> {
        let (started, all) = (Instant::now(), steps(self.role).filter(|step| !step.each_bench).count());
        let (count, halt) = self.apply(|step| !step.each_bench, done, |done| done < all && pauses(done)).await?;
        self.progress.end_step(StepOutcome::Changed);
        let plural = if count == 1 { "" } else { "s" };
        self.progress.log(format_args!("applied {count} step{plural} in {:.3}s", started.elapsed().as_secs_f64()));
        if halt != Halt::End {
            return Ok((done + count, halt));
        }
        // Only now, because a service may need what a later step sets up.
        for (step, service) in self.services(is_frozen_service)? {
            service
                .confirm()
                .await
                .with_context(|| format!("step `service {}` at {} failed", service.name, step.place))?;
        }
        Ok((all, halt))
    }

    /// The chosen steps' services that apply to this bench.
    fn services(&self, chosen: impl Fn(&Step) -> bool) -> Result<Vec<(&'a Step, Service<'a>)>> {
        self.services_of(steps(self.role).filter(|step| chosen(step)))
    }

    fn services_of(&self, steps: impl Iterator<Item = &'a Step>) -> Result<Vec<(&'a Step, Service<'a>)>> {
        let with_service = |step| Ok(self.service_of(step)?.map(|service| (step, service)));
        steps.map(with_service).filter_map(Result::transpose).collect()
    }

    /// Those of the first `done` steps that a snapshot holds.
    fn first_services(&self, done: usize) -> Result<Vec<(&'a Step, Service<'a>)>> {
        self.services_of(steps(self.role).filter(|step| !step.each_bench).take(done))
    }

    /// For a snapshot that will keep only files: they are whole once no service writes to them.
    pub async fn stop_services(&self, done: usize) -> Result<()> {
        for (_, service) in self.first_services(done)?.iter().rev() {
            service.stop().await.with_context(|| format!("cannot stop service {}", service.name))?;
        }
        Ok(())
    }

    /// For a machine that starts from the files of `done` steps.
    pub async fn start_services(&self, done: usize) -> Result<()> {
        for (step, service) in self.first_services(done)? {
            self.reported(step, &format!("start {}", service.name), service.resume()).await?;
        }
        Ok(())
    }

    /// After a reboot, when the agent has forgotten what it supervised.
    pub async fn resume_services(&self) -> Result<()> {
        for (step, service) in self.services(|_| true)?.iter().filter(|(_, service)| !service.is_systemds()) {
            self.reported(step, &format!("start {}", service.name), service.resume()).await?;
        }
        Ok(())
    }

    /// Asks the guest to shut down in good order. The connection may end before the answer.
    pub async fn power_off(&self, kind: MachineKind) -> Result<()> {
        for (_, service) in self.services(|_| true)?.iter().rev().filter(|(_, service)| !service.is_systemds()) {
            service.stop().await?;
        }
        let script = match kind {
            _ if self.systemd => "systemctl --no-block poweroff",
            MachineKind::Vm => "sync; poweroff",
            MachineKind::Container => "kill 1",
        };
        match Shell::plain(self.guest, None).succeed(script, &[]).await {
            Err(error) if !matches!(error.downcast_ref(), Some(crate::guest::Error::Lost)) => Err(error),
            _ => Ok(()),
        }
    }

    /// What every bench does once it has its identity, until it is ready.
    pub async fn finish_clone(&self) -> Result<()> {
        for (step, service) in self.services(restarts_on_clone)? {
            self.reported(step, &format!("restart {}", service.name), service.restart()).await?;
        }
        self.apply(|step| step.each_bench, 0, |_| false).await?;
        self.await_ready(self.role.ready_timeout).await
    }

    /// Repeats the role's `ready` command until it passes.
    pub async fn await_ready(&self, patience: Duration) -> Result<()> {
        let Some(ready) = &self.role.ready else { return Ok(()) };
        let command = self.scope.render(ready)?;
        self.progress.doing(format_args!("waiting until `{command}` passes"));
        self.progress.begin_step(format_args!("ready {command}"), Some(LabLine::from(&ready.place).to_string()));
        let (started, mut pause) = (Instant::now(), Duration::from_millis(20));
        loop {
            let left = patience.saturating_sub(started.elapsed());
            let ran = Shell::plain(self.guest, Some(left.max(Duration::from_secs(5)))).run(&command, &[]).await?;
            if ran.passed() {
                self.progress.end_step(StepOutcome::Unchanged);
                self.progress.log(format_args!("{:9} {:7.3}s  {command}", "ready", started.elapsed().as_secs_f64()));
                return Ok(());
            }
            if started.elapsed() + pause >= patience {
                let mut error =
                    format!("`{command}` ({}) did not pass within {}: {}", ready.place, Span(patience), ran.failure());
                for (_, service) in self.services(|_| true)? {
                    error += &format!("\n{}", service.last_words().await?);
                }
                bail!(error);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// The installed packages, a line each.
    pub async fn packages(&self) -> Result<String> {
        package::installed(self.guest).await
    }

    /// Returns how many of the chosen steps it took.
    async fn apply(
        &self,
        chosen: impl Fn(&Step) -> bool,
        skipped: usize,
        pauses: impl Fn(usize) -> bool,
    ) -> Result<(usize, Halt)> {
        let (mut count, mut skips) = (0, 0..skipped);
        for recipe in &self.role.recipes {
            let mut restarts = Vec::<(&Step, String)>::new();
            for step in recipe.steps.iter().filter(|step| chosen(step) && skips.next().is_none()) {
                count += 1;
                if self.reported(step, &self.title(step), self.attempts(step)).await? == Outcome::Changed {
                    if matches!(step.action, Action::Reboot) {
                        return Ok((count, Halt::Reboot));
                    }
                    for name in &step.restart {
                        let name = self.scope.render(name)?;
                        if restarts.iter().all(|(_, queued)| *queued != name) {
                            restarts.push((step, name));
                        }
                    }
                }
            }
            for (step, name) in restarts {
                self.reported(step, &format!("restart {name}"), self.restart(step, &name)).await?;
            }
            if skips.is_empty() && pauses(skipped + count) {
                return Ok((count, Halt::Pause));
            }
        }
        Ok((count, Halt::End))
    }

    async fn reported(&self, step: &Step, title: &str, work: impl Future<Output = Result<Outcome>>) -> Result<Outcome> {
        self.progress.doing(format_args!("{title} ({})", step.place));
        self.progress.begin_step(title, Some(LabLine::from(&step.place).to_string()));
        let started = Instant::now();
        let outcome = work.await;
        let ending = match &outcome {
            Ok(Outcome::Changed) => StepOutcome::Changed,
            Ok(Outcome::Unchanged) => StepOutcome::Unchanged,
            Ok(Outcome::Skipped) => StepOutcome::Skipped,
            Err(error) => {
                // Further lines repeat its output.
                self.progress.fail(format!("{error:#}").lines().next().unwrap_or_default());
                StepOutcome::Failed
            }
        };
        self.progress.end_step(ending);
        let word = ending.word();
        self.progress.log(format_args!("{word:9} {:7.3}s  {title} ({})", started.elapsed().as_secs_f64(), step.place));
        outcome.with_context(|| format!("step `{title}` at {} failed", step.place))
    }
}
