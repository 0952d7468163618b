//! Leases.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Need::{Tester, Viewer};
use super::{App, Caller, Json, Noted, Once, Reply, Routes};
use crate::ids::{BenchId, LeaseId};
use crate::moment::Moment;
use crate::pool::{BuildStep, LeaseRequest, Pool, Refusal, Waiting};
use crate::store::{Access, Account, Lease, LeaseState, Phase, Priority, Slot};
use crate::units::Span;

const LONGEST_POLL: Duration = Duration::from_secs(60);

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Tester, routes!(create_lease))
        .api(Viewer, routes!(list_leases))
        .api(Viewer, routes!(show_lease))
        .api(Tester, routes!(release))
        .api(Tester, routes!(extend))
        .api(Tester, routes!(share))
        .api(Tester, routes!(unshare))
        .api(Viewer, routes!(waiting_steps))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LeaseWish {
    /// One bench of each, all or none.
    pub roles: Vec<String>,
    pub name: Option<String>,
    /// Replaces the roles' own image.
    pub image: Option<String>,
    /// Takes the roles from this branch, tag or commit of the lab.
    #[serde(rename = "ref")]
    pub reference: Option<String>,
    /// Gives an unmerged `ref` the roles' secrets. For admins.
    #[serde(default)]
    pub with_secrets: bool,
    /// Default: the token's.
    pub priority: Option<Priority>,
    /// Counted from the hand-over. Default: 2h.
    pub ttl: Option<Span>,
    /// How long to stay in the queue. Default: 10m.
    pub wait: Option<Span>,
    /// Waits or fails rather than take a version that is behind the lab.
    #[serde(default)]
    pub require_current: bool,
    /// The benches are held for `runs.heartbeat` only, until the client confirms by extending. So a
    /// client that dies in the queue takes no bench for long.
    #[serde(default)]
    pub tentative: bool,
    /// For a person: they are warned before it expires, and its benches are then stopped and can be
    /// recovered for `leases.grace`.
    #[serde(default)]
    pub personal: bool,
}

impl LeaseWish {
    /// With the defaults filled in.
    fn request(self, pool: &Pool) -> anyhow::Result<LeaseRequest> {
        let ttl = pool.ttl_or_default(self.ttl)?;
        Ok(LeaseRequest {
            roles: self.roles,
            name: self.name,
            image: self.image,
            reference: self.reference,
            with_secrets: self.with_secrets,
            priority: self.priority,
            ttl: if self.tentative { ttl.min(pool.settings.runs.heartbeat.0) } else { ttl },
            wait: self.wait.map_or(Duration::from_secs(600), |wait| wait.0),
            require_current: self.require_current,
            personal: self.personal,
            tentative: self.tentative,
        })
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ShareWish {
    pub user: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtensionWish {
    /// Counted from now. A lease is never shortened. Default: 2h.
    pub ttl: Option<Span>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LeaseView {
    pub id: LeaseId,
    pub name: Option<String>,
    pub owner: String,
    /// The other users who may use its benches.
    pub shared_with: Vec<String>,
    pub personal: bool,
    pub priority: Priority,
    pub state: LeaseState,
    /// False while it waits, and while a bench is joining, booting, stopping or being reset.
    pub settled: bool,
    pub created_at: Moment,
    /// Null until it is granted.
    pub expires_at: Option<Moment>,
    /// Set while a personal lease has expired, and extending it would recover its stopped benches.
    pub grace_until: Option<Moment>,
    /// Empty until it is granted. One that is being reset is left out.
    pub benches: Vec<LeasedBench>,
    pub waiting: Option<Waiting>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LeasedBench {
    pub id: BenchId,
    pub name: String,
    pub role: String,
    pub role_version: String,
    /// The lab had a newer version, not yet passed or broken, when it was handed over.
    pub behind_lab: bool,
    pub provider: String,
    /// Null once it is gone.
    pub phase: Option<Phase>,
    /// What last went wrong with it.
    pub note: Option<String>,
}

impl LeasedBench {
    pub(super) fn of(slot: &Slot) -> Option<LeasedBench> {
        Some(LeasedBench {
            id: slot.bench?,
            name: slot.name.clone(),
            role: slot.role.clone(),
            role_version: slot.version.clone()?,
            behind_lab: slot.behind,
            provider: slot.provider.clone()?,
            phase: slot.phase,
            note: slot.note.clone(),
        })
    }
}

fn is_settled(lease: &Lease) -> bool {
    !matches!(lease.state, LeaseState::Waiting | LeaseState::Active) || lease.slots.iter().all(Slot::is_settled)
}

pub(super) fn view(pool: &Pool, lease: Lease) -> LeaseView {
    let benches = lease.slots.iter().filter_map(LeasedBench::of).collect();
    let (waiting, expires_at) = (pool.waiting(&lease), lease.slots[0].snapshot.map(|_| lease.deadline));
    let settled = is_settled(&lease);
    let Lease { id, name, owner, shared_with, personal, grace_until, priority, state, created_at, error, .. } = lease;
    LeaseView {
        id,
        name,
        owner,
        shared_with,
        personal,
        grace_until,
        priority,
        state,
        settled,
        created_at,
        expires_at,
        benches,
        waiting,
        error,
    }
}

/// Ask for benches
///
/// Answers at once: `active` if benches were warm, else `waiting`.
#[utoipa::path(post, path = "/leases", params(Once), request_body = LeaseWish, responses((status = CREATED, body = LeaseView)))]
async fn create_lease(
    State(app): State<App>,
    caller: Caller,
    note: Noted,
    Once { key }: Once,
    Json(wish): Json<LeaseWish>,
) -> Reply<(StatusCode, Json<LeaseView>)> {
    let lease = match key.as_deref() {
        Some(key) => app.pool.lease_once(&caller, key, wish.request(&app.pool)?).await?,
        None => app.pool.lease(&caller, wish.request(&app.pool)?).await?,
    };
    note.add(format_args!("{} {}", lease.id, lease.slots[0].role));
    Ok((StatusCode::CREATED, Json(view(&app.pool, lease))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Whose {
    /// Only those that the token's user owns or shares.
    mine: Option<bool>,
    /// Only those that the token's user owns.
    owned: Option<bool>,
}

/// The waiting and active leases, oldest first
#[utoipa::path(get, path = "/leases", params(Whose), responses((status = OK, body = Vec<LeaseView>)))]
async fn list_leases(
    State(app): State<App>,
    caller: Caller,
    Query(whose): Query<Whose>,
) -> Reply<Json<Vec<LeaseView>>> {
    let owned = whose.owned == Some(true);
    let mut leases = match owned || whose.mine == Some(true) {
        true => app.pool.store.leases_of(&caller.user).await?,
        false => app.pool.store.live_leases().await?,
    };
    leases.retain(|lease| !owned || lease.owner == caller.user);
    Ok(Json(leases.into_iter().map(|lease| view(&app.pool, lease)).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Poll {
    /// Holds the answer back until a lease that is not settled changes, for at most this long and one minute.
    wait: Option<Span>,
}

/// One lease, by its id or name or by one of its benches'
#[utoipa::path(get, path = "/leases/{lease}", params(("lease" = String, Path), Poll), responses((status = OK, body = LeaseView)))]
async fn show_lease(
    State(app): State<App>,
    Path(reference): Path<String>,
    Query(poll): Query<Poll>,
) -> Reply<Json<LeaseView>> {
    let id = app.pool.find_lease(&reference).await?.id;
    let mut changes = app.pool.lease_changes.subscribe(id);
    let mut lease = app.pool.lease_by_id(id).await?;
    if let Some(wait) = poll.wait.filter(|_| !is_settled(&lease)) {
        _ = tokio::time::timeout(wait.0.min(LONGEST_POLL), changes.fired()).await;
        lease = app.pool.lease_by_id(id).await?;
    }
    Ok(Json(view(&app.pool, lease)))
}

/// Release a lease; doing so twice is no error
#[utoipa::path(delete, path = "/leases/{lease}", params(("lease" = String, Path)), responses((status = OK, body = LeaseView)))]
async fn release(State(app): State<App>, caller: Caller, Path(reference): Path<String>) -> Reply<Json<LeaseView>> {
    let lease = app.pool.find_lease(&reference).await?;
    caller.may_end(&lease)?;
    let lease = app.pool.release(lease.id).await?;
    Ok(Json(view(&app.pool, lease)))
}

/// Make a lease last longer, or recover it from its grace period
#[utoipa::path(post, path = "/leases/{lease}/extend", params(("lease" = String, Path)), request_body = ExtensionWish, responses((status = OK, body = LeaseView)))]
async fn extend(
    State(app): State<App>,
    caller: Caller,
    Path(reference): Path<String>,
    Json(wish): Json<ExtensionWish>,
) -> Reply<Json<LeaseView>> {
    let lease =
        app.pool.extend(app.pool.own_lease(&caller, &reference).await?.id, app.pool.ttl_or_default(wish.ttl)?).await?;
    Ok(Json(view(&app.pool, lease)))
}

/// Let a colleague use a lease's benches
#[utoipa::path(post, path = "/leases/{lease}/shares", params(("lease" = String, Path)), request_body = ShareWish, responses((status = OK, body = LeaseView)))]
async fn share(
    State(app): State<App>,
    caller: Caller,
    Path(reference): Path<String>,
    note: Noted,
    Json(wish): Json<ShareWish>,
) -> Reply<Json<LeaseView>> {
    // Accounts' names are in lower case, however people write them.
    let account = app.pool.store.account(&wish.user.to_lowercase()).await?;
    if let Some(Account { name, .. }) =
        account.as_ref().filter(|account| account.disabled || account.access < Access::Tester)
    {
        Err(Refusal::Field("user", format!("{name} has no tester's access, and so could not use it; ask an admin")))?;
    }
    let user = account.map_or(wish.user, |account| account.name);
    note.add(&user);
    Ok(Json(view(&app.pool, app.pool.share(&caller, &reference, &user).await?)))
}

/// Accounts' names are in lower case, but a CI token's user may have any.
fn as_shared(user: String, shared_with: &[String]) -> String {
    let lower = user.to_lowercase();
    if !shared_with.contains(&user) && shared_with.contains(&lower) { lower } else { user }
}

/// End a share, and close every connection to the lease's benches
#[utoipa::path(delete, path = "/leases/{lease}/shares/{user}", params(("lease" = String, Path), ("user" = String, Path)), responses((status = OK, body = LeaseView)))]
async fn unshare(
    State(app): State<App>,
    caller: Caller,
    Path((reference, user)): Path<(String, String)>,
) -> Reply<Json<LeaseView>> {
    let user = as_shared(user, &app.pool.find_lease(&reference).await?.shared_with);
    Ok(Json(view(&app.pool, app.pool.unshare(&caller, &reference, &user).await?)))
}

/// The steps so far of the build or the bench that a lease waits for
#[utoipa::path(get, path = "/leases/{lease}/steps", params(("lease" = String, Path)), responses((status = OK, body = Vec<BuildStep>)))]
async fn waiting_steps(State(app): State<App>, Path(reference): Path<String>) -> Reply<Json<Vec<BuildStep>>> {
    Ok(Json(app.pool.waiting_steps(&app.pool.find_lease(&reference).await?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_ends_under_the_spelling_that_made_it() {
        let shared_with = ["ann", "CI", "ci"].map(String::from);
        assert_eq!(["Ann", "CI", "Bob"].map(|user| as_shared(user.into(), &shared_with)), ["ann", "CI", "Bob"]);
    }
}
