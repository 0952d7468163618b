//! Starting and stopping the server.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::access::FIRST_TOKEN;
use super::{App, router};
use crate::job::Runs;
use crate::moment::Moment;
use crate::pool::Pool;
use crate::settings::Settings;
use crate::store::{Priority, Store, Token};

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
    let name = FIRST_TOKEN.to_owned();
    store.revoke_token(&name).await?;
    let token = Token { user: name.clone(), name, admin: true, priority: Priority::Normal, created_at: Moment::now() };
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

    let data = Data::open(&settings.data).await?;
    let listener = tokio::net::TcpListener::bind(settings.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}; change `listen` in the settings", settings.listen))?;
    ensure_admin_token(&data.store, &settings.data).await?;
    let stopping = CancellationToken::new();
    let pool = Pool::open(Arc::new(settings), data.store.clone(), stopping.clone()).await?;
    let runs = Runs::open(pool.clone()).await?;

    let address = listener.local_addr()?;
    info!(installation = %data.store.installation().await?, "listening on http://{address}");
    if !address.ip().is_loopback() {
        warn!("tokens cross the network in the clear unless a proxy in front of this server adds TLS");
    }
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    let http = axum::serve(listener, router(App { pool: pool.clone(), runs }))
        .with_graceful_shutdown(stopping.clone().cancelled_owned());
    let (http, pools) = (tokio::spawn(http.into_future()), tokio::spawn(pool.run()));
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; benches and their commands keep running (`benchyard purge` removes them)");
    stopping.cancel();
    pools.await?;
    _ = tokio::time::timeout(DRAIN, async { tokio::join!(http, data.store.close()) }).await;
    Ok(())
}
