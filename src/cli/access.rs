//! `token` and `quota`.

use anyhow::Result;
use reqwest::Method;

use super::client::Client;
use super::look::{or_dash, word};
use super::screen::{print, print_json, print_table, say};
use crate::store::{Holder, Token};
use crate::web::access::{NewToken, QuotaView, QuotaWish, TokenWish};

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
                    let admin = if token.admin { "yes" } else { "no" };
                    [token.name, token.user, admin.into(), word(token.priority), token.created_at.to_string()]
                };
                print_table(["TOKEN", "USER", "ADMIN", "PRIORITY", "MADE"], tokens.into_iter().map(row))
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
