-- The run that this is a shard of.
ALTER TABLE runs ADD COLUMN parent TEXT;
CREATE INDEX runs_by_parent ON runs (parent, created_at) WHERE parent IS NOT NULL;

-- Which shard runs which test files.
CREATE TABLE splits (
    run    TEXT PRIMARY KEY REFERENCES runs (id),
    -- How many shards have any.
    shards BIGINT NOT NULL,
    -- Null once the run is over.
    files  TEXT
);

-- How long each test file last took. The scope is a job's cell, or a user and a role.
CREATE TABLE file_durations (
    scope   TEXT NOT NULL,
    file    TEXT NOT NULL,
    millis  BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (scope, file)
);
CREATE INDEX file_durations_by_age ON file_durations (seen_at);

-- Names that may not be in `test_names` yet: each suite and name after its length (4 bytes,
-- little-endian), all in one LZ4 block.
CREATE TABLE new_test_names (
    run   TEXT PRIMARY KEY REFERENCES runs (id),
    names BLOB NOT NULL
);
