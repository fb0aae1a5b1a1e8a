//! Sums what an older ledger holds into the levels and tables that format 4 added.

use std::sync::Arc;

use anyhow::Result;
use brim_meter::Totals;
use rusqlite::{Connection, Row};

use crate::entry::{Entry, Labels};
use crate::level::Level;
use crate::outcomes::{self, Ended};
use crate::schema::MS_A_MINUTE;
use crate::sums::Sums;
use crate::totals::{self, Additions, Columns};

/// No history goes further back.
const MONTH_MINUTES: i64 = 31 * 24 * 60;

pub fn format_4(connection: &Connection) -> Result<()> {
    totals_from_quarters(connection)?;
    let last = "SELECT max(ended_ms) FROM requests";
    if let Some::<i64>(last_ms) = connection.query_row(last, [], |row| row.get(0))? {
        let last = last_ms.div_euclid(MS_A_MINUTE);
        let first =
            |level: Level| level.start_of(last - level.history_minutes().unwrap_or(MONTH_MINUTES));
        minutes_from_rows(connection, first(Level::Minute))?;
        outcomes_from_rows(connection, first)?;
    }
    interval_blocks(connection)
}

/// A block at a time, which bounds the memory.
fn totals_from_quarters(connection: &Connection) -> Result<()> {
    let blocks = "SELECT DISTINCT minute - minute % ? FROM totals WHERE level = 0";
    let blocks: Vec<i64> = (connection.prepare(blocks)?)
        .query_map([Level::Block.minutes()], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    let columns = Columns::main();
    let mut quarters = connection.prepare(&columns.select())?;
    for block in blocks {
        let mut additions = Additions::default();
        let end = block + Level::Block.minutes();
        let mut rows = quarters.query([Level::DetailedQuarter as i64, block, end])?;
        while let Some(row) = rows.next()? {
            let (labels, sums) = columns.read(row)?;
            let levels = [Level::DetailedBlock, Level::TaggedQuarter, Level::Block];
            let key = (row.get(1)?, row.get(0)?, &Labels::from(labels));
            additions.add(levels, key, sums);
        }
        additions.write(connection)?;
    }
    Ok(())
}

fn minutes_from_rows(connection: &Connection, first: i64) -> Result<()> {
    let mut additions = Additions::default();
    let mut query = connection.prepare(&format!("{} WHERE ended_ms >= ?", Entry::SELECT))?;
    let mut rows = query.query([first * MS_A_MINUTE])?;
    while let Some(row) = rows.next()? {
        let entry = Entry::read(row)?;
        let key = (
            entry.ended_ms.div_euclid(MS_A_MINUTE),
            row.get("run")?,
            &entry.labels,
        );
        additions.add([Level::Minute], key, Sums::of(&entry));
    }
    additions.write(connection)
}

/// `first` gives the minute from which a level is wanted.
fn outcomes_from_rows(connection: &Connection, first: impl Fn(Level) -> i64) -> Result<()> {
    let mut additions = outcomes::Additions::default();
    let mut query = connection.prepare(
        "SELECT ended_ms, run, tenant, outcome, iif(class = 'flex', NULL, targets_met), ttft_ms,
            iif(completion_tokens > 1, tpot_ms, NULL) FROM requests WHERE ended_ms >= ?",
    )?;
    let mut rows = query.query([first(Level::Block) * MS_A_MINUTE])?;
    while let Some(row) = rows.next()? {
        let minute = row.get::<_, i64>(0)?.div_euclid(MS_A_MINUTE);
        let levels = Level::OF_HISTORY
            .into_iter()
            .filter(|&level| minute >= first(level));
        let tenant: Arc<str> = row.get(2)?;
        additions.add(levels, (minute, row.get(1)?, &tenant), &ended(row)?);
    }
    additions.write(connection)
}

fn ended<'a>(row: &'a Row) -> Result<Ended<'a>> {
    Ok(Ended {
        outcome: row.get_ref(3)?.as_str()?,
        cause: None,
        targets_met: row.get(4)?,
        ttft_ms: row.get(5)?,
        tpot_ms: row.get(6)?,
    })
}

fn interval_blocks(connection: &Connection) -> Result<()> {
    let columns = Totals::NAMES.join(", ");
    // SQLite adds each minute to its block as it goes, so it needs no temporary file.
    let source = format!("SELECT minute - minute % ?, run, {columns} FROM intervals WHERE true");
    let add = totals::adding_from(
        "interval_blocks",
        &["minute", "run"],
        Totals::NAMES,
        &source,
    );
    connection.execute(&add, [Level::Block.minutes()])?;
    Ok(())
}
