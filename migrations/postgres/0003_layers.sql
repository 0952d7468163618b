ALTER TABLE snapshots ADD COLUMN applied_at BIGINT;

CREATE TABLE layers (
    id         TEXT COLLATE "C" PRIMARY KEY,
    provider   TEXT COLLATE "C" NOT NULL,
    digest     TEXT COLLATE "C" NOT NULL,
    role       TEXT COLLATE "C" NOT NULL,
    hostname   TEXT COLLATE "C" NOT NULL,
    facts      TEXT COLLATE "C" NOT NULL,
    origin     TEXT COLLATE "C" NOT NULL,
    depth      BIGINT NOT NULL,
    size       BIGINT,
    applied_at BIGINT NOT NULL,
    used_at    BIGINT NOT NULL,
    UNIQUE (provider, digest)
);

CREATE TABLE fresh_starts (
    role       TEXT COLLATE "C" NOT NULL,
    provider   TEXT COLLATE "C" NOT NULL,
    applied_at BIGINT NOT NULL,
    PRIMARY KEY (role, provider)
);
