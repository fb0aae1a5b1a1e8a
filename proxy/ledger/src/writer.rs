//! One server's writes to the file. Each commit is whole or not at all, and is in the file that has the
//! ledger's path when it returns.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use brim_meter::{Prices, Profile, Totals};
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params, params_from_iter};

use crate::backlog::Backlog;
use crate::entry::Sums;
use crate::file::{Change, File, Lookups};
use crate::options::Options;
use crate::schema::{self, Level, MS_A_MINUTE};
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
    /// There is none before the first commit.
    run: Option<Run>,
    /// The time of the last commit, or of the start.
    written_ms: i64,
}

struct Run {
    uuid: String,
    commits: i64,
}

impl Run {
    /// If the file has all of its commits.
    fn id(&self, connection: &Connection) -> Result<Option<i64>> {
        Ok(connection
            .prepare_cached("SELECT id FROM runs WHERE uuid = ? AND commits >= ?")?
            .query_row((&self.uuid, self.commits), |row| row.get(0))
            .optional()?)
    }
}

impl Writer {
    /// If another program has locked the file, the run is written with the first commit that succeeds.
    pub fn begin(options: &Options, now_ms: i64, about: (&Prices, &Profile)) -> Result<Self> {
        let mut writer = Self {
            options: Options {
                path: std::path::absolute(&options.path)?,
                ..options.clone()
            },
            file: None,
            lookups: Lookups::default(),
            may_create: true,
            run: None,
            written_ms: now_ms,
        };
        match writer.commit(&Backlog::default(), now_ms, about) {
            Err(error) if !schema::is_locked(&error) => Err(error),
            _ => Ok(writer),
        }
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.run.is_some()
    }

    pub fn commit(
        &mut self,
        backlog: &Backlog,
        now_ms: i64,
        about: (&Prices, &Profile),
    ) -> Result<()> {
        let mut file = self.current_file()?;
        let written = self.write(&mut file.connection, backlog, now_ms, about);
        self.file = Some(file);
        written?;

        let file = self.current_file()?;
        let file = self.file.insert(file);
        let id = self.run.as_ref().map(|run| run.id(&file.connection));
        ensure!(
            id.transpose()?.flatten().is_some(),
            "it was replaced during a commit"
        );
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
        backlog: &Backlog,
        now_ms: i64,
        (prices, profile): (&Prices, &Profile),
    ) -> Result<()> {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let known = self.run.as_ref().map(|run| run.id(&transaction));
        let known = known.transpose()?.flatten();
        // A restored copy of the run must stay a copy, or a report over both files would drop one's requests.
        let id = match known {
            Some(id) => id,
            None => self.insert_run(&transaction, prices, profile)?,
        };
        write_backlog(&transaction, id, backlog)?;
        let update = "UPDATE runs SET ended_ms = max(ended_ms, ?), commits = commits + 1, prices = ?, profile = ?
            WHERE id = ? RETURNING uuid, commits";
        let (prices, profile) = (
            prices_id(&transaction, prices)?,
            serde_json::to_string(profile)?,
        );
        let (uuid, commits) = (transaction.prepare_cached(update)?)
            .query_row((now_ms, prices, profile, id), |row| row.try_into())?;
        transaction.commit()?;
        if known.is_none() && self.has_begun() {
            tracing::warn!(
                "the ledger lacks receipts or time that this server wrote to it, as after a restore; a new run begins in it"
            );
        }
        (self.run, self.written_ms) = (Some(Run { uuid, commits }), now_ms);
        Ok(())
    }

    fn insert_run(
        &self,
        transaction: &rusqlite::Transaction,
        prices: &Prices,
        profile: &Profile,
    ) -> Result<i64> {
        // SQLite's own `.restore` can bring back an older format with no change of file.
        schema::migrate(transaction)?;
        transaction.execute(
            "INSERT INTO runs VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?5, 0, ?6, '', ?7, ?8)",
            params![
                uuid::Uuid::new_v4().to_string(),
                self.options.replica,
                profile.model,
                profile.device,
                self.written_ms,
                prices_id(transaction, prices)?,
                self.options.revision,
                self.options.asked_revision,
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

fn write_backlog(connection: &Connection, run: i64, backlog: &Backlog) -> Result<()> {
    static ADD_INTERVAL: LazyLock<String> =
        LazyLock::new(|| totals::adding("intervals", &["minute", "run"], Totals::NAMES));
    let mut additions = Additions::default();
    for entries in backlog.rows.chunk_by(|a, b| a.prices == b.prices) {
        let prices = prices_id(connection, &entries[0].prices)?;
        for entry in entries {
            if entry.insert(connection, run, prices)? {
                let minute = entry.ended_ms.div_euclid(MS_A_MINUTE);
                additions.add(minute, run, &entry.labels, Sums::of(&entry.bill));
            }
        }
    }
    for ((minute, labels), sums) in &backlog.folded {
        additions.add(*minute, run, labels, *sums);
    }
    additions.write(connection)?;
    for (&minute, totals) in &backlog.intervals {
        let key = [minute, run].map(Value::from).into_iter();
        let values = key.chain(totals.values().map(Value::from));
        (connection.prepare_cached(&ADD_INTERVAL)?).execute(params_from_iter(values))?;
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
