//! The `install` step. The bench gets the named packages and the repository's index, its own apt or
//! dnf says what else it needs from there, and the server fetches just that.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use benchyard_agent::frame::Kind;
use benchyard_agent::protocol::{Access, Spec};
use tokio_util::io::SyncIoBridge;

use super::listed::Package;
use super::repository::{Repository, State};
use super::{Format, Packages, Source, rpm, unpack};
use crate::guest::Guest;
use crate::ids::ProcessId;
use crate::job::{self, Cause, is_for_good};
use crate::lab::{Job, JobAction};
use crate::pool::Refusal;

const PLANNING: Duration = Duration::from_secs(900);
const MAX_PLAN: usize = 1 << 20;
/// As `install.sh` names the local repository for dnf.
const LOCAL: &str = "benchyard-watched";

fn name_and_version(word: &str) -> (&str, Option<&str>) {
    word.split_once('=').map_or((word, None), |(name, version)| (name, Some(version)))
}

pub fn names_to_install(job: &Job) -> impl Iterator<Item = &str> {
    let words = job.steps.iter().flat_map(|step| match &step.action {
        JobAction::Install(words) => &words[..],
        _ => &[],
    });
    words.map(|word| name_and_version(word).0)
}

/// A package that a step names.
struct Named {
    name: String,
    version: String,
    file: PathBuf,
}

/// Waits out a short publication.
async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for seconds in [1, 2, 4] {
        match attempt().await {
            Err(error) if !is_for_good(&error) => tokio::time::sleep(Duration::from_secs(seconds)).await,
            done => return done,
        }
    }
    attempt().await
}

impl Packages {
    /// The newest version of the first package that the job watches, if it has an `install` step or
    /// the repository answers.
    pub(in crate::job) async fn newest(&self, job: &Job) -> Result<Option<job::Package>> {
        let Some((source, name)) = job.on.package.first().map(|watch| (Source::of(watch), &watch.names[0])) else {
            return Ok(None);
        };
        let find =
            || async { self.repository(&source)?.look().await?.find(source.format(), [name.clone()].into()).await };
        let listed = match names_to_install(job).count() {
            0 => find().await.unwrap_or_default(),
            _ => patiently(find).await.with_context(|| format!("cannot find the newest {name} in {source}"))?,
        };
        let version = source.versions(&listed, name).last().map(|package| package.version.clone());
        Ok(version.map(|version| job::Package { repository: source.to_string(), name: name.clone(), version }))
    }

    /// Brings all that `words` need onto the bench, and returns the process that installs it. May be repeated.
    pub(in crate::job) async fn install(
        &self,
        guest: &Guest,
        job: &Job,
        cause: &Cause,
        words: &[String],
    ) -> Result<Spec> {
        if job.on.package.is_empty() {
            return Ok(crate::recipe::package_process(words));
        }
        let mut lacks = Vec::new();
        for source in candidates(guest, job, cause).await? {
            let (repository, started_by) = (self.repository(&source)?, cause.package.as_ref());
            let failed = || format!("cannot install from {source}");
            let state = match patiently(|| repository.look()).await {
                // The run's version is fixed, so the last state that was whole will do.
                Err(error) if started_by.is_some() => repository.last_state().await.ok_or(error),
                looked => looked,
            };
            let state = state.with_context(failed)?;
            match self.choose(&repository, &state, started_by, words).await.with_context(failed)? {
                Ok(named) => return self.deliver(guest, &repository, state, &named).await.with_context(failed),
                Err(lack) => lacks.push(format!("{source} has no {lack} for {}", source.arch)),
            }
        }
        let why = if lacks.is_empty() { "the bench has neither apt-get nor dnf".into() } else { lacks.join("; ") };
        bail!(Refusal::Invalid(format!("cannot install {}: {why}", words.join(", "))))
    }

    /// The inner error is what the repository lacks.
    async fn choose(
        &self,
        repository: &Repository,
        state: &State,
        started_by: Option<&job::Package>,
        words: &[String],
    ) -> Result<Result<Vec<Named>, String>> {
        let source = &repository.source;
        let listed =
            state.find(source.format(), words.iter().map(|word| name_and_version(word).0.into()).collect()).await?;
        let mut named = Vec::new();
        for (name, written) in words.iter().map(|word| name_and_version(word)) {
            let wanted = written.or(started_by.map(|package| package.version.as_str()));
            let exact = wanted.and_then(|version| source.version(&listed, name, version));
            let kept = wanted
                .filter(|_| exact.is_none())
                .and_then(|version| Some((version, self.kept(source, name, version)?)));
            let must_be_exact = written.is_some()
                || started_by.is_some_and(|package| package.name == name && package.repository == source.to_string());
            let newest = source.versions(&listed, name).pop().filter(|_| !must_be_exact);
            let (version, file) = match (kept, exact.or(newest)) {
                (Some(kept), _) => kept,
                (None, Some(package)) => {
                    (package.version.as_str(), patiently(|| self.fetch(repository, package)).await?)
                }
                (None, None) if must_be_exact => return Ok(Err(format!("{name} {}", wanted.unwrap_or_default()))),
                (None, None) => return Ok(Err(format!("package {name}"))),
            };
            named.push(Named { name: name.into(), version: version.into(), file });
        }
        Ok(Ok(named))
    }

    async fn deliver(
        &self,
        guest: &Guest,
        repository: &Repository,
        state: Arc<State>,
        named: &[Named],
    ) -> Result<Spec> {
        let format = repository.source.format();
        // A new one each time, because an earlier attempt's process may still be reading its own.
        let folder = format!("/var/tmp/benchyard-{}", ProcessId::random());
        let (word, extension) = if format == Format::Apt { ("apt", "deb") } else { ("rpm", "rpm") };
        let stage = |stage: &str| {
            let command = ["sh", "-ec", include_str!("install.sh"), "install", stage, word, &folder].map(String::from);
            let packages = named.iter().map(|Named { name, version, .. }| format!("{name}={version}"));
            Spec { argv: command.into_iter().chain(packages).collect(), ..Spec::default() }
        };

        let mut files: Vec<_> =
            named.iter().map(|named| (format!("named/{}.{extension}", named.name), named.file.clone())).collect();
        for (number, index) in state.indexes.iter().enumerate() {
            let path = match (format, unpack::suffix(&index.name)) {
                (Format::Apt, suffix) => format!(".index-{number}/Packages{suffix}"),
                (Format::Rpm, suffix) => format!("repodata/primary.xml{suffix}"),
            };
            if format == Format::Rpm {
                let (repodata, repomd) = (format!("{folder}/repository/repodata"), rpm::repomd(&path, &index.checksum));
                guest.put_directory(&repodata, Access::default()).await?;
                guest.put_file(&format!("{repodata}/repomd.xml"), repomd.as_bytes(), Access::default()).await?;
            }
            files.push((format!("repository/{path}"), index.file.to_path_buf()));
        }
        send(guest, &folder, files).await?;

        // A plan that fails is left to the installation, which says why in the run's log.
        let mut plan = Vec::new();
        let keep = |frame: &benchyard_agent::frame::Frame| {
            if frame.kind == Kind::Stdout && plan.len() < MAX_PLAN {
                plan.extend_from_slice(&frame.payload);
            }
        };
        let exit = guest.execute(Spec { timeout: Some(PLANNING), ..stage("plan") }, keep).await?;
        ensure!(!exit.timed_out, "the bench did not refresh its package lists within 15 minutes");
        let plan = String::from_utf8_lossy(&plan);
        let mut planned = planned(format, &plan);
        // dnf takes a file that it is given, but apt may take the repository's entry for it.
        planned.retain(|[name, ..]| format == Format::Apt || named.iter().all(|named| named.name != *name));

        let listed = state.find(format, planned.iter().map(|[name, ..]| name.to_string()).collect()).await?;
        let is_planned = |package: &&Package| {
            planned.iter().any(|[name, version, arch]| {
                (*name, *arch) == (&package.name, &package.arch) && format.compare(version, &package.version).is_eq()
            })
        };
        let (needed, mut files): (Vec<_>, _) = (listed.iter().filter(is_planned).collect(), Vec::new());
        for package in needed {
            // This refuses a path that leaves the repository.
            repository.host.url(&package.file.path)?;
            files.push((
                format!("repository/{}", package.file.path),
                patiently(|| self.fetch(repository, package)).await?,
            ));
        }
        send(guest, &folder, files).await?;
        Ok(stage("install"))
    }
}

/// The job's repositories that suit the bench, with the one that started the run first.
async fn candidates(guest: &Guest, job: &Job, cause: &Cause) -> Result<Vec<Source>> {
    let mut sources: Vec<_> = job.on.package.iter().map(Source::of).collect();
    if sources.iter().any(|source| source.format() != sources[0].format()) {
        let (apt, dnf) = (guest.exists("/usr/bin/apt-get").await?, guest.exists("/usr/bin/dnf").await?);
        sources.retain(|source| if source.format() == Format::Apt { apt } else { dnf });
    }
    sources.sort_by_key(|source| cause.package.as_ref().is_none_or(|package| package.repository != source.to_string()));
    Ok(sources)
}

/// The name, version and architecture of each package in what apt or dnf printed.
fn planned(format: Format, plan: &str) -> BTreeSet<[&str; 3]> {
    // Inst NAME[:ARCH] [OLD] (VERSION ORIGIN... [ARCH])
    fn inst(line: &str) -> Option<[&str; 3]> {
        let (name, rest) = line.strip_prefix("Inst ")?.split_once('(')?;
        let arch = rest.split_once("])")?.0.rsplit('[').next()?;
        Some([name.split([' ', ':']).next()?, rest.split(' ').next()?, arch])
    }
    match format {
        Format::Apt => plan.lines().filter_map(inst).collect(),
        // NAME ARCH VERSION REPOSITORY SIZE, which dnf may break over lines.
        Format::Rpm => {
            let words: Vec<_> = plan.split_whitespace().collect();
            words.windows(4).filter(|row| row[3] == LOCAL).map(|row| [row[0], row[2], row[1]]).collect()
        }
    }
}

/// Copies the server's files to their paths below `folder`.
async fn send(guest: &Guest, folder: &str, files: Vec<(String, PathBuf)>) -> Result<()> {
    let (from, to) = tokio::io::duplex(256 << 10);
    let to = SyncIoBridge::new(to);
    let packing = tokio::task::spawn_blocking(move || {
        let mut archive = tar::Builder::new(std::io::BufWriter::with_capacity(256 << 10, to));
        for (path, file) in files {
            let (file, mut header) = (File::open(file)?, tar::Header::new_gnu());
            header.set_size(file.metadata()?.len());
            // apt reads as a user of its own.
            header.set_mode(0o644);
            header.set_mtime(crate::moment::Moment::now().micros() as u64 / 1_000_000);
            archive.append_data(&mut header, path, file)?;
        }
        std::io::Write::flush(&mut archive.into_inner()?)
    });
    guest.unpack(folder, None, from).await?;
    Ok(packing.await??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_are_read_however_they_are_laid_out() {
        let apt = "Inst a:i386 [1.0] (1:2.0-1 Debian:12/stable, localhost [i386]) [b:amd64 ]\nConf a (2 x [all])\nInst b (1 localhost [all])";
        assert_eq!(planned(Format::Apt, apt), [["a", "1:2.0-1", "i386"], ["b", "1", "all"]].into());
        let dnf = " a  noarch  1-1  @commandline  6 k\n a-long-name\n    x86_64 2:1-1\n    benchyard-watched 6 k\n c noarch 1-1 base 1 k";
        assert_eq!(planned(Format::Rpm, dnf), [["a-long-name", "2:1-1", "x86_64"]].into());
    }
}
