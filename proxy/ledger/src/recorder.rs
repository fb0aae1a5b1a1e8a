//! Commits on a thread of its own. Whatever arrives during one commit goes into the next.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brim_meter::{Prices, Profile, Totals};
use jiff::Timestamp;
use uuid::Uuid;

use crate::backlog::Backlog;
use crate::entry::Entry;
use crate::file::Lookups;
use crate::options::Options;
use crate::writer::Writer;
use crate::{lock, schema};

/// How often device time is written when no request ends. A crash leaves this much unobserved.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// A commit that takes longer counts as failing, and a server that is stopping waits twice this.
const HUNG: Duration = Duration::from_secs(6);
const RETRY: Duration = Duration::from_secs(1);

type Waiter = Box<dyn FnOnce() + Send>;

pub struct Recorder {
    options: Options,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    lookups: Lookups,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

struct State {
    backlog: Backlog,
    /// What is being written.
    in_hand: Arc<Backlog>,
    waiters: Vec<Waiter>,
    prices: Prices,
    profile: Profile,
    writing_since: Option<Instant>,
    has_failed: bool,
    is_closing: bool,
}

impl State {
    fn is_failing(&self) -> bool {
        self.has_failed
            || self
                .writing_since
                .is_some_and(|since| since.elapsed() > HUNG)
    }
}

fn now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

impl Recorder {
    pub fn start(options: Options, prices: Prices, profile: Profile) -> Result<Self> {
        let writer = Writer::begin(&options, now_ms(), (&prices, &profile))
            .with_context(|| options.unusable())?;
        if !writer.has_begun() {
            log_failure(&"another program has locked it");
        }
        let state = State {
            backlog: Backlog::default(),
            in_hand: Arc::default(),
            waiters: Vec::new(),
            prices,
            profile,
            writing_since: None,
            has_failed: !writer.has_begun(),
            is_closing: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            wake: Condvar::new(),
        });
        let (theirs, lookups) = (shared.clone(), writer.lookups.clone());
        let thread = std::thread::Builder::new()
            .name("brim-ledger".into())
            .spawn(move || theirs.write(writer))?;
        Ok(Self {
            options,
            shared,
            thread: Mutex::new(Some(thread)),
            lookups,
        })
    }

    /// `committed` is called once the row is on disk, or dropped if that can't be promised now.
    pub fn request(&self, entry: Entry, committed: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.shared.state);
        if state.backlog.add_request(entry) && !state.is_failing() && !state.is_closing {
            state.waiters.push(Box::new(committed));
            self.shared.wake.notify_one();
        }
    }

    pub fn time(&self, totals: Totals) {
        lock(&self.shared.state).backlog.add_time(now_ms(), totals);
    }

    pub fn describe(&self, prices: Prices, profile: Profile) {
        let mut state = lock(&self.shared.state);
        (state.prices, state.profile) = (prices, profile);
    }

    pub fn is_failing(&self) -> bool {
        lock(&self.shared.state).is_failing()
    }

    /// Whether its thread has ended unasked, so that nothing will be written again.
    pub fn has_died(&self) -> bool {
        let has_ended = (lock(&self.thread).as_ref()).is_some_and(JoinHandle::is_finished);
        has_ended && !lock(&self.shared.state).is_closing
    }

    pub fn unwritten_requests(&self) -> f64 {
        let state = lock(&self.shared.state);
        state.backlog.requests() + state.in_hand.requests()
    }

    /// Each tenant's charges or costs in the file, from the start of a quarter hour.
    pub fn spent_since(&self, start: Timestamp, by_charge: bool) -> Result<Vec<(String, f64)>> {
        let query = "SELECT tenant, sum(iif(?, charge, cost)) FROM totals WHERE level = 0 AND minute >= ? GROUP BY tenant";
        schema::read_at_start(&self.options.path, |connection| {
            let mut statement = connection.prepare(query)?;
            let rows =
                statement.query_map((by_charge, start.as_second() / 60), |row| row.try_into())?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
    }

    /// With its model and replica. It may wait for the disk.
    pub fn find(&self, id: Uuid) -> Result<Option<(Entry, String, String)>> {
        let state = lock(&self.shared.state);
        if let Some(entry) = state
            .backlog
            .rows
            .iter()
            .chain(&state.in_hand.rows)
            .find(|entry| entry.id == id)
        {
            return Ok(Some((
                entry.clone(),
                state.profile.model.clone(),
                self.options.replica.clone(),
            )));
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

    /// Writes what is left, and waits for that.
    pub fn close(&self) {
        lock(&self.shared.state).is_closing = true;
        self.shared.wake.notify_one();
        let (Some(thread), asked) = (lock(&self.thread).take(), Instant::now()) else {
            return;
        };
        while !thread.is_finished() {
            if asked.elapsed() > 2 * HUNG {
                let state = lock(&self.shared.state);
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

impl Shared {
    fn write(&self, mut writer: Writer) {
        let (mut pause, mut roll_up_at) = (RETRY, Instant::now());
        loop {
            let is_quiet = |state: &mut State| state.waiters.is_empty() && !state.is_closing;
            let (mut state, _) = self
                .wake
                .wait_timeout_while(lock(&self.state), pause, is_quiet)
                .unwrap_or_else(PoisonError::into_inner);
            state.writing_since = Some(Instant::now());
            state.in_hand = Arc::new(std::mem::take(&mut state.backlog));
            let (in_hand, waiters) = (state.in_hand.clone(), std::mem::take(&mut state.waiters));
            let (prices, profile, is_last) =
                (state.prices, state.profile.clone(), state.is_closing);
            drop(state);

            // The next start would begin a new file anyway.
            writer.may_create |= is_last;
            let is_idle = waiters.is_empty();
            let written = writer.commit(&in_hand, now_ms(), (&prices, &profile));
            drop(in_hand);
            self.settle(&written, is_last);
            waiters
                .into_iter()
                .filter(|_| written.is_ok())
                .for_each(|committed| committed());
            if is_last {
                return;
            }
            pause = if written.is_ok() { QUIET_PERIOD } else { RETRY };
            lock(&self.state).writing_since = Some(Instant::now());
            if written.is_ok() && Instant::now() >= roll_up_at {
                match writer.roll_up(now_ms()) {
                    Ok(true) => pause = Duration::from_millis(100),
                    _ => roll_up_at = Instant::now() + QUIET_PERIOD,
                }
            }
            if is_idle {
                writer.tidy();
            }
            lock(&self.state).writing_since = None;
        }
    }

    fn settle(&self, written: &Result<()>, is_last: bool) {
        let state = &mut *lock(&self.state);
        let in_hand = Arc::into_inner(std::mem::take(&mut state.in_hand)).unwrap_or_default();
        state.writing_since = None;
        let was_failing = std::mem::replace(&mut state.has_failed, written.is_err());
        let Err(error) = written else {
            if was_failing {
                tracing::info!("the ledger is being written again");
            }
            return;
        };
        let later = std::mem::replace(&mut state.backlog, in_hand);
        state.backlog.absorb(later);
        state.waiters.clear();
        if is_last {
            state.backlog.log_as_lost(error);
        } else if !was_failing {
            log_failure(error);
        }
    }
}

fn log_failure(error: &dyn std::fmt::Display) {
    tracing::error!(
        "can't write the ledger ({error:#}); keeping its records in memory, and trying each second"
    );
}
