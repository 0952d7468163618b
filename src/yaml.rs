//! The one way in for YAML, so that every file has the same limits and the same kind of errors.

use serde::de::DeserializeOwned;
use serde_saphyr::{MessageFormatter, NonFiniteFloatPolicy, Options, UserMessageFormatter};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_EVENTS: usize = 100_000;
const MAX_REPLAYED_EVENTS: usize = 20_000;
const MAX_DEPTH: usize = 32;
const MAX_WORD: usize = 128;

/// Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}:{column}: {message}")]
pub struct Error {
    pub file: String,
    pub line: usize,
    pub column: usize,
    pub message: String,
}

impl Error {
    fn new(file: &str, (line, column): (usize, usize), message: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line: line.max(1), column: column.max(1), message: message.into() }
    }
}

/// Reads one document. `file` only names it in errors. An empty file is an empty map.
pub fn parse<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, Error> {
    parse_decoded(file, &decode(file, bytes)?)
}

/// The first half of [`parse`], for a caller that looks positions up in the text.
pub(crate) fn decode(file: &str, bytes: &[u8]) -> Result<String, Error> {
    if bytes.len() > MAX_BYTES {
        let message = "the file is larger than 1MiB; split it";
        return Err(Error::new(file, (1, 1), message));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let before = text.split('\u{fffd}').next().unwrap_or_default();
        let (lines, columns) = extent(before);
        let message = "this is not UTF-8; save the file as UTF-8";
        return Err(Error::new(file, (lines + 1, columns + 1), message));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The number of line breaks in `text`, and of characters after the last one.
pub(crate) fn extent(text: &str) -> (usize, usize) {
    let last = text.rsplit('\n').next().unwrap_or_default();
    (text.matches('\n').count(), last.chars().count())
}

/// The second half of [`parse`].
pub(crate) fn parse_decoded<T: DeserializeOwned>(file: &str, text: &str) -> Result<T, Error> {
    let empty = text.lines().all(|line| {
        let code = line.split('#').next().unwrap_or_default();
        matches!(code.trim(), "" | "---" | "...")
    });
    let text = if empty { "{}" } else { text };
    serde_saphyr::from_str_with_options(text, options()).map_err(|error| {
        let at = error.location();
        let at = at.map_or((1, 1), |at| (at.line() as usize, at.column() as usize));
        // It looks like a space, so no other message would make sense.
        let after_key = |(line, text): (usize, &str)| {
            let (key, value) = text.split('#').next()?.split_once(':')?;
            value.starts_with('\u{a0}').then(|| (line, key.chars().count() + 2))
        };
        match (1..=at.0).zip(text.lines()).find_map(after_key) {
            Some(at) => Error::new(file, at, "this is a no-break space; type an ordinary one"),
            None => Error::new(file, at, explain(error.original_error())),
        }
    })
}

fn options() -> Options {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_events = MAX_EVENTS;
    budget.max_depth = MAX_DEPTH;
    budget.max_aliases = 1000;
    budget.max_total_scalar_bytes = 4 * MAX_BYTES;
    // The absolute limits suffice, and one anchor used many times is ordinary.
    budget.enforce_alias_anchor_ratio = false;

    let mut options = Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_REPLAYED_EVENTS;
    options.strict_booleans = true;
    // An ignored tag would turn `unless: !test` into something else in silence.
    options.reject_unsupported_tags = true;
    // A commit id such as 12e4567 looks like a float beyond all range.
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;
    options.with_snippet = false;
    options.emit_comments = false;
    options
}

fn explain(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error as E;
    match error {
        E::SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        E::SerdeUnknownVariant { variant, expected, .. } => unknown("value", variant, expected),
        E::SerdeMissingField { field, .. } => format!("`{field}` is missing; add it"),
        E::DuplicateMappingKey { key: Some(key), .. } => {
            format!("the key `{key}` is there twice; remove one")
        }
        E::InvalidBooleanStrict { .. } => "expected `true` or `false`".to_owned(),
        E::MultipleDocuments { .. } => "a file holds one document; remove the `---`".to_owned(),
        E::UnsupportedTag { .. } => "YAML reads a leading `!` as a tag; quote the value".to_owned(),
        E::UnknownAnchor { .. } => "YAML reads a leading `*` as an alias; quote the value".to_owned(),
        // The parser doesn't say which type it was reading, and a bare password is the usual slip.
        E::Unexpected { expected: "mapping start", .. } => {
            "expected `{ key: value }` here; a password or token is written `{ env: NAME }` or `{ file: PATH }`"
                .to_owned()
        }
        E::Budget { .. } | E::AliasReplayLimitExceeded { .. } => format!(
            "the file has too many values or aliases, or nests deeper than {MAX_DEPTH} levels; \
             simplify or split it"
        ),
        other => {
            let message = UserMessageFormatter.format_message(other);
            if message.contains("mapping values are not allowed") {
                return format!("{message}; check the indentation, and quote a value with `: `");
            }
            message.replace("string scalar", "text")
        }
    }
}

/// Says that `word` is none of `known`, with the nearest of them or else all.
pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    let mut mend = did_you_mean(word, known.iter().copied());
    if mend.is_empty() && !known.is_empty() {
        mend = format!("; expected one of: {}", known.join(", "));
    }
    format!("unknown {what} `{word}`{mend}")
}

/// Returns "; did you mean `x`?" for the nearest known word, or nothing if none is near.
pub fn did_you_mean<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    // Comparing takes the square of the length.
    if word.len() > MAX_WORD {
        return String::new();
    }
    let lower = word.to_lowercase();
    let allowed = (word.len() / 3).clamp(1, 4);
    known
        .into_iter()
        .filter(|other| *other != word && other.len().abs_diff(word.len()) <= allowed)
        .map(|other| (strsim::osa_distance(&lower, &other.to_lowercase()), other))
        .filter(|(distance, _)| *distance <= allowed)
        .min()
        .map(|(_, other)| format!("; did you mean `{other}`?"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Span;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        listen: String,
        debug: bool,
        poll: Option<Span>,
        kind: Option<Kind>,
    }

    #[derive(Debug, PartialEq, serde::Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Kind {
        Podman,
    }

    fn error(bytes: impl AsRef<[u8]>) -> String {
        let error = parse::<Settings>("s.yaml", bytes.as_ref()).unwrap_err();
        error.to_string()
    }

    #[test]
    fn reads_what_windows_editors_write() {
        let text = "\u{feff}listen: |\r\n  a\r\n  b\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            assert_eq!(parse::<Settings>("s", bytes).unwrap().listen, "a\nb\n");
        }
    }

    #[test]
    fn odd_line_ends_and_spaces_are_not_misread() {
        let read = |text: &str| parse::<std::collections::BTreeMap<String, u8>>("f", text.as_bytes());
        assert_eq!(read("# note\ra: 1\r").unwrap()["a"], 1);
        assert_eq!(
            read("a:\u{a0}1\nb: 2").unwrap_err().to_string(),
            "f:1:3: this is a no-break space; type an ordinary one"
        );
        assert!(read("# note:\u{a0}a\nb: [").unwrap_err().to_string().starts_with("f:2:"));
    }

    #[test]
    fn an_empty_file_is_an_empty_map() {
        for text in ["", "# nothing\n", "---\n"] {
            assert_eq!(parse("s", text.as_bytes()), Ok(Settings::default()));
        }
    }

    #[test]
    fn errors_give_place_and_mend() {
        let cases: [(&[u8], &str); 7] = [
            (b"\nlisen: a", "2:1: unknown key `lisen`; did you mean `listen`?"),
            (b"kind: podmn", "1:7: unknown value `podmn`; did you mean `podman`?"),
            (b"debug: yes", "1:8: expected `true` or `false`"),
            (b"listen: */5", "1:9: YAML reads a leading `*` as an alias; quote the value"),
            (b"poll: 30", "1:7: `30` has no unit; write `30s` or `30m`"),
            (b"listen: a\nlisten: b", "2:1: the key `listen` is there twice; remove one"),
            (b"\nlisten: \xe9", "2:9: this is not UTF-8; save the file as UTF-8"),
        ];
        for (text, expected) in cases {
            assert_eq!(error(text), format!("s.yaml:{expected}"));
        }
        assert_eq!(error(vec![b' '; MAX_BYTES + 1]), "s.yaml:1:1: the file is larger than 1MiB; split it");
    }

    #[test]
    fn runaway_aliases_and_nesting_are_refused() {
        let mut aliases = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..30 {
            aliases += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        }
        for text in [aliases, "[".repeat(40) + &"]".repeat(40)] {
            let error = parse::<serde_json::Value>("s", text.as_bytes()).unwrap_err();
            assert!(error.message.starts_with("the file has too many"), "{error}");
        }
    }
}
