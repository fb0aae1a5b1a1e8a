//! One request as a row.

use std::sync::Arc;

use brim_meter::{Bill, EnergySource, Prices, Receipt, TimeSource, Tokens, Waste};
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

impl From<[&str; 4]> for Labels {
    fn from(labels: [&str; 4]) -> Self {
        let [tenant, class, user, tags] = labels.map(Arc::from);
        Self {
            tenant,
            class,
            user,
            tags,
        }
    }
}

impl Labels {
    pub(crate) fn without_detail(&self) -> Self {
        Self {
            user: Arc::default(),
            tags: Arc::default(),
            ..self.clone()
        }
    }

    pub(crate) fn without_user(&self) -> Self {
        Self {
            user: Arc::default(),
            ..self.clone()
        }
    }
}

/// Flex waits by design.
pub(crate) fn has_targets(class: &str) -> bool {
    class != "flex"
}

/// Why a request got no whole answer, where its outcome doesn't say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The tenant was over a limit or a budget of its own.
    Quota,
    Overload,
    /// The server was stopping, or could not write its ledger.
    Unavailable,
    /// Its caller left when it had already missed its TTFT target.
    Late,
}

impl Cause {
    pub fn name(self) -> &'static str {
        ["quota", "overload", "unavailable", "late"][self as usize]
    }

    fn named(name: &str) -> Option<Self> {
        let all = [Self::Quota, Self::Overload, Self::Unavailable, Self::Late];
        all.into_iter().find(|one| one.name() == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: Uuid,
    pub arrived_ms: i64,
    pub ended_ms: i64,
    pub labels: Labels,
    pub outcome: String,
    pub cause: Option<Cause>,
    /// The rates from when it arrived, and the device's mean prices over its steps.
    pub prices: Prices,
    pub bill: Bill,
}

impl Entry {
    /// To be followed by a condition.
    pub(crate) const SELECT: &str =
        "SELECT requests.*, json FROM requests JOIN prices ON prices.id = prices";

    pub fn has_targets(&self) -> bool {
        has_targets(&self.labels.class)
    }

    /// Says whether it is new. A commit that seemed to fail may have left it there.
    pub(crate) fn insert(
        &self,
        connection: &Connection,
        run: i64,
        prices: i64,
    ) -> rusqlite::Result<bool> {
        let (Self { labels, bill, .. }, receipt) = (self, &self.bill.receipt);
        let waste = receipt.wasted_flops_by_cause;
        let charged = [0, 1, 2].map(|kind| bill.charged_tokens.map(|tokens| tokens[kind]));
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
            self.cause.map(Cause::name),
            charged[0],
            charged[1],
            charged[2],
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
        let cause: Option<String> = added_column(row, "cause", None)?;
        let charged = |name| added_column::<Option<f64>>(row, name, None);
        let charged = (charged("charged_prompt_tokens")?)
            .zip(charged("charged_cached_tokens")?)
            .zip(charged("charged_output_tokens")?);
        let mut entry = Self {
            id: Uuid::from_bytes(row.get("id")?),
            arrived_ms: row.get("arrived_ms")?,
            ended_ms: row.get("ended_ms")?,
            labels: Labels {
                tenant: row.get("tenant")?,
                class: row.get("class")?,
                user: row.get("user")?,
                tags: row.get("tags")?,
            },
            cause: cause.as_deref().and_then(Cause::named),
            prices,
            bill: Bill {
                charged_tokens: charged.map(|((prompt, cached), output)| [prompt, cached, output]),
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
        };
        // Before format 4, only the row of a caller who left fails to say what was charged.
        let (bill, has_left) = (
            &mut entry.bill,
            ["cancelled", "stalled"].contains(&&*entry.outcome),
        );
        if bill.receipt.charge.is_some() && !has_left {
            bill.charged_tokens = bill.charged_tokens.or(Some(bill.answered_tokens()));
        }
        Ok(entry)
    }
}
