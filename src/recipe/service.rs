//! The `service` and `restart` steps. A service is systemd's, or else the agent supervises it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use benchyard_agent::protocol::{Access, Io, Spec};

use super::Outcome;
use super::command::Shell;
use super::unit::{self, Unit};
use crate::lab::service_name;
use crate::progress::{Progress, Tail};

/// A service that has run for this long has started.
const STEADY: Duration = Duration::from_millis(500);

pub struct Service<'a> {
    pub name: String,
    pub command: Option<String>,
    pub systemd: bool,
    pub shell: Shell<'a>,
}

/// Arguments: ensure|resume|restart|stop UNIT
const SYSTEMD: &str = r#"
verb=$1 unit=$2
state=$(systemctl show --property=ActiveState,UnitFileState,NeedDaemonReload,LoadState "$unit")
is() { case $state in *"$1"*) ;; *) false ;; esac; }
act() {
    systemctl "$@" "$unit" || { journalctl --no-pager --output=cat --lines=20 --unit="$unit" >&2; exit 1; }
}
if is NeedDaemonReload=yes; then systemctl daemon-reload; fi
case $verb in
ensure)
    is ActiveState=active && ! is UnitFileState=disabled && unchanged
    if is UnitFileState=disabled; then act enable --quiet; fi
    act start ;;
resume)
    is ActiveState=active && unchanged
    is UnitFileState=enabled || is UnitFileState=static || unchanged
    act start ;;
restart)
    # Or several restarts in a row would trip the start limit.
    systemctl reset-failed "$unit" 2>/dev/null || true
    act restart ;;
stop)
    is ActiveState=inactive && unchanged
    act stop ;;
esac
"#;

impl Service<'_> {
    pub fn is_systemds(&self) -> bool {
        self.systemd && self.command.is_none()
    }

    fn process(&self) -> String {
        format!("service:{}", service_name(&self.name))
    }

    /// A supervised service's log. It also marks that the service was started, for [`Self::resume`].
    fn log(&self) -> String {
        format!("/var/log/benchyard/{}.log", service_name(&self.name).replace('/', "-"))
    }

    async fn systemctl(&self, verb: &str) -> Result<Outcome> {
        self.shell.as_root().converge(SYSTEMD, &[verb, &self.name]).await
    }

    pub async fn ensure(&self) -> Result<Outcome> {
        if self.is_systemds() {
            return self.systemctl("ensure").await;
        }
        if self.shell.guest.status(&self.process()).await?.is_some() {
            return Ok(Outcome::Unchanged);
        }
        self.supervise().await
    }

    /// Starts what ran when the snapshot was made; a guard may have left the step out.
    pub async fn resume(&self) -> Result<Outcome> {
        match self.is_systemds() {
            true => self.systemctl("resume").await,
            false if self.shell.guest.exists(&self.log()).await? => self.ensure().await,
            false => Ok(Outcome::Skipped),
        }
    }

    pub async fn restart(&self) -> Result<Outcome> {
        if self.is_systemds() { self.systemctl("restart").await } else { self.supervise().await }
    }

    pub async fn stop(&self) -> Result<()> {
        if self.is_systemds() {
            return self.systemctl("stop").await.map(drop);
        }
        // Otherwise a daemon's file may name any process.
        let was_started = self.shell.guest.status(&self.process()).await?.is_some();
        self.shell.guest.stop(&self.process()).await?;
        if was_started
            && self.command.is_none()
            && let Some(stop) = self.unit().await?.stop
        {
            self.shell.as_root().succeed(&stop, &[]).await?;
        }
        Ok(())
    }

    /// Fails for a supervised service that keeps ending. systemd's own have answered for themselves.
    pub async fn confirm(&self) -> Result<()> {
        let started = Instant::now();
        while let Some(status) = self.shell.guest.status(&self.process()).await? {
            if status.up_for.is_some_and(|up_for| up_for >= STEADY) {
                break;
            }
            ensure!(started.elapsed() < 20 * STEADY, "it keeps ending; {}", self.last_words().await?);
            tokio::time::sleep(STEADY / 5).await;
        }
        Ok(())
    }

    pub async fn last_words(&self) -> Result<String> {
        let (script, argument) = match self.is_systemds() {
            true => (r#"journalctl --no-pager --quiet --output=cat --lines=8 --unit="$1""#, self.name.clone()),
            false => (r#"tail -n 8 "$1""#, self.log()),
        };
        let quiet = Shell { log: Progress::default(), ..self.shell.as_root() };
        let log = quiet.run(script, &[&argument]).await?.stdout;
        Ok(if log.is_empty() {
            format!("service {} has logged nothing", self.name)
        } else {
            format!("the log of service {} ends with:{}", self.name, Tail::of(&log))
        })
    }

    async fn supervise(&self) -> Result<Outcome> {
        self.stop().await?;
        let spec = match &self.command {
            Some(command) => self.shell.spec_for(command, &[]),
            None => self.start_unit().await?,
        };
        self.shell
            .guest
            .start(&self.process(), Spec { io: Io::Supervised { log: self.log() }, timeout: None, ..spec })
            .await?;
        Ok(Outcome::Changed)
    }

    async fn unit(&self) -> Result<Unit> {
        for path in unit::paths(&self.name) {
            if let Some(text) = self.shell.guest.read_text(&path).await? {
                return Unit::parse(&self.name, &text);
            }
        }
        bail!("no init system runs here and there is no unit {}; give the step a `command`", self.name)
    }

    /// Does what systemd would do at a unit's start, and returns what must then keep running.
    async fn start_unit(&self) -> Result<Spec> {
        let (guest, unit) = (self.shell.guest, self.unit().await?);
        for folder in &unit.folders {
            guest.put_directory(folder, Access { owner: unit.user.clone(), ..Access::default() }).await?;
        }
        let mut shell = self.shell.as_root();
        (shell.spec.user, shell.spec.cwd) = (unit.user.clone(), unit.cwd.clone());
        shell.spec.env.extend(unit.env.clone());
        shell.succeed(&unit.start, &[]).await?;
        Ok(shell.spec_for(&unit.keep, &[]))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn resuming_starts_only_what_is_stopped_and_not_disabled() {
        let stubs = r#"unchanged() { exit 0; }
            systemctl() { if [ "$1" = show ]; then echo "$STATE"; else printf %s "$1"; fi; }"#;
        for (active, file, expected) in [
            ("active", "enabled", ""),
            ("active", "static", ""),
            ("inactive", "disabled", ""),
            ("inactive", "enabled", "start"),
            ("inactive", "static", "start"),
        ] {
            let mut shell = std::process::Command::new("sh");
            shell.args(["-ec", &format!("{stubs}{}", super::SYSTEMD), "sh", "resume", "a"]);
            let output = shell.env("STATE", format!("ActiveState={active}\nUnitFileState={file}")).output().unwrap();
            assert!(output.status.success() && output.stdout == expected.as_bytes(), "{active} {file}: {output:?}");
        }
    }
}
