//! `cp`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use benchyard_agent::{files, frame};
use parking_lot::Mutex;
use reqwest::Method;
use tokio_util::io::SyncIoBridge;

use super::client::{Client, body_reader};
use crate::web::files::Place;

#[derive(clap::Args)]
#[command(after_help = "One side is BENCH:PATH; a relative PATH starts at /work. Trees are copied as by `cp -r`.")]
pub struct Copy {
    from: String,
    to: String,
}

/// Makes a request body for each attempt. Once writing has failed here, rather than on the way,
/// it returns that failure instead: trying again would not help.
pub fn archive_body(
    write: impl Fn(&mut dyn Write) -> io::Result<()> + Send + Sync + 'static,
) -> impl Fn() -> Result<reqwest::Body> {
    let (write, failure) = (Arc::new(write), Arc::new(Mutex::new(None::<String>)));
    move || {
        if let Some(failure) = failure.lock().take() {
            bail!(failure);
        }
        let (write, failure) = (write.clone(), failure.clone());
        let note = move |error: &io::Error| {
            *failure.lock() = (error.kind() != io::ErrorKind::BrokenPipe).then(|| error.to_string())
        };
        Ok(reqwest::Body::wrap_stream(frame::produced_by(move |to| write(to).inspect_err(note))))
    }
}

/// As for scp: a colon before any slash.
fn on_bench(side: &str) -> Option<(&str, String)> {
    let (bench, path) = side.split_once(':').filter(|(bench, _)| !bench.is_empty() && !bench.contains('/'))?;
    Some((bench, if path.is_empty() { "." } else { path }.into()))
}

impl Copy {
    pub async fn execute(self, client: &Client) -> Result<()> {
        match (on_bench(&self.from), on_bench(&self.to)) {
            (None, Some((bench, path))) => {
                let from = PathBuf::from(&self.from);
                from.metadata().with_context(|| format!("cannot read {}", from.display()))?;
                let place = Place { path, single: Some(files::packed_name(&from).into()) };
                let body = archive_body(move |to| files::pack(&from, to));
                let sent = client
                    .once(client.request(Method::PUT, &["benches", bench, "files"]).query(&place).body(body()?))
                    .await;
                sent.map(drop).map_err(|error| body().err().unwrap_or(error))
            }
            (Some((bench, path)), None) => {
                let name = files::packed_name(path.as_ref()).to_owned();
                let response = client
                    .once(
                        client.request(Method::GET, &["benches", bench, "files"]).query(&Place { path, single: None }),
                    )
                    .await?;
                let (archive, to) = (SyncIoBridge::new(body_reader(response)), PathBuf::from(&self.to));
                Ok(tokio::task::spawn_blocking(move || files::unpack(archive, &to, Some(&name))).await??)
            }
            _ => bail!("exactly one side must be BENCH:PATH; write a local name that holds a colon as ./NAME"),
        }
    }
}
