-- Times are in seconds since 1970. Ids sort in the order in which they were made.

-- Its bytes are in files/, under its id. One that has expired stays while a job reads it.
CREATE TABLE files (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    -- 0 once it is deleted.
    expires_at INTEGER NOT NULL,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL
);
CREATE INDEX files_by_tenant ON files (tenant, id);

CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    source TEXT NOT NULL,
    output_lifetime INTEGER NOT NULL,
    ended_at INTEGER,
    json TEXT NOT NULL
);
CREATE INDEX jobs_by_tenant ON jobs (tenant, id);
CREATE INDEX jobs_by_end ON jobs (ended_at);

-- This table and the next two hold only jobs that have not ended.
CREATE TABLE lines (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    -- Its place in the order of sending.
    position INTEGER NOT NULL,
    start INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    -- The number of an earlier line with the same custom_id.
    repeats INTEGER,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE INDEX lines_by_position ON lines (job, position);

-- Each is a line of the output file or of the error file.
CREATE TABLE results (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    is_answer INTEGER NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (job, number)
);

-- The answers in results that the ledger is not yet known to have.
CREATE TABLE unsettled (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    request_id BLOB NOT NULL,
    usage TEXT NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

PRAGMA user_version = 1;
