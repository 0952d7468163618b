//! Starting and stopping the server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::accounts::link_to;
use super::tls::Renewing;
use super::{App, listen, router, servers};
use crate::ids::InstallationId;
use crate::installation::Folder;
use crate::job::Runs;
use crate::peers::Peers;
use crate::people::People;
use crate::pool::Pool;
use crate::provider::{self, Images, Provider};
use crate::settings::Settings;
use crate::store::Store;

/// How long open requests may take to finish at shutdown. Clients attach again afterwards.
const DRAIN: Duration = Duration::from_secs(2);

pub(super) type Providers = Vec<(String, Arc<dyn Provider>)>;

/// What a server has, whether it leads or not.
pub(super) struct Process {
    pub settings: Arc<Settings>,
    pub folder: Folder,
    pub images: Arc<Images>,
    pub address: SocketAddr,
    pub tls: Option<Arc<Renewing>>,
    pub stopping: CancellationToken,
}

/// The pools and runs, which one server at a time works on.
pub(super) struct Leading {
    pub routes: Router,
    app: App,
    pools: JoinHandle<()>,
}

impl Process {
    pub fn url_of(&self, address: SocketAddr) -> String {
        format!("http{}://{address}", if self.tls.is_some() { "s" } else { "" })
    }

    pub fn providers(&self, installation: InstallationId) -> Providers {
        provider::open_all(&self.settings, installation, &self.settings.data.join("providers"), &self.images)
    }

    pub async fn lead(&self, store: Store, providers: Providers, peers: Option<Arc<Peers>>) -> Result<Leading> {
        let (settings, stopping) = (self.settings.clone(), self.stopping.clone());
        self.folder.ensure_admin_token(&store, peers.is_some()).await?;
        let pool = Pool::open(settings.clone(), store.clone(), stopping, self.images.clone(), providers).await?;
        let runs = Runs::open(pool.clone()).await?;
        let people = Arc::new(People::new(store, settings));
        pool.spawn({
            let people = people.clone();
            async move { people.write_audit_for_ever().await }
        });
        if let Some(secret) = people.welcome().await? {
            info!("sign in once at {}", link_to(&pool.settings, &self.url_of(self.address).parse()?, &secret));
        }
        let app = App { pool: pool.clone(), runs, people, peers };
        Ok(Leading { routes: router(app.clone()), app, pools: tokio::spawn(pool.run()) })
    }

    pub fn listen(&self, listener: TcpListener, routes: Router) -> Result<JoinHandle<()>> {
        // Builds each route's service now, and not for each request.
        let (routes, stopping) = (routes.with_state(()), self.stopping.clone());
        Ok(match self.tls.clone() {
            Some(tls) => {
                let listener = tls_listener::TlsListener::new(tls.acceptor()?, listener)
                    .tap_io(|stream| _ = stream.get_ref().0.set_nodelay(true));
                tokio::spawn(listen::serve(listener, routes, stopping))
            }
            None => {
                tokio::spawn(listen::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), routes, stopping))
            }
        })
    }

    pub fn announce(&self, installation: InstallationId) {
        info!(%installation, "listening on {}", self.url_of(self.address));
        if !self.address.ip().is_loopback() && self.tls.is_none() {
            warn!("passwords and tokens cross the network in the clear, unless a proxy in front or `web.tls` adds TLS");
        }
    }

    pub async fn stop(&self, leading: Option<Leading>, http: JoinHandle<()>) -> Result<()> {
        info!("stopping; benches and their commands keep running (`benchyard purge` removes them)");
        self.stopping.cancel();
        _ = tokio::time::timeout(DRAIN, http).await;
        let Some(Leading { app, pools, .. }) = leading else { return Ok(()) };
        pools.await?;
        app.people.write_audit().await?;
        _ = tokio::time::timeout(DRAIN, app.pool.store.close()).await;
        Ok(())
    }
}

pub async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let told_to_stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    // Each bench holds a few descriptors, and the usual soft limit is 1,024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )?;

    let tls = settings.web.tls.as_ref().map(Renewing::read).transpose()?;
    let folder = Folder::lock(&settings.data)?;
    let database = folder.database(&settings)?;
    let listener = TcpListener::bind(settings.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}; change `listen` in the settings", settings.listen))?;
    let process = Process {
        images: Images::new(&settings),
        settings: settings.into(),
        folder,
        address: listener.local_addr()?,
        tls,
        stopping: CancellationToken::new(),
    };
    if let Some(database) = database {
        return servers::serve(process, database, listener, told_to_stop).await;
    }
    let store = Store::open(&process.folder.sqlite()).await?;
    let installation = store.installation().await?;
    let leading = process.lead(store, process.providers(installation), None).await?;
    let http = process.listen(listener, leading.routes.clone())?;
    process.announce(installation);
    told_to_stop.await;
    process.stop(Some(leading), http).await
}
