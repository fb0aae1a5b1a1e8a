//! The period's totals, and its tables: tenants, models, budgets, jobs and receipts.

use brim_accounting::Budget;
use brim_display::{Table, count, percent, usd};
use brim_jobs::Job;
use brim_ledger::{Activity, Ending, Entry};
use brim_meter::{Basis, TokenKind};
use jiff::Timestamp;

use crate::answer::{Figure, share, time};
use crate::targets::{ENDINGS, on_target};
use crate::view::View;

/// A longer table is for `brim report`.
const MOST_ROWS: usize = 50;
const RECEIPTS_SHOWN: usize = 6;

pub fn totals(view: &View) -> Vec<Figure> {
    let (sums, history) = (&view.whole().sums, &view.history);
    let price = if view.is_example_price() {
        " Example price."
    } else {
        ""
    };
    let stopped = (history.unobserved_usd > 0.0).then(|| {
        format!(
            " {} is for time when no server ran.",
            usd(history.unobserved_usd)
        )
    });
    let bill = format!(
        "What you pay for the hardware, with idle time and requests that still run.{}{price}",
        stopped.unwrap_or_default()
    );
    [
        Some(Figure::new(
            "Requests",
            sums.requests,
            count,
            "Those that ended, answered or not.",
        )),
        Some(Figure::new(
            "Prompt tokens",
            sums.prompt_tokens,
            count,
            format!("{} of them were cached.", count(sums.cached_tokens)),
        )),
        Some(Figure::new(
            "Output tokens",
            sums.completion_tokens,
            count,
            "Those that callers got.",
        )),
        (view.tenant().is_none())
            .then(|| Figure::new("Whole bill", view.whole().time.usd(), usd, bill)),
        Some(Figure::new(
            "Cost",
            sums.cost,
            usd,
            format!("The hardware's time that these requests used.{price}"),
        )),
        (sums.charge > 0.0).then(|| {
            Figure::new(
                "Charge",
                sums.charge,
                usd,
                "Their tokens at your price list. Bill teams this.",
            )
        }),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn or_blank(value: Option<f64>, show: fn(f64) -> String) -> String {
    value.map(show).unwrap_or_default()
}

/// A column with nothing in it is left out.
fn without_blank_columns(mut table: Table) -> Table {
    for column in (1..table.rows[0].len()).rev() {
        if table.rows[1..].iter().all(|row| row[column].is_empty()) {
            table
                .rows
                .iter_mut()
                .for_each(|row| drop(row.remove(column)));
            table.words -= usize::from(column < table.words);
        }
    }
    table
}

const OF_REQUESTS: [&str; 8] = [
    "Requests",
    "Answers on target",
    "Refused",
    "Failed",
    "Prompt tokens",
    "Output tokens",
    "Cost",
    "Charge",
];

fn of_requests(Activity { sums, outcomes, .. }: &Activity) -> [String; 8] {
    let refused = [
        Ending::Overloaded,
        Ending::FlexTurnedAway,
        Ending::OverQuota,
        Ending::Refused,
    ];
    [
        count(sums.requests),
        or_blank(on_target(outcomes), share),
        count(outcomes.count(&refused)),
        count(outcomes.count(&[Ending::Failed])),
        count(sums.prompt_tokens),
        count(sums.completion_tokens),
        usd(sums.cost),
        or_blank(Some(sums.charge).filter(|charge| *charge > 0.0), usd),
    ]
}

pub fn tenants(view: &View) -> Table {
    let mut tenants = Vec::from_iter(&view.history.tenants);
    tenants.sort_by(|a, b| b.1.sums.cost.total_cmp(&a.1.sums.cost));
    let more = (tenants.len() > MOST_ROWS).then(|| {
        format!(
            " These are the {MOST_ROWS} that cost most, of {}.",
            tenants.len()
        )
    });
    tenants.truncate(MOST_ROWS);
    let row = |&(name, activity): &(&String, _)| {
        Vec::from_iter([name.clone()].into_iter().chain(of_requests(activity)))
    };
    let link = |(name, _): &(&String, _)| {
        view.query
            .link(|query| query.filter.tenant = Some(name.to_string()))
    };
    let header = [&["Tenant"], &OF_REQUESTS[..]].concat();
    without_blank_columns(Table {
        note: format!(
            "Prompt tokens include cached ones. Choose a tenant to see its history.{}",
            more.unwrap_or_default()
        ),
        links: tenants.iter().map(link).collect(),
        ..Table::new(&view.priced("By tenant"), 1, &header).with(tenants.iter().map(row))
    })
}

pub fn models(view: &View) -> Option<Table> {
    let models = Some(&view.history.models).filter(|models| models.len() > 1)?;
    let row = |(name, activity): (&String, &Activity)| {
        let cost = (activity
            .time
            .usd_per_million(TokenKind::Output, Basis::AllIn))
        .filter(|_| view.tenant().is_none());
        Vec::from_iter(
            [name.clone()]
                .into_iter()
                .chain(of_requests(activity))
                .chain([or_blank(cost, usd)]),
        )
    };
    let link = |name: &String| {
        view.query
            .link(|query| query.filter.model = Some(name.clone()))
    };
    let header = [
        &["Model"],
        &OF_REQUESTS[..],
        &["A million output tokens, all-in"],
    ]
    .concat();
    Some(without_blank_columns(Table {
        note: "Models that share a device share its idle time equally.".into(),
        links: models.keys().map(link).collect(),
        ..Table::new(&view.priced("By model"), 1, &header).with(models.iter().map(row))
    }))
}

pub fn budgets(view: &View) -> Table {
    let mut budgets = Vec::from_iter(
        view.status
            .budgets
            .iter()
            .filter(|(tenant, _)| view.tenant().is_none_or(|name| name == &**tenant)),
    );
    let left = |budget: &Budget| brim_meter::ratio(budget.remaining(), budget.most).unwrap_or(0.0);
    budgets.sort_by(|a, b| left(&a.1).total_cmp(&left(&b.1)));
    let row = |(tenant, budget): &(std::sync::Arc<str>, Budget)| {
        let lasts = match budget.runs_out(view.now) {
            _ if budget.remaining() == 0.0 => format!("spent until {}", budget.renews),
            Some(at) => format!("runs out {}", moment(at)),
            None => format!("lasts the {}", budget.period),
        };
        [
            tenant.to_string(),
            format!("{} a {}", usd(budget.most), budget.period),
            usd(budget.spent),
            usd(budget.remaining()),
            percent(left(budget)),
            lasts,
        ]
    };
    let header = [
        "Tenant",
        "Budget",
        "Spent",
        "Left",
        "Share left",
        "At this pace",
    ];
    Table {
        note: "For this day or month in UTC, on this server, with the emptiest first. A budget counts charges, or costs if there is no price list.".into(),
        ..Table::new(&view.priced("Budgets"), 1, &header).with(budgets.into_iter().take(MOST_ROWS).map(row))
    }
}

pub fn moment(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

pub fn jobs(title: &str, jobs: &[Job]) -> Table {
    let row = |job: &Job| {
        let (counts, at) = (job.request_counts, |seconds| {
            Timestamp::from_second(seconds)
                .map(moment)
                .unwrap_or_default()
        });
        let state = [
            Some(job.status.name().replace('_', " ")),
            job.at_risk.then(|| "may miss its window".into()),
            job.waiting_for.clone(),
        ];
        [
            job.id.clone(),
            job.tenant.clone(),
            Vec::from_iter(state.into_iter().flatten()).join("; "),
            format!(
                "{} of {}",
                count(counts.completed as f64),
                count(counts.total as f64)
            ),
            count(counts.failed as f64),
            at(job.created_at),
            job.expected_at.map(at).unwrap_or_default(),
            usd(job.usage.cost),
            or_blank(job.usage.charge, usd),
        ]
    };
    let header = [
        "Job",
        "Tenant",
        "State",
        "Answered",
        "Failed",
        "Created",
        "Expected (estimate)",
        "Cost",
        "Charge",
    ];
    without_blank_columns(Table::new(title, 3, &header).with(jobs.iter().map(row)))
}

pub fn ending(entry: &Entry) -> &'static str {
    let found = ENDINGS.iter().find(|(ending, _)| *ending == entry.ending());
    found.map_or("", |(_, words)| words)
}

/// An id also opens a stored response, so only `is_private` readers get links.
pub fn receipts(view: &View, is_private: bool) -> Table {
    let mut latest = Vec::new();
    for model in view.models() {
        let theirs = (model.latest.iter()).filter(|entry| {
            view.tenant()
                .is_none_or(|name| name == &*entry.labels.tenant)
        });
        latest.extend(theirs.map(|entry| (entry, &model.deployment.model)));
    }
    latest.sort_by_key(|(entry, _)| -entry.ended_ms);
    latest.truncate(RECEIPTS_SHOWN);
    let row = |&(entry, model): &(&Entry, &String)| {
        let (bill, receipt) = (&entry.bill, &entry.bill.receipt);
        let if_answered = |text: String| {
            if bill.is_answered() {
                text
            } else {
                String::new()
            }
        };
        let ended = Timestamp::from_millisecond(entry.ended_ms).unwrap_or_default();
        [
            ended.strftime("%H:%M:%S UTC").to_string(),
            entry.labels.tenant.to_string(),
            if view.status.models.len() > 1 {
                model.clone()
            } else {
                String::new()
            },
            ending(entry).into(),
            if_answered(count(bill.tokens.prompt as f64)),
            if_answered(count(bill.tokens.output as f64)),
            if_answered(time(receipt.ttft_ms)),
            or_blank((bill.tokens.output > 1).then_some(receipt.tpot_ms), time),
            usd(bill.cost),
            if_answered(usd(receipt.serial_cost)),
            or_blank(receipt.charge, usd),
        ]
    };
    let link = |(entry, _): &(&Entry, _)| {
        view.query
            .link(|query| query.find = Some(entry.id.simple().to_string()))
    };
    let header = [
        "Ended",
        "Tenant",
        "Model",
        "Outcome",
        "Prompt tokens",
        "Output tokens",
        "TTFT",
        "TPOT",
        "Cost",
        "Alone (estimate)",
        "Charge",
    ];
    without_blank_columns(Table {
        links: latest.iter().filter(|_| is_private).map(link).collect(),
        ..Table::new(&view.priced("Recent receipts"), 4, &header).with(latest.iter().map(row))
    })
}
