//! Serves this host's local providers to the leader.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use tokio::sync::OnceCell;

use crate::guest::Channel;
use crate::peers::Peers;
use crate::progress::Progress;
use crate::provider::Provider;
use crate::provider::relay::{Call, EPOCH, Line, PATH};

pub struct Hosted {
    /// Each with whether it has been inspected, which the leader can't know after our restart.
    providers: HashMap<String, (Arc<dyn Provider>, OnceCell<()>)>,
    peers: Arc<Peers>,
    /// The latest that a leader has shown.
    epoch: AtomicU64,
}

impl Hosted {
    pub fn new(providers: impl Iterator<Item = (String, Arc<dyn Provider>)>, peers: Arc<Peers>) -> Hosted {
        let providers = providers.map(|(name, provider)| (name, (provider, OnceCell::new()))).collect();
        Hosted { providers, peers, epoch: 0.into() }
    }

    pub async fn answer(&self, request: Request) -> Result<Response> {
        let epoch: u64 = request.headers().get(EPOCH).context("the request has no epoch")?.to_str()?.parse()?;
        let latest = self.epoch.fetch_max(epoch, Ordering::Relaxed).max(self.peers.roll().lead.epoch);
        ensure!(epoch >= latest, "another server has taken over");
        let mut path = request.uri().path()[PATH.len()..].split('/');
        let (provider, inspected) =
            path.next().and_then(|name| self.providers.get(name)).context("it is not this server's")?;
        inspected.get_or_try_init(async || provider.inspect().await.map(drop)).await?;
        match path.next() {
            Some(bench) => Ok(self.join(provider.connect(bench.parse()?).await?, request, epoch)),
            None => {
                let call = serde_json::from_slice(&axum::body::to_bytes(request.into_body(), 1 << 20).await?)?;
                Ok(perform(provider.clone(), call))
            }
        }
    }

    fn join(&self, Channel { mut from, mut to }: Channel, request: Request, epoch: u64) -> Response {
        let over = self.peers.end_of(epoch);
        tokio::spawn(async move {
            let Ok(leader) = hyper::upgrade::on(request).await else { return };
            let (mut asked, mut answers) = tokio::io::split(TokioIo::new(leader));
            tokio::select! {
                _ = tokio::io::copy(&mut asked, &mut to) => {}
                _ = tokio::io::copy(&mut from, &mut answers) => {}
                () = over => {}
            }
        });
        (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, "agent")]).into_response()
    }
}

fn perform(provider: Arc<dyn Provider>, call: Call) -> Response {
    let progress = Progress::default();
    let told = progress.clone();
    // A task of its own: a call that is cut off halfway could leave anything behind.
    let work = tokio::spawn(async move { call.perform(&*provider, &told).await });
    let lines = futures_util::stream::try_unfold(Some(work), move |work| {
        let progress = progress.clone();
        async move {
            let Some(mut work) = work else { return anyhow::Ok(None) };
            let (line, rest) = match tokio::time::timeout(Duration::from_secs(1), &mut work).await {
                Ok(done) => (Line::Done(done?.map_err(|error| format!("{error:#}"))), None),
                Err(_) => (Line::Doing(progress.now()), Some(work)),
            };
            Ok(Some((serde_json::to_string(&line)? + "\n", rest)))
        }
    });
    Body::from_stream(lines).into_response()
}
