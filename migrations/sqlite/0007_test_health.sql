-- The run that this repeats in order to measure its reliability.
ALTER TABLE runs ADD COLUMN repeat_of TEXT;
CREATE INDEX runs_by_original ON runs (repeat_of, created_at) WHERE repeat_of IS NOT NULL;
CREATE INDEX listed_runs_by_age ON runs (created_at) WHERE repeat_of IS NULL AND parent IS NULL;
CREATE INDEX listed_runs_by_job ON runs (job, created_at) WHERE repeat_of IS NULL AND parent IS NULL;

-- Finished runs that have yet to enter `comparisons`, `flakes` and `trends`.
CREATE TABLE unreviewed (
    run         TEXT PRIMARY KEY REFERENCES runs (id),
    finished_at BIGINT NOT NULL
);

-- What is known from the runs of one job, cell, commit and role version.
CREATE TABLE comparisons (
    digest  TEXT PRIMARY KEY,
    state   TEXT NOT NULL,
    seen_at BIGINT NOT NULL
);
CREATE INDEX comparisons_by_age ON comparisons (seen_at);

-- A test's failures where it has also passed. `run` is the last of them.
CREATE TABLE flakes (
    job      TEXT NOT NULL,
    test     BIGINT NOT NULL,
    run      TEXT NOT NULL,
    failures BIGINT NOT NULL,
    seen_at  BIGINT NOT NULL,
    PRIMARY KEY (test, run)
);
CREATE INDEX flakes_by_age ON flakes (seen_at);

CREATE TABLE quarantines (
    job       TEXT NOT NULL,
    test      BIGINT NOT NULL,
    name      TEXT NOT NULL,
    reason    TEXT NOT NULL,
    -- Null if it was found flaky.
    opened_by TEXT,
    opened_at BIGINT NOT NULL,
    -- The repository's identity, and the bug there, once that is known to be open.
    tracker   TEXT,
    bug       BIGINT,
    bug_url   TEXT,
    -- Why it ended.
    ending    TEXT,
    closed_at BIGINT,
    PRIMARY KEY (test, job, opened_at)
);
CREATE UNIQUE INDEX one_open_quarantine ON quarantines (job, test) WHERE closed_at IS NULL;
CREATE INDEX quarantines_by_end ON quarantines (closed_at);

-- A job's sums for the hour from `since`. The line is `runs`, `rolling`, or `level NAME`.
CREATE TABLE trends (
    job     TEXT NOT NULL,
    since   BIGINT NOT NULL,
    line    TEXT NOT NULL,
    runs    BIGINT NOT NULL,
    clean   BIGINT NOT NULL,
    passed  BIGINT NOT NULL,
    failed  BIGINT NOT NULL,
    skipped BIGINT NOT NULL,
    millis  BIGINT NOT NULL,
    PRIMARY KEY (job, since, line)
);
CREATE INDEX trends_by_age ON trends (since);

-- One cell of a job that has `monitor`.
CREATE TABLE runners (
    job            TEXT NOT NULL,
    cell           TEXT NOT NULL,
    -- Null while it or its job is paused.
    watched_since  BIGINT,
    paused_by      TEXT,
    silenced_until BIGINT,
    PRIMARY KEY (job, cell)
);

CREATE TABLE incidents (
    id              TEXT PRIMARY KEY,
    job             TEXT NOT NULL,
    cell            TEXT NOT NULL,
    rule            TEXT NOT NULL,
    -- What was so when it opened.
    breach          TEXT NOT NULL,
    opened_at       BIGINT NOT NULL,
    healthy_since   BIGINT,
    acknowledged_by TEXT,
    -- The state that its destinations last heard of.
    told            TEXT,
    resolution      TEXT,
    resolved_at     BIGINT
);
CREATE UNIQUE INDEX one_open_incident ON incidents (job, cell, rule) WHERE resolved_at IS NULL;
CREATE INDEX incidents_by_end ON incidents (resolved_at);
CREATE INDEX incidents_by_age ON incidents (opened_at);
