//! Asks a repository where its refs are, which is all that a poll does while nothing changes.
//!
//! Over HTTP this goes around libgit2, which would take a thread, a TLS handshake and a refused
//! request for each poll.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use git2::Oid;
use parking_lot::Mutex;
use reqwest::{Method, StatusCode};
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;

use super::copy::RepoCopy;
use super::http::{self, Clients};
use crate::lab::{Address, Ref};

const MAX_LISTING: usize = 64 << 20;
const AT_ONCE_A_HOST: usize = 4;

/// The commit of each ref, by its whole name, and of `HEAD`.
pub type Listing = BTreeMap<String, Oid>;

/// An annotated tag stands for its commit.
pub fn peeled(refs: &[Ref]) -> Listing {
    let (tags, plain): (Vec<_>, Vec<_>) = refs.iter().partition(|(name, _)| name.ends_with("^{}"));
    plain.into_iter().chain(tags).map(|(name, id)| (name.trim_end_matches("^{}").to_owned(), *id)).collect()
}

/// Each host has a queue of its own, so that a dead one holds up only its own repositories.
#[derive(Default)]
pub struct Lister(Mutex<HashMap<(String, u16), Arc<Host>>>);

struct Host {
    turns: Semaphore,
    answered: AtomicBool,
}

impl Lister {
    pub async fn list(&self, clients: &Clients, copy: &RepoCopy) -> Result<Listing> {
        let (name, port) = copy.address.host().unwrap_or_default();
        let new = || Arc::new(Host { turns: Semaphore::new(AT_ONCE_A_HOST), answered: false.into() });
        let host = self.0.lock().entry((name.into(), port)).or_insert_with(new).clone();
        let _turn = host.turns.acquire().await?;
        if copy.address.is_http() {
            return match over_http(clients, copy).await {
                // libgit2, which does the fetching, also takes a self-signed certificate as its own CA.
                Err(error) if format!("{error:#}").contains("certificate") => copy.blocking(RepoCopy::list).await,
                listing => listing,
            };
        }
        if !host.answered.load(Ordering::Relaxed) {
            knock(&copy.address).await?;
        }
        let listing = copy.blocking(RepoCopy::list).await;
        host.answered.store(listing.is_ok(), Ordering::Relaxed);
        listing
    }
}

/// Inside libgit2, waiting for a dead host would hold a lock that SSH's `known_hosts` needs alone.
async fn knock(address: &Address) -> Result<()> {
    let Some(host) = address.host() else { return Ok(()) };
    let knock = async {
        let mut stream = tokio::net::TcpStream::connect(host).await?;
        if address.is_ssh() {
            stream.read_u8().await?;
        }
        anyhow::Ok(())
    };
    let knocked = tokio::time::timeout(http::CONNECT, knock).await;
    knocked.unwrap_or_else(|late| Err(late.into())).context("the host doesn't answer; check the URL")
}

async fn over_http(clients: &Clients, copy: &RepoCopy) -> Result<Listing> {
    let call = clients.git(copy.remote(), Method::GET, "info/refs?service=git-upload-pack")?;
    let answer = call.send().await.map_err(reqwest::Error::without_url)?;
    match answer.status() {
        StatusCode::OK => Ok(peeled(&advertised(&crate::bounded::answer(answer, MAX_LISTING).await?)?)),
        status if status.is_redirection() => bail!("the host redirects; write the new address, or add `.git` to it"),
        status if status.is_client_error() => {
            bail!("the host answers {status}; check the URL, and its login under `git` in the server's settings")
        }
        status => bail!("the host answers {status}"),
    }
}

/// Reads git's packet lines. A list that is cut short must not pass for deleted refs.
fn advertised(mut rest: &[u8]) -> Result<Vec<Ref>> {
    const FOREIGN: &str = "the answer is no whole list of git's refs; check the URL";
    let (mut refs, mut flushes) = (Vec::new(), 0);
    while flushes < 2 {
        let packet = http::packet(&mut rest).context(FOREIGN)?;
        flushes += usize::from(packet == b"0000");
        let line = packet[4..].split(|byte| b"\0\n".contains(byte)).next().unwrap_or_default();
        // Names that aren't UTF-8 can't be matched, and are left out.
        let Some((id, name)) = str::from_utf8(line).ok().and_then(|line| line.split_once(' ')) else { continue };
        if name == "HEAD" || name.starts_with("refs/") {
            ensure!(id.len() == 40, "only repositories with SHA-1 ids can be watched");
            refs.push((name.to_owned(), id.parse().ok().context(FOREIGN)?));
        }
    }
    Ok(refs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_whole_or_not_at_all() {
        let [one, two] = ["1", "2"].map(|digit| digit.repeat(40));
        let lines =
            [format!("{one} HEAD\0thin-pack\n"), format!("{two} refs/tags/v1\n"), format!("{one} refs/tags/v1^{{}}")];
        let packets: String = lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect();
        let whole = format!("001e# service=git-upload-pack\n0000{packets}0000");
        let listing = peeled(&advertised(whole.as_bytes()).unwrap());
        assert_eq!(listing, ["HEAD", "refs/tags/v1"].map(|name| (name.to_owned(), one.parse().unwrap())).into());
        assert!((0..whole.len()).all(|end| advertised(&whole.as_bytes()[..end]).is_err()));
        assert!(advertised(b"<html>Sign in</html>").is_err());
    }

    #[test]
    fn fuzz_listings() {
        let id = "1a".repeat(20);
        let sample = format!(
            "001e# service=git-upload-pack\n00000034{id} HEAD\0a\n003a{id} refs/tags/v1\n003d{id} refs/tags/v1^{{}}\n0000"
        );
        crate::fuzz::check(&[sample], |bytes| {
            advertised(bytes).inspect(|refs| assert!(peeled(refs).len() <= refs.len())).is_ok()
        });
    }
}
