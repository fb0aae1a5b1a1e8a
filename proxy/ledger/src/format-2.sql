-- The commit of the model's files, where it is known.
ALTER TABLE runs ADD COLUMN revision TEXT;
-- The branch, tag or commit that --revision named, if any.
ALTER TABLE runs ADD COLUMN asked_revision TEXT;
