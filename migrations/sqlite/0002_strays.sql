ALTER TABLE installation ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;
-- The database was restored, and the provider's machines have not been listed since.
ALTER TABLE providers ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;

-- Machines that a restored database did not know. Somebody may be using them.
CREATE TABLE strays (
    provider TEXT NOT NULL,
    bench    TEXT NOT NULL,
    PRIMARY KEY (provider, bench)
);

-- Logs have gone to a storage, which holds a mark to show that it is the same one.
ALTER TABLE installation ADD COLUMN stored BIGINT NOT NULL DEFAULT 0;
