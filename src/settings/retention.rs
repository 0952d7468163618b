//! `retention`: how long, and how much, the server keeps.

use std::time::Duration;

use serde::Deserialize;

use crate::units::{ByteSize, Span};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Retention {
    pub logs: Limits<90, 20>,
    pub artifacts: Limits<30, 50>,
    pub snapshots: Limits<30, 100>,
    pub packages: Limits<7, 10>,
}

/// The parameters are the defaults, so that setting one key leaves the other as it was.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits<const DAYS: u64, const GIB: u64> {
    pub age: Span,
    /// Of all together.
    pub size: ByteSize,
}

impl<const DAYS: u64, const GIB: u64> Default for Limits<DAYS, GIB> {
    fn default() -> Self {
        Limits { age: Span(Duration::from_secs(DAYS * 86_400)), size: ByteSize(GIB << 30) }
    }
}

/// Something that may be removed.
pub struct Unused<T> {
    pub what: T,
    pub unused_for: Duration,
    pub size: u64,
}

impl<const DAYS: u64, const GIB: u64> Limits<DAYS, GIB> {
    /// What must go, the longest unused first. `total` also counts what may not be removed.
    pub fn excess<T>(&self, mut unused: Vec<Unused<T>>, mut total: u64) -> Vec<T> {
        unused.sort_by_key(|item| std::cmp::Reverse(item.unused_for));
        let goes = |item: &Unused<T>| {
            let goes = item.unused_for > self.age.0 || total > self.size.0;
            total = total.saturating_sub(item.size);
            goes
        };
        unused.into_iter().take_while(goes).map(|item| item.what).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_until_both_limits_hold() {
        let excess = |text: &str, total| {
            let retention: Retention = crate::yaml::parse("settings", text.as_bytes()).unwrap();
            let item = |days| Unused { what: days, unused_for: Duration::from_secs(days * 86_400), size: 10 };
            retention.artifacts.excess([2, 40, 1, 3].map(item).into(), total)
        };
        assert_eq!(excess("{}", 40), [40]);
        assert_eq!(excess("artifacts: { size: 1GiB }", 40), [40]);
        assert_eq!(excess("artifacts: { size: 20B }", 40), [40, 3]);
        assert_eq!(excess("artifacts: { size: 20B }", 45), [40, 3, 2]);
        assert_eq!(excess("artifacts: { age: 1y }", 40), [0; 0]);
    }
}
