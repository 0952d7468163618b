//! The one service that `record` and `replay` contact.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Client, Method, RequestBuilder, Url, redirect};

pub struct Target {
    url: Url,
    http: Client,
    grpc: Client,
}

impl Target {
    /// With `tunnel`, connections go there in place of the URL's host and port.
    pub fn new(mut url: Url, ca: Option<&Path>, tunnel: Option<SocketAddr>) -> Result<Target> {
        ensure!(
            matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none(),
            "a target starts with http:// or https://, and has no `?` or `#`"
        );
        if let Some(tunnel) = tunnel {
            _ = url.set_port(Some(tunnel.port()));
            if url.domain().is_none() {
                _ = url.set_ip_host(tunnel.ip());
            }
        }
        let client = || {
            // A proxy or a redirect would be another host.
            let mut client = crate::settings::http_client(ca, None)?
                .no_proxy()
                .redirect(redirect::Policy::none())
                .connect_timeout(Duration::from_secs(10));
            if let Some((domain, tunnel)) = url.domain().zip(tunnel) {
                client = client.resolve(domain, tunnel);
            }
            // Plain HTTP needs none of the system's certificates.
            anyhow::Ok(if ca.is_none() && url.scheme() == "http" { client.tls_certs_only([]) } else { client })
        };
        Ok(Target { http: client()?.http1_only().build()?, grpc: client()?.http2_prior_knowledge().build()?, url })
    }

    /// The path of a URL that leads to the target, so that a client stays with the proxy.
    pub(super) fn place_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(self.url.as_str().trim_end_matches('/'))
            .filter(|rest| rest.starts_with('/') && !rest.starts_with("//"))
    }

    /// `place` is only ever a path and a query, whatever it looks like.
    pub(super) fn request(&self, method: Method, place: &str, is_grpc: bool) -> RequestBuilder {
        let (mut url, (path, query)) =
            (self.url.clone(), place.split_once('?').map_or((place, None), |(path, query)| (path, Some(query))));
        url.set_path(&format!("{}/{}", self.url.path().trim_end_matches('/'), path.strip_prefix('/').unwrap_or(path)));
        url.set_query(query);
        if is_grpc { self.grpc.request(method, url).header("te", "trailers") } else { self.http.request(method, url) }
    }
}
