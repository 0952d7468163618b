//! Packs a recipe's folder for a playbook.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Sha256Hex;
use super::folder::{self, MAX_FILE, Root};
use super::library::yaml_stem;
use super::source::Kind;

const MAX_ENTRIES: usize = 10_000;

/// A recipe's whole folder but for `recipe.yaml`: there is no telling which files a playbook reads.
#[derive(Serialize)]
pub struct Tree {
    #[serde(skip)]
    pub tar: Bytes,
    /// Of the entries, and not of `tar`, whose bytes a new tar crate may change.
    sum: Sha256Hex,
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sum)
    }
}

impl Tree {
    /// Of roots that have the same path, the first counts.
    pub(super) fn pack(roots: &[Root<'_>]) -> Result<Tree> {
        let (mut archive, mut sum) = (tar::Builder::new(Vec::new()), Sha256::new());
        for (path, (kind, root)) in entries(roots)? {
            let (source, whole) = (root.files.source, folder::join(&root.path, &path));
            let unreadable = || format!("`{}` can't be read", root.shown(&path));
            let mut header = tar::Header::new_gnu();
            let (mode, content) = match kind {
                Kind::File => {
                    let content = root.load(&path, MAX_FILE).map_err(|why| anyhow!(why))?;
                    let mode = if source.is_executable(&whole).with_context(unreadable)? { 0o755 } else { 0o644 };
                    header.set_mode(mode);
                    header.set_size(content.len() as u64);
                    archive.append_data(&mut header, &path, &content[..]).with_context(unreadable)?;
                    (mode, content)
                }
                Kind::Link => {
                    let target = source.target(&whole).with_context(unreadable)?;
                    // Ansible would pass over a dangling `group_vars` in silence.
                    ensure!(
                        target.starts_with('/') || folder::inside(&format!("{path}/.."), &target).is_some(),
                        "`{}` links to `{target}`, outside the folder that the bench gets; \
                         put the files themselves there, or name a folder further up in `from`",
                        root.shown(&path)
                    );
                    header.set_entry_type(tar::EntryType::Symlink);
                    header.set_mode(0o777);
                    header.set_size(0);
                    archive.append_link(&mut header, &path, &target).with_context(unreadable)?;
                    (0o777, target.into_bytes())
                }
                // Git has no empty folders, and submodules are not fetched.
                Kind::Folder | Kind::Other => continue,
            };
            sum.update(format!("{path}\0{mode:o}\0{}\0", content.len()));
            sum.update(content);
        }
        Ok(Tree { tar: archive.into_inner()?.into(), sum: hex::encode(sum.finalize()) })
    }
}

fn entries<'a>(roots: &'a [Root<'a>]) -> Result<BTreeMap<String, (Kind, &'a Root<'a>)>> {
    let mut all = BTreeMap::new();
    for root in roots {
        let mut folders = vec![String::new()];
        while let Some(above) = folders.pop() {
            for (name, kind) in root.files.list(&folder::join(&root.path, &above))?.iter() {
                // Git itself writes none of these names, but a tree made by hand can hold them.
                let odd = matches!(name.as_str(), "." | ".." | ".git") || name.contains('/');
                if odd || (above.is_empty() && yaml_stem(name) == Some("recipe")) {
                    continue;
                }
                let path = folder::join(&above, name);
                let (upper, _) = *all.entry(path.clone()).or_insert((*kind, root));
                ensure!(
                    all.len() <= MAX_ENTRIES && path.len() <= 1024,
                    "`{}` has over {MAX_ENTRIES} files and folders, or too long a path; give the playbook a smaller folder",
                    root.shown("")
                );
                if (upper, *kind) == (Kind::Folder, Kind::Folder) {
                    folders.push(path);
                }
            }
        }
    }
    Ok(all)
}
