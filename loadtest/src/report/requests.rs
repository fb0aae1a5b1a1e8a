//! Every request as a row of CSV.

use std::io::Write;

use anyhow::Result;
use brim_display::inert;
use serde::Serialize;

use super::Report;
use crate::summary::ms;

#[derive(Serialize)]
struct Row {
    target: String,
    run: usize,
    rate: Option<f64>,
    group: String,
    due_ms: f64,
    outcome: String,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    completion_tokens: Option<usize>,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    longest_gap_ms: f64,
    latency_ms: f64,
    targets_met: Option<bool>,
    cost: Option<f64>,
    error: Option<String>,
}

impl Report {
    pub fn write_csv(&self, to: impl Write) -> Result<()> {
        let (mut writer, groups) = (csv::Writer::from_writer(to), self.workload.groups());
        for column in &self.columns {
            for (run, measured) in (1..).zip(&column.runs) {
                for record in &measured.records {
                    let (usage, failure) =
                        (record.outcome.as_ref().ok(), record.outcome.as_ref().err());
                    writer.serialize(Row {
                        target: inert(&column.name).into(),
                        run,
                        rate: measured.summary.rate,
                        group: inert(&groups[record.group].name).into(),
                        due_ms: ms(record.pace.arrived()),
                        outcome: failure.map_or("answered".into(), |failure| failure.kind.name()),
                        prompt_tokens: usage
                            .map(|usage| usage.prompt_tokens)
                            .or(record.prompt_tokens),
                        cached_tokens: usage.map(|usage| usage.cached_tokens()),
                        completion_tokens: usage.map(|usage| usage.completion_tokens),
                        ttft_ms: record.pace.ttft().map(ms),
                        tpot_ms: record.tpot().map(ms),
                        longest_gap_ms: ms(record.pace.longest_gap()),
                        latency_ms: ms(record.latency()),
                        targets_met: groups[record.group]
                            .has_targets()
                            .then(|| record.met(groups)),
                        cost: usage.and_then(|usage| usage.cost),
                        error: failure.map(|failure| inert(&failure.message).into()),
                    })?;
                }
            }
        }
        Ok(writer.flush()?)
    }
}
