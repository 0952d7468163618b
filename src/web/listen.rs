//! Takes connections. axum's own loop would let a client that sends nothing hold one for ever.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

/// Longer than clients and proxies keep an idle connection, so that none sends into a closing one.
const HEAD_PATIENCE: Duration = Duration::from_secs(120);

/// Returns once it is stopping and the open requests are answered.
pub async fn serve(mut listener: impl Listener<Addr = SocketAddr>, routes: Router, stopping: CancellationToken) {
    let open = TaskTracker::new();
    while let Some((stream, from)) = stopping.run_until_cancelled(listener.accept()).await {
        open.spawn(attend(stream, from, routes.clone(), stopping.child_token()));
    }
    drop(listener);
    open.close();
    open.wait().await;
}

async fn attend(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    from: SocketAddr,
    routes: Router,
    stopping: CancellationToken,
) {
    let answer = hyper::service::service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(ConnectInfo(from));
        routes.clone().oneshot(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_PATIENCE);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), answer).with_upgrades());
    // A client may leave in any way.
    if stopping.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_arrives_and_a_request_that_never_ends_is_dropped() {
        let routes = Router::new().fallback(async || {
            tokio::time::sleep(10 * HEAD_PATIENCE).await;
            "late"
        });
        for (sent, end) in [("", ""), ("GET / HTTP/1.1\r\nHost", ""), ("GET / HTTP/1.1\r\n\r\n", "late")] {
            let ((mut client, server), mut heard) = (tokio::io::duplex(1024), String::new());
            tokio::spawn(attend(server, ([127, 0, 0, 1], 1).into(), routes.clone(), CancellationToken::new()));
            client.write_all(sent.as_bytes()).await.unwrap();
            tokio::time::timeout(20 * HEAD_PATIENCE, client.read_to_string(&mut heard)).await.unwrap().unwrap();
            assert_eq!(heard.rsplit('\n').next(), Some(end));
        }
    }
}
