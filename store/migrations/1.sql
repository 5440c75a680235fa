-- One schema for SQLite and PostgreSQL. Times are Unix seconds. A released migration never changes.

-- One row. Every transaction that writes raises it first, so writers take turns, and revisions are in commit order.
CREATE TABLE revision (value BIGINT NOT NULL);
INSERT INTO revision VALUES (0);

-- One row for each gateway process.
CREATE TABLE gateways (
    id BIGINT PRIMARY KEY,
    -- The number of its latest delivery of usage, so that one which is sent twice counts once.
    delivered BIGINT NOT NULL,
    -- Until then, the batch rows that it has claimed are its own.
    leased_until BIGINT NOT NULL
);

-- Each charge is added to its hour, its day and its month.
-- The cost is cost_millionths / 10^6 + cost_trillionths / 10^12.
CREATE TABLE usage (
    span TEXT NOT NULL,
    start BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    key_name TEXT NOT NULL,
    model TEXT NOT NULL,
    requests BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost_millionths BIGINT NOT NULL,
    cost_trillionths BIGINT NOT NULL,
    PRIMARY KEY (span, start, tenant, key_name, model)
);
CREATE INDEX usage_by_tenant ON usage (tenant, span, start);

-- What budgets are checked against: days and months over all models. An empty key_name is the whole tenant.
CREATE TABLE totals (
    span TEXT NOT NULL,
    start BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    key_name TEXT NOT NULL,
    revision BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost_millionths BIGINT NOT NULL,
    cost_trillionths BIGINT NOT NULL,
    PRIMARY KEY (start, span, tenant, key_name)
);
CREATE INDEX totals_by_revision ON totals (revision);

-- A revoked key keeps its row, as the record of it.
CREATE TABLE issued_keys (
    sha256 TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    -- JSON, with the fields of a key in the configuration file.
    settings TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT,
    revision BIGINT NOT NULL
);
CREATE UNIQUE INDEX issued_keys_by_name ON issued_keys (tenant, name) WHERE revoked_at IS NULL;
CREATE INDEX issued_keys_by_revision ON issued_keys (revision);

CREATE TABLE files (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    purpose TEXT NOT NULL,
    filename TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    -- 0 while it is being written, and hidden.
    is_complete BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Deleting a file sets this to 0.
    expires_at BIGINT NOT NULL
);
CREATE INDEX files_by_tenant ON files (tenant, id);
CREATE INDEX files_by_expiry ON files (expires_at);

CREATE TABLE file_chunks (
    file_id TEXT NOT NULL,
    start BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (file_id, start)
);

CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    key_name TEXT NOT NULL,
    key_origin TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    model TEXT,
    -- JSON, both.
    metadata TEXT NOT NULL,
    errors TEXT,
    input_file_id TEXT NOT NULL,
    output_file_id TEXT NOT NULL,
    error_file_id TEXT NOT NULL,
    -- How long those two are kept once it has ended, in seconds.
    output_life BIGINT NOT NULL,
    status TEXT NOT NULL,
    -- The gateway that reads its input.
    validator BIGINT NOT NULL DEFAULT 0,
    total BIGINT NOT NULL DEFAULT 0,
    completed BIGINT NOT NULL DEFAULT 0,
    failed BIGINT NOT NULL DEFAULT 0,
    input_tokens BIGINT NOT NULL DEFAULT 0,
    cached_tokens BIGINT NOT NULL DEFAULT 0,
    output_tokens BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    in_progress_at BIGINT,
    cancelling_at BIGINT,
    -- Set when it has no rows left.
    ended_at BIGINT
);
CREATE INDEX batches_by_tenant ON batches (tenant, id);
CREATE INDEX batches_by_end ON batches (ended_at);

-- The rows that have no result yet. The transaction that deletes one writes its result and its charge.
CREATE TABLE batch_rows (
    batch_id TEXT NOT NULL,
    line BIGINT NOT NULL,
    -- The gateway that has claimed it, or 0.
    owner BIGINT NOT NULL DEFAULT 0,
    sort_key BYTEA NOT NULL,
    bytes BIGINT NOT NULL,
    -- A JSON string.
    custom_id TEXT NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (batch_id, line)
);
CREATE INDEX batch_rows_in_order ON batch_rows (batch_id, owner, sort_key, line);
