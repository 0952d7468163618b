use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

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

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Whatever happens in whichever order: no more than the capacity and `max`, and everybody is served.
    #[test]
    fn limits_hold_and_every_lease_is_served(capacity in 4..9i64, second in 0..6i64, events in prop::collection::vec((0..8, 0..60usize), 0..80)) {
        let roles = [("a", 1, 2, Some(3)), ("b", 2, 1, None), ("c", 1, 0, Some(1))];
        let mut yard = Yard::new(capacity).with("there", second);
        roles.into_iter().for_each(|(name, size, warm, max)| yard.role(name, "0", size, warm, max));
        for (event, pick) in events {
            match event {
                0 | 1 => _ = yard.ask_as(&(pick % 5).to_string(), ["a", "b", "c", "a b", "b c a", "a a"][pick % 6]),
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
        prop_assert_eq!((yard.waiting(), &yard.refused[..]), (0, &[][..]));
        prop_assert_eq!([yard.count("a", BenchState::Warm), yard.count("b", BenchState::Warm), yard.count("c", BenchState::Warm)], [2, 1, 0]);
    }
}
