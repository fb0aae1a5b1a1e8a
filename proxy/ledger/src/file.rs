//! A ledger that is open for writing, and what other programs may do to it meanwhile.
//!
//! SQLite keeps three files: the database, its write-ahead log (WAL) and the WAL's index. It goes on
//! writing when one of them is moved, deleted or overwritten, and it applies a WAL to whatever
//! database then has the name. So each commit is framed by a look at all three.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::{lock, schema};

/// Where SQLite itself would checkpoint.
const MOST_FRAMES: i64 = 1000;
const FRAME_HEADER_BYTES: i64 = 24;
/// For this long after another program's commit, a change to the database is taken for its checkpoint.
const SHARED_FOR: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    bytes: u64,
    modified: Option<SystemTime>,
}

/// One of the files, as it was last seen.
#[derive(Clone)]
struct Seen {
    path: PathBuf,
    stamp: Stamp,
}

impl Seen {
    fn at(path: &Path) -> std::io::Result<Self> {
        let metadata = std::fs::metadata(path)?;
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        };
        // Elsewhere an open file can't be replaced.
        #[cfg(not(unix))]
        let inode = (0, 0);
        let stamp = Stamp {
            inode,
            bytes: metadata.len(),
            modified: metadata.modified().ok(),
        };
        let path = path.into();
        Ok(Self { path, stamp })
    }

    /// If it is still at its path.
    fn now(&self) -> Option<Stamp> {
        let now = Self::at(&self.path).ok()?.stamp;
        (now.inode == self.stamp.inode).then_some(now)
    }

    /// The index is mapped into memory, where a read past its end is fatal.
    fn has_shrunk(&self) -> bool {
        self.now().is_some_and(|now| now.bytes < self.stamp.bytes)
    }
}

/// A second connection, which never waits for a commit. It is open while the writer's is.
#[derive(Clone, Default)]
pub struct Lookups(Arc<Mutex<Option<(Connection, Seen)>>>);

impl Lookups {
    pub fn read<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let open = lock(&self.0);
        let open = open.as_ref().filter(|(_, index)| !index.has_shrunk());
        read(&open.context("it is not open just now")?.0)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// One of the files is no longer at its path, but what was committed can still be read.
    Moved,
    /// The database was written, and not through SQLite.
    Overwritten,
    /// The WAL or its index can't be read as it was.
    Damaged,
}

pub struct File {
    pub connection: Connection,
    lookups: Lookups,
    /// By the path that was given, which may be a link.
    named: Seen,
    database: Seen,
    wal: Seen,
    index: Seen,
    page_bytes: i64,
    /// In the WAL.
    frames: i64,
    /// It changes when another connection commits.
    data_version: i64,
    shared_at: Option<Instant>,
    is_changed: bool,
}

impl File {
    pub fn open(path: &Path, may_create: bool, lookups: &Lookups) -> Result<Self> {
        let before = Seen::at(path);
        let connection = schema::open_to_write(path, may_create)?;
        // Only then can its own checkpoints be told from another program's writes.
        connection.pragma_update(None, "wal_autocheckpoint", 0)?;
        // A read makes the WAL and its index.
        let data_version = pragma(&connection, "data_version")?;
        let database = std::fs::canonicalize(path)?;
        let beside = |ending: &str| {
            let mut name = database.clone().into_os_string();
            name.push(ending);
            Seen::at(name.as_ref())
        };
        let mut file = Self {
            page_bytes: pragma(&connection, "page_size")?,
            connection,
            lookups: lookups.clone(),
            named: before.or_else(|_| Seen::at(path))?,
            database: Seen::at(&database)?,
            wal: beside("-wal")?,
            index: beside("-shm")?,
            frames: 0,
            data_version,
            shared_at: None,
            is_changed: false,
        };
        ensure!(
            file.change().is_none(),
            "another program is changing its files"
        );
        let reader = schema::open(path)?;
        reader.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
        *lock(&lookups.0) = Some((reader, file.index.clone()));
        Ok(file)
    }

    /// After a change, it must be [released](Self::release).
    pub fn change(&mut self) -> Option<Change> {
        let change = self.look().unwrap_or_else(|_| match self.database.now() {
            Some(_) => Some(Change::Overwritten),
            None => Some(Change::Moved),
        });
        self.is_changed |= change.is_some();
        change.or(self.is_changed.then_some(Change::Moved))
    }

    fn look(&mut self) -> Result<Option<Change>> {
        let (was, now) = (self.database.stamp, self.database.now());
        let is_written = now.is_some_and(|now| now != was);
        if self.database.has_shrunk() || (is_written && self.index.has_shrunk()) {
            return Ok(Some(Change::Overwritten));
        } else if self.index.has_shrunk() {
            return Ok(Some(Change::Damaged));
        }
        self.index.stamp = self.index.now().unwrap_or(self.index.stamp);
        self.frames = checkpoint(&self.connection, "NOOP")?.1;
        let data_version = pragma(&self.connection, "data_version")?;
        if std::mem::replace(&mut self.data_version, data_version) != data_version {
            self.shared_at = Some(Instant::now());
        }
        let is_shared = self.shared_at.is_some_and(|at| at.elapsed() < SHARED_FOR);
        if is_written && !is_shared {
            return Ok(Some(Change::Overwritten));
        }
        self.database.stamp = now.unwrap_or(was);
        let wal_bytes = self.frames * (FRAME_HEADER_BYTES + self.page_bytes);
        if (self.wal.now()).is_some_and(|wal| (wal.bytes as i64) < wal_bytes) {
            return Ok(Some(Change::Damaged));
        }
        let files = [&self.named, &self.database, &self.wal, &self.index];
        Ok((files.iter().any(|file| file.now().is_none())).then_some(Change::Moved))
    }

    /// Copies a long WAL into the database, or with `is_quiet` any. An empty WAL can't be lost, and
    /// can't spoil a file that is put in the database's place. It waits for no reader.
    pub fn tidy(&mut self, is_quiet: bool) -> Result<()> {
        if !(is_quiet || self.frames >= MOST_FRAMES) || self.change().is_some() {
            return Ok(());
        }
        self.connection.busy_timeout(Duration::ZERO)?;
        let mode = if is_quiet { "TRUNCATE" } else { "PASSIVE" };
        let copied = checkpoint(&self.connection, mode);
        self.database.stamp = self.database.now().unwrap_or(self.database.stamp);
        self.connection.busy_timeout(schema::PATIENCE)?;
        copied.map(drop)
    }

    /// Makes the database whole, wherever it now is. It fails while a reader is in the way.
    pub fn rescue(&self) -> Result<()> {
        match checkpoint(&self.connection, "TRUNCATE") {
            Ok((is_done, _)) => ensure!(is_done, "its files were moved while it was being read"),
            Err(error) => tracing::error!("can't complete the ledger that was moved: {error}"),
        }
        Ok(())
    }

    /// Closes it, and leaves no WAL beside a database that it does not belong to.
    pub fn release(self, change: Change) {
        let (database, rest) = (
            self.database.clone(),
            [self.wal.clone(), self.index.clone()],
        );
        let remove = || {
            for file in rest.iter().filter(|file| file.now().is_some()) {
                let _ = std::fs::remove_file(&file.path);
            }
        };
        // While they are open, no new file can take their inodes.
        if database.now().is_none() {
            return remove();
        }
        let has_wal = self.wal.now().is_some_and(|wal| wal.bytes > 0);
        drop(self);
        if change == Change::Overwritten && has_wal && is_corrupt(&database.path) {
            remove();
        }
    }
}

impl Drop for File {
    /// Leaves one file, which can be read from a read-only folder. It fails if another has it open.
    fn drop(&mut self) {
        lock(&self.lookups.0).take();
        if self.is_changed {
            let _ = self.connection.set_db_config(NO_CHECKPOINT_ON_CLOSE, true);
        } else {
            let _ = self.connection.busy_timeout(Duration::ZERO);
            let _ = (self.connection).pragma_update(None, "journal_mode", "delete");
        }
    }
}

/// Whether nothing was in its way, and the frames that the WAL has.
pub fn checkpoint(connection: &Connection, mode: &str) -> Result<(bool, i64)> {
    let query = format!("PRAGMA wal_checkpoint({mode})");
    let (is_busy, frames, _): (bool, i64, i64) =
        connection.query_row(&query, [], |row| row.try_into())?;
    Ok((!is_busy, frames))
}

fn pragma(connection: &Connection, name: &str) -> Result<i64> {
    Ok(connection.pragma_query_value(None, name, |row| row.get(0))?)
}

/// With its WAL laid over it. Any doubt keeps the WAL, which may hold receipts.
fn is_corrupt(path: &Path) -> bool {
    let check = || {
        let connection = schema::connect(path, OpenFlags::empty())?;
        connection.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
        let verdict: String =
            connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        anyhow::Ok(verdict != "ok")
    };
    check().unwrap_or_else(|error| {
        matches!(
            schema::code(&error),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        )
    })
}
