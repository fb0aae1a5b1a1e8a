-- From this format on, a request's prices are the means over its steps, so its cost follows from them.

-- Why a request was refused: quota, overload or unavailable. Or late, if its caller left after a missed TTFT target.
ALTER TABLE requests ADD COLUMN cause TEXT;
-- The tokens that its charge is for. A caller who left pays for more than it got.
ALTER TABLE requests ADD COLUMN charged_prompt_tokens INTEGER;
ALTER TABLE requests ADD COLUMN charged_cached_tokens INTEGER;
ALTER TABLE requests ADD COLUMN charged_output_tokens INTEGER;

-- The charge in its three parts, and their tokens. Older totals have only the whole.
ALTER TABLE totals ADD COLUMN charged_uncached_tokens REAL NOT NULL DEFAULT 0;
ALTER TABLE totals ADD COLUMN charged_cached_tokens REAL NOT NULL DEFAULT 0;
ALTER TABLE totals ADD COLUMN charged_output_tokens REAL NOT NULL DEFAULT 0;
ALTER TABLE totals ADD COLUMN uncached_charge REAL NOT NULL DEFAULT 0;
ALTER TABLE totals ADD COLUMN cached_charge REAL NOT NULL DEFAULT 0;
ALTER TABLE totals ADD COLUMN output_charge REAL NOT NULL DEFAULT 0;

-- The totals have four more levels. A block is four hours, from midnight in UTC.
-- Level 3: by block, with users and tags. Level 4: by quarter hour, with tags and no user.
-- Level 5: by minute, with neither, for the last two hours. Level 6: by block, with neither.

-- The intervals, summed by block.
CREATE TABLE interval_blocks AS SELECT * FROM intervals WHERE 0;
CREATE UNIQUE INDEX interval_blocks_by_time ON interval_blocks (minute, run);

-- How requests ended, and histograms of their latency, at levels 5, 0 and 6. Level 0 is kept for two days.
CREATE TABLE outcomes (
    level INTEGER NOT NULL,
    minute INTEGER NOT NULL,
    run INTEGER NOT NULL REFERENCES runs,
    tenant TEXT NOT NULL,
    json TEXT NOT NULL,
    PRIMARY KEY (level, minute, run, tenant)
) WITHOUT ROWID;
