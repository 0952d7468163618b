//! What differs between the forges' APIs.

use std::time::Duration;

use anyhow::{Context, Result};
use git2::Oid;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;

use super::http::Clients;
use crate::lab::{Address, Hosts};
use crate::settings::{Forge, ForgeKind, Settings};

pub const MAX_ANSWER: usize = 4 << 20;

/// A pull or merge request.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub number: u64,
    pub head: Option<Oid>,
    pub target: Option<String>,
    pub open: bool,
    /// Also when that can't be told.
    pub fork: bool,
}

impl Request {
    /// One that no forge has described.
    pub fn unknown(number: u64) -> Request {
        Request { number, head: None, target: None, open: true, fork: true }
    }

    pub fn number_in(reference: &str) -> Option<u64> {
        let rest = ["refs/pull/", "refs/merge-requests/"].iter().find_map(|start| reference.strip_prefix(start))?;
        rest.strip_suffix("/head")?.parse().ok()
    }
}

impl ForgeKind {
    pub(super) fn request_ref(self, number: u64) -> String {
        format!("refs/{}/{number}/head", if self == ForgeKind::GitLab { "merge-requests" } else { "pull" })
    }
}

/// A request as any of the forges writes it, in a webhook or in its API.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RawRequest {
    #[serde(alias = "iid")]
    number: Option<u64>,
    state: Option<String>,
    head: Option<End>,
    base: Option<End>,
    sha: Option<String>,
    last_commit: Option<Identified<String>>,
    source_branch: Option<String>,
    target_branch: Option<String>,
    source_project_id: Option<i64>,
    target_project_id: Option<i64>,
}

#[derive(Default, Deserialize)]
struct End {
    #[serde(rename = "ref")]
    branch: Option<String>,
    sha: Option<String>,
    repo: Option<Identified<i64>>,
    repo_id: Option<i64>,
}

#[derive(Deserialize)]
struct Identified<T> {
    id: T,
}

impl RawRequest {
    pub fn read(self) -> Option<Request> {
        let (head, base) = (self.head.unwrap_or_default(), self.base.unwrap_or_default());
        let from = head.repo.map(|repo| repo.id).or(head.repo_id).or(self.source_project_id);
        let to = base.repo.map(|repo| repo.id).or(base.repo_id).or(self.target_project_id);
        // In Gitea's AGit flow, anyone who may read pushes a request that has no branch.
        let source = head.branch.or(self.source_branch).filter(|name| !name.is_empty() && !name.starts_with("refs/"));
        Some(Request {
            number: self.number?,
            head: head.sha.or(self.sha).or(self.last_commit.map(|commit| commit.id)).and_then(|id| id.parse().ok()),
            target: base.branch.or(self.target_branch),
            open: !matches!(self.state.as_deref(), Some("closed" | "merged")),
            fork: from.is_none() || from != to || source.is_none(),
        })
    }
}

/// A repository on one of the `forges`.
pub struct Project<'a> {
    pub forge: &'a Forge,
    name: String,
    client: reqwest::Client,
}

impl<'a> Project<'a> {
    /// The API is reached with the CA and the proxy that `git` gives the repository.
    pub fn of(settings: &'a Settings, clients: &Clients, repository: &Address) -> Result<Project<'a>> {
        let (_, forge, name) = settings.forges.hosting(repository).context("its host is not under `forges`")?;
        let remote = settings.git.named(repository).transpose()?.unwrap_or_default();
        Ok(Project { forge, name, client: clients.get(&remote)? })
    }

    pub fn call(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let project = match self.forge.kind {
            ForgeKind::GitLab => format!("projects/{}", self.name.replace('/', "%2F")),
            ForgeKind::GitHub | ForgeKind::Gitea => format!("repos/{}", self.name),
        };
        let url = format!("{}/{project}/{path}", self.forge.api());
        let call = self.client.request(method, url).timeout(Duration::from_secs(20));
        let Some(token) = &self.forge.token else { return Ok(call) };
        let token = token.reveal().context("cannot get the forge's `token`")?;
        Ok(match self.forge.kind {
            ForgeKind::GitLab => call.header("PRIVATE-TOKEN", token),
            ForgeKind::GitHub | ForgeKind::Gitea => call.bearer_auth(token),
        })
    }

    pub async fn request(&self, number: u64) -> Result<Request> {
        let folder = if self.forge.kind == ForgeKind::GitLab { "merge_requests" } else { "pulls" };
        let answer = self.call(Method::GET, &format!("{folder}/{number}"))?.send().await?.error_for_status()?;
        let raw: RawRequest = serde_json::from_slice(&crate::bounded::answer(answer, MAX_ANSWER).await?)?;
        raw.read().context("the answer describes no request")
    }
}
