//! Where a request comes from and how, proxies considered.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderName, header};
use axum_extra::extract::CookieJar;
use reqwest::Url;

use super::{App, Error, Reply};
use crate::settings::Settings;

pub const LOCAL_HOST: &str = "benchyard.localhost";

/// Where people sign in instead of at `origin`. Browsers send the cookies of 127.0.0.1 to any port
/// there, such as one that is forwarded to a bench, but keep apart the names below `localhost`.
pub fn local_home(settings: &Settings, origin: &Url) -> Option<Url> {
    let mut home = origin.clone();
    let shared = matches!(home.host_str(), Some("127.0.0.1" | "0.0.0.0" | "[::1]" | "[::]" | "localhost"));
    home.set_host(Some(LOCAL_HOST)).ok()?;
    (shared && home.scheme() == "http" && settings.public_url.is_none()).then_some(home)
}

pub(super) struct Visitor {
    pub address: IpAddr,
    /// The scheme, host and port that it asked for.
    pub origin: Url,
    pub proxied: bool,
    cookies: CookieJar,
}

pub fn header(request: &Parts, name: impl axum::http::header::AsHeaderName) -> Option<&str> {
    request.headers.get(name)?.to_str().ok()
}

impl FromRequestParts<App> for Visitor {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, app: &App) -> Reply<Visitor> {
        let settings = &app.pool.settings;
        let trusted = |address: &IpAddr| settings.web.proxies.iter().any(|network| network.contains(address));
        let mut address = ConnectInfo::<SocketAddr>::from_request_parts(request, app).await?.ip().to_canonical();
        let forwarded = header(request, "x-forwarded-proto").filter(|_| trusted(&address));
        let hops =
            request.headers.get_all("x-forwarded-for").iter().flat_map(|hops| hops.to_str().unwrap_or("?").split(','));
        // Each proxy appends whom it heard from, and all before a stranger's entry is the stranger's word.
        for hop in hops.rev() {
            match hop.trim().parse::<IpAddr>() {
                Ok(hop) if trusted(&address) => address = hop.to_canonical(),
                _ => break,
            }
        }
        let host = header(request, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        let host = host.unwrap_or(Authority::from_static("localhost"));
        let public = settings.public_address().filter(|public| public.authority() == host.as_str());
        let secure = settings.web.tls.is_some()
            || forwarded == Some("https")
            || public.is_some_and(|public| public.scheme() == "https");
        let origin = Url::parse(&format!("http{}://{host}", if secure { "s" } else { "" }));
        Ok(Visitor {
            address,
            origin: origin.map_err(|_| crate::pool::Refusal::Invalid("the request's `Host` is no host".into()))?,
            proxied: ["x-forwarded-for", "x-forwarded-proto", "forwarded"]
                .iter()
                .any(|name| request.headers.contains_key(*name)),
            cookies: CookieJar::from_headers(&request.headers),
        })
    }
}

impl Visitor {
    /// The prefix keeps a neighbouring host, such as a bench's, from setting it.
    pub fn cookie_name(&self, name: &str) -> String {
        format!("{}{name}", if self.origin.scheme() == "https" { "__Host-" } else { "" })
    }

    pub fn cookie(&self, name: &str) -> Option<String> {
        Some(self.cookies.get(&self.cookie_name(name))?.value().into())
    }

    /// A lifetime of zero removes it.
    pub fn set_cookie(&self, name: &str, value: &str, lifetime: Duration) -> (HeaderName, String) {
        let secure = if self.origin.scheme() == "https" { "; Secure" } else { "" };
        let (name, seconds) = (self.cookie_name(name), lifetime.as_secs());
        (header::SET_COOKIE, format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"))
    }

    pub fn is_local(&self) -> bool {
        matches!(self.origin.host_str(), Some("127.0.0.1" | "[::1]" | "localhost" | LOCAL_HOST))
    }

    /// The server's address in links, with no slash at its end.
    pub fn home(&self, app: &App) -> String {
        app.pool.settings.public_address().unwrap_or(self.origin.clone()).as_str().trim_end_matches('/').into()
    }
}
