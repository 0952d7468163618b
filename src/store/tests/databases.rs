use std::collections::BTreeSet;

use sqlx::{query, query_scalar};

use super::*;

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
