//! Requests from the test's own process. Tests poll with them, and a `curl` for each would take a core.

use std::net::IpAddr;
use std::sync::LazyLock;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName};
use serde_json::Value;
use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static USUAL: LazyLock<reqwest::Client> = LazyLock::new(|| connecting_from(None));

/// Each request has a connection of its own, because tests kill servers.
fn connecting_from(address: Option<IpAddr>) -> reqwest::Client {
    let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).pool_max_idle_per_host(0);
    http.tls_danger_accept_invalid_certs(true).local_address(address).http1_only().build().unwrap()
}

/// It follows no redirect, keeps no cookie, and takes any certificate.
#[derive(Clone, Debug)]
pub struct Client {
    pub url: String,
    pub headers: HeaderMap,
    http: reqwest::Client,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// A line for each header, with its name in lower case.
    pub head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The body of a success.
    #[track_caller]
    pub fn value(&self) -> Value {
        assert!(self.status < 300, "{self:?}");
        self.json()
    }
}

impl Client {
    pub fn new(url: &str) -> Client {
        Client { url: url.into(), headers: HeaderMap::new(), http: USUAL.clone() }
    }

    pub fn with(&self, header: &str) -> Client {
        let (mut client, (name, value)) = (self.clone(), header.split_once(": ").unwrap());
        client.headers.insert(HeaderName::try_from(name).unwrap(), value.parse().unwrap());
        client
    }

    pub fn bearer(&self, token: &str) -> Client {
        self.with(&format!("Authorization: Bearer {token}"))
    }

    pub fn sent_from(self, address: &str) -> Client {
        Client { http: connecting_from(Some(address.parse().unwrap())), ..self }
    }

    /// With the session that the answer has opened.
    pub fn keeping(&self, answer: &Answer) -> Client {
        let cookie = answer.head.split_once("set-cookie: ").unwrap_or_else(|| panic!("{}", answer.body)).1;
        self.with(&format!("Cookie: {}", cookie.split([';', '\n']).next().unwrap()))
    }

    /// A body is said to be JSON, whatever it is.
    pub fn try_send(&self, method: &str, path: &str, body: Option<String>) -> reqwest::Result<Answer> {
        RUNTIME.block_on(async {
            let mut call = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
            if let Some(body) = body {
                call = call.header(CONTENT_TYPE, "application/json").body(body);
            }
            let answer = call.headers(self.headers.clone()).send().await?;
            let head = answer.headers().iter();
            Ok(Answer {
                status: answer.status().as_u16(),
                head: head.map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap())).collect(),
                body: String::from_utf8_lossy(&answer.bytes().await?).into(),
            })
        })
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: Option<Value>) -> Answer {
        self.try_send(method, path, body.map(|body| body.to_string())).unwrap()
    }

    /// For a service that may still be starting.
    pub fn serves(&self, path: &str) -> bool {
        self.try_send("GET", path, None).is_ok_and(|answer| answer.status == 200)
    }
}
