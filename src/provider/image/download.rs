//! Fetches a ready-made image over HTTP.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::HumanBytes;
use reqwest::StatusCode;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use crate::progress::Progress;
use crate::settings;

/// Returns the digest of what was written.
pub async fn download(settings: &settings::Images, url: &str, to: &Path, progress: &Progress) -> Result<String> {
    progress.begin(format_args!("downloading {url}"));
    let fetch = async {
        let mut response = request(settings, url.parse()?)?.send().await?.error_for_status()?;
        let of = response.content_length().map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
        let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(to).await?);
        let (mut hash, mut received) = (Sha256::new(), 0);
        while let Some(chunk) = response.chunk().await? {
            hash.update(&chunk);
            file.write_all(&chunk).await?;
            received += chunk.len() as u64;
            progress.doing(format_args!("downloading {url}: {}{of}", HumanBytes(received)));
        }
        file.flush().await?;
        anyhow::Ok(hex::encode(hash.finalize()))
    };
    fetch.await.map_err(|error| {
        let cause = error.root_cause().to_string();
        let mend = match error.downcast_ref().and_then(reqwest::Error::status) {
            Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => "; check the host's entry in `images.logins`",
            _ if cause.contains("certificate") => "; `images.ca` in the settings adds a CA",
            _ => "",
        };
        anyhow!("cannot download {url}: {}{mend}", cause.split(" for url (").next().unwrap_or_default())
    })
}

fn request(settings: &settings::Images, url: reqwest::Url) -> Result<reqwest::RequestBuilder> {
    let client = settings::http_client(settings.ca.as_deref(), settings.proxy.as_deref())
        .context("cannot use the settings under `images`")?
        .connect_timeout(Duration::from_secs(20))
        .read_timeout(Duration::from_secs(60));
    let names = [url.authority(), url.host_str().unwrap_or_default()];
    let login = names.into_iter().find_map(|name| settings.logins.get(name));
    let request = client.build()?.get(url);
    Ok(match login {
        Some(login) => request.basic_auth(&login.username, Some(login.password.reveal()?)),
        None => request,
    })
}
