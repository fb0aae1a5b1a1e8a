//! Adds to the table of totals, and takes users and tags out of it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use rusqlite::types::Value;
use rusqlite::{Connection, Params, params, params_from_iter};

use crate::entry::{Labels, Sums};
use crate::schema::Level;

const KEY: [&str; 7] = ["level", "minute", "run", "tenant", "class", "user", "tags"];

/// What is to be added to the table.
#[derive(Default)]
pub struct Additions(BTreeMap<(Level, i64, i64, Labels), Sums>);

impl Additions {
    /// At every level.
    pub fn add(&mut self, minute: i64, run: i64, labels: &Labels, sums: Sums) {
        for level in Level::ALL {
            let labels = match level {
                Level::Quarter => labels.without_detail(),
                _ => labels.clone(),
            };
            *(self.0.entry((level, level.start_of(minute), run, labels))).or_default() += sums;
        }
    }

    pub fn write(self, connection: &Connection) -> Result<()> {
        static ADD: LazyLock<String> = LazyLock::new(|| adding("totals", &KEY, Sums::NAMES));
        for ((level, minute, run, labels), sums) in self.0 {
            let texts = [labels.tenant, labels.class, labels.user, labels.tags];
            let values = ([level as i64, minute, run].map(Value::from).into_iter())
                .chain(texts.map(|text| text.to_string().into()))
                .chain(sums.values().map(Value::from));
            (connection.prepare_cached(&ADD)?).execute(params_from_iter(values))?;
        }
        Ok(())
    }
}

/// Moves the days' totals that meet `condition`, with their quarter hours, to the totals that have no
/// user. Unless it `keeps_tags`, those have no tags either. Gives the requests of each day's total.
pub fn anonymize(
    connection: &Connection,
    (condition, values): (&str, impl Params),
    keeps_tags: bool,
) -> Result<Vec<f64>> {
    let days = format!(
        "SELECT minute, run, tenant, class, user, tags, requests FROM totals WHERE level = {} AND {condition}",
        Level::DetailedDay as i64
    );
    let mut days = connection.prepare_cached(&days)?;
    let days = days.query_map(values, |row| {
        let labels = Labels {
            tenant: row.get(2)?,
            class: row.get(3)?,
            user: row.get(4)?,
            tags: row.get(5)?,
        };
        Ok((row.get(0)?, row.get(1)?, labels, row.get(6)?))
    })?;
    let days: Vec<(i64, i64, Labels, f64)> = days.collect::<Result<_, _>>()?;
    let total = format!(
        "FROM totals WHERE ({}) = (?, ?, ?, ?, ?, ?, ?)",
        KEY.join(", ")
    );
    let mut find =
        connection.prepare_cached(&format!("SELECT {} {total}", Sums::NAMES.join(", ")))?;
    let mut delete = connection.prepare_cached(&format!("DELETE {total}"))?;
    let mut additions = Additions::default();
    for (day, run, old, _) in &days {
        let mut new = old.without_detail();
        if keeps_tags {
            new.tags = old.tags.clone();
        }
        for level in [Level::DetailedQuarter, Level::DetailedDay] {
            let minutes = *day..day + Level::DetailedDay.minutes();
            for minute in minutes.step_by(level.minutes() as usize) {
                let key = params![
                    level as i64,
                    minute,
                    run,
                    old.tenant,
                    old.class,
                    old.user,
                    old.tags
                ];
                let found = find
                    .query_map(key, |row| Sums::try_from_fn(|at| row.get(at)))?
                    .next();
                if let Some(sums) = found.transpose()? {
                    delete.execute(key)?;
                    *(additions.0.entry((level, minute, *run, new.clone()))).or_default() += sums;
                }
            }
        }
    }
    additions.write(connection)?;
    Ok(days.iter().map(|(.., requests)| *requests).collect())
}

/// A statement that adds amounts to the row with that key.
pub fn adding(table: &str, key: &[&str], amounts: &[&str]) -> String {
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
