//! Roles from other commits of the lab than its head.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;

use super::{Pool, Refusal};
use crate::lab::Variant;
use crate::moment::Moment;
use crate::store::Token;

impl Pool {
    /// Fetches the commit that `reference` names, and returns its id and whether it gets no secrets.
    pub(super) async fn resolve(&self, caller: &Token, reference: &str, with_secrets: bool) -> Result<(String, bool)> {
        ensure!(
            caller.is_admin() || !with_secrets,
            Refusal::Forbidden("only an admin may give secrets to an unmerged change".into())
        );
        let (mirror, reference) = (self.lab.mirror.clone(), reference.to_owned());
        let resolved = spawn_blocking(move || mirror.resolve(&reference)).await?;
        let resolved = resolved.map_err(|error| Refusal::Invalid(format!("{error:#}")))?;
        // Its images are the head's, which may have been pushed together with it.
        self.fetch_lab().await?;
        Ok((resolved.commit, !resolved.merged && !with_secrets))
    }

    /// Fetches the commits that only the former leader's copy of the lab has.
    pub(super) async fn catch_up(&self, roles: impl Iterator<Item = &str>) {
        let commits: BTreeSet<_> = roles.filter_map(|role| Some(Variant::of(role).commit?.to_owned())).collect();
        if commits.is_empty() {
            return;
        }
        let mirror = self.lab.mirror.clone();
        // A commit that stays missing is reported by whatever needs it.
        let fetch =
            move || commits.iter().filter(|commit| !mirror.has(commit)).for_each(|commit| _ = mirror.resolve(commit));
        _ = tokio::time::timeout(Duration::from_secs(3), spawn_blocking(fetch)).await;
    }

    /// Reads the commit that a role's name holds, unless that has been done.
    pub(super) async fn read_commit_of(&self, role: &str) -> Result<()> {
        let others = self.lab.roles().others.clone();
        if let Some(commit) = Variant::of(role).commit.filter(|&commit| !others.lock().contains_key(commit)) {
            let catalog = Arc::new(self.lab.other_commit(commit).await?);
            others.lock().insert(commit.into(), (catalog, Moment::now()));
        }
        Ok(())
    }
}
