//! The log, on standard error. A line that can't be written is dropped and counted, and a server never
//! waits for one.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_accounting::LOG_LINES_DROPPED;
use tracing_subscriber::EnvFilter;

/// Enough for a reader that pauses during a burst of requests.
const MOST_WAITING: usize = 4096;
/// How long last words may wait for a reader.
const PATIENCE: Duration = Duration::from_secs(1);

static IS_JSON: AtomicBool = AtomicBool::new(false);
/// Only a server has one. Other commands' lines must stay in order with their output.
static QUEUE: OnceLock<mpsc::SyncSender<Vec<u8>>> = OnceLock::new();
/// Lines that are in the queue or being written.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// `filter` applies unless `BRIM_LOG` is set.
pub fn start(is_json: bool, filter: &str, is_server: bool) -> Result<()> {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(
            std::env::var("BRIM_LOG").unwrap_or(filter.into()),
        )?)
        .with_writer(|| Lines)
        .with_target(false);
    IS_JSON.store(is_json, Ordering::Relaxed);
    match is_json {
        false => log.with_ansi(std::io::stderr().is_terminal()).init(),
        true => log.json().flatten_event(true).init(),
    }
    if is_server {
        let (queue, lines) = mpsc::sync_channel(MOST_WAITING);
        let thread = std::thread::Builder::new().name("brim-log".into());
        thread.spawn(move || drain(lines))?;
        QUEUE.get_or_init(|| queue);
        // The usual hook writes for itself, so a thread that should die might hang.
        std::panic::set_hook(Box::new(|panic| {
            let (thread, trace) = (std::thread::current(), Backtrace::capture());
            let trace = (trace.status() == BacktraceStatus::Captured).then(|| format!("\n{trace}"));
            let (name, trace) = (thread.name().unwrap_or_default(), trace.unwrap_or_default());
            last_words(&format!("thread '{name}' {panic}{trace}"));
        }));
    }
    Ok(())
}

/// Each write is one whole line.
struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        send(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn send(line: &[u8]) {
    let Some(queue) = QUEUE.get() else {
        write_now(line);
        return;
    };
    WAITING.fetch_add(1, Ordering::SeqCst);
    if queue.try_send(line.into()).is_err() {
        WAITING.fetch_sub(1, Ordering::SeqCst);
        LOG_LINES_DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

fn write_now(line: &[u8]) -> bool {
    let is_written = std::io::stderr().write_all(line).is_ok();
    LOG_LINES_DROPPED.fetch_add(u64::from(!is_written), Ordering::Relaxed);
    is_written
}

fn drain(lines: mpsc::Receiver<Vec<u8>>) {
    let mut told = 0;
    for line in lines {
        let has_caught_up = write_now(&line) && WAITING.load(Ordering::SeqCst) == 1;
        let dropped = LOG_LINES_DROPPED.load(Ordering::Relaxed);
        if has_caught_up && dropped > told {
            tracing::warn!(
                "dropped {} lines that standard error did not take",
                dropped - told
            );
            told = dropped;
        }
        WAITING.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Gives the lines that wait a moment to be written.
pub fn flush() {
    let started = Instant::now();
    while WAITING.load(Ordering::SeqCst) > 0 && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn format_in_use() -> &'static str {
    match IS_JSON.load(Ordering::Relaxed) {
        true => "json",
        false => "text",
    }
}

/// An error that is logged whatever `BRIM_LOG` hides.
pub fn last_words(message: &str) {
    let line = match IS_JSON.load(Ordering::Relaxed) {
        true => {
            let now = jiff::Timestamp::now().to_string();
            serde_json::json!({"timestamp": now, "level": "ERROR", "message": message}).to_string()
        }
        false => format!("error: {message}"),
    };
    send((line + "\n").as_bytes());
    flush();
}
