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

use brim_meter::ratio;

use crate::accounting::Accounting;
pub use histograms::Histograms;
use page::Scrape;
pub use server::LOG_LINES_DROPPED;

pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4";

pub fn page(accounting: &Accounting) -> String {
    let (all, now) = (accounting.books(), accounting.now());
    let seconds = all.iter().map(|books| {
        let stats = &books.catch_up().stats;
        (
            stats.deployment.place.clone(),
            stats.recent.last_minute(now).seconds(),
        )
    });
    let (seconds, scrape, mut histograms) = (Vec::from_iter(seconds), Scrape::new(), String::new());
    for (index, (books, (place, own))) in all.iter().zip(&seconds).enumerate() {
        let stats = &books.catch_up().stats;
        let page = scrape.page(&stats.deployment);
        if index == 0 {
            server::write_shared(&page, accounting);
        }
        server::write(&page, &books.terms(), stats);
        device::write(&page, stats);
        scheduler::write(&page, stats);
        scheduler::write_for_routers(&page, index, stats);
        requests::write(&page, stats);
        money::write_totals(&page, stats);
        let of_device = seconds.iter().filter(|(other, _)| other == place);
        let share = ratio(*own, of_device.map(|(_, seconds)| seconds).sum()).unwrap_or(1.0);
        money::write_rates(
            &page,
            &stats.deployment,
            &stats.recent.last_minute(now),
            share,
        );
        histograms += &books.histograms.render();
    }
    scrape.render(&histograms)
}

pub fn router_page(accounting: &Accounting) -> String {
    let scrape = Scrape::new();
    for (index, books) in accounting.books().iter().enumerate() {
        let stats = &books.catch_up().stats;
        scheduler::write_for_routers(&scrape.page(&stats.deployment), index, stats);
    }
    scrape.render("")
}
