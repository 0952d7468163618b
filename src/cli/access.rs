//! `user`, `token`, `quota` and `audit`.

use anyhow::Result;
use reqwest::Method;

use super::client::Client;
use super::screen::{or_dash, print, print_json, print_table, say, word};
use crate::people::{AccountChange, AccountWish, NewToken, TokenWish};
use crate::store::{Account, AuditEntry, Holder, Token};
use crate::web::access::{QuotaView, QuotaWish};
use crate::web::accounts::{AuditFilter, LinkWish, SignInLink};

#[derive(clap::Subcommand)]
pub enum Users {
    /// Make an account, and print the link with which its owner signs in once
    Add(AccountWish),
    /// List the accounts
    List,
    /// Change an account's access or address, or disable it
    Set {
        name: String,
        #[command(flatten)]
        change: AccountChange,
    },
    /// Print a link that signs in once
    Link {
        name: String,
        /// Also remove the password and end the sessions
        #[arg(long)]
        reset: bool,
    },
}

impl Users {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let show = |link: SignInLink| if json { print_json(&link) } else { print(link.link) };
        let accounts: Vec<Account> = match self {
            Users::Add(wish) => return show(client.post(&["accounts"], &wish).await?),
            Users::Link { name, reset } => {
                return show(client.post(&["accounts", &name, "links"], &LinkWish { reset }).await?);
            }
            Users::List => client.get(&["accounts"]).await?,
            Users::Set { name, change } => {
                vec![client.once(client.request(Method::PUT, &["accounts", &name]).json(&change)).await?.json().await?]
            }
        };
        if json {
            return print_json(&accounts);
        }
        let row = |account: Account| {
            [
                account.name,
                if account.disabled { "disabled".into() } else { word(account.access) },
                or_dash(account.email),
            ]
        };
        print_table(["USER", "ACCESS", "MAIL"], accounts.into_iter().map(row))
    }
}

pub async fn audit(client: &Client, filter: AuditFilter, json: bool) -> Result<()> {
    let entries: Vec<AuditEntry> = client.call(Method::GET, &["audit"], &filter).await?;
    if json {
        return print_json(&entries);
    }
    let row = |AuditEntry { position, at, user, token, address, action, subject, status }| {
        [position.to_string(), at.to_string(), user, token, address, format!("{action} {subject}"), status.to_string()]
    };
    print_table(["#", "TIME", "USER", "TOKEN", "FROM", "DID", "STATUS"], entries.into_iter().map(row))
}

#[derive(clap::Subcommand)]
pub enum Tokens {
    /// Make a token, and print its secret this once
    Create(TokenWish),
    /// List the tokens, without their secrets
    List,
    /// Revoke a token; its leases stay
    Revoke { name: String },
}

impl Tokens {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        match self {
            Tokens::Create(wish) => {
                let new: NewToken = client.post(&["tokens"], &wish).await?;
                say(format_args!("made token {} for user {}; it is not shown again", new.token.name, new.token.user));
                if json { print_json(&new) } else { print(new.secret) }
            }
            Tokens::List => {
                let tokens: Vec<Token> = client.get(&["tokens"]).await?;
                if json {
                    return print_json(&tokens);
                }
                let row = |token: Token| {
                    [
                        token.name,
                        token.user,
                        word(token.access),
                        token.scope.to_string(),
                        word(token.priority),
                        or_dash(token.expires_at),
                    ]
                };
                print_table(["TOKEN", "USER", "ACCESS", "FOR", "PRIORITY", "EXPIRES"], tokens.into_iter().map(row))
            }
            Tokens::Revoke { name } => {
                client.once(client.request(Method::DELETE, &["tokens", &name])).await?;
                say(format_args!("revoked token {name}"));
                Ok(())
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Quota {
    /// user:NAME, token:NAME, or 'user:*' for each user who has none of their own
    #[arg(requires = "benches")]
    holder: Option<Holder>,
    /// A number, or `none`
    #[arg(value_parser = limit)]
    benches: Option<Limit>,
}

#[derive(Clone)]
struct Limit(Option<u32>);

fn limit(text: &str) -> Result<Limit, std::num::ParseIntError> {
    if text.eq_ignore_ascii_case("none") { Ok(Limit(None)) } else { text.parse().map(Some).map(Limit) }
}

impl Quota {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        if let Some((holder, Limit(benches))) = self.holder.zip(self.benches) {
            client.once(client.request(Method::PUT, &["quotas"]).json(&QuotaWish { holder, benches })).await?;
        }
        let quotas: Vec<QuotaView> = client.get(&["quotas"]).await?;
        if json {
            return print_json(&quotas);
        }
        let row = |quota: QuotaView| [quota.holder.to_string(), quota.benches.to_string(), or_dash(quota.leased)];
        print_table(["HOLDER", "BENCHES", "LEASED"], quotas.into_iter().map(row))
    }
}
