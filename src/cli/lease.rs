//! `lease`, `extend`, `share` and `release`.

use anyhow::{Result, bail};
use reqwest::Method;

use super::client::Client;
use super::interruption;
use super::screen::{Wait, print, print_json, say, say_if_behind, word};
use crate::store::{LeaseState, Priority};
use crate::units::Span;
use crate::web::leases::{ExtensionWish, LeaseView, LeaseWish, ShareWish};

#[derive(clap::Args)]
#[command(
    after_help = "Prints the lease's id. With one bench, that also names the bench for exec, shell, cp and forward."
)]
pub struct Lease {
    /// One bench of each, all or none
    #[arg(required = true, value_name = "ROLE")]
    roles: Vec<String>,
    /// A name for the lease and its bench; several benches become NAME-ROLE
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    choice: Choice,
    /// How long the lease lasts [default: 2h]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Span>,
    /// Give up if there are no benches after this long [default: 10m]
    #[arg(long, value_name = "TIME")]
    wait: Option<Span>,
    /// Warn me before it expires, and then stop its benches for a grace period rather than destroy them
    #[arg(long)]
    personal: bool,
}

/// What `lease` and `run` may say of their benches.
#[derive(clap::Args)]
pub struct Choice {
    /// Use this image instead of the role's own
    #[arg(long)]
    pub image: Option<String>,
    /// Take the role from this branch, tag or commit of the lab; its image still comes from the main branch
    #[arg(long = "ref", value_name = "REF")]
    pub reference: Option<String>,
    /// Give an unmerged --ref the role's secrets; for admins
    #[arg(long, requires = "reference")]
    pub with_secrets: bool,
    /// Wait or fail rather than take a version that is behind the lab
    #[arg(long)]
    pub require_current: bool,
    /// The place in the queue [default: the token's]
    #[arg(long, value_enum)]
    pub priority: Option<Priority>,
}

/// Shows why a lease waits, until it is `done`. Fails if it is over by then.
pub async fn await_lease(
    client: &Client,
    mut lease: LeaseView,
    done: impl Fn(&LeaseView) -> bool,
) -> Result<LeaseView> {
    let (id, mut wait) = (lease.id.to_string(), Wait::default());
    while !done(&lease) {
        lease = client.call(Method::GET, &["leases", &id], &[("wait", "500ms")]).await?;
        lease.waiting.as_ref().inspect(|waiting| wait.show(waiting));
    }
    if lease.state != LeaseState::Active {
        bail!(lease.error.unwrap_or_else(|| format!("lease {id} was {}", word(lease.state))));
    }
    Ok(lease)
}

impl Lease {
    pub async fn execute(self, client: &Client, json: bool) -> Result<u8> {
        let Lease { roles, name, choice, ttl, wait, personal } = self;
        let Choice { image, reference, with_secrets, require_current, priority } = choice;
        let wish = LeaseWish {
            roles,
            name,
            image,
            reference,
            with_secrets,
            priority,
            ttl,
            wait,
            require_current,
            tentative: true,
            personal,
        };
        let lease: LeaseView = client.create("leases", &wish).await?;
        let id = lease.id.to_string();
        let granted = async {
            await_lease(client, lease, |lease| lease.state != LeaseState::Waiting).await?;
            let confirm = || Ok(client.request(Method::POST, &["leases", &id, "extend"]).json(&ExtensionWish { ttl }));
            await_lease(client, client.insist(confirm).await?.json().await?, |lease| lease.settled).await
        };
        let lease = tokio::select! {
            lease = granted => lease?,
            status = interruption()? => return client.once(client.request(Method::DELETE, &["leases", &id])).await.map(|_| status),
        };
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
        let before: LeaseView = client.get(&["leases", &self.lease]).await?;
        let mut lease: LeaseView =
            client.post(&["leases", &self.lease, "extend"], &ExtensionWish { ttl: self.ttl }).await?;
        let as_before = if lease.expires_at == before.expires_at { ", as before; it is never shortened" } else { "" };
        say(format_args!("lease {} lasts until {}{as_before}", lease.id, lease.expires_at.unwrap_or_default()));
        if before.grace_until.is_some() {
            lease = await_lease(client, lease, |lease| lease.settled).await?;
            for bench in &lease.benches {
                let note = bench.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
                say(format_args!("bench {} is {}{note}", bench.name, bench.phase.map_or("gone".into(), word)));
            }
        }
        if json { print_json(&lease) } else { Ok(()) }
    }
}

#[derive(clap::Args)]
pub struct Share {
    /// Its id or name, or one of its benches'
    lease: String,
    /// The colleague
    user: String,
    /// End the share; this closes every connection to the lease's benches
    #[arg(long)]
    undo: bool,
}

impl Share {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let Share { lease, user, undo } = self;
        let lease: LeaseView = match undo {
            true => client.call(Method::DELETE, &["leases", &lease, "shares", &user], &()).await?,
            false => client.post(&["leases", &lease, "shares"], &ShareWish { user }).await?,
        };
        let colleagues = if lease.shared_with.is_empty() { "nobody".into() } else { lease.shared_with.join(", ") };
        say(format_args!("lease {} is shared with {colleagues}", lease.id));
        if json { print_json(&lease) } else { Ok(()) }
    }
}

pub async fn release(client: &Client, reference: &str, json: bool) -> Result<()> {
    let lease: LeaseView = client.call(Method::DELETE, &["leases", reference], &()).await?;
    let names: Vec<_> = lease.benches.iter().map(|bench| bench.name.as_str()).collect();
    let all = if names.len() > 1 { format!(", with all its benches: {}", names.join(", ")) } else { String::new() };
    say(format_args!("lease {} is {}{all}", lease.id, word(lease.state)));
    if json { print_json(&lease) } else { Ok(()) }
}
