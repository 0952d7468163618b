//! Putting tests into quarantine, and taking them out.

use anyhow::{Result, ensure};

use crate::ids::{RunId, TestId};
use crate::job::Runs;
use crate::lab::{Job, QuarantineRules};
use crate::pool::Refusal;
use crate::results::full_name;
use crate::store::{Quarantine, Token, Transaction};

const MAX_REASON: usize = 1000;

impl Runs {
    /// The lab's word counts, not that of a run's copy of its job.
    pub(super) fn quarantine_rules(&self, job: &Job) -> Option<QuarantineRules> {
        self.job(&job.name).map_or_else(|_| job.quarantine.clone(), |job| job.quarantine.clone())
    }

    /// False if the test is in quarantine already, or there is no room.
    pub(super) async fn open_quarantine(
        &self,
        tx: &mut Transaction,
        rules: &QuarantineRules,
        new: &Quarantine,
        failed_in: Option<RunId>,
    ) -> Result<bool> {
        let opened = self.pool.store.open_quarantine(tx, new, rules.max).await?;
        if opened {
            self.announce_bug(tx, rules, new, failed_in).await?;
        }
        Ok(opened)
    }

    async fn quarantined(&self, job: &str, test: TestId) -> Result<Option<Quarantine>> {
        Ok(self.pool.store.open_quarantines(Some(job)).await?.into_iter().find(|open| open.test == test))
    }

    /// Doing it twice is no error.
    pub async fn quarantine(&self, caller: &Token, job: &str, test: TestId, reason: &str) -> Result<Quarantine> {
        caller.may_steer(job)?;
        let lacks =
            || Refusal::Conflict(format!("job {job} has no quarantine; add `quarantine: true` to it in the lab"));
        let (rules, reason) = (self.job(job)?.quarantine.clone().ok_or_else(lacks)?, reason.trim());
        let wordy = Refusal::Field("reason", format!("say why, in up to {MAX_REASON} bytes"));
        ensure!((1..=MAX_REASON).contains(&reason.len()), wordy);
        let named = self.named_test(test).await?;
        let new = Quarantine::new(job, test, full_name(&named.suite, &named.name), reason.into());
        let mut tx = self.pool.store.begin().await?;
        self.open_quarantine(&mut tx, &rules, &Quarantine { opened_by: Some(caller.user.clone()), ..new }, None)
            .await?;
        tx.commit().await?;
        let full = || format!("job {job} has its {} tests in quarantine (`quarantine.max`); lift one", rules.max);
        Ok(self.quarantined(job, test).await?.ok_or_else(|| Refusal::Conflict(full()))?)
    }

    pub async fn lift_quarantine(&self, caller: &Token, job: &str, test: TestId) -> Result<()> {
        caller.may_steer(job)?;
        let none = || format!("job {job} has no test {test} in quarantine; `benchyard quarantine list` shows them");
        let open = self.quarantined(job, test).await?.ok_or_else(|| Refusal::NotFound(none()))?;
        self.pool.store.close_quarantine(&open, &format!("lifted by {}", caller.user)).await
    }

    /// Of one job or all.
    pub async fn quarantines(&self, job: Option<&str>) -> Result<Vec<Quarantine>> {
        job.map(|job| self.require_job(job)).transpose()?;
        self.pool.store.open_quarantines(job).await
    }
}
