//! Roles from other commits of the lab than its head.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;

use super::{Pool, Refusal};
use crate::lab::{Catalog, Variant};
use crate::store::Token;

impl Pool {
    /// Fetches the commit that `reference` names, and returns its id and whether it gets no secrets.
    pub(super) async fn resolve(&self, caller: &Token, reference: &str, with_secrets: bool) -> Result<(String, bool)> {
        ensure!(
            caller.admin || !with_secrets,
            Refusal::Forbidden("only an admin may give secrets to an unmerged change".into())
        );
        let (mirror, reference) = (self.lab.mirror.clone(), reference.to_owned());
        let resolved = spawn_blocking(move || mirror.resolve(&reference)).await?;
        let resolved = resolved.map_err(|error| Refusal::Invalid(format!("{error:#}")))?;
        // Its images are the head's, which may have been pushed together with it.
        self.fetch_lab().await?;
        Ok((resolved.commit, !resolved.merged && !with_secrets))
    }

    /// Reads the commit that a role's name holds. It stays known for as long as the result is held.
    pub(super) async fn read_commit_of(&self, role: &str) -> Result<Option<Arc<Catalog>>> {
        let Some(commit) = Variant::of(role).commit else { return Ok(None) };
        let others = self.lab.roles().others.clone();
        if let Some(known) = others.lock().get(commit) {
            return Ok(Some(known.clone()));
        }
        let catalog = Arc::new(self.lab.other_commit(commit).await?);
        Ok(Some(others.lock().entry(commit.into()).or_insert(catalog).clone()))
    }
}
