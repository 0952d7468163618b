//! Whose turn it is.
//!
//! Requests of one user for the same roles at the same priority form a line. One first of
//! each user's lines stands at the front, behind all that got there before. So a user delays
//! another by at most one turn, and what is at the front never falls back.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::Planner;
use crate::ids::LeaseId;
use crate::moment::Moment;
use crate::store::{Lease, LeaseState};

/// Since when each lease has been at the front.
pub type Fronts = HashMap<LeaseId, Moment>;

impl<'a> Planner<'a> {
    /// The waiting leases, the next first. One that is `stalled` by a limit of its own doesn't use
    /// up its user's turn.
    pub(super) fn turns(&self, stalled: impl Fn(&Lease) -> bool) -> (Vec<&'a Lease>, Fronts) {
        let mut lines = HashMap::<_, Vec<&Lease>>::new();
        for lease in self.world.leases.iter().filter(|lease| lease.state == LeaseState::Waiting) {
            let roles: Vec<_> = lease.slots.iter().map(|slot| &slot.role).collect();
            lines.entry((&lease.owner, &lease.token, lease.priority, roles)).or_default().push(lease);
        }
        let since = |lease: &Lease| self.world.fronts.get(&lease.id).copied().unwrap_or(self.world.now);
        let mut lines: Vec<_> = lines.into_values().collect();
        lines.sort_by_key(|line| (since(line[0]), line[0].created_at, line[0].id));

        let (mut rounds, mut order, mut fronts) = (HashMap::new(), Vec::new(), Fronts::new());
        for (place, line) in lines.iter().enumerate() {
            // A user with many lines still gets one turn a round.
            let taken = rounds.entry((&line[0].owner, line[0].priority)).or_insert(0);
            let round = if stalled(line[0]) { 0 } else { std::mem::replace(taken, *taken + 1) };
            if round == 0 || self.world.fronts.contains_key(&line[0].id) {
                fronts.insert(line[0].id, since(line[0]));
            }
            order.extend(
                line.iter().enumerate().map(|(depth, lease)| ((Reverse(lease.priority), depth, round, place), *lease)),
            );
        }
        order.sort_by_key(|(key, _)| *key);

        (order.into_iter().map(|(_, lease)| lease).collect(), fronts)
    }
}
