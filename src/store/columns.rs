//! How our types are stored, within the few that every database driver carries.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::{Any, Database, Decode, Encode, Type};

use super::{BenchState, Holder, LeaseState, Phase, Priority, RunState, SnapshotState};
use crate::ids::{BenchId, InstallationId, LeaseId, RunId, SnapshotId, TestId};
use crate::moment::Moment;
use crate::units::Span;

macro_rules! column {
    ($stored:ty, $encode:expr, $decode:expr; $($name:ty),+) => {$(
        impl Type<Any> for $name {
            fn type_info() -> sqlx::any::AnyTypeInfo {
                <$stored as Type<Any>>::type_info()
            }

            fn compatible(other: &sqlx::any::AnyTypeInfo) -> bool {
                <$stored as Type<Any>>::compatible(other)
            }
        }

        impl Encode<'_, Any> for $name {
            fn encode_by_ref(&self, to: &mut <Any as Database>::ArgumentBuffer) -> Result<IsNull, BoxDynError> {
                let encode: fn(&$name) -> Result<$stored, BoxDynError> = $encode;
                <$stored as Encode<Any>>::encode(encode(self)?, to)
            }
        }

        impl<'r> Decode<'r, Any> for $name {
            fn decode(value: <Any as Database>::ValueRef<'r>) -> Result<Self, BoxDynError> {
                let decode: fn($stored) -> Result<$name, BoxDynError> = $decode;
                decode(<$stored as Decode<Any>>::decode(value)?)
            }
        }
    )+};
}

fn to_word(value: &impl Serialize) -> Result<String, BoxDynError> {
    Ok(serde_json::from_value(serde_json::to_value(value)?)?)
}

fn from_word<T: DeserializeOwned>(word: String) -> Result<T, BoxDynError> {
    Ok(serde_json::from_value(word.into())?)
}

column!(String, to_word, from_word; InstallationId, SnapshotId, BenchId, LeaseId, RunId, crate::ids::ServerId);
column!(String, to_word, from_word; super::Blob, crate::ids::FreezeId);
column!(String, to_word, from_word; SnapshotState, BenchState, LeaseState, RunState, Phase, Priority, Holder);
column!(String, to_word, from_word; super::Access, super::TokenKind);
column!(String, to_word, from_word; crate::ids::IncidentId, super::IncidentState);
column!(i64, |test| Ok(test.0), |number| Ok(TestId(number)); TestId);
column!(String, |scope| Ok(serde_json::to_string(scope)?), |json| Ok(serde_json::from_str(&json)?); super::Scope);
column!(i64, |moment| Ok(moment.micros()), |micros| Ok(Moment::from_micros(micros)); Moment);
column!(String, to_word, from_word; crate::ids::MessageId, super::MessageKind, super::MessageState);
column!(i64, |span| Ok(span.0.as_micros().try_into()?), |micros| Ok(Span(Duration::from_micros(micros.try_into()?))); Span);
column!(String, |lines| Ok(lines.0.join("\n")), |text| Ok(Lines(text.lines().map(Into::into).collect())); Lines);
column!(i64, |flag| Ok(flag.0.into()), |number| Ok(Flag(number != 0)); Flag);

/// For text from guests, git and other outsiders: PostgreSQL takes no NUL.
pub fn text(foreign: &str) -> String {
    foreign.replace('\0', "\u{fffd}")
}

/// How many rows go into one statement. SQLite finds a `$N` by walking all of a statement's, so larger ones are slower.
pub const BATCH: usize = 100;

/// `($1, $2), ($3, $4)` for two rows of two columns.
pub fn placeholders(rows: usize, columns: usize) -> String {
    let mut text = String::new();
    for index in 0..rows * columns {
        let before = match (index, index % columns) {
            (0, _) => "(",
            (_, 0) => "), (",
            _ => ", ",
        };
        // Writing to a string can't fail.
        _ = write!(text, "{before}${}", index + 1);
    }
    text + ")"
}

/// The generic driver can't read SQLite's booleans.
pub struct Flag(pub bool);

impl From<Flag> for bool {
    fn from(flag: Flag) -> bool {
        flag.0
    }
}

/// A set of names, a line each.
pub struct Lines(pub Vec<String>);

impl From<Lines> for Vec<String> {
    fn from(Lines(mut lines): Lines) -> Vec<String> {
        lines.sort();
        lines
    }
}
