//! Joining the other servers. One that could not take over is refused now, and not when it is needed.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result, ensure};

use crate::installation::Seat;
use crate::pool::open_mirror;
use crate::settings::Settings;
use crate::storage::Storage;
use crate::store::{Postgres, Roll, Roster, Server, is_outage};
use crate::term::Term;
use crate::web::server::Process;

/// Where it listens. Of all addresses, that by which it reaches the database.
fn own_address(listening: SocketAddr, database: &Postgres) -> SocketAddr {
    let route = || {
        let database = (database.0.host_str()?.trim_matches(['[', ']']), 5432).to_socket_addrs().ok()?;
        let socket = UdpSocket::bind((listening.ip(), 0)).ok()?;
        // This sends nothing.
        socket.connect(&database.collect::<Vec<_>>()[..]).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical())
    };
    match listening.ip().is_unspecified() {
        true => (route().unwrap_or(Ipv4Addr::LOCALHOST.into()), listening.port()).into(),
        false => listening,
    }
}

async fn check_agreement(settings: &Settings, me: &Server, roll: &Roll) -> Result<()> {
    let Some(leader) = roll.leader().filter(|leader| leader.id != me.id) else { return Ok(()) };
    let check = async {
        let storage = settings.storage.as_ref().filter(|_| leader.stores);
        let storage =
            storage.context("several servers need `storage` in their settings, or a takeover would lose runs' logs")?;
        if roll.lead.stored {
            let installation = roll.lead.installation;
            match Storage::open(storage, installation, Term::endless())?.check_mark(installation).await {
                Err(error) if is_outage(&error) => {}
                checked => checked?,
            }
        }
        if let Some(missing) = leader.knows.iter().find(|name| !me.knows.contains(name)) {
            anyhow::bail!("it has the provider `{missing}`; give all servers the same `providers`");
        }
        let Some(commit) = roll.lead.lab_commit.clone() else { return Ok(()) };
        let mirror = open_mirror(settings)?;
        tokio::task::spawn_blocking(move || {
            if !mirror.has(&commit) {
                mirror.fetch()?;
            }
            ensure!(
                mirror.has(&commit),
                "its lab is at commit {commit:.12}, which this one's lacks; give all servers the same `lab`"
            );
            Ok(())
        })
        .await?
    };
    check.await.with_context(|| format!("cannot join the server at {}", leader.url))
}

/// One that has only started itself anew has been checked before.
pub async fn join(process: &Process, database: &Postgres, is_new: bool) -> Result<Seat> {
    let (settings, tls) = (&process.settings, process.tls.clone());
    let mut roster = Roster::open(database.clone()).await?;
    let me = Server {
        id: process.folder.server,
        host: settings.host(),
        url: settings.server.url.clone().unwrap_or_else(|| process.url_of(own_address(process.address, database))),
        certificate: None,
        providers: Vec::new(),
        knows: settings.providers.keys().cloned().collect(),
        stores: settings.storage.is_some(),
        version: env!("CARGO_PKG_VERSION").into(),
    };
    let roll = roster.look().await?;
    if is_new {
        check_agreement(settings, &me, &roll).await?;
    }
    process.folder.check_bond(roll.lead.installation)?;
    let certificate = move || Some(tls.as_ref()?.current().cert.first()?.to_vec());
    Seat::take(roster, roll, settings, me, Box::new(certificate)).await
}
