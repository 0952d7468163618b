//! Where a run meets git, package repositories and those who are told of it.

use anyhow::Result;
use benchyard_agent::protocol::Spec;

use super::{Cause, Commit, Runs};
use crate::guest::Guest;
use crate::lab::{Checkout, Job};
use crate::store::{Run, Transaction};

impl Runs {
    /// Called in the transaction that queues, approves, starts or finishes a job's run, with the
    /// run as it is then stored. It holds the store's one writer, so it must write only through `tx`.
    pub(super) async fn announce(&self, tx: &mut Transaction, run: &Run) -> Result<()> {
        if run.repeat_of.is_none() {
            self.post_status(tx, run).await?;
            self.announce_verdict(tx, run).await?;
        }
        Ok(())
    }

    /// Fills in what the event left open. The first cell's answer holds for all, and for re-runs.
    pub(super) async fn pin(&self, job: &Job, mut cause: Cause) -> Result<Cause> {
        if let (Some(checkout), None) = (&job.checkout, &cause.commit) {
            cause.commit = Some(self.resolve(checkout).await?);
        }
        if cause.package.is_none() {
            cause.package = self.packages.newest(job).await?;
        }
        Ok(cause)
    }

    /// Puts the commit's files into the working folder. May be repeated.
    pub(super) async fn check_out(&self, guest: &Guest, checkout: &Checkout, commit: &Commit) -> Result<()> {
        self.put_commit(guest, checkout, commit).await
    }

    /// The process of an `install` step. Its variables and masks are added to the step's. May be repeated.
    pub(super) async fn install(&self, guest: &Guest, job: &Job, cause: &Cause, names: &[String]) -> Result<Spec> {
        self.packages.install(guest, job, cause, names).await
    }
}
