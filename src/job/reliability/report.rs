//! How a job's tests, or all jobs', have fared over a window of time.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::NamedTest;
use crate::job::Runs;
use crate::moment::Moment;
use crate::pool::Refusal;
use crate::store::{Line, Quarantine, Store, Tally};
use crate::units::Span;

const BUCKETS: u32 = 48;
const LONGEST: Span = Span(Duration::from_hours(90 * 24));
const OFFENDERS: u32 = 20;

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Reliability {
    /// The whole window, which is rounded up to 48 buckets of whole hours.
    pub total: Bucket,
    pub buckets: Vec<Bucket>,
    /// The tests with the most flaky failures.
    pub offenders: Vec<Offender>,
    /// The open ones.
    pub quarantines: Vec<Quarantine>,
}

#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Bucket {
    pub since: Moment,
    /// Those that passed or failed with tests; no request's, and no repeats.
    pub runs: Tally,
    /// The same runs' tests. Those without a level are under the empty name.
    pub levels: BTreeMap<String, Tally>,
    pub rolling: Tally,
    /// The quarantines that were open at any time in it.
    pub quarantined: usize,
    /// Those that ended in it, and the median of how long they had lasted.
    pub resolved: usize,
    pub time_to_resolution: Option<Span>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Offender {
    pub job: String,
    pub test: NamedTest,
    pub failures: u64,
    pub last_at: Moment,
    pub quarantined: bool,
}

impl Bucket {
    fn new(since: Moment, until: Moment, quarantines: &[Quarantine]) -> Bucket {
        let open = quarantines.iter().filter(|one| one.opened_at < until && one.closed_at.is_none_or(|at| at >= since));
        let mut lasted: Vec<_> =
            open.clone().filter_map(|one| Some(one.closed_at.filter(|&at| at < until)?.since(one.opened_at))).collect();
        lasted.sort();
        Bucket {
            since,
            quarantined: open.count(),
            resolved: lasted.len(),
            time_to_resolution: lasted.get(lasted.len() / 2).map(|span| Span(Duration::from_secs(span.as_secs()))),
            ..Bucket::default()
        }
    }

    fn line(&mut self, line: Line) -> &mut Tally {
        match line {
            Line::Runs => &mut self.runs,
            Line::Rolling => &mut self.rolling,
            Line::Level(level) => self.levels.entry(level).or_default(),
        }
    }
}

impl Reliability {
    pub const WINDOW: Span = Span(Duration::from_hours(14 * 24));
}

impl Runs {
    pub async fn reliability(&self, job: Option<&str>, window: Span) -> Result<Reliability> {
        ensure!(window <= LONGEST, Refusal::Field("window", "the tests' health is kept for 90d".into()));
        let (store, open, grain) = (&self.pool.store, self.quarantines(job).await?, Store::TREND_GRAIN);
        let step = grain * (window.0.div_duration_f64(grain * BUCKETS).ceil() as u32).max(1);
        let end = Moment::now().floor(grain) + grain;
        let start = end - step * BUCKETS;
        let all = [store.closed_quarantines(job, start).await?, open.clone()].concat();
        let mut total = Bucket::new(start, end, &all);
        let mut buckets: Vec<_> =
            (0..BUCKETS).map(|nth| Bucket::new(start + step * nth, start + step * (nth + 1), &all)).collect();
        for trend in store.trends(job, start, step).await? {
            // A clock that was set back leaves some in the future.
            *buckets[(trend.position as usize).min(BUCKETS as usize - 1)].line(trend.line.clone()) += trend.tally;
            *total.line(trend.line) += trend.tally;
        }
        let flaky = store.flaky_tests(job, start, OFFENDERS).await?;
        let names = self.named_tests(&flaky.iter().map(|flaky| flaky.test).collect::<Vec<_>>()).await?;
        let offenders = flaky.into_iter().zip(names).map(|(flaky, test)| Offender {
            quarantined: open.iter().any(|open| open.test == test.id && open.job == flaky.job),
            job: flaky.job,
            test,
            failures: flaky.failures,
            last_at: flaky.last_at,
        });
        Ok(Reliability { total, buckets, offenders: offenders.collect(), quarantines: open })
    }
}
