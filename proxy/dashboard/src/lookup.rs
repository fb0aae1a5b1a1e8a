//! One request's receipt, with the sums behind its money.

use anyhow::{Context, Result};
use brim_accounting::Accounting;
use brim_display::{Table, count, number, scaled, usd};
use brim_ledger::Entry;
use brim_meter::PriceSource;
use jiff::Timestamp;
use uuid::Uuid;

use crate::answer::time;
use crate::tables::{ending, moment};

/// An error is a sentence for the reader.
pub fn receipt(accounting: &Accounting, id: Option<Uuid>) -> Result<Table> {
    let id = id.context("That is no whole id. Give the id of a response, which ends in 32 hex digits, or of a batch job.")?;
    let ledger = (accounting.ledger())
        .context("Receipts need a ledger, and this server was started with none.")?;
    let (entry, model, replica) = (ledger.find(id).context("The ledger can't be read")?)
        .context("The ledger has no such receipt. A request has one from its end until ledger.keep_days have passed.")?;
    let title = format!("Receipt {}", id.simple());
    let rows = (request(&entry, &model, &replica).into_iter()).chain(money(&entry));
    let rows = rows
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| [name.into(), value]);
    Ok(Table::new(&title, 2, &["", ""]).with(rows))
}

fn request(entry: &Entry, model: &str, replica: &str) -> [(&'static str, String); 11] {
    let (labels, bill, receipt) = (&entry.labels, &entry.bill, &entry.bill.receipt);
    let [prompt, cached, output] = [bill.tokens.prompt, bill.tokens.cached, bill.tokens.output]
        .map(|tokens| count(tokens as f64));
    let [useful, wasted] =
        [receipt.useful_flops, receipt.wasted_flops].map(|flops| scaled(flops as f64, "FLOP"));
    let [ttft, queue, tpot] = [receipt.ttft_ms, receipt.queue_ms, receipt.tpot_ms].map(time);
    let only_if = |is_known: bool, text: String| if is_known { text } else { String::new() };
    [
        (
            "Ended",
            moment(Timestamp::from_millisecond(entry.ended_ms).unwrap_or_default()),
        ),
        ("Outcome", format!("{} ({})", ending(entry), entry.outcome)),
        (
            "Tenant",
            format!("{}, in the {} class", labels.tenant, labels.class),
        ),
        ("User", labels.user.to_string()),
        ("Tags", labels.tags.to_string()),
        ("Model", format!("{model}, on {replica}")),
        (
            "Tokens",
            format!("{prompt} prompt, of which {cached} cached; {output} output"),
        ),
        (
            "Time to the first token",
            only_if(
                bill.is_answered(),
                format!("{ttft}, of which {queue} in the queue"),
            ),
        ),
        ("Time between tokens", only_if(bill.tokens.output > 1, tpot)),
        (
            "Arithmetic",
            only_if(
                receipt.has_flops,
                format!("{useful} useful, {wasted} wasted"),
            ),
        ),
        (
            "Energy",
            format!(
                "{} joules ({})",
                number(receipt.joules),
                receipt.energy_source.name()
            ),
        ),
    ]
}

fn money(
    Entry {
        bill,
        prices,
        labels,
        ..
    }: &Entry,
) -> [(&'static str, String); 4] {
    let receipt = &bill.receipt;
    let mut cost = format!(
        "{} = {} s of device time ({}) at {} an hour",
        usd(bill.cost),
        number(receipt.device_seconds),
        receipt.time_source.name(),
        usd(prices.usd_per_hour)
    );
    if prices.usd_per_kwh > 0.0 {
        cost += &format!(
            ", plus its energy and the host's {} W at {} a kWh",
            number(prices.host_watts),
            usd(prices.usd_per_kwh)
        );
    }
    if prices.source == PriceSource::Example {
        cost += " (example price)";
    }
    let sum = (prices.rates.zip(bill.charged_tokens)).map(|(rates, [prompt, cached, output])| {
        let terms = [
            (prompt - cached, "uncached", rates.prompt),
            (cached, "cached", rates.cached),
            (output, "output", rates.output),
        ];
        let terms = terms.map(|(tokens, kind, rate)| format!("{} {kind} × ${rate}", count(tokens)));
        format!(
            " = ({}) ÷ 1,000,000 × {} for its class",
            terms.join(" + "),
            rates.multiplier(&labels.class)
        )
    });
    [
        ("Cost", cost),
        ("Served alone (estimate)", usd(receipt.serial_cost)),
        ("In a full batch (estimate)", usd(receipt.full_batch_cost)),
        (
            "Charge",
            receipt
                .charge
                .map(|charge| usd(charge) + &sum.unwrap_or_default())
                .unwrap_or_default(),
        ),
    ]
}
