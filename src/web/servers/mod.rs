//! One of several servers on PostgreSQL. It follows until it can lead, and for the rest of the code
//! a takeover is a restart.

mod forward;
mod front;
mod hosted;
mod join;
mod list;

use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tracing::{info, warn};

use super::server::{Process, Providers};
use crate::peers::Peers;
use crate::pool::open_mirror;
use crate::provider::relay::{Relay, Remote};
use crate::store::{Postgres, Store, is_outage};
use crate::term::Term;
use front::Front;
use hosted::Hosted;
pub use list::ServerView;
pub(super) use list::routes;

/// Set once the server has started itself anew.
const REJOINING: &str = "BENCHYARD_REJOINING";

/// Keeps a copy of the lab that is no older than the leader's, so that a takeover needs no git host.
async fn follow_lab(process: &Process, peers: &Peers) -> Result<()> {
    let (mirror, mut rolls) = (open_mirror(&process.settings)?, peers.rolls.clone());
    let mut failure = None;
    loop {
        let (wanted, mirror) = (rolls.borrow().lead.lab_commit.clone(), mirror.clone());
        // Reading it fetches the repositories that its recipes come from.
        let fetched = tokio::task::spawn_blocking(move || mirror.catalog(&mirror.fetch()?).map(drop)).await?;
        match fetched.and(process.images.sweep().await) {
            Ok(()) => _ = rolls.wait_for(|roll| roll.lead.lab_commit != wanted).await?,
            Err(error) => {
                if failure.replace(error.to_string()) != Some(error.to_string()) {
                    warn!("{error:#}");
                }
                tokio::time::sleep(process.settings.lab.poll()).await;
            }
        }
    }
}

fn relayed(process: &Process, own: &Providers, reached: &[String], peers: &Arc<Peers>, term: &Term) -> Providers {
    let relay = |(name, provider): &(String, Arc<_>)| {
        let settings = &process.settings.providers[name];
        let remote = (settings.is_local() && !reached.contains(name)).then(|| Remote {
            name: name.clone(),
            host: settings.host.clone(),
            peers: peers.clone(),
        });
        (name.clone(), Arc::new(Relay::new(Arc::clone(provider), remote, term.clone())) as _)
    };
    own.iter().map(relay).collect()
}

pub(super) async fn serve(
    process: Process,
    database: Postgres,
    listener: TcpListener,
    told_to_stop: impl Future<Output = ()>,
) -> Result<()> {
    let (program, mut told_to_stop) = (std::env::current_exe()?, std::pin::pin!(told_to_stop));
    let is_new = std::env::var_os(REJOINING).is_none();
    let mut seat = loop {
        match join::join(&process, &database, is_new).await {
            Err(error) if is_outage(&error) && !is_new => warn!("{error:#}"),
            joined => break joined?,
        }
        if tokio::time::timeout(Duration::from_secs(1), &mut told_to_stop).await.is_ok() {
            return Ok(());
        }
    };
    let installation = seat.rolls().borrow().lead.installation;
    let first_try = seat.try_lead().await.unwrap_or_default();
    let (peers, own) = (Peers::new(process.folder.server, seat.rolls())?, process.providers(installation));
    let (reached, (publish, leads)) = (seat.providers().to_vec(), watch::channel(None));
    let front = Front {
        settings: process.settings.clone(),
        hosted: Hosted::new(own.iter().filter(|(name, _)| reached.contains(name)).cloned(), peers.clone()),
        peers: peers.clone(),
        contact: seat.contact.clone(),
        leads,
    };
    let http = process.listen(listener, front.into_router())?;

    let mut leading = None;
    let life = async {
        let follows = first_try.is_none();
        let term = match first_try {
            Some(term) => term,
            None => {
                info!("another server leads; this one passes requests on, and stands by");
                process.announce(installation);
                tokio::select! {
                    term = seat.await_lead() => term?,
                    Err(error) = follow_lab(&process, &peers) => return Err(error),
                }
            }
        };
        let lead = async {
            let (store, providers) =
                (Store::lead(&database, term.clone()).await?, relayed(&process, &own, &reached, &peers, &term));
            let now = leading.insert(process.lead(store.clone(), providers, Some(peers.clone())).await?);
            publish.send_replace(Some((now.routes.clone(), term.clone())));
            info!("this server leads");
            if !follows {
                process.announce(installation);
            }
            store.writer_hangs().await;
            anyhow::Ok("the database hung")
        };
        let ended = tokio::select! {
            why = seat.keep(&term) => why,
            why = lead => why,
        };
        match ended {
            Err(error) if is_outage(&error) => {
                warn!("{error:#}");
                // The trouble may be this server's own, so another gets the first try.
                seat.leave().await;
                tokio::time::sleep(Duration::from_secs(2)).await;
                Ok("this server cannot lead now")
            }
            ended => ended,
        }
    };
    let ended = tokio::select! {
        () = told_to_stop => process.stop(leading, http).await,
        ended = life => match ended {
            Ok(why) => start_anew(&process, why, &program).await,
            Err(error) => Err(error),
        },
    };
    seat.leave().await;
    ended
}

/// Nothing that a former leader had begun may go on, and only a new process image makes sure of that.
async fn start_anew(process: &Process, why: &str, program: &std::path::Path) -> Result<()> {
    warn!("{why}; starting anew");
    process.stopping.cancel();
    // Its relays end with their tasks, and nobody would collect them afterwards.
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(1) {
        match rustix::process::wait(rustix::process::WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => tokio::time::sleep(Duration::from_millis(20)).await,
            Err(_) => break,
        }
    }
    let error = std::process::Command::new(program).args(std::env::args_os().skip(1)).env(REJOINING, "1").exec();
    Err(error).with_context(|| format!("cannot start {} anew", program.display()))
}
