use std::collections::BTreeSet;

use super::*;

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
