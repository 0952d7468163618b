mod placing;
mod pools;
mod sharing;

use super::*;
use crate::store::{Phase, Slot};

/// A world in which work ends only when a test says so.
#[derive(Default)]
struct Yard {
    now: Moment,
    roles: BTreeMap<String, Want>,
    sites: BTreeMap<String, Result<Offer, String>>,
    snapshots: Vec<Snapshot>,
    benches: Vec<Bench>,
    leases: Vec<Lease>,
    cramped: HashSet<BenchId>,
    stuck: HashSet<BenchId>,
    quotas: Quotas,
    fronts: Fronts,
    /// The name of each granted lease, and its benches.
    granted: Vec<(String, Vec<BenchId>)>,
    refused: Vec<String>,
}

fn cpus(cpus: i64) -> Resources {
    Resources { cpus, memory: 0 }
}

impl Yard {
    fn new(capacity: i64) -> Yard {
        Yard::default().with("here", capacity)
    }

    /// Call it before `role`.
    fn with(mut self, site: &str, capacity: i64) -> Yard {
        let offer =
            Offer { capacity: cpus(capacity), limited_by: "it".into(), fingerprint: "f".into(), draining: false };
        self.sites.insert(site.into(), Ok(offer));
        self
    }

    fn role(&mut self, name: &str, version: &str, size: i64, warm: u32, max: Option<u32>) {
        let build = Build {
            version: version.into(),
            size: cpus(size),
            pool: PoolSize { warm, auto: None, max },
            sites: Ok(self.sites.keys().map(|site| (site.clone(), 0)).collect()),
            rebuild_every: None,
            one_off: false,
        };
        self.roles.insert(name.into(), Want { build: Some(build), problems: None });
    }

    fn ask(&mut self, roles: &str) {
        self.ask_as("", roles).name = Some(roles.into());
    }

    /// The lease has the user's name.
    fn ask_as(&mut self, user: &str, roles: &str) -> &mut Lease {
        let slot = |role: &str| Slot { role: role.into(), ..Slot::default() };
        self.now = self.now + Duration::from_micros(1);
        self.leases.push_mut(Lease {
            id: LeaseId::random(),
            name: Some(user.into()),
            owner: user.into(),
            token: user.into(),
            priority: Priority::Normal,
            state: LeaseState::Waiting,
            require_current: false,
            deadline: self.now + Duration::from_secs(3600),
            ttl: crate::units::Span(Duration::from_secs(3600)),
            personal: false,
            tentative: false,
            grace_until: None,
            told_of: Moment::default(),
            shared_with: Vec::new(),
            error: None,
            created_at: self.now,
            slots: roles.split(' ').map(slot).collect(),
        })
    }

    fn plan(&self) -> Plan {
        plan(&World {
            now: self.now,
            roles: &self.roles,
            sites: &self.sites,
            snapshots: &self.snapshots,
            benches: &self.benches,
            cramped: &self.cramped,
            stuck: &self.stuck,
            leases: &self.leases,
            quotas: &self.quotas,
            fronts: &self.fronts,
        })
    }

    fn waiting(&self) -> usize {
        self.leases.iter().filter(|lease| lease.state == LeaseState::Waiting).count()
    }

    /// Why the latest lease waits.
    fn reason(&self) -> String {
        self.plan().reasons.leases[&self.leases.last().unwrap().id].0.reason.clone()
    }

    fn on(&self, site: &str) -> usize {
        self.benches.iter().filter(|bench| self.of(bench).provider == site).count()
    }

    /// Releases leases one by one, and returns the names of the first `count`.
    fn serve(&mut self, count: usize) -> Vec<String> {
        let mut next = |_| {
            self.settle();
            let name = self.granted[0].0.clone();
            self.release(0);
            name
        };
        (0..count).map(&mut next).collect()
    }

    fn snapshot(&mut self, id: SnapshotId) -> &mut Snapshot {
        self.snapshots.iter_mut().find(|snapshot| snapshot.id == id).unwrap()
    }

    fn of(&self, bench: &Bench) -> &Snapshot {
        self.snapshots.iter().find(|snapshot| snapshot.id == bench.snapshot).unwrap()
    }

    fn set(&mut self, id: BenchId, state: BenchState) {
        self.benches.iter_mut().find(|bench| bench.id == id).unwrap().state = state;
    }

    fn add_bench(&mut self, snapshot: SnapshotId, state: BenchState) {
        self.benches.push(Bench {
            id: BenchId::random(),
            snapshot,
            state,
            phase: Phase::Running,
            parked: false,
            created_at: self.now,
        });
    }

    fn count(&self, role: &str, state: BenchState) -> usize {
        self.benches.iter().filter(|bench| bench.state == state && self.of(bench).role == role).count()
    }

    /// Acts until the plan is empty, as the reconciler does.
    fn act(&mut self) {
        for _ in 0..10 {
            self.now = self.now + Duration::from_micros(1);
            let Plan { actions, fronts, .. } = self.plan();
            self.fronts = fronts;
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.apply(action));
            for (site, offer) in &self.sites {
                let there = self.benches.iter().filter(|bench| bench.takes_room() && self.of(bench).provider == *site);
                let used: i64 = there.map(|bench| i64::from(self.of(bench).cpus)).sum();
                assert!(offer.as_ref().map_or(true, |offer| used <= offer.capacity.cpus), "over capacity");
            }
        }
        panic!("the plan never settles: {:?}", self.plan().actions);
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Retire(id) => self.snapshot(id).state = SnapshotState::Retired,
            Action::Create(id) => self.add_bench(id, BenchState::Starting),
            Action::Discard(id, _) => self.set(id, BenchState::Destroying),
            Action::Build { role, site, failures } => {
                let (id, build) = (SnapshotId::random(), self.roles[&role].build.clone().unwrap());
                self.snapshots.push(Snapshot {
                    id,
                    role,
                    version: build.version,
                    lab_commit: String::new(),
                    provider: site,
                    fingerprint: "f".into(),
                    cpus: build.size.cpus as u32,
                    memory: 0,
                    state: SnapshotState::Building,
                    stale: false,
                    origin: None,
                    error: None,
                    failures,
                    retry_at: Moment::default(),
                    applied_at: None,
                    created_at: self.now,
                });
                self.add_bench(id, BenchState::Building);
            }
            Action::Grant(id, site) => {
                let at = self.leases.iter().position(|lease| lease.id == id).unwrap();
                let mut lease = self.leases[at].clone();
                for slot in &mut lease.slots {
                    let on_offer = |bench: &&Bench| {
                        let Snapshot { role, state, provider, .. } = self.of(bench);
                        (bench.state, role, *state, provider)
                            == (BenchState::Warm, &slot.role, SnapshotState::Serving, &site)
                    };
                    let bench = self.benches.iter().find(on_offer).expect("granted without a warm bench").clone();
                    self.set(bench.id, BenchState::Leased);
                    slot.provider = Some(site.clone());
                    (slot.bench, slot.snapshot, slot.phase) =
                        (Some(bench.id), Some(bench.snapshot), Some(Phase::Running));
                }
                self.granted
                    .push((lease.name.clone().unwrap(), lease.slots.iter().filter_map(|slot| slot.bench).collect()));
                self.leases[at] = Lease { state: LeaseState::Active, ..lease };
            }
            Action::PowerOn(bench) => {
                self.shift(bench, Phase::Running);
                self.park(bench, false);
            }
            Action::GiveUp(id) => self.apply(Action::Refuse(id, "gave up".into())),
            Action::Refuse(id, why) => {
                self.leases.retain(|lease| lease.id != id);
                self.refused.push(why);
            }
        }
    }

    fn shift(&mut self, id: BenchId, phase: Phase) {
        self.benches.iter_mut().find(|bench| bench.id == id).unwrap().phase = phase;
        let mut slots = self.leases.iter_mut().flat_map(|lease| &mut lease.slots);
        slots.find(|slot| slot.bench == Some(id)).unwrap().phase = Some(phase);
    }

    fn park(&mut self, id: BenchId, parked: bool) {
        self.benches.iter_mut().find(|bench| bench.id == id).unwrap().parked = parked;
        let mut slots = self.leases.iter_mut().flat_map(|lease| &mut lease.slots);
        slots.find(|slot| slot.bench == Some(id)).unwrap().parked = parked;
    }

    /// Ends, well, the work on one of the benches that have some. False if there is none.
    fn finish(&mut self, pick: usize) -> bool {
        let busy: Vec<_> = self
            .benches
            .iter()
            .filter(|bench| !matches!(bench.state, BenchState::Warm | BenchState::Leased))
            .filter(|bench| bench.state == BenchState::Destroying || !self.cramped.contains(&bench.id))
            .cloned()
            .collect();
        let Some(bench) = busy.get(pick % busy.len().max(1)) else { return false };
        let Snapshot { role, state, provider, .. } = self.of(bench).clone();
        match bench.state {
            BenchState::Destroying => self.benches.retain(|other| other.id != bench.id),
            BenchState::Building => {
                self.snapshot(bench.snapshot).state = SnapshotState::Trial;
                self.set(bench.id, BenchState::Destroying);
            }
            _ => self.set(bench.id, BenchState::Warm),
        }
        if state == SnapshotState::Trial && bench.state == BenchState::Starting {
            self.snapshots
                .iter_mut()
                .filter(|old| old.role == role && old.provider == provider)
                .for_each(|old| old.state = SnapshotState::Retired);
            self.snapshot(bench.snapshot).state = SnapshotState::Serving;
        }
        self.act();
        true
    }

    fn settle(&mut self) {
        self.act();
        assert!((0..1000).any(|_| !self.finish(0)), "the pools never come to rest");
    }

    fn release(&mut self, pick: usize) {
        if !self.granted.is_empty() {
            let (_, benches) = self.granted.remove(pick % self.granted.len());
            self.leases.retain(|lease| lease.slots[0].bench != Some(benches[0]));
            benches.into_iter().for_each(|bench| self.set(bench, BenchState::Destroying));
        }
    }
}
