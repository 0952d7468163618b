use super::*;

const END_OF_TIME: Duration = Duration::from_hours(1 << 20);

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
