//! `doctor`: tries the lab against the settings, and each provider. It works under an id of its own, so it can run
//! beside the server.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::screen::print;
use crate::guest::Guest;
use crate::ids::{BenchId, InstallationId};
use crate::job::lacking_settings;
use crate::lab::{ContainerImage, Download, Hosts, Image, ImageSource, Job, Mirror, Network, Role, Size};
use crate::progress::Progress;
use crate::provider::{self, Images, Machine, MachineKind, Provider, Resources};
use crate::settings::Settings;

#[derive(Default)]
struct Findings {
    failures: u32,
    roles: Vec<Arc<Role>>,
    capacities: HashMap<String, Resources>,
}

impl Findings {
    fn fail(&mut self, error: impl std::fmt::Display) -> Result<()> {
        self.failures += 1;
        print(format_args!("  FAILED  {error:#}"))
    }

    fn lab(&mut self, settings: &Settings, scratch: &Path) -> Result<()> {
        let read = || {
            let mirror = Mirror::open(&scratch.join("lab.git"), settings.lab.remote()?)?;
            let mirror = mirror.with_hosts(settings.git.clone());
            mirror.catalog(&mirror.fetch()?)
        };
        match read() {
            Ok(catalog) => {
                print(format_args!(
                    "  ok      {} roles at commit {:.12}",
                    catalog.role_names().count(),
                    catalog.commit
                ))?;
                self.roles = catalog.role_names().filter_map(|name| catalog.role(name)?.ok()).collect();
                catalog.problems().iter().try_for_each(|problem| self.fail(problem))?;
                catalog.jobs().values().flatten().try_for_each(|job| self.job(settings, job))
            }
            Err(error) => self.fail(error),
        }
    }

    fn job(&mut self, settings: &Settings, job: &Job) -> Result<()> {
        let repos = job.on.push.iter().map(|push| &push.repo).chain(job.checkout.iter().map(|checkout| &checkout.repo));
        let refused = repos.filter_map(|repo| settings.git.remote(repo).err()).map(|error| format!("{error:#}"));
        let problems: BTreeSet<_> = refused.chain(lacking_settings(settings, job)).collect();
        problems.iter().try_for_each(|problem| self.fail(format_args!("job {}: {problem}", job.name)))
    }

    async fn provider(&mut self, name: &str, provider: &dyn Provider, scratch: &Path) -> Result<()> {
        let inspection = provider.inspect().await;
        match &inspection {
            Ok(found) => {
                self.capacities.insert(name.into(), found.capacity);
                found.findings.iter().try_for_each(|finding| print(format_args!("  ok      {finding}")))?;
                print(format_args!("  ok      room for benches of {} in all", found.capacity))?;
                if found.no_network.is_none() && !found.unfenced {
                    print("  ok      `outbound` networks are fenced off from this host and from each other")?;
                }
                if provider.kind() == MachineKind::Container {
                    match try_container(provider, scratch).await {
                        Ok(()) => print("  ok      a container starts, and its agent answers")?,
                        Err(error) => self.fail(error)?,
                    }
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

/// The agent is static, so an image with nothing in it will do. libvirt's inspection has its own trials.
async fn try_container(provider: &dyn Provider, scratch: &Path) -> Result<()> {
    let (file, empty) = (scratch.join("empty.tar"), tempfile::tempdir()?);
    let mut archive = tar::Builder::new(std::fs::File::create(&file)?);
    archive.append_dir("etc", &empty).and_then(|()| archive.finish())?;
    let rootfs = ContainerImage::Rootfs(Download { location: file.display().to_string(), sha256: None });
    let image = Image { name: "empty".into(), source: ImageSource::ReadyMade { vm: None, container: Some(rootfs) } };
    let origin = provider.prepare(&image, &Progress::default()).await?;
    let size = Size { cpus: 1, memory: 64 << 20, disk: 0 };
    let machine = Machine {
        bench: BenchId::random(),
        hostname: "trial".into(),
        size,
        network: Network::Outbound,
        origin,
        becomes: None,
    };
    provider.create(&machine).await?;
    let progress = Progress::default();
    let arrival = tokio::time::timeout(Duration::from_secs(120), provider.arrive(&machine, &progress)).await;
    arrival.with_context(|| format!("a container does not start: {}", progress.now()))??;
    let greeting =
        tokio::time::timeout(Duration::from_secs(30), Guest::greet(provider.connect(machine.bench).await?, 0));
    Ok(greeting.await.context("the agent does not answer")?.context("the agent does not start")?.ping().await?)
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
    if let Some(database) = settings.postgres()? {
        print("database")?;
        match database.examine().await {
            Ok(found) => print(format_args!("  ok      {found}"))?,
            Err(error) => findings.fail(super::screen::causes(&error))?,
        }
    }
    if let Some(storage) = &settings.storage {
        print("storage")?;
        match crate::storage::Storage::examine(storage).await {
            Ok(()) => print(format_args!("  ok      {} takes, lists, gives and removes an object", storage.url))?,
            Err(error) => findings.fail(error)?,
        }
    }
    let providers = provider::open_all(settings, InstallationId::random(), scratch.path(), &Images::new(settings));
    for (name, provider) in &providers {
        print(format_args!("provider {name}"))?;
        findings.provider(name, &**provider, scratch.path()).await?;
    }
    let kinds: Vec<_> = providers.iter().map(|(name, provider)| (name.as_str(), provider.kind())).collect();
    for role in std::mem::take(&mut findings.roles) {
        let size = Resources::from(role.size);
        let too_small = |name: &String| findings.capacities.get(name).is_some_and(|capacity| !capacity.holds(size));
        let fault = match provider::placement(&role, &kinds) {
            Ok(names) if names.keys().all(too_small) => {
                format!("it needs {size}; lower its `size` or raise a provider's `capacity`")
            }
            Ok(_) => continue,
            Err(why) => why,
        };
        print(format_args!("role {}", role.name))?;
        findings.fail(fault)?;
    }
    Ok(u8::from(findings.failures > 0))
}
