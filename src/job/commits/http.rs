//! Connections to git hosts and forges, which stay open between polls.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::{Client, Method, RequestBuilder, redirect};

use crate::lab::Remote;
use crate::settings::http_client;

pub const CONNECT: Duration = Duration::from_secs(15);

/// A CA and a proxy.
type Route = (Option<PathBuf>, Option<String>);

#[derive(Default)]
pub struct Clients(Mutex<HashMap<Route, Client>>);

impl Clients {
    pub fn get(&self, remote: &Remote) -> Result<Client> {
        let (route, mut clients) = ((remote.ca.clone(), remote.proxy.clone()), self.0.lock());
        if let Some(client) = clients.get(&route) {
            return Ok(client.clone());
        }
        let client = http_client(remote.ca.as_deref(), remote.proxy.as_deref())
            .context("cannot use the entry under `git`")?
            // Some hosts speak git's protocol only to an agent of this name.
            .user_agent(concat!("git/2.0 (benchyard ", env!("CARGO_PKG_VERSION"), ")"))
            // Another host would be offered our token.
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT)
            .timeout(Duration::from_secs(120));
        Ok(clients.entry(route).or_insert(client.build()?).clone())
    }

    /// A request of git's protocol, with the repository's login.
    pub fn git(&self, remote: &Remote, method: Method, path: &str) -> Result<RequestBuilder> {
        let call = self.get(remote)?.request(method, format!("{}/{path}", remote.url.trim_end_matches('/')));
        Ok(match &remote.password {
            Some(password) => call.basic_auth(remote.username.as_deref().unwrap_or("git"), Some(password)),
            None => call,
        })
    }
}

/// Takes one of git's packet lines, with the four digits of its length.
pub fn packet<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::from_str_radix(str::from_utf8(rest.get(..4)?).ok()?, 16).ok()?;
    rest.split_off(..length.max(4))
}
