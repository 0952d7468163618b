//! `public_url`, `smtp`, `notify` and `heartbeat`: where messages go, and what they link to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lettre::message::Mailbox;
use reqwest::Url;
use serde::Deserialize;

use super::{Secret, Settings, has_login, web_url};
use crate::ids::RunId;
use crate::units::Span;
use crate::yaml::did_you_mean;

const MAX_RECIPIENTS: usize = 50;
const ALERTS: &str = "/api/v2/alerts";
const PAGERDUTY: &str = "https://events.pagerduty.com/v2/enqueue";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Smtp {
    pub host: String,
    port: Option<u16>,
    tls: Option<SmtpTls>,
    pub from: Recipient,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub ca: Option<PathBuf>,
    /// Only committers there hear of their broken changes. Default: all.
    committer_domains: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SmtpTls {
    Starttls,
    Implicit,
    None,
}

impl Smtp {
    pub fn tls(&self) -> SmtpTls {
        self.tls.unwrap_or(if self.port == Some(465) { SmtpTls::Implicit } else { SmtpTls::Starttls })
    }

    pub fn port(&self) -> u16 {
        self.port.unwrap_or(match self.tls() {
            SmtpTls::Starttls => 587,
            SmtpTls::Implicit => 465,
            SmtpTls::None => 25,
        })
    }

    pub fn mails_committer(&self, address: &lettre::Address) -> bool {
        let is_theirs = |domain: &String| domain.eq_ignore_ascii_case(address.domain());
        self.committer_domains.as_ref().is_none_or(|domains| domains.iter().any(is_theirs))
    }

    fn validate(&self) -> Result<()> {
        let is_name = !self.host.is_empty() && !self.host.contains([':', '/', '@', ' ']);
        ensure!(
            is_name || self.host.parse::<std::net::IpAddr>().is_ok(),
            "`smtp.host` is a host's name or address alone; the port goes in `smtp.port`"
        );
        ensure!(
            self.username.is_some() == self.password.is_some(),
            "`smtp` needs both `username` and `password`, or neither"
        );
        ensure!(
            self.password.is_none() || self.tls() != SmtpTls::None,
            "with `smtp.tls: none` the password would cross the network in the clear; use `starttls` or `implicit`"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Recipient(pub Mailbox);

impl TryFrom<String> for Recipient {
    type Error = String;

    fn try_from(text: String) -> Result<Recipient, String> {
        let mistake =
            |_| format!("`{text}` is not one mail address, such as `qa@example.com` or `QA <qa@example.com>`");
        text.parse().map(Recipient).map_err(mistake)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub kind: DestinationKind,
    #[serde(default)]
    pub to: Vec<Recipient>,
    url: Option<Link>,
    /// Signs a webhook.
    pub secret: Option<Secret>,
    /// PagerDuty's.
    pub routing_key: Option<Secret>,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DestinationKind {
    Mail,
    Slack,
    Mattermost,
    Webhook,
    PagerDuty,
    Alertmanager,
}

impl DestinationKind {
    /// It takes only what is later resolved.
    pub fn is_pager(self) -> bool {
        matches!(self, DestinationKind::PagerDuty | DestinationKind::Alertmanager)
    }
}

/// An outside service that raises the alarm when it is no longer called.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heartbeat {
    pub url: Link,
    #[serde(default = "a_minute")]
    pub every: Span,
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
}

fn a_minute() -> Span {
    super::seconds(60)
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a URL, `{ env: NAME }` or `{ file: PATH }`")]
pub enum Link {
    Plain(String),
    Secret(Secret),
}

impl Link {
    pub fn reveal(&self) -> Result<Url> {
        let url = match self {
            Link::Plain(text) => web_url(text),
            Link::Secret(secret) => secret.reveal().and_then(|text| web_url(&text)),
        };
        url.context("cannot use its `url`")
    }

    fn file(&mut self) -> Option<&mut Option<PathBuf>> {
        if let Link::Secret(secret) = self { Some(&mut secret.file) } else { None }
    }
}

impl Destination {
    pub fn url(&self) -> Result<Url> {
        let mut url = match &self.url {
            None if self.kind == DestinationKind::PagerDuty => web_url(PAGERDUTY),
            url => url.as_ref().context("it has no `url`")?.reveal(),
        }?;
        if self.kind == DestinationKind::Alertmanager {
            url.set_path(&format!("{}{ALERTS}", url.path().trim_end_matches('/').trim_end_matches(ALERTS)));
        }
        Ok(url)
    }

    fn validate(&self, has_smtp: bool) -> Result<()> {
        let (is_mail, is_webhook) = (self.kind == DestinationKind::Mail, self.kind == DestinationKind::Webhook);
        ensure!(is_mail || self.to.is_empty(), "only `kind: mail` takes `to`");
        ensure!(is_webhook || self.secret.is_none(), "only `kind: webhook` takes a `secret`");
        let is_pagerduty = self.kind == DestinationKind::PagerDuty;
        ensure!(is_pagerduty == self.routing_key.is_some(), "`kind: pagerduty`, and no other, needs a `routing_key`");
        if is_mail {
            ensure!(has_smtp, "mail needs a server; add `smtp: {{ host: HOST, from: ADDRESS }}`");
            ensure!((1..=MAX_RECIPIENTS).contains(&self.to.len()), "`to` must list 1 to {MAX_RECIPIENTS} addresses");
            ensure!(
                self.url.is_none() && self.ca.is_none() && self.proxy.is_none(),
                "mail takes no `url`, `ca` or `proxy`; its server is set under `smtp`"
            );
            return Ok(());
        }
        ensure!(!is_webhook || self.secret.is_some(), "a webhook needs a `secret` to be signed with");
        match &self.url {
            None if !is_pagerduty => bail!("it needs a `url`"),
            Some(Link::Plain(_)) if !(is_webhook || self.kind.is_pager()) || has_login(&self.url()?) => {
                bail!("its `url` is a secret; write `{{ env: NAME }}` or `{{ file: PATH }}`")
            }
            _ => Ok(()),
        }
    }
}

impl Settings {
    /// Where people elsewhere find one of our pages.
    pub fn link(&self, path: impl std::fmt::Display) -> Option<String> {
        Some(format!("{}/{path}", self.public_url.as_ref()?.trim_end_matches('/')))
    }

    pub fn run_url(&self, run: RunId) -> Option<String> {
        self.link(format_args!("runs/{run}"))
    }

    pub fn bench_url(&self, bench: crate::ids::BenchId) -> Option<String> {
        self.link(format_args!("benches/{bench}"))
    }

    pub fn destination(&self, name: &str) -> Result<&Destination> {
        self.notify.get(name).with_context(|| {
            let mut mend = did_you_mean(name, self.notify.keys().map(String::as_str));
            if mend.is_empty() {
                mend = "; an admin adds it under `notify` there".into();
            }
            format!("the server's settings have no destination `{name}`{mend}")
        })
    }

    pub(super) fn anchor_notify(&mut self, folder: &Path) {
        let mut paths = Vec::new();
        if let Some(Smtp { password, ca, .. }) = &mut self.smtp {
            paths.extend(password.iter_mut().map(|secret| &mut secret.file).chain([ca]));
        }
        for Destination { url, secret, routing_key, ca, .. } in self.notify.values_mut() {
            paths.extend(secret.iter_mut().chain(routing_key).map(|secret| &mut secret.file).chain([ca]));
            paths.extend(url.as_mut().and_then(Link::file));
        }
        if let Some(Heartbeat { url, ca, .. }) = &mut self.heartbeat {
            paths.extend(url.file().into_iter().chain([ca]));
        }
        paths.into_iter().flatten().for_each(|path| *path = folder.join(&path));
    }

    pub(super) fn validate_notify(&self) -> Result<()> {
        if let Some(text) = &self.public_url {
            let url = web_url(text).context("cannot use `public_url`")?;
            ensure!(
                !has_login(&url) && url.query().or(url.fragment()).is_none() && !text.contains(char::is_whitespace),
                "`public_url` starts every link, so it can't hold a login, a space, `?` or `#`"
            );
        }
        self.smtp.iter().try_for_each(Smtp::validate)?;
        if let Some(heartbeat) = &self.heartbeat {
            ensure!(heartbeat.every >= super::seconds(1), "`heartbeat.every` must be at least 1s");
            if let Link::Plain(text) = &heartbeat.url {
                web_url(text).context("cannot use `heartbeat.url`")?;
            }
        }
        self.notify.iter().try_for_each(|(name, destination)| {
            // The outbox's other destinations have a colon.
            ensure!(!name.contains(':'), "the name `{name}` under `notify` can't hold a colon");
            destination.validate(self.smtp.is_some()).with_context(|| format!("`{name}` under `notify`"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(dir: &Path, text: &str) -> Result<Settings> {
        std::fs::write(dir.join("benchyard.yaml"), text).unwrap();
        Settings::load(&dir.join("benchyard.yaml"))
    }

    #[test]
    fn mistakes_name_their_cause_and_no_secret() {
        let dir = tempfile::tempdir().unwrap();
        for (text, cause) in [
            ("smtp: { host: h, from: a@b.c, tls: none, username: u, password: { env: P } }", "in the clear"),
            ("smtp: { host: h, from: a@b.c, username: u }", "both `username` and `password`"),
            ("smtp: { host: 'h:25', from: a@b.c }", "`smtp.port`"),
            ("smtp: { host: h, from: nobody }", "not one mail address"),
            ("notify: { qa: { kind: mail, to: [a@b.c] } }", "mail needs a server"),
            ("notify: { qa: { kind: slack, url: 'https://h/hunter2' } }", "is a secret"),
            ("notify: { qa: { kind: webhook, url: 'https://u:hunter2@h', secret: { env: S } } }", "is a secret"),
            ("notify: { qa: { kind: webhook, url: 'ftp://h', secret: { env: S } } }", "https://"),
            ("notify: { qa: { kind: webhook, url: 'https://h' } }", "needs a `secret`"),
            ("public_url: benchyard.example.com", "https://"),
            ("notify: { qa: { kind: pagerduty } }", "needs a `routing_key`"),
            ("notify: { qa: { kind: alertmanager, url: 'https://u:hunter2@h' } }", "is a secret"),
            ("heartbeat: { url: hunter2 }", "https://"),
            ("public_url: 'https://u:hunter2@h'", "a login"),
        ] {
            let error = format!("{:#}", load(dir.path(), text).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn port_and_tls_follow_from_each_other() {
        let dir = tempfile::tempdir().unwrap();
        for (more, expected) in [
            ("", (587, SmtpTls::Starttls)),
            ("port: 25", (25, SmtpTls::Starttls)),
            ("port: 465", (465, SmtpTls::Implicit)),
            ("tls: implicit", (465, SmtpTls::Implicit)),
        ] {
            let smtp = load(dir.path(), &format!("smtp: {{ host: h, from: a@b.c, {more} }}")).unwrap().smtp.unwrap();
            assert_eq!((smtp.port(), smtp.tls()), expected);
        }
    }

    #[test]
    fn only_committers_of_the_named_domains_get_mail() {
        let dir = tempfile::tempdir().unwrap();
        let text = "smtp: { host: h, from: a@b.c, committer_domains: [example.com] }";
        let smtp = load(dir.path(), text).unwrap().smtp.unwrap();
        assert!(smtp.mails_committer(&"dev@Example.com".parse().unwrap()));
        assert!(!smtp.mails_committer(&"dev@not-example.com".parse().unwrap()));
    }
}
