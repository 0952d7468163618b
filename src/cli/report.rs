//! `report`: result files, with no server.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::screen::{print, print_json, say};
use crate::results::{self, Outcome};

#[derive(clap::Args)]
#[command(after_help = "Exits 0 if tests ran and none failed, 125 if a file is unreadable, else 1.")]
pub struct Report {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// One line for a test that failed or errored.
pub fn failure_line(outcome: Outcome, suite: &str, name: &str, message: &str) -> Option<String> {
    let word = match outcome {
        Outcome::Failed => "FAILED",
        Outcome::Errored => "ERROR ",
        Outcome::Passed | Outcome::Skipped => return None,
    };
    let message: String = message.lines().next().unwrap_or_default().chars().take(200).collect();
    let test = if suite.is_empty() || suite == name { name.into() } else { format!("{suite} > {name}") };
    Some(format!("{word} {test}{}{message}", if message.is_empty() { "" } else { ": " }))
}

impl Report {
    pub fn execute(self, json: bool) -> Result<u8> {
        let mut report = results::Report::default();
        for file in &self.files {
            report.merge(results::read(file).with_context(|| format!("cannot read {}", file.display()))?);
        }
        let counts = report.counts();
        if json {
            print_json(&counts)?;
        } else {
            let failures = report
                .tests
                .iter()
                .filter_map(|test| failure_line(test.outcome, &test.suite, &test.name, &test.message));
            print(failures.chain([counts.to_string()]).collect::<Vec<_>>().join("\n"))?;
        }
        report.aborted.as_ref().inspect(|why| say(why));
        Ok(u8::from(counts.total == 0 || counts.failed + counts.errored > 0 || report.aborted.is_some()))
    }
}
