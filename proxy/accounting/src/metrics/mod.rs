//! The page at `/metrics`, written from the totals at each scrape. Each file has one group of series.
//!
//! A new series goes in its group's file and in `docs/metrics.md`. A name that ends in `_total` is a counter.

mod device;
mod histograms;
mod money;
mod page;
mod requests;
mod scheduler;
mod server;

use std::time::Duration;

use brim_ledger::Recorder;

use crate::reporter::SchedulerStats;
use crate::settings::{Deployment, Settings};
use crate::stats::Stats;
pub use histograms::Histograms;
use page::Page;
pub use server::LOG_LINES_DROPPED;

pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4";

/// Every series but the histograms.
pub fn page<'a>(
    deployment: &'a Deployment,
    settings: &Settings,
    stats: &Stats,
    ledger: Option<&Recorder>,
    now: Duration,
) -> Page<'a> {
    let (page, device) = (Page::new(&deployment.model), &deployment.engine.device);
    server::write(&page, deployment, settings, stats, ledger);
    device::write(&page, device, stats);
    scheduler::write(&page, deployment, stats);
    requests::write(&page, stats);
    money::write_totals(&page, stats);
    money::write_rates(&page, &stats.recent.last_minute(now), &device.peaks().0);
    page
}

pub fn router_page(deployment: &Deployment, now: SchedulerStats) -> Page<'_> {
    let page = Page::new(&deployment.model);
    scheduler::write_for_routers(&page, deployment, now);
    page
}
