//! `public_url`, `smtp` and `notify`: where messages go, and what they link to.

use super::Settings;
use crate::ids::RunId;

impl Settings {
    /// Where people elsewhere find a run.
    pub fn run_url(&self, run: RunId) -> Option<String> {
        Some(format!("{}/api/v1/runs/{run}", self.public_url.as_ref()?.trim_end_matches('/')))
    }
}
