//! `storage`: where logs and artifacts are kept, if not in the data folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Secret, anchored, has_login, web_url};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Storage {
    /// `s3://BUCKET/PREFIX`, or a folder.
    pub url: String,
    /// Default: `AWS_ENDPOINT_URL`, or else Amazon's.
    pub endpoint: Option<String>,
    /// Default: `AWS_REGION`, or else `us-east-1`.
    pub region: Option<String>,
    /// Default: `AWS_ACCESS_KEY_ID`.
    pub access_key: Option<Secret>,
    /// Default: `AWS_SECRET_ACCESS_KEY`.
    pub secret_key: Option<Secret>,
    pub ca: Option<PathBuf>,
}

impl Storage {
    /// The bucket and the prefix, unless it is a folder.
    pub fn bucket(&self) -> Option<(&str, &str)> {
        let rest = self.url.strip_prefix("s3://")?;
        Some(rest.split_once('/').unwrap_or((rest, "")))
    }

    /// Makes relative paths start at the settings' folder.
    pub(super) fn anchor(&mut self, folder: &Path) {
        if !self.url.is_empty() && !self.url.contains("://") {
            self.url = anchored(folder, self.url.as_ref()).display().to_string();
        }
        let keys = [&mut self.access_key, &mut self.secret_key].into_iter().flatten().map(|key| &mut key.file);
        keys.chain([&mut self.ca]).flatten().for_each(|path| *path = folder.join(&path));
    }

    pub(super) fn validate(&self, data: &Path) -> Result<()> {
        const SHAPE: &str =
            "`storage.url` must be `s3://BUCKET/PREFIX` or a folder; a server's address goes in `storage.endpoint`";
        let Some((bucket, _)) = self.bucket() else {
            ensure!(Path::new(&self.url).is_absolute(), SHAPE);
            ensure!(
                !Path::new(&self.url).starts_with(data),
                "`storage.url` is in the data folder; name one outside it"
            );
            let keys = self.access_key.is_some() || self.secret_key.is_some();
            ensure!(
                !keys && self.endpoint.is_none() && self.region.is_none() && self.ca.is_none(),
                "`storage.url` is a folder, which takes no other key; a bucket is written `s3://BUCKET/PREFIX`"
            );
            return Ok(());
        };
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        ensure!(is_name(bucket), SHAPE);
        ensure!(self.region.as_deref().is_none_or(is_name), "`storage.region` must be a name such as `eu-central-1`");
        ensure!(
            self.endpoint.as_ref().is_none_or(|endpoint| web_url(endpoint).is_ok_and(|url| !has_login(&url))),
            "`storage.endpoint` must start with http:// or https://, and hold no login"
        );
        ensure!(
            self.access_key.is_some() == self.secret_key.is_some(),
            "`storage` needs both `access_key` and `secret_key`"
        );
        Ok(())
    }
}
