//! `versions`.

use anyhow::Result;

use super::client::Client;
use super::screen::{print, print_json, print_table, word};
use crate::pool::{Build, FileDifference, RoleVersion};

#[derive(clap::Args)]
pub struct Versions {
    role: String,
    /// Print how this version's files differ from the one before
    version: Option<String>,
}

impl Versions {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        if let Some(version) = &self.version {
            let files: Vec<FileDifference> =
                client.get(&["roles", &self.role, "versions", version, "difference"]).await?;
            let show = |file: &FileDifference| print(file.patch.strip_suffix('\n').unwrap_or(&file.path));
            return if json { print_json(&files) } else { files.iter().try_for_each(show) };
        }
        let versions: Vec<RoleVersion> = client.get(&["roles", &self.role, "versions"]).await?;
        if json {
            return print_json(&versions);
        }
        let row = |RoleVersion { version, commit, author, subject, at, builds }| {
            let state = |build: &Build| if build.error.is_some() { "failed".into() } else { word(build.state) };
            let build = builds.first().map_or("-".into(), |build| format!("{} on {}", state(build), build.provider));
            [version, format!("{commit:.12}"), at.to_string(), author, build, subject]
        };
        print_table(["VERSION", "COMMIT", "AT", "AUTHOR", "LAST BUILD", "SUBJECT"], versions.into_iter().map(row))
    }
}
