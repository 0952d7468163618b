use std::collections::BTreeMap;

use super::*;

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
