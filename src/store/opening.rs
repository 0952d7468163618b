//! New leases. One of a single bench is handed over at once where that takes nobody's turn. Requests
//! that come while the writer is busy share its next transaction, and so its wait for the disk.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, query};
use tokio::sync::oneshot;

use super::columns::{Flag, placeholders};
use super::stock::{Stock, Terms, TermsOf};
use super::{Lease, LeaseState, NameTaken, NewLease, Outage, Slot, Store, Transaction};
use crate::moment::Moment;
use crate::units::Span;

/// Each size of batch has statements of its own, and a connection keeps 100 prepared.
const BATCH: usize = 16;

struct Wish {
    new: NewLease,
    /// Of its first slot's role, as of the request.
    terms: Terms,
}

type Answer = oneshot::Sender<Result<Lease>>;

#[derive(Default)]
pub(super) struct Counter {
    queue: Mutex<VecDeque<(Wish, Answer)>>,
    /// Its holder serves the queue.
    serving: tokio::sync::Mutex<()>,
}

impl NewLease {
    fn terms(&self, terms: TermsOf<'_>) -> Terms {
        self.slots.first().map(|(_, role)| terms(role)).unwrap_or_default()
    }

    fn waiting(&self, now: Moment) -> Lease {
        let slot = |(name, role): &(String, String)| Slot { name: name.clone(), role: role.clone(), ..Slot::default() };
        Lease {
            id: self.id,
            name: self.name.clone(),
            owner: self.owner.clone(),
            token: self.token.clone(),
            priority: self.priority,
            state: LeaseState::Waiting,
            require_current: self.require_current,
            deadline: now + self.wait,
            ttl: Span(self.ttl),
            personal: self.personal,
            tentative: self.tentative,
            grace_until: None,
            told_of: Moment::default(),
            shared_with: Vec::new(),
            error: None,
            created_at: now,
            slots: self.slots.iter().map(slot).collect(),
        }
    }
}

async fn insert(tx: &mut Transaction, leases: &[Lease]) -> Result<()> {
    let mut insert = query(AssertSqlSafe(format!(
        "INSERT INTO leases (id, name, owner, token, priority, state, open, ttl, require_current, deadline, created_at, personal, tentative)
         VALUES {} ON CONFLICT DO NOTHING",
        placeholders(leases.len(), 13)
    )));
    for lease in leases {
        insert = insert.bind(lease.id).bind(&lease.name).bind(&lease.owner).bind(&lease.token).bind(lease.priority);
        insert = insert.bind(lease.state).bind(Flag(lease.state == LeaseState::Waiting)).bind(lease.ttl);
        insert = insert.bind(Flag(lease.require_current)).bind(lease.deadline).bind(lease.created_at);
        insert = insert.bind(Flag(lease.personal)).bind(Flag(lease.tentative));
    }
    // Of a batch, each is tried again on its own, so the name is the right one.
    let inserted = insert.execute(&mut **tx).await?.rows_affected();
    ensure!(inserted == leases.len() as u64, NameTaken(leases[0].name.clone().unwrap_or_default()));

    let mut insert = query(AssertSqlSafe(format!(
        "INSERT INTO slots (lease, position, name, role, bench, snapshot, behind) VALUES {}",
        placeholders(leases.iter().map(|lease| lease.slots.len()).sum(), 7)
    )));
    for lease in leases {
        for (position, slot) in (0i64..).zip(&lease.slots) {
            insert = insert.bind(lease.id).bind(position).bind(&slot.name).bind(&slot.role);
            insert = insert.bind(slot.bench).bind(slot.snapshot).bind(Flag(slot.behind));
        }
    }
    insert.execute(&mut **tx).await?;
    Ok(())
}

/// Leases and benches are found by the same names.
async fn check_names(tx: &mut Transaction, lease: &Lease) -> Result<()> {
    let Some(name) = &lease.name else { return Ok(()) };
    let others: Vec<_> = lease.slots.iter().map(|slot| &slot.name).filter(|other| *other != name).collect();
    for name in [name].into_iter().chain(others) {
        let found = super::names::holder(&mut **tx, name, Some(lease.id)).await?;
        ensure!(found.is_none(), NameTaken(name.clone()));
    }
    Ok(())
}

impl Store {
    async fn open_all(&self, tx: &mut Transaction, news: &[&NewLease], terms: &[&Terms]) -> Result<Vec<Lease>> {
        let (now, mut single) = (Moment::now(), Vec::new());
        for (new, terms) in news.iter().zip(terms) {
            if let [(_, role)] = &new.slots[..] {
                single.push((role.as_str(), *terms));
            }
        }
        let (mut stock, within_quotas) = (Stock::read(tx, single).await?, self.holdings.add(tx, news).await?);
        let mut leases = Vec::new();
        for ((new, terms), within_quotas) in news.iter().zip(terms).zip(within_quotas) {
            let mut lease = new.waiting(now);
            if let [slot] = &mut lease.slots[..]
                && within_quotas
                && !stock.is_awaited(&slot.role)
                && stock.fill(slot, terms, new.require_current, None).is_some()
            {
                (lease.state, lease.deadline) = (LeaseState::Active, now + new.ttl);
            }
            lease.open_slots().for_each(|slot| stock.note_waiting(&slot.role));
            leases.push(lease);
        }
        stock.claim(tx).await?;
        insert(tx, &leases).await?;
        for lease in &leases {
            check_names(tx, lease).await?;
        }
        for _ in leases.iter().filter(|lease| lease.state == LeaseState::Active) {
            self.meter.granted(now, Duration::ZERO, true);
        }
        Ok(leases)
    }

    pub(super) async fn open_within(&self, tx: &mut Transaction, new: &NewLease, terms: TermsOf<'_>) -> Result<()> {
        self.open_all(tx, &[new], &[&new.terms(terms)]).await.map(drop)
    }

    /// Returns it once it is on the disk, active or waiting.
    pub async fn open_lease(&self, new: NewLease, terms: TermsOf<'_>) -> Result<Lease> {
        let (answer, mut answered) = oneshot::channel();
        let wish = Wish { terms: new.terms(terms), new };
        self.counter.queue.lock().push_back((wish, answer));
        loop {
            tokio::select! {
                biased;
                lease = &mut answered => return lease.context(Outage("the lease's transaction was given up".into()))?,
                _serving = self.counter.serving.lock() => self.serve_batch().await,
            }
        }
    }

    async fn serve_batch(&self) {
        // First, because more come meanwhile.
        let tx = self.begin().await;
        let (wishes, answers): (Vec<_>, Vec<_>) = {
            let mut queue = self.counter.queue.lock();
            queue.retain(|(_, answer)| !answer.is_closed());
            let count = queue.len().min(BATCH);
            queue.drain(..count).unzip()
        };
        if wishes.is_empty() {
            return;
        }
        let outcomes = match self.commit_wishes(tx, &wishes).await {
            Ok(leases) => leases.into_iter().map(Ok).collect(),
            Err(error) if wishes.len() == 1 => vec![Err(error)],
            // The commit may have got through, so nothing is tried again.
            Err(error) if super::is_outage(&error) => {
                wishes.iter().map(|_| Err(anyhow!(Outage(format!("{error:#}"))))).collect()
            }
            Err(_) => {
                let mut outcomes = Vec::new();
                for wish in wishes.chunks(1) {
                    let alone = self.commit_wishes(self.begin().await, wish).await;
                    outcomes.push(alone.map(|mut leases| leases.remove(0)));
                }
                outcomes
            }
        };
        // One whose caller has left expires like any other.
        answers.into_iter().zip(outcomes).for_each(|(answer, outcome)| _ = answer.send(outcome));
    }

    async fn commit_wishes(&self, tx: Result<Transaction>, wishes: &[Wish]) -> Result<Vec<Lease>> {
        let (mut tx, (news, terms)): (_, (Vec<_>, Vec<_>)) =
            (tx?, wishes.iter().map(|wish| (&wish.new, &wish.terms)).unzip());
        let leases = self.open_all(&mut tx, &news, &terms).await?;
        tx.commit().await?;
        Ok(leases)
    }
}
