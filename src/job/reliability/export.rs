//! A job's tests in quarantine, for a framework to skip.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::job::Runs;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    /// `suite::name`, a line each
    #[default]
    Text,
    /// A plug-in for `pytest -p`
    Pytest,
}

impl Runs {
    pub async fn export_quarantine(&self, job: &str, format: ExportFormat) -> Result<String> {
        let names: Vec<_> = self.quarantines(Some(job)).await?.into_iter().map(|open| open.name).collect();
        Ok(match format {
            ExportFormat::Text => names.iter().map(|name| name.replace(char::is_control, " ") + "\n").collect(),
            // A JSON list of strings is also Python's. `--deselect` and `-k` would skip longer names too.
            ExportFormat::Pytest => include_str!("skip.py").replacen("[]", &serde_json::to_string(&names)?, 1),
        })
    }
}
