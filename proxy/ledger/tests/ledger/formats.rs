use std::collections::HashMap;
use std::path::Path;

use brim_ledger::*;
use brim_meter::{State, TimeSource};
use tempfile::tempdir;

use crate::reports::three_hours;
use crate::rig::*;

pub fn rows(csv: &[u8]) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(csv)
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn a_ledger_of_the_first_format_opens_whole() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    write_first_format(&path);
    assert_reads_and_migrates_whole(&path, None);
}

#[test]
fn a_ledger_of_the_second_format_opens_whole() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    write_first_format(&path);
    let change = concat!(
        include_str!("../../src/format-2.sql"),
        "UPDATE runs SET revision = 'def456'; PRAGMA user_version = 2"
    );
    (rusqlite::Connection::open(&path)
        .unwrap()
        .execute_batch(change))
    .unwrap();
    assert_reads_and_migrates_whole(&path, Some("def456"));
}

/// It must have the first format's three requests.
fn assert_reads_and_migrates_whole(path: &Path, revision: Option<&str>) {
    let released = std::fs::read(path).unwrap();
    let expected: serde_json::Value =
        serde_json::from_str(include_str!("../fixtures/ledger-1.json")).unwrap();
    let report = json(&[path], question("tenant,class,user,tag"));
    for (field, amount) in expected.as_object().unwrap() {
        assert_near(sum(&report, &["requests"], field), amount.as_f64().unwrap());
    }
    // From the middle of a quarter hour, so that rows are read and not totals.
    let of_rows = || {
        let period = Period::new(Some("2026-12-25T20:50"), Some("2026-12-25T20:59"), "UTC");
        json(
            &[path],
            Question {
                period: period.unwrap(),
                ..question("revision")
            },
        )
    };
    let before = of_rows();
    assert_eq!(before["requests"]["requests"], 3);
    assert_eq!(before["lines"][0]["revision"].as_str(), revision);
    assert_near(
        before["device"]["busy_seconds"].as_f64().unwrap(),
        0.46089565,
    );
    assert_eq!(before["device"]["bypassed_seconds"], 0.0);
    assert_eq!(before["time_source"], "measured");
    assert_eq!(before["warnings"], serde_json::json!([]));
    let (ledgers, period) = (
        Ledgers::open(&[path.into()]).unwrap(),
        question("day").period,
    );
    assert_eq!(
        ledgers.arrivals(&period).unwrap().len(),
        2,
        "the third is flex"
    );
    assert!(ledgers.hardware(&period).unwrap().is_some());
    drop(ledgers);
    assert!(
        std::fs::read(path).unwrap() == released,
        "reading changed it"
    );

    let about = About {
        revision: Some("abc123".into()),
        ..about("small")
    };
    let (later, mut backlog) = (ms("2027-01-01T00:00Z"), Backlog::default());
    backlog.add_request(0, entry(later, ["new", "default", "", ""], 1.0));
    backlog.add_time(0, later, time(State::Bypassed, 2.0));
    let mut writer = Writer::open(&options(path)).unwrap();
    writer
        .commit(&one_run(about, later), &backlog, later + 1)
        .unwrap();
    assert_eq!(of_rows(), before);
    let migrated = json(&[path], question("tenant,revision"));
    for (field, amount) in expected.as_object().unwrap() {
        assert_near(
            sum(&migrated, &["default"], field),
            amount.as_f64().unwrap(),
        );
    }
    assert_eq!(sum(&migrated, &["abc123"], "requests"), 1.0);
    assert_eq!(sum(&migrated, &["abc123", "new"], "requests"), 1.0);
    assert_eq!(sum(&migrated, &["bypassed"], "device_seconds"), 2.0);

    drop(writer);
    let keeping_rows = Options {
        keep: std::time::Duration::MAX,
        ..options(path)
    };
    let id = "01a2aeffdbdf740a96d42a1656f3b6c0".parse().unwrap();
    let found = Recorder::start(keeping_rows).unwrap().find(id).unwrap();
    let receipt = found.unwrap().0.bill.receipt;
    assert!(receipt.has_flops && receipt.time_source == TimeSource::Measured);
}

#[test]
fn flex_is_left_out_of_attainment_in_totals_that_the_first_release_rolled_up() {
    for flex_met in [0, 1] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("a.db");
        write_first_format(&path);
        let change = format!(
            "DELETE FROM requests; UPDATE totals SET targets_met = {flex_met} WHERE class = 'flex'"
        );
        (rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch(&change))
        .unwrap();
        for (by, spread) in [("tenant", false), ("user,day", true)] {
            let question = || Question {
                spread,
                ..question(by)
            };
            let data = json(&[&path], question());
            for (field, count) in [
                ("requests", 3),
                ("requests_with_targets", 2),
                ("targets_met", 2),
            ] {
                assert_eq!(data["requests"][field], count);
                assert_eq!(sum(&data, &[], field), f64::from(count));
            }
            let text = report(&[&path], question()).text().unwrap();
            let mut rows = text
                .lines()
                .filter(|row| row.contains("│ requests") || row.contains("│ total"));
            assert!(
                rows.clone().count() > 1 && rows.all(|row| row.contains("100.0%")),
                "{text}"
            );
        }
    }
}

#[test]
fn a_file_that_is_no_ledger_of_ours_is_named_and_left_alone() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    let database = |sql: &str| {
        rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch(sql)
            .unwrap()
    };
    let cases: [(&dyn Fn(), &str); 3] = [
        (
            &|| std::fs::write(&path, "tenant,cost\n".repeat(50)).unwrap(),
            "not a database",
        ),
        (
            &|| database("CREATE TABLE notes (text)"),
            "another program's",
        ),
        (
            &|| database("PRAGMA application_id = 0x6272696d; PRAGMA user_version = 99"),
            "format 99, from a later brim",
        ),
    ];
    for (make, words) in cases {
        make();
        let before = std::fs::read(&path).unwrap();
        let errors = [
            Ledgers::open(std::slice::from_ref(&path)).err(),
            Writer::open(&options(&path)).err(),
        ];
        assert!(
            errors
                .iter()
                .all(|error| format!("{:#}", error.as_ref().unwrap()).contains(words)),
            "{errors:?}"
        );
        assert_eq!(std::fs::read(&path).unwrap(), before);
        std::fs::remove_file(&path).unwrap();
    }
    assert!(Ledgers::open(std::slice::from_ref(&path)).is_err() && !path.exists());
}

#[test]
fn names_stay_text_in_a_spreadsheet() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    let (report, mut csv) = (report(&[&path], question("tenant,user")), Vec::new());
    report.write_csv(&mut csv).unwrap();
    assert_eq!(
        ["tenant", "user", "cost"].map(|column| rows(&csv)[0][column].clone()),
        ["'=1+1", "<b>", "0.3"]
    );
    assert!(report.text().unwrap().contains(" =1+1 "));
}

#[test]
fn focus_has_the_columns_and_types_that_version_1_2_requires() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.db");
    three_hours(&path);
    let period = Period::new(None, None, "America/New_York").unwrap();
    let mut csv = Vec::new();
    report(
        &[&path],
        Question {
            period,
            invoice_usd: Some(100.0),
            focus: Some(FocusBasis::Cost),
            ..question("tenant,tag")
        },
    )
    .write_focus(&billing(), &mut csv)
    .unwrap();
    let rows = rows(&csv);
    for row in &rows {
        for column in ["BilledCost", "EffectiveCost", "ListCost", "ContractedCost"] {
            assert!(row[column].parse::<f64>().is_ok() && !row[column].contains(['e', '+']));
        }
        for column in [
            "BillingAccountId",
            "BillingAccountName",
            "InvoiceIssuerName",
            "ProviderName",
            "PublisherName",
            "ServiceName",
            "ChargeDescription",
        ] {
            assert!(!row[column].is_empty());
        }
        let times = [
            "BillingPeriodStart",
            "ChargePeriodStart",
            "ChargePeriodEnd",
            "BillingPeriodEnd",
        ]
        .map(|column| &row[column]);
        assert!(times.is_sorted() && times[1] < times[2]);
        assert!(times.iter().all(|time| time.len() == 20
            && jiff::civil::DateTime::strptime("%Y-%m-%dT%H:%M:%SZ", time).is_ok()));
        assert_eq!(
            [times[0], times[3]],
            ["2026-11-01T04:00:00Z", "2026-12-01T05:00:00Z"]
        );
        assert_eq!(
            ["BillingCurrency", "ServiceCategory", "ChargeClass"].map(|column| &*row[column]),
            ["USD", "AI and Machine Learning", ""]
        );
        let is_usage = row["ChargeCategory"] == "Usage";
        assert!(is_usage || row["ChargeCategory"] == "Adjustment");
        for (quantity, unit) in [
            ("PricingQuantity", "PricingUnit"),
            ("ConsumedQuantity", "ConsumedUnit"),
        ] {
            assert_eq!(
                [row[quantity].parse::<f64>().is_ok(), !row[unit].is_empty()],
                [is_usage; 2]
            );
        }
    }
    assert_near(
        rows.iter()
            .map(|row| row["BilledCost"].parse::<f64>().unwrap())
            .sum(),
        100.0,
    );
    assert_eq!(rows[0]["SubAccountName"], "'=1+1");
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&rows[1]["Tags"]).unwrap()["app"],
        "a;b"
    );
}
