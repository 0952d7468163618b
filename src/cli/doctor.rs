//! `doctor`: tries the lab and each provider. It works under an id of its own, so it can run
//! beside the server.

use anyhow::Result;

use super::screen::print;
use crate::ids::InstallationId;
use crate::lab::Mirror;
use crate::provider::{self, Images, Provider};
use crate::settings::Settings;

#[derive(Default)]
struct Findings {
    failures: u32,
}

impl Findings {
    fn fail(&mut self, error: impl std::fmt::Display) -> Result<()> {
        self.failures += 1;
        print(format_args!("  FAILED  {error:#}"))
    }

    fn lab(&mut self, settings: &Settings, scratch: &std::path::Path) -> Result<()> {
        let read = || {
            let mirror = Mirror::open(&scratch.join("lab.git"), settings.lab.remote()?)?;
            mirror.catalog(&mirror.fetch()?)
        };
        match read() {
            Ok(catalog) => {
                print(format_args!(
                    "  ok      {} roles at commit {:.12}",
                    catalog.role_names().count(),
                    catalog.commit
                ))?;
                catalog.problems().iter().try_for_each(|problem| self.fail(problem))
            }
            Err(error) => self.fail(error),
        }
    }

    async fn provider(&mut self, provider: &dyn Provider) -> Result<()> {
        let inspection = provider.inspect().await;
        match &inspection {
            Ok(found) => {
                found.findings.iter().try_for_each(|finding| print(format_args!("  ok      {finding}")))?;
                print(format_args!("  ok      room for benches of {} in all", found.capacity))?;
                if found.no_network.is_none() && !found.unfenced {
                    print("  ok      `outbound` networks are fenced off from this host and from each other")?;
                }
                found.notices.iter().try_for_each(|notice| print(format_args!("  notice  {notice}")))?;
                if let Some(missing) = Images::cannot_bootstrap(provider.kind()).await {
                    print(format_args!("  notice  images with `bootstrap` can't be built: {missing}"))?;
                }
            }
            Err(error) => self.fail(error)?,
        }
        match provider::purge(provider).await {
            Err(error) if inspection.is_ok() => self.fail(error),
            _ => Ok(()),
        }
    }
}

pub async fn examine(settings: &Settings) -> Result<u8> {
    let (scratch, mut findings) = (tempfile::tempdir()?, Findings::default());
    print("lab")?;
    findings.lab(settings, scratch.path())?;
    for (name, secret) in &settings.secrets {
        if let Err(error) = secret.reveal() {
            findings.fail(error.context(format!("secret {name}")))?;
        }
    }
    for (name, provider) in
        provider::open_all(settings, InstallationId::random(), scratch.path(), &Images::new(settings))
    {
        print(format_args!("provider {name}"))?;
        findings.provider(&*provider).await?;
    }
    Ok(u8::from(findings.failures > 0))
}
