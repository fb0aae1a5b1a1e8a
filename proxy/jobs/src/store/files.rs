//! The table of files. A tenant sees only its own, and none that has expired.

use anyhow::{Result, ensure};
use brim_backend::{Error, ErrorKind};
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::Page;
use crate::file::File;
use crate::now;
use crate::options::MAX_FILES;

fn read(row: &Row) -> rusqlite::Result<File> {
    Ok(File::new(
        row.get("id")?,
        row.get("bytes")?,
        [row.get("created_at")?, row.get("expires_at")?],
        row.get("filename")?,
        row.get("purpose")?,
    ))
}

pub fn insert(sql: &Connection, tenant: &str, file: &File) -> Result<()> {
    let values = params![
        file.id,
        tenant,
        file.bytes,
        file.created_at,
        file.expires_at,
        file.filename,
        file.purpose
    ];
    sql.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
    Ok(())
}

pub fn find(sql: &Connection, tenant: &str, id: &str) -> Result<Option<File>> {
    let query = "SELECT * FROM files WHERE tenant = ? AND id = ? AND expires_at > ?";
    Ok(sql.query_row(query, (tenant, id, now()), read).optional()?)
}

pub fn list(
    sql: &Connection,
    tenant: &str,
    purpose: Option<&str>,
    page: &Page,
) -> Result<Vec<File>> {
    let mut statement = sql.prepare(&format!(
        "SELECT * FROM files WHERE tenant = ?1 AND expires_at > ?4 AND (?5 IS NULL OR purpose = ?5) AND {}",
        page.sql()
    ))?;
    let rows = statement.query_map((tenant, &page.after, page.limit, now(), purpose), read)?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Says whether the tenant had it. The next sweep removes it.
pub fn expire(sql: &Connection, tenant: &str, id: &str) -> Result<bool> {
    let update = "UPDATE files SET expires_at = 0 WHERE tenant = ? AND id = ? AND expires_at > ?";
    Ok(sql.execute(update, (tenant, id, now()))? > 0)
}

/// Fails unless the tenant has room for one more file of `bytes`.
pub fn check_room(sql: &Connection, tenant: &str, bytes: u64, most_bytes: u64) -> Result<()> {
    let query = "SELECT count(*), coalesce(sum(bytes), 0) FROM files WHERE tenant = ?";
    let (count, stored): (u64, u64) = sql.query_row(query, [tenant], |row| row.try_into())?;
    let full = |limit: String| {
        let message = format!("this tenant's files would pass {limit}; delete some");
        Error::new(ErrorKind::TooLarge, message)
    };
    ensure!(
        count < MAX_FILES,
        full(format!("the limit of {MAX_FILES} files"))
    );
    ensure!(
        stored + bytes <= most_bytes,
        full(format!("jobs.max_stored_mib, {} MiB", most_bytes >> 20))
    );
    Ok(())
}

pub(super) fn exists(sql: &Connection, id: &str) -> Result<bool> {
    let mut statement = sql.prepare_cached("SELECT 1 FROM files WHERE id = ?")?;
    Ok(statement.exists([id])?)
}

/// Gives their ids.
pub(super) fn forget_expired(sql: &Connection) -> Result<Vec<String>> {
    let mut statement = sql.prepare(
        "DELETE FROM files WHERE expires_at <= ? AND id NOT IN (SELECT source FROM jobs WHERE ended_at IS NULL)
         RETURNING id",
    )?;
    let ids = statement.query_map([now()], |row| row.get(0))?;
    Ok(ids.collect::<Result<_, _>>()?)
}
