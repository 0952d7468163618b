//! A point in time, as the store keeps it and the API shows it.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;

use crate::ids::serde_as_text;

/// RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Moment(i64);

impl Moment {
    pub fn now() -> Moment {
        #[cfg(test)]
        if let Some(simulated) = crate::seeded::CLOCK.get() {
            return simulated;
        }
        Moment(Timestamp::now().as_microsecond())
    }

    pub fn from_micros(micros: i64) -> Moment {
        Moment(micros)
    }

    pub fn micros(self) -> i64 {
        self.0
    }

    /// The start of the stretch of this length that it falls in.
    pub fn floor(self, grain: Duration) -> Moment {
        Moment(self.0 - self.0.rem_euclid(grain.as_micros() as i64))
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Moment) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

impl Add<Duration> for Moment {
    type Output = Moment;

    fn add(self, span: Duration) -> Moment {
        Moment(self.0.saturating_add(span.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Moment;

    fn sub(self, span: Duration) -> Moment {
        Moment(self.0.saturating_sub(span.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX))
    }
}

impl FromStr for Moment {
    type Err = jiff::Error;

    fn from_str(text: &str) -> Result<Moment, jiff::Error> {
        Ok(Moment(text.parse::<Timestamp>()?.as_microsecond()))
    }
}

serde_as_text!(Moment);
