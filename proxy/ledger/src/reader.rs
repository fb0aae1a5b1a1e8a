//! Reads several ledgers as one. A run that is in more than one file counts once, from its latest copy.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use brim_meter::{Prices, Profile, Totals};
use rusqlite::{Connection, Params, Row, params};

use crate::entry::{Entry, Sums};
use crate::period::Period;
use crate::schema::{self, Level, MS_A_MINUTE};

/// The runs that one stop or crash ends have their last commits within this of each other.
const TOGETHER_MS: i64 = 10_000;

pub struct Ledgers {
    files: Vec<File>,
}

struct File {
    path: PathBuf,
    connection: Connection,
    /// Those that count, by their ids in this file.
    runs: HashMap<i64, Run>,
    /// The amounts of an interval, as SQL. Those that its format lacks are 0.
    interval_amounts: String,
}

pub(crate) struct Run {
    uuid: String,
    commits: i64,
    pub replica: String,
    pub model: String,
    pub revision: Option<String>,
    pub ms: Range<i64>,
    pub prices: Prices,
    /// Empty if it has none.
    profile: String,
}

impl Run {
    /// Whether it ran beside `last`, which ended no earlier, and stopped when that did.
    pub fn ended_with(&self, last: &Self) -> bool {
        let overlaps = self.ms.end > last.ms.start || self.uuid == last.uuid;
        overlaps && self.ms.end >= last.ms.end - TOGETHER_MS
    }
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

    /// The period's runs of the model that a plan is for, without those that have no profile.
    /// Of the models that generate and ran last, it is the one with the most requests.
    fn runs_to_plan(&self, period: &Period) -> Result<Vec<&Run>> {
        let (within, minutes) = (period.ms(), period.minutes());
        let mut runs: Vec<_> = (self.runs().filter(|run| !run.profile.is_empty()))
            .filter(|run| run.ms.start < within.end && run.ms.end >= within.start)
            .filter(|run| {
                !serde_json::from_str::<Profile>(&run.profile)
                    .is_ok_and(|of| of.shape.pooling.is_some())
            })
            .collect();
        let Some(&last) = runs.iter().max_by_key(|run| run.ms.end) else {
            return Ok(runs);
        };
        let mut requests: BTreeMap<String, f64> = (runs.iter())
            .filter(|run| run.ended_with(last))
            .map(|run| (run.model.clone(), 0.0))
            .collect();
        let quarters = Level::Quarter.start_of(minutes.start)..minutes.end;
        self.totals(Level::Quarter, quarters, &mut |summed| {
            if let Some(count) = requests.get_mut(&summed.run.model) {
                *count += summed.sums.requests;
            }
            Ok(())
        })?;
        let busiest = requests.iter().max_by(|a, b| a.1.total_cmp(b.1));
        runs.retain(|run| busiest.is_some_and(|(model, _)| *model == run.model));
        Ok(runs)
    }

    /// One model's last well-used profile in the period, and the most replicas that ran that model at
    /// once in its last hour.
    pub fn hardware(&self, period: &Period) -> Result<Option<(Profile, usize)>> {
        let planned = self.runs_to_plan(period)?;
        let runs = || planned.iter().copied();
        let Some(last) = runs().max_by_key(|&run| (run.ms.end, &run.replica)) else {
            return Ok(None);
        };
        let latest = || runs().filter(|run| run.ms.end > last.ms.end - 60 * MS_A_MINUTE);
        let at_once = |at: i64| {
            let running = latest().filter(|run| run.ms.start <= at && at <= run.ms.end);
            let replicas: HashSet<_> = running.map(|run| &run.replica).collect();
            replicas.len()
        };
        let replicas = latest().map(|run| at_once(run.ms.start)).max().unwrap_or(1);
        let alike = runs().filter(|run| run.replica == last.replica);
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
    /// If [`Self::hardware`] finds a profile, they are only those of its model.
    pub fn arrivals(&self, period: &Period) -> Result<Vec<Arrival>> {
        let (mut arrivals, within) = (Vec::new(), period.ms());
        let model = self.runs_to_plan(period)?.pop().map(|run| &run.model);
        let query =
            "SELECT run, arrived_ms, prompt_tokens, cached_tokens, completion_tokens FROM requests
            WHERE ended_ms >= ? AND ended_ms < ? AND prompt_tokens > 0 AND class != 'flex'";
        self.each_row(query, [within.start, within.end], |run, row| {
            if model.is_some_and(|model| *model != run.model) {
                return Ok(());
            }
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
        for file in &self.files {
            let query = format!(
                "SELECT run, minute, {} FROM intervals WHERE minute >= ? AND minute < ?",
                file.interval_amounts
            );
            file.each_row(&query, [minutes.start, minutes.end], |run, row| {
                let totals = Totals::try_from_fn(|index| row.get(index + 2))?;
                take(run, row.get(1)?, totals)
            })?;
        }
        Ok(())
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

    fn each_row(
        &self,
        query: &str,
        values: impl Params + Copy,
        mut take: impl FnMut(&Run, &Row) -> Result<()>,
    ) -> Result<()> {
        (self.files.iter()).try_for_each(|file| file.each_row(query, values, &mut take))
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
                revision: schema::added_column(row, "revision", None)?,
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
        let columns: HashSet<String> = (connection
            .prepare("SELECT name FROM pragma_table_info('intervals')")?)
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
        let amounts: Vec<_> = (Totals::NAMES.iter())
            .map(|&name| if columns.contains(name) { name } else { "0.0" })
            .collect();
        Ok(Self {
            path: path.into(),
            connection,
            runs,
            interval_amounts: amounts.join(", "),
        })
    }

    /// The query must have a column `run`.
    fn each_row(
        &self,
        query: &str,
        values: impl Params + Copy,
        mut take: impl FnMut(&Run, &Row) -> Result<()>,
    ) -> Result<()> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let mut read = || {
            let mut statement = self.connection.prepare(query)?;
            let (column, mut rows) = (statement.column_index("run")?, statement.query(values)?);
            while let Some(row) = rows.next()? {
                self.runs
                    .get(&row.get(column)?)
                    .map(|run| take(run, row))
                    .transpose()?;
            }
            anyhow::Ok(())
        };
        read().with_context(|| format!("can't read the ledger {}", self.path.display()))
    }
}
