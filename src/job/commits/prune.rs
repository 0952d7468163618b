//! Applies `retention.repositories` to the server's copies. All of it blocks.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::copy::{FOLDER, place};
use super::repack::{packs, repack};
use crate::job::Runs;
use crate::job::folder::remove_folder;
use crate::settings::{Limits, Unused};

impl Runs {
    /// Spares the copies that a job names, and those that were used within `spared`.
    pub(in crate::job) fn prune_copies(&self, spared: Duration) -> Result<()> {
        let (settings, jobs) = (&self.pool.settings, self.jobs());
        let pushed = jobs.iter().flat_map(|job| &job.on.push).map(|push| &push.repo);
        let named = pushed.chain(jobs.iter().flat_map(|job| &job.checkout).map(|checkout| &checkout.repo));
        let named = named.map(|address| place(&settings.data, address)).collect();
        let folder = settings.data.join(FOLDER);
        prune(&folder, &named, spared, settings.retention.repositories)?;
        for error in copies(&folder).filter_map(|copy| repack(&copy).err()) {
            tracing::warn!("{error:#}");
        }
        Ok(())
    }
}

fn unused_for(copy: &Path) -> Result<Duration> {
    Ok(copy.metadata()?.modified()?.elapsed().unwrap_or_default())
}

fn copies(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn prune(folder: &Path, named: &HashSet<PathBuf>, spared: Duration, limits: Limits) -> Result<()> {
    // Moved there first, so that a crash leaves no half of a copy in use.
    let doomed = folder.join("doomed");
    remove_folder(&doomed)?;
    let mut unnamed = Vec::new();
    for what in copies(folder).filter(|copy| !named.contains(copy)) {
        unnamed.push(Unused { unused_for: unused_for(&what)?, size: packs(&what).map(|(_, size)| size).sum(), what });
    }
    let total = unnamed.iter().map(|copy| copy.size).sum();
    for copy in limits.excess(unnamed, total) {
        if unused_for(&copy)? > spared {
            fs::rename(copy, &doomed)?;
            fs::remove_dir_all(&doomed)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::settings::Retention;

    #[test]
    fn only_copies_that_nothing_needs_are_removed() {
        let (dir, day) = (tempfile::tempdir().unwrap(), Duration::from_hours(24));
        let ages = [("watched", 99), ("old", 40), ("large", 3), ("in-use", 0), ("doomed", 0)];
        for (name, days) in ages {
            let copy = dir.path().join(name);
            fs::create_dir_all(copy.join("objects/pack")).unwrap();
            ["a.pack", "a.idx"]
                .iter()
                .for_each(|file| fs::write(copy.join("objects/pack").join(file), [0; 10]).unwrap());
            fs::File::open(copy).unwrap().set_modified(SystemTime::now() - day * days).unwrap();
        }
        let left = |settings: &str| {
            let retention: Retention = crate::yaml::parse("settings", settings.as_bytes()).unwrap();
            prune(dir.path(), &[dir.path().join("watched")].into(), day, retention.repositories).unwrap();
            ages.iter().map(|(name, _)| *name).filter(|name| dir.path().join(name).exists()).collect::<Vec<_>>()
        };
        assert_eq!(left("{}"), ["watched", "large", "in-use"]);
        assert_eq!(left("repositories: { size: 5B }"), ["watched", "in-use"]);
    }
}
