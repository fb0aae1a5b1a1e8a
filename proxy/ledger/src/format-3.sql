-- From this format on, a run is one model on one device or upstream replica. Runs that share a device
-- have one replica's name, and their intervals sum to its time once. A run's profile may be empty.

-- Time that went to requests that reached an upstream without going through brim.
ALTER TABLE intervals ADD COLUMN bypassed_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE intervals ADD COLUMN bypassed_joules REAL NOT NULL DEFAULT 0;
ALTER TABLE intervals ADD COLUMN bypassed_usd REAL NOT NULL DEFAULT 0;
-- The part of busy time that was split by the timing of an upstream's streams.
ALTER TABLE intervals ADD COLUMN estimated_seconds REAL NOT NULL DEFAULT 0;
-- The part of busy time whose FLOPs are not known.
ALTER TABLE intervals ADD COLUMN uncounted_seconds REAL NOT NULL DEFAULT 0;

-- If not, its counts of FLOPs are 0.
ALTER TABLE requests ADD COLUMN has_flops INTEGER NOT NULL DEFAULT 1;
ALTER TABLE requests ADD COLUMN time_is_measured INTEGER NOT NULL DEFAULT 1;
