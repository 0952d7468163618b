//! Copies of the repositories that recipes come from.
//!
//! Reading a lab never touches the network: it notes the commits that it lacks, threads fetch
//! those, and the lab is read again. So a host that hangs holds up no other role. Each URL has a
//! copy of its own, so that knowing a private commit's id doesn't let another URL read it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use git2::{Oid, Repository};
use parking_lot::{Condvar, Mutex};
use sha2::{Digest, Sha256};

use super::bare::Bare;
use super::source::{Commit, Source};
use super::{Address, Catalog, Hosts, libgit};

const MAX_RUNNING: usize = 16;
const MAX_PAUSE: Duration = Duration::from_mins(5);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pin {
    pub address: Address,
    /// Forty hex digits, in lower case.
    pub commit: String,
}

impl Pin {
    /// Exists once all of the commit is here.
    fn reference(&self) -> String {
        format!("refs/kept/{}", self.commit)
    }
}

/// What one reading of a lab asked for.
#[derive(Clone, Default)]
pub struct Pins {
    used: BTreeSet<Address>,
    /// Those that may be fetched, each with the reason that the reading gave.
    pub lacking: BTreeMap<Pin, String>,
}

#[derive(Clone, Copy, Default)]
pub struct Fetching<'a> {
    /// How long to wait for a commit's first fetch. `None` waits for every fetch to end.
    pub patience: Option<Duration>,
    /// For an unmerged commit: what the lab's own branch uses.
    pub only_as: Option<&'a Pins>,
}

#[derive(Default)]
struct Attempts {
    running: bool,
    failures: u32,
    /// The last one's end and outcome.
    last: Option<(Instant, Result<(), String>)>,
}

pub struct Repositories {
    dir: PathBuf,
    hosts: Box<dyn Hosts>,
    attempts: Mutex<HashMap<Pin, Attempts>>,
    ended: Condvar,
}

pub fn user_cache() -> PathBuf {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    chosen.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("benchyard/recipes")
}

impl Repositories {
    pub fn new(dir: PathBuf, hosts: impl Hosts + 'static) -> Arc<Self> {
        Arc::new(Self { dir, hosts: Box::new(hosts), attempts: Mutex::default(), ended: Condvar::new() })
    }

    /// Has `read` read a lab, and again after fetching what it lacked.
    pub fn load(self: &Arc<Self>, how: Fetching<'_>, read: impl Fn(&Lookup<'_>) -> Result<Catalog>) -> Result<Catalog> {
        let read = || {
            let _git = libgit::enter();
            read(&Lookup { repositories: self, only_as: how.only_as, pins: RefCell::default() })
        };
        let began = Instant::now();
        let first = read()?;
        if first.is_complete() {
            return Ok(first);
        }
        let mut attempts = self.attempts.lock();
        loop {
            self.start(&mut attempts, first.pins(), began);
            let awaited = |pin: &Pin| {
                attempts.get(pin).is_none_or(|tried| tried.running && (tried.failures == 0 || how.patience.is_none()))
            };
            if !first.pins().lacking.keys().any(awaited) {
                break;
            }
            match how.patience {
                Some(patience) if self.ended.wait_until(&mut attempts, began + patience).timed_out() => break,
                Some(_) => {}
                None => self.ended.wait(&mut attempts),
            }
        }
        drop((attempts, first));
        read()
    }

    /// Starts the fetches that are due. True if one has ended otherwise than `pins` say.
    pub fn retry(self: &Arc<Self>, pins: &Pins) -> bool {
        let mut attempts = self.attempts.lock();
        let news =
            pins.lacking.iter().any(|(pin, said)| match attempts.get(pin).and_then(|tried| tried.last.as_ref()) {
                Some((_, Err(why))) => why != said,
                Some((_, Ok(()))) => true,
                None => false,
            });
        if !news {
            self.start(&mut attempts, pins, Instant::now());
        }
        news
    }

    /// Starts those fetches that were due at `now`.
    fn start(self: &Arc<Self>, attempts: &mut HashMap<Pin, Attempts>, pins: &Pins, now: Instant) {
        let is_due = |tried: &Attempts| {
            let pause = (Duration::from_secs(1 << tried.failures.min(16)) / 2).min(MAX_PAUSE);
            !tried.running
                && tried.last.as_ref().is_none_or(|(ended, outcome)| match outcome {
                    // It was here, so someone has cleared the cache.
                    Ok(()) => *ended < now,
                    Err(_) => *ended + pause < now,
                })
        };
        let room = MAX_RUNNING.saturating_sub(attempts.values().filter(|tried| tried.running).count());
        let due: Vec<_> = pins.lacking.keys().filter(|pin| attempts.get(pin).is_none_or(is_due)).take(room).collect();
        for pin in due {
            attempts.entry(pin.clone()).or_default().running = true;
            let (this, pin) = (self.clone(), pin.clone());
            std::thread::spawn(move || {
                let Pin { address, commit } = &pin;
                let outcome = this.fetch(&pin).map_err(|why| format!("can't fetch {commit:.12} of {address}: {why:#}"));
                let mut attempts = this.attempts.lock();
                let tried = attempts.entry(pin).or_default();
                let failures = if outcome.is_ok() { 0 } else { tried.failures + 1 };
                *tried = Attempts { running: false, failures, last: Some((Instant::now(), outcome)) };
                this.ended.notify_all();
            });
        }
    }

    fn copy_of(&self, address: &Address) -> PathBuf {
        self.dir.join(format!("{}.git", hex::encode(&Sha256::digest(address.to_string())[..16])))
    }

    fn fetch(&self, pin: &Pin) -> Result<()> {
        let bare = Bare { dir: self.copy_of(&pin.address), remote: self.hosts.remote(&pin.address)? };
        let absent = pin.address.is_local() && !Path::new(&bare.remote.url).exists();
        ensure!(!absent, "there is nothing at this path; check it");
        bare.create()?;
        bare.signed_in(|repository| {
            let id: Oid = pin.commit.parse()?;
            if repository.find_commit(id).is_err() {
                bare.download(repository, |refs| Ok(Bare::holders(id, refs))).map_err(|error| {
                    match pin.address.is_local() {
                        true => error,
                        false => anyhow!("{error:#} (logins, CAs and proxies go under `git` in the server's settings)"),
                    }
                })?;
            }
            repository.find_commit(id).ok().context("no branch or tag has this commit; check its id, or push it")?;
            repository.reference(&pin.reference(), id, true, "pinned")?;
            Ok(())
        })
    }
}

/// Serves one reading of a lab, whose caller holds libgit2's guard.
pub struct Lookup<'a> {
    repositories: &'a Repositories,
    only_as: Option<&'a Pins>,
    pins: RefCell<Pins>,
}

impl Lookup<'_> {
    pub fn pins(&self) -> Pins {
        self.pins.borrow().clone()
    }

    /// Gives `read` the commit's files, or says why they aren't here.
    pub fn open<T>(&self, pin: &Pin, read: impl FnOnce(&dyn Source) -> T) -> Result<T, String> {
        let (Pin { address, commit }, hosts) = (pin, &self.repositories.hosts);
        let named = hosts.named(address).is_some();
        // Before the cache, so that taking a path out of the settings closes it.
        if !named {
            hosts.remote(address).map_err(|refusal| refusal.to_string())?;
        }
        self.pins.borrow_mut().used.insert(address.clone());
        if let Ok(repository) = &Repository::open_bare(self.repositories.copy_of(address))
            && let Ok(tree) = repository.find_reference(&pin.reference()).and_then(|kept| kept.peel_to_tree())
        {
            return Ok(read(&Commit::new(repository, tree)));
        }
        if !named && self.only_as.is_some_and(|main| !main.used.iter().any(|used| used.is_same_repository(address))) {
            return Err(format!(
                "an unmerged change can't bring in the new repository {address}; \
                 merge it first, or name the repository under `git` in the server's settings"
            ));
        }
        let why = match self.repositories.attempts.lock().get(pin).and_then(|tried| tried.last.as_ref()) {
            Some((_, Err(why))) => why.clone(),
            _ => format!("{commit:.12} of {address} is still being fetched; its roles follow once it is here"),
        };
        self.pins.borrow_mut().lacking.insert(pin.clone(), why.clone());
        Err(why)
    }
}
