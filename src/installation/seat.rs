//! A server's place among those of one database. Each goes by its own uptime, so no two clocks need agree.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio::time::{error::Elapsed, sleep, timeout};
use tracing::{info, warn};

use crate::peers::Rolls;
use crate::settings::Settings;
use crate::store::{Roll, Roster, Server, TooNew};
use crate::term::{Term, uptime};

pub(super) const BEAT: Duration = Duration::from_millis(500);
/// How long a beat lets the leader act.
const TERM: Duration = Duration::from_secs(5);
/// How long the others wait for the next one. Longer, so the two never overlap.
const PATIENCE: Duration = Duration::from_secs(7);

#[derive(Debug, thiserror::Error)]
#[error("it now holds another installation; start this server again once that is the right one")]
struct Replaced;

type Certificate = Box<dyn Fn() -> Option<Vec<u8>> + Send + Sync>;

pub struct Seat {
    roster: Roster,
    me: Server,
    certificate: Certificate,
    roll: watch::Sender<Arc<Roll>>,
    /// Held while the database answers.
    pub contact: Term,
    /// Since when this server has been seeing the same beat.
    still_since: Duration,
    failing: bool,
}

/// Makes the local providers that have no home yet this server's. Returns all that are.
pub(super) async fn settle(roster: &mut Roster, settings: &Settings) -> Result<Vec<String>> {
    let mut own = Vec::new();
    for (name, provider) in &settings.providers {
        let Some(home) = settings.home_of(provider) else { continue };
        roster.settle(name, Some(&home)).await?;
        match roster.look().await?.homes.get(name) {
            Some(other) if *other != home => {
                info!(provider = name, "is local to {other}, and is reached through the server there")
            }
            _ => own.push(name.clone()),
        }
    }
    Ok(own)
}

impl Seat {
    pub async fn take(
        mut roster: Roster,
        roll: Roll,
        settings: &Settings,
        me: Server,
        certificate: Certificate,
    ) -> Result<Seat> {
        let me = Server { providers: settle(&mut roster, settings).await?, ..me };
        let (roll, contact) = (watch::Sender::new(Arc::new(roll)), Term::new(0, Duration::ZERO));
        Ok(Seat { roster, me, certificate, roll, contact, still_since: uptime(), failing: false })
    }

    pub fn providers(&self) -> &[String] {
        &self.me.providers
    }

    pub fn rolls(&self) -> Rolls {
        self.roll.subscribe()
    }

    /// One beat and one look. Returns until when it would let a leader act.
    async fn beat(&mut self, epoch: Option<u64>) -> Result<Duration> {
        let until = uptime() + TERM;
        self.me.certificate = (self.certificate)();
        let look = async {
            if let Some(epoch) = epoch {
                self.roster.beat(epoch).await?;
            }
            self.roster.announce(&self.me).await?;
            let roll = self.roster.look().await?;
            // Its providers carry the former id, and a sweep by other records would destroy all their machines.
            ensure!(roll.lead.installation == self.roll.borrow().lead.installation, Replaced);
            Ok(roll)
        };
        let roll = timeout(TERM, look).await.unwrap_or_else(|late| Err(late.into()));
        match (&roll, std::mem::replace(&mut self.failing, roll.is_err())) {
            (Err(error), false) => warn!("the database {} does not answer: {error:#}", self.roster.database),
            (Ok(_), true) => info!("the database answers again"),
            _ => {}
        }
        // While the database is away, no leader can beat.
        if roll.as_ref().map_or(true, |roll| roll.lead != self.roll.borrow().lead) {
            self.still_since = uptime();
        }
        self.roll.send_replace(Arc::new(roll?));
        self.contact.last_until(until);
        Ok(until)
    }

    /// Takes the lead if nobody has it, or its holder has fallen silent.
    pub async fn try_lead(&mut self) -> Result<Option<Term>> {
        self.beat(None).await?;
        let lead = self.roll.borrow().lead.clone();
        if lead.server.is_some_and(|server| server != self.me.id) && uptime() < self.still_since + PATIENCE {
            return Ok(None);
        }
        let until = uptime() + TERM;
        let epoch = timeout(TERM, self.roster.seize(self.me.id, &lead)).await??;
        Ok(epoch.map(|epoch| Term::new(epoch, until)))
    }

    pub async fn await_lead(&mut self) -> Result<Term> {
        loop {
            sleep(BEAT).await;
            match self.try_lead().await {
                Ok(Some(term)) => return Ok(term),
                Err(error) if error.is::<TooNew>() || error.is::<Replaced>() => {
                    return Err(error.context(self.roster.database.cannot_open()));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// Renews the term until this server must give up the lead, and says why.
    pub async fn keep(&mut self, term: &Term) -> Result<&'static str> {
        let mut hung = false;
        loop {
            match self.beat(Some(term.epoch)).await {
                Ok(_) if self.roll.borrow().lead.epoch != term.epoch => return Ok("another server has taken over"),
                // Its other connections may hang for good, as after the database's own failover.
                Ok(_) if hung => return Ok("the database hung"),
                Err(error) if error.is::<Replaced>() => return Err(error.context(self.roster.database.cannot_open())),
                Ok(until) => term.last_until(until),
                Err(error) => {
                    hung |= error.is::<Elapsed>();
                    term.note_break();
                }
            }
            sleep(BEAT).await;
        }
    }

    pub async fn leave(&mut self) {
        // Otherwise the others notice by themselves.
        _ = timeout(Duration::from_secs(2), self.roster.leave(self.me.id)).await;
    }
}
