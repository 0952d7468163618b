ALTER TABLE runs ADD COLUMN repeat_of TEXT COLLATE "C";
CREATE INDEX runs_by_original ON runs (repeat_of, created_at) WHERE repeat_of IS NOT NULL;
CREATE INDEX listed_runs_by_age ON runs (created_at) WHERE repeat_of IS NULL AND parent IS NULL;
CREATE INDEX listed_runs_by_job ON runs (job, created_at) WHERE repeat_of IS NULL AND parent IS NULL;

CREATE TABLE unreviewed (
    run         TEXT COLLATE "C" PRIMARY KEY REFERENCES runs (id),
    finished_at BIGINT NOT NULL
);

CREATE TABLE comparisons (
    digest  TEXT COLLATE "C" PRIMARY KEY,
    state   TEXT COLLATE "C" NOT NULL,
    seen_at BIGINT NOT NULL
);
CREATE INDEX comparisons_by_age ON comparisons (seen_at);

CREATE TABLE flakes (
    job      TEXT COLLATE "C" NOT NULL,
    test     BIGINT NOT NULL,
    run      TEXT COLLATE "C" NOT NULL,
    failures BIGINT NOT NULL,
    seen_at  BIGINT NOT NULL,
    PRIMARY KEY (test, run)
);
CREATE INDEX flakes_by_age ON flakes (seen_at);

CREATE TABLE quarantines (
    job       TEXT COLLATE "C" NOT NULL,
    test      BIGINT NOT NULL,
    name      TEXT COLLATE "C" NOT NULL,
    reason    TEXT COLLATE "C" NOT NULL,
    opened_by TEXT COLLATE "C",
    opened_at BIGINT NOT NULL,
    tracker   TEXT COLLATE "C",
    bug       BIGINT,
    bug_url   TEXT COLLATE "C",
    ending    TEXT COLLATE "C",
    closed_at BIGINT,
    PRIMARY KEY (test, job, opened_at)
);
CREATE UNIQUE INDEX one_open_quarantine ON quarantines (job, test) WHERE closed_at IS NULL;
CREATE INDEX quarantines_by_end ON quarantines (closed_at);

CREATE TABLE trends (
    job     TEXT COLLATE "C" NOT NULL,
    since   BIGINT NOT NULL,
    line    TEXT COLLATE "C" NOT NULL,
    runs    BIGINT NOT NULL,
    clean   BIGINT NOT NULL,
    passed  BIGINT NOT NULL,
    failed  BIGINT NOT NULL,
    skipped BIGINT NOT NULL,
    millis  BIGINT NOT NULL,
    PRIMARY KEY (job, since, line)
);
CREATE INDEX trends_by_age ON trends (since);

CREATE TABLE runners (
    job            TEXT COLLATE "C" NOT NULL,
    cell           TEXT COLLATE "C" NOT NULL,
    watched_since  BIGINT,
    paused_by      TEXT COLLATE "C",
    silenced_until BIGINT,
    PRIMARY KEY (job, cell)
);

CREATE TABLE incidents (
    id              TEXT COLLATE "C" PRIMARY KEY,
    job             TEXT COLLATE "C" NOT NULL,
    cell            TEXT COLLATE "C" NOT NULL,
    rule            TEXT COLLATE "C" NOT NULL,
    breach          TEXT COLLATE "C" NOT NULL,
    opened_at       BIGINT NOT NULL,
    healthy_since   BIGINT,
    acknowledged_by TEXT COLLATE "C",
    told            TEXT COLLATE "C",
    resolution      TEXT COLLATE "C",
    resolved_at     BIGINT
);
CREATE UNIQUE INDEX one_open_incident ON incidents (job, cell, rule) WHERE resolved_at IS NULL;
CREATE INDEX incidents_by_end ON incidents (resolved_at);
CREATE INDEX incidents_by_age ON incidents (opened_at);
