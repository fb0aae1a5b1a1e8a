-- Times are since 1970 in UTC. Money is in US dollars.

-- One start of a server.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE,
    replica TEXT NOT NULL,
    model TEXT NOT NULL,
    device TEXT NOT NULL,
    started_ms INTEGER NOT NULL,
    -- Its last commit.
    ended_ms INTEGER NOT NULL,
    -- Of two copies of a run, the one with more is the later.
    commits INTEGER NOT NULL,
    -- The last in force, which also price the time until its replica's next run.
    prices INTEGER NOT NULL REFERENCES prices,
    profile TEXT NOT NULL
);

CREATE TABLE prices (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);

CREATE TABLE requests (
    id BLOB NOT NULL UNIQUE,
    run INTEGER NOT NULL REFERENCES runs,
    prices INTEGER NOT NULL REFERENCES prices,
    arrived_ms INTEGER NOT NULL,
    ended_ms INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    class TEXT NOT NULL,
    user TEXT NOT NULL,
    -- A JSON object, or empty.
    tags TEXT NOT NULL,
    outcome TEXT NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    useful_flops INTEGER NOT NULL,
    padding_flops INTEGER NOT NULL,
    recomputed_flops INTEGER NOT NULL,
    rejected_flops INTEGER NOT NULL,
    undelivered_flops INTEGER NOT NULL,
    saved_flops INTEGER NOT NULL,
    device_seconds REAL NOT NULL,
    serial_seconds REAL NOT NULL,
    full_batch_seconds REAL NOT NULL,
    saved_seconds REAL NOT NULL,
    joules REAL NOT NULL,
    energy_is_measured INTEGER NOT NULL,
    cost REAL NOT NULL,
    serial_cost REAL NOT NULL,
    full_batch_cost REAL NOT NULL,
    saved_cost REAL NOT NULL,
    charge REAL,
    queue_ms REAL NOT NULL,
    ttft_ms REAL NOT NULL,
    tpot_ms REAL NOT NULL,
    longest_gap_ms REAL NOT NULL,
    targets_met INTEGER NOT NULL
);
CREATE INDEX requests_by_end ON requests (ended_ms);

-- Requests by when they ended, three times over. Sum one level only.
-- Level 0: by quarter hour, with no user or tags. Level 1: with them. Level 2: with them, by day.
CREATE TABLE totals (
    level INTEGER NOT NULL,
    minute INTEGER NOT NULL,
    run INTEGER NOT NULL REFERENCES runs,
    tenant TEXT NOT NULL,
    class TEXT NOT NULL,
    user TEXT NOT NULL,
    tags TEXT NOT NULL,
    requests REAL NOT NULL,
    targets_met REAL NOT NULL,
    prompt_tokens REAL NOT NULL,
    cached_tokens REAL NOT NULL,
    completion_tokens REAL NOT NULL,
    useful_flops REAL NOT NULL,
    padding_flops REAL NOT NULL,
    recomputed_flops REAL NOT NULL,
    rejected_flops REAL NOT NULL,
    undelivered_flops REAL NOT NULL,
    saved_flops REAL NOT NULL,
    device_seconds REAL NOT NULL,
    serial_seconds REAL NOT NULL,
    full_batch_seconds REAL NOT NULL,
    saved_seconds REAL NOT NULL,
    joules REAL NOT NULL,
    cost REAL NOT NULL,
    serial_cost REAL NOT NULL,
    full_batch_cost REAL NOT NULL,
    saved_cost REAL NOT NULL,
    charge REAL NOT NULL,
    PRIMARY KEY (level, minute, run, tenant, class, user, tags)
) WITHOUT ROWID;

-- What the device did in each minute.
CREATE TABLE intervals (
    minute INTEGER NOT NULL,
    run INTEGER NOT NULL REFERENCES runs,
    busy_seconds REAL NOT NULL,
    stalled_seconds REAL NOT NULL,
    idle_seconds REAL NOT NULL,
    busy_joules REAL NOT NULL,
    stalled_joules REAL NOT NULL,
    idle_joules REAL NOT NULL,
    busy_usd REAL NOT NULL,
    stalled_usd REAL NOT NULL,
    idle_usd REAL NOT NULL,
    correction_joules REAL NOT NULL,
    correction_usd REAL NOT NULL,
    modelled_seconds REAL NOT NULL,
    example_seconds REAL NOT NULL,
    prompt_tokens REAL NOT NULL,
    prompt_seconds REAL NOT NULL,
    prompt_full_batch_seconds REAL NOT NULL,
    prompt_serial_seconds REAL NOT NULL,
    output_tokens REAL NOT NULL,
    output_seconds REAL NOT NULL,
    output_full_batch_seconds REAL NOT NULL,
    output_serial_seconds REAL NOT NULL,
    steps REAL NOT NULL,
    step_sequences REAL NOT NULL,
    flops REAL NOT NULL,
    bytes REAL NOT NULL,
    recomputed_flops REAL NOT NULL,
    wasted_flops REAL NOT NULL,
    prefill_flops REAL NOT NULL,
    prefill_bytes REAL NOT NULL,
    prefill_seconds REAL NOT NULL,
    starved_seconds REAL NOT NULL,
    limit_seconds REAL NOT NULL,
    kv_seconds REAL NOT NULL,
    target_seconds REAL NOT NULL,
    demand_seconds REAL NOT NULL,
    other_batch_seconds REAL NOT NULL,
    memory_seconds REAL NOT NULL,
    kernel_seconds REAL NOT NULL,
    arithmetic_seconds REAL NOT NULL,
    PRIMARY KEY (minute, run)
) WITHOUT ROWID;
