//! What a sharded run does itself: it waits for its shards, joins their logs, and merges their endings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use benchyard_agent::frame::Kind;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use super::SPARE;
use crate::job::Summary;
use crate::job::drive::{Driver, Outcome};
use crate::job::log::Log;
use crate::job::progress::{PASS, Progress};
use crate::job::verdict::{Ending, Results};
use crate::results::Report;
use crate::store::{Outage, Run, RunState, is_outage};

/// Nothing announces a change whose commit got through although the database's answer didn't.
const RECHECK: Duration = Duration::from_secs(10);
const MAX_NOTES: usize = 40;

/// What the verdict of the whole run needs of a shard, beside its counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardEnd {
    ending: Ending,
    problem: Option<String>,
    aborted: Option<String>,
    pub files: usize,
}

impl ShardEnd {
    pub fn of(ending: &Ending, results: &Results, progress: &Progress) -> ShardEnd {
        ShardEnd {
            ending: ending.clone(),
            problem: results.problem.clone(),
            aborted: results.report.aborted.clone(),
            files: progress.share.as_ref().map_or(0, |share| share.files.len()),
        }
    }
}

/// The outcome of one run that had all the shards' endings and results, and its reason if that is one
/// shard's. `own` is how the run's wait for them ended.
fn merge(own: Ending, declared: bool, shards: Vec<Summary>) -> (Outcome, Option<String>) {
    let (mut ending, mut blame, mut results) = (own, None, Results { declared, ..Results::default() });
    let mut said = Vec::<(String, Vec<String>)>::new();
    for (number, Summary { reason, notes, tests, shard, findings, .. }) in (1..).zip(shards) {
        let lost =
            || ShardEnd::of(&Ending::Fault("it has no verdict".into()), &Results::default(), &Progress::default());
        let (end, named) = (shard.unwrap_or_else(lost), |text: String| format!("shard {number}: {text}"));
        // A cancellation is the whole run's.
        let reason = reason.filter(|_| !matches!(end.ending, Ending::Cancelled(_) | Ending::Exited(PASS)));
        if end.ending.rank() < ending.rank() {
            (ending, blame) = (end.ending, reason.clone().map(named));
        }
        results.of_shards += tests;
        results.findings.merge(findings);
        // The first problem is told as the whole run's.
        let further = end.problem.clone().filter(|_| results.problem.is_some());
        let notes: Vec<_> = notes.into_iter().filter(|note| Some(note) != end.problem.as_ref()).collect();
        results.problem = results.problem.take().or(end.problem.map(named));
        results.report.merge(Report { tests: Vec::new(), aborted: end.aborted.map(named) });
        for note in reason.into_iter().chain(notes).chain(further) {
            match said.iter_mut().find(|(known, _)| *known == note) {
                Some((_, numbers)) => numbers.push(number.to_string()),
                None => said.push((note, vec![number.to_string()])),
            }
        }
    }
    let worded = said.into_iter().map(|(note, numbers)| {
        format!("shard{} {}: {note}", if numbers.len() == 1 { "" } else { "s" }, numbers.join(", "))
    });
    let notes = worded.filter(|note| Some(note) != blame.as_ref()).take(MAX_NOTES).collect();
    ((ending, results, notes), blame)
}

/// Whether the run can no longer have all its files run.
fn has_dropped_out(shard: &Run) -> bool {
    shard.state == RunState::Cancelled || (shard.state == RunState::Errored && shard.started_at.is_none())
}

impl Driver<'_> {
    /// Returns once all shards are over, and their output is in this run's log.
    pub(in crate::job) async fn oversee(&self) -> Result<()> {
        let shards = self.runs.pool.store.shards(self.run.id).await?;
        shards.iter().filter(|shard| !shard.state.is_final()).for_each(|shard| self.runs.adopt(shard.id));
        let log = self.runs.folders.open_log(self.run.id, 0).await?;
        let shipper = log.shipper();
        tokio::select! {
            done = futures_util::future::try_join(self.watch(), self.join_logs(&shards, log)) => done.map(drop),
            failure = shipper => Err(failure),
        }
    }

    async fn watch(&self) -> Result<()> {
        let mut changes = self.runs.changes.subscribe(self.run.id);
        loop {
            let (needed, spare) = self.runs.needed_and_spare(self.run.id).await?;
            if needed.iter().chain(&spare).all(|shard| shard.state.is_final()) {
                return Ok(());
            }
            spare.iter().filter_map(|shard| self.runs.live(shard.id)).for_each(|live| live.cancel(SPARE));
            if let Some(index) = needed.iter().position(has_dropped_out) {
                let why = Summary::of(&needed[index])?.reason.unwrap_or_default();
                self.cancel_shards(&format!("shard {}: {why}", index + 1)).await?;
            }
            _ = tokio::time::timeout(RECHECK, changes.fired()).await;
        }
    }

    async fn cancel_shards(&self, why: &str) -> Result<()> {
        let marked = self.runs.pool.store.cancel_shards(self.run.id, why).await?;
        marked.into_iter().filter_map(|id| self.runs.live(id)).for_each(|live| live.cancel(why));
        Ok(())
    }

    /// One after the other. That gives the same bytes each time, so after a restart the log's length
    /// says where to go on.
    async fn join_logs(&self, shards: &[Run], mut log: Log) -> Result<()> {
        let (mut joined, limit) = (0, self.runs.pool.settings.runs.max_log);
        for shard in shards {
            let mut frames = Box::pin(self.runs.log_output(shard.id, true).await?);
            while let Some(Ok(frame)) = frames.next().await {
                let is_new = joined >= log.length;
                joined += frame.encoded_len();
                if joined > limit.0 {
                    let cut =
                        format!("\n--- the log ends at {limit} (`runs.max_log`); each shard's own has the rest\n");
                    return if is_new { log.append(Kind::Stderr, cut.as_bytes()) } else { Ok(()) };
                }
                if is_new {
                    log.append(frame.kind, &frame.payload)?;
                    self.live.over.send_modify(|_| ());
                }
            }
            let is_over = self.runs.get(shard.id).await?.state.is_final();
            ensure!(is_over, Outage(format!("the log of shard {} broke off", shard.id)));
        }
        Ok(())
    }

    /// Stops the shards if the run was cut short, and merges what came of them. Fails only for an outage.
    pub(in crate::job) async fn gather(&self, own: Ending) -> Result<(Outcome, Option<String>)> {
        let gather = async {
            if let Ending::Fault(why) | Ending::Cancelled(why) = &own {
                self.cancel_shards(why).await?;
                self.oversee().await?;
            }
            let (needed, spare) = self.runs.needed_and_spare(self.run.id).await?;
            let summaries = needed.iter().map(Summary::of).collect::<Result<_>>()?;
            let ((ending, results, mut notes), blame) = merge(own.clone(), !self.order.results.is_empty(), summaries);
            if !spare.is_empty() {
                let (count, all) = (needed.len(), needed.len() + spare.len());
                notes.push(format!("there were test files for only {count} of the {all} shards"));
            }
            if self.all_ran_the_same(needed.len()).await? {
                notes.push(
                    "every shard reported the same tests; have the command run only the files in its arguments".into(),
                );
            }
            anyhow::Ok(((ending, results, notes), blame))
        };
        match gather.await {
            Err(error) if !is_outage(&error) => Ok(merge(Ending::Fault(format!("{error:#}")), false, Vec::new())),
            gathered => gathered,
        }
    }

    async fn all_ran_the_same(&self, shards: usize) -> Result<bool> {
        let mut names = BTreeMap::<_, BTreeSet<_>>::new();
        for test in self.runs.pool.store.packed_tests(self.run.id).await? {
            names.entry(test.run).or_default().insert(test.name_id);
        }
        Ok(shards > 1 && names.len() == shards && names.values().all(|own| Some(own) == names.values().next()))
    }
}

#[cfg(test)]
mod tests {
    use benchyard_agent::protocol::Exit;

    use super::*;
    use crate::job::verdict::verdict;

    fn shard(ending: Ending, tap: &str) -> Summary {
        let parsed = crate::results::parse(tap.as_bytes());
        let problem = parsed.is_err().then(|| "no result file".into());
        let results = Results { report: parsed.unwrap_or_default(), problem, ..Results::default() };
        let shard = Some(ShardEnd::of(&ending, &results, &Progress::default()));
        Summary { reason: verdict(&ending, &results).2, tests: results.counts(), shard, ..Summary::default() }
    }

    #[test]
    fn the_first_rule_that_any_shard_matches_decides() {
        let exited = |status, timed_out| Ending::Exited(Exit { status, timed_out });
        let (passing, failing) = ("1..1\nok\n", "1..1\nnot ok\n");
        let rules = [
            (Ending::Fault("gone".into()), "", RunState::Errored, 125, ": gone"),
            (Ending::Cancelled("enough".into()), "", RunState::Cancelled, 125, "enough"),
            (exited(143, true), "", RunState::Failed, 124, ": the command timed out"),
            (exited(7, false), passing, RunState::Failed, 7, ": the command exited with status 7"),
            (exited(0, false), "", RunState::Errored, 125, ": no result file"),
            (exited(0, false), failing, RunState::Failed, 1, "1 of 3 tests failed"),
            (exited(0, false), "1..2\nok\nBail out!\n", RunState::Failed, 1, ": Bail out!"),
            (exited(0, false), passing, RunState::Passed, 0, ""),
            (exited(0, false), "1..0\n", RunState::Errored, 125, "hold no test"),
        ];
        for (first, (_, _, state, status, why)) in rules.iter().enumerate() {
            // The one that decides comes last.
            let shards = rules[first..].iter().rev().map(|(ending, tap, ..)| shard(ending.clone(), tap));
            let ((ending, results, _), blame) = merge(exited(0, false), true, shards.collect());
            let (got, code, reason) = verdict(&ending, &results);
            let reason = blame.or(reason).unwrap_or_default();
            assert!((got, code) == (*state, *status) && reason.ends_with(why), "rule {first}: {got:?} {code} {reason}");
        }
    }

    #[test]
    fn a_note_of_several_shards_is_given_once() {
        let noting = |note: &str| Summary { notes: vec![note.into()], ..shard(Ending::Exited(PASS), "1..1\nok") };
        let ((.., notes), _) = merge(Ending::Exited(PASS), true, ["a", "b", "a"].map(noting).into());
        assert_eq!(notes, ["shards 1, 3: a", "shard 2: b"]);
    }
}
