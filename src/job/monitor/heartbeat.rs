//! Calls an outside service for as long as the rules are being checked, so that it notices when they aren't.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::watch::IDLE_TICK;
use crate::job::Runs;
use crate::job::notify::call;

impl Runs {
    pub(super) async fn beat_for_ever(self: Arc<Self>) {
        let Some(heartbeat) = &self.pool.settings.heartbeat else { return };
        loop {
            let is_well = self.monitors.checked.lock().is_some_and(|at| at.elapsed() < IDLE_TICK * 2);
            if is_well && let Err(failure) = call(heartbeat).await {
                warn!("cannot send the `heartbeat`: {:#}", failure.into_error());
            }
            tokio::time::sleep(if is_well { heartbeat.every.0 } else { Duration::from_secs(1) }).await;
        }
    }
}
