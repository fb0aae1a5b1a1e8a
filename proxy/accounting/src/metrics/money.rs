//! Time, energy and money: running totals, and the last minute's rates.

use std::sync::Arc;

use brim_meter::{Basis, Diagnosis, State, TimeSource, TokenKind, Totals};

use super::page::Page;
use crate::quota::Budget;
use crate::settings::Deployment;
use crate::stats::Stats;

pub fn write_totals(page: &Page, stats: &Stats) {
    let (mut ever, uptime) = (
        stats.ever,
        (stats.booked_at - stats.opened_at).as_secs_f64(),
    );
    let help = "Wall time when device time was last booked.";
    page.set("uptime_seconds", help, uptime);
    let help = "Time in each state, each timed on its own.";
    let seconds = page.family("device_seconds_total", help);
    let help = "Energy; modelled unless brim_energy_measured is 1.";
    let joules = page.family("energy_joules_total", help);
    let help = "Dollars, at the price that brim_info names.";
    let usd = page.family("cost_usd_total", help);
    let can_be_bypassed = stats.deployment.time_source == TimeSource::Estimated;
    for state in State::ALL
        .into_iter()
        .filter(|&state| state != State::Bypassed || can_be_bypassed)
    {
        let name = state.name();
        let [in_seconds, in_joules, in_usd] = ever.in_state(state);
        seconds.set(&[("state", name)], *in_seconds);
        joules.set(&[("state", name)], *in_joules);
        if state != State::Busy {
            usd.set(&[("state", name), ("tenant", "")], *in_usd);
        }
    }
    for (tenant, totals) in &stats.tenants {
        usd.set(&[("state", "busy"), ("tenant", tenant)], totals.busy_usd);
    }
    let help = "The energy counter's joules less those booked.";
    page.set("energy_correction_joules", help, ever.correction_joules);
    let help = "What those joules cost.";
    page.set("energy_correction_usd", help, ever.correction_usd);
}

pub fn write_budgets(page: &Page, budgets: &[(Arc<str>, Budget)]) {
    let most = page.family(
        "budget_usd",
        "What a tenant may spend in a UTC day or month.",
    );
    let remaining = page.family("budget_remaining_usd", "What is left of that.");
    for (tenant, budget) in budgets {
        let labels = [("period", budget.period), ("tenant", tenant)];
        most.set(&labels, budget.most);
        remaining.set(&labels, budget.remaining());
    }
}

/// `share` is the part of its device's time that these books hold. With it, the ratios of the device's
/// models add up to the device's.
pub fn write_rates(page: &Page, deployment: &Deployment, minute: &Totals, share: f64) {
    let peaks = deployment.peaks.filter(|_| deployment.shape.is_known());
    let help = "An estimate of the time that the last minute's work would take in full batches, over wall time.";
    page.set("capacity_used_ratio", help, share * minute.capacity_used());
    let help = "Useful FLOP/s over the peak, in the last minute.";
    page.set(
        "mfu_ratio",
        help,
        peaks.map(|(peaks, _)| share * minute.mfu(&peaks)),
    );
    let help = "Bytes that had to move over peak bandwidth, in the last minute.";
    page.set(
        "mbu_ratio",
        help,
        peaks.map(|(peaks, _)| share * minute.mbu(&peaks)),
    );
    let usd = minute.usd_per_useful_pflop();
    let help = "All-in, over the last minute.";
    page.set("cost_usd_per_useful_pflop", help, usd);
    let help = "Over the last minute; modelled unless brim_energy_measured is 1.";
    page.set("useful_flops_per_kwh", help, minute.useful_flops_per_kwh());

    let help = "An estimate of where the last minute's money went.";
    let waterfall = page.family("waterfall_ratio", help);
    for part in Diagnosis::of(minute).waterfall {
        waterfall.set(&[("part", part.part)], part.share);
    }
    let help = "Over the last minute. The full_batch and serial bases are estimates.";
    let per_million = page.family("cost_usd_per_million_tokens", help);
    for kind in TokenKind::ALL {
        for basis in Basis::ALL {
            let labels = [("basis", basis.name()), ("kind", kind.name())];
            per_million.set(&labels, minute.usd_per_million(kind, basis));
        }
    }
}
