//! `retention`: how long, and how much, the server keeps.

use std::time::Duration;

use serde::Deserialize;

use crate::units::{ByteSize, Span};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Written")]
pub struct Retention {
    pub logs: Limits,
    pub artifacts: Limits,
    pub snapshots: Limits,
    pub layers: Limits,
    pub packages: Limits,
    pub repositories: Limits,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    age: Duration,
    /// Of all together.
    size: u64,
}

/// Apart from [`Retention`], because each kind has defaults of its own for either key.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Written {
    logs: WrittenLimits,
    artifacts: WrittenLimits,
    snapshots: WrittenLimits,
    layers: WrittenLimits,
    packages: WrittenLimits,
    repositories: WrittenLimits,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenLimits {
    age: Option<Span>,
    size: Option<ByteSize>,
}

impl From<Written> for Retention {
    fn from(written: Written) -> Retention {
        let limits = |WrittenLimits { age, size }, days: u64, gib: u64| Limits {
            age: age.map_or(Duration::from_hours(24 * days), |age| age.0),
            size: size.map_or(gib << 30, |size| size.0),
        };
        Retention {
            logs: limits(written.logs, 90, 20),
            artifacts: limits(written.artifacts, 30, 50),
            snapshots: limits(written.snapshots, 30, 100),
            layers: limits(written.layers, 1, 20),
            packages: limits(written.packages, 7, 10),
            repositories: limits(written.repositories, 30, 10),
        }
    }
}

impl Default for Retention {
    fn default() -> Retention {
        Written::default().into()
    }
}

/// Something that may be removed.
pub struct Unused<T> {
    pub what: T,
    pub unused_for: Duration,
    pub size: u64,
}

impl Limits {
    /// What must go, the longest unused first. `total` also counts what may not be removed.
    pub fn excess<T>(&self, mut unused: Vec<Unused<T>>, mut total: u64) -> Vec<T> {
        unused.sort_by_key(|item| std::cmp::Reverse(item.unused_for));
        let goes = |item: &Unused<T>| {
            let goes = item.unused_for > self.age || total > self.size;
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
            let item = |days: u64| Unused { what: days, unused_for: Duration::from_secs(days * 86_400), size: 10 };
            retention.artifacts.excess([2, 40, 1, 3].map(item).into(), total)
        };
        assert_eq!(excess("{}", 40), [40]);
        assert_eq!(excess("artifacts: { size: 1GiB }", 40), [40]);
        assert_eq!(excess("artifacts: { size: 20B }", 40), [40, 3]);
        assert_eq!(excess("artifacts: { size: 20B }", 45), [40, 3, 2]);
        assert_eq!(excess("artifacts: { age: 1y }", 40), [0; 0]);
    }
}
