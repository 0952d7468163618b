//! `lab`: where the lab is, and how to reach it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Secret, anchored, seconds};
use crate::lab::Remote;
use crate::units::Span;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Lab {
    pub url: String,
    pub branch: String,
    poll: Option<Span>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ssh_key: Option<PathBuf>,
    pub known_hosts: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
}

impl Default for Lab {
    fn default() -> Self {
        Lab {
            url: "lab".into(),
            branch: "main".into(),
            poll: None,
            username: None,
            password: None,
            ssh_key: None,
            known_hosts: None,
            ca: None,
            proxy: None,
        }
    }
}

impl Lab {
    /// As git decides it: a colon before any slash makes a URL.
    fn is_path(&self) -> bool {
        !self.url.split('/').next().is_some_and(|first| first.contains(':'))
    }

    pub fn remote(&self) -> Result<Remote> {
        Ok(Remote {
            url: self.url.clone(),
            branch: self.branch.clone(),
            username: self.username.clone(),
            password: self
                .password
                .as_ref()
                .map(Secret::reveal)
                .transpose()
                .context("cannot get the lab's password")?,
            ssh_key: self.ssh_key.clone(),
            known_hosts: self.known_hosts.clone(),
            ca: self.ca.clone(),
            proxy: self.proxy.clone(),
        })
    }

    pub fn poll(&self) -> Duration {
        self.poll.unwrap_or(seconds(if self.is_path() { 1 } else { 30 })).0
    }

    pub(super) fn anchor(&mut self, folder: &Path) {
        if self.is_path() {
            self.url = anchored(folder, self.url.as_ref()).display().to_string();
        }
        let password = self.password.as_mut().map(|secret| &mut secret.file);
        let paths = [&mut self.ssh_key, &mut self.known_hosts, &mut self.ca].into_iter().chain(password);
        paths.flatten().for_each(|path| *path = anchored(folder, path));
    }
}
