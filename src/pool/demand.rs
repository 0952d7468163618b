//! Recent demand for each role, which `warm: auto` follows.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::moment::Moment;

#[derive(Default)]
pub struct Demand(HashMap<String, Peaks>);

/// How many were in use, and until when; each fewer and later than the one before.
#[derive(Default)]
struct Peaks(VecDeque<(u32, Moment)>);

impl Peaks {
    fn note(&mut self, in_use: u32, now: Moment) {
        while self.0.back().is_some_and(|&(fewer, _)| fewer <= in_use) {
            self.0.pop_back();
        }
        self.0.push_back((in_use, now));
    }
}

impl Demand {
    /// For a lease that may be over before the next look.
    pub fn asked(&mut self, role: &str, now: Moment) {
        self.0.entry(role.into()).or_default().note(1, now);
    }

    /// The most that were in use at once within `window`. At the first look, `found` stands in for
    /// what an earlier server knew.
    pub fn peak(&mut self, role: &str, in_use: u32, found: u32, window: Duration, now: Moment) -> u32 {
        let peaks = self.0.entry(role.into()).or_insert_with(|| Peaks([(found, now)].into()));
        peaks.note(in_use, now);
        while peaks.0.front().is_some_and(|&(_, until)| until + window < now) {
            peaks.0.pop_front();
        }
        peaks.0.front().map_or(0, |&(most, _)| most)
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|role, _| keep(role));
    }
}

/// Enough to reach the peak again without a wait, and one for the next while there is any demand.
pub fn warm(peak: u32, in_use: u32) -> u32 {
    peak.saturating_sub(in_use).max(peak.min(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_follows_the_recent_peak_down_to_zero() {
        let (mut demand, window) = (Demand::default(), Duration::from_secs(60));
        let mut look = |second, in_use| {
            let now = Moment::default() + Duration::from_secs(second);
            warm(demand.peak("r", in_use, 0, window, now), in_use)
        };
        let seen =
            [(0, 0), (1, 5), (2, 2), (30, 2), (31, 0), (62, 0), (91, 0)].map(|(second, in_use)| look(second, in_use));
        assert_eq!(seen, [0, 1, 3, 3, 5, 2, 0]);
    }
}
