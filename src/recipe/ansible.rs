//! The `ansible` step. A playbook can run any code where Ansible runs, so that is on the bench.
//!
//! Ansible exits with 0 when no host matches, so the outcome comes from a callback's report.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::mask::Mask;
use benchyard_agent::protocol::Access;
use serde::Deserialize;
use serde_json::{Value, json};

use super::command::Shell;
use super::{Outcome, package};
use crate::lab::{self, Playbook};
use crate::progress::{Progress, Tail, plain};

/// Always the same, so that a file that holds `playbook_dir` doesn't change with every run.
const FOLDER: &str = "/var/tmp/benchyard-playbook";
const SCRIPT: &str = include_str!("ansible.sh");

pub struct Run<'a> {
    pub shell: Shell<'a>,
    pub playbook: &'a Playbook,
    pub variables: Value,
    pub groups: Vec<String>,
}

#[derive(Deserialize)]
struct Report {
    changed: bool,
    plays: Vec<Play>,
    /// The last one that wasn't ignored.
    failure: Option<Failure>,
}

#[derive(Deserialize)]
struct Play {
    hosts: String,
    matched: bool,
}

#[derive(Deserialize)]
struct Failure {
    task: String,
    place: String,
    output: String,
}

impl Run<'_> {
    pub async fn apply(mut self, refreshed: &AtomicBool) -> Result<Outcome> {
        // Ansible prints values as JSON.
        let escaped = self.shell.spec.mask.iter().flat_map(|secret| secret.lines()).map(|line| {
            let quoted = Value::from(line).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        });
        self.shell.spec.mask.extend(escaped.collect::<Vec<_>>());
        let root = self.shell.as_root();
        let missing = !self.shell.holds("command -v ansible-playbook >/dev/null").await?;
        if missing {
            let installed = package::install(&root, vec!["ansible-core".into()], refreshed).await;
            installed.context("the bench has no ansible-playbook, and ansible-core could not be installed")?;
        }
        let changed = self.upload_and_play().await;
        // Also after a failure: the variables may hold secrets.
        let removed = root.succeed("rm -rf \"$1\"", &[FOLDER]).await;
        let changed = changed?;
        removed.context("cannot remove the playbook's files from the bench")?;
        Ok(Outcome::changed_if(changed || missing))
    }

    async fn upload_and_play(&self) -> Result<bool> {
        let (shell, root) = (&self.shell, self.shell.as_root());
        root.succeed(r#"rm -rf "$1"; mkdir -p "${1%/*}"; mkdir "$1"; mkdir -m 700 "$1/private""#, &[FOLDER]).await?;
        shell.guest.in_time(shell.guest.unpack(&format!("{FOLDER}/files"), None, &self.playbook.tree.tar[..])).await?;
        self.put("private/benchyard.py", include_str!("ansible_report.py")).await?;
        self.put("private/vars.json", &as_text(&self.variables).to_string()).await?;
        self.put_inventory(self.groups.iter().map(String::as_str)).await?;
        if let Some(user) = &shell.spec.user {
            root.succeed(r#"chown -hR -- "$2" "$1""#, &[FOLDER, user]).await?;
        }
        if self.groups.is_empty() {
            // Only Ansible knows the plays behind imports and templates.
            let quiet = Shell { log: Progress::default(), ..shell.clone() };
            let listed = quiet.succeed(SCRIPT, &[FOLDER, &self.playbook.path, "--list-hosts"]).await?;
            self.put_inventory(named_groups(&String::from_utf8_lossy(&listed.stdout))).await?;
        }

        let ran = shell.run(SCRIPT, &[FOLDER, &self.playbook.path]).await?;
        let report = shell.guest.read_text(&format!("{FOLDER}/private/report.json")).await.ok().flatten();
        let report = report.and_then(|text| serde_json::from_str::<Report>(&text).ok());
        if !ran.passed() {
            let Some(Failure { task, place, output }) = report.and_then(|report| report.failure) else {
                bail!(ran.failure());
            };
            // Masked before it is cut, which might leave half of a secret.
            let output = Tail::of(Mask::text(&shell.spec.mask, &output).as_bytes());
            let place = place.strip_prefix(&format!("{FOLDER}/files/")).unwrap_or(&place);
            bail!("task `{:.200}` ({:.200}) failed{output}", plain(&task), plain(place));
        }
        let Report { changed, plays, .. } =
            report.context("ansible-playbook left no report of what it did; see the build's log")?;
        let unmatched: Vec<_> = plays.iter().filter(|play| !play.matched).map(|play| &*play.hosts).collect();
        // `groups` picks among the plays; without it, all are meant.
        ensure!(
            unmatched.len() < plays.len() && (unmatched.is_empty() || !self.groups.is_empty()),
            "the bench is not among `hosts: {:.200}`; name its groups in the step's `groups`",
            plain(&unmatched.join("`, `hosts: "))
        );
        Ok(changed)
    }

    async fn put(&self, path: &str, text: &str) -> Result<()> {
        self.shell.guest.put_file(&format!("{FOLDER}/{path}"), text.as_bytes(), Access::default()).await?;
        Ok(())
    }

    /// At the folder's top, where Ansible then finds `group_vars` for a playbook in a subfolder too.
    async fn put_inventory(&self, groups: impl IntoIterator<Item = &str>) -> Result<()> {
        let own = |group: &&str| !matches!(*group, "all" | "ungrouped" | "localhost" | "127.0.0.1");
        let member = |group| (group, json!({ "hosts": { "localhost": null } }));
        let children: BTreeMap<_, _> = groups.into_iter().filter(own).map(member).collect();
        let vars =
            json!({ "ansible_connection": "local", "ansible_python_interpreter": "{{ ansible_playbook_python }}" });
        let inventory = json!({ "all": { "hosts": { "localhost": vars }, "children": children } });
        self.put("files/.benchyard-inventory.json", &inventory.to_string()).await
    }
}

/// Keeps Ansible from rendering a value as a template.
fn as_text(value: &Value) -> Value {
    match value {
        Value::String(text) if !lab::is_plain(text) => json!({ "__ansible_unsafe": text }),
        Value::Array(items) => items.iter().map(as_text).collect(),
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), as_text(value))).collect(),
        other => other.clone(),
    }
}

/// The plain names in the `pattern: ['web:&eu', 'db[0]']` lines of `--list-hosts`.
fn named_groups(listing: &str) -> BTreeSet<&str> {
    let lists = listing.lines().filter_map(|line| line.trim().strip_prefix("pattern: [")?.strip_suffix(']'));
    let patterns = lists.flat_map(|list| list.split(['\'', ',', ':', ' ']));
    let names = patterns.filter_map(|pattern| pattern.trim_start_matches('&').split('[').next());
    names.filter(|name| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_bench_joins_what_a_play_names_but_not_what_it_excludes() {
        let listing =
            "  play #1 (a): x\n    pattern: ['web:&eu:!old', 'db[0:1]']\n    pattern: ['app*,~x.+', 'a.example']";
        assert_eq!(Vec::from_iter(super::named_groups(listing)), ["a.example", "db", "eu", "web"]);
    }
}
