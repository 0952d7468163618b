//! A provider's capacity, as a plan spends it.

use crate::provider::Resources;

impl Resources {
    pub(super) fn holds(self, size: Resources) -> bool {
        self.cpus >= size.cpus && self.memory >= size.memory
    }

    pub(super) fn plus(self, size: Resources, times: i64) -> Resources {
        Resources { cpus: self.cpus + size.cpus * times, memory: self.memory + size.memory * times }
    }
}

pub struct Ledger {
    pub capacity: Resources,
    free: Resources,
    /// What will be free once the benches being destroyed are gone.
    pub soon: Resources,
    building: Resources,
    /// Somebody earlier found no room, so nobody later may take what becomes free.
    pub held: bool,
}

impl Ledger {
    pub fn new(capacity: Resources) -> Ledger {
        Ledger { capacity, free: capacity, soon: capacity, building: Resources::default(), held: false }
    }

    pub fn occupy(&mut self, size: Resources, leaving: bool) {
        self.free = self.free.plus(size, -1);
        self.soon = self.soon.plus(size, if leaving { 0 } else { -1 });
    }

    pub fn has_room(&self, size: Resources) -> bool {
        !self.held && self.free.holds(size)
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
