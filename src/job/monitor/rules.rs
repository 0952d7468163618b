//! Whether a runner keeps a rule, and what becomes of the rule's incident. Pure.

use std::time::Duration;

use crate::lab::Check;
use crate::moment::Moment;
use crate::store::{Ended, RunState};
use crate::units::Span;

#[derive(Debug, PartialEq)]
pub enum Health {
    /// How.
    Broken(String),
    /// Not broken yet, but on the way there.
    Unclear,
    /// No run has ended in its window.
    Unknown,
    Kept,
}

/// An errored run has tested nothing, so it is no sign of life.
pub fn last_beat(recent: &[Ended], watched_since: Moment) -> Moment {
    let tested = recent.iter().find(|run| run.state != RunState::Errored);
    tested.map_or(watched_since, |run| run.finished_at.max(watched_since))
}

/// `recent` has the newest first. Those from before `watched_since` don't count.
pub fn health(check: Check, recent: &[Ended], watched_since: Moment, now: Moment) -> Health {
    let since = |start: Moment| &recent[..recent.partition_point(|run| run.finished_at >= start.max(watched_since))];
    let passed = |run: &&Ended| run.state == RunState::Passed;
    let broken = match check {
        Check::Heartbeat(span) => (now >= last_beat(recent, watched_since) + span.0)
            .then(|| format!("no run has passed or failed for {span}")),
        Check::Failures(most) => match since(watched_since).iter().take_while(|run| !passed(run)).count() {
            0 if !since(watched_since).is_empty() => None,
            count if count < most as usize => return Health::Unclear,
            1 => Some("its last run did not pass".into()),
            count => Some(format!("{count} runs in a row did not pass")),
        },
        Check::PassRate { percent, over } => {
            let (passes, all) = (since(now - over.0).iter().filter(passed).count(), since(now - over.0).len());
            if all == 0 {
                return Health::Unknown;
            }
            let is_low = 100.0 * (passes as f64) < percent * all as f64;
            is_low.then(|| format!("{passes} of {all} runs passed in {over}, which is under {percent}%"))
        }
        Check::Duration { median, over } => {
            let runs = since(now - over.0).iter().filter(|run| run.state != RunState::Errored);
            let mut times: Vec<_> = runs.filter_map(|run| Some(run.finished_at.since(run.started_at?))).collect();
            times.sort();
            let Some(&took) = times.get(times.len() / 2) else { return Health::Unknown };
            let shown = Span(Duration::from_millis(took.as_millis() as u64));
            (took > median.0).then(|| format!("the median run took {shown} in {over}, which is over {median}"))
        }
    };
    broken.map_or(Health::Kept, Health::Broken)
}

/// Doubles with each incident of the last day, so that slow flapping too ends in one open incident.
pub fn healthy_period(usual: Span, relapses: i64) -> Span {
    Span(usual.0 * (1 << relapses.clamp(0, 4)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::RunId;

    fn minute(number: u64) -> Moment {
        Moment::default() + Duration::from_mins(number)
    }

    /// One run a minute from minute 1: `.` passed, `F` failed, `E` errored, `s` passed slowly, `_` none.
    fn judge(check: Check, letters: &str, watched_since: u64) -> Health {
        let ended = |(number, letter)| {
            let state = match letter {
                '_' => return None,
                'F' => RunState::Failed,
                'E' => RunState::Errored,
                _ => RunState::Passed,
            };
            let started_at = Some(minute(number) - Duration::from_secs(if letter == 's' { 50 } else { 5 }));
            Some(Ended { id: RunId::random(), state, cause: None, started_at, finished_at: minute(number) })
        };
        let mut recent: Vec<_> = (1..).zip(letters.chars()).filter_map(ended).collect();
        recent.reverse();
        health(check, &recent, minute(watched_since), minute(letters.len() as u64))
    }

    #[test]
    fn each_rule_is_broken_just_past_its_limit() {
        let span = |text: &str| text.parse().unwrap();
        let (beat, failures) = (Check::Heartbeat(span("3m")), Check::Failures(3));
        let rate = Check::PassRate { percent: 75.0, over: span("3m") };
        let duration = Check::Duration { median: span("30s"), over: span("2m") };
        for (check, letters, watched_since, expected) in [
            (beat, ".F__", 0, "Kept"),
            (beat, ".F___", 0, "for 3m"),
            (beat, ".EEE", 0, "for 3m"),
            (beat, "___", 0, "for 3m"),
            (beat, ".____", 3, "Kept"),
            (failures, "FFF.", 0, "Kept"),
            (failures, "F.FF", 0, "Unclear"),
            (failures, ".FEF", 0, "3 runs in a row"),
            (failures, "FFF_", 4, "Unclear"),
            (rate, "FFF...", 0, "Kept"),
            (rate, "..FF..", 0, "2 of 4 runs passed in 3m, which is under 75%"),
            (rate, "F____", 0, "Unknown"),
            (duration, "ss.s.", 0, "Kept"),
            (duration, "..s.s", 0, "took 50s in 2m, which is over 30s"),
        ] {
            let found = format!("{:?}", judge(check, letters, watched_since));
            assert!(found.contains(expected), "{check:?} {letters}: {found}");
        }
    }

    #[test]
    fn relapses_lengthen_the_healthy_period_up_to_a_limit() {
        let minutes = [0, 1, 4, 99].map(|relapses| healthy_period("10m".parse().unwrap(), relapses).0.as_secs() / 60);
        assert_eq!(minutes, [10, 20, 160, 160]);
    }
}
