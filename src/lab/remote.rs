//! Where the lab comes from, how to sign in there, and what to say when that fails.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use git2::{Cred, CredentialType, ErrorClass, ErrorCode, ProxyOptions, RemoteCallbacks};

/// Bounds a server that trickles, which never trips the time-out on silence.
const MAX_TRANSFER: Duration = Duration::from_mins(15);

#[derive(Clone, Default)]
pub struct Remote {
    /// A path, or an HTTPS or SSH URL.
    pub url: String,
    pub branch: String,
    pub username: Option<String>,
    /// A password or token; with `ssh_key`, the key's passphrase.
    pub password: Option<String>,
    pub ssh_key: Option<PathBuf>,
    /// Replaces `~/.ssh/known_hosts`.
    pub known_hosts: Option<PathBuf>,
    /// PEM certificates to trust besides the system's.
    pub ca: Option<PathBuf>,
    pub proxy: Option<String>,
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "branch `{}` of {}", self.branch, self.shown_url())
    }
}

/// The `user:password` of a URL. It reaches to the last `@`, in case a password isn't escaped.
fn user_info(url: &str) -> Option<&str> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    Some(rest.rsplit_once('@')?.0)
}

impl Remote {
    pub(super) fn is_ssh(&self) -> bool {
        match self.url.split_once("://") {
            Some((scheme, _)) => scheme.contains("ssh"),
            None => self.url.split_once(':').is_some_and(|(host, _)| !host.contains('/')),
        }
    }

    fn is_local(&self) -> bool {
        self.url.starts_with("file://") || !(self.url.contains("://") || self.is_ssh())
    }

    /// The part of the URL that may be secret. Over HTTPS, a lone user name is often a token.
    fn url_credentials(&self) -> Option<&str> {
        user_info(&self.url).filter(|info| !self.is_local() && (info.contains(':') || !self.is_ssh()))
    }

    pub(super) fn shown_url(&self) -> String {
        match self.url_credentials() {
            Some(info) => self.url.replacen(&format!("{info}@"), "", 1),
            None => self.url.clone(),
        }
    }

    fn masked(&self, text: &str) -> String {
        let in_urls = [self.url_credentials(), self.proxy.as_deref().and_then(user_info)];
        let in_urls = in_urls.into_iter().flatten();
        let in_urls = in_urls.flat_map(|info| [info, info.split_once(':').map_or("", |pair| pair.1)]);
        let secrets = in_urls.chain(self.password.as_deref()).filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }

    pub(super) fn proxy_options(&self) -> Result<ProxyOptions<'_>, git2::Error> {
        let mut options = ProxyOptions::new();
        match &self.proxy {
            Some(url) => options.url(url)?,
            None => options.auto(),
        };
        Ok(options)
    }

    pub(super) fn callbacks(&self) -> RemoteCallbacks<'_> {
        let mut callbacks = RemoteCallbacks::new();
        // libgit2 asks again after each refusal, so each credential is offered once.
        let mut keys = self.ssh_keys().into_iter();
        let mut password = self.password.as_deref().filter(|_| self.ssh_key.is_none() || !self.is_ssh());
        callbacks.credentials(move |_, in_url, allowed| {
            let user = in_url.or(self.username.as_deref()).unwrap_or("git");
            if allowed.contains(CredentialType::USERNAME) {
                return Cred::username(user);
            }
            if allowed.contains(CredentialType::USER_PASS_PLAINTEXT)
                && let Some(password) = password.take()
            {
                return Cred::userpass_plaintext(user, password);
            }
            match keys.next().filter(|_| allowed.contains(CredentialType::SSH_KEY)) {
                Some(Some(file)) => Cred::ssh_key(user, None, &file, self.password.as_deref()),
                Some(None) => Cred::ssh_key_from_agent(user),
                None => Err(git2::Error::new(
                    ErrorCode::Auth,
                    ErrorClass::Callback,
                    "the server accepts none of our credentials",
                )),
            }
        });
        let deadline = Instant::now() + MAX_TRANSFER;
        callbacks.transfer_progress(move |_| Instant::now() < deadline);
        callbacks.sideband_progress(move |_| Instant::now() < deadline);
        callbacks
    }

    /// The keys to try in turn, where `None` is the agent.
    fn ssh_keys(&self) -> Vec<Option<PathBuf>> {
        if self.ssh_key.is_some() {
            return vec![self.ssh_key.clone()];
        }
        let socket = std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from);
        let agent = socket.filter(|socket| socket.exists()).map(|_| None);
        let defaults = ["id_ed25519", "id_ecdsa", "id_rsa"]
            .into_iter()
            .filter_map(|name| Some(std::env::home_dir()?.join(".ssh").join(name)))
            .filter(|file| file.is_file());
        agent.into_iter().chain(defaults.map(Some)).collect()
    }

    /// libgit2's reason without credentials, and what to do about it.
    pub(super) fn explain(&self, error: &git2::Error) -> anyhow::Error {
        let known_hosts = self.known_hosts.clone().unwrap_or("~/.ssh/known_hosts".into());
        let mend = match (error.code(), error.class()) {
            (ErrorCode::Owner, _) => "run the server as its owner, or add it to git's `safe.directory`",
            (ErrorCode::Certificate, _) if self.is_ssh() => &format!(
                "verify the key that `ssh-keyscan` prints for the host, and add it to {}",
                known_hosts.display()
            ),
            (ErrorCode::Auth, _) if self.is_ssh() => {
                "set `ssh_key` to a key that may read the repository, and check the user name"
            }
            (ErrorCode::Auth, _) => "set `username` and `password` of an account that may read it",
            (ErrorCode::Certificate, _) | (_, ErrorClass::Ssl) => {
                "check the host name, and set `ca` if a private CA signed its certificate"
            }
            _ if self.is_local() => "check that the path is a git repository",
            _ if self.is_ssh() => "check the URL and `ssh_key`, and that the host is reachable",
            _ => "check the URL, and that the host is reachable or `proxy` is set",
        };
        anyhow::anyhow!("{}; {mend}", self.masked(error.message().trim()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_shown_without_credentials() {
        for (url, shown) in [
            ("https://me:p@ss/w@example.com/lab", "https://example.com/lab"),
            ("https://token@example.com/lab", "https://example.com/lab"),
            ("ssh://me:pass@example.com/lab", "ssh://example.com/lab"),
            ("git@example.com:lab.git", "git@example.com:lab.git"),
            ("/srv/a@b/lab", "/srv/a@b/lab"),
        ] {
            let remote = Remote { url: url.into(), ..Remote::default() };
            assert_eq!(remote.shown_url(), shown);
        }
    }

    #[test]
    fn messages_are_masked() {
        let remote = Remote {
            url: "https://me:one@example.com/lab".into(),
            password: Some("two".into()),
            proxy: Some("http://you:three@example.com".into()),
            ..Remote::default()
        };
        assert_eq!(remote.masked("one two you:three"), "*** *** ***");
    }
}
