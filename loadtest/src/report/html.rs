//! One page that needs no network and runs no script.

use std::time::Duration;

use anyhow::Result;
use brim_display::{Bar, Bars, Chart, Page, WHOLE_BILL, number, percent, usd};
use brim_meter::percentile;

use super::{Column, GOOD_ATTAINMENT, Report};
use crate::run::Record;
use crate::summary::{Summary, ms, sorted_ms};

const TERMS: &str = "TTFT is the time to the first token, counted from when a request was due. TPOT is the mean time between \
    tokens. Attainment is the share of requests that met both their targets; a failed request is a miss. Goodput is the \
    highest rate with 90% attainment. The whole bill is the device's price for the run, prompts and idle time \
    included. MFU is useful arithmetic as a share of the device's peak.";

impl Report {
    pub fn html(&self) -> Result<String> {
        let mut page = Page {
            verdict: (self.headline().or_else(|| self.verdict()))
                .unwrap_or("No request finished.".into()),
            panels: self.bars(),
            footer: format!(
                "{TERMS} Measured by brim {} on {}.",
                env!("CARGO_PKG_VERSION"),
                jiff::Zoned::now().strftime("%Y-%m-%d %H:%M %Z")
            ),
            ..self.page()
        };
        // The summary comes first on a page, and last in a terminal.
        page.tables.reverse();
        for (title, chart) in self.charts() {
            if let Some(mut drawing) = chart.draw(title)? {
                drawing.legend = self
                    .columns
                    .iter()
                    .map(|column| column.name.clone())
                    .collect();
                page.charts.push(drawing);
            }
        }
        page.html()
    }

    /// The result in a sentence, for whoever pays.
    fn verdict(&self) -> Option<String> {
        let gain = |column: &Column| self.gain(column).unwrap_or(0.0);
        let speed = |column: &Column| self.speed(column).unwrap_or(0.0);
        let (best, first) = (
            self.columns
                .iter()
                .max_by(|a, b| speed(a).total_cmp(&speed(b)))?,
            self.columns.first()?,
        );
        let result = best.result();
        let speed = match best.goodput().filter(|_| self.swept) {
            Some(goodput) => format!("{} requests a second within the targets", number(goodput)),
            None => format!(
                "{} output tokens a second",
                number(result.output_tokens_per_second)
            ),
        };
        let over = (best.name != first.name && gain(best) > 0.0)
            .then(|| format!(", {:.2}× as many as {}", gain(best), first.name));
        let cost = (result
            .usd_per_million_output_tokens
            .zip(result.price_source.as_ref()))
        .map(|(usd, source)| {
            format!(
                ", with a whole bill of ${} per million output tokens ({source} price)",
                number(usd)
            )
        });
        let (name, over, cost) = (
            &best.name,
            over.unwrap_or_default(),
            cost.unwrap_or_default(),
        );
        let carried = format!("carried {speed}{over}{cost}");
        Some(
            match result.attainment.map(|share| (share, percent(share))) {
                Some((..GOOD_ATTAINMENT, met)) => {
                    format!(
                        "Only {met} of the requests to {name} met the latency targets. It {carried}."
                    )
                }
                Some((_, met)) => {
                    format!("{name} {carried}. {met} of its requests met the latency targets.")
                }
                None if result.failed < result.requests => format!("{name} {carried}."),
                None => return None,
            },
        )
    }

    fn bars(&self) -> Vec<Bars> {
        let panel = |title: &str,
                     value: &dyn Fn(&Column) -> Option<f64>,
                     show: fn(f64) -> String,
                     full: f64| {
            let bars = self
                .columns
                .iter()
                .enumerate()
                .map(|(line, column)| Bar::new(&column.name, value(column), show, line));
            self.columns
                .iter()
                .find_map(value)
                .map(|_| Bars::new(title, full, bars))
        };
        let cost = format!("{WHOLE_BILL} ({})", self.price_note());
        let panels = [
            panel(
                "Output tokens a second",
                &|c| Some(c.result().output_tokens_per_second),
                number,
                0.0,
            ),
            panel(
                &cost,
                &|c| c.result().usd_per_million_output_tokens,
                usd,
                0.0,
            ),
            match self.swept {
                true => panel("Goodput, requests a second", &Column::goodput, number, 0.0),
                false => panel(
                    "Requests that met the targets",
                    &|c| c.result().attainment,
                    percent,
                    1.0,
                ),
            },
        ];
        panels.into_iter().flatten().collect()
    }

    fn charts(&self) -> Vec<(String, Chart)> {
        let groups = self.workload.groups();
        let targets = Some(groups[0].targets)
            .filter(|first| groups.iter().all(|group| group.targets == *first));
        let (ttft, tpot) = (targets.map(|t| ms(t.ttft)), targets.map(|t| ms(t.tpot)));

        let by_rate = |(x_label, y_label), target, point: fn(&Summary) -> Option<(f64, f64)>| {
            let line = |column: &Column| {
                column
                    .points()
                    .iter()
                    .filter_map(|p| point(&p.median().summary))
                    .collect()
            };
            Chart {
                x_label,
                y_label,
                target,
                dots: true,
                lines: self.columns.iter().map(line).collect(),
            }
        };
        let by_percentile = |target, time: fn(&Record) -> Option<Duration>| {
            let line = |column: &Column| {
                let times = sorted_ms(&column.headline().median().records, time);
                (0..=100)
                    .filter_map(|percent| Some((percent as f64, percentile(&times, percent)?)))
                    .collect()
            };
            Chart {
                x_label: "percentile of requests",
                y_label: "ms",
                target,
                dots: false,
                lines: self.columns.iter().map(line).collect(),
            }
        };

        let (offered, carried) = ("requests a second offered", "output tokens a second");
        let mut charts = Vec::new();
        if self.swept {
            charts.extend([
                (
                    "Time to first token against throughput".into(),
                    by_rate((carried, "p90, ms"), ttft, |s| {
                        Some((s.output_tokens_per_second, s.ttft_ms?.p90))
                    }),
                ),
                (
                    "Time per token against throughput".into(),
                    by_rate((carried, "p90, ms"), tpot, |s| {
                        Some((s.output_tokens_per_second, s.tpot_ms?.p90))
                    }),
                ),
                (
                    format!("{WHOLE_BILL}, against load ({})", self.price_note()),
                    by_rate((offered, "dollars"), None, |s| {
                        s.rate.zip(s.usd_per_million_output_tokens)
                    }),
                ),
                (
                    "Attainment against load".into(),
                    by_rate(
                        (offered, "% of requests"),
                        Some(100.0 * GOOD_ATTAINMENT),
                        |s| Some((s.rate?, 100.0 * s.attainment?)),
                    ),
                ),
            ]);
        }
        charts.extend([
            (
                "Time to first token".into(),
                by_percentile(ttft, |record| record.pace.ttft()),
            ),
            (
                "Time per output token".into(),
                by_percentile(tpot, Record::tpot),
            ),
        ]);
        charts
    }
}
