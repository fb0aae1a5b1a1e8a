//! One server's writes to the file. Each commit is whole or not at all, and is in the file that has the
//! ledger's path when it returns.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use brim_meter::{Prices, Totals};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params, params_from_iter};

use crate::backlog::Backlog;
use crate::file::{Change, File, Lookups};
use crate::level::Level;
use crate::options::Options;
use crate::outcomes;
use crate::run::{RunKey, RunRecord};
use crate::schema::{self, MS_A_MINUTE};
use crate::sums::Sums;
use crate::totals::{self, Additions};

/// Deleted in one go, so that no receipt waits long behind it.
const ROLL_UP_ROWS: usize = 2000;
/// Likewise. Each of these is a day's total, with up to 96 quarter hours.
const ROLL_UP_USERS: usize = 50;

pub struct Writer {
    options: Options,
    file: Option<File>,
    pub(crate) lookups: Lookups,
    /// A missing or empty file is otherwise waited for, since it may be in the middle of a restore.
    pub(crate) may_create: bool,
    /// Whether another program's lock kept it from being written when it was opened.
    pub(crate) was_locked: bool,
    /// The runs that have had a commit, and have not ended.
    runs: HashMap<RunKey, Written>,
}

/// A run as its last commit left it.
struct Written {
    uuid: String,
    commits: i64,
    until_ms: i64,
}

impl Written {
    /// If the file has all of its commits.
    fn id(&self, connection: &Connection) -> Result<Option<i64>> {
        Ok(connection
            .prepare_cached("SELECT id FROM runs WHERE uuid = ? AND commits >= ?")?
            .query_row((&self.uuid, self.commits), |row| row.get(0))
            .optional()?)
    }
}

impl Writer {
    /// It fails if the file can't be written, unless that is because another program has locked it.
    pub fn open(options: &Options) -> Result<Self> {
        let mut writer = Self {
            options: Options {
                path: std::path::absolute(&options.path)?,
                ..options.clone()
            },
            file: None,
            lookups: Lookups::default(),
            may_create: true,
            was_locked: false,
            runs: HashMap::new(),
        };
        match writer.commit(&[], &Backlog::default(), 0) {
            Err(error) if schema::is_locked(&error) => writer.was_locked = true,
            written => written?,
        }
        Ok(writer)
    }

    /// `runs` must have every run that is in the backlog. No other run is touched.
    pub fn commit(&mut self, runs: &[RunRecord], backlog: &Backlog, now_ms: i64) -> Result<()> {
        let mut file = self.current_file()?;
        let written = self.write(&mut file.connection, runs, backlog, now_ms);
        self.file = Some(file);
        written?;

        let file = self.current_file()?;
        let file = self.file.insert(file);
        for run in runs {
            ensure!(
                self.runs[&run.key].id(&file.connection)?.is_some(),
                "it was replaced during a commit"
            );
        }
        for run in runs.iter().filter(|run| run.ended_ms.is_some()) {
            self.runs.remove(&run.key);
        }
        // The commit stands, and the next one tries again.
        let _ = file.tidy(false);
        Ok(())
    }

    /// The open file, or else the one that has taken its place.
    fn current_file(&mut self) -> Result<File> {
        if let Some(file) = &mut self.file {
            let Some(change) = file.change() else {
                return self.file.take().context("it is not open");
            };
            if change == Change::Moved {
                file.rescue()?;
            }
            self.file
                .take()
                .into_iter()
                .for_each(|file| file.release(change));
        }
        let file = File::open(&self.options.path, self.may_create, &self.lookups);
        let file = file.with_context(|| format!("can't open {}", self.options.path.display()))?;
        self.may_create = false;
        Ok(file)
    }

    fn write(
        &mut self,
        connection: &mut Connection,
        runs: &[RunRecord],
        backlog: &Backlog,
        now_ms: i64,
    ) -> Result<()> {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if runs.is_empty() {
            schema::touch(&transaction)?;
        }
        let (mut ids, mut written, mut lacks_some) = (HashMap::new(), Vec::new(), false);
        for run in runs {
            let last = self.runs.get(&run.key);
            let known = last.map(|last| last.id(&transaction));
            // A restored copy of the run must stay a copy, or a report over both files would drop one's requests.
            let id = match known.transpose()?.flatten() {
                Some(id) => id,
                None => {
                    lacks_some |= last.is_some();
                    let from_ms = last.map_or(run.started_ms, |last| last.until_ms);
                    self.insert_run(&transaction, run, from_ms)?
                }
            };
            ids.insert(run.key, id);
            written.push((run.key, update_run(&transaction, id, run, now_ms)?));
        }
        write_backlog(&transaction, &ids, backlog)?;
        transaction.commit()?;
        if lacks_some {
            tracing::warn!(
                "the ledger lacks receipts or time that this server wrote to it, as after a restore; a new run begins in it"
            );
        }
        self.runs.extend(written);
        Ok(())
    }

    /// With only what never changes. [`update_run`] gives it the rest.
    fn insert_run(
        &self,
        transaction: &rusqlite::Transaction,
        RunRecord { about, .. }: &RunRecord,
        from_ms: i64,
    ) -> Result<i64> {
        // SQLite's own `.restore` can bring back an older format with no change of file.
        schema::migrate(transaction)?;
        transaction.execute(
            "INSERT INTO runs VALUES (NULL, ?1, ?2, ?3, '', ?4, ?4, 0, ?5, '', NULL, NULL)",
            params![
                uuid::Uuid::new_v4().to_string(),
                self.options.replica_at(about.place.as_deref()),
                about.model,
                from_ms,
                prices_id(transaction, &about.prices)?,
            ],
        )?;
        Ok(transaction.last_insert_rowid())
    }

    /// Deletes some of the rows, and some of the totals' users and tags, that are past their time. It says
    /// whether there may be more.
    pub fn roll_up(&mut self, now_ms: i64) -> Result<bool> {
        let [rows_from, users_from] = [self.options.keep, self.options.keep_users]
            .map(|keep| now_ms.saturating_sub(keep.as_millis().try_into().unwrap_or(i64::MAX)));
        let connection = &mut self.file.as_mut().context("it is not open")?.connection;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let delete = "DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests WHERE ended_ms < ? LIMIT ?)";
        let rows = (transaction.prepare_cached(delete)?).execute((rows_from, ROLL_UP_ROWS))?;
        let old = "minute < ? AND (user != '' OR tags != '') LIMIT ?";
        let first_day = Level::DetailedDay.start_of(users_from.div_euclid(MS_A_MINUTE));
        let users = totals::anonymize(&transaction, (old, (first_day, ROLL_UP_USERS)), false)?;
        let finest = [
            ("totals", Level::Minute),
            ("outcomes", Level::Minute),
            ("outcomes", Level::Quarter),
        ];
        for (table, level) in finest {
            let first = (level.history_minutes()).map(|kept| now_ms.div_euclid(MS_A_MINUTE) - kept);
            let delete = format!("DELETE FROM {table} WHERE level = ? AND minute < ?");
            (transaction.prepare_cached(&delete)?).execute((level as i64, first))?;
        }
        transaction.commit()?;
        Ok(rows == ROLL_UP_ROWS || users.len() == ROLL_UP_USERS)
    }

    /// For a moment when no receipt waits.
    pub(crate) fn tidy(&mut self) {
        let _ = self.file.as_mut().map(|file| file.tidy(true));
    }
}

impl Drop for Writer {
    /// A file that has taken the open one's place must not be closed as if it were that one.
    fn drop(&mut self) {
        if self.file.is_some() {
            let _ = self.current_file();
        }
    }
}

fn update_run(connection: &Connection, id: i64, run: &RunRecord, now_ms: i64) -> Result<Written> {
    let update = "UPDATE runs SET ended_ms = max(ended_ms, ?), commits = commits + 1, device = ?, revision = ?,
        asked_revision = ?, prices = ?, profile = ? WHERE id = ? RETURNING uuid, commits";
    let (about, until_ms) = (&run.about, run.ended_ms.unwrap_or(now_ms));
    let profile = about.profile.as_ref().map(serde_json::to_string);
    let values = (
        until_ms,
        &about.device,
        &about.revision,
        &about.asked_revision,
        prices_id(connection, &about.prices)?,
        profile.transpose()?.unwrap_or_default(),
        id,
    );
    let (uuid, commits) =
        (connection.prepare_cached(update)?).query_row(values, |row| row.try_into())?;
    Ok(Written {
        uuid,
        commits,
        until_ms,
    })
}

fn write_backlog(
    connection: &Connection,
    ids: &HashMap<RunKey, i64>,
    backlog: &Backlog,
) -> Result<()> {
    static ADD_TIME: LazyLock<[(Level, String); 2]> = LazyLock::new(|| {
        [Level::Minute, Level::Block].map(|level| {
            let table = level.intervals_table();
            (
                level,
                totals::adding(table, &["minute", "run"], Totals::NAMES),
            )
        })
    });
    let id = |run: &RunKey| {
        let id = ids.get(run).copied();
        id.with_context(|| format!("the commit lacks the backlog's run {run}"))
    };
    let (mut additions, mut outcomes) = (Additions::default(), outcomes::Additions::default());
    for rows in backlog.rows.chunk_by(|(_, a), (_, b)| a.prices == b.prices) {
        let prices = prices_id(connection, &rows[0].1.prices)?;
        for (run, entry) in rows {
            let run = id(run)?;
            if entry.insert(connection, run, prices)? {
                let minute = entry.ended_ms.div_euclid(MS_A_MINUTE);
                additions.add(Level::ALL, (minute, run, &entry.labels), Sums::of(entry));
                let key = (minute, run, &entry.labels.tenant);
                outcomes.add(Level::OF_HISTORY, key, &entry.into());
            }
        }
    }
    for ((minute, run, labels), sums) in &backlog.folded {
        additions.add(Level::ALL, (*minute, id(run)?, labels), *sums);
    }
    additions.write(connection)?;
    outcomes.write(connection)?;
    for ((minute, run), totals) in &backlog.intervals {
        for (level, add) in &*ADD_TIME {
            let key = [level.start_of(*minute), id(run)?].map(Value::from);
            let values = key.into_iter().chain(totals.values().map(Value::from));
            (connection.prepare_cached(add)?).execute(params_from_iter(values))?;
        }
    }
    Ok(())
}

fn prices_id(connection: &Connection, prices: &Prices) -> Result<i64> {
    let json = serde_json::to_string(prices)?;
    connection
        .prepare_cached("INSERT OR IGNORE INTO prices (json) VALUES (?)")?
        .execute([&json])?;
    Ok(connection
        .prepare_cached("SELECT id FROM prices WHERE json = ?")?
        .query_row([&json], |row| row.get(0))?)
}
