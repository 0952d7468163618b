ALTER TABLE runs ADD COLUMN parent TEXT COLLATE "C";
CREATE INDEX runs_by_parent ON runs (parent, created_at) WHERE parent IS NOT NULL;

CREATE TABLE splits (
    run    TEXT COLLATE "C" PRIMARY KEY REFERENCES runs (id),
    shards BIGINT NOT NULL,
    files  TEXT COLLATE "C"
);

CREATE TABLE file_durations (
    scope   TEXT COLLATE "C" NOT NULL,
    file    TEXT COLLATE "C" NOT NULL,
    millis  BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (scope, file)
);
CREATE INDEX file_durations_by_age ON file_durations (seen_at);

CREATE TABLE new_test_names (
    run   TEXT COLLATE "C" PRIMARY KEY REFERENCES runs (id),
    names BYTEA NOT NULL
);
