//! Typed ids. They are random, so no name is ever used twice.

use std::fmt;
use std::str::FromStr;

/// Crockford's base 32, in lower case, so that ids fit host names.
const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const LENGTH: u32 = 12;

#[derive(Debug, thiserror::Error)]
#[error("`{text}` is not a {what} id; those look like `{prefix}0a1b2c3d4e5f`")]
pub struct BadId {
    text: String,
    what: &'static str,
    prefix: &'static str,
}

pub fn random<const N: usize>() -> [u8; N] {
    #[cfg(test)]
    if let Some(seeded) = crate::seeded::random() {
        return seeded;
    }
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel has random numbers");
    bytes
}

macro_rules! id {
    ($name:ident, $what:literal, $prefix:literal) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
        #[schema(value_type = String)]
        pub struct $name(u64);

        impl $name {
            /// The same for the same words.
            pub fn derived(words: &[&str]) -> Self {
                let hash = <sha2::Sha256 as sha2::Digest>::digest(words.join("\0"));
                Self(u64::from_le_bytes(std::array::from_fn(|index| hash[index])) >> (64 - 5 * LENGTH))
            }

            pub fn random() -> Self {
                Self(u64::from_le_bytes(random()) >> (64 - 5 * LENGTH))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str($prefix)?;
                (0..LENGTH).rev().try_for_each(|place| {
                    fmt::Write::write_char(f, DIGITS[(self.0 >> (5 * place)) as usize % 32].into())
                })
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let digits = text.strip_prefix($prefix).filter(|digits| digits.len() == LENGTH as usize);
                let value = |sum: u64, digit| Some(sum << 5 | DIGITS.iter().position(|&known| known == digit)? as u64);
                let id = digits.and_then(|digits| digits.bytes().try_fold(0, value));
                id.map(Self).ok_or_else(|| BadId { text: text.into(), what: $what, prefix: $prefix })
            }
        }

        serde_as_text!($name);
    };
}

/// Serialises a type through its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

id!(InstallationId, "installation", "");
id!(SnapshotId, "snapshot", "s-");
id!(BenchId, "bench", "b-");
id!(LeaseId, "lease", "l-");
id!(RunId, "run", "r-");
id!(ProcessId, "process", "p-");
id!(MessageId, "message", "m-");
id!(ServerId, "server", "");
id!(IncidentId, "incident", "i-");

/// A hash of a test's suite and name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct TestId(pub i64);

impl TestId {
    pub fn of(suite: &str, name: &str) -> TestId {
        use aws_lc_rs::digest::{SHA256, digest};
        // Unlike sha2, this has vector code for CPUs without SHA instructions.
        let hash = digest(&SHA256, &[&suite.len().to_le_bytes(), suite.as_bytes(), name.as_bytes()].concat());
        TestId(i64::from_le_bytes(std::array::from_fn(|index| hash.as_ref()[index])))
    }
}

impl fmt::Display for TestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t-{:016x}", self.0)
    }
}

impl FromStr for TestId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<TestId, BadId> {
        let digits = text.strip_prefix("t-").filter(|digits| digits.len() == 16);
        let id = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        id.map(|id| TestId(id.cast_signed())).ok_or_else(|| BadId { text: text.into(), what: "test", prefix: "t-9f8e" })
    }
}

serde_as_text!(TestId);

/// One of the times that a snapshot's build freezes its machine. It starts the names of the parts that this makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FreezeId {
    pub snapshot: SnapshotId,
    pub number: u32,
}

impl From<SnapshotId> for FreezeId {
    fn from(snapshot: SnapshotId) -> FreezeId {
        FreezeId { snapshot, number: 0 }
    }
}

impl fmt::Display for FreezeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => write!(f, "{}", self.snapshot),
            number => write!(f, "{}.{number}", self.snapshot),
        }
    }
}

impl FromStr for FreezeId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<FreezeId> {
        let (snapshot, number) = text.split_once('.').unwrap_or((text, "0"));
        Ok(FreezeId { snapshot: snapshot.parse()?, number: number.parse()? })
    }
}

serde_as_text!(FreezeId);

impl LeaseId {
    /// Ends the names of the benches of a lease that has no name.
    pub fn suffix(self) -> String {
        self.to_string().replacen('l', "", 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_only_as_its_own_kind() {
        let bench = BenchId::random();
        assert_eq!(bench.to_string().parse::<BenchId>().unwrap(), bench);
        assert_eq!("b-00000000001z".parse::<BenchId>().unwrap(), BenchId(63));
        for text in [&bench.to_string(), "l-short", "l-00000000000i", "l-../../../etc"] {
            assert!(text.parse::<LeaseId>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_ids() {
        crate::fuzz::check(&["r-0a1b2c3d4e5z"], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            text.parse::<RunId>().inspect(|id| assert_eq!(id.to_string(), text)).is_ok()
        });
    }
}
