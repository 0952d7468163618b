//! Asking for benches, and giving them back.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{BuildStep, Pool, Refusal, Waiting};
use crate::ids::{BenchId, LeaseId, SnapshotId};
use crate::lab::Variant;
use crate::moment::Moment;
use crate::store::{Lease, LeaseState, MAX_LEASE_NAME, NewLease, Phase, Priority, Terms, Token};
use crate::units::Span;

const MAX_SLOTS: usize = 64;
/// Room is kept for whoever waits, so the wait must end.
pub const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

pub struct LeaseRequest {
    pub roles: Vec<String>,
    pub name: Option<String>,
    pub image: Option<String>,
    /// A branch, a tag or a commit of the lab.
    pub reference: Option<String>,
    pub with_secrets: bool,
    pub priority: Option<Priority>,
    pub ttl: Duration,
    pub wait: Duration,
    pub require_current: bool,
    /// See [`Lease::personal`] and [`Lease::tentative`].
    pub personal: bool,
    pub tentative: bool,
}

/// A bench in an active lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Leased {
    pub bench: BenchId,
    pub snapshot: SnapshotId,
}

/// What a lease's benches call each other: `web`, `web-2`.
pub fn labels<'a>(roles: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut labels = Vec::new();
    for role in roles.into_iter().map(|role| Variant::of(role).role) {
        let numbered = (2..).map(|number| format!("{role}-{number}"));
        labels.extend([role.to_owned()].into_iter().chain(numbered).find(|label| !labels.contains(label)));
    }
    labels
}

impl Lease {
    /// Active, and not in its grace period.
    pub fn is_usable(&self) -> bool {
        self.state == LeaseState::Active && self.grace_until.is_none()
    }

    /// The bench in a slot, for as long as the lease lasts.
    pub fn leased(&self, slot: usize) -> Result<Leased, Refusal> {
        let bench = self.slots.get(slot).and_then(|slot| Some(Leased { bench: slot.bench?, snapshot: slot.snapshot? }));
        bench.filter(|_| self.is_usable()).ok_or_else(|| self.inactive())
    }

    /// By its own name or its bench's id.
    pub fn slot_named(&self, reference: &str) -> Option<usize> {
        self.slots
            .iter()
            .position(|slot| slot.name == reference || slot.bench.is_some_and(|bench| bench.to_string() == reference))
    }

    pub fn inactive(&self) -> Refusal {
        if let Some(until) = self.grace_until {
            let (id, deadline) = (self.id, self.deadline);
            return Refusal::Conflict(format!(
                "lease {id} expired at {deadline}, but its benches are only stopped; until {until}, `benchyard extend {id}` recovers them"
            ));
        }
        match self.state {
            LeaseState::Waiting => Refusal::Conflict(format!("lease {} is still waiting for its benches", self.id)),
            LeaseState::Active => Refusal::Conflict(format!("a bench of lease {} is being reset", self.id)),
            LeaseState::Released => Refusal::Gone(format!("lease {} was released", self.id)),
            LeaseState::Expired => Refusal::Gone(format!("lease {} expired at {}", self.id, self.deadline)),
            LeaseState::Lost => {
                Refusal::Gone(format!("lease {} is over: {}", self.id, self.error.as_deref().unwrap_or_default()))
            }
            LeaseState::Refused => Refusal::Gone(self.error.clone().unwrap_or_default()),
        }
    }
}

impl Pool {
    pub fn check_ttl(&self, what: &str, ttl: Duration) -> Result<()> {
        let max = self.settings.leases.max_ttl;
        ensure!(!ttl.is_zero(), Refusal::Invalid(format!("{what} must be more than zero")));
        ensure!(
            ttl <= max.0,
            Refusal::Invalid(format!(
                "{what} of {} is over this server's limit of {max} (`leases.max_ttl`)",
                Span(ttl)
            ))
        );
        Ok(())
    }

    pub fn ttl_or_default(&self, ttl: Option<Span>) -> Result<Duration> {
        let ttl = ttl.map_or(Duration::from_secs(7200).min(self.settings.leases.max_ttl.0), |ttl| ttl.0);
        self.check_ttl("a lifetime", ttl).map_err(|error| Refusal::Field("ttl", error.to_string()))?;
        Ok(ttl)
    }

    /// Checks a request, and names its slots.
    pub async fn draft_lease(&self, caller: &Token, request: LeaseRequest) -> Result<NewLease> {
        self.draft_as(LeaseId::random(), caller, request).await
    }

    async fn draft_as(&self, id: LeaseId, caller: &Token, request: LeaseRequest) -> Result<NewLease> {
        let LeaseRequest {
            roles,
            name,
            image,
            reference,
            with_secrets,
            priority,
            ttl,
            wait,
            require_current,
            personal,
            tentative,
        } = request;
        ensure!(wait <= MAX_WAIT, Refusal::Invalid(format!("a request may wait for at most {}", Span(MAX_WAIT))));
        let priority = priority.unwrap_or(caller.priority);
        ensure!(
            caller.is_admin() || priority <= caller.priority,
            Refusal::Forbidden(format!(
                "token {} may not ask for so high a priority; ask an admin for one that may",
                caller.name
            ))
        );
        ensure!(reference.is_some() || !with_secrets, Refusal::Invalid("`with_secrets` goes with `ref`".into()));
        // Or anybody could spell out a commit, and leave off the mark that keeps secrets from it.
        if let Some(odd) = roles.iter().chain(&image).find(|name| name.contains(['@', '~', '+'])) {
            bail!(Refusal::Invalid(format!(
                "`{odd}` is not a name in the lab; an image goes in `--image`, and a commit in `--ref`"
            )));
        }
        ensure!(
            (1..=MAX_SLOTS).contains(&roles.len()),
            Refusal::Invalid(format!("a lease takes 1 to {MAX_SLOTS} roles"))
        );
        roles.iter().try_for_each(|role| caller.may_lease(role))?;
        if let Some(name) = &name {
            let plain = name.len() <= MAX_LEASE_NAME
                && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            let like_an_id = name.parse::<BenchId>().is_ok() || name.parse::<LeaseId>().is_ok();
            ensure!(
                plain && !like_an_id,
                Refusal::Field(
                    "name",
                    format!(
                        "a name has up to {MAX_LEASE_NAME} letters, digits, `-`, `_` and `.`, with no spaces, and doesn't look like an id"
                    )
                )
            );
        }
        if require_current {
            self.fetch_lab().await?;
        }
        let commit = match &reference {
            Some(reference) => Some(self.resolve(caller, reference, with_secrets).await?),
            None => None,
        };
        let mut slots = Vec::new();
        for (role, label) in roles.iter().zip(labels(roles.iter().map(String::as_str))) {
            let slot = match &name {
                Some(name) if roles.len() == 1 => name.clone(),
                Some(name) => format!("{name}-{label}"),
                None => format!("{label}{}", id.suffix()),
            };
            let unmerged = commit.as_ref().is_some_and(|(_, unmerged)| *unmerged);
            let mut variant =
                Variant { role, image: None, commit: commit.as_ref().map(|(id, _)| id.as_str()), unmerged };
            // On its own image, a role is just itself, with its pool.
            let own = self.lab.roles().get(&variant.to_string()).and_then(|wanted| wanted.valid);
            variant.image = image.as_deref().filter(|image| own.is_none_or(|(role, _)| role.image.name != *image));
            let role = variant.to_string();

            self.require_role(&role).await?;
            self.demand.lock().asked(&role, Moment::now());
            slots.push((slot, role));
        }
        let (owner, token) = (caller.user.clone(), caller.name.clone());
        Ok(NewLease { id, name, owner, token, priority, slots, ttl, wait, require_current, personal, tentative })
    }

    /// For the store's hand-over.
    pub fn terms(&self) -> impl Fn(&str) -> Terms + Sync + use<> {
        let roles = self.lab.roles();
        move |role| roles.terms(role)
    }

    pub async fn lease(&self, caller: &Token, request: LeaseRequest) -> Result<Lease> {
        self.open_lease(self.draft_lease(caller, request).await?).await
    }

    /// Returns the same lease whenever the caller gives the same key.
    pub async fn lease_once(&self, caller: &Token, key: &str, request: LeaseRequest) -> Result<Lease> {
        let id = LeaseId::derived(&[&caller.user, &caller.name, key]);
        match async { self.open_lease(self.draft_as(id, caller, request).await?).await }.await {
            Err(error) => self.store.lease(id).await?.ok_or(error),
            opened => opened,
        }
    }

    /// One lease of benches that are each asked for on their own, under their labels, because they may
    /// come from different commits of the lab.
    pub async fn draft_together(&self, caller: &Token, requests: Vec<(String, LeaseRequest)>) -> Result<NewLease> {
        let mut whole = None::<NewLease>;
        for (label, request) in requests {
            let require_current = request.require_current;
            // Without it, which would fetch the lab: the versions are pinned already.
            let mut part = self.draft_lease(caller, LeaseRequest { require_current: false, ..request }).await?;
            let roles = std::mem::take(&mut part.slots).into_iter().map(|(_, role)| role);
            let whole = whole.get_or_insert(NewLease { require_current, ..part });
            let name = format!("{label}{}", whole.id.suffix());
            whole.slots.extend(roles.map(|role| (name.clone(), role)));
        }
        whole.context("no bench was asked for")
    }

    pub async fn open_lease(&self, new: NewLease) -> Result<Lease> {
        let lease = self.store.open_lease(new, &self.terms()).await?;
        match lease.state {
            LeaseState::Active => self.wake_soon(),
            _ => self.wake(),
        }
        Ok(lease)
    }

    pub async fn lease_by_id(&self, id: LeaseId) -> Result<Lease> {
        Ok(self.store.lease(id).await?.ok_or_else(|| Refusal::NotFound(format!("there is no lease {id}")))?)
    }

    /// The lease, once it no longer waits.
    pub async fn await_answer(&self, id: LeaseId) -> Result<Lease> {
        let mut changes = self.lease_changes.subscribe(id);
        loop {
            let lease = self.lease_by_id(id).await?;
            if lease.state != LeaseState::Waiting {
                return Ok(lease);
            }
            self.wake();
            // Nothing announces a change whose commit got through although the database's answer didn't.
            _ = tokio::time::timeout(Duration::from_secs(10), changes.fired()).await;
        }
    }

    /// By its id or name, or by one of its benches'.
    pub async fn find_lease(&self, reference: &str) -> Result<Lease> {
        let found = self.store.find_lease(reference).await?;
        Ok(found.ok_or_else(|| {
            Refusal::NotFound(format!(
                "no lease has the id, name or bench `{reference}`; `benchyard benches` lists them"
            ))
        })?)
    }

    /// The same, for a caller who means to use or change it.
    pub async fn own_lease(&self, caller: &Token, reference: &str) -> Result<Lease> {
        let lease = self.find_lease(reference).await?;
        caller.may_use(&lease)?;
        Ok(lease)
    }

    /// A running bench by its id or name, or by its lease's if that has only one.
    pub async fn find_bench(&self, caller: &Token, reference: &str) -> Result<Leased> {
        let (lease, slot) = self.find_slot(caller, reference).await?;
        let lease = self.at_rest(lease, slot).await?;
        lease.slots[slot].check_running()?;
        Ok(lease.leased(slot)?)
    }

    pub(super) async fn find_slot(&self, caller: &Token, reference: &str) -> Result<(Lease, usize)> {
        let lease = self.own_lease(caller, reference).await?;
        let named = lease.slot_named(reference);
        if named.is_none() && lease.slots.len() > 1 {
            let names: Vec<_> = lease.slots.iter().map(|slot| slot.name.as_str()).collect();
            bail!(Refusal::Invalid(format!("lease {reference} has several benches; name one of {}", names.join(", "))));
        }
        Ok((lease, named.unwrap_or(0)))
    }

    /// Makes a lease last `ttl` from now, or leaves it if it lasts longer already. One in its
    /// grace period is recovered, and its benches start again.
    pub async fn extend(&self, id: LeaseId, ttl: Duration) -> Result<Lease> {
        let extended = self.store.extend(id, ttl).await?;
        let lease = self.lease_by_id(id).await?;
        ensure!(extended, lease.inactive());
        self.lease_changes.fire(&id);
        if lease.personal {
            self.wake();
        }
        Ok(lease)
    }

    pub async fn release(&self, id: LeaseId) -> Result<Lease> {
        self.store.release(id).await?;
        let lease = self.lease_by_id(id).await?;
        self.ended(&lease);
        Ok(lease)
    }

    /// Cuts off all that still goes to a lease's benches, and has them destroyed.
    pub fn ended(&self, lease: &Lease) {
        self.lease_changes.fire(&lease.id);
        lease.slots.iter().filter_map(|slot| slot.bench).for_each(|bench| self.links.close(bench));
        self.wake_soon();
    }

    /// Why a lease is not, or not yet again, all that was asked for.
    pub fn waiting(&self, lease: &Lease) -> Option<Waiting> {
        let (mut waiting, bench) = self.awaited(lease)?;
        if let Some(doing) = bench.and_then(|bench| self.doing(bench)) {
            waiting.reason += &format!(": {doing}");
        } else if waiting.position == 0 {
            return None;
        }
        Some(waiting)
    }

    /// The leases of `Priority::Spare` that hold what somebody else waits for.
    pub fn in_the_way(&self) -> Vec<LeaseId> {
        self.reasons.lock().in_the_way.iter().copied().collect()
    }

    /// The steps so far of the build or the bench that a lease waits for.
    pub fn waiting_steps(&self, lease: &Lease) -> Vec<BuildStep> {
        let progress = self.awaited(lease).and_then(|(_, bench)| Some(self.work.lock().get(&bench?)?.progress.clone()));
        progress.map(|progress| progress.steps()).unwrap_or_default()
    }

    /// With the bench whose progress says more.
    fn awaited(&self, lease: &Lease) -> Option<(Waiting, Option<BenchId>)> {
        let live = matches!(lease.state, LeaseState::Waiting | LeaseState::Active);
        let slot = lease.slots.iter().find(|slot| live && !slot.is_settled())?;
        match slot.phase.filter(|&phase| phase != Phase::Waiting) {
            Some(_) => Some((Waiting { position: 0, reason: format!("bench {}", slot.name) }, slot.bench)),
            None => self.reasons.lock().leases.get(&lease.id).cloned(),
        }
    }

    pub(super) fn doing(&self, bench: BenchId) -> Option<String> {
        Some(self.work.lock().get(&bench)?.progress.now()).filter(|doing| !doing.is_empty())
    }
}
