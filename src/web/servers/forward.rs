//! Passes a request on to the leader, streams and upgrades included.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::peers::Peers;
use crate::store::Server;
use crate::web::IDEMPOTENCY_KEY;
use crate::web::error::BODY_PATIENCE;

/// The address from which the forwarding server got the request.
pub const VISITOR: &str = "benchyard-visitor";

/// A body up to this size is kept, so that its request can be sent again.
const KEPT: u64 = 256 << 10;

pub struct Held {
    head: Parts,
    unread: Option<Body>,
    kept: Option<Bytes>,
}

/// Without those that are about one connection alone.
fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    let own = (!headers.contains_key(header::UPGRADE)).then_some(header::CONNECTION);
    own.into_iter().chain([header::TRANSFER_ENCODING, header::EXPECT]).for_each(|name| _ = headers.remove(name));
    headers
}

impl Held {
    pub fn new(request: Request) -> Held {
        let (head, body) = request.into_parts();
        Held { head, unread: Some(body), kept: None }
    }

    pub fn into_request(self) -> Request {
        Request::from_parts(self.head, self.unread.or(self.kept.map(Body::from)).unwrap_or_default())
    }

    async fn body(&mut self) -> Result<reqwest::Body> {
        match self.unread.take() {
            Some(body) if body.size_hint().upper().is_none_or(|size| size > KEPT) => {
                return Ok(reqwest::Body::wrap_stream(body.into_data_stream()));
            }
            Some(body) => {
                let whole = tokio::time::timeout(BODY_PATIENCE, axum::body::to_bytes(body, KEPT as usize)).await;
                self.kept = Some(whole.context("the request's body did not arrive")??);
            }
            None => {}
        }
        Ok(self.kept.clone().unwrap_or_default().into())
    }

    /// `Ok(Err(_))` is worth another try.
    pub async fn forward(&mut self, peers: &Peers, leader: &Server, epoch: u64) -> Result<Result<Response>> {
        let (body, head) = (self.body().await?, &mut self.head);
        let visitor = head.extensions.get::<ConnectInfo<SocketAddr>>().context("the request came from nowhere")?;
        let request = peers
            .request(leader, head.method.clone(), head.uri.path_and_query().map_or("/", |path| path.as_str()))
            .headers(end_to_end(head.headers.clone()))
            .header(VISITOR, visitor.0.to_string());
        // A frozen leader would keep all that it has open.
        let mut over = Box::pin(peers.end_of(epoch));
        let sent = tokio::select! {
            sent = request.body(body).send() => sent.map_err(|error| (error.is_connect(), anyhow!(error.without_url()))),
            () = &mut over => Err((false, anyhow!("another server has taken over"))),
        };
        let response = match sent {
            Ok(response) => response,
            Err((unsent, cause)) => {
                let failure = cause.context(format!("the leader at {} did not answer", leader.url));
                let harmless = unsent || head.method.is_idempotent() || head.headers.contains_key(IDEMPOTENCY_KEY);
                return if harmless && self.kept.is_some() { Ok(Err(failure)) } else { Err(failure) };
            }
        };
        let answer = (response.status(), end_to_end(response.headers().clone()));
        if answer.0 == StatusCode::SWITCHING_PROTOCOLS {
            let outside = head.extensions.remove::<OnUpgrade>().context("the request asked for no upgrade")?;
            let mut inside = response.upgrade().await?;
            tokio::spawn(async move {
                let Ok(mut outside) = outside.await.map(TokioIo::new) else { return };
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut outside, &mut inside) => {}
                    () = over => {}
                }
            });
            return Ok(Ok(answer.into_response()));
        }
        let pieces =
            futures_util::stream::try_unfold((response.bytes_stream(), over), |(mut pieces, mut over)| async {
                let piece = tokio::select! {
                    piece = pieces.next() => piece.transpose()?,
                    // An error, not an end: the reader must come back for the rest.
                    () = &mut over => anyhow::bail!("another server has taken over"),
                };
                Ok(piece.map(|piece| (piece, (pieces, over))))
            });
        Ok(Ok((answer.0, answer.1, Body::from_stream(pieces)).into_response()))
    }
}
