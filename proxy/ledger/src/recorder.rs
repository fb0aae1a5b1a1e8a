//! Commits on a thread of its own. Whatever arrives during one commit goes into the next.

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brim_meter::{Prices, Profile, Totals};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use uuid::Uuid;

use crate::backlog::Backlog;
use crate::entry::Entry;
use crate::schema;
use crate::writer::Writer;

/// How often device time is written when no request ends. A crash leaves this much unobserved.
const QUIET_PERIOD: Duration = Duration::from_secs(5);
/// A commit that takes longer counts as failing, and a server that is stopping waits twice this.
const HUNG: Duration = Duration::from_secs(6);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub path: PathBuf,
    pub replica: String,
    /// How long a request keeps its own row.
    pub keep: Duration,
}

impl Options {
    /// The name of the file's last replica that ends like this.
    pub fn last_replica(&self, ending: &str) -> Result<Option<String>> {
        let query =
            "SELECT replica FROM runs WHERE substr(replica, -length(?1)) = ?1 ORDER BY id DESC";
        let read = || {
            anyhow::Ok(
                schema::create_or_open(&self.path)?
                    .query_row(query, [ending], |row| row.get(0))
                    .optional()?,
            )
        };
        read().with_context(|| self.unusable())
    }

    fn unusable(&self) -> String {
        format!(
            "can't use the ledger {}; name another with --ledger, or none with --ledger off",
            self.path.display()
        )
    }
}

type Waiter = Box<dyn FnOnce() + Send>;

pub struct Recorder {
    options: Options,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
    reader: Mutex<Option<Connection>>,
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

impl Recorder {
    pub fn start(options: Options, prices: Prices, profile: Profile) -> Result<Self> {
        let writer = Writer::begin(
            &options.path,
            &options.replica,
            now_ms(),
            (&prices, &profile),
        )
        .with_context(|| options.unusable())?;
        let state = State {
            backlog: Backlog::default(),
            in_hand: Arc::default(),
            waiters: Vec::new(),
            prices,
            profile,
            writing_since: None,
            has_failed: false,
            is_closing: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            wake: Condvar::new(),
        });
        let (theirs, keep) = (shared.clone(), options.keep);
        let thread = std::thread::Builder::new()
            .name("brim-ledger".into())
            .spawn(move || theirs.write(writer, keep))?;
        Ok(Self {
            options,
            shared,
            thread: Mutex::new(Some(thread)),
            reader: Mutex::default(),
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

    pub fn unwritten_requests(&self) -> f64 {
        let state = lock(&self.shared.state);
        state.backlog.requests() + state.in_hand.requests()
    }

    /// Each tenant's charges or costs in the file, from the start of a quarter hour.
    pub fn spent_since(&self, start: Timestamp, by_charge: bool) -> Result<Vec<(String, f64)>> {
        let connection = schema::open(&self.options.path)?;
        let query = "SELECT tenant, sum(iif(?, charge, cost)) FROM totals WHERE level = 0 AND minute >= ? GROUP BY tenant";
        let mut statement = connection.prepare(query)?;
        let rows =
            statement.query_map((by_charge, start.as_second() / 60), |row| row.try_into())?;
        Ok(rows.collect::<Result<_, _>>()?)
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
        let mut reader = lock(&self.reader);
        let connection = match &mut *reader {
            Some(connection) => connection,
            unopened => unopened.insert(schema::open(&self.options.path)?),
        };
        let query = format!(
            "SELECT found.*, model, replica FROM ({} WHERE requests.id = ?) found JOIN runs ON runs.id = run",
            Entry::SELECT
        );
        let mut statement = connection.prepare_cached(&query)?;
        let mut rows = statement.query_and_then([id.as_bytes()], |row| {
            Ok((Entry::read(row)?, row.get("model")?, row.get("replica")?))
        })?;
        rows.next().transpose()
    }

    /// Writes what is left, and waits for that.
    pub fn close(&self) {
        lock(&self.reader).take();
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
    fn write(&self, mut writer: Writer, keep: Duration) {
        let (mut pause, mut roll_up_at) = (QUIET_PERIOD, Instant::now());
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
            if written.is_ok() && Instant::now() >= roll_up_at {
                match writer.roll_up(now_ms().saturating_sub(keep.as_millis() as i64)) {
                    Ok(true) => pause = Duration::from_millis(100),
                    _ => roll_up_at = Instant::now() + QUIET_PERIOD,
                }
            }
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
            tracing::error!(
                "can't write the ledger ({error}); keeping its records in memory, and trying each second"
            );
        }
    }
}
