//! How many benches each user and token may have.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use sqlx::{Any, Executor, query, query_as};

use super::Store;
use crate::ids::serde_as_text;

/// `user:NAME`, `token:NAME`, or `user:*` for each user who has no quota of their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    EachUser,
    User(String),
    Token(String),
}

impl Holder {
    /// Those whose quotas a lease counts against.
    pub fn both(user: &str, token: &str) -> [Holder; 2] {
        [Holder::User(user.into()), Holder::Token(token.into())]
    }

    pub fn in_words(&self) -> String {
        match self {
            Holder::EachUser => "each user".into(),
            Holder::User(name) => format!("user {name}"),
            Holder::Token(name) => format!("token {name}"),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::EachUser => write!(f, "user:*"),
            Holder::User(name) => write!(f, "user:{name}"),
            Holder::Token(name) => write!(f, "token:{name}"),
        }
    }
}

impl FromStr for Holder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Holder, &'static str> {
        match text.split_once(':') {
            Some(("user", "*")) => Ok(Holder::EachUser),
            Some(("user", name)) => Ok(Holder::User(name.into())),
            Some(("token", name)) => Ok(Holder::Token(name.into())),
            _ => Err("a quota is for `user:NAME`, `token:NAME` or `user:*`"),
        }
    }
}

serde_as_text!(Holder);

/// How many benches each holder may have at a time.
#[derive(Debug, Default)]
pub struct Quotas(pub BTreeMap<Holder, u32>);

impl Quotas {
    pub fn of(&self, holder: &Holder) -> Option<u32> {
        let default = || self.0.get(&Holder::EachUser).filter(|_| matches!(holder, Holder::User(_)));
        self.0.get(holder).or_else(default).copied()
    }

    pub(super) async fn read(from: impl Executor<'_, Database = Any>) -> Result<Quotas> {
        let rows: Vec<(Holder, i64)> = query_as("SELECT holder, benches FROM quotas").fetch_all(from).await?;
        let rows = rows.into_iter().map(|(holder, benches)| Ok((holder, benches.try_into()?)));
        Ok(Quotas(rows.collect::<Result<_>>()?))
    }
}

impl Store {
    /// How many benches the active leases of each user and token have.
    pub async fn leased_by_holder(&self) -> Result<HashMap<Holder, usize>> {
        let count = "SELECT l.owner, l.token, COUNT(*) FROM leases l JOIN slots t ON t.lease = l.id
            WHERE l.state = 'active' GROUP BY l.token, l.owner";
        let mut leased = HashMap::new();
        for (user, token, benches) in query_as::<_, (String, String, i64)>(count).fetch_all(&self.readers).await? {
            for holder in Holder::both(&user, &token) {
                *leased.entry(holder).or_default() += usize::try_from(benches)?;
            }
        }
        Ok(leased)
    }

    pub async fn quotas(&self) -> Result<Quotas> {
        Quotas::read(&self.readers).await
    }

    pub async fn set_quota(&self, holder: &Holder, benches: Option<u32>) -> Result<()> {
        let set =
            "INSERT INTO quotas (holder, benches) VALUES ($1, $2) ON CONFLICT (holder) DO UPDATE SET benches = $2";
        let write = match benches {
            Some(benches) => query(set).bind(holder).bind(i64::from(benches)),
            None => query("DELETE FROM quotas WHERE holder = $1").bind(holder),
        };
        let mut tx = self.begin().await?;
        self.holdings.forget(&tx);
        write.execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
