//! Moves the times of live leases after the wall clock was stepped.

use std::time::Duration;

use anyhow::Result;
use sqlx::query;

use super::Store;
use crate::moment::Moment;
use crate::units::Span;

impl Store {
    /// After a step ahead. Leases made from `stepped_at` on go by the new time already.
    pub async fn postpone_leases(&self, stepped_at: Moment, step: Duration) -> Result<()> {
        let postpone = query(
            "UPDATE leases SET deadline = deadline + $2, grace_until = grace_until + $2,
                 told_of = CASE WHEN told_of = 0 THEN told_of ELSE told_of + $2 END,
                 created_at = CASE state WHEN 'waiting' THEN created_at + $2 ELSE created_at END
             WHERE state IN ('waiting', 'active') AND created_at < $1",
        );
        postpone.bind(stepped_at).bind(Span(step)).execute(&self.writer).await?;
        Ok(())
    }

    /// After a step back. An active lease may have been extended since, so it keeps the deadline that
    /// its user was told, unless no lease could have that.
    pub async fn bring_leases_forward(&self, step: Duration, max_ttl: Duration, grace: Duration) -> Result<()> {
        let mut tx = self.begin().await?;
        let now = Moment::now();
        let waiting = "UPDATE leases SET deadline = deadline - $2, created_at = created_at - $2
            WHERE state = 'waiting' AND created_at > $1";
        query(waiting).bind(now).bind(Span(step)).execute(&mut *tx).await?;
        for (cap, longest) in [
            ("UPDATE leases SET deadline = $1 WHERE state = 'active' AND deadline > $1", max_ttl),
            ("UPDATE leases SET grace_until = $1 WHERE state = 'active' AND grace_until > $1", grace),
        ] {
            query(cap).bind(now + longest).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}
