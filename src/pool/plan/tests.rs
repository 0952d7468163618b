use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::store::{LeaseState, Slot};

/// A world on one provider, in which work ends only when a test says so.
#[derive(Default)]
struct Yard {
    now: Moment,
    roles: BTreeMap<String, Want>,
    sites: BTreeMap<String, Result<Offer, String>>,
    snapshots: Vec<Snapshot>,
    benches: Vec<Bench>,
    waiting: Vec<Lease>,
    /// The roles of each granted lease, and its benches.
    granted: Vec<(String, Vec<BenchId>)>,
    refused: Vec<String>,
}

fn cpus(cpus: i64) -> Resources {
    Resources { cpus, memory: 0 }
}

impl Yard {
    fn new(capacity: i64) -> Yard {
        let offer = Offer { capacity: cpus(capacity), fingerprint: "f".into() };
        Yard { sites: [("here".into(), Ok(offer))].into(), ..Yard::default() }
    }

    fn role(&mut self, name: &str, version: &str, size: i64, warm: u32, max: Option<u32>) {
        let build = Build {
            version: version.into(),
            size: cpus(size),
            pool: PoolSize { warm, auto: None, max },
            sites: Ok(vec!["here".into()]),
            rebuild_every: None,
            one_off: false,
        };
        self.roles.insert(name.into(), Want { build: Some(build), problems: None });
    }

    fn ask(&mut self, roles: &str) {
        let slot = |role: &str| Slot {
            name: String::new(),
            role: role.into(),
            bench: None,
            snapshot: None,
            version: None,
            behind: false,
        };
        self.waiting.push(Lease {
            id: LeaseId::random(),
            name: Some(roles.into()),
            owner: String::new(),
            state: LeaseState::Waiting,
            require_current: false,
            deadline: self.now + Duration::from_secs(3600),
            error: None,
            created_at: self.now,
            slots: roles.split(' ').map(slot).collect(),
        });
    }

    fn plan(&self) -> Plan {
        plan(&World {
            now: self.now,
            roles: &self.roles,
            sites: &self.sites,
            snapshots: &self.snapshots,
            benches: &self.benches,
            waiting: &self.waiting,
        })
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
        self.benches.push(Bench { id: BenchId::random(), snapshot, state, created_at: self.now });
    }

    fn count(&self, role: &str, state: BenchState) -> usize {
        self.benches.iter().filter(|bench| bench.state == state && self.of(bench).role == role).count()
    }

    /// Acts until the plan is empty, as the reconciler does.
    fn act(&mut self) {
        for _ in 0..10 {
            let actions = self.plan().actions;
            if actions.is_empty() {
                return;
            }
            actions.into_iter().for_each(|action| self.apply(action));
            let used: i64 = self.benches.iter().map(|bench| i64::from(self.of(bench).cpus)).sum();
            assert!(used <= self.sites["here"].as_ref().unwrap().capacity.cpus, "over capacity");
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
                    created_at: self.now,
                });
                self.add_bench(id, BenchState::Building);
            }
            Action::Grant(id) => {
                let lease = self.waiting.remove(self.waiting.iter().position(|lease| lease.id == id).unwrap());
                let claim = |slot: &Slot| {
                    let on_offer = |bench: &&Bench| {
                        bench.state == BenchState::Warm
                            && self.of(bench).role == slot.role
                            && self.of(bench).state == SnapshotState::Serving
                    };
                    let bench = self.benches.iter().find(on_offer).expect("granted without a warm bench").id;
                    self.set(bench, BenchState::Leased);
                    bench
                };
                let benches = lease.slots.iter().map(claim).collect();
                self.granted.push((lease.name.unwrap(), benches));
            }
            Action::Refuse(id, why) => {
                self.waiting.retain(|lease| lease.id != id);
                self.refused.push(why);
            }
        }
    }

    /// Ends, well, the work on one of the benches that have some. False if there is none.
    fn finish(&mut self, pick: usize) -> bool {
        let busy: Vec<_> = self
            .benches
            .iter()
            .filter(|bench| !matches!(bench.state, BenchState::Warm | BenchState::Leased))
            .cloned()
            .collect();
        let Some(bench) = busy.get(pick % busy.len().max(1)) else { return false };
        let Snapshot { role, state, .. } = self.of(bench).clone();
        match bench.state {
            BenchState::Destroying => self.benches.retain(|other| other.id != bench.id),
            BenchState::Building => {
                self.snapshot(bench.snapshot).state = SnapshotState::Trial;
                self.set(bench.id, BenchState::Destroying);
            }
            _ => self.set(bench.id, BenchState::Warm),
        }
        if state == SnapshotState::Trial && bench.state == BenchState::Starting {
            self.snapshots.iter_mut().filter(|old| old.role == role).for_each(|old| old.state = SnapshotState::Retired);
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
            self.granted
                .remove(pick % self.granted.len())
                .1
                .into_iter()
                .for_each(|bench| self.set(bench, BenchState::Destroying));
        }
    }
}

#[test]
fn a_large_bench_is_not_starved_by_small_ones() {
    let mut yard = Yard::new(2);
    yard.role("small", "1", 1, 0, None);
    yard.role("large", "1", 2, 0, None);
    ["small", "small", "large", "small"].into_iter().for_each(|roles| {
        yard.ask(roles);
        yard.settle();
    });
    yard.release(0);
    yard.settle();
    assert_eq!(yard.granted.len(), 1, "the room that became free is kept for the large one");
    yard.release(0);
    yard.settle();
    assert_eq!(yard.granted[0].0, "large");
}

#[test]
fn a_rollout_that_does_not_fit_holds_nobody_up() {
    let mut yard = Yard::new(4);
    yard.role("r", "1", 1, 0, None);
    yard.ask("r");
    yard.settle();
    yard.role("r", "2", 4, 0, None);
    yard.ask("r");
    yard.settle();
    assert_eq!(yard.granted.len(), 2);
}

#[test]
fn a_change_to_every_role_leaves_half_the_capacity_serving() {
    let mut yard = Yard::new(4);
    for version in ["1", "2"] {
        yard.settle();
        ["a", "b", "c", "d"].into_iter().for_each(|role| yard.role(role, version, 1, 1, None));
    }
    yard.act();
    while yard.finish(0) {
        let rolling = yard.snapshots.iter().filter(|snapshot| snapshot.state == SnapshotState::Building).count();
        assert!(rolling <= 2, "{rolling} builds at once");
    }
    assert_eq!(
        yard.snapshots
            .iter()
            .filter(|snapshot| snapshot.state == SnapshotState::Serving && snapshot.version == "2")
            .count(),
        4
    );
}

#[test]
fn failing_clones_are_tried_one_at_a_time_after_a_pause() {
    let mut yard = Yard::new(8);
    yard.role("r", "1", 1, 5, None);
    yard.settle();
    yard.benches.clear();
    (yard.snapshots[0].failures, yard.snapshots[0].retry_at) = (1, yard.now + Duration::from_secs(1));
    assert_eq!(yard.plan().actions, []);
    yard.now = yard.snapshots[0].retry_at;
    assert_eq!(yard.plan().actions, [Action::Create(yard.snapshots[0].id)]);
}

#[test]
fn a_snapshot_is_rebuilt_when_it_is_old_or_its_host_has_changed() {
    let rebuild = [Action::Build { role: "r".into(), site: "here".into(), failures: 0 }];
    let mut yard = Yard::new(8);
    yard.role("r", "1", 1, 1, None);
    yard.settle();
    yard.roles.get_mut("r").unwrap().build.as_mut().unwrap().rebuild_every = Some(Duration::from_secs(60));
    assert_eq!(yard.plan().actions, []);
    yard.now = yard.now + Duration::from_secs(60);
    assert_eq!(yard.plan().actions, rebuild);

    yard.role("r", "1", 1, 2, None);
    yard.snapshots[0].fingerprint = "an older QEMU".into();
    let discard = Action::Discard(yard.benches[0].id, BenchState::Warm);
    assert_eq!(yard.plan().actions, [&[discard][..], &rebuild].concat(), "and nothing is cloned from it");
}

#[test]
fn a_second_provider_takes_what_the_first_has_no_room_for() {
    let mut yard = Yard::new(1);
    yard.role("r", "1", 1, 1, None);
    yard.settle();
    yard.sites.insert("there".into(), yard.sites["here"].clone());
    yard.role("r", "1", 1, 2, None);
    yard.roles.get_mut("r").unwrap().build.as_mut().unwrap().sites = Ok(vec!["here".into(), "there".into()]);
    assert_eq!(yard.plan().actions, [Action::Build { role: "r".into(), site: "there".into(), failures: 0 }]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Whatever happens in whichever order: no more than the capacity and `max`, and everybody is served.
    #[test]
    fn limits_hold_and_every_lease_is_served(capacity in 4..9i64, events in prop::collection::vec((0..8, 0..60usize), 0..80)) {
        let roles = [("a", 1, 2, Some(3)), ("b", 2, 1, None), ("c", 1, 0, Some(1))];
        let mut yard = Yard::new(capacity);
        roles.into_iter().for_each(|(name, size, warm, max)| yard.role(name, "0", size, warm, max));
        for (event, pick) in events {
            match event {
                0 | 1 => yard.ask(["a", "b", "c", "a b", "b c a", "a a"][pick % 6]),
                2 => yard.release(pick),
                3 => {
                    let (name, size, warm, max) = roles[pick % 3];
                    yard.role(name, &(pick % 4).to_string(), size, warm, max);
                }
                _ => _ = yard.finish(pick),
            }
            yard.act();
            prop_assert!(yard.count("a", BenchState::Leased) <= 3 && yard.count("c", BenchState::Leased) <= 1);
        }
        for _ in 0..200 {
            yard.settle();
            yard.release(0);
        }
        yard.settle();
        prop_assert_eq!((yard.waiting.len(), &yard.refused[..]), (0, &[][..]));
        prop_assert_eq!([yard.count("a", BenchState::Warm), yard.count("b", BenchState::Warm), yard.count("c", BenchState::Warm)], [2, 1, 0]);
    }
}
