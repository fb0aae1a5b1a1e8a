//! A report as JSON or CSV, written a line at a time.

use std::io::Write;

use anyhow::Result;
use brim_display::inert;
use brim_meter::Diagnosis;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::{Line, Report};
use crate::entry::Sums;

impl Report {
    pub fn write_json(&self, mut to: impl Write) -> Result<()> {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            summary: Value,
            #[serde(serialize_with = "lines")]
            lines: &'a Report,
        }
        fn lines<S: Serializer>(report: &&Report, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(report.lines.iter().map(|line| report.fields(line)))
        }

        let time = |minute| {
            anyhow::Ok(
                self.question
                    .period
                    .zoned(minute)?
                    .strftime("%Y-%m-%dT%H:%M:%S%:z")
                    .to_string(),
            )
        };
        let mut summary = json!({
            "format_version": 1,
            "from": time(self.minutes.start)?,
            "to": time(self.minutes.end)?,
            "total_cost": self.lines.iter().map(Line::usd).sum::<f64>(),
            "price_source": self.price_source,
            "energy_source": self.energy_source,
            "time_source": self.totals.time_source(),
            "requests": self.amounts(&self.requests).collect::<Value>(),
            "break_even_rates": self.break_even_rates().map(|[prompt, output]| json!({"prompt": prompt, "cached": 0, "output": output})),
        });
        summary["requests"]["requests_with_targets"] = json!(self.requests_with_targets() as u64);
        summary["coverage"] = json!(self.coverage);
        summary["warnings"] = json!(self.warnings());
        summary["device"] = json!(self.totals.figures());
        summary["diagnosis"] = json!(Diagnosis::of(&self.totals));
        serde_json::to_writer_pretty(
            &mut to,
            &Whole {
                summary,
                lines: self,
            },
        )?;
        writeln!(to)?;
        Ok(to.flush()?)
    }

    pub fn write_csv(&self, to: impl Write) -> Result<()> {
        let mut writer = csv::Writer::from_writer(to);
        for (index, line) in self.lines.iter().enumerate() {
            let fields = self.fields(line);
            if index == 0 {
                writer.write_record(fields.keys().map(|key| inert(key)))?;
            }
            writer.write_record(fields.values().map(cell))?;
        }
        Ok(writer.flush()?)
    }

    fn fields(&self, line: &Line) -> Map<String, Value> {
        let mut fields = Map::from_iter([("line".into(), line.kind.name().into())]);
        for (dimension, value) in self.question.by.iter().zip(&line.values) {
            fields.insert(
                dimension.name(),
                (!value.is_empty()).then_some(&**value).into(),
            );
        }
        fields.extend(
            self.amounts(&line.sums)
                .map(|(name, value)| (name.into(), value)),
        );
        fields.insert("overhead_cost".into(), line.overhead.into());
        fields.insert("total_cost".into(), line.usd().into());
        fields.insert("price_source".into(), self.price_source.name().into());
        fields.insert("energy_source".into(), self.energy_source.into());
        let with_targets = line.with_targets as u64;
        fields.insert("requests_with_targets".into(), with_targets.into());
        let time_source = self.totals.time_source().name();
        fields.insert("time_source".into(), time_source.into());
        fields
    }

    /// By the receipt's names.
    fn amounts(&self, sums: &Sums) -> impl Iterator<Item = (&'static str, Value)> + use<> {
        let has_charges = self.has_charges();
        let named = Sums::NAMES
            .iter()
            .copied()
            .zip(sums.values())
            .chain([("wasted_flops", sums.wasted_flops())]);
        named
            .filter(|(name, _)| *name == "device_seconds" || !name.ends_with("_seconds"))
            .map(move |(name, amount)| match name {
                "charge" if !has_charges => (name, Value::Null),
                _ if amount.fract() == 0.0 && amount.abs() < 2f64.powi(53) => {
                    (name, (amount as i64).into())
                }
                _ => (name, amount.into()),
            })
    }
}

/// Numbers have no exponent, which not every tool reads.
pub fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => inert(text),
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        _ => String::new(),
    }
}
