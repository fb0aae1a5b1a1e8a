//! The page at `/`: the last minute's figures, and the last five minutes' history.

use std::time::Duration;

use anyhow::Result;
use brim_display::{
    Bar, Bars, Chart, Drawing, Page, Table, number, percent, roofline, scaled, usd,
};
use brim_ledger::Entry;
use brim_meter::{
    Basis, Diagnosis, MINUTE, Receipt, Targets, TokenKind, Totals, percentile, ratio,
};
use brim_step::{Ceilings, Counter};

use crate::accounting::Accounting;
use crate::settings::Deployment;
use crate::stats::{Stats, TenantTotals, has_targets};

/// Each point of a history stands for this long.
const SPAN: Duration = Duration::from_secs(3);
const RECEIPTS_SHOWN: usize = 6;
const FOOTER: &str = "TTFT is the time to the first token, and TPOT the mean time between tokens. Capacity used is the time that \
    the same work would take in full batches, over wall time. MFU and MBU are useful arithmetic and memory traffic as \
    shares of the device's peaks. For a longer period, run brim report.";

/// The page as HTML. `shows_receipts` must be false wherever one tenant could see another's.
pub fn dashboard(accounting: &Accounting, shows_receipts: bool) -> Result<String> {
    let (stats, now) = (accounting.snapshot(), accounting.now());
    let (deployment, settings) = (&accounting.deployment, accounting.settings());
    let device = &deployment.engine.device;
    let (minute, (peaks, peaks_source)) = (stats.recent.last_minute(now), device.peaks());
    let diagnosis = Diagnosis::of(&minute);
    let price = format!("{} price", stats.prices.source.name());
    let costs = |kind: TokenKind| {
        let bar = |basis: Basis| {
            let (cost, colour) = (minute.usd_per_million(kind, basis), basis == Basis::AllIn);
            Bar::new(basis.in_words(), cost, usd, colour.into())
        };
        let title = format!("A million {} tokens ({price})", kind.name());
        Bars::new(title, 0.0, Basis::ALL.map(bar))
    };
    let parts = diagnosis.waterfall.map(|part| {
        let colour = if part.part == "useful_flops" { 2 } else { 1 };
        Bar::new(part.in_words, Some(part.share), percent, colour)
    });
    let failing = "The ledger can't be written. Receipts are kept in memory until it can; see the server's log.";
    let kernels = format!("The {}.", device.kernels_in_words());
    let mut page = Page {
        title: format!("brim: {}", deployment.model),
        verdict: if minute.steps > 0.0 {
            brim_ledger::verdict(&diagnosis)
        } else {
            "No request has run in the last minute.".into()
        },
        setting: vec![format!(
            "The last minute on {}, at {} an hour ({price}), with the {} policy. Now {} running and {} waiting.",
            device.name,
            usd(3600.0 * minute.per_second(minute.usd())),
            settings.policy,
            stats.scheduler.running,
            stats.scheduler.waiting
        )],
        warnings: Vec::from_iter(accounting.ledger_is_failing().then(|| failing.into())),
        panels: vec![
            costs(TokenKind::Output),
            costs(TokenKind::Prompt),
            utilisation(&stats, &minute, &peaks),
            Bars::waterfall("Where the money goes (estimate)", parts),
            limits(deployment, &stats, now, &minute),
            latency(&stats, settings.targets),
        ],
        charts: charts(&stats, now, &minute, (peaks, peaks_source))?,
        tables: [tenants(&stats, &price)]
            .into_iter()
            .chain(shows_receipts.then(|| receipts(&stats, &price)))
            .collect(),
        footer: FOOTER.into(),
        is_live: true,
        ..Page::default()
    };
    match device.execution.is_fallback {
        true => page.warnings.push(kernels),
        false => page.setting.push(kernels),
    }
    page.html()
}

fn utilisation(stats: &Stats, minute: &Totals, peaks: &Ceilings) -> Bars {
    let occupancy = stats.counters[Counter::SmOccupancy as usize]
        .map(|reading| ("SM occupancy, now", reading.value));
    let capacity_used = ("Capacity used (estimate)", minute.capacity_used());
    let shares = ([("Busy", minute.busy_share()), capacity_used].into_iter())
        .chain(occupancy)
        .chain([("MFU", minute.mfu(peaks)), ("MBU", minute.mbu(peaks))]);
    let bars = shares.map(|(name, share)| Bar::new(name, Some(share), percent, 0));
    Bars::new("Busy is not full", 1.0, bars)
}

fn limits(deployment: &Deployment, stats: &Stats, now: Duration, minute: &Totals) -> Bars {
    let limits = deployment.step_limits.iter().zip(&stats.limits);
    let bars = limits.map(|(&(_, name), (_, steps))| {
        let share = ratio(steps.last_minute(now), minute.steps);
        Bar::new(name, share, percent, 4)
    });
    let mean = number(minute.mean_batch().unwrap_or(0.0));
    let title = format!("What limits the batch (mean size {mean})");
    Bars::new(title, 1.0, bars)
}

fn latency(stats: &Stats, targets: Targets) -> Bars {
    let since = jiff::Timestamp::now().as_millisecond() - MINUTE.as_millis() as i64;
    let judged = || {
        (stats
            .latest
            .iter()
            .take_while(|entry| entry.ended_ms > since))
        .filter(|entry| has_targets(entry))
        .map(|entry| &entry.bill)
    };
    let bars = |name: &str, target: Duration, fewest_tokens: usize, time: fn(&Receipt) -> f64| {
        let mut times: Vec<_> = judged()
            .filter(|bill| bill.tokens.output >= fewest_tokens)
            .map(|bill| time(&bill.receipt))
            .collect();
        times.sort_by(f64::total_cmp);
        let target = 1e3 * target.as_secs_f64();
        [50, 90, 99].map(|rank| {
            let share = percentile(&times, rank).map(|ms| ms / target);
            let show = |share: f64| format!("{} of {} ms", number(share * target), number(target));
            let colour = if share > Some(1.0) { 1 } else { 2 };
            Bar::new(format!("{name} p{rank}"), share, show, colour)
        })
    };
    let met = judged().filter(|bill| bill.receipt.targets_met).count();
    let met = ratio(met as f64, judged().count() as f64);
    let bars = (bars("TTFT", targets.ttft, 1, |r| r.ttft_ms).into_iter())
        .chain(bars("TPOT", targets.tpot, 2, |r| r.tpot_ms))
        .chain([Bar::new("Requests that met both", met, percent, 0)]);
    Bars::new("Latency against targets, flex apart", 1.0, bars)
}

fn charts(
    stats: &Stats,
    now: Duration,
    minute: &Totals,
    (peaks, source): (Ceilings, &str),
) -> Result<Vec<Drawing>> {
    let spans: Vec<_> = stats.recent.spans(now, SPAN).collect();
    let history = |title: String, y_label, value: fn(&Totals) -> f64| {
        let line = (spans.iter().enumerate())
            .filter(|(_, span)| span.seconds() > 0.0)
            .map(|(index, span)| (-(index as f64) * SPAN.as_secs_f64(), value(span)))
            .collect();
        let chart = Chart {
            x_label: "seconds from now",
            y_label,
            lines: vec![line],
            target: None,
            dots: false,
        };
        anyhow::Ok(chart.svg()?.map(|svg| Drawing { title, svg }))
    };
    let dot = |name, [flops, bytes, seconds]: [f64; 3]| {
        let intensity = if bytes >= 1.0 { flops / bytes } else { 0.0 };
        (name, intensity, flops / seconds)
    };
    let m = minute;
    let all = [m.flops, m.bytes, m.busy_seconds];
    let prefill = [m.prefill_flops, m.prefill_bytes, m.prefill_seconds];
    let decode = std::array::from_fn(|index| all[index] - prefill[index]);
    let dots = [dot("decode", decode), dot("prefill", prefill)];
    let power = format!("Power ({})", minute.energy_source().name());
    let charts = [
        history("Batch size".into(), "requests in a step", |span| {
            span.mean_batch().unwrap_or(0.0)
        })?,
        Some(Drawing {
            title: format!("Steps on the roofline (peaks from the {source})"),
            svg: roofline(peaks.flops_per_second, peaks.bytes_per_second, &dots)?,
        }),
        history(power, "watts", |span| span.per_second(span.joules()))?,
    ];
    Ok(charts.into_iter().flatten().collect())
}

fn tenants(stats: &Stats, price: &str) -> Table {
    let row = |(name, totals): (&std::sync::Arc<str>, &TenantTotals)| {
        let sums = &totals.sums;
        let on_target = ratio(totals.on_target, totals.with_targets.iter().sum());
        let charge = (sums.charge > 0.0).then(|| usd(sums.charge));
        [
            name.to_string(),
            sums.requests.to_string(),
            on_target.map_or("no targets".into(), percent),
            sums.prompt_tokens.to_string(),
            sums.cached_tokens.to_string(),
            sums.completion_tokens.to_string(),
            scaled(sums.useful_flops, "FLOP"),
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
    let seen = (stats.tenants.iter()).filter(|(_, totals)| totals.sums.requests > 0.0);
    Table::new(&format!("Tenants since start-up ({price})"), 1, &header).with(seen.map(row))
}

/// Without ids, users or tags: the page needs no key.
fn receipts(stats: &Stats, price: &str) -> Table {
    let row = |entry: &Entry| {
        let (labels, bill, receipt) = (&entry.labels, &entry.bill, &entry.bill.receipt);
        let energy_source = receipt.energy_source.name();
        [
            labels.tenant.to_string(),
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
    Table::new(&format!("Recent receipts ({price})"), 3, &header)
        .with(stats.latest.iter().take(RECEIPTS_SHOWN).map(row))
}
