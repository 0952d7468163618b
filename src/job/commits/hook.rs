//! Checks and reads a forge's webhook. What comes out is only a hint of where to look.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use git2::Oid;
use reqwest::header::HeaderMap;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::forge::{RawRequest, Request};
use crate::pool::Refusal;
use crate::settings::ForgeKind;

/// GitHub and GitLab send nothing larger.
pub const MAX_BODY: usize = 25 << 20;

#[derive(Debug, PartialEq)]
pub struct Hint {
    /// The repository's name on the forge.
    pub project: String,
    /// A ref and where it should be by now. A forge may call before it has moved the ref.
    pub expected: Option<(String, Oid)>,
    pub request: Option<Request>,
}

pub struct Delivery<'a> {
    pub kind: ForgeKind,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
}

#[derive(Deserialize)]
struct Payload {
    repository: Option<Named>,
    project: Option<Named>,
    #[serde(rename = "ref")]
    reference: Option<String>,
    after: Option<String>,
    #[serde(alias = "object_attributes")]
    pull_request: Option<RawRequest>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(alias = "path_with_namespace")]
    full_name: Option<String>,
}

impl Delivery<'_> {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
    }

    /// Forgejo sends Gitea's headers too, for now.
    fn gitea_header(&self, name: &str) -> Option<&str> {
        ["gitea", "forgejo"].into_iter().find_map(|brand| self.header(&format!("x-{brand}-{name}")))
    }

    fn json(&self) -> Cow<'_, [u8]> {
        let field = || form_urlencoded::parse(self.body).find(|(name, _)| name == "payload");
        match self.body.starts_with(b"payload=").then(field).flatten() {
            Some((_, json)) => json.into_owned().into_bytes().into(),
            None => self.body.into(),
        }
    }

    /// Every comparison takes the same time, whatever was sent.
    fn verify(&self, secret: &str) -> Result<()> {
        let signs = |key: &[u8], message: &[u8], tag: Option<Vec<u8>>| {
            tag.is_some_and(|tag| hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, key), message, &tag).is_ok())
        };
        let (name, valid) = match self.kind {
            ForgeKind::GitHub => {
                let tag = |sent: &str| hex::decode(sent.strip_prefix("sha256=")?).ok();
                let sent = self.header("x-hub-signature-256");
                ("X-Hub-Signature-256", sent.map(|sent| signs(secret.as_bytes(), self.body, tag(sent))))
            }
            // Of a form, Gitea signs the JSON inside.
            ForgeKind::Gitea => {
                let sent = self.gitea_header("signature");
                ("X-Gitea-Signature", sent.map(|sent| signs(secret.as_bytes(), &self.json(), hex::decode(sent).ok())))
            }
            ForgeKind::GitLab => match secret.strip_prefix("whsec_").zip(self.header("webhook-signature")) {
                Some((key, sent)) => {
                    let key = BASE64_STANDARD.decode(key).ok().filter(|key| !key.is_empty());
                    let [id, time] = ["webhook-id", "webhook-timestamp"].map(|name| self.header(name).unwrap_or(""));
                    let message = [format!("{id}.{time}.").as_bytes(), self.body].concat();
                    let tag = |sent: &str| BASE64_STANDARD.decode(sent.strip_prefix("v1,")?).ok();
                    let valid = |key: Vec<u8>| sent.split(' ').take(4).any(|sent| signs(&key, &message, tag(sent)));
                    ("webhook-signature", Some(key.is_some_and(valid)))
                }
                None => {
                    // Hashed, so that not even its length shows.
                    let equal = |sent| {
                        constant_time::verify_slices_are_equal(&Sha256::digest(sent), &Sha256::digest(secret)).is_ok()
                    };
                    ("X-Gitlab-Token", self.headers.get("x-gitlab-token").map(|sent| equal(sent.as_bytes())))
                }
            },
        };
        let why = match valid {
            Some(true) => return Ok(()),
            Some(false) => format!("{name} doesn't match; give the webhook the same secret as `webhook_secret`"),
            None => format!("there is no {name}; give the webhook a secret, and check the forge's `kind`"),
        };
        bail!(Refusal::Forbidden(why))
    }

    /// `None` for an event that moves no ref.
    pub fn read(&self, secret: &str) -> Result<Option<Hint>> {
        let unset = || Refusal::Forbidden("this forge's `webhook_secret` is empty, so anyone could sign".into());
        ensure!(!secret.is_empty(), unset());
        self.verify(secret)?;
        let (name, event) = match self.kind {
            ForgeKind::GitHub => ("X-GitHub-Event", self.header("x-github-event")),
            ForgeKind::GitLab => ("X-Gitlab-Event", self.header("x-gitlab-event")),
            ForgeKind::Gitea => ("X-Gitea-Event", self.gitea_header("event")),
        };
        let is_request = match event.ok_or_else(|| Refusal::Invalid(format!("the webhook has no {name}")))? {
            "push" | "create" | "delete" | "Push Hook" | "Tag Push Hook" => false,
            "pull_request" | "Merge Request Hook" => true,
            _ => return Ok(None),
        };
        let hint = self.hint(is_request);
        Ok(Some(hint.map_err(|why| Refusal::Invalid(format!("cannot read the webhook's payload: {why:#}")))?))
    }

    fn hint(&self, is_request: bool) -> Result<Hint> {
        let payload: Payload = serde_json::from_slice(&self.json())?;
        let project = [payload.project, payload.repository].into_iter().flatten().find_map(|named| named.full_name);
        let project = project.context("it names no repository")?;
        if !is_request {
            let after = payload.after.and_then(|id| id.parse::<Oid>().ok()).filter(|id| !id.is_zero());
            return Ok(Hint { project, expected: payload.reference.zip(after), request: None });
        }
        let request = payload.pull_request.and_then(RawRequest::read).context("it describes no request")?;
        let expected = request.head.filter(|_| request.open).map(|head| (self.kind.request_ref(request.number), head));
        Ok(Hint { project, expected, request: Some(request) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUSH: &str = r#"{"ref":"refs/heads/main","after":"1111111111111111111111111111111111111111",
        "repository":{"full_name":"qa/shop"}}"#;

    fn read(kind: ForgeKind, secret: &str, headers: &[(&'static str, &str)], body: &str) -> Result<Option<Hint>> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Delivery { kind, headers: &headers, body: body.as_bytes() }.read(secret)
    }

    fn sign(key: &str, message: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), message.as_bytes())
    }

    #[test]
    fn each_forge_proves_itself_in_its_own_way() {
        let form = form_urlencoded::Serializer::new(String::new()).append_pair("payload", PUSH).finish();
        let hub = |body| format!("sha256={}", hex::encode(sign("key", body)));
        let signed = format!("v1,AAAA v1,{}", BASE64_STANDARD.encode(sign("key", &format!("7.9.{PUSH}"))));
        for (kind, secret, proof, body) in [
            (ForgeKind::GitHub, "key", ("x-hub-signature-256", hub(PUSH)), PUSH),
            (ForgeKind::GitHub, "key", ("x-hub-signature-256", hub(&form)), &form),
            (ForgeKind::Gitea, "key", ("x-gitea-signature", hex::encode(sign("key", PUSH))), &form),
            (ForgeKind::Gitea, "key", ("x-forgejo-signature", hex::encode(sign("key", PUSH))), PUSH),
            (ForgeKind::GitLab, "key", ("x-gitlab-token", "key".into()), PUSH),
            (ForgeKind::GitLab, "whsec_a2V5", ("webhook-signature", signed), PUSH),
        ] {
            let headers = [
                (proof.0, proof.1.as_str()),
                ("x-github-event", "push"),
                ("x-gitea-event", "push"),
                ("x-gitlab-event", "Push Hook"),
                ("webhook-id", "7"),
                ("webhook-timestamp", "9"),
            ];
            let hint = read(kind, secret, &headers, body).unwrap().unwrap();
            assert_eq!((hint.project.as_str(), hint.expected.unwrap().0.as_str()), ("qa/shop", "refs/heads/main"));
            let refused = |secret, headers| read(kind, secret, headers, body).unwrap_err().to_string();
            assert!(refused("whsec_b3RoZXI=", &headers).contains("doesn't match"), "{proof:?}");
            assert!(refused(secret, &headers[1..]).contains("give the webhook a secret"), "{proof:?}");
            assert!(refused("", &headers).contains("is empty"), "{proof:?}");
        }
    }

    #[test]
    fn a_request_is_a_forks_unless_both_ends_are_known_to_be_the_same() {
        for (ends, fork) in [
            (r#""head":{"ref":"a","repo":{"id":1}},"base":{"ref":"b","repo":{"id":1}}"#, false),
            (r#""head":{"ref":"a","repo":{"id":2}},"base":{"ref":"b","repo":{"id":1}}"#, true),
            (r#""head":{"ref":"a","repo":null},"base":{"ref":"b","repo":null}"#, true),
            (r#""head":{"ref":"a","repo_id":6},"base":{"ref":"b","repo_id":6}"#, false),
            // Gitea's AGit flow lets any reader push a request straight into the repository.
            (r#""head":{"ref":"refs/pull/3/head","repo_id":6},"base":{"ref":"b","repo_id":6}"#, true),
            (r#""source_branch":"a","source_project_id":4,"target_project_id":4"#, false),
            (r#""source_branch":"a","source_project_id":null,"target_project_id":null"#, true),
        ] {
            let body = format!(r#"{{"project":{{"path_with_namespace":"a/b"}},"pull_request":{{"iid":3,{ends}}}}}"#);
            let headers = [("x-gitlab-token", "key"), ("x-gitlab-event", "Merge Request Hook")];
            let hint = read(ForgeKind::GitLab, "key", &headers, &body).unwrap().unwrap();
            assert_eq!(hint.request.unwrap().fork, fork, "{ends}");
        }
    }

    #[test]
    fn fuzz_webhooks() {
        let samples = [
            PUSH,
            r#"{"repository":{"full_name":"a/b"},"pull_request":{"number":3,"state":"open","head":{"ref":"a","sha":"1111111111111111111111111111111111111111","repo":{"id":1}},"base":{"ref":"b","repo":{"id":1}}}}"#,
            r#"{"project":{"path_with_namespace":"a/b"},"object_attributes":{"iid":3,"state":"opened","source_branch":"a","source_project_id":4,"target_project_id":4}}"#,
            "payload=%7B%22repository%22%3A%7B%22full_name%22%3A%22a%2Fb%22%7D%7D",
        ];
        let headers = HeaderMap::new();
        crate::fuzz::check(&samples, |body| {
            let delivery = Delivery { kind: ForgeKind::Gitea, headers: &headers, body };
            assert!(delivery.read("key").is_err());
            delivery.hint(true).is_ok() | delivery.hint(false).is_ok()
        });
    }
}
