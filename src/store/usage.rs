//! How the pools were used. It is counted in memory, and stored in two grains, so that no answer
//! reads more than 1,440 rows.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sqlx::{FromRow, Row, query};

use super::Store;
use crate::moment::Moment;

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// A 48th of an hour, and of a day.
const FINE: i64 = 75 * SECOND;
const COARSE: i64 = 1800 * SECOND;
/// Each grain, and how long it is kept.
const GRAINS: [(i64, i64); 2] = [(FINE, 2 * DAY), (COARSE, 31 * DAY)];

/// Times are in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromRow)]
pub struct Counts {
    pub granted: i64,
    pub warm_hits: i64,
    pub total_wait: i64,
    pub longest_wait: i64,
    pub most_leased: i64,
    /// Warm benches, times how long they were warm.
    pub warm_time: i64,
    /// How long the server was there to count.
    pub watched: i64,
}

impl Counts {
    fn add(&mut self, other: Counts) {
        self.granted += other.granted;
        self.warm_hits += other.warm_hits;
        self.total_wait += other.total_wait;
        self.longest_wait = self.longest_wait.max(other.longest_wait);
        self.most_leased = self.most_leased.max(other.most_leased);
        self.warm_time += other.warm_time;
        self.watched += other.watched;
    }
}

#[derive(Default)]
pub(super) struct Meter {
    /// By the start of their fine grain.
    unstored: Mutex<BTreeMap<i64, Counts>>,
    /// The last look at the pools, and how many were warm then.
    last_look: Mutex<Option<(Moment, u32)>>,
    /// Held alone while counts move from memory to rows, so that a reader sees each once.
    moving: tokio::sync::RwLock<()>,
    pub events: super::Events,
}

impl Meter {
    fn add(&self, at: i64, counts: Counts) {
        self.unstored.lock().entry(at / FINE * FINE).or_default().add(counts);
    }

    pub fn granted(&self, now: Moment, waited: Duration, warm_hit: bool) {
        self.events.granted(waited, warm_hit);
        let wait = waited.as_micros() as i64;
        let counts = Counts {
            granted: 1,
            warm_hits: warm_hit.into(),
            total_wait: wait,
            longest_wait: wait,
            ..Counts::default()
        };
        self.add(now.micros(), counts);
    }
}

impl Store {
    /// Counts how many benches there are now. Writes nothing.
    pub fn count_benches(&self, now: Moment, leased: u32, warm: u32) {
        let (then, were_warm) = self.meter.last_look.lock().replace((now, warm)).unwrap_or((now, 0));
        // More would be a jump of the clock.
        let watched = (now.since(then).as_micros() as i64).min(FINE);
        let warm_time = i64::from(were_warm) * watched;
        self.meter.add(now.micros(), Counts { most_leased: leased.into(), warm_time, watched, ..Counts::default() });
    }

    /// Stores what has been counted, and drops what is too old to be asked for.
    pub async fn save_usage(&self, now: Moment) -> Result<()> {
        let _alone = self.meter.moving.write().await;
        let unstored = std::mem::take(&mut *self.meter.unstored.lock());
        let saved = self.add_usage(&unstored, now).await;
        saved.inspect_err(|_| unstored.into_iter().for_each(|(at, counts)| self.meter.add(at, counts)))
    }

    async fn add_usage(&self, unstored: &BTreeMap<i64, Counts>, now: Moment) -> Result<()> {
        let mut tx = self.begin().await?;
        for (grain, kept) in GRAINS {
            for (at, counts) in unstored {
                let Counts { granted, warm_hits, total_wait, longest_wait, most_leased, warm_time, watched } = *counts;
                let add = query(
                    "INSERT INTO usage (grain, since, granted, warm_hits, total_wait, longest_wait, most_leased, warm_time, watched)
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (grain, since) DO UPDATE SET
                         granted = usage.granted + $3, warm_hits = usage.warm_hits + $4, total_wait = usage.total_wait + $5,
                         longest_wait = CASE WHEN usage.longest_wait < $6 THEN $6 ELSE usage.longest_wait END,
                         most_leased = CASE WHEN usage.most_leased < $7 THEN $7 ELSE usage.most_leased END,
                         warm_time = usage.warm_time + $8, watched = usage.watched + $9",
                );
                let since = at / grain * grain;
                let values =
                    [grain, since, granted, warm_hits, total_wait, longest_wait, most_leased, warm_time, watched];
                values.into_iter().fold(add, |add, value| add.bind(value)).execute(&mut *tx).await?;
            }
            let prune = query("DELETE FROM usage WHERE grain = $1 AND since < $2");
            prune.bind(grain).bind(now.micros() - kept).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    /// The last `count` buckets, each with its start; the last holds `now`. Their `width` is rounded
    /// up to a whole number of grains.
    pub async fn usage(&self, now: Moment, width: Duration, count: usize) -> Result<Vec<(Moment, Counts)>> {
        let width = i64::try_from(width.as_micros())?;
        let grain = if width < COARSE { FINE } else { COARSE };
        let width = (width + grain - 1) / grain * grain;
        let start = (now.micros() / width + 1 - count as i64) * width;
        let select = query(
            "SELECT (since - $2) / $3 AS bucket, CAST(SUM(granted) AS BIGINT) AS granted,
                 CAST(SUM(warm_hits) AS BIGINT) AS warm_hits, CAST(SUM(total_wait) AS BIGINT) AS total_wait,
                 MAX(longest_wait) AS longest_wait, MAX(most_leased) AS most_leased,
                 CAST(SUM(warm_time) AS BIGINT) AS warm_time, CAST(SUM(watched) AS BIGINT) AS watched
             FROM usage WHERE grain = $1 AND since >= $2 GROUP BY bucket",
        );
        let _still = self.meter.moving.read().await;
        let mut buckets = BTreeMap::<i64, Counts>::new();
        for row in select.bind(grain).bind(start).bind(width).fetch_all(&self.readers).await? {
            buckets.insert(row.try_get("bucket")?, Counts::from_row(&row)?);
        }
        for (at, counts) in self.meter.unstored.lock().range(start..) {
            buckets.entry((at - start) / width).or_default().add(*counts);
        }
        let bucket = |index| (Moment::from_micros(start + index * width), buckets.remove(&index).unwrap_or_default());
        Ok((0..count as i64).map(bucket).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn counts_are_the_same_stored_or_not_and_old_ones_go() {
        let (_dir, store) = Store::for_test().await;
        let at = |seconds: i64| Moment::from_micros(100 * DAY + seconds * SECOND);
        let ask = async |seconds| store.usage(at(80), Duration::from_secs(seconds), 48).await.unwrap();
        store.count_benches(at(0), 5, 2);
        store.meter.granted(at(1), Duration::from_secs(3), false);
        store.count_benches(at(10), 1, 0);
        store.save_usage(at(10)).await.unwrap();
        store.meter.granted(at(20), Duration::from_secs(1), true);
        store.meter.granted(at(80), Duration::ZERO, true);

        let first = Counts {
            granted: 2,
            warm_hits: 1,
            total_wait: 4 * SECOND,
            longest_wait: 3 * SECOND,
            most_leased: 5,
            warm_time: 20 * SECOND,
            watched: 10 * SECOND,
        };
        for _ in 0..2 {
            let (hour, day) = (ask(75).await, ask(1800).await);
            assert_eq!((hour.len(), hour[0].0, hour[46], hour[47].1.granted), (48, at(-46 * 75), (at(0), first), 1));
            assert_eq!(day[47], (at(0), Counts { granted: 3, warm_hits: 2, ..first }));
            store.save_usage(at(80)).await.unwrap();
        }
        store.save_usage(at(3 * 86_400)).await.unwrap();
        assert_eq!((ask(75).await[46].1.granted, ask(1800).await[47].1.granted), (0, 3));
    }
}
