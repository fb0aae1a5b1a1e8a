//! The dashboard's tables.

use brim_display::{Table, number, percent, scaled, usd};
use brim_ledger::Entry;
use brim_meter::{Basis, TokenKind};

use super::overview::Overview;
use crate::settings::Terms;
use crate::stats::{Stats, TenantTotals};

const RECEIPTS_SHOWN: usize = 6;

pub fn models(all: &Overview, price: &str) -> Table {
    let row = |stats: &Stats| {
        let (deployment, minute) = (&stats.deployment, stats.recent.last_minute(all.now));
        let mut requests = TenantTotals::default();
        stats
            .tenants
            .values()
            .for_each(|tenant| requests.add(tenant));
        let state = if stats.engine_is_up { "" } else { " (down)" };
        let cost = minute.usd_per_million(TokenKind::Output, Basis::AllIn);
        [
            deployment.model.clone(),
            format!("{}{state}", deployment.device),
            stats.scheduler.running.to_string(),
            stats.scheduler.waiting.to_string(),
            requests.sums.requests.to_string(),
            requests.attainment().map_or("no targets".into(), percent),
            usd(requests.sums.cost),
            cost.map_or("none".into(), usd),
        ]
    };
    let header = [
        "Model",
        "Runs on",
        "Running",
        "Waiting",
        "Requests",
        "On target",
        "Cost",
        "A million output tokens, all-in, last minute",
    ];
    Table::new(&format!("Models since start-up ({price})"), 2, &header).with(all.stats().map(row))
}

pub fn tenants(all: &Overview, price: &str) -> Table {
    let row = |(name, totals): (&std::sync::Arc<str>, TenantTotals)| {
        let sums = &totals.sums;
        let charge = (sums.charge > 0.0).then(|| usd(sums.charge));
        [
            name.to_string(),
            sums.requests.to_string(),
            totals.attainment().map_or("no targets".into(), percent),
            sums.prompt_tokens.to_string(),
            sums.cached_tokens.to_string(),
            sums.completion_tokens.to_string(),
            match sums.useful_flops == 0.0 && sums.completion_tokens > 0.0 {
                true => "not known".into(),
                false => scaled(sums.useful_flops, "FLOP"),
            },
            usd(sums.cost),
            charge.unwrap_or("none".into()),
        ]
    };
    let header = [
        "Tenant",
        "Requests",
        "On target",
        "Prompt",
        "Cached",
        "Output",
        "Useful",
        "Cost",
        "Charge",
    ];
    let seen = (all.tenants().into_iter()).filter(|(_, totals)| totals.sums.requests > 0.0);
    Table::new(&format!("Tenants since start-up ({price})"), 1, &header).with(seen.map(row))
}

/// Without ids, users or tags: the page needs no key.
pub fn receipts(all: &Overview, price: &str) -> Table {
    let row = |(entry, (stats, _)): (&Entry, &(Stats, Terms))| {
        let (labels, bill, receipt) = (&entry.labels, &entry.bill, &entry.bill.receipt);
        let energy_source = receipt.energy_source.name();
        [
            labels.tenant.to_string(),
            stats.deployment.model.clone(),
            labels.class.to_string(),
            entry.outcome.clone(),
            bill.tokens.prompt.to_string(),
            bill.tokens.output.to_string(),
            number(receipt.ttft_ms),
            number(receipt.tpot_ms),
            format!("{} ({energy_source})", number(receipt.joules)),
            usd(bill.cost),
            usd(receipt.serial_cost),
        ]
    };
    let header = [
        "Tenant",
        "Model",
        "Class",
        "Outcome",
        "Prompt",
        "Output",
        "TTFT ms",
        "TPOT ms",
        "Joules",
        "Cost",
        "Alone (estimate)",
    ];
    Table::new(&format!("Recent receipts ({price})"), 4, &header)
        .with(all.latest().into_iter().take(RECEIPTS_SHOWN).map(row))
}
