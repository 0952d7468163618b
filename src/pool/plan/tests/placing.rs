use super::*;

#[test]
fn a_role_is_built_for_a_second_provider_only_when_the_first_is_full() {
    let mut yard = Yard::new(3).with("there", 2);
    for (warm, expected) in [(3, [3, 0]), (4, [3, 1])] {
        yard.role("r", "1", 1, warm, None);
        yard.settle();
        assert_eq!([yard.on("here"), yard.on("there")], expected);
    }
}

#[test]
fn among_providers_with_the_snapshot_the_emptiest_is_taken() {
    let mut yard = Yard::new(4).with("there", 4);
    for warm in [5, 0, 4] {
        yard.role("r", "1", 1, warm, None);
        yard.settle();
    }
    assert_eq!([yard.on("here"), yard.on("there")], [2, 2]);
}

#[test]
fn a_lease_stays_on_one_provider_even_if_warm_benches_are_on_two() {
    let mut yard = Yard::new(2).with("there", 1);
    yard.role("r", "1", 1, 3, None);
    yard.settle();
    yard.ask("r");
    yard.ask("r r");
    yard.ask("r r r");
    yard.settle();
    assert_eq!(
        yard.refused,
        [
            "the lease needs 3 CPUs and 0B on one provider, but here has 2 CPUs and 0B (raise it), and there has 1 CPU and 0B (raise it)"
        ]
    );
    yard.release(0);
    yard.settle();
    assert_eq!(yard.granted[0].0, "r r");
}

#[test]
fn roles_with_no_provider_in_common_are_refused() {
    let mut yard = Yard::new(2).with("there", 2);
    for (role, site) in [("a", "here"), ("b", "there")] {
        yard.role(role, "1", 1, 0, None);
        yard.roles.get_mut(role).unwrap().build.as_mut().unwrap().sites = Ok([(site.into(), 0)].into());
    }
    yard.ask("a b");
    yard.settle();
    assert!(yard.refused[0].contains("role a runs on here, role b runs on there"), "{:?}", yard.refused);
}

#[test]
fn a_draining_provider_keeps_only_its_leases() {
    let mut yard = Yard::new(4).with("there", 3);
    yard.role("r", "1", 1, 2, None);
    yard.ask("r");
    yard.settle();
    assert_eq!([yard.on("here"), yard.on("there")], [3, 0]);
    yard.sites.get_mut("here").unwrap().as_mut().unwrap().draining = true;
    yard.settle();
    assert_eq!([yard.on("here"), yard.on("there"), yard.count("r", BenchState::Leased)], [1, 2, 1]);
}

#[test]
fn a_stopped_bench_frees_its_room_and_gets_it_back_first() {
    let mut yard = Yard::new(1);
    yard.role("r", "1", 1, 0, None);
    yard.ask_as("tester", "r");
    yard.settle();
    let bench = yard.granted[0].1[0];
    yard.shift(bench, Phase::Stopped);
    (0..2).for_each(|_| _ = yard.ask_as("ci", "r"));
    yard.settle();
    yard.shift(bench, Phase::Waiting);
    yard.settle();
    assert_eq!((yard.granted.len(), yard.leases[0].slots[0].phase), (2, Some(Phase::Waiting)));
    yard.release(1);
    yard.settle();
    assert_eq!((yard.waiting(), yard.leases[0].slots[0].phase), (1, Some(Phase::Running)));
}

#[test]
fn idle_benches_give_way_one_at_a_time_where_the_provider_has_no_room() {
    let mut yard = Yard::new(8);
    yard.role("idle", "1", 1, 3, None);
    yard.role("r", "1", 1, 0, None);
    yard.ask("r");
    yard.serve(1);
    yard.settle();
    yard.ask("r");
    yard.act();
    yard.cramped.insert(yard.benches.last().unwrap().id);
    yard.ask("r");
    yard.act();
    let counts = [("idle", BenchState::Destroying), ("idle", BenchState::Starting), ("r", BenchState::Starting)];
    assert_eq!(counts.map(|(role, state)| yard.count(role, state)), [1, 0, 1]);
    yard.leases.clear();
    yard.act();
    assert_eq!(yard.count("r", BenchState::Starting), 0, "nobody wants it any more");
}

#[test]
fn a_new_version_that_finds_no_room_takes_nothing_down() {
    let mut yard = Yard::new(16);
    ["r", "other"].into_iter().for_each(|role| yard.role(role, "1", 1, 1, None));
    yard.settle();
    yard.role("r", "2", 8, 1, None);
    yard.act();
    while yard.benches.last().is_none_or(|bench| bench.state != BenchState::Starting) {
        yard.finish(0);
    }
    yard.cramped.insert(yard.benches.last().unwrap().id);
    yard.snapshots.last_mut().unwrap().failures = 1;
    ["r", "r", "r", "other"].into_iter().for_each(|role| yard.ask(role));
    yard.settle();
    assert_eq!((yard.granted.len(), yard.count("other", BenchState::Warm)), (4, 1));
}

#[test]
fn nobody_waits_for_a_bench_that_cannot_be_destroyed() {
    let mut yard = Yard::new(2);
    yard.role("idle", "1", 1, 1, None);
    yard.role("r", "1", 1, 0, None);
    yard.ask("r");
    yard.settle();
    let leased = yard.granted[0].1[0];
    yard.release(0);
    yard.ask("r");
    assert_eq!(yard.plan().actions, []);
    yard.stuck.insert(leased);
    assert!(matches!(yard.plan().actions[..], [Action::Discard(_, BenchState::Warm)]));
}

#[test]
fn a_stuck_bench_that_fills_max_is_named() {
    let mut yard = Yard::new(8);
    yard.role("r", "1", 1, 0, Some(1));
    yard.ask("r");
    yard.settle();
    yard.stuck.insert(yard.granted[0].1[0]);
    yard.release(0);
    yard.ask("r");
    assert!(yard.reason().contains("with 0 leased and 1 that resist being destroyed"), "{}", yard.reason());
}

#[test]
fn a_large_stopped_bench_is_not_starved_by_small_ones() {
    let mut yard = Yard::new(2);
    yard.role("large", "1", 2, 0, None);
    yard.role("small", "1", 1, 0, None);
    yard.ask("large");
    yard.settle();
    let bench = yard.granted.remove(0).1[0];
    yard.shift(bench, Phase::Stopped);
    (0..9).for_each(|_| yard.ask("small"));
    yard.settle();
    yard.shift(bench, Phase::Waiting);
    yard.serve(2);
    yard.settle();
    assert_eq!(yard.leases[0].slots[0].phase, Some(Phase::Running));
}
