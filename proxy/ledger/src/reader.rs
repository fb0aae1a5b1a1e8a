//! Reads several ledgers as one. A run that is in more than one file counts once, from its latest copy.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use brim_meter::Totals;
use rusqlite::{Connection, Params, Row};

use crate::entry::Entry;
use crate::level::Level;
use crate::lock;
use crate::schema::{self, MS_A_MINUTE};
use crate::stored_run::StoredRun;
use crate::sums::Sums;
use crate::totals::Columns;

/// Past this many, a report is no quicker.
const MOST_READERS: usize = 4;

pub struct Ledgers {
    files: Vec<File>,
    /// The same commits of the same files, for other threads.
    copies: Vec<Mutex<Self>>,
}

struct File {
    path: PathBuf,
    connection: Connection,
    format: usize,
    /// Those that count, by their ids in this file.
    runs: HashMap<i64, StoredRun>,
    /// The amounts of an interval, as SQL. Those that its format lacks are 0.
    interval_amounts: String,
}

/// Requests that have their labels in common.
pub(crate) struct Summed<'a> {
    pub run: &'a StoredRun,
    pub minute: i64,
    /// Tenant, class, user and tags.
    pub labels: [&'a str; 4],
    pub sums: Sums,
}

impl Ledgers {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let readers = rayon::current_num_threads().min(MOST_READERS);
        let mut files: Vec<Vec<File>> = (0..readers).map(|_| Vec::new()).collect();
        for path in paths {
            let opened = File::open(path, files.len());
            let opened =
                opened.with_context(|| format!("can't read the ledger {}", path.display()))?;
            files.truncate(opened.len());
            files
                .iter_mut()
                .zip(opened)
                .for_each(|(files, file)| files.push(file));
        }
        let mut all = files.into_iter().map(Self::of);
        let first = all.next().context("there is no thread to read with")?;
        Ok(Self {
            copies: all.map(Mutex::new).collect(),
            ..first
        })
    }

    fn of(mut files: Vec<File>) -> Self {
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
        Self {
            files,
            copies: Vec::new(),
        }
    }

    /// Splits `parts` into stretches, and reads each on a thread of its own.
    pub(crate) fn in_parallel<P: Sync, T: Send>(
        &self,
        parts: &[P],
        read: impl Fn(&Self, &[P]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut stretches = parts.chunks(parts.len().div_ceil(1 + self.copies.len()).max(1));
        std::thread::scope(|scope| {
            let (own, read) = (stretches.next(), &read);
            let others = stretches.zip(&self.copies);
            let others = Vec::from_iter(
                others.map(|(parts, copy)| scope.spawn(move || read(&lock(copy), parts))),
            );
            let own = own.map(|parts| read(self, parts));
            let others = (others.into_iter()).map(|other| {
                other
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            own.into_iter().chain(others).collect()
        })
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &StoredRun> {
        self.files.iter().flat_map(|file| file.runs.values())
    }

    pub(crate) fn intervals(
        &self,
        minutes: Range<i64>,
        mut take: impl FnMut(&StoredRun, i64, Totals) -> Result<()>,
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

    /// Whether every file's format has it.
    pub(crate) fn has(&self, level: Level) -> bool {
        self.files.iter().all(|file| file.format >= level.format())
    }

    /// From the start of the first UTC day with a request to the end of the last.
    pub(crate) fn days(&self) -> Result<Option<Range<i64>>> {
        let (level, mut starts) = (Level::DetailedDay, Vec::new());
        for file in &self.files {
            for end in ["min", "max"] {
                let query = format!("SELECT {end}(minute) FROM totals WHERE level = ?");
                let start = (file.connection).query_row(&query, [level as i64], |row| row.get(0));
                starts.extend::<Option<i64>>(start?);
            }
        }
        let ends = starts.iter().min().zip(starts.iter().max());
        Ok(ends.map(|(&first, last)| first..last + level.minutes()))
    }

    /// Reads the rows of the minutes that lie outside whole quarter hours, and gives the rest.
    pub(crate) fn ragged_ends(
        &self,
        minutes: Range<i64>,
        take: &mut impl FnMut(Summed) -> Result<()>,
    ) -> Result<Range<i64>> {
        let quarter = Level::Quarter;
        let first = (quarter.start_of(minutes.start + quarter.minutes() - 1)).min(minutes.end);
        let last = quarter.start_of(minutes.end).max(first);
        for end in [minutes.start..first, last..minutes.end] {
            if !end.is_empty() {
                self.rows(end, take)?;
            }
        }
        Ok(first..last)
    }

    /// The requests between two quarter hours, as few totals as possible. It takes the first level's
    /// nearest starts, and corrects each end with the next. So each total comes with a sign, and
    /// the signs are reversed if `from` is the later.
    pub(crate) fn between(
        &self,
        [from, to]: [i64; 2],
        levels: &[Level],
        columns: Columns,
        take: &mut impl FnMut(Summed, f64) -> Result<()>,
    ) -> Result<()> {
        let Some((&level, finer)) = levels.split_first().filter(|_| from != to) else {
            return Ok(());
        };
        let [first, last] = [from, to].map(|minute| level.nearest_start(minute));
        let sign = (last - first).signum() as f64;
        let minutes = first.min(last)..first.max(last);
        self.totals(level, minutes, columns, &mut |summed| take(summed, sign))?;
        self.between([from, first], finer, columns, take)?;
        self.between([last, to], finer, columns, take)
    }

    /// Those that start within the minutes.
    pub(crate) fn totals(
        &self,
        level: Level,
        minutes: Range<i64>,
        columns: Columns,
        take: &mut impl FnMut(Summed) -> Result<()>,
    ) -> Result<()> {
        let values = [level as i64, minutes.start, minutes.end];
        self.files.iter().try_for_each(|file| {
            let columns = columns.in_format(file.format);
            file.each_row(&columns.select(), values, |run, row| {
                let (labels, sums) = columns.read(row)?;
                take(Summed {
                    run,
                    minute: row.get(1)?,
                    labels,
                    sums,
                })
            })
        })
    }

    /// For part of one quarter hour, all of whose requests must still have rows.
    fn rows(&self, minutes: Range<i64>, take: &mut impl FnMut(Summed) -> Result<()>) -> Result<()> {
        let start = Level::Quarter.start_of(minutes.start);
        let (quarter, mut unseen) = (start..start + Level::Quarter.minutes(), 0.0);
        self.totals(
            Level::Quarter,
            quarter.clone(),
            Columns::main(),
            &mut |summed| {
                unseen += summed.sums.requests;
                Ok(())
            },
        )?;
        let query = format!("{} WHERE ended_ms >= ? AND ended_ms < ?", Entry::SELECT);
        self.each_row(
            &query,
            [quarter.start * MS_A_MINUTE, quarter.end * MS_A_MINUTE],
            |run, row| {
                let entry = Entry::read(row)?;
                let Entry {
                    ended_ms, labels, ..
                } = &entry;
                let (minute, labels) = (
                    ended_ms.div_euclid(MS_A_MINUTE),
                    [&labels.tenant, &labels.class, &labels.user, &labels.tags].map(|text| &**text),
                );
                unseen -= 1.0;
                match minutes.contains(&minute) {
                    true => take(Summed {
                        run,
                        minute,
                        labels,
                        sums: Sums::of(&entry),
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

    pub(crate) fn each_row(
        &self,
        query: &str,
        values: impl Params + Copy,
        mut take: impl FnMut(&StoredRun, &Row) -> Result<()>,
    ) -> Result<()> {
        (self.files.iter()).try_for_each(|file| file.each_row(query, values, &mut take))
    }
}

impl File {
    /// At least once, and up to `times`. All see one commit, though a server goes on writing.
    fn open(path: &Path, times: usize) -> Result<Vec<Self>> {
        let connections = (0..times).map(|_| schema::open(path));
        let mut begun = Vec::new();
        for connection in connections.collect::<Result<Vec<_>>>()? {
            connection.execute_batch("BEGIN")?;
            let commits: f64 =
                connection.query_row("SELECT total(commits) FROM runs", [], |row| row.get(0))?;
            begun.push((connection, commits));
        }
        let first = begun.first().map(|(_, commits)| *commits);
        let alike = begun
            .into_iter()
            .filter(|(_, commits)| Some(*commits) == first);
        alike
            .map(|(connection, _)| Self::read(path, connection))
            .collect()
    }

    fn read(path: &Path, connection: Connection) -> Result<Self> {
        let (runs, format) = (StoredRun::all(&connection)?, schema::version(&connection)?);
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
            format,
            runs,
            interval_amounts: amounts.join(", "),
        })
    }

    /// The query must have a column `run`.
    fn each_row(
        &self,
        query: &str,
        values: impl Params + Copy,
        mut take: impl FnMut(&StoredRun, &Row) -> Result<()>,
    ) -> Result<()> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let mut read = || {
            let mut statement = self.connection.prepare_cached(query)?;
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
