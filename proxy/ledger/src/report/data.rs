//! A report as JSON or CSV.

use std::io::Write;

use anyhow::{Context, Result};
use brim_meter::Diagnosis;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::cell::{Cell, Sheet, write_lines};
use super::{Dimension, Line, Report};
use crate::sums::Sums;

impl Report {
    pub fn write_json(&self, to: &mut dyn Write) -> Result<()> {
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
            "requests": Object(self.amounts(&self.requests).collect()),
            "break_even_rates": self.break_even_rates().map(|[prompt, output]| json!({"prompt": prompt, "cached": 0, "output": output})),
        });
        summary["requests"]["requests_with_targets"] = json!(self.requests_with_targets() as u64);
        summary["coverage"] = json!(self.coverage);
        summary["warnings"] = json!(self.warnings());
        summary["device"] = json!(self.totals.figures());
        summary["diagnosis"] = json!(Diagnosis::of(&self.totals));
        // Each line is on one line of text, which is quicker to write and easier to search.
        let (summary, names) = (
            serde_json::to_string_pretty(&summary)?,
            self.dimension_names(),
        );
        write!(
            to,
            "{},\n  \"lines\": [",
            summary
                .strip_suffix("\n}")
                .context("the summary is no object")?
        )?;
        write_lines(&self.lines, to, |lines, is_first| {
            let mut bytes = Vec::new();
            for (index, line) in lines.iter().enumerate() {
                bytes.extend((!is_first || index > 0).then_some(b','));
                bytes.extend(b"\n    ");
                serde_json::to_writer(&mut bytes, &Object(self.fields(&names, line)))?;
            }
            Ok(bytes)
        })?;
        writeln!(to, "\n  ]\n}}")?;
        Ok(to.flush()?)
    }

    pub fn write_csv(&self, to: &mut dyn Write) -> Result<()> {
        let names = self.dimension_names();
        write_lines(&self.lines, to, |lines, is_first| {
            let mut sheet = Sheet::new(is_first);
            (lines.iter()).try_for_each(|line| sheet.write(&self.fields(&names, line)))?;
            sheet.into_bytes()
        })
    }

    fn dimension_names(&self) -> Vec<String> {
        self.question.by.iter().map(Dimension::name).collect()
    }

    fn fields<'a>(&self, names: &'a [String], line: &'a Line) -> Vec<(&'a str, Cell<'a>)> {
        let mut fields = Vec::with_capacity(names.len() + 32);
        fields.push(("line", Cell::Word(line.kind.name())));
        let values = line.values.iter().map(|value| Cell::text_if_any(value));
        fields.extend(names.iter().map(String::as_str).zip(values));
        fields.extend(self.amounts(&line.sums));
        fields.extend([
            ("overhead_cost", Cell::Number(line.overhead)),
            ("total_cost", Cell::Number(line.usd())),
            ("price_source", Cell::Word(self.price_source.name())),
            ("energy_source", Cell::Word(self.energy_source)),
            (
                "requests_with_targets",
                Cell::Count(line.with_targets as i64),
            ),
            ("time_source", Cell::Word(self.totals.time_source().name())),
        ]);
        fields
    }

    /// By the receipt's names.
    fn amounts<'a>(&self, sums: &Sums) -> impl Iterator<Item = (&'a str, Cell<'a>)> + use<'a> {
        let has_charges = self.has_charges();
        let named = Sums::MAIN
            .iter()
            .copied()
            .zip(sums.values())
            .chain([("wasted_flops", sums.wasted_flops())]);
        named
            .filter(|(name, _)| *name == "device_seconds" || !name.ends_with("_seconds"))
            .map(move |(name, amount)| match name {
                "charge" if !has_charges => (name, Cell::Empty),
                _ => (name, Cell::amount(amount)),
            })
    }
}

/// Named cells, as a JSON object.
struct Object<'a>(Vec<(&'a str, Cell<'a>)>);

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}
