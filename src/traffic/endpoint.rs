//! Which paths are one endpoint: `/books/7` and `/books/8` are `/books/{id}`.

use std::collections::{HashMap, HashSet};

const ID: &str = "{id}";
const NAME: &str = "{name}";
/// With more words than this after one path, they are names of things.
const MAX_WORDS: usize = 40;

/// A number, a date, a UUID, a hash or the like; not `v2` or `oauth2`.
pub fn is_id(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    let is_hex = word.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    digits > 0 && (digits == word.len() || digits >= 4 || is_hex && word.len() >= 8)
}

pub fn fits(template: &str, path: &str) -> bool {
    template.split('/').count() == path.split('/').count()
        && template.split('/').zip(path.split('/')).all(|(wanted, word)| wanted == word || wanted.starts_with('{'))
}

#[derive(Default)]
pub struct Templates {
    /// What has followed each template.
    words: HashMap<String, HashSet<String>>,
    followed_by_names: HashSet<String>,
}

impl Templates {
    /// Takes over what an earlier recording has found out.
    pub fn recall(&mut self, endpoint: &str) {
        let template = endpoint.split_once(' ').map_or(endpoint, |(_, template)| template);
        self.followed_by_names
            .extend(template.match_indices(&format!("/{NAME}")).map(|(at, _)| template[..at].to_owned()));
    }

    /// `None` if it has just found that some words are names, which changes the templates given so far.
    pub fn of(&mut self, path: &str) -> Option<String> {
        let mut template = String::new();
        for word in path.split('/').skip(1) {
            let word = match () {
                () if self.followed_by_names.contains(&template) && !word.is_empty() => NAME,
                () if is_id(word) => ID,
                () => word,
            };
            let words = self.words.entry(template.clone()).or_default();
            if !words.contains(word) && words.insert(word.into()) && words.len() > MAX_WORDS {
                self.followed_by_names.insert(template);
                self.words.clear();
                return None;
            }
            template.extend(["/", word]);
        }
        Some(template)
    }
}
