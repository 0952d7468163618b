//! The `package` step, for apt, dnf and apk.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use benchyard_agent::protocol::Spec;

use super::Outcome;
use super::command::Shell;
use super::step::plain_name;
use crate::guest::Guest;

pub async fn install(shell: &Shell<'_>, packages: Vec<String>, refreshed: &AtomicBool) -> Result<Outcome> {
    let packages = packages.into_iter().map(plain_name).collect::<Result<Vec<_>>>()?;
    let index = if refreshed.load(Ordering::Relaxed) { "fresh" } else { "stale" };
    let arguments: Vec<_> = [index].into_iter().chain(packages.iter().map(String::as_str)).collect();
    let outcome = shell.converge(include_str!("package.sh"), &arguments).await?;
    refreshed.fetch_or(outcome == Outcome::Changed, Ordering::Relaxed);
    Ok(outcome)
}

/// The same as one process, for a job that watches no repository.
pub fn package_process(packages: &[String]) -> Spec {
    let command = ["sh", "-ec", concat!("unchanged() { exit; }\n", include_str!("package.sh")), "install", "stale"];
    Spec { argv: command.map(String::from).into_iter().chain(packages.iter().cloned()).collect(), ..Spec::default() }
}

pub async fn installed(guest: &Guest) -> Result<String> {
    let list = r#"if [ -s /var/lib/dpkg/status ]; then dpkg-query --show --showformat='${db:Status-Status} ${binary:Package}=${Version}\n' | sed -n 's/^installed //p'
        elif command -v apk >/dev/null; then apk info -v | sort
        elif command -v rpm >/dev/null; then rpm --query --all --queryformat '%{NAME}=%{EVR}\n' | sort
        fi"#;
    let ran = Shell::plain(guest, Some(Duration::from_secs(120))).run(list, &[]).await?;
    Ok(crate::progress::plain(&String::from_utf8_lossy(&ran.stdout)))
}
