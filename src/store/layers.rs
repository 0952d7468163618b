//! Layers, and the times before which a role may use none.

use anyhow::Result;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use super::Store;
use super::columns::text;
use crate::ids::{FreezeId, SnapshotId};
use crate::moment::Moment;

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Layer {
    pub id: FreezeId,
    pub provider: String,
    /// The hash of all that led to it.
    pub digest: String,
    /// The role whose build made it, and what that build's machine was called and had as facts.
    pub role: String,
    pub hostname: String,
    pub facts: String,
    /// As a snapshot's.
    pub origin: String,
    /// How many layers it is, with those below it.
    #[sqlx(try_from = "i64")]
    pub depth: u32,
    /// Of its own parts, once measured.
    pub size: Option<i64>,
    /// When the build of the lowest began.
    pub applied_at: Moment,
    pub used_at: Moment,
}

async fn fresh_start(on: &mut AnyConnection, [role, plain]: [&str; 2], provider: &str) -> Result<Moment> {
    let select = "SELECT COALESCE(MAX(applied_at), 0) FROM fresh_starts WHERE role IN ($1, $2) AND provider = $3";
    Ok(query_scalar(select).bind(role).bind(plain).bind(provider).fetch_one(on).await?)
}

impl Store {
    /// The longest unused first.
    pub async fn layers(&self) -> Result<Vec<Layer>> {
        Ok(query_as("SELECT * FROM layers ORDER BY used_at, id").fetch_all(&self.readers).await?)
    }

    pub async fn layer(&self, provider: &str, digest: &str) -> Result<Option<Layer>> {
        let select = query_as("SELECT * FROM layers WHERE provider = $1 AND digest = $2");
        Ok(select.bind(provider).bind(digest).fetch_optional(&self.readers).await?)
    }

    /// The oldest `applied_at` that a role may build on. `names` are its own and that of the role that it is a variant of.
    pub async fn fresh_start(&self, names: [&str; 2], provider: &str) -> Result<Moment> {
        fresh_start(&mut *self.readers.acquire().await?, names, provider).await
    }

    /// From now on the role uses none of the present layers, even if the clock was set back since they were made.
    pub async fn start_afresh(&self, role: &str, provider: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let newest = query_scalar("SELECT COALESCE(MAX(applied_at), 0) + 1 FROM layers").fetch_one(&mut *tx).await?;
        let at = Moment::now().max(newest).max(fresh_start(&mut tx, [role; 2], provider).await?);
        let raise = "INSERT INTO fresh_starts (role, provider, applied_at) VALUES ($1, $2, $3)
            ON CONFLICT (role, provider) DO UPDATE SET applied_at = $3";
        query(raise).bind(role).bind(provider).bind(at).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// Makes a layer the origin of a snapshot's build, which pins its parts. False if it has been
    /// removed, or the role has started afresh since it was made.
    pub async fn build_on_layer(&self, snapshot: SnapshotId, names: [&str; 2], layer: &Layer) -> Result<bool> {
        let mut tx = self.begin().await?;
        let floor = fresh_start(&mut tx, names, &layer.provider).await?;
        let touch = query("UPDATE layers SET used_at = $2 WHERE id = $1 AND applied_at >= $3");
        let usable = touch.bind(layer.id).bind(Moment::now()).bind(floor).execute(&mut *tx).await?.rows_affected() == 1;
        if usable {
            let pin = query("UPDATE snapshots SET origin = $2, applied_at = $3 WHERE id = $1");
            pin.bind(snapshot).bind(&layer.origin).bind(layer.applied_at).execute(&mut *tx).await?;
        }
        tx.commit().await?;
        Ok(usable)
    }

    pub async fn build_on_image(&self, snapshot: SnapshotId, origin: &str) -> Result<()> {
        let pin = query("UPDATE snapshots SET origin = $2, applied_at = NULL WHERE id = $1");
        pin.bind(snapshot).bind(origin).execute(&self.writer).await?;
        Ok(())
    }

    /// Of two with the same digest, the one that was applied later stays.
    pub async fn add_layer(&self, layer: &Layer) -> Result<()> {
        let mut tx = self.begin().await?;
        let replace = query("DELETE FROM layers WHERE provider = $1 AND digest = $2 AND applied_at < $3");
        replace.bind(&layer.provider).bind(&layer.digest).bind(layer.applied_at).execute(&mut *tx).await?;
        query(
            "INSERT INTO layers (id, provider, digest, role, hostname, facts, origin, depth, applied_at, used_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING",
        )
        .bind(layer.id)
        .bind(&layer.provider)
        .bind(&layer.digest)
        .bind(&layer.role)
        .bind(&layer.hostname)
        .bind(text(&layer.facts))
        .bind(&layer.origin)
        .bind(i64::from(layer.depth))
        .bind(layer.applied_at)
        .bind(layer.used_at)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    pub async fn set_layer_size(&self, id: FreezeId, size: u64) -> Result<()> {
        let set = query("UPDATE layers SET size = $2 WHERE id = $1");
        set.bind(id).bind(i64::try_from(size)?).execute(&self.writer).await?;
        Ok(())
    }

    /// Its parts stay for as long as something is built on them.
    pub async fn forget_layer(&self, id: FreezeId) -> Result<()> {
        query("DELETE FROM layers WHERE id = $1").bind(id).execute(&self.writer).await?;
        Ok(())
    }
}
