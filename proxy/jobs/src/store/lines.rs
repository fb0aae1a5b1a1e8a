//! The tables of a running job's lines, and of their results.

use anyhow::Result;
use rusqlite::{Connection, Row};
use uuid::Uuid;

use crate::input::Line;
use crate::job::Usage;

/// An answer that is stored, and may or may not be in the ledger.
pub struct Unsettled {
    pub number: u64,
    pub request_id: Uuid,
    pub usage: Usage,
}

fn read(row: &Row) -> rusqlite::Result<Line> {
    Ok(Line {
        number: row.get("number")?,
        start: row.get("start")?,
        bytes: row.get("bytes")?,
        repeats: row.get("repeats")?,
    })
}

/// `lines` are in the order of sending.
pub fn insert(sql: &Connection, job: &str, lines: &[Line]) -> Result<()> {
    let mut insert = sql.prepare("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)")?;
    for (at, line) in lines.iter().enumerate() {
        insert.execute((job, line.number, at, line.start, line.bytes, line.repeats))?;
    }
    Ok(())
}

/// The next lines that have no result, from the position `from` on, each with its position.
pub fn pending(sql: &Connection, job: &str, from: u64, most: u64) -> Result<Vec<(u64, Line)>> {
    let mut statement = sql.prepare_cached(
        "SELECT * FROM lines WHERE job = ?1 AND position >= ?2
         AND NOT EXISTS (SELECT 1 FROM results WHERE results.job = ?1 AND results.number = lines.number)
         ORDER BY position LIMIT ?3",
    )?;
    let placed = |row: &Row| Ok((row.get("position")?, read(row)?));
    let rows = statement.query_map((job, from, most), placed)?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// It fails if the line has one already.
pub fn add_result(
    sql: &Connection,
    job: &str,
    number: u64,
    is_answer: bool,
    json: &str,
) -> Result<()> {
    sql.prepare_cached("INSERT INTO results VALUES (?, ?, ?, ?)")?
        .execute((job, number, is_answer, json))?;
    Ok(())
}

pub fn add_unsettled(sql: &Connection, job: &str, answer: &Unsettled) -> Result<()> {
    let usage = serde_json::to_string(&answer.usage)?;
    sql.prepare_cached("INSERT INTO unsettled VALUES (?, ?, ?, ?)")?
        .execute((job, answer.number, answer.request_id.as_bytes(), usage))?;
    Ok(())
}

pub fn unsettled(sql: &Connection, job: &str) -> Result<Vec<Unsettled>> {
    let mut statement = sql.prepare_cached("SELECT * FROM unsettled WHERE job = ?")?;
    let read = |row: &Row| {
        Ok(Unsettled {
            number: row.get("number")?,
            request_id: Uuid::from_bytes(row.get("request_id")?),
            usage: serde_json::from_str(row.get_ref("usage")?.as_str()?)?,
        })
    };
    statement.query_and_then([job], read)?.collect()
}

/// Takes all of the job's answers out of `unsettled`, and gives them.
pub fn take_unsettled(sql: &Connection, job: &str) -> Result<Vec<Unsettled>> {
    let all = unsettled(sql, job)?;
    sql.execute("DELETE FROM unsettled WHERE job = ?", [job])?;
    Ok(all)
}

/// The line is then pending again.
pub fn discard_result(sql: &Connection, job: &str, number: u64) -> Result<()> {
    for table in ["results", "unsettled"] {
        let delete = format!("DELETE FROM {table} WHERE job = ? AND number = ?");
        sql.execute(&delete, (job, number))?;
    }
    Ok(())
}

/// Visits every line in the file's order, with its result if it has one, and whether that is an answer.
pub fn each_with_result(
    sql: &Connection,
    job: &str,
    mut visit: impl FnMut(Line, Option<(&str, bool)>) -> Result<()>,
) -> Result<()> {
    let query =
        "SELECT * FROM lines LEFT JOIN results USING (job, number) WHERE job = ? ORDER BY number";
    let mut statement = sql.prepare(query)?;
    let mut rows = statement.query([job])?;
    while let Some(row) = rows.next()? {
        let is_answer: Option<bool> = row.get("is_answer")?;
        let json = row.get_ref("json")?.as_str_or_null()?;
        visit(read(row)?, json.zip(is_answer))?;
    }
    Ok(())
}

pub fn clear(sql: &Connection, job: &str) -> Result<()> {
    for table in ["lines", "results", "unsettled"] {
        sql.execute(&format!("DELETE FROM {table} WHERE job = ?"), [job])?;
    }
    Ok(())
}
