//! Totals over the requests that have ended, by tenant.

use super::page::{Family, Page};
use crate::outcome::Outcome;
use crate::stats::Stats;

pub fn write(page: &Page, stats: &Stats) {
    let requests = ended(page);
    let help = "Requests that ended, but for flex ones, which have no targets.";
    let with_targets = page.family("requests_with_targets_total", help);
    let help = "Answers that met both latency targets.";
    let on_target = page.family("requests_on_target_total", help);
    let help = "Tokens of answered requests. Cached tokens are not counted as prompt.";
    let tokens = page.family("tokens_total", help);
    let flops = page.family("flops_total", "FLOPs of requests that ended.");
    let waste = page.family("wasted_flops_total", "Wasted FLOPs of requests that ended.");
    let charge = page.family("charge_usd_total", "Charges by the price list.");
    let help = "An estimate of what cached tokens would have cost.";
    let saved = page.family("saved_cost_usd_total", help);

    for (tenant, totals) in &stats.tenants {
        let (tenant, sums) = (("tenant", &**tenant), &totals.sums);
        for (outcome, count) in Outcome::NAMES.into_iter().zip(totals.outcomes) {
            requests.set(&[("outcome", outcome), tenant], count);
        }
        for (outcome, count) in Outcome::NAMES.into_iter().zip(totals.with_targets) {
            with_targets.set(&[("outcome", outcome), tenant], count);
        }
        on_target.set(&[tenant], totals.on_target);
        let uncached = sums.prompt_tokens - sums.cached_tokens;
        tokens.set(&[("kind", "prompt"), tenant], uncached);
        tokens.set(&[("kind", "cached"), tenant], sums.cached_tokens);
        tokens.set(&[("kind", "output"), tenant], sums.completion_tokens);
        charge.set(&[tenant], sums.charge);
        saved.set(&[tenant], sums.saved_cost);
        if !stats.deployment.shape.is_known() {
            continue;
        }
        flops.set(&[("kind", "useful"), tenant], sums.useful_flops);
        flops.set(&[("kind", "wasted"), tenant], sums.wasted_flops());
        flops.set(&[("kind", "saved"), tenant], sums.saved_flops);
        waste.set(&[("cause", "padding"), tenant], sums.padding_flops);
        waste.set(&[("cause", "recomputed"), tenant], sums.recomputed_flops);
        waste.set(&[("cause", "rejected"), tenant], sums.rejected_flops);
        waste.set(&[("cause", "undelivered"), tenant], sums.undelivered_flops);
    }
}

/// Requests with no valid key belong to no tenant.
pub fn write_unauthorized(page: &Page, count: u64) {
    let no_tenant = [("outcome", Outcome::Invalid.name()), ("tenant", "")];
    ended(page).set(&no_tenant, (count > 0).then_some(count as f64));
}

fn ended<'a>(page: &'a Page) -> Family<'a> {
    page.family("requests_total", "Requests that ended.")
}
