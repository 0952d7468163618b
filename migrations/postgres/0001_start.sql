-- The tables of ../sqlite, which explains them. "C" sorts and compares as SQLite does.

CREATE TABLE installation (
    one BIGINT PRIMARY KEY CHECK (one = 1),
    id  TEXT COLLATE "C" NOT NULL
);

CREATE TABLE accounts (
    name       TEXT COLLATE "C" PRIMARY KEY,
    email      TEXT COLLATE "C",
    vouched    BIGINT NOT NULL DEFAULT 1,
    access     TEXT COLLATE "C" NOT NULL,
    password   TEXT COLLATE "C",
    subject    TEXT COLLATE "C" UNIQUE,
    disabled   BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);
CREATE TABLE passes (
    hash       TEXT COLLATE "C" PRIMARY KEY,
    purpose    TEXT COLLATE "C" NOT NULL,
    account    TEXT COLLATE "C" NOT NULL REFERENCES accounts (name),
    expires_at BIGINT NOT NULL
);
CREATE INDEX passes_by_account ON passes (account);
CREATE INDEX passes_by_expiry ON passes (expires_at);

CREATE TABLE tokens (
    hash       TEXT COLLATE "C" PRIMARY KEY,
    name       TEXT COLLATE "C" NOT NULL UNIQUE,
    kind       TEXT COLLATE "C" NOT NULL,
    owner      TEXT COLLATE "C" NOT NULL,
    access     TEXT COLLATE "C" NOT NULL,
    scope      TEXT COLLATE "C" NOT NULL,
    priority   TEXT COLLATE "C" NOT NULL,
    expires_at BIGINT,
    created_at BIGINT NOT NULL
);
CREATE INDEX tokens_by_owner ON tokens (owner);

CREATE TABLE audit (
    position BIGINT PRIMARY KEY,
    at       BIGINT NOT NULL,
    actor    TEXT COLLATE "C" NOT NULL,
    token    TEXT COLLATE "C" NOT NULL,
    address  TEXT COLLATE "C" NOT NULL,
    action   TEXT COLLATE "C" NOT NULL,
    subject  TEXT COLLATE "C" NOT NULL,
    status   BIGINT NOT NULL
);
CREATE INDEX audit_by_actor ON audit (actor, position);
CREATE INDEX audit_by_age ON audit (at);
CREATE TABLE quotas (
    holder  TEXT COLLATE "C" PRIMARY KEY,
    benches BIGINT NOT NULL
);
CREATE TABLE providers (
    name     TEXT COLLATE "C" PRIMARY KEY,
    owner    TEXT COLLATE "C" NOT NULL,
    epoch    BIGINT NOT NULL,
    draining BIGINT NOT NULL DEFAULT 0
);
CREATE TABLE roles (
    name       TEXT COLLATE "C" PRIMARY KEY,
    lab_commit TEXT COLLATE "C" NOT NULL
);
CREATE TABLE role_versions (
    role         TEXT COLLATE "C" NOT NULL,
    position     BIGINT NOT NULL,
    version      TEXT COLLATE "C" NOT NULL,
    lab_commit   TEXT COLLATE "C" NOT NULL,
    author       TEXT COLLATE "C" NOT NULL,
    subject      TEXT COLLATE "C" NOT NULL,
    committed_at BIGINT NOT NULL,
    sources      TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (role, position)
);
CREATE TABLE followed_lab (
    one        BIGINT PRIMARY KEY CHECK (one = 1),
    lab_commit TEXT COLLATE "C" NOT NULL
);

CREATE TABLE snapshots (
    id          TEXT COLLATE "C" PRIMARY KEY,
    role        TEXT COLLATE "C" NOT NULL,
    version     TEXT COLLATE "C" NOT NULL,
    lab_commit  TEXT COLLATE "C" NOT NULL,
    provider    TEXT COLLATE "C" NOT NULL,
    fingerprint TEXT COLLATE "C" NOT NULL,
    cpus        BIGINT NOT NULL,
    memory      BIGINT NOT NULL,
    state       TEXT COLLATE "C" NOT NULL,
    stale       BIGINT NOT NULL DEFAULT 0,
    origin      TEXT COLLATE "C",
    packages    TEXT COLLATE "C",
    error       TEXT COLLATE "C",
    failures    BIGINT NOT NULL,
    retry_at    BIGINT NOT NULL DEFAULT 0,
    used_at     BIGINT NOT NULL DEFAULT 0,
    created_at  BIGINT NOT NULL
);
CREATE INDEX snapshots_by_state ON snapshots (state, role);
CREATE INDEX snapshots_by_version ON snapshots (role, version, created_at);
CREATE UNIQUE INDEX one_serving_snapshot ON snapshots (role, provider) WHERE state = 'serving';
CREATE TABLE benches (
    id         TEXT COLLATE "C" PRIMARY KEY,
    snapshot   TEXT COLLATE "C" NOT NULL REFERENCES snapshots (id),
    state      TEXT COLLATE "C" NOT NULL,
    phase      TEXT COLLATE "C" NOT NULL DEFAULT 'running',
    parked     BIGINT NOT NULL DEFAULT 0,
    warm_at    BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);
CREATE INDEX benches_by_snapshot ON benches (snapshot, state, created_at);
CREATE INDEX benches_by_state ON benches (state);

CREATE TABLE leases (
    id              TEXT COLLATE "C" PRIMARY KEY,
    name            TEXT COLLATE "C",
    owner           TEXT COLLATE "C" NOT NULL,
    token           TEXT COLLATE "C" NOT NULL,
    priority        TEXT COLLATE "C" NOT NULL,
    state           TEXT COLLATE "C" NOT NULL,
    ttl             BIGINT NOT NULL,
    require_current BIGINT NOT NULL,
    kept            BIGINT NOT NULL DEFAULT 0,
    open            BIGINT NOT NULL DEFAULT 1,
    deadline        BIGINT NOT NULL,
    personal        BIGINT NOT NULL DEFAULT 0,
    tentative       BIGINT NOT NULL DEFAULT 0,
    grace_until     BIGINT,
    told_of         BIGINT NOT NULL DEFAULT 0,
    error           TEXT COLLATE "C",
    created_at      BIGINT NOT NULL
);
CREATE INDEX leases_by_state ON leases (state, open);
CREATE INDEX leases_by_age ON leases (state, created_at, id);
CREATE INDEX leases_by_owner ON leases (owner, state);
CREATE INDEX leases_by_name ON leases (name);
CREATE UNIQUE INDEX one_live_lease_a_name ON leases (name) WHERE state IN ('waiting', 'active');

CREATE TABLE slots (
    lease    TEXT COLLATE "C" NOT NULL REFERENCES leases (id),
    position BIGINT NOT NULL,
    name     TEXT COLLATE "C" NOT NULL,
    role     TEXT COLLATE "C" NOT NULL,
    bench    TEXT COLLATE "C" UNIQUE,
    snapshot TEXT COLLATE "C" REFERENCES snapshots (id),
    behind   BIGINT NOT NULL DEFAULT 0,
    note     TEXT COLLATE "C",
    PRIMARY KEY (lease, position)
);
CREATE INDEX slots_by_name ON slots (name);

CREATE TABLE shares (
    lease     TEXT COLLATE "C" NOT NULL REFERENCES leases (id),
    colleague TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (lease, colleague)
);
CREATE INDEX shares_by_colleague ON shares (colleague);
CREATE TABLE usage (
    grain        BIGINT NOT NULL,
    since        BIGINT NOT NULL,
    granted      BIGINT NOT NULL,
    warm_hits    BIGINT NOT NULL,
    total_wait   BIGINT NOT NULL,
    longest_wait BIGINT NOT NULL,
    most_leased  BIGINT NOT NULL,
    warm_time    BIGINT NOT NULL,
    watched      BIGINT NOT NULL,
    PRIMARY KEY (grain, since)
);

CREATE TABLE runs (
    id          TEXT COLLATE "C" PRIMARY KEY,
    job         TEXT COLLATE "C",
    cell        TEXT COLLATE "C" NOT NULL,
    batch       TEXT COLLATE "C" NOT NULL,
    cause       TEXT COLLATE "C",
    lane        TEXT COLLATE "C",
    held        BIGINT NOT NULL,
    cancelled   TEXT COLLATE "C",
    lease       TEXT COLLATE "C" REFERENCES leases (id),
    slot        BIGINT NOT NULL,
    bench       TEXT COLLATE "C",
    snapshot    TEXT COLLATE "C" REFERENCES snapshots (id),
    state       TEXT COLLATE "C" NOT NULL,
    request     TEXT COLLATE "C" NOT NULL,
    progress    TEXT COLLATE "C",
    summary     TEXT COLLATE "C",
    created_at  BIGINT NOT NULL,
    started_at  BIGINT,
    finished_at BIGINT
);
CREATE INDEX runs_by_state ON runs (state, job, created_at);
CREATE INDEX runs_by_state_and_age ON runs (state, created_at);
CREATE INDEX runs_by_cell ON runs (job, cell, created_at);
CREATE INDEX runs_by_age ON runs (created_at);
CREATE INDEX runs_by_job ON runs (job, created_at);
CREATE INDEX runs_by_batch ON runs (batch);
CREATE TABLE observed (
    job     TEXT COLLATE "C" NOT NULL,
    subject TEXT COLLATE "C" NOT NULL,
    value   TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (job, subject)
);

CREATE TABLE pauses (
    job       TEXT COLLATE "C" PRIMARY KEY,
    paused_by TEXT COLLATE "C" NOT NULL
);
CREATE TABLE deferred (
    job     TEXT COLLATE "C" NOT NULL,
    lane    TEXT COLLATE "C" NOT NULL,
    event   TEXT COLLATE "C" NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (job, lane)
);
CREATE TABLE blobs (
    run         TEXT COLLATE "C" NOT NULL REFERENCES runs (id),
    kind        TEXT COLLATE "C" NOT NULL,
    size        BIGINT NOT NULL,
    finished_at BIGINT NOT NULL,
    expired_at  BIGINT,
    PRIMARY KEY (run, kind)
);
CREATE INDEX blobs_by_age ON blobs (kind, finished_at, size) WHERE size > 0;
CREATE INDEX runs_by_end ON runs (finished_at);
CREATE TABLE test_names (
    id    BIGINT PRIMARY KEY,
    suite TEXT COLLATE "C" NOT NULL,
    name  TEXT COLLATE "C" NOT NULL
);
CREATE TABLE test_outcomes (
    run    TEXT COLLATE "C" PRIMARY KEY REFERENCES runs (id),
    packed BYTEA NOT NULL
);
CREATE TABLE test_details (
    run      TEXT COLLATE "C" NOT NULL REFERENCES runs (id),
    position BIGINT NOT NULL,
    details  TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (run, position)
);
CREATE TABLE outbox (
    id          TEXT COLLATE "C" PRIMARY KEY,
    position    BIGINT NOT NULL,
    kind        TEXT COLLATE "C" NOT NULL,
    destination TEXT COLLATE "C" NOT NULL,
    topic       TEXT COLLATE "C" NOT NULL,
    about       TEXT COLLATE "C" NOT NULL,
    body        TEXT COLLATE "C" NOT NULL,
    state       TEXT COLLATE "C" NOT NULL,
    attempts    BIGINT NOT NULL DEFAULT 0,
    retry_at    BIGINT NOT NULL,
    hold_until  BIGINT NOT NULL DEFAULT 0,
    error       TEXT COLLATE "C",
    created_at  BIGINT NOT NULL,
    finished_at BIGINT
);
CREATE INDEX outbox_by_position ON outbox (position);
CREATE INDEX outbox_by_turn ON outbox (state, destination, retry_at, position);
CREATE INDEX outbox_by_topic ON outbox (state, destination, topic, position);
CREATE INDEX outbox_by_hold ON outbox (destination, hold_until);
CREATE TABLE broken_changes (
    lab_commit TEXT COLLATE "C" PRIMARY KEY,
    told_at    BIGINT NOT NULL
);
CREATE TABLE standings (
    job       TEXT COLLATE "C" NOT NULL,
    cell      TEXT COLLATE "C" NOT NULL,
    git_ref   TEXT COLLATE "C" NOT NULL,
    proposed  BIGINT NOT NULL,
    state     TEXT COLLATE "C" NOT NULL,
    queued_at BIGINT NOT NULL,
    last_pass TEXT COLLATE "C",
    PRIMARY KEY (job, git_ref, cell)
);

-- The rest is about the servers that share this database, and is in no backup.

CREATE TABLE leader (
    one    BIGINT PRIMARY KEY CHECK (one = 1),
    -- Null once it has resigned.
    server TEXT,
    epoch  BIGINT NOT NULL,
    -- Counts up for as long as the leader is well.
    beat   BIGINT NOT NULL,
    -- What servers show each other.
    key    TEXT NOT NULL
);

CREATE TABLE servers (
    id      TEXT PRIMARY KEY,
    about   TEXT NOT NULL,
    seen_at TIMESTAMPTZ NOT NULL
);

-- Where each provider is that only its own host can reach.
CREATE TABLE homes (
    provider TEXT PRIMARY KEY,
    home     TEXT NOT NULL
);
