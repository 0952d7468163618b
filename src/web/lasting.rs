//! What lasts longer than the check of its request: bodies, and upgraded connections.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::{Frame, SizeHint};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;

use super::{App, Error, Reply};
use crate::people::{Permit, Withdrawn};

struct Permitted {
    body: Body,
    /// None once it has come.
    end: Option<BoxFuture<'static, Withdrawn>>,
}

impl HttpBody for Permitted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.end.as_mut().is_some_and(|end| end.poll_unpin(cx).is_pending()) {
            return Pin::new(&mut self.body).poll_frame(cx);
        }
        self.end = None;
        // An error, not an end, so that nobody takes a part for the whole.
        Poll::Ready(Some(Err(axum::Error::new(Withdrawn))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A body that breaks off once the permit is withdrawn.
pub(super) fn while_permitted(body: Body, permit: Option<&Permit>) -> Body {
    match permit.filter(|_| !body.is_end_stream()) {
        Some(permit) => Body::new(Permitted { body, end: Some(permit.clone().withdrawn().boxed()) }),
        None => body,
    }
}

/// A request to turn its connection into one of another protocol.
pub(super) struct Upgrade {
    protocol: &'static str,
    connection: OnUpgrade,
}

impl Upgrade {
    pub fn to(protocol: &'static str, request: Request) -> Reply<Upgrade> {
        if request.headers().get(header::UPGRADE).is_none_or(|to| to != protocol) {
            let mend = format!("send `Connection: upgrade` and `Upgrade: {protocol}`");
            return Err(Error::new(StatusCode::UPGRADE_REQUIRED, mend));
        }
        Ok(Upgrade { protocol, connection: hyper::upgrade::on(request) })
    }

    pub fn accept<F>(self, app: &App, serve: impl FnOnce(TokioIo<Upgraded>) -> F + Send + 'static) -> Response
    where
        F: Future<Output = ()> + Send,
    {
        let Upgrade { protocol, connection } = self;
        app.pool.spawn(async move {
            if let Ok(client) = connection.await {
                serve(TokioIo::new(client)).await;
            }
        });
        (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, protocol)])
            .into_response()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::{StreamExt, stream};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_quiet_body_breaks_off_and_a_whole_one_keeps_its_size() {
        let permitted = |body| {
            let end = tokio::time::sleep(Duration::from_secs(5)).map(|()| Withdrawn);
            Body::new(Permitted { body, end: Some(end.boxed()) })
        };
        assert_eq!(permitted("whole".into()).size_hint().exact(), Some(5));
        let quiet = stream::iter([std::io::Result::Ok("first")]).chain(stream::pending());
        let mut pieces = permitted(Body::from_stream(quiet)).into_data_stream();
        assert_eq!(pieces.next().await.unwrap().unwrap(), "first");
        for _ in 0..2 {
            assert!(pieces.next().await.unwrap().unwrap_err().to_string().contains("has ended"));
        }
    }
}
