//! Figures for charts: how long leases waited, and how many benches were in use.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tracing::warn;

use super::{Pool, Refusal};
use crate::moment::Moment;
use crate::store::Counts;
use crate::units::Span;

pub const SAVE_EVERY: Duration = Duration::from_secs(60);
const BUCKETS: u32 = 48;
const SHORTEST: Duration = Duration::from_hours(1);
const LONGEST: Duration = Duration::from_hours(30 * 24);

/// One stretch of time, for all roles together.
#[derive(Clone, Copy, Debug, Serialize, utoipa::ToSchema)]
pub struct Usage {
    /// Its start.
    pub at: Moment,
    /// Leases that got their benches.
    pub granted: u32,
    /// Those of them whose benches were all warm when they were asked for.
    pub warm_hits: u32,
    #[serde(serialize_with = "as_span")]
    #[schema(value_type = String)]
    pub mean_wait: Duration,
    #[serde(serialize_with = "as_span")]
    #[schema(value_type = String)]
    pub longest_wait: Duration,
    /// The most benches that were leased at once.
    pub leased: u32,
    /// The mean number of warm benches.
    pub warm: u32,
}

fn as_span<S: serde::Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
    Span(*span).serialize(to)
}

impl Usage {
    fn of((at, counts): (Moment, Counts)) -> Usage {
        let mean = |sum: i64, count: i64| (sum + count / 2) / count.max(1);
        Usage {
            at,
            granted: counts.granted as u32,
            warm_hits: counts.warm_hits as u32,
            mean_wait: Duration::from_micros(mean(counts.total_wait, counts.granted) as u64),
            longest_wait: Duration::from_micros(counts.longest_wait as u64),
            leased: counts.most_leased as u32,
            warm: mean(counts.warm_time, counts.watched) as u32,
        }
    }
}

impl Pool {
    /// 48 equal buckets, oldest first; the last is still filling. The window is rounded up to whole
    /// hours, and beyond a day to whole days.
    pub async fn usage(&self, window: Duration) -> Result<Vec<Usage>> {
        ensure!(
            (SHORTEST..=LONGEST).contains(&window),
            Refusal::Invalid(format!("there are no figures for a window of {}; ask for 1h to 30d", Span(window)))
        );
        let buckets = self.store.usage(Moment::now(), window / BUCKETS, BUCKETS as usize).await?;
        Ok(buckets.into_iter().map(Usage::of).collect())
    }

    pub(super) async fn save_usage(&self) {
        if let Err(error) = self.store.save_usage(Moment::now()).await {
            warn!("cannot store the figures of use: {error:#}");
        }
    }
}
