-- What a usual installation has gathered: copies of the one real run and message, each older than they are.
CREATE TEMP TABLE n AS WITH RECURSIVE up(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM up WHERE i < 10000 * {times})
    SELECT i, printf('%012d', i) AS id, 'user-' || (i % (200 * {times})) AS who, i * 1000000 AS age FROM up;
CREATE TEMP TABLE run AS SELECT * FROM runs;
CREATE TEMP TABLE lease AS SELECT * FROM leases;
CREATE TEMP TABLE slot AS SELECT * FROM slots;
CREATE TEMP TABLE message AS SELECT * FROM outbox;
BEGIN;

-- A pipeline has used the name `ci` for every tenth lease.
INSERT INTO leases (id, name, owner, token, priority, state, ttl, require_current, open, deadline, created_at)
    SELECT 'l-' || n.id, iif(i % 10, NULL, 'ci'), who, 'ci', 'normal', 'released', ttl, 0, 0, deadline, created_at - age FROM n, lease;
INSERT INTO slots (lease, position, name, role, bench, snapshot)
    SELECT 'l-' || id, 0, iif(i % 10, 'plain-' || id, 'ci'), role, 'b-' || id, snapshot FROM n, slot;
INSERT INTO runs (id, job, cell, batch, cause, held, lease, slot, bench, snapshot, state, request, summary, created_at, started_at, finished_at)
    SELECT 'r-' || n.id, iif(i % 4, 'job-' || (i % (100 * {times})), job), cell, 'r-' || n.id, cause, 0, 'l-' || n.id, 0, 'b-' || n.id,
        snapshot, iif(i % 19, 'passed', 'failed'), request, summary, created_at - age, started_at - age, finished_at - age FROM n, run;
INSERT INTO blobs (run, kind, size, finished_at) SELECT id, column1, 0, finished_at FROM runs, (VALUES ('log'), ('files'));
-- A fork's, which has been approved.
UPDATE runs SET cause = json_set(cause, '$.untrusted', json('true')) WHERE id = 'r-000000000001';
INSERT INTO standings (job, cell, git_ref, proposed, state, queued_at)
    SELECT job, cell, 'refs/heads/topic-' || i, 0, 'passed', created_at - age FROM n, run WHERE i <= 20 * {times};

INSERT INTO audit (position, at, actor, token, address, action, subject, status)
    SELECT 1000 + i, created_at, who, 'ci', '127.0.0.1', 'create run', 'r-' || n.id, 201 FROM n, run;
INSERT INTO accounts (name, email, access, created_at) SELECT who, who || '@example.com', 'tester', i FROM n WHERE i <= 200 * {times};
INSERT INTO tokens (hash, name, kind, owner, access, scope, priority, created_at)
    SELECT id, who || ':' || i, 'personal', who, 'tester', (SELECT scope FROM tokens WHERE name = 'admin'), 'normal', i FROM n WHERE i <= 400 * {times};
INSERT INTO quotas (holder, benches) SELECT 'user:' || who, 10 FROM n WHERE i <= 100 * {times};

-- A quarter of the messages were given up, and a quarter wait for a destination that is away.
INSERT INTO outbox (id, position, kind, destination, topic, about, body, state, retry_at, created_at, finished_at)
    SELECT substr(message.id, 1, 2) || n.id, 1000 + i, kind, iif(i % 4, destination, 'away'), n.id, about, body,
        CASE i % 4 WHEN 0 THEN 'waiting' WHEN 1 THEN 'failed' ELSE 'sent' END, retry_at + 86400000000, created_at, iif(i % 4, finished_at, NULL)
    FROM n, message WHERE i <= 2000 * {times};
COMMIT;
