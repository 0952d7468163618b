//! When a schedule is due.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::lab::fields::Field;
use crate::moment::Moment;
use crate::yaml;

pub const KEYS: &[&str] = &["cron", "zone"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    pub zone: String,
}

/// With this rule, `30 2,14 * * *` is neither skipped nor doubled when the clocks change.
fn parse(cron: &str) -> Result<Cron, croner::CronError> {
    CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(cron)
}

impl Schedule {
    /// The first time that it is due, later than `moment`.
    pub fn after(&self, moment: Moment) -> Option<Moment> {
        let start = Timestamp::from_second(moment.micros().div_euclid(1_000_000)).ok()?;
        let start = start.in_tz(&self.zone).ok()?;
        let next = parse(&self.cron).ok()?.find_next_occurrence(&start, false).ok()?;
        Some(Moment::from_micros(next.timestamp().as_microsecond()))
    }

    pub(super) fn read(field: Field<'_>) -> Option<Schedule> {
        let (cron, zone) = match field.is_map() {
            true => {
                let fields = field.map(KEYS)?;
                let cron = fields.get("cron").or_else(|| fields.lacks("a schedule needs `cron: \"0 3 * * *\"`"));
                (cron, fields.get("zone"))
            }
            false => (Some(field), None),
        };
        let zone = zone.map_or(Some("UTC"), |field| {
            let name = field.text()?;
            TimeZone::get(name).map(|_| name).ok().or_else(|| {
                let known: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
                let mend = match yaml::did_you_mean(name, known.iter().map(String::as_str)) {
                    _ if known.is_empty() => "; install the package tzdata".into(),
                    near if near.is_empty() => "; write one such as `Europe/Berlin`".into(),
                    near => near,
                };
                field.refuse(format!("there is no time zone `{name}`{mend}"))
            })
        });
        let (field, text) = (cron?, cron?.text()?);
        if let Err(error) = parse(text) {
            return field.refuse(format!(
                "`{text}` is not a cron expression ({error}); write minute, hour, day, month and weekday, as in `0 3 * * 1-5`"
            ));
        }
        let schedule = Schedule { cron: text.into(), zone: zone?.into() };
        // From a fixed day, so that the same file always reads the same.
        match schedule.after(Moment::default()) {
            Some(_) => Some(schedule),
            None => field.refuse(format!("`{text}` is never due; check its day and month")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_comes_once_when_the_clocks_change() {
        for (cron, from, expected) in [
            // In Berlin, 02:30 is missing on 29 March 2026, and comes twice on 25 October.
            ("30 2 * * *", "2026-03-28T12:00Z", ["2026-03-29T01:00Z", "2026-03-30T00:30Z"]),
            ("30 2,14 * * *", "2026-03-28T20:00Z", ["2026-03-29T01:00Z", "2026-03-29T12:30Z"]),
            ("30 2 * * *", "2026-10-24T12:00Z", ["2026-10-25T00:30Z", "2026-10-26T01:30Z"]),
            ("30 2,14 * * *", "2026-10-24T20:00Z", ["2026-10-25T00:30Z", "2026-10-25T13:30Z"]),
            ("30 * * * *", "2026-10-25T00:00Z", ["2026-10-25T00:30Z", "2026-10-25T01:30Z"]),
            // Looked at during the hour's second pass.
            ("30 2 * * *", "2026-10-25T01:10Z", ["2026-10-26T01:30Z", "2026-10-27T01:30Z"]),
        ] {
            let schedule = Schedule { cron: cron.into(), zone: "Europe/Berlin".into() };
            let first = schedule.after(from.parse().unwrap()).unwrap();
            assert_eq!(
                [first, schedule.after(first).unwrap()],
                expected.map(|at| at.parse().unwrap()),
                "{cron} {from}"
            );
        }
    }
}
