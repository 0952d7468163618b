-- With `parked`, a role's leased benches are counted from the index alone.
DROP INDEX benches_by_snapshot;
CREATE INDEX benches_by_snapshot ON benches (snapshot, state, parked, created_at);
