//! Where each request goes on one of several servers: to its own routes while it leads, else to the leader.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tower::ServiceExt;

use super::forward::{Held, VISITOR};
use super::hosted::Hosted;
use crate::peers::{PASS, Peers};
use crate::provider::relay::PATH;
use crate::settings::Settings;
use crate::term::Term;
use crate::web::{Error, sites};

/// A request waits out a takeover.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Front {
    pub settings: Arc<Settings>,
    pub peers: Arc<Peers>,
    pub hosted: Hosted,
    /// Held while the database answers.
    pub contact: Term,
    pub leads: watch::Receiver<Option<(Router, Term)>>,
}

impl Front {
    pub fn into_router(self) -> Router {
        let answer = async |State(front): State<Arc<Front>>, request| {
            let unavailable = |error| Error::new(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")).into_response();
            front.answer(request).await.unwrap_or_else(unavailable)
        };
        Router::new().fallback(answer).with_state(Arc::new(self))
    }

    async fn answer(&self, mut request: Request) -> Result<Response> {
        let from_peer = self.peers.sent(request.headers());
        ensure!(
            request.headers_mut().remove(PASS).is_none() || from_peer,
            "a server's address leads to another one; give each a `listen` or a `server.url` that the others can reach"
        );
        let visitor = request.headers_mut().remove(VISITOR).filter(|_| from_peer);
        if let Some(visitor) = &visitor {
            request.extensions_mut().insert(ConnectInfo(visitor.to_str()?.parse::<SocketAddr>()?));
        } else if sites::asked_for(&self.settings, request.headers()).is_none() {
            match request.uri().path() {
                "/healthz" => return Ok("ok\n".into_response()),
                "/readyz" => return self.check().await.map(|()| "ok\n".into_response()),
                path if from_peer && path.starts_with(PATH) => return self.hosted.answer(request).await,
                _ => {}
            }
        }
        let (deadline, mut leads) = (Instant::now() + PATIENCE, self.leads.clone());
        let mut held = Held::new(request);
        loop {
            let (own, roll) = (leads.borrow_and_update().clone(), self.peers.roll());
            if let Some((routes, term)) = own {
                timeout_at(deadline, term.held()).await.ok().context("the database does not answer")?;
                return Ok(routes.oneshot(held.into_request()).await?);
            }
            let failure = match roll.leader().filter(|leader| leader.id != self.peers.me) {
                Some(_) if from_peer => anyhow::bail!("the lead has changed hands"),
                Some(leader) => match held.forward(&self.peers, leader, roll.lead.epoch).await? {
                    Ok(response) => return Ok(response),
                    Err(failure) => failure,
                },
                None => anyhow::anyhow!("no server leads; see their logs"),
            };
            if Instant::now() > deadline {
                return Err(failure);
            }
            _ = timeout(Duration::from_millis(200), leads.changed()).await;
        }
    }

    /// A leader that has fallen silent is about to be replaced, and requests wait for that.
    async fn check(&self) -> Result<()> {
        ensure!(self.contact.is_held(), "the database does not answer");
        let roll = self.peers.roll();
        let follows = roll.lead.server.is_some_and(|leader| leader != self.peers.me);
        ensure!(follows || self.leads.borrow().is_some(), "this server is about to lead");
        let Some(leader) = roll.leader().filter(|_| follows) else { return Ok(()) };
        let ask = self.peers.request(leader, Method::GET, "/healthz").timeout(Duration::from_secs(1));
        let Err(error) = ask.send().await.and_then(reqwest::Response::error_for_status) else { return Ok(()) };
        let (mut rolls, seen) = (self.peers.rolls.clone(), &roll.lead);
        let beats = rolls.wait_for(|now| now.lead.epoch == seen.epoch && now.lead.beat > seen.beat + 1);
        ensure!(
            timeout(Duration::from_secs(2), beats).await.is_err(),
            "cannot reach the leader at {}: {}",
            leader.url,
            error.without_url()
        );
        Ok(())
    }
}
