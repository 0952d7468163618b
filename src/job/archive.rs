//! All that a run has left, as one download.

use std::io::{self, Seek, Write};

use anyhow::Result;
use benchyard_agent::frame::produced_by;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::Runs;
use crate::ids::RunId;
use crate::store::Blob;

impl Runs {
    /// A gzipped tar of the log so far, and once the run is over of its report and files. `about`
    /// describes the run. What has expired is named in `missing.txt`.
    pub async fn archive(&self, id: RunId, about: Vec<u8>) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
        let (run, mut small, mut missing) = (self.get(id).await?, vec![("run.json", about)], String::new());
        let mut has = |expired: Result<()>| expired.map_err(|why| missing += &format!("{why:#}\n")).is_ok();
        // An entry starts with its size.
        let (mut log, mut folders) = (tempfile::tempfile_in(&self.pool.settings.data)?, Vec::new());
        if has(self.still_has(id, Blob::Log).await) {
            let mut text = std::pin::pin!(self.log_text(id, false).await?);
            while let Some(piece) = text.try_next().await? {
                log.write_all(&piece)?;
            }
        }
        if run.state.is_final() {
            small.push(("junit.xml", self.junit(id).await?));
            for part in if has(self.still_has(id, Blob::Files).await) { self.parts(id).await? } else { Vec::new() } {
                folders.push(self.folders.readable_files(part).await?);
            }
        }
        small.extend((!missing.is_empty()).then(|| ("missing.txt", missing.into_bytes())));
        Ok(produced_by(move |to| {
            let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(to, flate2::Compression::fast()));
            let mut add = |name: &str, size: u64, content: &mut dyn io::Read| {
                let mut header = tar::Header::new_gnu();
                header.set_size(size);
                header.set_mode(0o644);
                header.set_mtime(run.finished_at.unwrap_or(run.created_at).since(Default::default()).as_secs());
                archive.append_data(&mut header, format!("{id}/{name}"), content)
            };
            for (name, content) in small {
                add(name, content.len() as u64, &mut &content[..])?;
            }
            let size = log.stream_position()?;
            log.rewind()?;
            add("log.txt", size, &mut log)?;
            for folder in folders.iter().filter(|folder| folder.path.exists()) {
                archive.append_dir_all(format!("{id}/files"), &folder.path)?;
            }
            archive.into_inner()?.finish().map(drop)
        }))
    }
}
