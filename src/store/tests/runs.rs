use super::*;
use crate::ids::RunId;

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
async fn pages_skip_no_run_of_the_same_moment() -> Result<()> {
    let ((_dir, store), created_at) = (Store::for_test().await, Moment::now());
    for _ in 0..5 {
        store.open_run(&Run { created_at, ..Run::new(0, "{}".into()) }, None, &terms).await?;
    }
    let mut seen = Vec::new();
    while let page = store.runs(RunFilter { before: seen.last().copied(), ..RunFilter::default() }, 2).await?
        && !page.is_empty()
    {
        seen.extend(page.iter().map(|run| run.id));
    }
    assert_eq!((seen.len(), std::collections::HashSet::<RunId>::from_iter(seen).len()), (5, 5));
    Ok(())
}
