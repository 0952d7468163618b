//! From the settings to a storage that has been tried.

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore, RetryConfig};
use tracing::warn;

use super::Storage;
use crate::ids::InstallationId;
use crate::settings;
use crate::store::{Outage, Store, is_outage};
use crate::term::Term;

/// A takeover waits no longer for a storage that is silent.
pub const START_PATIENCE: Duration = Duration::from_secs(3);
const MARK: &str = "mark";
const DOCTOR_PATIENCE: Duration = Duration::from_secs(30);

/// Always with keys: without them, the library would ask a cloud's metadata address.
fn s3(settings: &settings::Storage, bucket: &str, variable: impl Fn(&str) -> Option<String>) -> Result<AmazonS3> {
    let mut builder = AmazonS3Builder::new().with_bucket_name(bucket);
    let (access_key, secret_key) = match settings.access_key.as_ref().zip(settings.secret_key.as_ref()) {
        Some((access, secret)) => (
            access.reveal().context("cannot get `storage.access_key`")?,
            secret.reveal().context("cannot get `storage.secret_key`")?,
        ),
        None => {
            if let Some(token) = variable("AWS_SESSION_TOKEN") {
                builder = builder.with_token(token);
            }
            variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")).context(
                "it has no credentials; set `storage.access_key` and `storage.secret_key`, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            )?
        }
    };
    // It goes into a header, and the library panics at what can't.
    ensure!(access_key.bytes().all(|byte| byte.is_ascii_graphic()), "the access key must be one word");
    // No limit on a whole request, as a reader may take its time over a large object.
    let mut options =
        ClientOptions::new().with_allow_http(true).with_timeout_disabled().with_read_timeout(Duration::from_secs(60));
    if let Some(ca) = &settings.ca {
        let read = || anyhow::Ok(Certificate::from_pem_bundle(&std::fs::read(ca)?)?);
        let certificates = read().with_context(|| format!("cannot read `storage.ca` at {}", ca.display()))?;
        options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    if let Some(endpoint) = settings.endpoint.clone().or_else(|| variable("AWS_ENDPOINT_URL")) {
        builder = builder.with_endpoint(reqwest::Url::parse(&endpoint).context("its endpoint is no URL")?);
    }
    if let Some(region) = settings.region.clone().or_else(|| variable("AWS_REGION")) {
        builder = builder.with_region(region);
    }
    // Few, because a client may be waiting. A run has its own patience.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    let builder = builder.with_access_key_id(access_key).with_secret_access_key(secret_key);
    Ok(builder.with_client_options(options).with_retry(retry).build()?)
}

fn folder(settings: &settings::Storage, installation: InstallationId) -> std::path::PathBuf {
    std::path::Path::new(&settings.url).join(installation.to_string())
}

/// What to mend, if the storage did answer and waiting would not help.
fn mend(error: &anyhow::Error) -> Option<&'static str> {
    const KEYS: &str =
        "check `storage.access_key` and `storage.secret_key`, and that they may list, read, write and delete there";
    const PLACE: &str = "check `storage.region` and `storage.endpoint`";
    // The library has types for only a few of these, and not when it lists.
    let signs = [
        ("401 Unauthorized", KEYS),
        ("403 Forbidden", KEYS),
        ("404 Not Found", "create the bucket, or correct `storage.url` and `storage.endpoint`"),
        ("400 Bad Request", PLACE),
        ("redirect without LOCATION", PLACE),
        ("invalid peer certificate", "name its certificate's issuer in `storage.ca`"),
        ("Permission denied", "let the server's user write there"),
    ];
    let said = format!("{error:#}");
    signs.into_iter().find_map(|(sign, mend)| said.contains(sign).then_some(mend))
}

impl Storage {
    /// Sends no request.
    pub fn open(settings: &settings::Storage, installation: InstallationId, term: Term) -> Result<Storage> {
        let open = || -> Result<Arc<dyn ObjectStore>> {
            if let Some((bucket, prefix)) = settings.bucket() {
                let s3 = s3(settings, bucket, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))?;
                return Ok(Arc::new(PrefixStore::new(s3, Path::parse(prefix)?.join(installation.to_string()))));
            }
            let folder = folder(settings, installation);
            // It holds logs, and the secrets of queued runs.
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            Ok(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_automatic_cleanup(true).with_fsync(true)))
        };
        let objects = open().with_context(|| format!("cannot use the storage {}", settings.url))?;
        Ok(Storage { objects, url: settings.url.as_str().into(), term })
    }

    /// For a server, which starts without a storage that is only out of reach.
    pub async fn start(settings: Option<&settings::Storage>, store: &Store) -> Result<Option<Storage>> {
        let used = store.uses_storage().await?;
        let Some(settings) = settings else {
            ensure!(
                !used,
                "this installation's logs and artifacts are in a storage; put `storage` back into the settings"
            );
            return Ok(None);
        };
        let (installation, term) = (store.installation().await?, store.term.clone());
        let storage = Storage::open(settings, installation, term)?;
        let start = async {
            storage.try_out(START_PATIENCE).await?;
            if used {
                return storage.check_mark(installation).await;
            }
            storage.put(MARK, &b""[..], 0).await?;
            store.begin_using_storage().await
        };
        match start.await {
            Err(error) if is_outage(&error) => warn!("{error:#}; runs wait until it answers"),
            tried => tried?,
        }
        Ok(Some(storage))
    }

    /// In any other storage, every log would read as empty.
    pub async fn check_mark(&self, installation: InstallationId) -> Result<()> {
        let mark = tokio::time::timeout(START_PATIENCE, self.get(MARK)).await.context(self.outage("answer"))??;
        ensure!(
            mark.is_some(),
            "the storage {} is not the one that this installation has used; correct `storage`, or copy the objects there. If they are lost, an empty object {installation}/{MARK} lets the server go on without them",
            self.url
        );
        Ok(())
    }

    /// For `doctor`, under an id of its own.
    pub async fn examine(settings: &settings::Storage) -> Result<()> {
        let installation = InstallationId::random();
        let tried = Storage::open(settings, installation, Term::endless())?.try_out(DOCTOR_PATIENCE).await;
        if settings.bucket().is_none() {
            std::fs::remove_dir_all(folder(settings, installation))?;
        }
        tried
    }

    /// Does all that the server will do.
    async fn try_out(&self, patience: Duration) -> Result<()> {
        let trial = async {
            self.put("trial/object", &b"trial"[..], 5).await?;
            let (listed, read) = (self.list("trial").await?, self.get("trial/object").await?);
            self.remove(vec!["trial/object".into()]).await?;
            ensure!(!listed.is_empty() && read.is_some(), self.outage("keep what was written"));
            Ok(())
        };
        let tried = tokio::time::timeout(patience, trial).await;
        let silent = || Outage(format!("the storage {} does not answer; check `storage.endpoint`", self.url));
        tried.with_context(silent)?.map_err(|error| match mend(&error) {
            Some(mend) => anyhow::anyhow!("{error:#}\n{mend}"),
            None => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_is_made_without_keys() {
        let written = br#"{ url: "s3://bucket", endpoint: "http://127.0.0.1:1" }"#;
        let settings: settings::Storage = crate::yaml::parse("storage", written).unwrap();
        assert!(s3(&settings, "bucket", |_| None).unwrap_err().to_string().contains("no credentials"));
        s3(&settings, "bucket", |name| name.contains("ACCESS_KEY").then(|| "key".into())).unwrap();
    }
}
