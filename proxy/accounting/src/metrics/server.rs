//! The server's settings and health.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::page::Page;
use super::{money, requests};
use crate::accounting::Accounting;
use crate::settings::Terms;
use crate::stats::Stats;

/// A process has one log, whose writer adds to this.
pub static LOG_LINES_DROPPED: AtomicU64 = AtomicU64::new(0);

pub fn write(page: &Page, terms: &Terms, stats: &Stats) {
    let info = [
        ("device", &*stats.deployment.device),
        ("policy", terms.policy),
        ("price_source", terms.prices.source.name()),
        ("version", env!("CARGO_PKG_VERSION")),
    ];
    let help = "What is serving, and where its figures come from.";
    page.family("info", help).set(&info, 1.0);
    let targets = page.family("target_seconds", "The configured latency targets.");
    targets.set(&[("kind", "ttft")], terms.targets.ttft.as_secs_f64());
    targets.set(&[("kind", "tpot")], terms.targets.tpot.as_secs_f64());
    let help = "0 while the engine is being started or sought again.";
    page.set("engine_up", help, f64::from(stats.engine_is_up));
    let help = "Times that a lost engine came back.";
    page.set("engine_restarts_total", help, stats.engine_restarts);
}

/// What is no one model's is written once, with the first.
pub fn write_shared(page: &Page, accounting: &Accounting) {
    requests::write_unauthorized(page, accounting.unauthorized.borrow().0);
    money::write_budgets(page, &accounting.all_budgets());
    let help = "1 while the config file is not the one in use.";
    let has_failed = accounting.rejected_config.borrow().is_some();
    page.set("config_reload_failed", help, f64::from(has_failed));
    let help = "1 while the ledger can't be written.";
    page.set(
        "ledger_failing",
        help,
        f64::from(accounting.ledger_is_failing()),
    );
    let unwritten = accounting
        .ledger()
        .map_or(0.0, |ledger| ledger.unwritten_requests());
    let help = "Requests that are booked only in memory.";
    page.set("ledger_unwritten_requests", help, unwritten);
    let help = "Log lines that standard error did not take.";
    let dropped = LOG_LINES_DROPPED.load(Relaxed) as f64;
    page.set("log_lines_dropped_total", help, dropped);
}
