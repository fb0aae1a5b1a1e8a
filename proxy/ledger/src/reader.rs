//! Reads several ledgers as one. A run that is in more than one file counts once, from its latest copy.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use brim_meter::{Prices, Profile, Totals};
use rusqlite::{Connection, Params, Row, params};

use crate::entry::{Entry, Sums};
use crate::period::Period;
use crate::schema::{self, Level, MS_A_MINUTE};

pub struct Ledgers {
    files: Vec<File>,
}

struct File {
    path: PathBuf,
    connection: Connection,
    /// Those that count, by their ids in this file.
    runs: HashMap<i64, Run>,
}

pub(crate) struct Run {
    uuid: String,
    commits: i64,
    pub replica: String,
    pub model: String,
    pub revision: Option<String>,
    pub ms: Range<i64>,
    pub prices: Prices,
    profile: String,
}

/// Requests that have their labels in common.
pub(crate) struct Summed<'a> {
    pub run: &'a Run,
    pub minute: i64,
    /// Whether they are those of the whole UTC day that starts then.
    pub is_day: bool,
    /// Tenant, class, user and tags.
    pub labels: [&'a str; 4],
    pub sums: Sums,
}

/// A request as traffic to replay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    pub at_ms: i64,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// Zero if it got no answer.
    pub output_tokens: u32,
}

impl Ledgers {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| {
            File::open(path).with_context(|| format!("can't read the ledger {}", path.display()))
        };
        let mut files = paths.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut latest = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            for run in file.runs.values() {
                let best = latest
                    .entry(run.uuid.clone())
                    .or_insert((run.commits, index));
                *best = (run.commits, index).max(*best);
            }
        }
        for (index, file) in files.iter_mut().enumerate() {
            file.runs.retain(|_, run| latest[&run.uuid].1 == index);
        }
        Ok(Self { files })
    }

    /// The last well-used profile in the period, and the most replicas that ran at once in its last hour.
    pub fn hardware(&self, period: &Period) -> Result<Option<(Profile, usize)>> {
        let within = period.ms();
        let runs = || {
            self.runs()
                .filter(|run| run.ms.start < within.end && run.ms.end >= within.start)
        };
        let Some(last) = runs().max_by_key(|run| run.ms.end) else {
            return Ok(None);
        };
        let latest = || runs().filter(|run| run.ms.end > last.ms.end - 60 * MS_A_MINUTE);
        let at_once = |at: i64| {
            latest()
                .filter(|run| run.ms.start <= at && at <= run.ms.end)
                .count()
        };
        let replicas = latest().map(|run| at_once(run.ms.start)).max().unwrap_or(1);
        let alike = runs().filter(|run| run.replica == last.replica && run.model == last.model);
        let profiles = alike.map(|run| {
            serde_json::from_str::<Profile>(&run.profile).map(|profile| (run.ms.end, profile))
        });
        let profiles = profiles.collect::<Result<Vec<_>, _>>()?;
        let best = profiles
            .into_iter()
            .max_by_key(|(ended, profile)| (profile.steps.min(1000), *ended));
        Ok(best.map(|(_, profile)| (profile, replicas)))
    }

    /// The requests that still have rows, but for those that were not valid, and flex, which needs no capacity.
    pub fn arrivals(&self, period: &Period) -> Result<Vec<Arrival>> {
        let (mut arrivals, within) = (Vec::new(), period.ms());
        let query =
            "SELECT run, arrived_ms, prompt_tokens, cached_tokens, completion_tokens FROM requests
            WHERE ended_ms >= ? AND ended_ms < ? AND prompt_tokens > 0 AND class != 'flex'";
        self.each_row(query, [within.start, within.end], |_, row| {
            arrivals.push(Arrival {
                at_ms: row.get(1)?,
                prompt_tokens: row.get(2)?,
                cached_tokens: row.get(3)?,
                output_tokens: row.get(4)?,
            });
            Ok(())
        })?;
        Ok(arrivals)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.files.iter().flat_map(|file| file.runs.values())
    }

    pub(crate) fn intervals(
        &self,
        minutes: Range<i64>,
        mut take: impl FnMut(&Run, i64, Totals) -> Result<()>,
    ) -> Result<()> {
        let query = format!(
            "SELECT run, minute, {} FROM intervals WHERE minute >= ? AND minute < ?",
            Totals::NAMES.join(", ")
        );
        self.each_row(&query, [minutes.start, minutes.end], |run, row| {
            take(
                run,
                row.get(1)?,
                Totals::try_from_fn(|index| row.get(index + 2))?,
            )
        })
    }

    /// Covers the minutes with the first of `levels` as far as it fits, then the ends with the next,
    /// and at last with rows.
    pub(crate) fn requests(
        &self,
        minutes: Range<i64>,
        levels: &[Level],
        take: &mut impl FnMut(Summed) -> Result<()>,
    ) -> Result<()> {
        if minutes.is_empty() {
            return Ok(());
        }
        let Some((&level, finer)) = levels.split_first() else {
            return self.rows(minutes, take);
        };
        let first = level
            .start_of(minutes.start + level.minutes() - 1)
            .min(minutes.end);
        let last = level.start_of(minutes.end).max(first);
        self.totals(level, first..last, take)?;
        self.requests(minutes.start..first, finer, take)?;
        self.requests(last..minutes.end, finer, take)
    }

    fn totals(
        &self,
        level: Level,
        minutes: Range<i64>,
        take: &mut impl FnMut(Summed) -> Result<()>,
    ) -> Result<()> {
        let query = format!(
            "SELECT run, minute, tenant, class, user, tags, {} FROM totals WHERE level = ? AND minute >= ? AND minute < ?",
            Sums::NAMES.join(", ")
        );
        self.each_row(
            &query,
            params![level as i64, minutes.start, minutes.end],
            |run, row| {
                let text = |index| anyhow::Ok(row.get_ref(index)?.as_str()?);
                let sums = Sums::try_from_fn(|index| row.get_ref_unwrap(index + 6).as_f64())?;
                take(Summed {
                    run,
                    minute: row.get(1)?,
                    is_day: level == Level::DetailedDay,
                    labels: [text(2)?, text(3)?, text(4)?, text(5)?],
                    sums,
                })
            },
        )
    }

    /// For part of one quarter hour, all of whose requests must still have rows.
    fn rows(&self, minutes: Range<i64>, take: &mut impl FnMut(Summed) -> Result<()>) -> Result<()> {
        let start = Level::Quarter.start_of(minutes.start);
        let (quarter, mut unseen) = (start..start + Level::Quarter.minutes(), 0.0);
        self.totals(Level::Quarter, quarter.clone(), &mut |summed| {
            unseen += summed.sums.requests;
            Ok(())
        })?;
        let query = format!("{} WHERE ended_ms >= ? AND ended_ms < ?", Entry::SELECT);
        self.each_row(
            &query,
            [quarter.start * MS_A_MINUTE, quarter.end * MS_A_MINUTE],
            |run, row| {
                let Entry {
                    ended_ms,
                    labels,
                    bill,
                    ..
                } = &Entry::read(row)?;
                let (minute, labels) = (
                    ended_ms.div_euclid(MS_A_MINUTE),
                    [&labels.tenant, &labels.class, &labels.user, &labels.tags].map(|text| &**text),
                );
                unseen -= 1.0;
                match minutes.contains(&minute) {
                    true => take(Summed {
                        run,
                        minute,
                        is_day: false,
                        labels,
                        sums: Sums::of(bill),
                    }),
                    false => Ok(()),
                }
            },
        )?;
        ensure!(
            unseen == 0.0,
            "the requests of that time are rolled up by the quarter hour; put --from and --to on one"
        );
        Ok(())
    }

    /// The query must have a column `run`.
    fn each_row(
        &self,
        query: &str,
        values: impl Params + Copy,
        mut take: impl FnMut(&Run, &Row) -> Result<()>,
    ) -> Result<()> {
        for file in self.files.iter().filter(|file| !file.runs.is_empty()) {
            let mut read = || {
                let mut statement = file.connection.prepare(query)?;
                let (column, mut rows) = (statement.column_index("run")?, statement.query(values)?);
                while let Some(row) = rows.next()? {
                    file.runs
                        .get(&row.get(column)?)
                        .map(|run| take(run, row))
                        .transpose()?;
                }
                anyhow::Ok(())
            };
            read().with_context(|| format!("can't read the ledger {}", file.path.display()))?;
        }
        Ok(())
    }
}

impl File {
    fn open(path: &std::path::Path) -> Result<Self> {
        let connection = schema::open(path)?;
        // Every query then sees the same commit, though a server goes on writing.
        connection.execute_batch("BEGIN")?;
        let read = |row: &Row| {
            let run = Run {
                uuid: row.get("uuid")?,
                commits: row.get("commits")?,
                replica: row.get("replica")?,
                model: row.get("model")?,
                revision: match row.get("revision") {
                    // Format 1 has none.
                    Err(rusqlite::Error::InvalidColumnName(_)) => None,
                    revision => revision?,
                },
                ms: row.get("started_ms")?..row.get("ended_ms")?,
                prices: serde_json::from_str(row.get_ref("json")?.as_str()?)?,
                profile: row.get("profile")?,
            };
            anyhow::Ok((row.get("id")?, run))
        };
        let runs = (connection
            .prepare("SELECT runs.*, json FROM runs JOIN prices ON prices.id = prices")?)
        .query_and_then([], read)?
        .collect::<Result<_>>()?;
        Ok(Self {
            path: path.into(),
            connection,
            runs,
        })
    }
}
