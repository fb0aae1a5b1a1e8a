//! A report in the FinOps Open Cost and Usage Specification, version 1.2.

use std::io::Write;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use jiff::tz::TimeZone;
use serde_json::{Map, json};

use super::cell::Cell::{self, Decimal, Empty, Json, Number, Text, Word};
use super::cell::{Sheet, write_lines};
use super::item::Item;
use super::{Dimension, Line, Report};

/// What the cost columns hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FocusBasis {
    /// What the hardware cost.
    Cost,
    /// Tokens at the price list.
    Charge,
}

impl FocusBasis {
    /// What a report must be grouped by. A row lies within one billing period, and has one price.
    pub(super) fn dimensions(self) -> &'static [Dimension] {
        match self {
            Self::Cost => &[Dimension::Day],
            Self::Charge => &[Dimension::Day, Dimension::Model, Dimension::Class],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Billing {
    pub provider: String,
    pub account_id: String,
    pub account_name: String,
}

impl Report {
    pub fn write_focus(&self, billing: &Billing, to: &mut dyn Write) -> Result<()> {
        let basis = self
            .question
            .focus
            .context("the report was not made for FOCUS")?;
        self.check_billable(basis)?;
        let is_billed = |line: &&Line| match basis {
            FocusBasis::Cost => true,
            FocusBasis::Charge => Item::has_tokens(&line.sums),
        };
        let billed = Vec::from_iter(self.lines.iter().filter(is_billed));
        write_lines(&billed, to, |lines, is_first| {
            let mut sheet = Sheet::new(is_first);
            for lines in lines.chunk_by(|a, b| a.minutes == b.minutes) {
                let periods = self.periods(&lines[0].minutes)?;
                for line in lines {
                    let tags = self.tags(line)?;
                    for item in self.items(basis, line) {
                        sheet.write(&self.focus_row(billing, line, &periods, &tags, &item))?;
                    }
                }
            }
            sheet.into_bytes()
        })
    }

    fn items(&self, basis: FocusBasis, line: &Line) -> Vec<Item> {
        let names = || [Dimension::Model, Dimension::Class].map(|by| self.value(line, by));
        match basis {
            FocusBasis::Cost => vec![Item::of_time(line)],
            FocusBasis::Charge => Item::of_tokens(&line.sums, names()),
        }
    }

    fn check_billable(&self, basis: FocusBasis) -> Result<()> {
        let question = &self.question;
        let month =
            |minute| (question.period.zoned(minute)).map(|time| time.date().first_of_month());
        ensure!(
            question.invoice_usd.is_none()
                || month(self.minutes.start)? == month(self.minutes.end - 1)?,
            "in FOCUS an invoice is for one calendar month; set --from and --to within one"
        );
        if basis == FocusBasis::Charge {
            ensure!(
                !question.spread && question.invoice_usd.is_none(),
                "--spread and --invoice share out the hardware's cost, which --basis charge does not bill; leave them out"
            );
            ensure!(
                self.has_charges(),
                "no request in the period has a charge; set [rates] on the server, or give a config that has them to --reprice"
            );
        }
        Ok(())
    }

    /// The start and the end of the billing period, and those of the charge period.
    fn periods(&self, minutes: &Range<i64>) -> Result<[String; 4]> {
        let period = &self.question.period;
        let month = period
            .zoned(minutes.end - 1)?
            .first_of_month()?
            .start_of_day()?;
        let next_month = month
            .date()
            .last_of_month()
            .tomorrow()?
            .to_zoned(period.zone.clone())?;
        let times = [
            month,
            next_month,
            period.zoned(minutes.start)?,
            period.zoned(minutes.end)?,
        ];
        Ok(times.map(|time| {
            let utc = time.with_time_zone(TimeZone::UTC);
            utc.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
        }))
    }

    /// As a JSON object, or empty.
    fn tags(&self, line: &Line) -> Result<String> {
        let mut tags = Map::new();
        for (dimension, value) in self.question.by.iter().zip(&line.values) {
            match dimension {
                _ if value.is_empty() => {}
                Dimension::Tag(Some(key)) => drop(tags.insert(key.clone(), json!(&**value))),
                Dimension::Tag(None) => tags.extend(serde_json::from_str::<Map<_, _>>(value)?),
                _ => {}
            }
        }
        Ok(if tags.is_empty() {
            String::new()
        } else {
            serde_json::to_string(&tags)?
        })
    }

    fn value<'a>(&self, line: &'a Line, wanted: Dimension) -> &'a str {
        let at = self.question.by.iter().position(|one| *one == wanted);
        at.map_or("", |at| &line.values[at])
    }

    fn focus_row<'a>(
        &self,
        billing: &'a Billing,
        line: &'a Line,
        periods: &'a [String; 4],
        tags: &'a str,
        item: &'a Item,
    ) -> Vec<(&'static str, Cell<'a>)> {
        let value = |wanted| Cell::text_if_any(self.value(line, wanted));
        let if_usage = |cell| if item.is_usage { cell } else { Empty };
        let (cost, provider) = (Decimal(item.usd), Text(&billing.provider));
        let mut row = Vec::with_capacity(48);
        row.extend([
            ("BilledCost", cost),
            ("EffectiveCost", cost),
            ("ListCost", cost),
            ("ContractedCost", cost),
            ("BillingCurrency", Word("USD")),
            ("BillingAccountId", Text(&billing.account_id)),
            ("BillingAccountName", Text(&billing.account_name)),
            ("BillingPeriodStart", Word(&periods[0])),
            ("BillingPeriodEnd", Word(&periods[1])),
            ("ChargePeriodStart", Word(&periods[2])),
            ("ChargePeriodEnd", Word(&periods[3])),
            (
                "ChargeCategory",
                Word(if item.is_usage { "Usage" } else { "Adjustment" }),
            ),
            ("ChargeClass", Empty),
            ("ChargeDescription", Text(&item.description)),
            (
                "ChargeFrequency",
                Word(if item.is_usage {
                    "Usage-Based"
                } else {
                    "One-Time"
                }),
            ),
            ("ConsumedQuantity", if_usage(Decimal(item.consumed.0))),
            ("ConsumedUnit", if_usage(Word(item.consumed.1))),
            ("PricingQuantity", if_usage(Decimal(item.priced.0))),
            ("PricingUnit", if_usage(Word(item.priced.1))),
            ("InvoiceIssuerName", provider),
            ("ProviderName", provider),
            ("PublisherName", provider),
            ("ServiceName", Word("LLM inference")),
            ("ServiceCategory", Word("AI and Machine Learning")),
            ("ServiceSubcategory", Word("Generative AI")),
            ("SubAccountId", value(Dimension::Tenant)),
            ("SubAccountName", value(Dimension::Tenant)),
            ("Tags", if tags.is_empty() { Empty } else { Json(tags) }),
            ("x_Line", Word(line.kind.name())),
            ("x_Model", value(Dimension::Model)),
            ("x_Replica", value(Dimension::Replica)),
            ("x_Class", value(Dimension::Class)),
            ("x_User", value(Dimension::User)),
        ]);
        match &item.sku {
            // A line has several such rows, so its own amounts would be counted more than once.
            Some(sku) => {
                let listed = [
                    ("ListUnitPrice", if_usage(Decimal(sku.unit_price))),
                    ("SkuId", if_usage(Text(&sku.id))),
                    ("SkuMeter", if_usage(Word(sku.meter))),
                    ("SkuPriceId", if_usage(Text(&sku.price_id))),
                    ("SkuPriceDetails", Empty),
                ];
                let custom = row.iter().position(|(name, _)| name.starts_with("x_"));
                let at = custom.unwrap_or(row.len());
                row.splice(at..at, listed);
                row.push(("x_Revision", value(Dimension::Revision)));
            }
            None => {
                let sums = &line.sums;
                row.extend([
                    ("x_Requests", Cell::amount(sums.requests)),
                    ("x_PromptTokens", Cell::amount(sums.prompt_tokens)),
                    ("x_CachedTokens", Cell::amount(sums.cached_tokens)),
                    ("x_CompletionTokens", Cell::amount(sums.completion_tokens)),
                    ("x_UsefulFlops", Cell::amount(sums.useful_flops)),
                    ("x_Joules", Number(sums.joules)),
                    (
                        "x_Charge",
                        if self.has_charges() {
                            Number(sums.charge)
                        } else {
                            Empty
                        },
                    ),
                    ("x_PriceSource", Word(self.price_source.name())),
                    ("x_EnergySource", Word(self.energy_source)),
                    ("x_Revision", value(Dimension::Revision)),
                    ("x_TimeSource", Word(self.totals.time_source().name())),
                ]);
            }
        }
        row
    }
}
