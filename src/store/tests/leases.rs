use super::*;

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
async fn a_providers_load_leaves_out_the_room_of_stopped_benches() -> Result<()> {
    let (_dir, store) = Store::for_test().await;
    let ((_, benches), later) = (warm(&store, 5).await?, Moment::now() + 2 * HOUR);
    store.claim_provider("empty", "host").await?;
    store.set_draining("empty", true).await?;
    for (name, expires) in [("parked", true), ("stopping", true), ("stopped", false)] {
        let lease = open(&store, wish(name, 1)).await?;
        assert!(!expires || store.begin_grace(lease.id, later, later).await?);
    }
    assert!(store.move_phase(benches[0], Phase::Stopping, Phase::Stopped, None).await?);
    assert!(store.move_phase(benches[2], Phase::Running, Phase::Stopped, None).await?);
    let mut loads = store.loads().await?;
    loads.sort_by_key(|load| load.benches);
    let here =
        Load { provider: "here".into(), draining: false, benches: 5, leased: 3, parked: 1, cpus: 3, memory: 3 << 40 };
    assert_eq!(loads, [Load { provider: "empty".into(), draining: true, ..Load::default() }, here]);
    assert_eq!(store.machines().await?.1.iter().filter(|bench| bench.takes_room()).count(), 3);
    Ok(())
}
