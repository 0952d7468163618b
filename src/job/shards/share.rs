//! How a shard learns its files, and its commands get them. The first shard that has the working
//! folder stores the split, and every shard goes by what is stored.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use benchyard_agent::protocol::{Access, Spec};
use serde::{Deserialize, Serialize};

use super::split::{Selection, Timed, split};
use crate::guest::Guest;
use crate::job::WORK;
use crate::job::attempt::Attempt;
use crate::pool::Refusal;

const PLACEHOLDER: &str = "{files}";
/// Outside the working folder, where it would be among the artifacts.
const LIST: &str = "/tmp/benchyard-shard-files";
const MAX_HEADING: usize = 2000;

/// One shard's part of the split.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// From 1.
    number: usize,
    count: usize,
    /// With the time that each is expected to take.
    pub files: Vec<Timed>,
}

pub fn check_placeholder(command: &[String]) -> Result<(), String> {
    match command.iter().filter(|word| word.contains(PLACEHOLDER)).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        [word] if word == PLACEHOLDER && command[0] != PLACEHOLDER => Ok(()),
        _ => {
            Err(format!("`{PLACEHOLDER}` stands once, as an argument of its own; in a shell's script, write `\"$@\"`"))
        }
    }
}

/// Whether these words end in `sh -c SCRIPT`, which takes the next for its name and not as an argument.
fn ends_in_script(words: &[String]) -> bool {
    let [before @ .., flag, _] = words else { return false };
    let program = before.iter().rfind(|word| !word.starts_with('-') && *word != "pipefail");
    let name = program.and_then(|program| program.rsplit('/').next());
    let takes_script = flag.starts_with('-') && !flag.starts_with("--") && flag.contains('c');
    takes_script && matches!(name, Some("sh" | "ash" | "bash" | "dash" | "ksh" | "zsh"))
}

fn insert_files(command: &mut Vec<String>, files: &[String]) {
    let place =
        command.iter().position(|word| word == PLACEHOLDER).map_or(command.len()..command.len(), |at| at..at + 1);
    let name = ends_in_script(&command[..place.start]).then(|| "sh".to_owned());
    command.splice(place, name.into_iter().chain(files.iter().cloned()));
}

impl Share {
    /// None can be taken for an option, or for a file of options.
    fn paths(&self) -> Vec<String> {
        let path = |(file, _): &Timed| if file.starts_with(['-', '@']) { format!("./{file}") } else { file.clone() };
        self.files.iter().map(path).collect()
    }

    pub fn heading(&self) -> String {
        let quoted: Vec<_> = self.files.iter().map(|(file, _)| shlex::try_quote(file).unwrap_or_default()).collect();
        let (gap, files) = (if self.number > 1 { "\n" } else { "" }, quoted.join(" "));
        let more = if files.chars().count() > MAX_HEADING { " ..." } else { "" };
        format!("{gap}--- shard {} of {}: {files:.MAX_HEADING$}{more}\n", self.number, self.count)
    }

    pub async fn hand_to(&self, guest: &Guest, spec: &mut Spec) -> Result<()> {
        let paths = self.paths();
        guest.put_file(LIST, (paths.join("\n") + "\n").as_bytes(), Access::default()).await?;
        insert_files(&mut spec.argv, &paths);
        spec.env.extend([
            ("BENCHYARD_SHARD".into(), self.number.to_string()),
            ("BENCHYARD_SHARDS".into(), self.count.to_string()),
            ("BENCHYARD_SHARD_FILES".into(), LIST.into()),
        ]);
        Ok(())
    }
}

impl Attempt<'_> {
    /// `None` unless this is a shard.
    pub(in crate::job) async fn share(&self) -> Result<Option<Share>> {
        let (runs, order, whole) = (self.driver.runs, &self.driver.order, self.driver.whole_id());
        let Some((sharding, index)) = order.sharding.as_ref().zip(order.shard) else { return Ok(None) };
        let (store, selection) = (&runs.pool.store, &Selection::of(&sharding.test_files));
        let slot = self.benches.keys().copied().rfind(|&slot| self.runs_on(slot)).unwrap_or(self.run.slot);
        let list = |guest: Guest| async move { Ok(guest.list(WORK, &selection.globs).await?) };
        let listed = self.on_bench(slot, list).await.context("cannot list the test files")?;
        let files = selection.choose(listed).map_err(Refusal::Invalid)?;
        if store.needed_shards(whole).await?.is_none() {
            let shares = split(&files, &store.file_durations(&sharding.scope).await?, sharding.count as usize);
            store.offer_split(whole, shares.len(), &serde_json::to_string(&shares)?).await?;
            runs.changes.fire(&whole);
        }
        let shares: Vec<Vec<Timed>> = serde_json::from_str(&store.split(whole).await?.context("the run is over")?)?;
        let dealt: BTreeSet<_> = shares.iter().flatten().map(|(file, _)| file).collect();
        if let Some(file) = dealt.symmetric_difference(&files.iter().collect()).next() {
            bail!(Refusal::Invalid(format!(
                "only some of the shards' benches have the test file `{file}`; bring all with the upload or the checkout"
            )));
        }
        Ok(Some(Share {
            number: index + 1,
            count: shares.len(),
            files: shares.get(index).cloned().unwrap_or_default(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_gets_every_file_as_an_argument() {
        let share = Share { number: 1, count: 1, files: vec![("-a".into(), 1), ("b c".into(), 1)] };
        let words = |line: &str| shlex::split(line).unwrap();
        for (command, expected) in [
            ("pytest -c ini", "pytest -c ini ./-a 'b c'"),
            ("jest {files} --ci", "jest ./-a 'b c' --ci"),
            ("sh -e -c script", "sh -e -c script sh ./-a 'b c'"),
            ("env /bin/bash -o pipefail -ec script {files}", "env /bin/bash -o pipefail -ec script sh ./-a 'b c'"),
            ("sh -c script name", "sh -c script name ./-a 'b c'"),
            ("sh run-tests -c ini", "sh run-tests -c ini ./-a 'b c'"),
        ] {
            let mut command = words(command);
            check_placeholder(&command).unwrap();
            insert_files(&mut command, &share.paths());
            assert_eq!(command, words(expected));
        }
        for command in ["sh -c 'pytest {files}'", "diff {files} {files}", "{files}"] {
            assert!(check_placeholder(&words(command)).is_err(), "{command}");
        }
    }
}
