use std::collections::HashMap;
use std::path::Path;

use brim_ledger::*;
use brim_meter::{Prices, Rates};
use tempfile::tempdir;

use crate::formats::rows;
use crate::rig::*;

const LISTED: Prices = Prices {
    rates: Some(Rates {
        prompt: 0.3,
        cached: 0.1,
        output: 0.7,
        priority: 2.0,
        flex: 0.5,
    }),
    ..PRICES
};

/// A hundred flex requests, each charged for 68 uncached, 32 cached and 15 output tokens, of which it got 10.
fn write(path: &Path, start: i64) {
    let entries = (0..100).map(|index| {
        let mut entry = entry(start + index, ["a", "flex", "", ""], 0.1);
        entry.prices = LISTED;
        entry.bill.charge([100.0, 32.0, 15.0], &LISTED, "flex");
        entry
    });
    write_run(path, ("one", "small"), start, 60, &Vec::from_iter(entries));
}

fn bill(path: &Path, question: Question) -> anyhow::Result<Vec<HashMap<String, String>>> {
    let mut csv = Vec::new();
    let focus = Some(FocusBasis::Charge);
    report(&[path], Question { focus, ..question }).write_focus(&billing(), &mut csv)?;
    Ok(rows(&csv))
}

#[test]
fn a_bill_has_a_row_for_each_price_and_older_totals_have_one_for_all_their_tokens() {
    let (folder, start) = (tempdir().unwrap(), ms("2026-12-01T00:00Z"));
    let path = folder.path().join("a.db");
    write(&path, start);
    take_back_to_the_third_format(&path);
    write(&path, start + 1440 * MINUTE_MS);
    let rows = bill(&path, question("tenant")).unwrap();
    let columns = ["SkuId", "ConsumedQuantity", "ListUnitPrice"];
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| columns.map(|name| &*row[name]))),
        [
            ["small:flex:all", "11000.0", "0.155"],
            ["small:flex:uncached", "6800.0", "0.15"],
            ["small:flex:cached", "3200.0", "0.05"],
            ["small:flex:output", "1500.0", "0.35"],
        ]
    );
    let billed = rows
        .iter()
        .map(|row| row["BilledCost"].parse::<f64>().unwrap());
    assert_near(
        1e6 * billed.sum::<f64>(),
        1e6 * sum(&json(&[&path], question("tenant")), &["a"], "charge"),
    );
    let names = [
        "ProviderName",
        "InvoiceIssuerName",
        "BillingAccountId",
        "BillingAccountName",
    ];
    assert_eq!(
        names.map(|name| &*rows[0][name]),
        ["Acme", "Acme", "4711", "Platform"]
    );
}

#[test]
fn a_bill_by_the_price_list_needs_charges_and_spreads_nothing() {
    let (folder, start) = (tempdir().unwrap(), ms("2026-12-01T00:00Z"));
    let path = folder.path().join("a.db");
    write_run(
        &path,
        ("one", "small"),
        start,
        1,
        &[entry(start, ["a", "default", "", ""], 1.0)],
    );
    let ask = |spread, rates| {
        bill(
            &path,
            Question {
                spread,
                rates,
                ..question("tenant")
            },
        )
    };
    for (spread, rates, words) in [(false, None, "[rates]"), (true, LISTED.rates, "--spread")] {
        assert!(ask(spread, rates).unwrap_err().to_string().contains(words));
    }
    assert_eq!(ask(false, LISTED.rates).unwrap()[2]["ListUnitPrice"], "0.7");
}
