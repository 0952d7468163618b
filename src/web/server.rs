//! Starting and stopping the server.

use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::accounts::link_to;
use super::{App, router, tls};
use crate::job::Runs;
use crate::moment::Moment;
use crate::people::{FIRST_ADMIN, People};
use crate::pool::Pool;
use crate::provider::{self, Images};
use crate::settings::Settings;
use crate::store::{Access, Store, Token};

/// How long open requests may take to finish at shutdown. Clients attach again afterwards.
const DRAIN: Duration = Duration::from_secs(2);

const DATABASE: &str = "benchyard.db";

/// The data folder, held by this process alone.
pub struct Data {
    pub store: Store,
    _lock: File,
}

impl Data {
    pub async fn open(folder: &Path) -> Result<Data> {
        let open = || {
            fs::create_dir_all(folder)?;
            // The server closes the folder to others and sweeps in it, so it must be its own.
            let foreign = fs::read_dir(folder)?.flatten().any(|entry| entry.file_name() != "lost+found");
            ensure!(
                !foreign || folder.join("lock").exists() || folder.join(DATABASE).exists(),
                "it holds other files; name a new or empty one"
            );
            // It holds tokens, logs and snapshots' memory.
            fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
            Ok(File::create(folder.join("lock"))?)
        };
        let lock = open().with_context(|| format!("cannot use the data folder {}", folder.display()))?;
        lock.try_lock()
            .ok()
            .with_context(|| format!("a server is running on the data folder {}; stop it first", folder.display()))?;
        Ok(Data { store: Store::open(&folder.join(DATABASE)).await?, _lock: lock })
    }
}

/// Writes a new admin token unless the file holds the valid one, so deleting the file rotates it.
async fn ensure_admin_token(store: &Store, data: &Path) -> Result<()> {
    let path = data.join("admin.token");
    if let Ok(token) = fs::read_to_string(&path)
        && store.token(token.trim()).await?.is_some()
    {
        return Ok(());
    }
    let name = FIRST_ADMIN.to_owned();
    store.revoke_token(&name).await?;
    let token =
        Token { user: name.clone(), name, access: Access::Admin, created_at: Moment::now(), ..Token::default() };
    let token = store.add_token(&token).await?.context("another server has just written the admin token")?;
    // A temporary file has mode 0600.
    let mut file = tempfile::NamedTempFile::new_in(data)?;
    writeln!(file, "{token}")?;
    file.persist(&path)?.sync_all()?;
    info!("wrote a new admin token to {}", path.display());
    Ok(())
}

pub async fn serve(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Each bench holds a few descriptors, and the usual soft limit is 1,024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )?;

    let tls = settings.web.tls.as_ref().map(tls::acceptor).transpose()?;
    let data = Data::open(&settings.data).await?;
    let listener = tokio::net::TcpListener::bind(settings.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}; change `listen` in the settings", settings.listen))?;
    ensure_admin_token(&data.store, &settings.data).await?;
    let stopping = CancellationToken::new();
    let images = Images::new(&settings);
    let providers =
        provider::open_all(&settings, data.store.installation().await?, &settings.data.join("providers"), &images);
    let pool = Pool::open(Arc::new(settings), data.store.clone(), stopping.clone(), images, providers).await?;
    let runs = Runs::open(pool.clone()).await?;

    let people = Arc::new(People::new(data.store.clone(), pool.settings.clone()));
    pool.spawn({
        let people = people.clone();
        async move { people.write_audit_for_ever().await }
    });

    let address = listener.local_addr()?;
    let origin = format!("http{}://{address}", if tls.is_some() { "s" } else { "" });
    if let Some(secret) = people.welcome().await? {
        info!("sign in once at {}", link_to(&pool.settings, &origin.parse()?, &secret));
    }
    info!(installation = %data.store.installation().await?, "listening on {origin}");
    if !address.ip().is_loopback() && tls.is_none() {
        warn!("passwords and tokens cross the network in the clear, unless a proxy in front or `web.tls` adds TLS");
    }
    let routes = router(App { pool: pool.clone(), runs, people: people.clone() })
        .into_make_service_with_connect_info::<SocketAddr>();
    let stopped = stopping.clone().cancelled_owned();
    let http = match tls {
        Some(tls) => {
            let listener =
                tls_listener::TlsListener::new(tls, listener).tap_io(|stream| _ = stream.get_ref().0.set_nodelay(true));
            tokio::spawn(axum::serve(listener, routes).with_graceful_shutdown(stopped).into_future())
        }
        None => {
            let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
            tokio::spawn(axum::serve(listener, routes).with_graceful_shutdown(stopped).into_future())
        }
    };
    let pools = tokio::spawn(pool.run());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; benches and their commands keep running (`benchyard purge` removes them)");
    stopping.cancel();
    pools.await?;
    _ = tokio::time::timeout(DRAIN, http).await;
    people.write_audit().await?;
    _ = tokio::time::timeout(DRAIN, data.store.close()).await;
    Ok(())
}
