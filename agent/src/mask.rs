//! Hides secrets in a stream, wherever its chunks happen to end.

use std::borrow::Cow;

use memchr::memmem::Finder;

pub struct Mask {
    secrets: Vec<Finder<'static>>,
    /// The stream's end, while it may still turn out to begin a secret.
    held: Vec<u8>,
    /// How much of `held` belongs to a secret whose stars are already out.
    hidden: usize,
}

impl Mask {
    /// Each line of a secret is hidden on its own, since programs indent and re-end lines.
    pub fn new(secrets: &[String]) -> Self {
        let lines = secrets.iter().flat_map(|secret| secret.lines()).map(str::trim);
        let secrets = lines.filter(|line| !line.is_empty()).map(|line| Finder::new(line).into_owned());
        Mask { secrets: secrets.collect(), held: Vec::new(), hidden: 0 }
    }

    pub fn text(secrets: &[String], text: &str) -> String {
        String::from_utf8_lossy(&Mask::new(secrets).push(text.as_bytes(), true)).into_owned()
    }

    /// What can be shown now. The `last` chunk holds nothing back.
    pub fn push<'a>(&mut self, chunk: &'a [u8], last: bool) -> Cow<'a, [u8]> {
        if self.secrets.is_empty() {
            return chunk.into();
        }
        self.held.extend_from_slice(chunk);
        let text = &self.held;
        let undecided = self.secrets.iter().filter(|_| !last).filter_map(|secret| {
            let secret = secret.needle();
            (text.len().saturating_sub(secret.len() - 1)..text.len()).find(|&at| secret.starts_with(&text[at..]))
        });
        let cut = undecided.min().unwrap_or(text.len());
        let mut found = Vec::new();
        for secret in &self.secrets {
            let mut from = 0;
            while let Some(at) = secret.find(&text[from..]).map(|at| from + at).filter(|&at| at < cut) {
                found.push((at, at + secret.needle().len()));
                from = at + 1;
            }
        }
        found.sort_unstable();
        let (mut shown, mut done) = (Vec::with_capacity(cut), self.hidden);
        for (start, end) in found {
            if start >= done {
                shown.extend_from_slice(&text[done..start]);
                shown.extend_from_slice(b"***");
            }
            done = done.max(end);
        }
        shown.extend_from_slice(&text[done.min(cut)..cut]);
        self.hidden = done.saturating_sub(cut);
        self.held.drain(..cut);
        shown.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn overlapping_secrets_and_lines_are_hidden() {
        let secrets = ["abcd".into(), "cdef".into(), "one\r\ntwo\n".into()];
        assert_eq!(Mask::text(&secrets, "<abcdef> two, one abc"), "<***> ***, *** abc");
    }

    #[test]
    fn only_what_may_begin_a_secret_is_held_back() {
        assert_eq!(Mask::new(&["secret".into()]).push(b"a prompt: sec", false), &b"a prompt: "[..]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn chunking_changes_nothing(text in "[abc]{0,40}", secrets in prop::collection::vec("[abc]{1,4}", 1..3), size in 1..6usize) {
            let mut mask = Mask::new(&secrets);
            let mut shown: Vec<u8> = text.as_bytes().chunks(size).flat_map(|chunk| mask.push(chunk, false).into_owned()).collect();
            shown.extend_from_slice(&mask.push(b"", true));
            let shown = String::from_utf8(shown).unwrap();
            prop_assert!(secrets.iter().all(|secret| !shown.contains(secret)));
            prop_assert_eq!(shown, Mask::text(&secrets, &text));
        }
    }
}
