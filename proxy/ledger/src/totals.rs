//! Reads and adds to the table of totals, and takes users and tags out of it.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::types::Value;
use rusqlite::{Connection, Params, Row, params, params_from_iter};

use crate::entry::Labels;
use crate::level::Level;
use crate::schema;
use crate::sums::Sums;

const KEY: [&str; 7] = ["level", "minute", "run", "tenant", "class", "user", "tags"];

/// What is to be added to the table.
#[derive(Default)]
pub struct Additions(BTreeMap<(Level, i64, i64, Labels), Sums>);

impl Additions {
    pub fn add(
        &mut self,
        levels: impl IntoIterator<Item = Level>,
        (minute, run, labels): (i64, i64, &Labels),
        sums: Sums,
    ) {
        for level in levels {
            let key = (level, level.start_of(minute), run, level.labels(labels));
            *self.0.entry(key).or_default() += sums;
        }
    }

    pub fn write(self, connection: &Connection) -> Result<()> {
        let names = Sums::names_in(schema::version(connection)?);
        let mut add = connection.prepare_cached(&adding("totals", &KEY, names))?;
        for ((level, minute, run, labels), sums) in self.0 {
            let texts = [labels.tenant, labels.class, labels.user, labels.tags];
            let values = ([level as i64, minute, run].map(Value::from).into_iter())
                .chain(texts.map(|text| text.to_string().into()))
                .chain(sums.values().take(names.len()).map(Value::from));
            add.execute(params_from_iter(values))?;
        }
        Ok(())
    }
}

/// Moves the days' totals that meet `condition`, with their parts, to the totals that have no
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
    let format = schema::version(connection)?;
    let columns = Columns::of(|_| true).in_format(format);
    let has_tagged = format >= Level::TaggedQuarter.format();
    let total = format!(
        "FROM totals WHERE ({}) = (?, ?, ?, ?, ?, ?, ?)",
        KEY.join(", ")
    );
    let mut find = connection.prepare_cached(&format!("{} {total}", columns.list()))?;
    let mut delete = connection.prepare_cached(&format!("DELETE {total}"))?;
    let (mut additions, mut emptied) = (Additions::default(), Vec::new());
    for (day, run, old, _) in &days {
        let new = match keeps_tags {
            true => old.without_user(),
            false => old.without_detail(),
        };
        for level in Level::DETAILED {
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
                    .query_and_then(key, |row| anyhow::Ok(columns.read(row)?.1))?
                    .next();
                let Some(sums) = found.transpose()? else {
                    continue;
                };
                delete.execute(key)?;
                additions.add([level], (minute, *run, &new), sums);
                // These totals are shared with other users.
                if level == Level::DetailedQuarter && has_tagged && new.tags != old.tags {
                    additions.add([Level::TaggedQuarter], (minute, *run, old), sums * -1.0);
                    additions.add([Level::TaggedQuarter], (minute, *run, &new), sums);
                    emptied.push((minute, run, old));
                }
            }
        }
    }
    additions.write(connection)?;
    let mut delete = connection.prepare_cached(&format!("DELETE {total} AND requests = 0"))?;
    for (minute, run, old) in emptied {
        let level = Level::TaggedQuarter as i64;
        delete.execute(params![
            level, minute, run, old.tenant, old.class, "", old.tags
        ])?;
    }
    Ok(days.iter().map(|(.., requests)| *requests).collect())
}

/// Which of the sums to read, as a bit for each. The others are then 0.
#[derive(Clone, Copy)]
pub struct Columns(u64);

impl Columns {
    pub fn of(is_wanted: impl Fn(&str) -> bool) -> Self {
        let bits = Sums::NAMES
            .iter()
            .enumerate()
            .filter(|(_, name)| is_wanted(name));
        Self(bits.map(|(index, _)| 1 << index).sum())
    }

    pub fn main() -> Self {
        Self::of(|name| Sums::MAIN.contains(&name))
    }

    /// Without those that the format lacks.
    pub fn in_format(self, format: usize) -> Self {
        Self(self.0 & ((1 << Sums::names_in(format).len()) - 1))
    }

    /// A query for a level, a first minute and an end. Its first two columns are the run and the minute.
    pub fn select(self) -> String {
        format!(
            "{} FROM totals WHERE level = ? AND minute >= ? AND minute < ?",
            self.list()
        )
    }

    /// The labels and the sums in a row of that query.
    pub fn read<'a>(self, row: &'a Row) -> Result<([&'a str; 4], Sums)> {
        let (text, mut column) = (|index| anyhow::Ok(row.get_ref(index)?.as_str()?), 5);
        let sums = Sums::try_from_fn(|index| {
            if !self.has(index) {
                return Ok(0.0);
            }
            column += 1;
            row.get_ref_unwrap(column).as_f64()
        })?;
        Ok(([text(2)?, text(3)?, text(4)?, text(5)?], sums))
    }

    fn has(self, index: usize) -> bool {
        self.0 >> index & 1 == 1
    }

    fn list(self) -> String {
        let names = Sums::NAMES
            .iter()
            .enumerate()
            .filter(|(index, _)| self.has(*index));
        let names = Vec::from_iter(names.map(|(_, name)| *name));
        format!(
            "SELECT run, minute, tenant, class, user, tags, {}",
            names.join(", ")
        )
    }
}

/// A statement that adds amounts to the row with that key.
pub fn adding(table: &str, key: &[&str], amounts: &[&str]) -> String {
    let values = format!("VALUES (?{})", ", ?".repeat(key.len() + amounts.len() - 1));
    adding_from(table, key, amounts, &values)
}

/// The same, for each row of `source`.
pub fn adding_from(table: &str, key: &[&str], amounts: &[&str], source: &str) -> String {
    let sums: Vec<_> = amounts
        .iter()
        .map(|name| format!("{name} = {name} + excluded.{name}"))
        .collect();
    format!(
        "INSERT INTO {table} ({}) {source} ON CONFLICT DO UPDATE SET {}",
        [key, amounts].concat().join(", "),
        sums.join(", ")
    )
}
