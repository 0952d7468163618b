//! A repository's bugs, which all three forges call issues.

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::forge::{MAX_ANSWER, Project};
use super::status::judge;
use crate::job::outbox::{Answer, Undelivered};
use crate::settings::ForgeKind;

#[derive(Debug, PartialEq, Deserialize)]
pub struct Bug {
    #[serde(alias = "iid")]
    pub number: i64,
    #[serde(rename = "html_url", alias = "web_url")]
    pub url: String,
    state: String,
    #[serde(alias = "description")]
    body: Option<String>,
}

impl Bug {
    pub fn is_closed(&self) -> bool {
        self.state == "closed"
    }
}

type Outcome<T> = Result<T, Undelivered>;

impl Project<'_> {
    fn is_gitlab(&self) -> bool {
        self.forge.kind == ForgeKind::GitLab
    }

    /// `None` if there is nothing at `path`.
    async fn try_ask<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Outcome<Option<T>> {
        let call = body.iter().fold(self.call(method, path)?, |call, body| call.json(body));
        let answer = call.send().await.map_err(reqwest::Error::without_url)?;
        match answer.status() {
            status if status.is_success() => {
                Ok(Some(serde_json::from_slice(&crate::bounded::answer(answer, MAX_ANSWER).await?)?))
            }
            StatusCode::NOT_FOUND | StatusCode::GONE => Ok(None),
            _ => judge(self.forge.kind, &Answer::of(answer).await, "write this repository's issues").map(|()| None),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: Option<Value>) -> Outcome<T> {
        let missing = "the forge finds no issues there; check that they are on, and that its `token` may write them";
        self.try_ask(method, path, body).await?.ok_or_else(|| Undelivered::ForGood(anyhow::anyhow!(missing)))
    }

    /// `None` if it was deleted.
    pub async fn bug(&self, number: i64) -> Outcome<Option<Bug>> {
        self.try_ask(Method::GET, &format!("issues/{number}"), None).await
    }

    /// Among the newest only.
    pub async fn bug_marked(&self, mark: &str) -> Outcome<Option<Bug>> {
        let newest = match self.forge.kind {
            ForgeKind::GitHub => "issues?state=all&per_page=30",
            ForgeKind::GitLab => "issues?scope=all&per_page=30",
            ForgeKind::Gitea => "issues?state=all&type=issues&limit=30",
        };
        let bugs: Vec<Bug> = self.ask(Method::GET, newest, None).await?;
        Ok(bugs.into_iter().rfind(|bug| bug.body.as_ref().is_some_and(|body| body.trim_end().ends_with(mark))))
    }

    pub async fn file_bug(&self, title: &str, text: &str) -> Outcome<Bug> {
        let key = if self.is_gitlab() { "description" } else { "body" };
        self.ask(Method::POST, "issues", Some(json!({ "title": title, key: text }))).await
    }

    pub async fn reopen(&self, bug: &Bug) -> Outcome<()> {
        let (method, change) = match self.is_gitlab() {
            true => (Method::PUT, json!({ "state_event": "reopen" })),
            false => (Method::PATCH, json!({ "state": "open" })),
        };
        self.ask::<Value>(method, &format!("issues/{}", bug.number), Some(change)).await.map(drop)
    }

    pub async fn comment(&self, bug: &Bug, text: &str) -> Outcome<()> {
        let path = format!("issues/{}/{}", bug.number, if self.is_gitlab() { "notes" } else { "comments" });
        self.ask::<Value>(Method::POST, &path, Some(json!({ "body": text }))).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_forges_words_give_the_same_bug() {
        let [hub, lab] = [
            r#"{"id": 901, "number": 7, "url": "api", "html_url": "page", "state": "closed", "body": null}"#,
            r#"{"id": 901, "iid": 7, "web_url": "page", "state": "closed", "description": null}"#,
        ]
        .map(|text| serde_json::from_str::<Bug>(text).unwrap());
        assert!(hub == lab && hub.is_closed() && (hub.number, &*hub.url) == (7, "page"));
    }
}
