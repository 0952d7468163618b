//! `after`: a job starts when all cells of another have passed, and gets their files.

use std::collections::BTreeMap;
use std::io::Seek;

use anyhow::{Context, Result};

use super::queue::{Effects, Trigger};
use super::{Cause, Event, Order, Runs, Upstream, WORK, for_good};
use crate::guest::Guest;
use crate::store::{Run, RunState, Transaction};

/// Below the working folder.
const FOLDER: &str = "upstream";

impl Runs {
    /// In the transaction that stores `run`'s verdict, so each pass counts exactly once.
    pub(super) async fn queue_followers(&self, tx: &mut Transaction, run: &Run, effects: &mut Effects) -> Result<()> {
        let (Some(name), Some(cause), RunState::Passed, None) = (&run.job, Cause::of(run)?, run.state, run.repeat_of)
        else {
            return Ok(());
        };
        let pull_request = cause.is_proposed();
        let mut followers = self.jobs();
        followers.retain(|job| job.follows(name, pull_request));
        if followers.is_empty() {
            return Ok(());
        }
        // A re-run stands in for the run that it repeats.
        let batch = self.pool.store.batch(tx, run.batch).await?;
        let cells: BTreeMap<_, _> = batch.iter().map(|run| (&run.cell, run)).collect();
        // A monitor also starts some of its cells alone.
        let is_whole = Order::of(run)?.job.is_none_or(|job| job.cells().len() == cells.len());
        if !is_whole || cells.values().any(|run| run.state != RunState::Passed) || cells[&run.cell].id != run.id {
            return Ok(());
        }
        let upstream = Upstream { job: name.clone(), runs: cells.values().map(|run| run.id).collect(), pull_request };
        let lane = format!("after {name} {}", cause.commit.as_ref().map_or("", |commit| &commit.reference));
        for job in followers {
            let commit = cause.commit.clone().filter(|commit| {
                job.checkout.as_ref().is_none_or(|checkout| checkout.repo.is_same_repository(&commit.repo))
            });
            let (package, after, untrusted) = (cause.package.clone(), Some(upstream.clone()), cause.untrusted);
            let cause = Cause {
                event: Event::After,
                seen_at: cause.seen_at,
                commit,
                package,
                after,
                untrusted,
                unwatched: cause.unwatched,
                ..Cause::default()
            };
            let trigger = Trigger { lane: lane.clone(), cause: Some(cause), supersedes: false, held: false };
            self.trigger(tx, &job, trigger, effects).await?;
        }
        Ok(())
    }

    pub(super) async fn bring_files(&self, guest: &Guest, upstream: &Upstream) -> Result<()> {
        let mut folders = Vec::new();
        for &id in &upstream.runs {
            let cell = self.get(id).await?.cell.replace(", ", ",").replace('/', "_");
            self.still_has(id, crate::store::Blob::Files).await.map_err(for_good)?;
            for part in self.parts(id).await? {
                folders.push((format!("{FOLDER}/{cell}"), self.folders.readable_files(part).await?));
            }
        }
        let data = self.pool.settings.data.clone();
        let pack = move || {
            let mut archive = tar::Builder::new(std::io::BufWriter::new(tempfile::tempfile_in(data)?));
            for (name, folder) in folders.iter().filter(|(_, folder)| folder.path.exists()) {
                archive.append_dir_all(name, &folder.path)?;
            }
            let mut file = archive.into_inner()?.into_inner()?;
            file.rewind().map(|()| tokio::fs::File::from_std(file))
        };
        let archive = tokio::task::spawn_blocking(pack).await?;
        let archive = archive.with_context(|| format!("cannot pack the files of job {}", upstream.job))?;
        Ok(guest.unpack(WORK, None, tokio::io::BufReader::with_capacity(1 << 20, archive)).await?)
    }
}
