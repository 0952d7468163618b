//! Mails a person before their lease expires, and when its benches are stopped. This goes by what
//! the store says now, so what fell due just before a crash is mailed after it.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::text::Text;
use super::{Letter, Notice};
use crate::ids::{BenchId, LeaseId};
use crate::moment::Moment;
use crate::pool::Pool;
use crate::settings::Settings;
use crate::store::{Lease, LeaseState};
use crate::units::Span;

/// Their name in the outbox.
pub const OWNERS: &str = "smtp:owners";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fate {
    WillBeDestroyed,
    WillBeStoppedFor(Span),
    IsStopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expiry {
    lease: LeaseId,
    /// The lease's name, or else its first bench's.
    name: String,
    bench: Option<BenchId>,
    fate: Fate,
    /// In microseconds, because as text a moment is too coarse to be compared with the lease's.
    due_at: i64,
}

impl Expiry {
    fn of(pool: &Pool, lease: &Lease) -> Expiry {
        Expiry {
            lease: lease.id,
            name: lease.name.clone().unwrap_or_else(|| lease.slots[0].name.clone()),
            bench: lease.slots.iter().find_map(|slot| slot.bench),
            fate: match lease.grace_until {
                Some(_) => Fate::IsStopped,
                None => pool.grace_of(lease).map(Span).map_or(Fate::WillBeDestroyed, Fate::WillBeStoppedFor),
            },
            due_at: lease.due_at().micros(),
        }
    }

    /// Whether the lease was extended, stopped or released while the mail waited.
    pub async fn is_outdated(&self, pool: &Pool) -> Result<bool> {
        let lease = pool.lease_by_id(self.lease).await?;
        Ok(lease.state != LeaseState::Active || lease.due_at().micros() != self.due_at)
    }

    pub fn text(&self, settings: &Settings) -> Text {
        let Expiry { lease, name, .. } = self;
        let at = jiff::Timestamp::from_microsecond(self.due_at)
            .map_or(Moment::from_micros(self.due_at).to_string(), |at| at.strftime("%F %R UTC").to_string());
        let (news, consequence, aim) = match self.fate {
            Fate::WillBeDestroyed => {
                ("expires soon", format!("At {at} it will be destroyed, with all its files."), "keep")
            }
            Fate::WillBeStoppedFor(grace) => {
                ("expires soon", format!("At {at} it will be stopped. Its files are kept for another {grace}."), "keep")
            }
            Fate::IsStopped => (
                "has expired and is stopped",
                format!("Its files are kept until {at}. Then it will be destroyed."),
                "recover",
            ),
        };
        let link = self.bench.and_then(|bench| settings.bench_url(bench));
        let mut text = Text { title: format!("Your bench {name} {news}"), link, ..Text::default() };
        text.say(consequence);
        text.say_with(format!("To {aim} it, extend it on its page, or run:"), [format!("benchyard extend {lease}")]);
        text.say_with("If you have finished with it:", [format!("benchyard release {lease}")]);
        text
    }
}

async fn tell(pool: &Pool, lease: &Lease) -> Result<()> {
    let expiry = Expiry::of(pool, lease);
    let about = expiry.text(&pool.settings).title;
    let letter =
        pool.store.email_of(&lease.owner).await?.map(|to| Letter { to: Some(to), notice: Notice::Expiry(expiry) });
    let message = letter.map(|letter| letter.message(OWNERS, &lease.id.to_string(), &about)).transpose()?;
    pool.store.tell_owner(lease, message.as_ref()).await
}

/// After a failure, the reconciler's next pass names the lease again.
pub async fn watch_leases(pool: Arc<Pool>) {
    let mut untold = pool.untold.subscribe();
    while pool.settings.smtp.is_some() && untold.changed().await.is_ok() {
        let leases = untold.borrow_and_update().clone();
        for lease in leases {
            if let Err(error) = tell(&pool, &lease).await {
                warn!(lease = %lease.id, "cannot queue a mail to its owner: {error:#}");
            }
        }
    }
}
