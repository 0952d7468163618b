//! Which files are test files, and which shard gets each.

use std::collections::HashMap;
use std::path::Path;

use benchyard_agent::files::matcher;
use benchyard_agent::protocol::Entry;

use crate::job::WORK;
use crate::progress::plain;

/// What pytest, Jest, Vitest, Playwright, RSpec and PHPUnit look for.
const USUAL: [&str; 4] =
    ["**/{test_*,*_test}.py", "**/*.{test,spec}.{js,jsx,mjs,cjs,ts,tsx}", "**/*_spec.rb", "**/*Test.php"];
/// Other people's tests.
const FOREIGN: &str = "**/{node_modules,vendor,site-packages,.*}";

// One shard may get them all, as arguments.
const MAX_FILES: usize = 10_000;
const MAX_NAME_BYTES: usize = 1 << 20;
const MAX_PATH_BYTES: usize = 1024;

/// A test file, and the milliseconds that it takes.
pub type Timed = (String, u64);

pub struct Selection {
    /// For the bench to list.
    pub globs: Vec<String>,
    excluded: Vec<String>,
    is_default: bool,
}

impl Selection {
    pub fn of(test_files: &[String]) -> Selection {
        let mut globs: Vec<_> = test_files.iter().filter(|glob| !glob.starts_with('!')).cloned().collect();
        let mut excluded: Vec<_> = test_files.iter().filter_map(|glob| Some(glob.strip_prefix('!')?.into())).collect();
        let is_default = globs.is_empty();
        if is_default {
            globs.extend(USUAL.map(String::from));
            excluded.push(FOREIGN.into());
        }
        Selection { globs, excluded, is_default }
    }

    /// The test files among those listed, sorted. There is at least one.
    pub fn choose(&self, mut listed: Vec<Entry>) -> Result<Vec<String>, String> {
        // A mistyped glob must not let a run pass without its files.
        let unmatched = (0..self.globs.len()).find(|glob| !listed.iter().any(|entry| entry.globs.contains(glob)));
        if let Some(glob) = unmatched.filter(|_| !self.is_default) {
            return Err(format!(
                "no test file matches `{}` in {WORK}; mend the glob, or bring the files with the upload or the checkout",
                self.globs[glob]
            ));
        }
        for excluded in self.excluded.iter().filter_map(|glob| matcher(glob).ok()) {
            listed.retain(|entry| !Path::new(&entry.path).ancestors().any(|above| excluded.is_match(above)));
        }
        let mut files: Vec<_> = listed.into_iter().map(|entry| entry.path).collect();
        files.sort();
        let is_odd = |file: &&String| {
            file.len() > MAX_PATH_BYTES || file.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER)
        };
        let mend = "name the test files with `test_files` or `--test-files`";
        if files.is_empty() {
            Err(format!("no test file in {WORK} matches `{}` and is not excluded; {mend}", self.globs.join("`, `")))
        } else if files.len() > MAX_FILES || files.iter().map(String::len).sum::<usize>() > MAX_NAME_BYTES {
            Err(format!("{} test files match, and the most is {MAX_FILES}, or 1MiB of names; {mend}", files.len()))
        } else if let Some(odd) = files.iter().find(is_odd) {
            Err(format!(
                "the name of the test file `{:.200}` is not one line of UTF-8 within 1KiB; rename or exclude it",
                plain(odd)
            ))
        } else {
            Ok(files)
        }
    }
}

/// Gives the longest file that is left to the shard with the least work. No shard is empty, so there
/// may be fewer than `count`. A new file counts as an average one.
pub fn split(files: &[String], durations: &HashMap<String, u64>, count: usize) -> Vec<Vec<Timed>> {
    let known: Vec<_> = files.iter().filter_map(|file| durations.get(file).copied()).collect();
    let average = known.iter().sum::<u64>() / known.len().max(1) as u64;
    let timed = |file: &String| (file.clone(), durations.get(file).copied().unwrap_or(average).max(1));
    let mut files: Vec<Timed> = files.iter().map(timed).collect();
    files.sort_by_key(|(_, millis)| std::cmp::Reverse(*millis));
    let mut shards = vec![(0, Vec::new()); count.min(files.len())];
    for file in files {
        if let Some((load, share)) = shards.iter_mut().min_by_key(|(load, _)| *load) {
            *load += file.1;
            share.push(file);
        }
    }
    shards.iter_mut().for_each(|(_, share)| share.sort());
    shards.into_iter().map(|(_, share)| share).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn choose(globs: &[&str], files: &[&str]) -> Result<String, String> {
        let dir = tempfile::tempdir().unwrap();
        for path in files.iter().map(|file| dir.path().join(file)) {
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, "")).unwrap();
        }
        let selection = Selection::of(&globs.iter().map(|glob| glob.to_string()).collect::<Vec<_>>());
        selection.choose(benchyard_agent::files::list(dir.path(), &selection.globs).unwrap()).map(|all| all.join(" "))
    }

    #[test]
    fn test_files_are_those_named_or_the_usual_ones() {
        let files = [
            "test_a.py",
            "t/conftest.py",
            "t/slow/b_test.py",
            "ui/c.spec.ts",
            "node_modules/d.test.js",
            ".venv/test_e.py",
        ];
        assert_eq!(choose(&[], &files).unwrap(), "t/slow/b_test.py test_a.py ui/c.spec.ts");
        assert_eq!(choose(&["!t/slow"], &files).unwrap(), "test_a.py ui/c.spec.ts");
        assert_eq!(choose(&["t", "t/**/*.py", "!**/conftest.py"], &files).unwrap(), "t/slow/b_test.py");
        assert!(choose(&["t", "iu/*"], &files).unwrap_err().contains("no test file matches `iu/*`"));
        assert!(choose(&["t", "!t"], &files).unwrap_err().contains("is not excluded"));
        assert!(choose(&[], &["README"]).unwrap_err().contains("--test-files"));
        assert!(choose(&["*"], &["a\nb"]).unwrap_err().contains("not one line"));
    }

    #[test]
    fn a_new_file_counts_as_an_average_one_and_a_removed_one_not_at_all() {
        let durations = [("a", 50), ("b", 10), ("gone", 9000)].map(|(file, millis)| (file.to_owned(), millis)).into();
        let shards = split(&["a", "b", "new"].map(String::from), &durations, 2);
        assert_eq!(shards, [vec![("a".to_owned(), 50)], vec![("b".into(), 10), ("new".into(), 30)]]);
    }

    proptest! {
        #[test]
        fn each_file_goes_to_one_shard_and_no_shard_is_a_file_behind(
            recorded in prop::collection::vec(prop::option::of(0..10_000u64), 1..60),
            count in 1..12usize,
        ) {
            let files: Vec<_> = (0..recorded.len()).map(|number| format!("{number:02}")).collect();
            let durations = files.iter().zip(recorded).filter_map(|(file, millis)| Some((file.clone(), millis?)));
            let shards = split(&files, &durations.collect(), count);
            let mut dealt: Vec<_> = shards.iter().flatten().map(|(file, _)| file.clone()).collect();
            dealt.sort();
            prop_assert_eq!((&dealt, shards.len()), (&files, count.min(files.len())));
            let load = |share: &Vec<Timed>| share.iter().map(|(_, millis)| millis).sum::<u64>();
            for share in &shards {
                let shortest = share.iter().map(|(_, millis)| millis).min().unwrap();
                prop_assert!(load(share) - shortest <= shards.iter().map(load).min().unwrap());
            }
        }
    }
}
