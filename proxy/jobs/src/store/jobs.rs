//! The table of jobs.

use anyhow::{Context, Result};
use rusqlite::{Connection, Params, Row};

use super::Page;
use crate::job::Job;

fn select(sql: &Connection, condition: &str, values: impl Params) -> Result<Vec<Job>> {
    let read = |row: &Row| {
        let mut job: Job = serde_json::from_str(row.get_ref("json")?.as_str()?)?;
        (job.tenant, job.source) = (row.get("tenant")?, row.get("source")?);
        job.output_lifetime = row.get("output_lifetime")?;
        Ok(job)
    };
    let mut statement = sql.prepare_cached(&format!("SELECT * FROM jobs WHERE {condition}"))?;
    statement.query_and_then(values, read)?.collect()
}

pub fn save(sql: &Connection, job: &Job) -> Result<()> {
    let values = (
        &job.id,
        &job.tenant,
        &job.source,
        job.output_lifetime,
        job.status.has_ended().then(crate::now),
        serde_json::to_string(job)?,
    );
    sql.prepare_cached("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)")?
        .execute(values)?;
    Ok(())
}

/// It changes the job as it is stored now, since a client may have cancelled it.
pub fn update(sql: &Connection, id: &str, change: impl FnOnce(&mut Job)) -> Result<Job> {
    let mut job = (select(sql, "id = ?", [id])?.pop()).context("the job's record is gone")?;
    change(&mut job);
    save(sql, &job)?;
    Ok(job)
}

pub fn find(sql: &Connection, tenant: &str, id: &str) -> Result<Option<Job>> {
    Ok(select(sql, "tenant = ? AND id = ?", (tenant, id))?.pop())
}

pub fn list(sql: &Connection, tenant: &str, page: &Page) -> Result<Vec<Job>> {
    let condition = format!("tenant = ?1 AND {}", page.sql());
    select(sql, &condition, (tenant, &page.after, page.limit))
}

/// Of all tenants: the one with that id, or else the open ones and then the newest.
pub fn latest(sql: &Connection, id: Option<&str>, limit: u32) -> Result<Vec<Job>> {
    let ids = "SELECT id FROM jobs WHERE id = ifnull(?1, id) ORDER BY ended_at IS NOT NULL, id DESC LIMIT ?2";
    select(sql, &format!("id IN ({ids}) ORDER BY id DESC"), (id, limit))
}

pub fn unfinished(sql: &Connection) -> Result<Vec<Job>> {
    select(sql, "ended_at IS NULL ORDER BY id", ())
}

pub fn count_unfinished(sql: &Connection, tenant: &str) -> Result<u64> {
    let query = "SELECT count(*) FROM jobs WHERE ended_at IS NULL AND tenant = ?";
    Ok(sql.query_row(query, [tenant], |row| row.get(0))?)
}

pub(super) fn forget(sql: &Connection, ended_before: i64) -> Result<()> {
    sql.execute("DELETE FROM jobs WHERE ended_at < ?", [ended_before])?;
    Ok(())
}
