//! How much of a period the ledgers cover, and what is doubtful in a report.

use std::ops::Range;

use anyhow::{Result, ensure};
use brim_display::{percent, usd};

use super::{Dimension, Kind, Report};
use crate::reader::Ledgers;

/// Below this, most of an invoice would go to requests that had nothing to do with it.
const LEAST_TO_SPREAD: f64 = 0.5;
/// Restarts and upgrades stay above this.
const WHOLE: f64 = 0.95;

/// The share of the time in which at least one server was recording.
pub fn of(ledgers: &Ledgers, ms: Range<i64>) -> f64 {
    let mut runs: Vec<_> = ledgers.runs().map(|run| &run.ms).collect();
    runs.sort_by_key(|run| run.start);
    let (mut covered, mut until) = (0, ms.start);
    for run in runs {
        let end = run.end.min(ms.end).max(until);
        covered += (end - run.start.max(until)).max(0);
        until = end;
    }
    covered as f64 / (ms.end - ms.start) as f64
}

impl Report {
    fn coverage_in_words(&self) -> String {
        let share = match self.coverage {
            ..0.001 => "under 0.1%".into(),
            share => percent(share),
        };
        format!("the ledgers cover {share} of the period")
    }

    pub(super) fn check_coverage(&self) -> Result<()> {
        let question = &self.question;
        let spreads_invoice = question.spread && question.invoice_usd.is_some();
        ensure!(
            !spreads_invoice || question.allows_partial || self.coverage >= LEAST_TO_SPREAD,
            "{}, so its few requests would pay the whole invoice; add the missing ledgers, set --from and --to to the invoice's period, or pass --allow-partial",
            self.coverage_in_words()
        );
        Ok(())
    }

    /// Why its figures may not be the ones that were meant.
    pub fn warnings(&self) -> Vec<String> {
        let (question, mut warnings) = (&self.question, Vec::new());
        if self.coverage < WHOLE && (question.spread || question.invoice_usd.is_some()) {
            warnings.push(self.coverage_in_words());
        }
        let invoice = question.invoice_usd.filter(|_| question.spread);
        if invoice.is_some_and(|invoice| self.recorded_usd < LEAST_TO_SPREAD * invoice) {
            warnings.push(format!(
                "the ledgers account for only {} of the invoice; a replica's ledger may be missing, or the period or the price may be wrong",
                usd(self.recorded_usd)
            ));
        }
        let requests = || self.lines.iter().filter(|line| line.kind == Kind::Requests);
        for (index, dimension) in question.by.iter().enumerate() {
            if let Dimension::Tag(Some(key)) = dimension
                && requests().all(|line| line.values[index].is_empty())
            {
                warnings.push(format!(
                    "no request has the tag {key}; letter case counts, and --by tag lists them all"
                ));
            }
        }
        if !self.totals.has_flops() {
            warnings.push(
                "the FLOPs leave out requests whose model's shape or token counts were not known"
                    .into(),
            );
        }
        warnings
    }
}
