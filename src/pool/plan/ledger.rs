//! A provider's capacity, as a plan spends it.

use super::room::Claim;
use crate::provider::Resources;
use crate::store::{Bench, BenchState};
use crate::units::ByteSize;

#[derive(Default)]
pub struct Ledger {
    pub capacity: Resources,
    free: Resources,
    /// What will be free once the benches being destroyed are gone.
    pub soon: Resources,
    /// What the warm benches that nobody is promised have.
    pub idle: Resources,
    building: Resources,
    /// Somebody earlier found no room, so nobody later may take what becomes free.
    pub held: bool,
    /// The sizes of the benches there that find no room, whatever the figures say.
    pub cramped: Vec<Resources>,
    /// What may give way for them.
    pub relief: Option<Claim>,
}

impl Ledger {
    pub fn new(capacity: Resources) -> Ledger {
        Ledger { capacity, free: capacity, soon: capacity, ..Ledger::default() }
    }

    pub fn occupy(&mut self, size: Resources, leaving: bool) {
        self.free = self.free.plus(size, -1);
        self.soon = self.soon.plus(size, if leaving { 0 } else { -1 });
    }

    pub fn count_idle(&mut self, bench: &Bench, size: Resources, times: i64) {
        self.idle = self.idle.plus(size, if bench.state == BenchState::Warm { times } else { 0 });
    }

    /// Whether a bench of this size would find no room either, or take that of one that is wanted more.
    pub fn cramps(&self, size: Resources) -> bool {
        self.relief.is_some() || self.cramped.iter().any(|&cramped| size.holds(cramped))
    }

    pub fn is_emptying(&self) -> bool {
        self.soon != self.free
    }

    pub fn has_room(&self, size: Resources) -> bool {
        !self.held && self.free.holds(size)
    }

    /// Why there is no room for a bench of this size.
    pub fn shortage(&self, size: Resources, limit: &str) -> String {
        let (taken, capacity) = (self.capacity.plus(self.soon, -1), self.capacity);
        let [memory_taken, memory] = [taken.memory, capacity.memory].map(|bytes| ByteSize(bytes as u64));
        if self.soon.cpus < size.cpus {
            format!(
                "benches have {} of its {} CPUs, and this one needs {}; release one, or raise {limit}",
                taken.cpus, capacity.cpus, size.cpus
            )
        } else if self.soon.memory < size.memory {
            format!(
                "benches have {memory_taken} of its {memory}, and this one needs {}; release one, or raise {limit}",
                ByteSize(size.memory as u64)
            )
        } else {
            "what is free is kept for an earlier, larger request".into()
        }
    }

    pub fn count_build(&mut self, size: Resources) {
        self.building = self.building.plus(size, 1);
    }

    /// Rollouts take at most half of a provider, so that a change to every role stops no CI.
    pub fn may_roll_out(&self, size: Resources) -> bool {
        self.building == Resources::default()
            || self.capacity.holds(Resources::default().plus(self.building.plus(size, 1), 2))
    }
}
