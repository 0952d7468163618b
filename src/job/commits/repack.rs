//! Merges a copy's small packs. Each fetch adds one, and libgit2 searches them all for an object.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use git2::Oid;

use crate::lab::{Bare, Remote};

const SMALL: u64 = 1 << 20;
const AT_ONCE: usize = 64;

pub fn packs(copy: &Path) -> impl Iterator<Item = (PathBuf, u64)> + use<> {
    let files = fs::read_dir(copy.join("objects/pack")).into_iter().flatten().flatten();
    let packs = files
        .filter(|file| file.path().extension() == Some("pack".as_ref()) && file.path().with_extension("idx").exists());
    packs.filter_map(|pack| Some((pack.path(), pack.metadata().ok()?.len())))
}

/// An index of version 2: eight bytes, 256 running counts, and then the ids.
fn objects(index: &[u8]) -> Option<Vec<Oid>> {
    let (counts, ids) = index.strip_prefix(b"\xfftOc\0\0\0\x02")?.split_at_checked(256 * 4)?;
    let count = u32::from_be_bytes(*counts.last_chunk()?) as usize;
    ids.get(..count * 20)?.chunks(20).map(|id| Oid::from_bytes(id).ok()).collect()
}

/// Keeps every object, since a re-run may need a commit that was pushed away. A reader that misses
/// a pack looks again, and finds the new one. This blocks.
pub fn repack(copy: &Path) -> Result<()> {
    let small: Vec<_> = packs(copy).filter(|(_, size)| *size < SMALL).map(|(pack, _)| pack).take(AT_ONCE).collect();
    if small.len() < AT_ONCE {
        return Ok(());
    }
    let merge = |repository: &git2::Repository| {
        let (mut builder, folder) = (repository.packbuilder()?, copy.join("objects/pack"));
        for pack in &small {
            let ids = objects(&fs::read(pack.with_extension("idx"))?).context("an index is damaged")?;
            ids.into_iter().try_for_each(|id| builder.insert_object(id, None))?;
        }
        builder.write(&folder, 0o444)?;
        let merged = folder.join(format!("pack-{}.pack", builder.name()?.context("the new pack has no name")?));
        [&merged, &merged.with_extension("idx"), &folder].iter().try_for_each(|path| File::open(path)?.sync_all())?;
        // After a crash, the merged pack may be among the small ones.
        for pack in small.iter().filter(|pack| **pack != merged) {
            fs::remove_file(pack.with_extension("idx")).and_then(|()| fs::remove_file(pack))?;
        }
        Ok(())
    };
    let bare = Bare { dir: copy.into(), remote: Remote::default() };
    bare.signed_in(merge)
        .with_context(|| format!("cannot repack {}; delete it while the server is stopped", copy.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_packs_become_one_under_a_reader() {
        let dir = tempfile::tempdir().unwrap();
        let [source, copy] = ["source", "copy"].map(|name| git2::Repository::init_bare(dir.path().join(name)).unwrap());
        let fetch = |number: usize| {
            let (id, mut builder) = (source.blob(&number.to_be_bytes()).unwrap(), source.packbuilder().unwrap());
            builder.insert_object(id, None).unwrap();
            builder.write(&copy.path().join("objects/pack"), 0o444).unwrap();
            id
        };
        let ids: Vec<_> = (0..AT_ONCE).map(fetch).collect();
        copy.find_blob(ids[0]).unwrap();
        repack(copy.path()).unwrap();
        assert_eq!(packs(copy.path()).count(), 1);
        for (number, id) in ids.into_iter().enumerate() {
            assert_eq!(copy.find_blob(id).unwrap().content(), number.to_be_bytes());
        }
    }
}
