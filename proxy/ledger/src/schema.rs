//! The file's format, and how an older one is brought up to it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, Transaction, TransactionBehavior};

use crate::backfill;

/// "brim".
const APPLICATION_ID: u32 = 0x6272_696d;
/// Each takes the format from its index to the next. One that was released never changes.
const MIGRATIONS: [&str; 4] = [
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
    include_str!("format-4.sql"),
];
/// How long to wait for another process's commit.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// A server that is starting has better things to do, and tries again later.
const PATIENCE_AT_START: Duration = Duration::from_millis(500);

pub const MS_A_MINUTE: i64 = 60_000;

/// Brings the file up to the last format. With `may_create`, a missing or empty one will do.
pub fn open_to_write(path: &Path, may_create: bool) -> Result<Connection> {
    let mut connection = match may_create {
        true => connect(path, OpenFlags::SQLITE_OPEN_CREATE)?,
        false => open(path)?,
    };
    connection.busy_timeout(PATIENCE_AT_START)?;
    // A commit and a roll-up have more statements than the default.
    connection.set_prepared_statement_cache_capacity(32);
    if version(&connection)? < MIGRATIONS.len() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        migrate(&transaction)?;
        transaction.commit()?;
    }
    connection.pragma_update(None, "journal_mode", "wal")?;
    // A receipt must outlive a power cut, and not only the process.
    connection.pragma_update(None, "synchronous", "full")?;
    // Or names that are past their time would stay in free pages.
    connection.pragma_update(None, "secure_delete", true)?;
    connection.busy_timeout(PATIENCE)?;
    Ok(connection)
}

/// Leaves the file in the format that it has.
pub fn open(path: &Path) -> Result<Connection> {
    std::fs::metadata(path)?;
    let connection = connect(path, OpenFlags::empty())?;
    ensure!(version(&connection)? > 0, "it is empty");
    Ok(connection)
}

/// For what a server must know to start, so it reads on past another program's lock.
pub fn read_at_start<T: Default>(
    path: &Path,
    read: impl Fn(&Connection) -> Result<T>,
) -> Result<T> {
    let read = |connection: Connection| {
        connection.busy_timeout(PATIENCE_AT_START)?;
        match version(&connection)? {
            0 => Ok(T::default()),
            _ => read(&connection),
        }
    };
    match read(connect(path, OpenFlags::empty())?) {
        Err(error) if is_locked(&error) => {
            let path = std::path::absolute(path)?.display().to_string();
            let path = (path.replace('%', "%25").replace('?', "%3f")).replace('#', "%23");
            let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
            read(Connection::open_with_flags(
                format!("file:{path}?immutable=1"),
                flags,
            )?)
        }
        result => result,
    }
}

pub fn code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code()
}

pub fn is_locked(error: &anyhow::Error) -> bool {
    code(error) == Some(ErrorCode::DatabaseBusy)
}

pub fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // An absolute path is never read as a URI or as ":memory:".
    let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    connection.busy_timeout(PATIENCE)?;
    Ok(connection)
}

pub fn version(connection: &Connection) -> Result<usize> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
        FROM pragma_application_id, pragma_user_version";
    let (application, version, tables): (u32, u32, u32) =
        (connection.prepare_cached(query)?).query_row([], |row| row.try_into())?;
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

pub fn migrate(transaction: &Transaction) -> Result<()> {
    let old = version(transaction)?;
    for (index, migration) in MIGRATIONS.iter().enumerate().skip(old) {
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", index as u32 + 1)?;
    }
    if (1..4).contains(&old) {
        tracing::info!(
            "upgrading the ledger from format {old}; 10 million requests take about a minute"
        );
        backfill::format_4(transaction)?;
    }
    Ok(())
}

/// Writes a page and changes nothing, so that a commit with nothing to add still tests the disk.
pub fn touch(transaction: &Transaction) -> Result<()> {
    Ok(transaction.pragma_update(None, "user_version", version(transaction)? as u32)?)
}

/// A column that an older format lacks. `default` must be what its migration gives old rows.
pub fn added_column<T: FromSql>(row: &Row, name: &str, default: T) -> rusqlite::Result<T> {
    match row.get(name) {
        Err(rusqlite::Error::InvalidColumnName(_)) => Ok(default),
        value => value,
    }
}
