//! Finds the waiting or active lease that holds a name, without reading the ended ones that had it:
//! a pipeline may use the same name thousands of times.

use anyhow::Result;
use sqlx::{Any, AssertSqlSafe, Executor, query_scalar};

use crate::ids::LeaseId;

pub const MAX_LEASE_NAME: usize = 40;

/// A bench is called by its lease's name, alone or before a `-`, or else ends in [`LeaseId::suffix`].
fn select(starts: usize) -> String {
    let named = |place| {
        format!(
            "SELECT id, name, state FROM leases WHERE name = ${place} AND state IN ('waiting', 'active') UNION ALL "
        )
    };
    format!(
        "SELECT id FROM ({}SELECT id, name, state FROM leases WHERE id = $3) AS l
         WHERE state || '' IN ('waiting', 'active') AND id <> $2
         AND (name = $1 OR $1 IN (SELECT name FROM slots WHERE lease = l.id)) LIMIT 1",
        (4..4 + starts).map(named).collect::<String>()
    )
}

/// The lease, other than `except`, that has this name or a bench of this name.
pub(super) async fn holder(
    from: impl Executor<'_, Database = Any>,
    name: &str,
    except: Option<LeaseId>,
) -> Result<Option<LeaseId>> {
    let ends = name.match_indices('-').map(|(at, _)| at).chain([name.len()]);
    let starts: Vec<_> = ends.take_while(|&end| end <= MAX_LEASE_NAME).map(|end| &name[..end]).collect();
    let unnamed = format!("l-{}", name.rsplit('-').next().unwrap_or_default());
    let except = except.map(|id| id.to_string()).unwrap_or_default();
    let select = query_scalar(AssertSqlSafe(select(starts.len()))).bind(name).bind(except).bind(unnamed);
    Ok(starts.into_iter().fold(select, |select, start| select.bind(start)).fetch_optional(from).await?)
}

#[cfg(test)]
mod tests {
    use sqlx::{Row, query};

    use super::*;
    use crate::store::tests::wish;
    use crate::store::{NameTaken, NewLease, Store, Terms};

    #[tokio::test]
    async fn no_ended_lease_is_read_for_a_name() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&dir.path().join("db")).await.unwrap();
        let explain = query(AssertSqlSafe(format!("EXPLAIN QUERY PLAN {}", select(2))));
        let rows = (0..5).fold(explain, |explain, _| explain.bind("")).fetch_all(&store.readers).await.unwrap();
        let plan: Vec<String> = rows.iter().map(|row| row.get("detail")).collect();
        let reads_many = |step: &String| step.starts_with("SCAN") && step != "SCAN l" || step.contains("_by_");
        assert!(!plan.iter().any(reads_many), "{plan:#?}");
    }

    #[tokio::test]
    async fn a_name_is_held_by_a_lease_or_a_bench_until_the_lease_ends() {
        let (_dir, store) = Store::for_test().await;
        let open = async |id, name: Option<&str>, bench: &str| {
            let slots = vec![(bench.into(), "web".into())];
            let new = NewLease { id, name: name.map(Into::into), slots, ..wish("any", 1) };
            store.open_lease(new, &|_| Terms::default()).await
        };
        let [named, unnamed] = [LeaseId::random(), LeaseId::random()];
        let generated = format!("web-2{}", unnamed.suffix());
        open(named, Some("a-b"), "a-b-web-2").await.unwrap();
        open(unnamed, None, &generated).await.unwrap();
        let held = async |name: &str| holder(&store.readers, name, None).await.unwrap();
        for (name, lease) in [("a-b", named), ("a-b-web-2", named), (&generated, unnamed)] {
            assert_eq!(held(name).await, Some(lease), "{name}");
            assert!(open(LeaseId::random(), Some(name), name).await.unwrap_err().is::<NameTaken>(), "{name}");
        }
        assert!(open(LeaseId::random(), Some("a"), "a-b").await.unwrap_err().is::<NameTaken>());
        for free in ["a", "a-b-web", "", "-", &format!("db{}", unnamed.suffix()), &"-".repeat(5000)] {
            assert_eq!(held(free).await, None, "{free}");
        }
        for (name, lease) in [("a-b-web-2", named), (&generated, unnamed)] {
            store.release(lease).await.unwrap();
            assert_eq!(held(name).await, None);
            assert_eq!(store.find_lease(name).await.unwrap().unwrap().id, lease, "releasing twice must find it");
        }
    }
}
