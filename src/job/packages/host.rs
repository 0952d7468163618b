//! Fetches a repository's files, and none from outside it.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Client, StatusCode, Url, header};
use tempfile::{NamedTempFile, TempPath};

use super::limits::TOP_FILE;
use super::listed::{Hasher, Listed, brief};
use crate::job::{for_good, inside};
use crate::pool::Refusal;
use crate::settings::{RepositoryAccess, http_client};
use crate::units::ByteSize;

/// For one file, so that a host that trickles holds up nothing for good.
const PATIENCE: Duration = Duration::from_secs(1800);
pub const MID_PUBLISH: &str = "the repository may be in the middle of publishing";

pub struct Host {
    client: Client,
    base: Url,
    pub access: RepositoryAccess,
}

impl Host {
    pub fn new(base: Url, access: RepositoryAccess) -> Result<Host> {
        let client = http_client(access.ca.as_deref(), access.proxy.as_deref())
            .context("cannot use the entry under `repositories`")?
            .user_agent(concat!("benchyard/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(20))
            .read_timeout(Duration::from_secs(60))
            .timeout(PATIENCE);
        Ok(Host { client: client.build()?, base, access })
    }

    pub fn url(&self, path: &str) -> Result<Url> {
        let below = inside(path).filter(|_| !path.contains("://"));
        let below =
            below.with_context(|| format!("{:?} is not below {}, so it is not fetched", brief(path), self.base))?;
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(below.iter().map(|segment| segment.to_string_lossy()));
        }
        // S3 reads a plus as a space, so apt escapes it too.
        url.set_path(&url.path().replace('+', "%2B"));
        Ok(url)
    }

    /// False if the file is not there.
    async fn get(&self, path: &str, limit: ByteSize, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        let url = self.url(path)?;
        let fetch = async {
            // A cache on the way must not pair an old file with a new one.
            let mut request = self.client.get(url.clone()).header(header::CACHE_CONTROL, "max-age=0");
            if let Some(username) = &self.access.username {
                let password =
                    self.access.password.as_ref().map(|password| password.reveal()).transpose().map_err(for_good)?;
                request = request.basic_auth(username, password);
            }
            if let Some(token) = &self.access.token {
                request = request.bearer_auth(token.reveal().map_err(for_good)?);
            }
            let mut response = request.send().await.map_err(plainly)?;
            match response.status() {
                StatusCode::OK => {}
                StatusCode::NOT_FOUND | StatusCode::GONE => return Ok(false),
                // S3's answer for a missing file, unless the bucket may be listed.
                StatusCode::FORBIDDEN if response.headers().contains_key("x-amz-request-id") => return Ok(false),
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                    let mend = "check its login under `repositories` in the server's settings";
                    bail!(Refusal::Forbidden(format!("the host answered {status}; {mend}")))
                }
                status => bail!("the host answered {status}"),
            }
            let (declared, mut received) = (response.content_length().unwrap_or(0), 0);
            while let Some(chunk) = response.chunk().await.map_err(plainly)? {
                received += chunk.len() as u64;
                ensure!(received.max(declared) <= limit.0, "it is over the limit of {limit}");
                each(&chunk)?;
            }
            Ok(true)
        };
        fetch.await.with_context(|| format!("cannot fetch {url}"))
    }

    pub async fn top_file(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        Ok(self.get(path, TOP_FILE, |chunk| Ok(bytes.write_all(chunk)?)).await?.then_some(bytes))
    }

    /// A file in `folder`, and its checksum. With `listed`, it must be just as that says.
    pub async fn download(
        &self,
        path: &str,
        listed: Option<&Listed>,
        limit: ByteSize,
        folder: &Path,
    ) -> Result<Option<(TempPath, String)>> {
        let differs = || format!("it does not have the size and checksum that are listed for it; {MID_PUBLISH}");
        let (mut file, mut hasher) = (NamedTempFile::new_in(folder)?, Hasher::new(listed.map(|file| &file.checksum)));
        let mut left = listed.and_then(|listed| listed.size).unwrap_or(u64::MAX);
        let keep = |chunk: &[u8]| {
            left = left.checked_sub(chunk.len() as u64).with_context(differs)?;
            Ok(hasher.write_all(chunk).and(file.write_all(chunk))?)
        };
        if !self.get(path, limit, keep).await? {
            return Ok(None);
        }
        let hex = hasher.finish();
        ensure!(listed.is_none_or(|file| file.checksum.hex == hex), "cannot use {}: {}", self.url(path)?, differs());
        Ok(Some((file.into_temp_path(), hex)))
    }
}

/// Without the URL, which after a redirect may hold a signed query.
fn plainly(error: reqwest::Error) -> anyhow::Error {
    let cause = anyhow::Error::new(error.without_url()).root_cause().to_string();
    let mend = if cause.contains("certificate") { "; `ca` under `repositories` in the settings adds a CA" } else { "" };
    anyhow!("{cause}{mend}")
}
