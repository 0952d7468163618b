//! Every query, on whichever database the tests are given.

mod databases;
mod leases;
mod opening;
mod outbox;
mod people;
mod runs;
mod snapshots;

use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor};

use super::*;
use crate::ids::{BenchId, LeaseId, ServerId, SnapshotId};
use crate::moment::Moment;

const HOUR: Duration = Duration::from_hours(1);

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

pub(super) fn wish(name: &str, slots: usize) -> NewLease {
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
