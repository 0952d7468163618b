//! The data folder, held by one process at a time.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::info;

use crate::ids::{InstallationId, ServerId};
use crate::moment::Moment;
use crate::people::FIRST_ADMIN;
use crate::provider::remove_file;
use crate::settings::Settings;
use crate::store::{Access, Postgres, Store, Token};

pub(super) const SQLITE: &str = "benchyard.db";
/// With PostgreSQL: the id of the installation that the folder belongs to.
const BOUND: &str = "installation";
pub(super) const ADMIN_TOKEN: &str = "admin.token";

pub struct Folder {
    pub path: PathBuf,
    /// The same for each server that holds this folder, so it knows that the one before it is dead.
    pub server: ServerId,
    _lock: File,
}

fn bound_to(file: &Path) -> Option<InstallationId> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Folder> {
        let open = || {
            fs::create_dir_all(path)?;
            // The server closes the folder to others and sweeps in it, so it must be its own.
            let foreign = fs::read_dir(path)?.flatten().any(|entry| entry.file_name() != "lost+found");
            ensure!(
                !foreign || path.join("lock").exists() || path.join(SQLITE).exists(),
                "it holds other files; name a new or empty one"
            );
            // It holds tokens, logs and snapshots' memory.
            fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
            Ok(File::create(path.join("lock"))?)
        };
        let lock = open().with_context(|| format!("cannot use the data folder {}", path.display()))?;
        lock.try_lock()
            .ok()
            .with_context(|| format!("a server is running on the data folder {}; stop it first", path.display()))?;
        // What the lock excludes: another holder of this file under this running kernel.
        let (boot, file) = (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, rustix::fs::fstat(&lock)?);
        let server = ServerId::derived(&[&boot, &file.st_dev.to_string(), &file.st_ino.to_string()]);
        Ok(Folder { path: path.into(), server, _lock: lock })
    }

    /// Whether a server keeps its data here, on either database.
    pub fn is_at(path: &Path) -> bool {
        let is_bound = || path.join("lock").exists() && bound_to(&path.join(BOUND)).is_some();
        path.join(SQLITE).exists() && path.join(ADMIN_TOKEN).exists() || is_bound()
    }

    pub fn sqlite(&self) -> PathBuf {
        self.path.join(SQLITE)
    }

    /// `None` stands for SQLite. Starting afresh on the wrong one would leak every machine.
    pub fn database(&self, settings: &Settings) -> Result<Option<Postgres>> {
        let (database, here) = (settings.postgres()?, self.sqlite().exists());
        ensure!(
            database.is_none() || !here,
            "the settings name a `database`, but this installation is in {}; `benchyard move-to-postgres` moves it",
            self.sqlite().display()
        );
        ensure!(
            database.is_some() || !self.path.join(BOUND).exists(),
            "this installation is in PostgreSQL; set `database` again, or restore a backup"
        );
        Ok(database)
    }

    pub(super) fn bind(&self, installation: Option<InstallationId>) -> std::io::Result<()> {
        let file = self.path.join(BOUND);
        installation.map_or_else(|| remove_file(&file), |id| fs::write(&file, format!("{id}\n")))
    }

    /// Refuses a database that holds another installation than it did.
    pub fn check_bond(&self, found: InstallationId) -> Result<()> {
        let file = self.path.join(BOUND);
        let Some(own) = bound_to(&file) else {
            return Ok(self.bind(Some(found))?);
        };
        ensure!(
            own == found,
            "the database does not hold installation {own}, which this data folder belongs to; correct `database`, or restore a backup. To start afresh, delete {}",
            file.display()
        );
        Ok(())
    }

    /// Writes a new admin token unless the file holds the valid one, so deleting the file rotates it.
    /// Of several servers only one has the file, so there it takes an empty one.
    pub async fn ensure_admin_token(&self, store: &Store, shared: bool) -> Result<()> {
        let path = self.path.join(ADMIN_TOKEN);
        let (written, name) = (fs::read_to_string(&path).ok(), FIRST_ADMIN.to_owned());
        let valid = match written.as_deref().map(str::trim) {
            Some("") => false,
            _ if shared => !store.is_unused().await?,
            Some(token) => store.token(token).await?.is_some(),
            None => false,
        };
        if valid {
            return Ok(());
        }
        store.revoke_token(&name).await?;
        let token =
            Token { user: name.clone(), name, access: Access::Admin, created_at: Moment::now(), ..Token::default() };
        let token = store.add_token(&token).await?.context("another server has just written the admin token")?;
        // A temporary file has mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        writeln!(file, "{token}")?;
        file.persist(&path)?.sync_all()?;
        info!("wrote a new admin token to {}", path.display());
        Ok(())
    }
}
