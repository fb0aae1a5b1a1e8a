//! The file's format, and how an older one is brought up to it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

/// "brim".
const APPLICATION_ID: u32 = 0x6272_696d;
/// Each takes the format from its index to the next. One that was released never changes.
const MIGRATIONS: [&str; 1] = [include_str!("format-1.sql")];
/// How long to wait for another process's commit.
const PATIENCE: Duration = Duration::from_secs(5);

pub const MS_A_MINUTE: i64 = 60_000;

/// One of the ways in which requests are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Quarter,
    DetailedQuarter,
    DetailedDay,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Quarter, Self::DetailedQuarter, Self::DetailedDay];

    /// Every time zone's hours begin on a quarter hour.
    pub fn minutes(self) -> i64 {
        if self == Self::DetailedDay {
            24 * 60
        } else {
            15
        }
    }

    pub fn start_of(self, minute: i64) -> i64 {
        minute - minute.rem_euclid(self.minutes())
    }
}

pub fn create_or_open(path: &Path) -> Result<Connection> {
    let mut connection = connect(path, OpenFlags::SQLITE_OPEN_CREATE)?;
    migrate(&mut connection)?;
    connection.pragma_update(None, "journal_mode", "wal")?;
    // A receipt must outlive a power cut, and not only the process.
    connection.pragma_update(None, "synchronous", "full")?;
    Ok(connection)
}

/// Writes to the file only if its format is an older one.
pub fn open(path: &Path) -> Result<Connection> {
    std::fs::metadata(path)?;
    let mut connection = connect(path, OpenFlags::empty())?;
    ensure!(version(&connection)? > 0, "it is empty");
    migrate(&mut connection)?;
    Ok(connection)
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // An absolute path is never read as a URI or as ":memory:".
    let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    connection.busy_timeout(PATIENCE)?;
    Ok(connection)
}

fn version(connection: &Connection) -> Result<usize> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
        FROM pragma_application_id, pragma_user_version";
    let (application, version, tables): (u32, u32, u32) =
        connection.query_row(query, [], |row| row.try_into())?;
    ensure!(
        application == APPLICATION_ID || (application, version, tables) == (0, 0, 0),
        "it is another program's database"
    );
    ensure!(
        version as usize <= MIGRATIONS.len(),
        "it has format {version}, from a later brim; this one reads up to {}",
        MIGRATIONS.len()
    );
    Ok(version as usize)
}

fn migrate(connection: &mut Connection) -> Result<()> {
    if version(connection)? < MIGRATIONS.len() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for migration in &MIGRATIONS[version(&transaction)?..] {
            transaction.execute_batch(migration)?;
        }
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
        transaction.commit()?;
    }
    Ok(())
}
