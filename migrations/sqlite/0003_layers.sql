-- Set if it was built on a layer: when that layer's first recipe was applied.
ALTER TABLE snapshots ADD COLUMN applied_at BIGINT;

-- A machine that was frozen after some of a role's recipes, for later builds to go on from.
CREATE TABLE layers (
    id         TEXT PRIMARY KEY,
    provider   TEXT NOT NULL,
    digest     TEXT NOT NULL,
    role       TEXT NOT NULL,
    hostname   TEXT NOT NULL,
    facts      TEXT NOT NULL,
    origin     TEXT NOT NULL,
    depth      BIGINT NOT NULL,
    size       BIGINT,
    applied_at BIGINT NOT NULL,
    used_at    BIGINT NOT NULL,
    UNIQUE (provider, digest)
);

-- The role uses no layer whose first recipe was applied before this.
CREATE TABLE fresh_starts (
    role       TEXT NOT NULL,
    provider   TEXT NOT NULL,
    applied_at BIGINT NOT NULL,
    PRIMARY KEY (role, provider)
);
