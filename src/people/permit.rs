//! What ends streams and connections that outlast the token or the session that opened them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Credential, People};
use crate::pool::Refusal;
use crate::store::{Access, Token};

const RECHECK: Duration = Duration::from_secs(5);

/// The access with which a request was let in.
#[derive(Clone)]
pub struct Permit {
    people: Arc<People>,
    credential: Credential,
    access: Access,
}

#[derive(Debug, thiserror::Error)]
#[error("the token or the session that opened this has ended, or has lost access; ask an admin")]
pub struct Withdrawn;

impl People {
    pub async fn admit(self: &Arc<Self>, credential: Option<Credential>) -> Result<(Token, Permit)> {
        let credential = credential.ok_or_else(super::wrong_token)?;
        let caller = self.identify(&credential).await?;
        let permit = Permit { people: self.clone(), credential, access: caller.access };
        Ok((caller, permit))
    }
}

impl Permit {
    /// A database that is away withdraws nothing.
    async fn is_withdrawn(&self) -> bool {
        match self.people.identify(&self.credential).await {
            Ok(caller) => caller.access < self.access,
            Err(error) => error.is::<Refusal>(),
        }
    }

    /// Returns soon after the credential has stopped working, or has lost some of its access.
    pub async fn withdrawn(self) -> Withdrawn {
        loop {
            tokio::time::sleep(RECHECK).await;
            let permit = self.clone();
            // A task, or a client that stops reading could keep a query from ending.
            if let Ok(true) = tokio::spawn(async move { permit.is_withdrawn().await }).await {
                return Withdrawn;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Account, Purpose, Store, TokenKind};

    #[tokio::test]
    async fn revoking_demoting_and_disabling_withdraw_it() {
        let (_dir, store) = Store::for_test().await;
        let people = Arc::new(People::new(store.clone(), Arc::default()));
        store.add_account(&Account { name: "qa".into(), access: Access::Admin, ..Account::default() }).await.unwrap();
        let mut credentials = Vec::new();
        for (name, kind) in [("ci", TokenKind::Ci), ("qa:laptop", TokenKind::Personal)] {
            let token = Token { name: name.into(), user: "qa".into(), kind, ..Token::default() };
            credentials.push(Credential::Token(store.add_token(&token).await.unwrap().unwrap()));
        }
        let session = store.issue_pass("qa", Purpose::Session, Duration::from_hours(1)).await.unwrap();
        credentials.push(Credential::Pass(session, Purpose::Session));
        let mut permits = Vec::new();
        for credential in credentials {
            permits.push(people.admit(Some(credential)).await.unwrap().1);
        }
        let withdrawn = || futures_util::future::join_all(permits.iter().map(Permit::is_withdrawn));

        assert_eq!(withdrawn().await, [false, false, false]);
        store.change_account("qa", None, Some(Access::Tester), None).await.unwrap();
        assert_eq!(withdrawn().await, [false, false, true], "only the session had an admin's access");
        store.change_account("qa", None, None, Some(true)).await.unwrap();
        assert_eq!(withdrawn().await, [false, true, true]);
        store.revoke_token("ci").await.unwrap();
        assert_eq!(withdrawn().await, [true, true, true]);
    }
}
