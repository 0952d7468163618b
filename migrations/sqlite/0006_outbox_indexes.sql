-- The list of undelivered messages, and the removal of old ones, read only the rows that they need.
CREATE INDEX outbox_by_state ON outbox (state, position);
CREATE INDEX outbox_by_end ON outbox (finished_at);
