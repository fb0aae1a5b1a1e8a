//! A report for people to read.

use anyhow::Result;
use brim_display::{Page, Table, number, percent, scaled, usd};
use brim_meter::{Basis, Diagnosis, JOULES_A_KWH, TimeSource, TokenKind, Totals, ratio};

use super::{Kind, Line, Report};
use crate::sums::Sums;

/// A longer table is for a spreadsheet.
const MOST_LINES: usize = 2000;

impl Report {
    pub fn text(&self) -> Result<String> {
        let (period, totals, requests) = (&self.question.period, &self.totals, &self.requests);
        let time = |minute| {
            anyhow::Ok(
                period
                    .zoned(minute)?
                    .strftime("%Y-%m-%d %H:%M %Z")
                    .to_string(),
            )
        };
        let or_unknown = |value: Option<String>| value.unwrap_or("not known".into());
        let waste = [
            ("padding", requests.padding_flops),
            ("recomputed", requests.recomputed_flops),
            ("rejected", requests.rejected_flops),
            ("undelivered", requests.undelivered_flops),
        ];
        let figures = [
            (
                "Gain from batching (estimate)",
                or_unknown(totals.batching_gain().map(|gain| format!("{gain:.2}×"))),
            ),
            (
                "Busy; capacity used (estimate)",
                format!(
                    "{}; {}",
                    percent(totals.busy_share()),
                    percent(totals.capacity_used())
                ),
            ),
            (
                "A useful PFLOP, all-in",
                or_unknown(totals.usd_per_useful_pflop().map(usd)),
            ),
            (
                "Useful FLOPs for each kWh",
                or_unknown(
                    totals
                        .useful_flops_per_kwh()
                        .map(|flops| scaled(flops, "FLOP")),
                ),
            ),
            (
                "Energy",
                format!("{} kWh", number(totals.joules() / JOULES_A_KWH)),
            ),
            (
                "Wasted",
                waste
                    .map(|(cause, flops)| format!("{} {cause}", scaled(flops, "FLOP")))
                    .join(", "),
            ),
            (
                "Saved by the prefix cache",
                format!(
                    "{}, about {}",
                    scaled(requests.saved_flops, "FLOP"),
                    usd(requests.saved_cost)
                ),
            ),
            (
                "Break-even rates, a million tokens",
                or_unknown(self.break_even_rates().map(|[prompt, output]| {
                    format!(
                        "{} uncached prompt, $0 cached, {} output",
                        usd(prompt),
                        usd(output)
                    )
                })),
            ),
        ];
        let diagnosis = Diagnosis::of(totals);
        let mut tables = vec![self.table(), costs_table(totals)];
        tables.push(
            Table::new("", 2, &["Figure", "Value"])
                .with(figures.map(|(name, value)| [name.into(), value])),
        );
        tables.extend(waterfall_tables(&diagnosis));
        let repriced = if self.question.prices.is_some() || self.question.rates.is_some() {
            ", repriced"
        } else {
            ""
        };
        let split = match totals.time_source() {
            TimeSource::Measured => "",
            TimeSource::Estimated => "; estimated split of time",
        };
        let hidden = self.lines.len().saturating_sub(MOST_LINES);
        let page = Page {
            setting: vec![format!(
                "{} to {}, {} of it recorded; {} price{repriced}; {} energy{split}",
                time(self.minutes.start)?,
                time(self.minutes.end)?,
                percent(self.coverage),
                self.price_source.name(),
                self.energy_source
            )],
            tables,
            footer: verdict(&diagnosis),
            warnings: (hidden > 0)
                .then(|| {
                    format!("{hidden} lines are in the total but not shown; --format csv has all")
                })
                .into_iter()
                .chain(self.warnings())
                .collect(),
            ..Page::default()
        };
        Ok(page.text())
    }

    fn table(&self) -> Table {
        let by = &self.question.by;
        let names: Vec<_> = by.iter().map(|dimension| dimension.name()).collect();
        let mut header = vec!["Line"];
        header.extend(names.iter().map(String::as_str));
        header.extend([
            "Requests",
            "On target",
            "Prompt",
            "Of it, cached",
            "Output",
            "Seconds",
            "Cost",
        ]);
        header.extend(self.question.spread.then_some("With overhead"));
        header.extend(self.has_charges().then_some("Charge"));

        let row = |name: &str, values: Vec<String>, sums: &Sums, with_targets, overhead: f64| {
            let if_any = |cell: String| {
                if sums.requests > 0.0 {
                    cell
                } else {
                    String::new()
                }
            };
            let mut row = vec![name.replace('_', " ")];
            row.extend(values);
            row.extend(
                [
                    sums.requests.to_string(),
                    ratio(sums.targets_met, with_targets)
                        .map(percent)
                        .unwrap_or_default(),
                ]
                .map(if_any),
            );
            row.extend(
                [
                    sums.prompt_tokens,
                    sums.cached_tokens,
                    sums.completion_tokens,
                ]
                .map(|count| if_any(count.to_string())),
            );
            row.extend([number(sums.device_seconds), usd(sums.cost)]);
            row.extend(self.question.spread.then(|| usd(sums.cost + overhead)));
            row.extend(self.has_charges().then(|| if_any(usd(sums.charge))));
            row
        };
        let (mut total, mut overhead) = (Sums::default(), 0.0);
        for line in &self.lines {
            total += line.sums;
            overhead += line.overhead;
        }
        let shown = self.lines.iter().take(MOST_LINES).map(
            |Line {
                 kind,
                 values,
                 sums,
                 with_targets,
                 overhead,
                 ..
             }| {
                let word = |value: &std::sync::Arc<str>| {
                    if value.is_empty() && *kind == Kind::Requests {
                        "(none)".into()
                    } else {
                        value.to_string()
                    }
                };
                row(
                    kind.name(),
                    values.iter().map(word).collect(),
                    sums,
                    *with_targets,
                    *overhead,
                )
            },
        );
        Table::new("", 1 + by.len(), &header).with(shown.chain([row(
            "total",
            vec![String::new(); by.len()],
            &total,
            self.requests_with_targets(),
            overhead,
        )]))
    }
}

pub fn costs_table(totals: &Totals) -> Table {
    let row = |basis: Basis| {
        let [prompt, output] = TokenKind::ALL.map(|kind| {
            totals
                .usd_per_million(kind, basis)
                .map_or("none".into(), usd)
        });
        [basis.in_words().into(), prompt, output]
    };
    Table::new("", 1, &["A million tokens", "Uncached prompt", "Output"]).with(Basis::ALL.map(row))
}

pub fn waterfall_tables(diagnosis: &Diagnosis) -> Vec<Table> {
    let parts = diagnosis
        .waterfall
        .iter()
        .map(|part| [part.in_words.into(), usd(part.usd), percent(part.share)]);
    let remedies = diagnosis
        .remedies
        .iter()
        .map(|r| [r.loss.into(), r.remedy.into(), usd(r.usd), percent(r.share)]);
    let tables = [
        Table::new("", 1, &["Where the money went (estimate)", "Cost", "Share"]).with(parts),
        Table::new(
            "",
            2,
            &["Lost to", "Remedy", "Wins back (estimate)", "Share"],
        )
        .with(remedies),
    ];
    tables
        .into_iter()
        .filter(|table| table.rows.len() > 1)
        .collect()
}

/// The diagnosis in a sentence.
pub fn verdict(diagnosis: &Diagnosis) -> String {
    match diagnosis.remedies.first() {
        Some(first) => format!(
            "An estimated {}, {} of the bill, is lost to {}: {}.",
            usd(first.usd),
            percent(first.share),
            first.loss,
            first.remedy
        ),
        None => "No loss that can be won back is over 5% of the bill.".into(),
    }
}
