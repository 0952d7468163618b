//! Every query, on whichever database the tests are given.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor, query, query_scalar};

use super::*;
use crate::ids::{BenchId, LeaseId, RunId, ServerId, SnapshotId};
use crate::moment::Moment;

const HOUR: Duration = Duration::from_hours(1);
const END_OF_TIME: Duration = Duration::from_hours(1 << 20);

impl Store {
    /// An empty one: on PostgreSQL under `scripts/postgres with`, else on SQLite.
    pub async fn for_test() -> (tempfile::TempDir, Store) {
        let dir = tempfile::tempdir().unwrap();
        let Ok(url) = std::env::var("BENCHYARD_TEST_POSTGRES") else {
            let store = Store::open(&dir.path().join("db")).await.unwrap();
            return (dir, store);
        };
        let (mut database, me) = (Postgres(url.parse().unwrap()), ServerId::random());
        database.connect().await.unwrap().execute(AssertSqlSafe(format!("CREATE DATABASE test_{me}"))).await.unwrap();
        database.0.set_path(&format!("test_{me}"));
        let mut roster = Roster::open(database.clone()).await.unwrap();
        let lead = roster.look().await.unwrap().lead;
        let epoch = roster.seize(me, &lead).await.unwrap().unwrap();
        (dir, Store::lead(&database, Term::new(epoch, Duration::MAX)).await.unwrap())
    }
}

fn terms(_: &str) -> Terms {
    Terms { version: Some("v1".into()), max: Some(9) }
}

fn wish(name: &str, slots: usize) -> NewLease {
    NewLease {
        id: LeaseId::random(),
        name: Some(name.into()),
        owner: "qa".into(),
        token: "ci".into(),
        priority: Priority::Normal,
        slots: (0..slots).map(|slot| (format!("{name}-{slot}"), "web".into())).collect(),
        ttl: HOUR,
        wait: HOUR,
        require_current: false,
        personal: true,
        tentative: false,
    }
}

fn message(topic: &str, replaces: bool) -> NewMessage {
    let (destination, about, body) = ("chat".into(), "a\0b".into(), "{}".into());
    NewMessage { kind: MessageKind::Notice, destination, topic: topic.into(), replaces, about, body }
}

async fn begin_build(store: &Store) -> Result<Snapshot> {
    let snapshot = Snapshot {
        id: SnapshotId::random(),
        role: "web".into(),
        version: "v1".into(),
        lab_commit: "c1".into(),
        provider: "here".into(),
        fingerprint: "f".into(),
        cpus: 1,
        memory: 1 << 40,
        state: SnapshotState::Building,
        stale: false,
        origin: None,
        error: None,
        failures: 0,
        retry_at: Moment::default(),
        applied_at: None,
        created_at: Moment::now(),
    };
    let builder = BenchId::random();
    store.begin_snapshot(&snapshot, builder).await?;
    assert!(store.move_bench(builder, BenchState::Building, BenchState::Destroying).await?);
    store.forget_bench(builder).await.map(|()| snapshot)
}

async fn warm(store: &Store, count: usize) -> Result<(Snapshot, Vec<BenchId>)> {
    store.claim_provider("here", "host").await?;
    let (snapshot, benches) = (begin_build(store).await?, Vec::from_iter((0..count).map(|_| BenchId::random())));
    store.begin_trial(snapshot.id).await?;
    for &bench in &benches {
        store.begin_bench(bench, snapshot.id).await?;
        store.bench_ready(bench, &snapshot).await?;
    }
    Ok((snapshot, benches))
}

async fn open(store: &Store, new: NewLease) -> Result<Lease> {
    let lease = store.open_lease(new, &terms).await?;
    assert_eq!(format!("{lease:?}"), format!("{:?}", store.lease(lease.id).await?.unwrap()));
    Ok(lease)
}

#[tokio::test]
async fn of_many_who_ask_at_once_no_two_get_the_same_bench() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let (_, benches) = warm(&store, 5).await?;
    let leases = futures_util::future::try_join_all((0..20).map(|n| open(&store, wish(&format!("n{n}"), 1)))).await?;
    let mut given: Vec<_> = leases.iter().filter_map(|lease| lease.slots[0].bench).collect();
    given.sort();
    assert_eq!(given, Vec::from_iter(BTreeSet::from_iter(benches)));
    for taken in ["n1", "n1-0"] {
        assert!(open(&store, wish(taken, 1)).await.unwrap_err().is::<NameTaken>());
    }
    Ok(())
}

#[tokio::test]
async fn a_lease_goes_through_its_phases_its_grace_and_its_end() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let (_, benches) = warm(&store, 4).await?;
    let (now, later) = (Moment::now(), Moment::now() + 3 * HOUR);
    store.set_quota(&Holder::EachUser, Some(1)).await?;
    let single = open(&store, wish("single", 1)).await?;
    let over_quota = open(&store, wish("over", 1)).await?;
    assert_eq!((single.state, over_quota.state), (LeaseState::Active, LeaseState::Waiting));
    store.refuse(over_quota.id, "no\0").await?;
    store.set_quota(&Holder::EachUser, None).await?;
    assert!(store.quotas().await?.0.is_empty());

    let pair = open(&store, wish("pair", 2)).await?;
    store.set_draining("here", true).await?;
    assert!(store.draining().await?.contains("here") && !store.grant(&pair, "here", &terms).await?);
    store.set_draining("here", false).await?;
    assert!(store.grant(&pair, "here", &terms).await? && !store.reset(pair.id, benches[1]).await?);
    for bench in &benches[1..3] {
        assert!(store.move_phase(*bench, Phase::Joining, Phase::Running, Some("a\0note")).await?);
    }
    assert!(store.reset(pair.id, benches[1]).await?);
    assert!(store.grant(&store.find_lease("pair-1").await?.unwrap(), "here", &terms).await?);
    store.lose(benches[2], "gone").await?;
    assert!(
        !store.lose_lease(pair.id, benches[1], "was reset").await?
            && store.lose_lease(pair.id, benches[3], "all gone").await?
    );
    assert_eq!(store.find_lease("pair").await?.unwrap().state, LeaseState::Lost);

    store.postpone_leases(later, 2 * HOUR).await?;
    assert_eq!(store.lease(single.id).await?.unwrap().deadline, single.deadline + 2 * HOUR);
    store.bring_leases_forward(2 * HOUR, HOUR, HOUR).await?;
    assert!(!store.expire(single.id, now).await? && store.begin_grace(single.id, later, later).await?);
    let in_grace = store.lease(single.id).await?.unwrap();
    for _ in 0..2 {
        store.tell_owner(&in_grace, Some(&message("t", false))).await?;
    }
    assert_eq!(store.messages(false, 9).await?.len(), 1);
    assert!(store.move_phase(benches[0], Phase::Stopping, Phase::Stopped, None).await?);
    assert!(
        store.extend(single.id, HOUR).await?
            && store.move_phase(benches[0], Phase::Waiting, Phase::Booting, None).await?
    );
    assert!(!store.bench(benches[0]).await?.unwrap().parked);
    assert!(
        store.share(single.id, "dev").await?
            && store.knows_user("dev").await?
            && store.unshare(single.id, "dev").await?
    );
    assert!(store.expire(single.id, later).await? && store.live_leases().await?.is_empty());
    assert!(store.machines().await?.1.iter().all(|bench| bench.state == BenchState::Destroying));
    Ok(())
}

#[tokio::test]
async fn snapshots_serve_fail_and_retire() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    assert_eq!(store.installation().await?, store.installation().await?);
    assert!(store.is_unused().await? && !store.uses_storage().await?);
    store.begin_using_storage().await?;
    assert!(store.uses_storage().await?);
    let (serving, benches) = warm(&store, 1).await?;
    assert!(store.claim_provider("here", "a").await? < store.claim_provider("here", "b").await?);
    store.set_origin(serving.id, "{}").await?;
    store.set_packages(serving.id, "a\0").await?;
    assert_eq!(store.packages(serving.id).await?.unwrap(), "a\u{fffd}");
    let failed = begin_build(&store).await?;
    store.snapshot_failed(&failed, "broken\0", Moment::now(), false).await?;
    store.mark_stale("web").await?;
    let Snapshot { state, stale, failures, memory, .. } = store.snapshot(failed.id).await?;
    assert_eq!((state, stale, failures, memory), (SnapshotState::Failed, true, 1, 1 << 40));

    let version = |number: i64| StoredVersion {
        role: "web".into(),
        version: format!("v{number}"),
        lab_commit: "c".into(),
        author: "\0".into(),
        subject: "\0".into(),
        committed_at: Moment::now(),
        sources: vec!["roles/web".into()],
    };
    store.add_versions((1..=40).rev().map(version).collect(), "head").await?;
    let (listed, before) = store.role_versions("web").await?;
    assert_eq!(
        (listed.len(), before.unwrap().version, store.followed_commit().await?.unwrap()),
        (30, "v31".into(), "head".into())
    );
    assert_eq!(store.latest_versions().await?["web"], "v1");
    assert_eq!((store.builds_of("web").await?[0].id, store.last_builds().await?.len()), (failed.id, 2));
    let valid = BTreeMap::from([("web".into(), "c1".into())]);
    store.set_valid_roles(&valid).await?;
    assert_eq!(store.valid_roles().await?, valid);

    store.recover().await?;
    assert!(store.move_bench(benches[0], BenchState::Unchecked, BenchState::Destroying).await?);
    store.forget_bench(benches[0]).await?;
    assert!(!store.retire_idle_snapshot(serving.id).await?);
    store.retire_snapshot(failed.id, SnapshotState::Failed).await?;
    assert!(store.idle_snapshots().await?[0].0 == serving.id && store.retire_idle_snapshot(serving.id).await?);
    warm(&store, 1).await?;
    store.forget_provider("here").await?;
    assert!(store.machines().await?.0.is_empty());
    Ok(())
}

#[tokio::test]
async fn runs_take_turns_and_keep_their_tests() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let (snapshot, benches) = warm(&store, 3).await?;
    let of_job = |held| Run {
        job: Some("j".into()),
        lane: Some("l".into()),
        cause: Some("a".into()),
        held,
        ..Run::new(0, "{}".into())
    };
    let (first, second) = (of_job(false), of_job(true));
    for run in [&first, &second] {
        store.open_run(run, None, &terms).await?;
    }
    let mut tx = store.begin().await?;
    assert_eq!(
        (store.approve(&mut tx, second.batch).await?.len(), store.batch(&mut tx, first.batch).await?.len()),
        (1, 1)
    );
    tx.commit().await?;
    store.pin_cause(&first, "b").await?;
    let backlog = store.backlog().await?;
    assert_eq!((backlog.queued_runs, backlog.oldest_lease), (2, None));
    assert!(store.is_queued("j", "l").await? && store.runs_ahead(&second).await? == 1);
    assert!(
        !store.admit(&second, Some(1), &wish("a", 1), &terms).await?
            && store.admit(&first, Some(1), &wish("b", 1), &terms).await?
    );
    store.retry_run(&store.run(first.id).await?.unwrap(), "{}").await?;
    assert!(store.admit(&first, None, &wish("c", 1), &terms).await?);

    let test = |number: u32| StoredTest {
        suite: "suite".into(),
        name: format!("test {number}\0"),
        outcome: 1,
        millis: number,
        details: number.is_multiple_of(2).then(|| "{}".into()),
    };
    let (tests, mut tx) = (store.pack_tests((0..250).map(test).collect()), store.begin().await?);
    store.advance_run(&mut tx, first.id, (benches[1], snapshot.id), "{}").await?;
    let fate = LeaseFate::Kept { until: Moment::now() + HOUR, cap: 1 };
    let finished = store
        .finish_run(&mut tx, first.id, RunState::Failed, fate, &tests, |kept| Ok(kept.to_string()))
        .await?
        .unwrap();
    assert_eq!(store.supersede(&mut tx, "j", "l", "newer").await?, [second.id]);
    tx.commit().await?;
    assert_eq!((finished.summary.unwrap(), finished.cause.unwrap()), ("true".into(), "b".into()));
    let read = store.unpack_tests(&store.packed_tests(first.id).await?).await?;
    assert_eq!((read.len(), &read[248]), (250, &StoredTest { name: "test 248\u{fffd}".into(), ..test(248) }));
    assert!(store.unpack_tests(&[]).await?.is_empty());

    let ids = |runs: Vec<Run>| runs.iter().map(|run| run.id).collect::<Vec<RunId>>();
    let narrow =
        RunFilter { job: Some("j"), state: Some(RunState::Failed), before: Some(second.id), ..RunFilter::default() };
    assert_eq!(ids(store.runs(RunFilter::default(), 9).await?), [second.id, first.id]);
    assert_eq!([ids(store.runs(narrow, 9).await?), ids(store.runs_before(&second, 9).await?)], [[first.id]; 2]);
    assert!(store.runs_before(&Run::new(0, String::new()), 9).await?.is_empty());
    assert_eq!([ids(store.unfinished_runs().await?), store.unfinished_run_ids().await?], [[second.id]; 2]);

    let [(run, at)] = store.unmeasured_runs(Moment::default()).await?[..] else { panic!("not just one") };
    store.add_blobs(&[(run, at, Blob::Log, 1 << 33)]).await?;
    assert_eq!(store.blobs(Blob::Log).await?, (1 << 33, vec![(run, at, 1 << 33)]));
    store.expire_blob(run, Blob::Log).await?;
    store.blob_removed(run, Blob::Log).await?;
    assert!(store.blob_expired_at(run, Blob::Log).await?.is_some() && store.blobs(Blob::Log).await?.0 == 0);
    Ok(())
}

#[tokio::test]
async fn shards_are_no_runs_of_their_own_and_agree_on_one_split() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let run = Run { job: Some("j".into()), ..Run::new(0, String::new()) };
    let shards = |names: [&str; 2]| {
        let shard = |(after, name)| {
            let (lease, created_at) = (wish(name, 1), run.created_at + Duration::from_micros(after));
            (Run { parent: Some(run.id), lease: Some(lease.id), created_at, ..Run::new(0, String::new()) }, lease)
        };
        (1..).zip(names).map(shard).collect::<Vec<_>>()
    };
    store.open_run(&run, None, &terms).await?;
    for names in [["a", "b"], ["again", "too"]] {
        store.admit_shards(&run, Some(1), &shards(names), &terms).await?;
    }
    let [first, second] = &store.shards(run.id).await?[..] else { panic!("not two shards") };
    assert_eq!((store.runs(RunFilter::default(), 9).await?.len(), store.backlog().await?.queued_runs), (1, 1));
    assert!(store.has_waiting_shard(run.id).await?);

    for (count, files) in [(2, "first"), (1, "late")] {
        store.offer_split(run.id, count, files).await?;
    }
    assert_eq!(store.split(run.id).await?.unwrap(), "first");

    let mut tx = store.begin().await?;
    for (shard, name) in [(second, "two"), (first, "one")] {
        let test =
            StoredTest { suite: "s".into(), name: name.into(), outcome: 1, millis: 1, details: Some(name.into()) };
        let pack = store.pack_tests(vec![test]);
        store.finish_run(&mut tx, shard.id, RunState::Failed, LeaseFate::Released, &pack, |_| Ok("{}".into())).await?;
        store.put_file_durations(&mut tx, "j", &[("f".into(), name.len() as u64), (name.into(), u64::MAX)]).await?;
    }
    store.forget_split(&mut tx, run.id).await?;
    tx.commit().await?;
    let tests = store.unpack_tests(&store.packed_tests(run.id).await?).await?;
    let read: Vec<_> = tests.iter().map(|test| (&*test.name, test.details.as_deref())).collect();
    assert_eq!(read, [("one", Some("one")), ("two", Some("two"))]);
    assert_eq!((store.split(run.id).await?, store.needed_shards(run.id).await?), (None, Some(2)));
    assert!(store.cancel_shards(run.id, "late").await?.is_empty() && !store.has_waiting_shard(run.id).await?);
    assert_eq!((store.file_durations("j").await?.len(), store.file_durations("other").await?.len()), (3, 0));
    store.forget_file_durations(Moment::now() + HOUR).await?;
    assert!(store.file_durations("j").await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn what_a_job_has_seen_changes_only_from_what_is_stored() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    store.pause("j", "qa").await?;
    store.pause("j", "dev").await?;
    let mut tx = store.begin().await?;
    for (key, from, to, swapped) in [
        ("git é", None, Some("1"), true),
        ("git é", None, Some("2"), false),
        ("git é", Some("1"), Some("3"), true),
        ("Git x", None, Some("4"), true),
        ("Git x", Some("5"), None, false),
    ] {
        assert_eq!(store.swap_observed(&mut tx, ("j", key), from, to).await?, swapped);
    }
    for (lane, event, at) in [("a", "new", 2), ("a", "old", 1), ("b", "dropped", 3)] {
        store.defer(&mut tx, ("j", lane), event, Moment::from_micros(at)).await?;
    }
    assert_eq!(store.paused_by(&mut tx, "j").await?.unwrap(), "qa");
    tx.commit().await?;
    assert_eq!(store.observed("j", "git ").await?, [("git é".into(), "3".into())].into());
    assert_eq!((store.all_observed("Git").await?.len(), store.pauses().await?.len()), (1, 1));
    store.drop_deferred("b").await?;
    assert_eq!(store.resume(&mut store.begin().await?, "j").await?, ["new"]);
    Ok(())
}

#[tokio::test]
async fn messages_leave_in_order_and_are_forgotten() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let (old, new) = (store.post(&message("t", false)).await?, store.post(&message("t", true)).await?);
    assert_eq!(store.message(old).await?.unwrap().state, MessageState::Replaced);
    let hold_until = Moment::now() + HOUR;
    store.record_attempt(new, &Attempt::Again { error: "\0".into(), at: Moment::now(), hold_until }).await?;
    assert_eq!(store.next_messages().await?[0].1, hold_until);
    assert!(store.retry_message(new).await? && store.next_messages().await?[0].1 < hold_until);
    store.withdraw_message(new).await?;
    for forget in [false, true, false] {
        store.report_broken_change("c", &message("u", false)).await?;
        store.forget_broken_changes(if forget { hold_until } else { Moment::default() }).await?;
    }
    store.forget_messages(hold_until).await?;
    assert_eq!([store.messages(true, 9).await?.len(), store.messages(false, 9).await?.len()], [2, 2]);
    Ok(())
}

#[tokio::test]
async fn people_have_passes_tokens_and_a_record() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    for name in ["b", "a-z", "Z", "ab"] {
        assert!(
            store.add_account(&Account { name: name.into(), subject: Some(name.into()), ..Account::default() }).await?
        );
    }
    assert_eq!(
        Vec::from_iter(store.accounts().await?.into_iter().map(|account| account.name)),
        ["Z", "a-z", "ab", "b"]
    );
    store.change_account("b", Some(("b@example.com", true)), Some(Access::Admin), None).await?;
    store.change_account("b", None, None, Some(false)).await?;
    store.set_password("b", Some("hash")).await?;
    assert_eq!(
        (store.account("b").await?.unwrap().access, store.email_of("b").await?.is_some()),
        (Access::Admin, true)
    );
    let site = Purpose::Site(BenchId::random());
    let (link, pass) = (store.issue_pass("b", Purpose::SignIn, HOUR).await?, store.issue_pass("b", site, HOUR).await?);
    store.drop_site_passes("b").await?;
    assert!(
        store.pass_holder(&pass, site).await?.is_none() && store.redeem_pass(&link, Purpose::SignIn).await?.is_some()
    );
    assert!(store.redeem_pass(&link, Purpose::SignIn).await?.is_none());

    let token = |name: &str, kind| Token { name: name.into(), user: "b".into(), kind, ..Token::default() };
    let secret = store.add_token(&token("own", TokenKind::Personal)).await?.unwrap();
    store.add_token(&token("ci", TokenKind::Ci)).await?;
    assert_eq!(store.token(&secret).await?.unwrap().name, "own");
    store.put_out("b").await?;
    assert!(store.revoke_token("ci").await? && store.tokens().await?.is_empty());

    let entry = |user: &str, at| AuditEntry { user: user.into(), subject: "\0".into(), at, ..AuditEntry::default() };
    let now = Moment::now();
    store.add_to_audit(&[entry("a", Moment::default()), entry("a", now), entry("b", now + END_OF_TIME)], now).await?;
    let positions = |entries: Vec<AuditEntry>| Vec::from_iter(entries.iter().map(|entry| entry.position));
    assert_eq!(
        (positions(store.audit(None, None, 9).await?), positions(store.audit(Some("a"), Some(3), 9).await?)),
        (vec![3, 2], vec![2])
    );
    Ok(())
}

#[tokio::test]
async fn after_a_restore_only_what_was_there_then_is_a_stray() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let (_, benches) = warm(&store, 2).await?;
    let kept = open(&store, wish("kept", 1)).await?;
    store.installation().await?;
    store.mark_restored().await?;
    assert!(store.lease(kept.id).await?.unwrap().deadline > kept.deadline);
    store.claim_provider("added", "host").await?;
    assert_eq!(store.strays("added", &[benches[1]].into()).await?.len(), 1);
    assert_eq!(Vec::from_iter(store.machines().await?.1.iter().map(|bench| bench.id)), benches[..1]);
    let (then, later) = (BTreeSet::from([benches[1]]), BTreeSet::from([benches[1], BenchId::random()]));
    assert_eq!([store.strays("here", &then).await?, store.strays("here", &later).await?], [then.clone(), then]);
    store.set_strays("here", &BTreeSet::new()).await?;
    assert!(store.strays("here", &later).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_copy_holds_every_row() -> Result<()> {
    let (dir, to) = Store::for_test().await;
    let from = Store::open(&dir.path().join("from")).await?;
    warm(&from, 60).await?;
    let (installation, lease) = (from.installation().await?, open(&from, wish("kept", 1)).await?);
    to.fill_from(&from).await?;
    assert_eq!(format!("{:?}", to.machines().await?), format!("{:?}", from.machines().await?));
    assert_eq!(
        (format!("{:?}", to.live_leases().await?), to.installation().await?),
        (format!("{:?}", [lease]), installation)
    );
    Ok(())
}

#[tokio::test]
async fn each_released_format_opens_whole_and_a_newer_one_does_not() -> Result<()> {
    let versions = |migrations: &Migrator| Vec::from_iter(migrations.iter().map(|migration| migration.version));
    assert_eq!(versions(&sqlite::MIGRATIONS), versions(&postgres::MIGRATIONS));
    // A released migration never changes: databases hold its checksum.
    assert_eq!(hex::encode(&sqlite::MIGRATIONS.iter().next().unwrap().checksum[..8]), "193c05829c583c3e");
    for version in versions(&sqlite::MIGRATIONS) {
        let dir = tempfile::tempdir()?;
        let (file, former) = (dir.path().join("db"), sqlite::connect(&dir.path().join("db")).await?);
        sqlite::MIGRATIONS.run_to(version, &former).await?;
        query("INSERT INTO providers (name, owner, epoch, draining) VALUES ('here', 'host', 1, 1)")
            .execute(&former)
            .await?;
        let store = Store::open(&file).await?;
        assert!(
            store.draining().await?.contains("here")
                && store.strays("here", &[BenchId::random()].into()).await?.is_empty()
        );

        let newer = "UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1 RETURNING version";
        query_scalar::<_, i64>(newer).fetch_all(&former).await?;
        assert!(format!("{:#}", Store::open(&file).await.err().unwrap()).contains("a newer Benchyard has written it"));
    }
    Ok(())
}

async fn open_together(store: &Store, wishes: impl IntoIterator<Item = NewLease>) -> Vec<Result<Lease>> {
    futures_util::future::join_all(wishes.into_iter().map(|new| open(store, new))).await
}

fn granted(outcomes: &[Result<Lease>]) -> Vec<Option<bool>> {
    outcomes.iter().map(|outcome| outcome.as_ref().ok().map(|lease| lease.state == LeaseState::Active)).collect()
}

#[tokio::test]
async fn requests_in_one_batch_fare_as_they_would_one_by_one() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    warm(&store, 12).await?;
    let wishes = [("a", 1), ("a", 1), ("b", 1), ("b-0", 1)].map(|(name, slots)| wish(name, slots));
    let outcomes = open_together(&store, wishes).await;
    assert_eq!(granted(&outcomes), [Some(true), None, Some(true), None]);
    assert!(outcomes[3].as_ref().unwrap_err().to_string().contains("`b-0` is taken"));

    let outcomes = open_together(&store, [wish("c", 1), wish("pair", 2), wish("later", 1)]).await;
    assert_eq!(granted(&outcomes), [Some(true), Some(false), Some(false)]);
    for waiting in &outcomes[1..] {
        store.release(waiting.as_ref().unwrap().id).await?;
    }
    // The role's `max` is 9.
    let outcomes = open_together(&store, (0..8).map(|n| wish(&format!("n{n}"), 1))).await;
    assert_eq!(granted(&outcomes), Vec::from_iter((0..8).map(|n| Some(n < 6))));
    Ok(())
}

#[tokio::test]
async fn a_quota_holds_within_a_batch_and_follows_releases_and_changes() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    warm(&store, 9).await?;
    let (token, unnamed) = (Holder::Token("ci".into()), || NewLease { name: None, ..wish("any", 1) });
    let first = open(&store, unnamed()).await?;
    let fits = async |count| {
        let outcomes = open_together(&store, (0..count).map(|_| unnamed())).await;
        let (active, waiting): (Vec<_>, Vec<_>) = outcomes.into_iter().flatten().partition(Lease::is_usable);
        for lease in waiting {
            store.release(lease.id).await.unwrap();
        }
        active.len()
    };
    store.set_quota(&token, Some(3)).await?;
    assert_eq!((fits(4).await, fits(1).await), (2, 0));
    store.release(first.id).await?;
    assert_eq!(fits(2).await, 1);
    store.set_quota(&token, Some(5)).await?;
    assert_eq!(fits(3).await, 2);
    Ok(())
}

#[tokio::test]
async fn a_token_that_was_in_use_stops_working_once_it_is_removed() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    store.add_account(&Account { name: "qa".into(), subject: Some("issuer 1".into()), ..Account::default() }).await?;
    for name in ["revoked", "put-out"] {
        let token = Token { name: name.into(), user: "qa".into(), kind: TokenKind::Personal, ..Token::default() };
        let secret = store.add_token(&token).await?.unwrap();
        assert!(store.token(&secret).await?.is_some());
        match name {
            "revoked" => assert!(store.revoke_token(name).await?),
            _ => store.put_out("issuer 1").await?,
        }
        assert!(store.token(&secret).await?.is_none(), "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_role_that_has_started_afresh_builds_on_no_older_layer() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    store.claim_provider("here", "host").await?;
    let snapshot = begin_build(&store).await?.id;
    let layer = |number, applied_at| Layer {
        id: crate::ids::FreezeId { snapshot, number },
        provider: "here".into(),
        digest: "d".into(),
        role: "web".into(),
        hostname: "h".into(),
        facts: "f\0".into(),
        origin: format!("o{number}"),
        depth: 1,
        size: None,
        applied_at,
        used_at: Moment::now(),
    };
    // As if the clock had been set back since.
    let old = layer(0, Moment::now() + HOUR);
    store.add_layer(&old).await?;
    assert!(store.build_on_layer(snapshot, ["web"; 2], &old).await?);
    store.start_afresh("web", "here").await?;
    store.mark_stale("web").await?;
    let building = store.snapshot(snapshot).await?;
    assert_eq!((building.stale, building.applied_at, building.origin), (true, Some(old.applied_at), Some("o0".into())));
    for (names, usable) in [(["web"; 2], false), (["web@alpine", "web"], false), (["db"; 2], true)] {
        assert_eq!(store.build_on_layer(snapshot, names, &old).await?, usable, "{names:?}");
    }

    let new = layer(1, store.fresh_start(["web"; 2], "here").await?);
    store.add_layer(&new).await?;
    store.add_layer(&layer(2, old.applied_at)).await?;
    store.set_layer_size(new.id, 7).await?;
    assert_eq!(store.layer("here", "d").await?.map(|layer| (layer.id, layer.size)), Some((new.id, Some(7))));
    assert!(
        store.build_on_layer(snapshot, ["web"; 2], &new).await?
            && !store.build_on_layer(snapshot, ["db"; 2], &old).await?
    );
    store.build_on_image(snapshot, "image").await?;
    assert_eq!(store.snapshot(snapshot).await?.applied_at, None);
    assert!(store.serving_snapshot("web", "here").await?.is_none());
    store.forget_layer(new.id).await?;
    assert!(store.layers().await?.is_empty());
    Ok(())
}
