//! How values read on a page.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};

use crate::moment::Moment;
use crate::units::{ByteSize, Span};

pub trait Brief {
    fn brief(&self) -> String;
}

/// At most two units.
impl Brief for Duration {
    fn brief(&self) -> String {
        match self.as_secs() {
            0 => format!("{}ms", self.as_millis()),
            1..10 => format!("{:.1}s", self.as_secs_f64()),
            seconds => {
                let unit =
                    [(86_400, 3600), (3600, 60)].iter().find(|(from, _)| seconds >= *from).map_or(1, |(_, unit)| *unit);
                Span(Duration::from_secs(seconds / unit * unit)).to_string()
            }
        }
    }
}

/// From now.
impl Brief for Moment {
    fn brief(&self) -> String {
        let (ahead, past) = (self.since(Moment::now()).as_secs(), Moment::now().since(*self).as_secs());
        match (ahead, past) {
            (0, ..60) => "just now".into(),
            (0, ..3600) => format!("{}m ago", past / 60),
            (0, ..86_400) => format!("{}h ago", past / 3600),
            (0, _) => format!("{}d ago", past / 86_400),
            (..600, _) => format!("in {}", Span(Duration::from_secs(ahead))),
            _ => format!("in {}", Duration::from_secs((ahead + 30) / 60 * 60).brief()),
        }
    }
}

pub trait Bytes {
    fn bytes(&self) -> ByteSize;
}

impl Bytes for u64 {
    fn bytes(&self) -> ByteSize {
        ByteSize(*self)
    }
}

impl Bytes for i64 {
    fn bytes(&self) -> ByteSize {
        ByteSize(self.unsigned_abs())
    }
}

pub trait Word {
    fn word(&self) -> String;
}

impl<T: Serialize> Word for T {
    fn word(&self) -> String {
        crate::web::word(self)
    }
}

pub trait Text {
    /// A message as a sentence, in pieces; those that it puts between backticks are marked.
    fn sentence(&self) -> Vec<(bool, String)>;
}

impl Text for str {
    fn sentence(&self) -> Vec<(bool, String)> {
        let mut pieces: Vec<_> = [false, true].into_iter().cycle().zip(self.split('`').map(String::from)).collect();
        // Not a path or a name.
        if pieces[0].1.split_once(' ').is_some_and(|(first, _)| first.chars().all(|c| c.is_ascii_lowercase())) {
            pieces[0].1.get_mut(..1).map(str::make_ascii_uppercase);
        }
        pieces
    }
}

/// Anybody may have written it, and `javascript:` is a link too.
pub fn web_link(link: &Option<String>) -> Option<&str> {
    link.as_deref().filter(|link| link.starts_with("https://") || link.starts_with("http://"))
}

pub fn file_link(run: &crate::ids::RunId, path: &str) -> String {
    format!("api/v1/runs/{run}/file?path={}", form_urlencoded::byte_serialize(path.as_bytes()).collect::<String>())
}

/// As a shell would take it.
pub fn command_line(words: &[String]) -> String {
    format!("{:.300}", shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default())
}

/// A form sends a filter that is not set as an empty value.
pub fn unless_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    let text = Some(String::deserialize(from)?).filter(|text| !text.is_empty());
    text.map(|text| T::deserialize(text.into_deserializer())).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_have_at_most_two_units() {
        let seconds =
            [0.25, 1.26, 59.9, 61.0, 3725.0, 90_061.0].map(|seconds| Duration::from_secs_f64(seconds).brief());
        assert_eq!(seconds, ["250ms", "1.3s", "59s", "1m 1s", "1h 2m", "1d 1h"]);
    }
}
