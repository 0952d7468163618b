//! Globs for refs, changed paths and a run's files.

use std::path::{Component, Path};

use benchyard_agent::files::matcher;
use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, Serialize};

use crate::lab::fields::Field;

pub const MAX_GLOBS: usize = 100;
const MAX_LENGTH: usize = 1024;

/// `*` stays within a segment and `**` crosses them. One that starts with `!` excludes, the last
/// match decides, and a list that starts with an exclusion starts from everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Patterns(pub Vec<String>);

impl Patterns {
    pub fn all() -> Patterns {
        Patterns(vec!["**".into()])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An empty list matches nothing.
    pub fn matcher(&self) -> impl Fn(&str) -> bool + Send + Sync + use<> {
        let compile = |text: &String| Some((matcher(text.trim_start_matches('!')).ok()?, !text.starts_with('!')));
        let globs: Vec<_> = self.0.iter().filter_map(compile).collect();
        let otherwise = globs.first().is_some_and(|(_, includes)| !includes);
        move |text| globs.iter().rfind(|(glob, _)| glob.is_match(text)).map_or(otherwise, |(_, includes)| *includes)
    }

    /// The first that names just one thing.
    pub(super) fn first_literal(&self) -> Option<&String> {
        self.0.iter().find(|text| !text.contains(['*', '?', '[', '{', '!']))
    }

    pub(super) fn read(field: Field<'_>) -> Option<Patterns> {
        globs(field, |text| check_glob(text.trim_start_matches('!'), text).map(|()| text.to_owned())).map(Patterns)
    }
}

/// Every glob passes here before it is used, because [`matcher`] panics on one that is too much for a regex.
pub(super) fn check_glob(glob: &str, written: &str) -> Result<(), String> {
    if glob.len() > MAX_LENGTH {
        return Err(format!("the glob `{written:.40}...` is over {MAX_LENGTH} bytes; split it into several"));
    }
    let parsed = GlobBuilder::new(glob).literal_separator(true).build();
    let parsed = parsed.map_err(|error| format!("`{written}` is not a glob: {}", error.kind()))?;
    GlobSet::new([parsed]).map(drop).map_err(|_| format!("the glob `{written:.40}...` nests too deeply; flatten it"))
}

pub(super) fn globs(field: Field<'_>, check: impl Fn(&str) -> Result<String, String>) -> Option<Vec<String>> {
    if field.items().count() > MAX_GLOBS {
        return field.refuse(format!("`{}` takes at most {MAX_GLOBS} globs", field.key));
    }
    Some(field.items().filter_map(|item| check(item.text()?).map_err(|why| item.complain(why)).ok()).collect())
}

/// A glob for files of a run, made relative to the working folder.
pub fn tidy_glob(glob: &str) -> Result<String, String> {
    let parts = Path::new(glob.strip_prefix("/work/").unwrap_or(glob)).components();
    let parts = parts.filter(|part| *part != Component::CurDir).map(|part| match part {
        Component::Normal(part) => part.to_str().filter(|part| !part.contains('\0')),
        _ => None,
    });
    let leaves = || format!("`{glob}` leaves the working folder /work; have the command copy the files into it");
    let tidy = parts.collect::<Option<Vec<_>>>().ok_or_else(leaves)?.join("/");
    check_glob(&tidy, glob)?;
    Ok(if tidy.is_empty() { "**".into() } else { tidy })
}

/// The same for test files, where a leading `!` excludes.
pub fn tidy_test_glob(glob: &str) -> Result<String, String> {
    glob.strip_prefix('!').map_or_else(|| tidy_glob(glob), |excluded| Ok(format!("!{}", tidy_glob(excluded)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_that_passes_can_be_compiled() {
        let nested = |depth| "{a,b".repeat(depth) + &"}".repeat(depth);
        assert!(tidy_glob(&nested(99)).unwrap_err().contains("nests too deeply"));
        assert!(tidy_glob(&"?".repeat(1 << 20)).unwrap_err().contains("is over 1024 bytes"));
        for glob in (75..90).map(nested).chain(["*?".repeat(MAX_LENGTH / 2)]) {
            assert!(tidy_glob(&glob).is_err() || matcher(&glob).is_ok());
        }
    }

    #[test]
    fn the_last_match_decides() {
        for (globs, text, expected) in [
            (&["release/*"][..], "release/1.0", true),
            (&["release/*"], "release/1.0/fix", false),
            (&["src/**", "!**/*.md"], "src/a/b.rs", true),
            (&["src/**", "!**/*.md"], "src/a/b.md", false),
            (&["!docs/**"], "src/a.rs", true),
            (&[], "main", false),
        ] {
            let patterns = Patterns(globs.iter().map(|glob| glob.to_string()).collect());
            assert_eq!(patterns.matcher()(text), expected, "{globs:?} {text}");
        }
    }
}
