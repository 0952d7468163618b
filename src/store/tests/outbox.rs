use super::*;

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
