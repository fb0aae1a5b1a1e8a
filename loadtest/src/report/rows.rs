//! The report's tables as rows of text, for the terminal and the page alike. The first row is the
//! header.

use brim_display::{WHOLE_BILL, number, percent, usd};

use super::{Column, Report};
use crate::summary::{Attainment, Bill, Spread, Summary};

struct Sheet<'a> {
    columns: &'a [Column],
    rows: Vec<Vec<String>>,
}

impl Sheet<'_> {
    /// Left out if no target has it.
    fn add(&mut self, name: &str, cell: impl Fn(&Column) -> Option<String>) {
        let cells: Vec<_> = self.columns.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            self.rows.push(
                [name.into()]
                    .into_iter()
                    .chain(cells.into_iter().map(|c| c.unwrap_or("-".into())))
                    .collect(),
            );
        }
    }

    fn add_range(&mut self, name: &str, figure: impl Fn(&Summary) -> Option<f64>) {
        self.add(&format!("  {name} over repeats"), |column| {
            let repeats = Some(column.headline()).filter(|point| point.0.len() > 1)?;
            repeats
                .range(&figure)
                .map(|(low, high)| format!("{} to {}", number(low), number(high)))
        });
    }

    /// Only where there is more than one part.
    fn add_attainments(&mut self, label: &str, parts: fn(&Summary) -> &[Attainment]) {
        let longest = self
            .columns
            .iter()
            .map(|column| parts(column.result()))
            .max_by_key(|parts| parts.len());
        for name in longest
            .filter(|parts| parts.len() > 1)
            .into_iter()
            .flatten()
            .map(|part| &part.name)
        {
            self.add(&format!("  {}", label.replace("{}", name)), |column| {
                let part = parts(column.result())
                    .iter()
                    .find(|part| part.name == *name)?;
                Some(format!("{} of {}", percent(part.attainment), part.requests))
            });
        }
    }
}

impl Report {
    /// Which price the money is at, in words.
    pub(super) fn price_note(&self) -> String {
        let mut sources: Vec<_> = self
            .columns
            .iter()
            .filter_map(|column| column.result().price_source.as_deref())
            .collect();
        sources.sort_unstable();
        sources.dedup();
        format!("{} price", sources.join(" and "))
    }

    pub(super) fn side_by_side(&self) -> Vec<Vec<String>> {
        let mut sheet = Sheet {
            columns: &self.columns,
            rows: Vec::new(),
        };
        sheet.rows.push(
            [String::new()]
                .into_iter()
                .chain(self.columns.iter().map(|c| c.name.clone()))
                .collect(),
        );
        if self.swept {
            sheet.add("Goodput, requests/s (the rest is at this rate)", |c| {
                c.goodput().map(number)
            });
        }
        sheet.add("Requests answered", |c| {
            Some(format!(
                "{} of {}",
                c.result().requests - c.result().failed,
                c.result().requests
            ))
        });
        sheet.add("Requests/s", |c| {
            Some(number(c.result().requests_per_second))
        });
        sheet.add("Output tokens/s", |c| {
            Some(number(c.result().output_tokens_per_second))
        });
        sheet.add_range("range", |s| Some(s.output_tokens_per_second));
        type Timing = (&'static str, fn(&Summary) -> Option<Spread>);
        let timings: [Timing; 4] = [
            ("TTFT", |s| s.ttft_ms),
            ("TPOT", |s| s.tpot_ms),
            ("Longest gap", |s| s.longest_gap_ms),
            ("Whole answer", |s| s.latency_ms),
        ];
        for (name, spread) in timings {
            sheet.add(&format!("{name} ms, p50 / p90 / p99"), |c| {
                spread(c.result()).map(|s| [s.p50, s.p90, s.p99].map(number).join(" / "))
            });
            sheet.add_range("p50", |s| Some(spread(s)?.p50));
        }
        sheet.add("Attainment", |c| c.result().attainment.map(percent));
        sheet.add_attainments("prompts of {} tokens", |s| &s.attainment_by_prompt_tokens);
        sheet.add_attainments("{}", |s| &s.attainment_by_group);
        sheet.add("Prompt tokens from the cache", |c| {
            let result = c.result();
            (result.cached_tokens > 0)
                .then(|| percent(result.cached_tokens as f64 / result.prompt_tokens as f64))
        });
        sheet.add("Busy device seconds", |c| {
            Some(number(c.result().bill.as_ref()?.device_seconds))
        });
        sheet.add("MFU", |c| c.result().mfu.map(percent));

        let per_token = |column: &Column, amount: fn(&Bill) -> f64| {
            Some(amount(column.result().bill.as_ref()?) / column.result().completion_tokens as f64)
        };
        // Receipts are at the server's own price, which may not be the one in the heading.
        let repriced = |column: &Column, cost: fn(&Bill) -> f64| {
            let result = column.result();
            let bill = result.bill.as_ref().filter(|bill| bill.cost > 0.0)?;
            let seconds = per_token(column, cost)? * bill.device_seconds / bill.cost;
            Some(usd(seconds * result.usd_per_hour? / 3600.0 * 1e6))
        };
        sheet.add(&format!("{WHOLE_BILL} ({})", self.price_note()), |c| {
            c.result().usd_per_million_output_tokens.map(usd)
        });
        sheet.add("  by the receipts, without idle time", |c| {
            repriced(c, |b| b.cost)
        });
        sheet.add("  if each were served alone (estimate)", |c| {
            repriced(c, |b| b.serial_cost)
        });
        sheet.add("  in full batches (estimate)", |c| {
            repriced(c, |b| b.full_batch_cost)
        });
        sheet.add("Joules per output token", |c| {
            Some(format!(
                "{} ({})",
                number(per_token(c, |b| b.joules)?),
                c.result().bill.as_ref()?.energy_source
            ))
        });
        if let [first, _, ..] = &self.columns[..] {
            sheet.add(&format!("Gain over {}", first.name), |c| {
                self.gain(c).map(|gain| format!("{gain:.2}×"))
            });
        }
        sheet.add("KL divergence from exact, nats", |column| {
            Some(number(column.quality?.0))
        });
        sheet.add("Same top token as exact", |column| {
            Some(percent(column.quality?.1))
        });
        sheet.rows
    }

    pub(super) fn sweep_rows(&self) -> Option<Vec<Vec<String>>> {
        let cost = format!("Whole bill, $/M out ({})", self.price_note().trim());
        let header = [
            "",
            "Requests/s",
            "Output tokens/s",
            "TTFT p90 ms",
            "TPOT p90 ms",
            "Attainment",
            &cost,
        ];
        let mut rows = vec![header.map(String::from).to_vec()];
        for column in &self.columns {
            for point in column.points() {
                let run = &point.median().summary;
                let shown = |value: Option<f64>| value.map_or("-".into(), number);
                rows.push(vec![
                    column.name.clone(),
                    shown(run.rate),
                    number(run.output_tokens_per_second),
                    shown(run.ttft_ms.map(|spread| spread.p90)),
                    shown(run.tpot_ms.map(|spread| spread.p90)),
                    percent(point.attainment()),
                    shown(run.usd_per_million_output_tokens),
                ]);
            }
        }
        self.swept.then_some(rows)
    }
}
