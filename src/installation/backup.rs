//! Backups, and the move to PostgreSQL. A backup is a tar archive of a SQLite database and of the
//! runs' and builds' files, whichever database it came from or goes to.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::folder::{ADMIN_TOKEN, SQLITE};
use super::{Alone, Folder, seat};
use crate::moment::Moment;
use crate::settings::Settings;
use crate::store::{Postgres, Store, copy_sqlite};

const KEPT: [&str; 3] = [ADMIN_TOKEN, "runs", "builds"];
/// The last entry, because tar takes an archive that is cut between two for a whole one.
const END: &str = "end";

fn files_below(path: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in ignore::WalkBuilder::new(path).standard_filters(false).build() {
        match entry {
            Ok(entry) if entry.file_type().is_some_and(|kind| kind.is_file()) => files.push(entry.into_path()),
            // Retention goes on meanwhile.
            Err(error) if error.io_error().is_none_or(|error| error.kind() != io::ErrorKind::NotFound) => Err(error)?,
            _ => {}
        }
    }
    Ok(files)
}

fn append(archive: &mut tar::Builder<impl io::Write>, name: &Path, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_mtime(Moment::now().micros() as u64 / 1_000_000);
    // A live log may grow or shrink while it is read.
    archive.append_data(&mut header, name, content.chain(io::repeat(0)).take(size))
}

/// Works beside running servers.
pub async fn back_up(settings: &Settings, to: &Path) -> Result<()> {
    ensure!(!to.exists(), "it exists already; name a new file");
    let whole = std::path::absolute(to)?;
    let folder =
        whole.parent().filter(|folder| folder.is_dir()).context("its folder does not exist; make that first")?;
    let scratch = tempfile::tempdir_in(folder)?;
    let (database, own) = (scratch.path().join(SQLITE), settings.data.join(SQLITE));
    match settings.postgres()?.filter(|_| !own.exists()) {
        Some(postgres) => postgres.copy_to(&database).await?,
        None => {
            ensure!(own.exists(), "there is no {}; has a server run with these settings?", own.display());
            copy_sqlite(&own, &database).await?
        }
    }
    // A temporary file has mode 0600.
    let mut archive = tar::Builder::new(BufWriter::new(tempfile::NamedTempFile::new_in(&scratch)?));
    append(&mut archive, SQLITE.as_ref(), database.metadata()?.len(), File::open(&database)?)?;
    for kept in KEPT {
        for path in files_below(&settings.data.join(kept))? {
            match File::open(&path) {
                Ok(file) => append(&mut archive, path.strip_prefix(&settings.data)?, file.metadata()?.len(), file)?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
            }
        }
    }
    append(&mut archive, END.as_ref(), 0, io::empty())?;
    let file = archive.into_inner()?.into_inner()?;
    file.as_file().sync_all()?;
    Ok(file.persist_noclobber(to).map(drop)?)
}

async fn fill(database: Postgres, folder: Folder, settings: &Settings, from: &Store) -> Result<Alone> {
    let mut alone = Alone::on(database.clone(), folder).await?;
    if !alone.store.is_unused().await? {
        alone.close().await?;
        anyhow::bail!("the database {database} holds an installation already; name an empty one");
    }
    alone.store.fill_from(from).await?;
    if let Some(roster) = &mut alone.roster {
        seat::settle(roster, settings).await?;
    }
    Ok(alone)
}

/// Returns where the database is that it has replaced.
pub async fn restore(settings: &Settings, from: &Path, replace: bool) -> Result<Option<PathBuf>> {
    let ((archive, _), folder) =
        (niffler::get_reader(Box::new(BufReader::new(File::open(from)?)))?, Folder::lock(&settings.data)?);
    let (live, postgres) = (folder.sqlite(), settings.postgres()?);
    ensure!(
        replace || !live.exists(),
        "{} holds an installation already; --replace sets it aside, and goes ahead",
        live.display()
    );
    let scratch = tempfile::tempdir_in(&folder.path)?;
    let (unpacked, database) = (tar::Archive::new(archive).unpack(&scratch), scratch.path().join(SQLITE));
    ensure!(database.exists(), "`benchyard backup` did not write this file");
    unpacked.context("it is not a whole backup, or there is no room for it")?;
    ensure!(scratch.path().join(END).exists(), "it is not a whole backup: its end is missing");
    let store = Store::open(&database).await?;
    store.mark_restored().await?;
    let installation = store.installation().await?;
    let folder = match postgres.clone() {
        Some(postgres) => fill(postgres, folder, settings, &store).await?.close().await?,
        None => folder,
    };
    store.close().await;
    folder.bind(postgres.as_ref().map(|_| installation))?;

    for kept in KEPT {
        for file in files_below(&scratch.path().join(kept))? {
            let place = folder.path.join(file.strip_prefix(&scratch)?);
            fs::create_dir_all(place.parent().unwrap_or(&folder.path))?;
            // A log that was live at the backup is whole here.
            if kept == ADMIN_TOKEN || !place.exists() {
                fs::rename(file, place)?;
            }
        }
    }
    let aside =
        live.exists().then(|| folder.path.join(format!("{SQLITE}.before-{}", Moment::now().micros() / 1_000_000)));
    if let Some(aside) = &aside {
        rename_sqlite(&live, aside)?;
    }
    if postgres.is_none() {
        rename_sqlite(&database, &live)?;
    }
    rustix::fs::syncfs(File::open(&folder.path)?)?;
    Ok(aside)
}

/// With the journal that a killed server leaves beside it.
fn rename_sqlite(from: &Path, to: &Path) -> io::Result<()> {
    for ending in ["-shm", "-wal", ""] {
        let [from, to] = [from, to].map(|path| PathBuf::from(format!("{}{ending}", path.display())));
        if from.exists() {
            fs::rename(from, to)?;
        }
    }
    Ok(())
}

/// Keeps everything, running commands too. Returns where the former database is.
pub async fn move_to_postgres(settings: &Settings) -> Result<PathBuf> {
    let postgres = settings.postgres()?.context("name the new database first, as `database` in the settings")?;
    let folder = Folder::lock(&settings.data)?;
    let (live, moved) = (folder.sqlite(), folder.path.join(format!("{SQLITE}.moved")));
    ensure!(live.exists(), "there is no {} to move", live.display());
    let store = Store::open(&live).await?;
    let folder = fill(postgres, folder, settings, &store).await?.close().await?;
    folder.bind(Some(store.installation().await?))?;
    store.close().await;
    rename_sqlite(&live, &moved)?;
    Ok(moved)
}
