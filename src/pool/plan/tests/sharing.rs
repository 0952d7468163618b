use super::*;
use crate::store::Holder;

fn one_bench_at_a_time(roles: usize) -> Yard {
    let mut yard = Yard::new(1);
    (0..roles).for_each(|role| yard.role(&role.to_string(), "1", 1, 0, None));
    yard
}

#[test]
fn five_hundred_queued_runs_delay_a_tester_by_one_turn() {
    for roles in [1, 20] {
        let mut yard = one_bench_at_a_time(roles);
        (0..500).for_each(|run| _ = yard.ask_as("nightly", &(run % roles).to_string()));
        yard.settle();
        yard.ask_as("tester", "0");
        assert_eq!(yard.serve(4), ["nightly", "nightly", "tester", "nightly"]);
    }
}

#[test]
fn users_alternate_and_a_higher_priority_goes_first() {
    let mut yard = one_bench_at_a_time(1);
    for user in ["low", "a", "a", "a", "b", "b", "high"] {
        let priority = [("low", Priority::Low), ("high", Priority::High)].into_iter().find(|(name, _)| *name == user);
        yard.ask_as(user, "0").priority = priority.map_or(Priority::Normal, |(_, priority)| priority);
    }
    assert_eq!(yard.serve(7), ["high", "a", "b", "a", "b", "a", "low"]);
}

#[test]
fn a_lease_of_several_is_not_starved_by_a_stream_of_single_ones() {
    let mut yard = Yard::new(3);
    yard.role("r", "1", 1, 0, None);
    (0..50).for_each(|_| _ = yard.ask_as("nightly", "r"));
    yard.settle();
    yard.ask_as("tester", "r r r");
    assert_eq!(yard.serve(5), ["nightly", "nightly", "nightly", "nightly", "tester"]);
}

#[test]
fn a_request_that_is_stalled_does_not_use_up_its_users_turn() {
    let mut yard = Yard::new(2);
    yard.role("rare", "1", 1, 0, Some(1));
    yard.role("r", "1", 1, 0, None);
    yard.ask_as("holder", "rare");
    (0..9).for_each(|_| _ = yard.ask_as("nightly", "r"));
    yard.settle();
    yard.granted.retain(|(name, _)| name != "holder");
    yard.ask_as("tester", "rare");
    yard.ask_as("tester", "r");
    assert_eq!(yard.serve(3), ["nightly", "nightly", "tester"]);
}

#[test]
fn a_quota_holds_back_only_its_holder() {
    let mut yard = Yard::new(4);
    yard.role("r", "1", 1, 0, None);
    yard.quotas = Quotas([(Holder::EachUser, 2), (Holder::User("b".into()), 3), (Holder::Token("b".into()), 1)].into());
    ["a", "a", "a", "b", "b"].into_iter().for_each(|user| _ = yard.ask_as(user, "r"));
    yard.settle();
    assert!(yard.reason().starts_with("token b may have 1 at a time"));
    assert_eq!((yard.benches.len(), yard.waiting()), (3, 2));
    yard.ask_as("c", "r r r");
    yard.ask_as("c", "r");
    yard.settle();
    assert_eq!(yard.refused, ["the lease asks for 3, but the quota of user c is 2; ask an admin"]);
    assert_eq!(yard.granted.last().unwrap().0, "c");
}

#[test]
fn requests_beyond_a_tokens_quota_leave_its_user_the_rest() {
    let mut yard = Yard::new(8);
    yard.role("r", "1", 1, 0, None);
    yard.quotas = Quotas([(Holder::User("qa".into()), 3), (Holder::Token("qa".into()), 1)].into());
    (0..9).for_each(|_| _ = yard.ask_as("qa", "r"));
    let lease = yard.ask_as("qa", "r r");
    (lease.token, lease.priority) = ("laptop".into(), Priority::Low);
    yard.settle();
    assert_eq!(yard.count("r", BenchState::Leased), 3);
}

#[test]
fn a_parked_bench_leaves_its_place_in_max_and_gets_the_next_one() {
    let mut yard = Yard::new(8);
    yard.role("r", "1", 1, 1, Some(1));
    yard.ask_as("person", "r");
    yard.settle();
    let bench = yard.granted.remove(0).1[0];
    let expire = |yard: &mut Yard| {
        yard.shift(bench, Phase::Stopped);
        yard.park(bench, true);
        yard.settle();
    };
    let phase = |yard: &Yard| yard.leases[0].slots[0].phase.unwrap();

    // An idle bench gives way to it.
    expire(&mut yard);
    assert_eq!(yard.count("r", BenchState::Warm), 1);
    yard.shift(bench, Phase::Waiting);
    yard.settle();
    assert_eq!((phase(&yard), yard.benches.len()), (Phase::Running, 1));

    // A leased one doesn't, but the queue does.
    expire(&mut yard);
    (0..3).for_each(|_| _ = yard.ask_as("ci", "r"));
    yard.settle();
    yard.shift(bench, Phase::Waiting);
    yard.settle();
    assert!(yard.plan().reasons.leases[&yard.leases[0].id].0.reason.contains("at its `max` of 1"));
    yard.release(0);
    yard.settle();
    assert_eq!((phase(&yard), yard.benches.len(), yard.waiting()), (Phase::Running, 1, 2));
}

#[test]
fn a_spare_lease_takes_only_free_room_and_is_asked_to_leave_for_others() {
    for (capacity, max, wanted) in [(2, None, "other"), (8, Some(1), "r")] {
        let mut yard = Yard::new(capacity);
        yard.role("r", "1", 2, 0, max);
        yard.role("other", "1", 1, 0, None);
        (0..2).for_each(|_| yard.ask_as("jobs", "r").priority = Priority::Spare);
        yard.settle();
        assert!(yard.waiting() == 1 && yard.plan().reasons.in_the_way.is_empty());
        yard.ask(wanted);
        assert_eq!(yard.plan().reasons.in_the_way, [yard.leases[0].id].into());
    }
    let mut yard = Yard::new(2);
    yard.role("r", "1", 1, 0, None);
    yard.role("warm", "1", 1, 2, None);
    yard.settle();
    yard.ask_as("jobs", "r").priority = Priority::Spare;
    yard.settle();
    assert_eq!((yard.waiting(), yard.count("warm", BenchState::Warm)), (1, 2));
}
