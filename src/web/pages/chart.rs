//! Charts, as bars that a template draws.

use std::time::Duration;

use super::show::Brief;
use crate::moment::Moment;
use crate::pool::Usage;

pub struct Chart {
    pub title: &'static str,
    /// For the whole window.
    pub figure: String,
    pub caption: &'static str,
    /// What a full bar stands for.
    pub top: String,
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub position: usize,
    /// In percent.
    pub height: f64,
    pub label: String,
}

pub fn seconds(seconds: f64) -> String {
    Duration::from_secs_f64(seconds).brief()
}

/// Rounded down, so that only all is 100%.
pub fn percent(share: f64) -> String {
    format!("{}%", (1000.0 * share).floor() / 10.0)
}

pub fn count(count: f64) -> String {
    format!("{count:.0}")
}

impl Chart {
    /// A bucket without a value has no bar.
    pub fn new(
        title: &'static str,
        caption: &'static str,
        figure: Option<f64>,
        least_top: f64,
        values: Vec<(Moment, Option<f64>)>,
        show: fn(f64) -> String,
    ) -> Chart {
        let top = values.iter().filter_map(|(_, value)| *value).fold(least_top, f64::max);
        let bar = |(position, (at, value)): (usize, (Moment, Option<f64>))| {
            // Zero is drawn too, to tell it from nothing.
            Some(Bar {
                position,
                height: (100.0 * value? / top).max(2.0),
                label: format!("{}, {}", show(value?), at.brief()),
            })
        };
        let bars = values.into_iter().enumerate().filter_map(bar).collect();
        Chart { title, caption, figure: figure.map_or("–".into(), show), top: show(top), bars }
    }

    pub fn all(usage: &[Usage]) -> [Chart; 3] {
        let each =
            |value: &dyn Fn(&Usage) -> Option<f64>| usage.iter().map(|bucket| (bucket.at, value(bucket))).collect();
        let per_lease = |buckets: &[Usage], amount: fn(&Usage) -> f64| {
            let granted: f64 = buckets.iter().map(|bucket| f64::from(bucket.granted)).sum();
            (granted > 0.0).then(|| buckets.iter().map(amount).sum::<f64>() / granted)
        };
        let mean = |title, caption, least_top, amount, show| {
            let values = each(&|bucket| per_lease(std::slice::from_ref(bucket), amount));
            Chart::new(title, caption, per_lease(usage, amount), least_top, values, show)
        };
        let leased = each(&|bucket| (bucket.leased > 0).then_some(bucket.leased.into()));
        let peak = usage.iter().map(|bucket| bucket.leased).max().map(f64::from);
        [
            mean(
                "Waiting time",
                "on average",
                1.0,
                |bucket| bucket.mean_wait.as_secs_f64() * f64::from(bucket.granted),
                seconds,
            ),
            mean("Warm hits", "of leases", 1.0, |bucket| bucket.warm_hits.into(), percent),
            Chart::new("Benches in use", "at most", peak, 1.0, leased, count),
        ]
    }
}
