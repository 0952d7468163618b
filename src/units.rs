//! Sizes and durations as people write them.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

/// A number of bytes. Every unit is a power of 1024, as is usual for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

/// A length of time of at most ten years, so that adding it to a clock can't overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TEN_YEARS: Duration = Duration::from_secs(10 * 31_557_600);

fn in_number(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

impl FromStr for ByteSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let refuse = |why: &str| ParseError(format!("`{text}` {why}"));
        let invalid = || refuse("is not a size; write it like `512MiB` or `1.5GiB`");
        let (number, unit) = text.split_at(text.find(|c| !in_number(c)).unwrap_or(text.len()));
        let number: f64 = number.parse().map_err(|_| invalid())?;
        let power = match unit.trim_start().to_ascii_lowercase().as_str() {
            "" => {
                let mend = format!("has no unit; write `{text}MiB` or `{text}GiB`");
                return Err(refuse(&mend));
            }
            "b" => 0,
            "k" | "ki" | "kb" | "kib" => 1,
            "m" | "mi" | "mb" | "mib" => 2,
            "g" | "gi" | "gb" | "gib" => 3,
            "t" | "ti" | "tb" | "tib" => 4,
            "p" | "pi" | "pb" | "pib" => 5,
            _ => return Err(invalid()),
        };
        let bytes = (number * 1024_f64.powi(power)).round();
        // Up to here a float counts single bytes, and sums of sizes stay far from overflowing.
        if bytes > (1_u64 << 53) as f64 {
            return Err(refuse("is too large; the most is 8PiB"));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
        let number = format!("{:.2}", self.0 as f64 / (1_u64 << (10 * power)) as f64);
        let number = number.trim_end_matches('0').trim_end_matches('.');
        f.pad(&format!("{number}{}", UNITS[power]))
    }
}

impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let refuse = |why: &str| Err(ParseError(format!("`{text}` {why}")));
        if !text.is_empty() && text.chars().all(in_number) {
            return refuse(&format!("has no unit; write `{text}s` or `{text}m`"));
        }
        // humantime would read `30M` as thirty months.
        if text.contains('M') {
            return refuse("could mean minutes or months; write `m` for minutes, or count days");
        }
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= TEN_YEARS => Ok(Self(duration)),
            Ok(_) | Err(humantime::DurationError::NumberOverflow) => refuse("is too long; the most is 10 years"),
            Err(_) => refuse("is not a duration; write it like `90s`, `10m` or `2h 30m`"),
        }
    }
}

impl serde::Serialize for Span {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl utoipa::PartialSchema for Span {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        let text = utoipa::openapi::ObjectBuilder::new().schema_type(utoipa::openapi::Type::String);
        text.description(Some("A duration with its units")).examples(["90s", "2h 30m"]).into()
    }
}

impl utoipa::ToSchema for Span {}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        // Beside minutes, milliseconds are noise.
        let millis = self.0.subsec_millis() * u32::from(seconds < 60);
        let counts = [
            (seconds / 86_400, "d"),
            (seconds / 3600 % 24, "h"),
            (seconds / 60 % 60, "m"),
            (seconds % 60, "s"),
            (millis.into(), "ms"),
        ];
        let parts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
        if parts.is_empty() {
            return f.pad("0s");
        }
        f.pad(&parts.join(" "))
    }
}

/// Parses inside the visitor, where the format still knows the value's position.
struct FromText<T>(PhantomData<T>);

impl<T: FromStr<Err = ParseError>> de::Visitor<'_> for FromText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string with a number and its unit")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

macro_rules! written_as_text {
    ($type:ident, $description:literal) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_string(FromText(PhantomData))
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({
                    "type": "string",
                    "pattern": "^[0-9.]+ *[A-Za-z]",
                    "description": $description,
                })
            }
        }
    };
}

written_as_text!(ByteSize, "A size, such as 512MiB or 1.5GiB.");
written_as_text!(Span, "A duration, such as 90s, 10m or 2h 30m.");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for text in ["2G", "2 GiB", "2g", "2Gi", "2GB", "2048M"] {
            assert_eq!(text.parse(), Ok(ByteSize(2 << 30)), "{text}");
        }
        assert_eq!("1.5GiB".parse(), Ok(ByteSize(3 << 29)));
        for text in ["", "G", "-1G", "1.2.3G", "1e3G", "2 gigs", "9PiB"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn bare_numbers_name_the_mend() {
        assert_eq!("512".parse::<ByteSize>().unwrap_err().0, "`512` has no unit; write `512MiB` or `512GiB`");
        assert_eq!("0".parse::<Span>().unwrap_err().0, "`0` has no unit; write `0s` or `0m`");
    }

    #[test]
    fn spans_end_at_ten_years() {
        assert_eq!("10y".parse(), Ok(Span(TEN_YEARS)));
        for text in ["10y 1s", "99999999999999999999s", "30M", "-1s", ""] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn both_print_as_they_are_written() {
        for text in ["0B", "100B", "1GiB", "1.5GiB", "10GiB", "512MiB"] {
            assert_eq!(text.parse::<ByteSize>().unwrap().to_string(), text);
        }
        for text in ["0s", "250ms", "2h 5m", "40d 1s"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn fuzz_units() {
        crate::fuzz::check(&["1.5GiB", "512 m", "2h 30m", "1.5d 250ms"], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let size = text.parse::<ByteSize>().inspect(|size| assert!(size.to_string().parse::<ByteSize>().is_ok()));
            let span = text.parse::<Span>().inspect(|span| assert!(span.to_string().parse::<Span>().unwrap() <= *span));
            size.is_ok() || span.is_ok()
        });
    }
}
