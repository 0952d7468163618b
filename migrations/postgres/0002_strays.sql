ALTER TABLE installation ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;
ALTER TABLE providers ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;

CREATE TABLE strays (
    provider TEXT COLLATE "C" NOT NULL,
    bench    TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (provider, bench)
);
