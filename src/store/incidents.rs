//! Incidents: a rule of a monitor is broken in one cell.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};

use super::{Store, Transaction};
use crate::ids::IncidentId;
use crate::moment::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum IncidentState {
    Open,
    Acknowledged,
    Silenced,
    Resolved,
}

#[derive(Clone, Debug, PartialEq, sqlx::FromRow)]
pub struct Incident {
    pub id: IncidentId,
    pub job: String,
    pub cell: String,
    pub rule: String,
    /// What was so when it opened, as JSON that `job` defines.
    pub breach: String,
    pub opened_at: Moment,
    pub healthy_since: Option<Moment>,
    pub acknowledged_by: Option<String>,
    /// What its destinations last heard.
    pub told: Option<IncidentState>,
    pub resolution: Option<String>,
    pub resolved_at: Option<Moment>,
}

impl Store {
    /// Writes all but `acknowledged_by`, which people set meanwhile.
    pub async fn put_incident(&self, tx: &mut Transaction, incident: &Incident) -> Result<()> {
        let put = query(
            "INSERT INTO incidents (id, job, cell, rule, breach, opened_at, healthy_since, told, resolution, resolved_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
             ON CONFLICT (id) DO UPDATE SET healthy_since = $7, told = $8, resolution = $9, resolved_at = $10",
        );
        let Incident { id, job, cell, rule, breach, opened_at, healthy_since, told, resolution, resolved_at, .. } =
            incident;
        let put = put.bind(id).bind(job).bind(cell).bind(rule).bind(breach).bind(opened_at);
        put.bind(healthy_since).bind(told).bind(resolution).bind(resolved_at).execute(&mut **tx).await?;
        Ok(())
    }

    /// The first who does it counts.
    pub async fn acknowledge(&self, id: IncidentId, user: &str) -> Result<()> {
        let mark = "UPDATE incidents SET acknowledged_by = $2 WHERE id = $1 AND acknowledged_by IS NULL AND resolved_at IS NULL";
        query(mark).bind(id).bind(user).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn incident(&self, id: IncidentId) -> Result<Option<Incident>> {
        Ok(query_as("SELECT * FROM incidents WHERE id = $1").bind(id).fetch_optional(&self.readers).await?)
    }

    pub async fn open_incidents(&self) -> Result<Vec<Incident>> {
        Ok(query_as("SELECT * FROM incidents WHERE resolved_at IS NULL").fetch_all(&self.readers).await?)
    }

    /// The last to be resolved first.
    pub async fn resolved_incidents(&self, limit: u32) -> Result<Vec<Incident>> {
        let select =
            query_as("SELECT * FROM incidents WHERE resolved_at IS NOT NULL ORDER BY resolved_at DESC LIMIT $1");
        Ok(select.bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }

    /// How many incidents of this rule and cell have been resolved since then.
    pub async fn relapses(&self, (job, cell, rule): (&str, &str, &str), since: Moment) -> Result<i64> {
        let count = "SELECT COUNT(*) FROM incidents WHERE resolved_at >= $4 AND job = $1 AND cell = $2 AND rule = $3";
        Ok(query_scalar(count).bind(job).bind(cell).bind(rule).bind(since).fetch_one(&self.readers).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_acknowledgement_outlasts_the_watchers_writes() -> Result<()> {
        let (_dir, store) = Store::for_test().await;
        let mut incident = Incident {
            id: IncidentId::random(),
            job: "j".into(),
            cell: "c".into(),
            rule: "r".into(),
            breach: "{}".into(),
            opened_at: Moment::now(),
            healthy_since: None,
            acknowledged_by: None,
            told: None,
            resolution: None,
            resolved_at: None,
        };
        let put = async |incident: &Incident| {
            let mut tx = store.begin().await?;
            store.put_incident(&mut tx, incident).await?;
            anyhow::Ok(tx.commit().await?)
        };
        put(&incident).await?;
        assert_eq!(store.open_incidents().await?, [incident.clone()]);
        store.acknowledge(incident.id, "first").await?;
        store.acknowledge(incident.id, "second").await?;
        (incident.resolved_at, incident.told) = (Some(Moment::now()), Some(IncidentState::Resolved));
        put(&incident).await?;
        incident.acknowledged_by = Some("first".into());
        assert_eq!(store.relapses(("j", "c", "r"), incident.opened_at).await?, 1);
        assert_eq!(store.incident(incident.id).await?, store.resolved_incidents(1).await?.pop());
        assert_eq!(store.incident(incident.id).await?, Some(incident));
        Ok(())
    }
}
