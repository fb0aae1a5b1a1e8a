//! One run's writes to the file. Each commit is whole or not at all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brim_meter::{Prices, Profile, Totals};
use rusqlite::types::Value;
use rusqlite::{Connection, TransactionBehavior, params, params_from_iter};

use crate::backlog::Backlog;
use crate::entry::{Labels, Sums};
use crate::schema::{self, Level, MS_A_MINUTE};

/// Deleted in one go, so that no receipt waits long behind it.
const ROLL_UP_ROWS: usize = 2000;

pub struct Writer {
    connection: Connection,
    path: PathBuf,
    run: i64,
    add_totals: String,
    add_interval: String,
}

impl Writer {
    pub fn begin(
        path: &Path,
        replica: &str,
        now_ms: i64,
        (prices, profile): (&Prices, &Profile),
    ) -> Result<Self> {
        let connection = schema::create_or_open(path)?;
        connection.execute(
            "INSERT INTO runs VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?5, 0, ?6, ?7)",
            params![
                uuid::Uuid::new_v4().to_string(),
                replica,
                profile.model,
                profile.device,
                now_ms,
                prices_id(&connection, prices)?,
                serde_json::to_string(profile)?,
            ],
        )?;
        Ok(Self {
            run: connection.last_insert_rowid(),
            connection,
            path: std::path::absolute(path)?,
            add_totals: adding(
                "totals",
                &["level", "minute", "run", "tenant", "class", "user", "tags"],
                Sums::NAMES,
            ),
            add_interval: adding("intervals", &["minute", "run"], Totals::NAMES),
        })
    }

    pub fn commit(
        &mut self,
        backlog: &Backlog,
        now_ms: i64,
        (prices, profile): (&Prices, &Profile),
    ) -> Result<()> {
        // SQLite would go on writing to a file that nobody can open.
        ensure!(
            self.path.exists(),
            "its file is gone; a restart begins a new one"
        );
        let transaction = self
            .connection
            .transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut totals: BTreeMap<(Level, i64, Labels), Sums> = BTreeMap::new();
        let mut add = |minute: i64, labels: &Labels, sums: Sums| {
            for level in Level::ALL {
                let labels = if level == Level::Quarter {
                    labels.without_detail()
                } else {
                    labels.clone()
                };
                *totals
                    .entry((level, level.start_of(minute), labels))
                    .or_default() += sums;
            }
        };
        for entries in backlog.rows.chunk_by(|a, b| a.prices == b.prices) {
            let prices = prices_id(&transaction, &entries[0].prices)?;
            for entry in entries {
                entry.insert(&transaction, self.run, prices)?;
                add(
                    entry.ended_ms.div_euclid(MS_A_MINUTE),
                    &entry.labels,
                    Sums::of(&entry.bill),
                );
            }
        }
        backlog
            .folded
            .iter()
            .for_each(|((minute, labels), sums)| add(*minute, labels, *sums));

        for (
            (
                level,
                minute,
                Labels {
                    tenant,
                    class,
                    user,
                    tags,
                },
            ),
            sums,
        ) in totals
        {
            let key = [level as i64, minute, self.run]
                .map(Value::from)
                .into_iter();
            let key = key.chain([tenant, class, user, tags].map(|text| text.to_string().into()));
            transaction
                .prepare_cached(&self.add_totals)?
                .execute(params_from_iter(key.chain(sums.values().map(Value::from))))?;
        }
        for (&minute, totals) in &backlog.intervals {
            let values = [minute, self.run]
                .map(Value::from)
                .into_iter()
                .chain(totals.values().map(Value::from));
            transaction
                .prepare_cached(&self.add_interval)?
                .execute(params_from_iter(values))?;
        }
        transaction
            .prepare_cached("UPDATE runs SET ended_ms = max(ended_ms, ?), commits = commits + 1, prices = ?, profile = ? WHERE id = ?")?
            .execute(params![now_ms, prices_id(&transaction, prices)?, serde_json::to_string(profile)?, self.run])?;
        Ok(transaction.commit()?)
    }

    /// Deletes some of the rows that ended before then, and says whether there may be more.
    pub fn roll_up(&self, before_ms: i64) -> Result<bool> {
        let delete = "DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests WHERE ended_ms < ? LIMIT ?)";
        Ok(self
            .connection
            .prepare_cached(delete)?
            .execute(params![before_ms, ROLL_UP_ROWS])?
            == ROLL_UP_ROWS)
    }
}

impl Drop for Writer {
    /// Leaves one file, which can be read from a read-only folder. It fails if another has it open.
    fn drop(&mut self) {
        let _ = self.connection.busy_timeout(std::time::Duration::ZERO);
        let _ = self
            .connection
            .pragma_update(None, "journal_mode", "delete");
    }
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

/// A statement that adds amounts to the row with that key.
fn adding(table: &str, key: &[&str], amounts: &[&str]) -> String {
    let columns = [key, amounts].concat();
    let sums: Vec<_> = amounts
        .iter()
        .map(|name| format!("{name} = {name} + excluded.{name}"))
        .collect();
    format!(
        "INSERT INTO {table} ({}) VALUES (?{}) ON CONFLICT DO UPDATE SET {}",
        columns.join(", "),
        ", ?".repeat(columns.len() - 1),
        sums.join(", ")
    )
}
