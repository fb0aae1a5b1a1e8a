//! A server's ledger, and the runs that it records there.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brim_meter::Totals;
use jiff::Timestamp;
use uuid::Uuid;

use crate::committer::{Committer, HUNG, log_failure};
use crate::entry::Entry;
use crate::file::Lookups;
use crate::history::{Filter, History, Span};
use crate::options::Options;
use crate::run::{About, RunKey, RunRecord};
use crate::writer::Writer;
use crate::{lock, now_ms, schema};

pub struct Recorder {
    options: Options,
    committer: Arc<Committer>,
    thread: Mutex<Option<JoinHandle<()>>>,
    lookups: Lookups,
}

impl Recorder {
    pub fn start(options: Options) -> Result<Self> {
        let writer = Writer::open(&options).with_context(|| options.unusable())?;
        let committer = Arc::new(Committer::default());
        if writer.was_locked {
            log_failure(&"another program has locked it");
            lock(&committer.state).has_failed = true;
        }
        let (theirs, lookups) = (committer.clone(), writer.lookups.clone());
        let thread = std::thread::Builder::new()
            .name("brim-ledger".into())
            .spawn(move || theirs.write(writer))?;
        Ok(Self {
            options,
            committer,
            thread: Mutex::new(Some(thread)),
            lookups,
        })
    }

    /// It starts now, and is written without the caller waiting for the disk.
    pub fn begin_run(&self, about: About) -> Run {
        let mut state = lock(&self.committer.state);
        let key = state.next_key;
        state.next_key += 1;
        let record = RunRecord {
            key,
            about,
            started_ms: now_ms(),
            ended_ms: None,
        };
        state.runs.insert(key, record);
        state.runs_have_changed = true;
        self.committer.wake.notify_one();
        Run {
            key,
            committer: self.committer.clone(),
        }
    }

    pub fn is_failing(&self) -> bool {
        lock(&self.committer.state).is_failing()
    }

    /// Whether its thread has ended unasked, so that nothing will be written again.
    pub fn has_died(&self) -> bool {
        let has_ended = (lock(&self.thread).as_ref()).is_some_and(JoinHandle::is_finished);
        has_ended && !lock(&self.committer.state).is_closing
    }

    pub fn unwritten_requests(&self) -> f64 {
        let state = lock(&self.committer.state);
        state.backlog.requests() + state.in_hand.requests()
    }

    /// Whether its row is still only in memory.
    pub fn is_unwritten(&self, id: Uuid) -> bool {
        let state = lock(&self.committer.state);
        (state.backlog.rows.iter().chain(&state.in_hand.rows)).any(|(_, entry)| entry.id == id)
    }

    /// Each tenant's charges or costs in the file, from the start of a quarter hour.
    pub fn spent_since(
        &self,
        start: Timestamp,
        is_charged: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, f64)>> {
        let query = "SELECT tenant, model, sum(charge), sum(cost) FROM totals JOIN runs ON runs.id = run \
                     WHERE level = 0 AND minute >= ? GROUP BY tenant, model";
        schema::read_at_start(&self.options.path, |connection| {
            let mut spent = BTreeMap::<String, f64>::new();
            let mut statement = connection.prepare(query)?;
            for row in statement.query_map([start.as_second() / 60], |row| row.try_into())? {
                let (tenant, model, charge, cost): (String, String, f64, f64) = row?;
                *spent.entry(tenant).or_default() += if is_charged(&model) { charge } else { cost };
            }
            Ok(Vec::from_iter(spent))
        })
    }

    /// With its model and replica. It may wait for the disk.
    pub fn find(&self, id: Uuid) -> Result<Option<(Entry, String, String)>> {
        let state = lock(&self.committer.state);
        let mut unwritten = state.backlog.rows.iter().chain(&state.in_hand.rows);
        if let Some((run, entry)) = unwritten.find(|(_, entry)| entry.id == id) {
            let about = &state.runs[run].about;
            let replica = self.options.replica_at(about.place.as_deref());
            return Ok(Some((entry.clone(), about.model.clone(), replica)));
        }
        drop(state);
        let query = format!(
            "SELECT found.*, model, replica FROM ({} WHERE requests.id = ?) found JOIN runs ON runs.id = run",
            Entry::SELECT
        );
        self.lookups.read(|connection| {
            let mut statement = connection.prepare_cached(&query)?;
            let mut rows = statement.query_and_then([id.as_bytes()], |row| {
                Ok((Entry::read(row)?, row.get("model")?, row.get("replica")?))
            })?;
            rows.next().transpose()
        })
    }

    /// Of every server that has written to the file. It may wait for the disk.
    pub fn history(&self, span: Span, filter: Filter, now_ms: i64) -> Result<History> {
        (self.lookups).read(|connection| History::read(connection, span, filter, now_ms))
    }

    /// Writes what is left, and waits for that.
    pub fn close(&self) {
        lock(&self.committer.state).is_closing = true;
        self.committer.wake.notify_one();
        let (Some(thread), asked) = (lock(&self.thread).take(), Instant::now()) else {
            return;
        };
        while !thread.is_finished() {
            if asked.elapsed() > 2 * HUNG {
                let state = lock(&self.committer.state);
                return [&*state.in_hand, &state.backlog]
                    .iter()
                    .for_each(|backlog| backlog.log_as_lost(&"the disk does not answer"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.close();
    }
}

/// Dropping it ends the run, and what it has recorded is still written. Nothing here waits for the disk.
pub struct Run {
    key: RunKey,
    committer: Arc<Committer>,
}

impl Run {
    /// `committed` is called once the row is on disk, or dropped if that can't be promised now.
    pub fn request(&self, entry: Entry, committed: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.committer.state);
        if state.backlog.add_request(self.key, entry) && !state.is_failing() && !state.is_closing {
            state.waiters.push(Box::new(committed));
            self.committer.wake.notify_one();
        }
    }

    pub fn time(&self, totals: Totals) {
        let mut state = lock(&self.committer.state);
        state.backlog.add_time(self.key, now_ms(), totals);
    }

    /// For the run's next commit. Its model and place must stay as they were.
    pub fn describe(&self, about: About) {
        if let Some(record) = lock(&self.committer.state).runs.get_mut(&self.key) {
            record.about = about;
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let mut state = lock(&self.committer.state);
        if let Some(record) = state.runs.get_mut(&self.key) {
            record.ended_ms = Some(now_ms());
        }
        state.runs_have_changed = true;
        self.committer.wake.notify_one();
    }
}
