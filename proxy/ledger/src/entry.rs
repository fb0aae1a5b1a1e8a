//! One request as a row, and what it adds to a total.

use std::sync::Arc;

use brim_meter::{
    Bill, EnergySource, Prices, Rates, Receipt, TimeSource, Tokens, Waste, amounts, ratio,
};
use rusqlite::{Connection, Row, params};
use uuid::Uuid;

use crate::schema::added_column;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels {
    pub tenant: Arc<str>,
    pub class: Arc<str>,
    pub user: Arc<str>,
    /// A JSON object with its keys in order, or empty.
    pub tags: Arc<str>,
}

impl Labels {
    pub(crate) fn without_detail(&self) -> Self {
        Self {
            user: Arc::default(),
            tags: Arc::default(),
            ..self.clone()
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: Uuid,
    pub arrived_ms: i64,
    pub ended_ms: i64,
    pub labels: Labels,
    pub outcome: String,
    /// As they were when it arrived.
    pub prices: Prices,
    pub bill: Bill,
}

amounts! {
    /// Of some requests. Tokens count only for those that got an answer.
    Sums {
        requests,
        targets_met,
        prompt_tokens,
        cached_tokens,
        completion_tokens,
        useful_flops,
        padding_flops,
        recomputed_flops,
        rejected_flops,
        undelivered_flops,
        saved_flops,
        device_seconds,
        serial_seconds,
        full_batch_seconds,
        saved_seconds,
        joules,
        cost,
        serial_cost,
        full_batch_cost,
        saved_cost,
        charge,
    }
}

impl Sums {
    pub fn of(bill: &Bill) -> Self {
        let ([prompt_tokens, cached_tokens, completion_tokens], receipt) =
            (bill.charged_tokens(), &bill.receipt);
        let waste = receipt.wasted_flops_by_cause;
        Self {
            requests: 1.0,
            targets_met: receipt.targets_met.into(),
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            useful_flops: receipt.useful_flops as f64,
            padding_flops: waste.padding as f64,
            recomputed_flops: waste.recomputed as f64,
            rejected_flops: waste.rejected as f64,
            undelivered_flops: waste.undelivered as f64,
            saved_flops: receipt.saved_flops as f64,
            device_seconds: receipt.device_seconds,
            serial_seconds: bill.serial_seconds,
            full_batch_seconds: bill.full_batch_seconds,
            saved_seconds: bill.saved_seconds,
            joules: receipt.joules,
            cost: bill.cost,
            serial_cost: receipt.serial_cost,
            full_batch_cost: receipt.full_batch_cost,
            saved_cost: receipt.saved_cost,
            charge: receipt.charge.unwrap_or(0.0),
        }
    }

    pub fn wasted_flops(&self) -> f64 {
        self.padding_flops + self.recomputed_flops + self.rejected_flops + self.undelivered_flops
    }

    /// The same requests, all of one class, with either kind of price replaced.
    pub(crate) fn at(mut self, prices: Option<Prices>, rates: Option<Rates>, class: &str) -> Self {
        if let Some(prices) = prices {
            self.cost = prices.usd(self.device_seconds, self.joules);
            let a_second = ratio(self.cost, self.device_seconds).unwrap_or(0.0);
            [self.serial_cost, self.full_batch_cost, self.saved_cost] = [
                self.serial_seconds,
                self.full_batch_seconds,
                self.saved_seconds,
            ]
            .map(|seconds| seconds * a_second);
        }
        if let Some(rates) = rates {
            self.charge = rates.charge(
                [
                    self.prompt_tokens,
                    self.cached_tokens,
                    self.completion_tokens,
                ],
                class,
            );
        }
        self
    }
}

impl Entry {
    /// To be followed by a condition.
    pub(crate) const SELECT: &str =
        "SELECT requests.*, json FROM requests JOIN prices ON prices.id = prices";

    /// Says whether it is new. A commit that seemed to fail may have left it there.
    pub(crate) fn insert(
        &self,
        connection: &Connection,
        run: i64,
        prices: i64,
    ) -> rusqlite::Result<bool> {
        let (Self { labels, bill, .. }, receipt) = (self, &self.bill.receipt);
        let waste = receipt.wasted_flops_by_cause;
        let values = params![
            self.id.as_bytes(),
            run,
            prices,
            self.arrived_ms,
            self.ended_ms,
            labels.tenant,
            labels.class,
            labels.user,
            labels.tags,
            self.outcome,
            bill.tokens.prompt,
            bill.tokens.cached,
            bill.tokens.output,
            receipt.useful_flops,
            waste.padding,
            waste.recomputed,
            waste.rejected,
            waste.undelivered,
            receipt.saved_flops,
            receipt.device_seconds,
            bill.serial_seconds,
            bill.full_batch_seconds,
            bill.saved_seconds,
            receipt.joules,
            receipt.energy_source == EnergySource::Measured,
            bill.cost,
            receipt.serial_cost,
            receipt.full_batch_cost,
            receipt.saved_cost,
            receipt.charge,
            receipt.queue_ms,
            receipt.ttft_ms,
            receipt.tpot_ms,
            receipt.longest_gap_ms,
            receipt.targets_met,
            receipt.has_flops,
            receipt.time_source == TimeSource::Measured,
        ];
        let insert = format!(
            "INSERT INTO requests VALUES (?{}) ON CONFLICT (id) DO NOTHING",
            ",?".repeat(values.len() - 1)
        );
        connection
            .prepare_cached(&insert)?
            .execute(values)
            .map(|rows| rows > 0)
    }

    pub(crate) fn read(row: &Row) -> anyhow::Result<Self> {
        let prices: Prices = serde_json::from_str(row.get_ref("json")?.as_str()?)?;
        let waste = Waste {
            padding: row.get("padding_flops")?,
            recomputed: row.get("recomputed_flops")?,
            rejected: row.get("rejected_flops")?,
            undelivered: row.get("undelivered_flops")?,
        };
        let receipt = Receipt {
            has_flops: added_column(row, "has_flops", true)?,
            useful_flops: row.get("useful_flops")?,
            wasted_flops: waste.padding + waste.recomputed + waste.rejected + waste.undelivered,
            wasted_flops_by_cause: waste,
            saved_flops: row.get("saved_flops")?,
            device_seconds: row.get("device_seconds")?,
            time_source: if added_column(row, "time_is_measured", true)? {
                TimeSource::Measured
            } else {
                TimeSource::Estimated
            },
            joules: row.get("joules")?,
            energy_source: if row.get("energy_is_measured")? {
                EnergySource::Measured
            } else {
                EnergySource::Modelled
            },
            serial_cost: row.get("serial_cost")?,
            full_batch_cost: row.get("full_batch_cost")?,
            saved_cost: row.get("saved_cost")?,
            charge: row.get("charge")?,
            price_source: prices.source,
            queue_ms: row.get("queue_ms")?,
            ttft_ms: row.get("ttft_ms")?,
            tpot_ms: row.get("tpot_ms")?,
            longest_gap_ms: row.get("longest_gap_ms")?,
            targets_met: row.get("targets_met")?,
            recorded: true,
        };
        let (outcome, output): (String, usize) =
            (row.get("outcome")?, row.get("completion_tokens")?);
        Ok(Self {
            id: Uuid::from_bytes(row.get("id")?),
            arrived_ms: row.get("arrived_ms")?,
            ended_ms: row.get("ended_ms")?,
            labels: Labels {
                tenant: row.get("tenant")?,
                class: row.get("class")?,
                user: row.get("user")?,
                tags: row.get("tags")?,
            },
            prices,
            bill: Bill {
                is_pooled: outcome == "stop" && output == 0,
                tokens: Tokens {
                    prompt: row.get("prompt_tokens")?,
                    cached: row.get("cached_tokens")?,
                    output,
                },
                cost: row.get("cost")?,
                receipt,
                serial_seconds: row.get("serial_seconds")?,
                full_batch_seconds: row.get("full_batch_seconds")?,
                saved_seconds: row.get("saved_seconds")?,
            },
            outcome,
        })
    }
}
