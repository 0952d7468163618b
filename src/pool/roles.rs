//! The roles that the pool goes by: the lab's, with the last valid definition standing in for a
//! broken one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::{Mutex, RwLock};
#[cfg(not(test))]
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::{Pool, Refusal};
use crate::lab::{Catalog, Explanation, Mirror, Problem, Role, Variant};
use crate::moment::Moment;
#[cfg(test)]
use crate::seeded::spawn_blocking;
use crate::settings::Settings;
use crate::store::{Snapshot, Store, Terms};
use crate::yaml::did_you_mean;

/// A role as the lab wants it.
#[derive(Clone)]
pub struct Wanted {
    /// With the commit that it is from. `None` if it has never been valid.
    pub valid: Option<(Arc<Role>, String)>,
    /// What is wrong with it at the lab's head.
    pub problems: Option<String>,
}

impl Wanted {
    fn at(catalog: &Catalog, name: &str) -> Option<Wanted> {
        Some(Wanted::of(catalog, name, catalog.role(name)?))
    }

    fn of(catalog: &Catalog, name: &str, role: Result<Arc<Role>, Vec<Problem>>) -> Wanted {
        let lines = |problems: Vec<Problem>| {
            problems.iter().take(10).map(|problem| format!("\n  {problem}")).collect::<String>()
        };
        match role {
            Ok(role) => Wanted { valid: Some((role, catalog.commit.clone())), problems: None },
            Err(problems) => {
                Wanted { valid: None, problems: Some(format!("role {name} is broken in the lab:{}", lines(problems))) }
            }
        }
    }
}

/// With the time when it was read.
type OtherCommit = (Arc<Catalog>, Moment);

pub struct Roles {
    pub catalog: Catalog,
    pub named: BTreeMap<String, Wanted>,
    /// The other commits that leases have asked for, by their short ids.
    pub others: Arc<Mutex<HashMap<String, OtherCommit>>>,
}

impl Roles {
    pub fn get(&self, name: &str) -> Option<Wanted> {
        match Variant::of(name) {
            variant if variant.is_plain() => self.named.get(name).cloned(),
            Variant { commit: None, .. } => Wanted::at(&self.catalog, name),
            // Its commit is the head's, for the images; the name has the other.
            Variant { commit: Some(commit), .. } => {
                let other = self.others.lock().get(commit)?.0.clone();
                Some(Wanted::of(&self.catalog, name, self.catalog.role_from(&other, name)?))
            }
        }
    }

    pub fn terms(&self, name: &str) -> Terms {
        let Some(Wanted { valid: Some((role, _)), problems }) = self.get(name) else { return Terms::default() };
        Terms { version: problems.is_none().then(|| role.version.clone()), max: role.pool.max }
    }

    pub fn unknown(&self, name: &str) -> Refusal {
        let Variant { role, image, commit, .. } = Variant::of(name);
        let other = commit.and_then(|commit| Some(self.others.lock().get(commit)?.0.clone()));
        let roles: Vec<_> = other.as_deref().unwrap_or(&self.catalog).role_names().collect();
        let (kind, name, known) = match image.filter(|_| roles.contains(&role)) {
            Some(image) => ("image", image, self.catalog.image_names().collect()),
            None => ("role", role, roles),
        };
        let place = match commit {
            Some(commit) if kind == "role" => format!("commit {commit} of the lab"),
            Some(_) => "images come from the lab's main branch alone, which".into(),
            None => "the lab".into(),
        };
        let mut hint = did_you_mean(name, known.iter().copied());
        if hint.is_empty() {
            let some = known.iter().take(12).copied().collect::<Vec<_>>().join(", ");
            hint = format!(
                "; the server reads what is committed, and has: {}",
                if some.is_empty() { "none" } else { &some }
            );
        }
        Refusal::NotFound(format!("{place} has no {kind} `{name}`{hint}"))
    }
}

pub struct Lab {
    pub mirror: Arc<Mirror>,
    roles: RwLock<Arc<Roles>>,
    changes: tokio::sync::watch::Sender<()>,
    fetching: Arc<tokio::sync::Mutex<()>>,
    /// Why the last fetch failed.
    pub error: Mutex<Option<String>>,
    /// Definitions of snapshots that the lab has left behind, by role and version.
    earlier: Mutex<HashMap<(String, String), Arc<Role>>>,
}

async fn catalog_at(mirror: &Arc<Mirror>, commit: &str) -> Result<Catalog> {
    let (mirror, commit) = (mirror.clone(), commit.to_owned());
    spawn_blocking(move || mirror.catalog_within(&commit, std::time::Duration::from_secs(3))).await?
}

async fn load(mirror: &Arc<Mirror>, store: &Store, commit: &str, former: Option<&Roles>) -> Result<Arc<Roles>> {
    let catalog = catalog_at(mirror, commit).await?;
    let (known, mut older) = (store.valid_roles().await?, HashMap::new());
    let mut named = BTreeMap::new();
    for name in catalog.role_names() {
        let Some(mut wanted) = Wanted::at(&catalog, name) else { continue };
        if let Some(commit) = known.get(name).filter(|_| wanted.valid.is_none()) {
            if !older.contains_key(commit) {
                older.insert(commit, catalog_at(mirror, commit).await.ok());
            }
            wanted.valid = older[commit].as_ref().and_then(|catalog| Wanted::at(catalog, name)?.valid);
        }
        named.insert(name.to_owned(), wanted);
    }
    let commits = named.iter().filter_map(|(name, wanted)| Some((name.clone(), wanted.valid.as_ref()?.1.clone())));
    store.set_valid_roles(&commits.collect()).await?;
    info!(commit, roles = named.len(), "read the lab");
    catalog.problems().iter().take(50).for_each(|problem| warn!("{problem}"));
    Ok(Arc::new(Roles { catalog, named, others: former.map(|roles| roles.others.clone()).unwrap_or_default() }))
}

/// The server's copy of the lab.
pub fn open_mirror(settings: &Settings) -> Result<Mirror> {
    Ok(Mirror::open(&settings.data.join("lab.git"), settings.lab.remote()?)?.with_hosts(settings.git.clone()))
}

impl Lab {
    pub async fn open(settings: &Settings, store: &Store) -> Result<Lab> {
        let mirror = Arc::new(open_mirror(settings)?);
        // With a copy at hand, a git server that is down doesn't hold up the start. But a copy that is
        // behind another server's would roll the pools back.
        let (first, reached) = (mirror.clone(), store.followed_commit().await?);
        let commit = spawn_blocking(move || {
            let copy = first.last_fetched().filter(|_| reached.is_none_or(|commit| first.has(&commit)));
            copy.map_or_else(|| first.fetch(), Ok)
        })
        .await??;
        let roles = load(&mirror, store, &commit, None).await?.into();
        Ok(Lab {
            mirror,
            roles,
            changes: Default::default(),
            fetching: Default::default(),
            error: Mutex::default(),
            earlier: Mutex::default(),
        })
    }

    pub fn roles(&self) -> Arc<Roles> {
        self.roles.read().clone()
    }

    /// A commit that a lease has asked for.
    pub async fn other_commit(&self, commit: &str) -> Result<Catalog> {
        let (mirror, roles, commit) = (self.mirror.clone(), self.roles(), commit.to_owned());
        spawn_blocking(move || mirror.catalog_beside(&commit, &roles.catalog)).await?
    }

    /// The definition that a snapshot was built from.
    pub async fn role_of(&self, snapshot: &Snapshot) -> Result<Arc<Role>> {
        let current = self.roles().get(&snapshot.role).and_then(|wanted| wanted.valid).map(|(role, _)| role);
        let key = (snapshot.role.clone(), snapshot.version.clone());
        if let Some(role) =
            current.filter(|role| role.version == snapshot.version).or_else(|| self.earlier.lock().get(&key).cloned())
        {
            return Ok(role);
        }
        let catalog = catalog_at(&self.mirror, &snapshot.lab_commit).await?;
        let found = match Variant::of(&snapshot.role).commit {
            Some(commit) => catalog.role_from(&self.other_commit(commit).await?, &snapshot.role),
            None => catalog.role(&snapshot.role),
        };
        let role = found
            .and_then(Result::ok)
            .with_context(|| format!("role {} is no longer valid at commit {}", snapshot.role, snapshot.lab_commit))?;
        self.earlier.lock().insert(key, role.clone());
        Ok(role)
    }
}

impl Pool {
    /// The lab as it was last read.
    pub fn roles(&self) -> Arc<Roles> {
        self.lab.roles()
    }

    /// Fires whenever [`Self::roles`] gives something new.
    pub fn lab_changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.lab.changes.subscribe()
    }

    /// Whether a secret went into the benches of a snapshot.
    pub async fn holds_secrets(&self, snapshot: crate::ids::SnapshotId) -> Result<bool> {
        let role = self.lab.role_of(&self.store.snapshot(snapshot).await?).await?;
        Ok(role.recipes.iter().flat_map(|recipe| &recipe.steps).any(|step| !step.secrets.is_empty()))
    }

    /// Fetches the lab now.
    pub async fn fetch_lab(&self) -> Result<()> {
        let lab = &self.lab;
        let alone = lab.fetching.clone().lock_owned().await;
        let fetch = async {
            let mirror = lab.mirror.clone();
            // The lock goes with the fetch, which goes on even if its caller gives up.
            let (commit, _alone) = spawn_blocking(move || (mirror.fetch(), alone)).await?;
            let commit = commit?;
            if commit != lab.roles().catalog.commit || lab.mirror.retry(&lab.roles().catalog) {
                let roles = load(&lab.mirror, &self.store, &commit, Some(&lab.roles())).await?;
                *lab.roles.write() = roles;
                self.role_news.notify_one();
                lab.earlier.lock().clear();
                lab.changes.send_replace(());
                self.wake();
            }
            anyhow::Ok(())
        };
        let error = fetch.await.err().map(|error| format!("{error:#}"));
        if std::mem::replace(&mut *lab.error.lock(), error.clone()) != error
            && let Some(error) = &error
        {
            warn!("the lab stays at its last commit: {error}");
        }
        error.map_or(Ok(()), |error| Err(Refusal::Unreachable(error).into()))
    }

    pub(super) async fn follow_lab(self: Arc<Self>) {
        loop {
            // A failure is logged, and shown by `pools`.
            _ = self.fetch_lab().await;
            tokio::time::sleep(self.settings.lab.poll()).await;
        }
    }

    /// Looks in the lab again before calling a role unknown: it may just have been pushed.
    pub(super) async fn require_role(&self, name: &str) -> Result<()> {
        let read = self.read_commit_of(name).await;
        read.map_err(|error| {
            Refusal::NotFound(format!("there is no role {name}; `benchyard pools` lists them ({error:#})"))
        })?;
        if self.lab.roles().get(name).is_none() {
            _ = tokio::time::timeout(std::time::Duration::from_secs(5), self.fetch_lab()).await;
        }
        let roles = self.lab.roles();
        roles.get(name).map(drop).ok_or_else(|| roles.unknown(name).into())
    }

    /// A role as the lab's head defines it.
    pub async fn explain(&self, role: &str) -> Result<Explanation> {
        self.require_role(role).await?;
        let roles = self.lab.roles();
        let explained = roles.catalog.explain(role).ok_or_else(|| roles.unknown(role))?;
        explained.map_err(|broken| Refusal::Invalid(broken.to_string()).into())
    }

    /// Builds a role anew from its image, while its present snapshot keeps serving.
    pub async fn rebuild(&self, role: &str) -> Result<()> {
        _ = self.fetch_lab().await;
        self.require_role(role).await?;
        for provider in self.sites.keys() {
            self.store.start_afresh(role, provider).await?;
        }
        self.store.mark_stale(role).await?;
        self.wake();
        Ok(())
    }
}
