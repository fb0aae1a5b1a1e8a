//! The page at `/`: the last minute's figures, and the last five minutes' history.

mod overview;
mod tables;

use std::time::Duration;

use anyhow::Result;
use brim_display::{Bar, Bars, Chart, Drawing, Page, number, percent, roofline, usd};
use brim_meter::{
    Basis, Diagnosis, MINUTE, Receipt, Targets, TimeSource, TokenKind, Totals, percentile, ratio,
};
use brim_step::{Ceilings, Counter};

use crate::accounting::Accounting;
use crate::stats::has_targets;
use overview::Overview;

/// Each point of a history stands for this long.
const SPAN: Duration = Duration::from_secs(3);
const FOOTER: &str = "TTFT is the time to the first token, and TPOT the mean time between tokens. Capacity used is the time that \
    the same work would take in full batches, over wall time. MFU and MBU are useful arithmetic and memory traffic as \
    shares of the device's peaks. For a longer period, run brim report.";

/// The page as HTML. `shows_receipts` must be false wherever one tenant could see another's.
pub fn dashboard(accounting: &Accounting, shows_receipts: bool) -> Result<String> {
    let all = Overview::of(accounting);
    let minute = all.spans(MINUTE).first().copied().unwrap_or_default();
    let peaks = all.of_only_device(|stats| stats.deployment.peaks);
    let peaks = peaks.filter(|_| minute.has_flops());
    let diagnosis = Diagnosis::of(&minute);
    let price = format!("{} price", all.price_source().name());
    let costs = |kind: TokenKind| {
        let bar = |basis: Basis| {
            let (cost, colour) = (minute.usd_per_million(kind, basis), basis == Basis::AllIn);
            Bar::new(basis.in_words(), cost, usd, colour.into())
        };
        let title = format!("A million {} tokens ({price})", kind.name());
        Bars::new(title, 0.0, Basis::ALL.map(bar))
    };
    let parts = diagnosis.waterfall.iter().map(|part| {
        let colour = if part.part == "useful_flops" { 2 } else { 1 };
        Bar::new(part.in_words, Some(part.share), percent, colour)
    });
    let failing = "The ledger can't be written. Receipts are kept in memory until it can; see the server's log.";
    let mut page = Page {
        title: format!("brim: {}", all.list(|(stats, _)| &stats.deployment.model)),
        verdict: if minute.steps > 0.0 {
            brim_ledger::verdict(&diagnosis)
        } else {
            "No request has run in the last minute.".into()
        },
        setting: vec![format!(
            "The last minute on {}, at {} an hour ({price}), with the {} policy. Now {} running and {} waiting.",
            all.list(|(stats, _)| &stats.deployment.device),
            usd(3600.0 * minute.per_second(minute.usd()) * all.devices() as f64),
            all.list(|(_, terms)| terms.policy),
            all.stats()
                .map(|stats| stats.scheduler.running)
                .sum::<usize>(),
            all.stats()
                .map(|stats| stats.scheduler.waiting)
                .sum::<usize>()
        )],
        warnings: Vec::from_iter(accounting.ledger_is_failing().then(|| failing.into())),
        panels: vec![
            costs(TokenKind::Output),
            costs(TokenKind::Prompt),
            utilisation(&all, &minute, peaks.map(|(peaks, _)| peaks)),
            Bars::waterfall("Where the money goes (estimate)", parts),
            limits(&all, &minute),
            latency(&all),
        ],
        charts: charts(&all, &minute, peaks)?,
        tables: ((all.models.len() > 1)
            .then(|| tables::models(&all, &price))
            .into_iter())
        .chain([tables::tenants(&all, &price)])
        .chain(shows_receipts.then(|| tables::receipts(&all, &price)))
        .collect(),
        footer: FOOTER.into(),
        is_live: true,
        ..Page::default()
    };
    for (sentence, is_fallback) in all
        .stats()
        .filter_map(|stats| stats.deployment.runs_on.clone())
    {
        let lines = if is_fallback {
            &mut page.warnings
        } else {
            &mut page.setting
        };
        if !lines.contains(&sentence) {
            lines.push(sentence);
        }
    }
    if minute.time_source() == TimeSource::Estimated {
        let note = "Behind an upstream, each request's share of the time is an estimate.";
        page.setting.push(note.into());
    }
    page.html()
}

fn utilisation(all: &Overview, minute: &Totals, peaks: Option<Ceilings>) -> Bars {
    let occupancy = all.of_only_device(|stats| stats.counters[Counter::SmOccupancy as usize]);
    let capacity_used = ("Capacity used (estimate)", minute.capacity_used());
    let of_peaks = peaks.map(|peaks| [("MFU", minute.mfu(&peaks)), ("MBU", minute.mbu(&peaks))]);
    let shares = ([("Busy", minute.busy_share()), capacity_used].into_iter())
        .chain(occupancy.map(|reading| ("SM occupancy, now", reading.value)))
        .chain(of_peaks.into_iter().flatten());
    let bars = shares.map(|(name, share)| Bar::new(name, Some(share), percent, 0));
    Bars::new("Busy is not full", 1.0, bars)
}

fn limits(all: &Overview, minute: &Totals) -> Bars {
    let names = all
        .stats()
        .map(|stats| &stats.deployment.step_limits)
        .max_by_key(|names| names.len());
    let bars = names
        .into_iter()
        .flatten()
        .enumerate()
        .map(|(index, &(_, name))| {
            let limits = all.stats().filter_map(|stats| stats.limits.get(index));
            let steps = limits.map(|(_, steps)| steps.last_minute(all.now)).sum();
            Bar::new(name, ratio(steps, minute.steps), percent, 4)
        });
    let mean = number(minute.mean_batch().unwrap_or(0.0));
    let title = format!("What limits the batch (mean size {mean})");
    Bars::new(title, 1.0, bars)
}

/// Each request is held against its own model's targets.
fn latency(all: &Overview) -> Bars {
    let since = jiff::Timestamp::now().as_millisecond() - MINUTE.as_millis() as i64;
    let mut judged = all.latest();
    judged.retain(|(entry, _)| entry.ended_ms > since && has_targets(entry));
    let bars = |name: &str,
                target: fn(Targets) -> Duration,
                fewest_tokens: usize,
                time: fn(&Receipt) -> f64| {
        let ms = |targets| 1e3 * target(targets).as_secs_f64();
        let mut shares: Vec<_> = (judged.iter())
            .filter(|(entry, _)| {
                entry.bill.tokens.output + usize::from(entry.bill.is_pooled) >= fewest_tokens
            })
            .map(|(entry, (_, terms))| time(&entry.bill.receipt) / ms(terms.targets))
            .collect();
        shares.sort_by(f64::total_cmp);
        let mut targets = all.models.iter().map(|(_, terms)| ms(terms.targets));
        let common = targets
            .next()
            .filter(|&first| targets.all(|other| other == first));
        [50, 90, 99].map(|rank| {
            let share = percentile(&shares, rank);
            let show = |share: f64| match common {
                Some(target) => format!("{} of {} ms", number(share * target), number(target)),
                None => format!("{} of its target", percent(share)),
            };
            let colour = if share > Some(1.0) { 1 } else { 2 };
            Bar::new(format!("{name} p{rank}"), share, show, colour)
        })
    };
    let met = judged
        .iter()
        .filter(|(entry, _)| entry.bill.receipt.targets_met);
    let met = ratio(met.count() as f64, judged.len() as f64);
    let bars = (bars("TTFT", |t| t.ttft, 1, |r| r.ttft_ms).into_iter())
        .chain(bars("TPOT", |t| t.tpot, 2, |r| r.tpot_ms))
        .chain([Bar::new("Requests that met both", met, percent, 0)]);
    Bars::new("Latency against targets, flex apart", 1.0, bars)
}

fn charts(
    all: &Overview,
    minute: &Totals,
    peaks: Option<(Ceilings, &str)>,
) -> Result<Vec<Drawing>> {
    let spans = all.spans(SPAN);
    let history = |title: String, y_label, value: &dyn Fn(&Totals) -> f64| {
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
    let both = [m.flops, m.bytes, m.busy_seconds];
    let prefill = [m.prefill_flops, m.prefill_bytes, m.prefill_seconds];
    let decode = std::array::from_fn(|index| both[index] - prefill[index]);
    let dots = [dot("decode", decode), dot("prefill", prefill)];
    let power = format!("Power ({})", minute.energy_source().name());
    let on_roofline = |(peaks, source): (Ceilings, &str)| {
        anyhow::Ok(Drawing {
            title: format!("Steps on the roofline (peaks from the {source})"),
            svg: roofline(peaks.flops_per_second, peaks.bytes_per_second, &dots)?,
        })
    };
    let charts = [
        history("Batch size".into(), "requests in a step", &|span| {
            span.mean_batch().unwrap_or(0.0)
        })?,
        peaks.map(on_roofline).transpose()?,
        history(power, "watts", &|span| {
            span.per_second(span.joules()) * all.devices() as f64
        })?,
    ];
    Ok(charts.into_iter().flatten().collect())
}
