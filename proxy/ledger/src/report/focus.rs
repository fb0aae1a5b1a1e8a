//! A report in the FinOps Open Cost and Usage Specification, version 1.2.

use std::io::Write;

use anyhow::{Result, ensure};
use jiff::tz::TimeZone;
use serde_json::{Map, Value, json};

use super::data::cell;
use super::{Dimension, Kind, Line, Report};

impl Report {
    /// The report should be by day or hour, so that no line spans two billing periods.
    pub fn write_focus(&self, to: impl Write) -> Result<()> {
        let month = |minute| {
            self.question
                .period
                .zoned(minute)
                .map(|time| time.date().first_of_month())
        };
        ensure!(
            self.question.invoice_usd.is_none()
                || month(self.minutes.start)? == month(self.minutes.end - 1)?,
            "in FOCUS an invoice is for one calendar month; set --from and --to within one"
        );
        let mut writer = csv::Writer::from_writer(to);
        for (index, line) in self.lines.iter().enumerate() {
            let row = self.focus_row(line)?;
            if index == 0 {
                writer.write_record(row.iter().map(|(column, _)| column))?;
            }
            // Tags are JSON, which starts with a brace and must stay as it is.
            writer.write_record(row.iter().map(|(column, value)| match value {
                Value::Object(_) if *column == "Tags" => value.to_string().replace(';', "\\u003b"),
                value => cell(value),
            }))?;
        }
        Ok(writer.flush()?)
    }

    fn focus_row(&self, line: &Line) -> Result<Vec<(&'static str, Value)>> {
        let (period, sums) = (&self.question.period, &line.sums);
        let utc = |time: jiff::Zoned| {
            json!(
                time.with_time_zone(TimeZone::UTC)
                    .strftime("%Y-%m-%dT%H:%M:%SZ")
                    .to_string()
            )
        };
        let last_month = period
            .zoned(line.minutes.end - 1)?
            .first_of_month()?
            .start_of_day()?;
        let next_month = last_month
            .date()
            .last_of_month()
            .tomorrow()?
            .to_zoned(period.zone.clone())?;

        let labelled = || {
            self.question
                .by
                .iter()
                .zip(&line.values)
                .filter(|(_, value)| !value.is_empty())
        };
        let value = |wanted: Dimension| {
            json!(
                labelled()
                    .find(|(dimension, _)| **dimension == wanted)
                    .map(|(_, value)| &**value)
            )
        };
        let mut tags = Map::new();
        for (dimension, value) in labelled() {
            match dimension {
                Dimension::Tag(Some(key)) => drop(tags.insert(key.clone(), json!(&**value))),
                Dimension::Tag(None) => tags.extend(serde_json::from_str::<Map<_, _>>(value)?),
                _ => {}
            }
        }

        // Time that a period's edge or a counter moves may be negative, which usage never is.
        let is_usage = !matches!(
            line.kind,
            Kind::InFlight | Kind::EnergyCorrection | Kind::InvoiceDifference
        );
        let if_usage = |value: Value| if is_usage { value } else { Value::Null };
        let (cost, issuer) = (json!(line.usd()), json!("brim"));
        Ok(vec![
            ("BilledCost", cost.clone()),
            ("EffectiveCost", cost.clone()),
            ("ListCost", cost.clone()),
            ("ContractedCost", cost),
            ("BillingCurrency", json!("USD")),
            ("BillingAccountId", issuer.clone()),
            ("BillingAccountName", issuer.clone()),
            ("BillingPeriodStart", utc(last_month)),
            ("BillingPeriodEnd", utc(next_month)),
            ("ChargePeriodStart", utc(period.zoned(line.minutes.start)?)),
            ("ChargePeriodEnd", utc(period.zoned(line.minutes.end)?)),
            (
                "ChargeCategory",
                json!(if is_usage { "Usage" } else { "Adjustment" }),
            ),
            ("ChargeClass", Value::Null),
            (
                "ChargeDescription",
                json!(format!(
                    "Device time: {}",
                    line.kind.name().replace('_', " ")
                )),
            ),
            (
                "ChargeFrequency",
                json!(if is_usage { "Usage-Based" } else { "One-Time" }),
            ),
            ("ConsumedQuantity", if_usage(json!(sums.device_seconds))),
            ("ConsumedUnit", if_usage(json!("Seconds"))),
            (
                "PricingQuantity",
                if_usage(json!(sums.device_seconds / 3600.0)),
            ),
            ("PricingUnit", if_usage(json!("Hours"))),
            ("InvoiceIssuerName", issuer.clone()),
            ("ProviderName", issuer.clone()),
            ("PublisherName", issuer),
            ("ServiceName", json!("LLM inference")),
            ("ServiceCategory", json!("AI and Machine Learning")),
            ("ServiceSubcategory", json!("Generative AI")),
            ("SubAccountId", value(Dimension::Tenant)),
            ("SubAccountName", value(Dimension::Tenant)),
            (
                "Tags",
                if tags.is_empty() {
                    Value::Null
                } else {
                    tags.into()
                },
            ),
            ("x_Line", json!(line.kind.name())),
            ("x_Model", value(Dimension::Model)),
            ("x_Replica", value(Dimension::Replica)),
            ("x_Class", value(Dimension::Class)),
            ("x_User", value(Dimension::User)),
            ("x_Requests", json!(sums.requests)),
            ("x_PromptTokens", json!(sums.prompt_tokens)),
            ("x_CachedTokens", json!(sums.cached_tokens)),
            ("x_CompletionTokens", json!(sums.completion_tokens)),
            ("x_UsefulFlops", json!(sums.useful_flops)),
            ("x_Joules", json!(sums.joules)),
            ("x_Charge", json!(self.has_charges().then_some(sums.charge))),
            ("x_PriceSource", json!(self.price_source)),
            ("x_EnergySource", json!(self.energy_source)),
            ("x_Revision", value(Dimension::Revision)),
            ("x_TimeSource", json!(self.totals.time_source())),
        ])
    }
}
