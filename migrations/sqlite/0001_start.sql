-- Times are microseconds since 1970 and flags are 0 or 1, both as BIGINT, so that the same
-- queries suit PostgreSQL.

CREATE TABLE installation (
    one BIGINT PRIMARY KEY CHECK (one = 1),
    id  TEXT NOT NULL
);

CREATE TABLE accounts (
    name       TEXT PRIMARY KEY,
    email      TEXT,
    -- An admin or the identity provider gave the address, so it may decide whose account this is.
    vouched    BIGINT NOT NULL DEFAULT 1,
    access     TEXT NOT NULL,
    -- An argon2 hash.
    password   TEXT,
    -- Who it is at the OpenID Connect provider: the issuer, a space, and `sub`.
    subject    TEXT UNIQUE,
    disabled   BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);

-- The secrets that browsers hold: sessions and one-time links.
CREATE TABLE passes (
    hash       TEXT PRIMARY KEY,
    purpose    TEXT NOT NULL,
    account    TEXT NOT NULL REFERENCES accounts (name),
    expires_at BIGINT NOT NULL
);
CREATE INDEX passes_by_account ON passes (account);
CREATE INDEX passes_by_expiry ON passes (expires_at);

CREATE TABLE tokens (
    hash       TEXT PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    kind       TEXT NOT NULL,
    owner      TEXT NOT NULL,
    access     TEXT NOT NULL,
    scope      TEXT NOT NULL,
    priority   TEXT NOT NULL,
    expires_at BIGINT,
    created_at BIGINT NOT NULL
);
CREATE INDEX tokens_by_owner ON tokens (owner);

CREATE TABLE audit (
    position BIGINT PRIMARY KEY,
    at       BIGINT NOT NULL,
    actor    TEXT NOT NULL,
    token    TEXT NOT NULL,
    address  TEXT NOT NULL,
    action   TEXT NOT NULL,
    subject  TEXT NOT NULL,
    -- HTTP's.
    status   BIGINT NOT NULL
);
CREATE INDEX audit_by_actor ON audit (actor, position);
CREATE INDEX audit_by_age ON audit (at);

-- The holder is `user:NAME`, `token:NAME` or `user:*`.
CREATE TABLE quotas (
    holder  TEXT PRIMARY KEY,
    benches BIGINT NOT NULL
);

-- An agent's channel is exclusive: it serves the server with the highest epoch.
CREATE TABLE providers (
    name     TEXT PRIMARY KEY,
    owner    TEXT NOT NULL,
    epoch    BIGINT NOT NULL,
    draining BIGINT NOT NULL DEFAULT 0
);

-- The commit of each role as last seen valid, which stands in while the role is broken.
CREATE TABLE roles (
    name       TEXT PRIMARY KEY,
    lab_commit TEXT NOT NULL
);

-- The commits that gave each role a new version.
CREATE TABLE role_versions (
    role         TEXT NOT NULL,
    position     BIGINT NOT NULL,
    version      TEXT NOT NULL,
    lab_commit   TEXT NOT NULL,
    author       TEXT NOT NULL,
    subject      TEXT NOT NULL,
    committed_at BIGINT NOT NULL,
    -- What it is made of, such as `recipes/nginx`, a line each.
    sources      TEXT NOT NULL,
    PRIMARY KEY (role, position)
);

-- The commit up to which `role_versions` goes.
CREATE TABLE followed_lab (
    one        BIGINT PRIMARY KEY CHECK (one = 1),
    lab_commit TEXT NOT NULL
);

CREATE TABLE snapshots (
    id          TEXT PRIMARY KEY,
    role        TEXT NOT NULL,
    version     TEXT NOT NULL,
    lab_commit  TEXT NOT NULL,
    provider    TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    cpus        BIGINT NOT NULL,
    memory      BIGINT NOT NULL,
    state       TEXT NOT NULL,
    stale       BIGINT NOT NULL DEFAULT 0,
    origin      TEXT,
    packages    TEXT,
    error       TEXT,
    failures    BIGINT NOT NULL,
    retry_at    BIGINT NOT NULL DEFAULT 0,
    -- When its last bench went.
    used_at     BIGINT NOT NULL DEFAULT 0,
    created_at  BIGINT NOT NULL
);
CREATE INDEX snapshots_by_state ON snapshots (state, role);
CREATE INDEX snapshots_by_version ON snapshots (role, version, created_at);
CREATE UNIQUE INDEX one_serving_snapshot ON snapshots (role, provider) WHERE state = 'serving';

-- A row stays until its machine is seen gone.
CREATE TABLE benches (
    id         TEXT PRIMARY KEY,
    snapshot   TEXT NOT NULL REFERENCES snapshots (id),
    state      TEXT NOT NULL,
    -- Means something only while it is leased.
    phase      TEXT NOT NULL DEFAULT 'running',
    -- Stopped for its lease's grace period, and not given its place in `max` again since.
    parked     BIGINT NOT NULL DEFAULT 0,
    warm_at    BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);
CREATE INDEX benches_by_snapshot ON benches (snapshot, state, created_at);
CREATE INDEX benches_by_state ON benches (state);

CREATE TABLE leases (
    id              TEXT PRIMARY KEY,
    name            TEXT,
    owner           TEXT NOT NULL,
    token           TEXT NOT NULL,
    priority        TEXT NOT NULL,
    state           TEXT NOT NULL,
    ttl             BIGINT NOT NULL,
    require_current BIGINT NOT NULL,
    kept            BIGINT NOT NULL DEFAULT 0,
    -- Whether a slot has no bench, so that a hand-over need not look at every active lease.
    open            BIGINT NOT NULL DEFAULT 1,
    -- When a waiting lease gives up, or an active one expires.
    deadline        BIGINT NOT NULL,
    personal        BIGINT NOT NULL DEFAULT 0,
    tentative       BIGINT NOT NULL DEFAULT 0,
    -- Set while a personal lease is past its deadline, and can be recovered.
    grace_until     BIGINT,
    -- The deadline or end of grace of which its owner has been told.
    told_of         BIGINT NOT NULL DEFAULT 0,
    error           TEXT,
    created_at      BIGINT NOT NULL
);
CREATE INDEX leases_by_state ON leases (state, open);
CREATE INDEX leases_by_age ON leases (state, created_at, id);
CREATE INDEX leases_by_owner ON leases (owner, state);
CREATE INDEX leases_by_name ON leases (name);
CREATE UNIQUE INDEX one_live_lease_a_name ON leases (name) WHERE state IN ('waiting', 'active');

CREATE TABLE slots (
    lease    TEXT NOT NULL REFERENCES leases (id),
    position BIGINT NOT NULL,
    name     TEXT NOT NULL,
    role     TEXT NOT NULL,
    -- The last line of defence for "a bench serves one lease". Null while it waits for one.
    bench    TEXT UNIQUE,
    snapshot TEXT REFERENCES snapshots (id),
    behind   BIGINT NOT NULL DEFAULT 0,
    -- What last went wrong with its bench.
    note     TEXT,
    PRIMARY KEY (lease, position)
);
CREATE INDEX slots_by_name ON slots (name);

CREATE TABLE shares (
    lease     TEXT NOT NULL REFERENCES leases (id),
    colleague TEXT NOT NULL,
    PRIMARY KEY (lease, colleague)
);
CREATE INDEX shares_by_colleague ON shares (colleague);

-- What happened in the `grain` microseconds from `since`. Each grain covers the time anew.
CREATE TABLE usage (
    grain        BIGINT NOT NULL,
    since        BIGINT NOT NULL,
    granted      BIGINT NOT NULL,
    warm_hits    BIGINT NOT NULL,
    total_wait   BIGINT NOT NULL,
    longest_wait BIGINT NOT NULL,
    most_leased  BIGINT NOT NULL,
    -- Warm benches times microseconds, over the `watched` microseconds in which the server ran.
    warm_time    BIGINT NOT NULL,
    watched      BIGINT NOT NULL,
    PRIMARY KEY (grain, since)
);

CREATE TABLE runs (
    id          TEXT PRIMARY KEY,
    job         TEXT,
    -- The job's matrix cell, in words.
    cell        TEXT NOT NULL,
    -- The first of the runs that one event started.
    batch       TEXT NOT NULL,
    cause       TEXT,
    -- The observed subject that started it.
    lane        TEXT,
    -- It waits for approval.
    held        BIGINT NOT NULL,
    -- Why it is to be cancelled.
    cancelled   TEXT,
    -- Null while a job's run waits for its turn.
    lease       TEXT REFERENCES leases (id),
    slot        BIGINT NOT NULL,
    -- What it started on; a reset gives the slot another.
    bench       TEXT,
    snapshot    TEXT REFERENCES snapshots (id),
    state       TEXT NOT NULL,
    request     TEXT NOT NULL,
    -- How far its steps are.
    progress    TEXT,
    summary     TEXT,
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

-- What each job last saw of a ref, a package or a schedule.
CREATE TABLE observed (
    job     TEXT NOT NULL,
    subject TEXT NOT NULL,
    value   TEXT NOT NULL,
    PRIMARY KEY (job, subject)
);

CREATE TABLE pauses (
    job       TEXT PRIMARY KEY,
    paused_by TEXT NOT NULL
);

-- The newest event of each lane that a paused job has yet to start on.
CREATE TABLE deferred (
    job     TEXT NOT NULL,
    lane    TEXT NOT NULL,
    event   TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (job, lane)
);

-- What a finished run's log or files take up; the size is 0 once they are removed.
CREATE TABLE blobs (
    run         TEXT NOT NULL REFERENCES runs (id),
    kind        TEXT NOT NULL,
    size        BIGINT NOT NULL,
    finished_at BIGINT NOT NULL,
    expired_at  BIGINT,
    PRIMARY KEY (run, kind)
);
CREATE INDEX blobs_by_age ON blobs (kind, finished_at, size) WHERE size > 0;
CREATE INDEX runs_by_end ON runs (finished_at);

-- The id is a hash of suite and name.
CREATE TABLE test_names (
    id    BIGINT PRIMARY KEY,
    suite TEXT NOT NULL,
    name  TEXT NOT NULL
);

-- For each test: name id (8 bytes), outcome (1), milliseconds (4), all little-endian.
CREATE TABLE test_outcomes (
    run    TEXT PRIMARY KEY REFERENCES runs (id),
    packed BLOB NOT NULL
);

-- Only for tests with more to say: failures, retries and attachments.
CREATE TABLE test_details (
    run      TEXT NOT NULL REFERENCES runs (id),
    position BIGINT NOT NULL,
    details  TEXT NOT NULL,
    PRIMARY KEY (run, position)
);

-- Messages to the outside, each written in the transaction of what it reports.
CREATE TABLE outbox (
    id          TEXT PRIMARY KEY,
    position    BIGINT NOT NULL,
    kind        TEXT NOT NULL,
    destination TEXT NOT NULL,
    -- A destination's messages on one topic leave in order.
    topic       TEXT NOT NULL,
    about       TEXT NOT NULL,
    body        TEXT NOT NULL,
    state       TEXT NOT NULL,
    attempts    BIGINT NOT NULL DEFAULT 0,
    retry_at    BIGINT NOT NULL,
    -- Until then its destination gets no message at all.
    hold_until  BIGINT NOT NULL DEFAULT 0,
    error       TEXT,
    created_at  BIGINT NOT NULL,
    finished_at BIGINT
);
CREATE INDEX outbox_by_position ON outbox (position);
CREATE INDEX outbox_by_turn ON outbox (state, destination, retry_at, position);
CREATE INDEX outbox_by_topic ON outbox (state, destination, topic, position);
CREATE INDEX outbox_by_hold ON outbox (destination, hold_until);

-- Those whose committers have been told.
CREATE TABLE broken_changes (
    lab_commit TEXT PRIMARY KEY,
    told_at    BIGINT NOT NULL
);

-- The latest verdict of each job, matrix cell and ref. The runs themselves may be gone.
CREATE TABLE standings (
    job       TEXT NOT NULL,
    cell      TEXT NOT NULL,
    -- Empty without a commit; all tags share one.
    git_ref   TEXT NOT NULL,
    -- Whether that is a pull or merge request's.
    proposed  BIGINT NOT NULL,
    state     TEXT NOT NULL,
    queued_at BIGINT NOT NULL,
    last_pass TEXT,
    PRIMARY KEY (job, git_ref, cell)
);
