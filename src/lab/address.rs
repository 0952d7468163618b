//! A git repository's URL, from someone who isn't trusted with the server.
//!
//! Credentials are chosen by prefix, so whatever libgit2 or a host might read otherwise than we do
//! (`..`, escapes, a login before the host) is refused.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::Remote;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// What is fetched: the URL as written, or a plain path.
    url: String,
    scheme: &'static str,
    user: Option<String>,
    /// In lower case, with its port unless that is the scheme's own.
    host: String,
    path: Vec<String>,
}

const SCHEMES: [(&str, u16); 4] = [("https", 443), ("http", 80), ("ssh", 22), ("git", 9418)];

impl Address {
    /// The error never repeats the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Address> {
        if let Some(path) = Some(text.strip_prefix("file://").unwrap_or(text)).filter(|path| path.starts_with('/')) {
            let path = segments(path, |c| !c.is_control() && !":%".contains(c))?;
            let url = format!("/{}", path.join("/"));
            return Ok(Address { url, scheme: "file", user: None, host: String::new(), path });
        }
        let (scheme, (authority, path)) = match (text.split_once("://"), text.split_once(':')) {
            (Some((scheme, rest)), _) => (scheme, rest.split_once('/').unwrap_or((rest, ""))),
            (None, Some(parts)) if !parts.0.contains('/') => ("ssh", parts),
            _ => ("", ("", "")),
        };
        let Some((scheme, usual_port)) = SCHEMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(scheme))
        else {
            bail!("write `https://HOST/PATH`, `ssh://USER@HOST/PATH`, `USER@HOST:PATH` or an absolute path");
        };
        let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        ensure!(
            user.is_none_or(|user| scheme == "ssh" && is_word(user)),
            "it holds a login; put that under `git` in the server's settings"
        );
        let plain = |c: char| c.is_alphanumeric() || "._-~+@=,".contains(c);
        // Azure DevOps has spaces in its projects' names.
        segments(&path.replace("%20", "_"), plain)?;
        Ok(Address {
            url: text.to_owned(),
            scheme,
            user: user.map(str::to_owned),
            host: host_and_port(host, usual_port)?,
            path: segments(path, |_| true)?,
        })
    }

    pub fn is_local(&self) -> bool {
        self.scheme == "file"
    }

    pub fn is_http(&self) -> bool {
        self.scheme.starts_with("http")
    }

    pub fn is_ssh(&self) -> bool {
        self.scheme == "ssh"
    }

    /// The same for all ways of writing one repository's URL.
    pub fn identity(&self) -> String {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        match self.is_local() {
            true => self.url.clone(),
            false => format!("{}://{user}{}/{}", self.scheme, self.host, self.path_without_git()),
        }
    }

    /// The host's name and port; `None` for a path.
    pub fn host(&self) -> Option<(&str, u16)> {
        let (_, usual_port) = SCHEMES.into_iter().find(|(scheme, _)| *scheme == self.scheme)?;
        let named = self.host.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
        let (name, port) = named.unwrap_or((&self.host, usual_port));
        Some((name.trim_matches(['[', ']']), port))
    }

    /// A submodule's URL, which starts at this repository if it begins with `./` or `../`.
    pub fn join(&self, url: &str) -> Result<Address> {
        if !url.starts_with("./") && !url.starts_with("../") {
            return Address::parse(url);
        }
        let mut path: Vec<&str> = self.path.iter().map(String::as_str).collect();
        let start = path
            .iter()
            .rev()
            .fold(self.url.as_str(), |url, part| url.trim_end_matches('/').strip_suffix(part).unwrap_or_default());
        for part in url.split('/') {
            match part {
                "" | "." => {}
                ".." => ensure!(path.pop().is_some(), "it has more `..` than the repository's address has folders"),
                part => path.push(part),
            }
        }
        let slash = if start.ends_with(['/', ':']) { "" } else { "/" };
        Address::parse(&format!("{start}{slash}{}", path.join("/")))
    }

    /// How much of `other` this matches as a prefix, by whole hosts and whole path segments.
    pub fn covers(&self, other: &Address) -> Option<usize> {
        if self.is_local() && other.is_local() {
            let prefix = real_path(self.url.as_ref());
            return real_path(other.url.as_ref()).starts_with(&prefix).then(|| prefix.iter().count());
        }
        let within = other.path.starts_with(&self.path) || self.path_without_git() == other.path_without_git();
        let same_host = (self.scheme, &self.host) == (other.scheme, &other.host);
        (same_host && within && (self.user.is_none() || self.user == other.user)).then_some(self.path.len())
    }

    pub fn path_without_git(&self) -> String {
        let path = self.path.join("/");
        path.strip_suffix(".git").unwrap_or(&path).to_owned()
    }

    pub fn is_same_repository(&self, other: &Address) -> bool {
        self.covers(other).and(other.covers(self)).is_some()
    }

    /// With no login, CA or proxy of its own.
    pub fn plain_remote(&self) -> Remote {
        Remote { url: self.url.clone(), ..Remote::default() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

impl std::str::FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Address> {
        Address::parse(text)
    }
}

crate::ids::serde_as_text!(Address);

fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('-') && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn host_and_port(text: &str, usual_port: u16) -> Result<String> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()),
        None => (text, Some(usual_port)),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let valid = is_word(host) || bracketed.is_some_and(|address| address.parse::<std::net::Ipv6Addr>().is_ok());
    match port.filter(|_| valid) {
        Some(port) if port == usual_port => Ok(host.to_ascii_lowercase()),
        Some(port) => Ok(format!("{}:{port}", host.to_ascii_lowercase())),
        None => bail!("its host is not a name or an address, with an optional port"),
    }
}

fn segments(path: &str, allowed: impl Fn(char) -> bool) -> Result<Vec<String>> {
    if let Some(odd) = path.chars().find(|c| *c != '/' && !allowed(*c)) {
        bail!("its path has {odd:?}; write the repository's plain address");
    }
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).map(str::to_owned).collect();
    ensure!(!parts.iter().any(|part| part == "." || part == ".."), "its path has `.` or `..`; write it without them");
    Ok(parts)
}

/// The path with its links followed, as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    let resolve = |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// Says how to reach git repositories other than the lab.
pub trait Hosts: Send + Sync {
    /// `None` if nobody has named the repository.
    fn named(&self, address: &Address) -> Option<Result<Remote>>;

    /// A repository that isn't named is fetched as a stranger would, or not at all.
    fn remote(&self, address: &Address) -> Result<Remote> {
        self.named(address).unwrap_or_else(|| {
            let why = match address.scheme {
                "file" => "is on the server's own disk",
                "ssh" => "would be offered the server's SSH keys",
                _ => return Ok(address.plain_remote()),
            };
            bail!("{address} {why}; name it under `git` in the server's settings, as in `git: {{ '{address}': {{}} }}`, and restart the server; or use an HTTPS URL")
        })
    }
}

/// A server that names no repository.
pub(super) struct NoHosts;

impl Hosts for NoHosts {
    fn named(&self, _: &Address) -> Option<Result<Remote>> {
        None
    }
}

/// Someone at their own machine, with their own files and SSH keys.
pub struct OwnHosts;

impl Hosts for OwnHosts {
    fn named(&self, address: &Address) -> Option<Result<Remote>> {
        Some(Ok(address.plain_remote()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_end_at_hosts_and_segments() {
        for (prefix, url, expected) in [
            ("https://example.com", "https://EXAMPLE.com:443/a/b.git", true),
            ("https://example.com/qa/", "https://example.com/qa/My%20b", true),
            ("https://example.com/qa/b", "https://example.com/qa/b.git", true),
            ("git@example.com:qa", "ssh://git@example.com/qa/b", true),
            ("ssh://[::1]", "ssh://git@[::1]:22/b", true),
            ("/srv/git", "file:///srv/git/b", true),
            ("https://example.com", "https://example.com.example.org/a", false),
            ("https://example.com", "https://example.com:8443/a", false),
            ("https://example.com", "http://example.com/a", false),
            ("https://example.com/qa", "https://example.com/qa-private/b", false),
            ("git@example.com:", "root@example.com:b", false),
            ("/srv/git", "/srv/git2/b", false),
        ] {
            let covers = Address::parse(prefix).unwrap().covers(&Address::parse(url).unwrap());
            assert_eq!(covers.is_some(), expected, "{prefix} {url}");
        }
    }

    #[test]
    fn a_relative_url_starts_at_the_repository_and_stays_on_its_host() {
        let join = |base, url| Address::parse(base).unwrap().join(url).map(|joined| joined.to_string()).ok();
        assert_eq!(join("https://example.com/a/a/", "../b.git").unwrap(), "https://example.com/a/b.git");
        assert_eq!(join("git@example.com:a/b.git", "../../c/d").unwrap(), "git@example.com:c/d");
        assert_eq!(join("/srv/a", "./b").unwrap(), "/srv/a/b");
        assert_eq!(join("https://example.com/a", "../../example.org/b"), None);
        assert_eq!(join("git@example.com:a", "../b@example.org:c"), None);
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused() {
        for (url, cause) in [
            ("https://example.com@example.org/a", "holds a login"),
            ("ssh://git:pass@example.com/a", "holds a login"),
            ("https://example.com/qa/../private", "`..`"),
            ("https://example.com/qa/%2e%2e/private", "'%'"),
            ("https://example.com/qa/..;/private", "';'"),
            ("https://example.com?.example.org/a", "its host"),
            ("git@example.com:a';id'", "its path has"),
            ("/srv/git/../private", "`..`"),
            ("file://host/srv", "absolute path"),
            ("../recipes", "absolute path"),
            ("ext::sh -c id", "its path has"),
        ] {
            let error = Address::parse(url).unwrap_err().to_string();
            assert!(error.contains(cause), "{url}: {error}");
        }
    }

    #[test]
    fn fuzz_addresses() {
        let samples = [
            "https://Git.example.com:8443/a%20b/c.git",
            "git@example.com:a/b.git",
            "ssh://git@[::1]:22/a",
            "file:///srv/a",
        ];
        crate::fuzz::check(&samples, |bytes| {
            let text = String::from_utf8_lossy(bytes);
            _ = Address::parse(samples[0]).unwrap().join(&format!("../{text}"));
            let Ok(address) = Address::parse(&text) else { return false };
            assert!(address.path.iter().all(|part| part != ".."));
            assert_eq!(Address::parse(&address.to_string()).unwrap(), address);
            assert_eq!(address.host().is_none(), address.is_local());
            if let Ok(beside) = address.join("../other") {
                assert_eq!(beside.host(), address.host());
            }
            true
        });
    }
}
