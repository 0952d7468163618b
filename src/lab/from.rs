//! A recipe's `from`: a folder of another repository, at a pinned commit.

use super::fields::Field;
use super::folder::{self, Miss, Root};
use super::library::yaml_stem;
use super::node::Node;
use super::repositories::{Lookup, Pin};
use super::source::{Files, Kind};
use crate::yaml;

pub const KEYS: &[&str] = &["git", "commit", "path"];

pub struct Origin {
    pub pin: Pin,
    /// Empty for the repository's top.
    pub path: String,
}

impl Origin {
    pub fn read(from: Field<'_>) -> Option<Origin> {
        if let Some(moving) =
            ["branch", "tag", "ref"].iter().find_map(|key| from.is_map().then(|| from.open_map()?.get(key))?)
        {
            return moving.refuse(format!("a {} can move, {PIN_IT}", moving.key));
        }
        let fields = from.map(KEYS)?;
        let required = |key, mend| fields.get(key).or_else(|| fields.lacks(&format!("`from` needs `{key}`: {mend}")));
        let address = required("git", "the repository's URL").and_then(Field::address);
        let commit = required("commit", "the 40 hex digits that `git ls-remote URL` prints").and_then(commit);
        let path = fields.get("path").map_or(Some(String::new()), |path| {
            let outside = || path.refuse("`path` is outside the repository; start at its top, without a `/` first");
            folder::inside("", path.text()?).or_else(outside)
        });
        Some(Origin { pin: Pin { address: address?, commit: commit? }, path: path.filter(|_| !fields.misspelt)? })
    }

    /// Gives `read` the folder, and its `recipe.yaml` if it has one.
    pub fn open<T>(
        &self,
        from: Field<'_>,
        lab: &Files<'_>,
        lookup: &Lookup<'_>,
        read: impl FnOnce(Root<'_>, Option<&Node>) -> Option<T>,
    ) -> Option<T> {
        let opened = lookup.open(&self.pin, |source| {
            let label = format!("{}@{:.12}/", self.pin.address, self.pin.commit);
            let top = Root { files: &lab.beside(source), path: String::new(), label };
            match top.find(&self.path, Kind::Folder) {
                Ok(()) => {}
                Err(Miss::Unusable(why)) => return from.refuse(why),
                Err(Miss::Absent(mend)) => {
                    let mend = if mend.is_empty() { "; `path` starts at the repository's top" } else { &mend };
                    return from.refuse(format!("there is no `{}`{mend}", top.shown(&self.path)));
                }
            }
            let root = Root { path: self.path.clone(), ..top };
            let document = match recipe_file(&root).map_err(|why| from.complain(why)).ok()? {
                Some((file, bytes)) => Some(lab.parse(&file, &bytes).map_err(|fault| from.report.add(fault)).ok()?),
                None => None,
            };
            read(root, document.as_ref())
        });
        opened.unwrap_or_else(|why| from.refuse(why))
    }
}

const PIN_IT: &str = "which would change the role without a commit to the lab; \
    write `commit` with the 40 hex digits that `git ls-remote URL` prints";

fn commit(field: Field<'_>) -> Option<String> {
    let text = field.text()?;
    let is_hex = text.bytes().all(|digit| digit.is_ascii_hexdigit());
    match text.len() {
        40 if is_hex => Some(text.to_ascii_lowercase()),
        4..40 if is_hex => field.refuse(format!(
            "`{text}` is a short id, which another commit can come to share; write all 40 digits, as `git rev-parse {text}` prints them"
        )),
        length if is_hex => field.refuse(format!("a commit's id has 40 hex digits, but here are {length}; copy it again")),
        _ => field.refuse(format!("`{text}` is not a commit's id. A branch or tag can move, {PIN_IT}")),
    }
}

/// Its name for messages, and its content.
fn recipe_file(root: &Root<'_>) -> Result<Option<(String, Vec<u8>)>, String> {
    let listing = root.files.list(&root.path).map_err(|error| format!("{error:#}"))?;
    let found: Vec<_> = listing.iter().filter(|(file, _)| yaml_stem(file) == Some("recipe")).collect();
    match found[..] {
        [] => Ok(None),
        [(file, Kind::File)] => Ok(Some((root.shown(file), root.load(file, yaml::MAX_BYTES as u64)?))),
        [(file, kind)] => Err(format!("`{}` {}", root.shown(file), kind.instead_of("recipe"))),
        [(first, _), (second, _), ..] => {
            Err(format!("`{}` and `{second}` both define the recipe; pin a commit with one", root.shown(first)))
        }
    }
}
