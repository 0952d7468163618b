//! Pods in one namespace. A cluster keeps no snapshots, so each bench applies its recipes itself.

mod client;
mod exec;
mod objects;
mod quota;
mod state;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result, bail, ensure};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, ResourceQuota};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DeleteParams, ListParams, LogParams, PostParams};
use kube::core::{NamespaceResourceScope, Status};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Context, Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, NoRoom, Origin, Owner, Part, Provider,
};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::{ContainerImage, Image, ImageSource};
use crate::progress::Progress;
use client::{plainly, tolerating};
use state::State;
use watch::{Seen, Watch};

/// For a namespace without a quota. Reading the nodes would take rights on the whole cluster.
const DEFAULT_CAPACITY: (u32, u64) = (32, 128 << 30);

pub struct Kubernetes {
    context: Context,
    session: Mutex<Option<Session>>,
    watch: Arc<Watch>,
}

struct Session {
    client: Client,
    url: String,
    _following: AbortOnDropHandle<()>,
}

/// The detail of an origin.
#[derive(Serialize, Deserialize)]
enum Source {
    Registry(String),
    /// A root file system on the server, which is copied into each pod.
    Archive(PathBuf),
    /// The same, in a server's cache. Another server makes its own.
    Cached {
        file: PathBuf,
        image: Box<Image>,
    },
}

impl Kubernetes {
    pub(super) fn new(context: Context) -> Kubernetes {
        Kubernetes { context, session: Mutex::default(), watch: Arc::default() }
    }

    fn selector(&self) -> String {
        format!("{}={}", objects::OWNER, self.context.prefix)
    }

    /// Reads the credentials anew, because they may have been replaced.
    async fn sign_in(&self) -> Result<(Client, String)> {
        let (client, url) = client::open(&self.context.settings).await?;
        let pods = Api::<Pod>::default_namespaced(client.clone());
        let listed = pods.list_metadata(&ListParams::default().labels(&self.selector()).limit(1)).await;
        listed.map_err(plainly).with_context(|| format!("cannot list pods at {url}"))?;
        self.watch.troubled.store(false, Ordering::Relaxed);
        let _following = self.watch.follow(pods, &self.selector());
        *self.session.lock() = Some(Session { client: client.clone(), url: url.clone(), _following });
        Ok((client, url))
    }

    async fn client(&self) -> Result<(Client, String)> {
        let known = self.session.lock().as_ref().map(|session| (session.client.clone(), session.url.clone()));
        match known {
            Some(known) => Ok(known),
            None => self.sign_in().await,
        }
    }

    async fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Result<Api<K>> {
        Ok(Api::default_namespaced(self.client().await?.0))
    }

    /// Of our objects of one kind, without the prefix.
    async fn names<K>(&self) -> Result<Vec<String>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
    {
        let listed = self.api::<K>().await?.list_metadata(&ListParams::default().labels(&self.selector())).await;
        let start = self.context.object_name("");
        Ok(listed
            .map_err(plainly)?
            .iter()
            .filter_map(|object| Some(object.name_any().strip_prefix(&start)?.into()))
            .collect())
    }

    async fn delete<K>(&self, part: &str) -> Result<()>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
    {
        let deleted = self.api::<K>().await?.delete(&self.context.object_name(part), &DeleteParams::default()).await;
        tolerating(Status::is_not_found, deleted)
    }

    /// Waits until `judge` has an answer for what the watch shows of a pod.
    async fn until<T>(&self, bench: BenchId, mut judge: impl FnMut(Option<&Seen>) -> Option<T>) -> Result<T> {
        let (name, mut pods) = (self.context.machine_name(bench), self.watch.pods.subscribe());
        loop {
            if let Some(answer) = judge(pods.borrow_and_update().get(&name)) {
                return Ok(answer);
            }
            pods.changed().await?;
        }
    }
}

#[async_trait]
impl Provider for Kubernetes {
    fn kind(&self) -> MachineKind {
        MachineKind::Container
    }

    async fn inspect(&self) -> Result<Inspection> {
        self.probe().await?;
        let ((client, url), set) = (self.client().await?, self.context.settings.capacity);
        let quotas = self.api::<ResourceQuota>().await?.list(&ListParams::default()).await.map_err(plainly);
        let quotas = quotas.inspect_err(|_| self.watch.troubled.store(true, Ordering::Relaxed))?.items;
        let cpus = quota::least(&quotas, "cpu", self.context.overcommit()).filter(|_| set.cpus.is_none());
        let memory = quota::least(&quotas, "memory", 1).filter(|_| set.memory.is_none());
        let mut found = Inspection {
            capacity: self.context.capacity(
                cpus.as_ref().map_or(DEFAULT_CAPACITY.0, |(cpus, _)| *cpus as u32),
                memory.as_ref().map_or(DEFAULT_CAPACITY.1, |(memory, _)| *memory as u64),
            ),
            limited_by: cpus.or(memory).map(|(_, quota)| format!("the namespace's quota `{quota}`")),
            fingerprint: format!(
                "kubernetes agent={} pods={}",
                benchyard_agent::protocol::VERSION,
                self.context.shape()
            ),
            findings: vec![
                format!("Kubernetes at {url}, namespace {}", client.default_namespace()),
                "there are no snapshots: each pod applies its recipes before it counts as warm".into(),
            ],
            // Nothing in the API says whether a policy is enforced.
            unfenced: true,
            ..Inspection::default()
        };
        found.notices.push(
            "each pod gets a NetworkPolicy, which fences it only if the cluster's network plugin enforces those".into(),
        );
        Ok(found)
    }

    /// A watch is as quiet when the API server hangs as when nothing happens, so this asks.
    async fn probe(&self) -> Result<()> {
        match self.watch.troubled.load(Ordering::Relaxed) {
            true => self.sign_in().await.map(drop),
            false => self.client().await?.0.apiserver_version().await.map(drop).map_err(plainly),
        }
    }

    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin> {
        let (source, image_digest) = match &image.source {
            ImageSource::ReadyMade { container: Some(ContainerImage::Reference(name)), .. } => {
                (Source::Registry(name.clone()), name.clone())
            }
            _ => {
                let file = self.context.images.root_file_system(image, progress).await?;
                let source = match self.context.images.holds(&file.path) {
                    true => Source::Cached { file: file.path, image: image.clone().into() },
                    false => Source::Archive(file.path),
                };
                (source, format!("sha256:{}", file.sha256))
            }
        };
        let (maps, present, mut parts) = (self.api::<ConfigMap>().await?, self.names::<ConfigMap>().await?, Vec::new());
        for (part, piece) in objects::pieces() {
            if !present.contains(&part) {
                let created = maps.create(&PostParams::default(), &self.context.config_map(&part, piece)?).await;
                tolerating(Status::is_already_exists, created).context("cannot put the agent into the cluster")?;
            }
            parts.push(part);
        }
        Ok(Origin { holds: Holds::Image, image_digest, parts, detail: serde_json::to_value(source)? })
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        // The fence stands before the pod does.
        let fenced = self.api().await?.create(&PostParams::default(), &self.context.policy(machine)?).await;
        tolerating(Status::is_already_exists, fenced).context("cannot fence the pod")?;
        match self.api().await?.create(&PostParams::default(), &self.context.pod(machine)?).await {
            Err(kube::Error::Api(status)) if status.message.contains("exceeded quota: ") => {
                let detail = status.message.split("exceeded quota: ").last().unwrap_or_default();
                bail!(NoRoom(format!("the namespace's quota has no room for its pod ({detail})")))
            }
            Err(kube::Error::Api(status)) if status.code == 429 || status.is_conflict() => {
                bail!(NoRoom(format!("the cluster is busy ({})", status.message)))
            }
            created => created.map(drop).map_err(plainly).context("cannot create the pod"),
        }
    }

    async fn arrive(&self, machine: &Machine, progress: &Progress) -> Result<()> {
        let judge = |seen: Option<&Seen>| {
            match seen?.state() {
                State::Running(_) => return Some(Ok(())),
                State::Over(why) => return Some(Err(anyhow::anyhow!(why))),
                State::Unschedulable(why) => progress.cramped(why),
                State::Starting => progress.doing("its node is pulling the image and starting the pod"),
            }
            None
        };
        self.until(machine.bench, judge).await??;
        let file = match serde_json::from_value(machine.origin.detail.clone())? {
            Source::Registry(_) => return Ok(()),
            Source::Cached { file, image } if !file.exists() => {
                self.context.images.root_file_system(&image, progress).await?.path
            }
            Source::Cached { file, .. } | Source::Archive(file) => file,
        };
        progress.begin("copying the image into the pod");
        self.context.images.touch(&file);
        exec::replace_root(&self.api().await?, &self.context.machine_name(machine.bench), file).await
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        exec::relay(&self.api().await?, &self.context.machine_name(bench)).await
    }

    /// Asks, because the watch may lag, and a wrong no would end a lease.
    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        let pod = self.api::<Pod>().await?.get_opt(&self.context.machine_name(bench)).await.map_err(plainly)?;
        Ok(pod.is_some_and(|pod| !matches!(State::of(&pod), State::Over(_))))
    }

    fn fate(&self, bench: BenchId) -> Option<String> {
        match self.watch.pods.borrow().get(&self.context.machine_name(bench))?.state() {
            State::Over(why) => Some(why),
            _ => None,
        }
    }

    fn cannot_stop(&self) -> Option<&'static str> {
        Some("a pod loses its files when it stops")
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        let (policies, name) = (self.api::<NetworkPolicy>().await?, self.context.machine_name(bench));
        let mut policy = serde_json::to_value(policies.get(&name).await.map_err(plainly)?)?;
        let peers = self.context.among(&group.benches.iter().flatten().copied().collect::<Vec<_>>());
        for rule in ["/spec/ingress/0/from", "/spec/egress/0/to"] {
            *policy.pointer_mut(rule).context("somebody has changed the pod's NetworkPolicy")? = peers.clone();
        }
        policies.replace(&name, &PostParams::default(), &serde_json::from_value(policy)?).await.map_err(plainly)?;
        let mut addresses = Vec::new();
        for member in &group.benches {
            let address = |seen: Option<&Seen>| match seen?.state() {
                State::Running(address) => address.map(Some),
                _ => Some(None),
            };
            addresses.push(match member {
                Some(member) => self.until(*member, address).await?,
                None => None,
            });
        }
        ensure!(addresses[group.slot_of(bench)?].is_some(), "the pod has no address");
        Ok(Joined { addresses, card: None })
    }

    async fn console(&self, bench: BenchId) -> Result<Vec<u8>> {
        let limit = LogParams { limit_bytes: Some(1 << 20), ..LogParams::default() };
        Ok(self.api::<Pod>().await?.logs(&self.context.machine_name(bench), &limit).await.map_err(plainly)?.into())
    }

    fn freezes(&self) -> Holds {
        Holds::Image
    }

    async fn freeze(&self, _: &Machine) -> Result<Origin> {
        bail!("a cluster keeps no snapshots")
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        let (pods, name) = (self.api::<Pod>().await?, self.context.machine_name(bench));
        match pods.delete(&name, &DeleteParams::default()).await {
            Ok(_) => loop {
                // The watch may never have seen a pod that came and went while it was down.
                let gone = self.until(bench, |seen| seen?.gone.then_some(()));
                if tokio::time::timeout(std::time::Duration::from_secs(10), gone).await.is_ok()
                    || pods.get_metadata_opt(&name).await.map_err(plainly)?.is_none()
                {
                    break;
                }
            },
            failed => tolerating(Status::is_not_found, failed)?,
        }
        self.watch.pods.send_if_modified(|pods| pods.remove(&name).is_some());
        self.delete::<NetworkPolicy>(&bench.to_string()).await
    }

    async fn list(&self) -> Result<Inventory> {
        let (pods, policies, pieces) =
            tokio::try_join!(self.names::<Pod>(), self.names::<NetworkPolicy>(), self.names::<ConfigMap>())?;
        Ok(Inventory {
            machines: pods.iter().filter_map(|name| name.parse().ok()).collect(),
            parts: policies.into_iter().chain(pieces).map(|name| Part { name }).collect(),
        })
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        match part.owner() {
            // No pod may outlive its fence.
            Owner::Bench(bench) => self.destroy(bench).await,
            _ => self.delete::<ConfigMap>(&part.name).await,
        }
    }
}
