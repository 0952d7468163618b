//! `lease`, `extend` and `release`.

use anyhow::{Result, bail};
use reqwest::Method;

use super::client::Client;
use super::interruption;
use super::look::word;
use super::screen::{Wait, print, print_json, say, say_if_behind};
use crate::store::LeaseState;
use crate::units::Span;
use crate::web::leases::{ExtensionWish, LeaseView, LeaseWish};

#[derive(clap::Args)]
#[command(
    after_help = "Prints the lease's id. With one bench, that also names the bench for exec, shell, cp and forward."
)]
pub struct Lease {
    #[arg(required = true, value_name = "ROLE")]
    roles: Vec<String>,
    /// A name for the lease and its bench; several benches become NAME-ROLE
    #[arg(long)]
    name: Option<String>,
    /// Use this image instead of the role's own
    #[arg(long)]
    image: Option<String>,
    /// How long the lease lasts [default: 2h]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
    /// Give up if there are no benches after this long [default: 10m]
    #[arg(long, value_name = "TIME")]
    wait: Option<Span>,
    /// Wait or fail rather than take a version that is behind the lab
    #[arg(long)]
    require_current: bool,
}

impl Lease {
    pub async fn execute(self, client: &Client, json: bool) -> Result<u8> {
        let Lease { roles, name, image, ttl, wait, require_current } = self;
        let mut lease: LeaseView = client
            .post(&["leases"], &LeaseWish { roles, name, image, ttl, wait, require_current, tentative: true })
            .await?;
        let (id, mut wait) = (lease.id.to_string(), Wait::default());
        let path = ["leases", &id];
        let mut interrupted = std::pin::pin!(interruption()?);
        while lease.state == LeaseState::Waiting {
            lease = tokio::select! {
                lease = client.call(Method::GET, &path, &[("wait", "500ms")]) => lease?,
                status = &mut interrupted => return client.once(client.request(Method::DELETE, &path)).await.map(|_| status),
            };
            lease.waiting.as_ref().inspect(|waiting| wait.show(waiting));
        }
        wait.end();
        if lease.state != LeaseState::Active {
            bail!(lease.error.unwrap_or_else(|| format!("lease {id} was {}", word(lease.state))));
        }
        let confirm = || Ok(client.request(Method::POST, &["leases", &id, "extend"]).json(&ExtensionWish { ttl }));
        let lease: LeaseView = client.insist(confirm).await?.json().await?;
        for bench in &lease.benches {
            say_if_behind(bench);
            say(format_args!(
                "leased {} ({}, role {}) until {}",
                bench.name,
                bench.id,
                bench.role,
                lease.expires_at.unwrap_or_default()
            ));
        }
        if json { print_json(&lease) } else { print(id) }.map(|()| 0)
    }
}

#[derive(clap::Args)]
pub struct Extend {
    /// Its id or name, or one of its benches'
    lease: String,
    /// How long it lasts from now; it is never shortened [default: 2h]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
}

impl Extend {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let lease: LeaseView =
            client.post(&["leases", &self.lease, "extend"], &ExtensionWish { ttl: self.ttl }).await?;
        say(format_args!("lease {} lasts until {}", lease.id, lease.expires_at.unwrap_or_default()));
        if json { print_json(&lease) } else { Ok(()) }
    }
}

pub async fn release(client: &Client, reference: &str, json: bool) -> Result<()> {
    let lease: LeaseView = client.call(Method::DELETE, &["leases", reference], &()).await?;
    say(format_args!("lease {} is {}", lease.id, word(lease.state)));
    if json { print_json(&lease) } else { Ok(()) }
}
