//! Clients that each send one request after the other, on a connection of their own.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use anyhow::Result;
use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use bytes::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;

/// Bare hyper, because the clients share the machine's cores with the server.
pub struct Client {
    connection: SendRequest<String>,
    authorization: String,
}

impl Client {
    pub async fn connect(port: u16, authorization: String) -> Result<Client> {
        let socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        let (connection, drive) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(drive);
        Ok(Client { connection, authorization })
    }

    pub async fn ask(&mut self, method: Method, path: &str, json: String) -> Result<(StatusCode, Bytes)> {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "127.0.0.1");
        let request = request.header(header::AUTHORIZATION, &self.authorization);
        self.connection.ready().await?;
        let sent = self.connection.send_request(request.header(header::CONTENT_TYPE, "application/json").body(json)?);
        let (head, body) = sent.await?.into_parts();
        Ok((head.status, axum::body::to_bytes(Body::new(body), usize::MAX).await?))
    }
}

#[derive(Default)]
pub struct Timings {
    pub milliseconds: Vec<f64>,
    seconds: f64,
}

impl Timings {
    /// Has the clients share `count` tasks, and returns what those gave.
    pub async fn add<T>(
        &mut self,
        clients: &mut [Client],
        count: usize,
        task: impl AsyncFn(&mut Client, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (next, done, began) = (Cell::new(0), RefCell::new(Vec::new()), Instant::now());
        let work = async |client: &mut Client| {
            while next.get() < count {
                let started = Instant::now();
                let outcome = task(client, next.replace(next.get() + 1)).await?;
                done.borrow_mut().push((started.elapsed().as_secs_f64() * 1000.0, outcome));
            }
            anyhow::Ok(())
        };
        futures_util::future::try_join_all(clients.iter_mut().map(&work)).await?;
        self.seconds += began.elapsed().as_secs_f64();
        let (times, outcomes): (Vec<_>, _) = done.into_inner().into_iter().unzip();
        self.milliseconds.extend(times);
        self.milliseconds.sort_by(f64::total_cmp);
        Ok(outcomes)
    }

    pub fn rate(&self) -> f64 {
        self.milliseconds.len() as f64 / self.seconds
    }

    pub fn p99(&self) -> f64 {
        self.milliseconds[self.milliseconds.len() * 99 / 100]
    }
}
