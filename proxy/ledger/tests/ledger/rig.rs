use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use brim_ledger::*;
use brim_meter::*;
use serde_json::Value;

/// A cent a second.
pub const PRICES: Prices = Prices::rented(36.0, PriceSource::Configured, [5.0, 20.0]);
pub const MINUTE_MS: i64 = 60_000;

pub fn ms(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

pub fn options(path: &Path) -> Options {
    Options {
        path: path.into(),
        replica: "one".into(),
        keep: Duration::from_secs(3600),
        ..Options::default()
    }
}

/// On the server's first device.
pub fn about(model: &str) -> About {
    About {
        model: model.into(),
        device: "CPU".into(),
        place: None,
        revision: None,
        asked_revision: None,
        prices: PRICES,
        profile: Some(profile(model)),
    }
}

pub fn about_at(model: &str, place: &str) -> About {
    About {
        place: Some(place.into()),
        ..about(model)
    }
}

/// Its key is 0.
pub fn one_run(about: About, started_ms: i64) -> [RunRecord; 1] {
    [RunRecord {
        key: 0,
        about,
        started_ms,
        ended_ms: None,
    }]
}

pub fn start(path: &Path) -> (Recorder, Run) {
    let recorder = Recorder::start(options(path)).unwrap();
    let run = recorder.begin_run(about("small"));
    (recorder, run)
}

pub fn is_committed(run: &Run, entry: Entry) -> bool {
    let (committed, commit) = mpsc::channel();
    run.request(entry, move || committed.send(()).unwrap());
    commit.recv().is_ok()
}

/// Says whether a request of one second was committed.
pub fn record(run: &Run, tenant: &str) -> bool {
    is_committed(run, entry(now(), [tenant, "default", "", ""], 1.0))
}

#[track_caller]
pub fn until(is_done: impl Fn() -> bool) {
    for _ in 0..3000 {
        if is_done() {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    panic!("the ledger never caught up");
}

pub fn until_written(recorder: &Recorder) {
    until(|| recorder.unwritten_requests() == 0.0 && !recorder.is_failing());
}

pub fn time(state: State, seconds: f64) -> Totals {
    let power = EnergyMeter::default().power(state, &PRICES);
    Totals::of_time(state, seconds, power, PRICES.source)
}

/// Three requests, of which one is flex, as the first release wrote them.
pub fn write_first_format(path: &Path) {
    let connection = rusqlite::Connection::open(path).unwrap();
    (connection.execute_batch(include_str!("../fixtures/ledger-1.sql"))).unwrap();
}

pub fn profile(model: &str) -> Profile {
    let json = include_str!("../../../../loadtest/planner/tests/fixtures/profile-1.json");
    Profile {
        model: model.into(),
        ..serde_json::from_str(json).unwrap()
    }
}

/// 100 tokens in, 32 of them cached, and 10 out.
pub fn entry(ended_ms: i64, [tenant, class, user, tags]: [&str; 4], seconds: f64) -> Entry {
    let (profile, tokens) = (
        profile(""),
        Tokens {
            prompt: 100,
            cached: 32,
            output: 10,
        },
    );
    let limits = BatchLimits {
        window_positions: None,
        states: None,
        sequences: 8,
        step_tokens: 256,
        kv_positions: 1 << 20,
        step_time: Duration::from_secs(1),
    };
    let priced = PricedUsage {
        usage: RequestUsage {
            flops: Work::of_request(tokens).flops(&profile.shape) + 12,
            padding_flops: 5,
            recomputed_flops: 4,
            device_seconds: seconds,
            ..RequestUsage::default()
        },
        joules: 20.0 * seconds,
        cost: PRICES.usd(seconds, 0.0),
        ..PricedUsage::default()
    };
    let biller = Biller {
        shape: &profile.shape,
        prices: &PRICES,
        limits,
        step_time: &profile.step_seconds,
    };
    Entry {
        id: uuid::Uuid::new_v4(),
        arrived_ms: ended_ms - 1000,
        ended_ms,
        labels: Labels {
            tenant: tenant.into(),
            class: class.into(),
            user: user.into(),
            tags: tags.into(),
        },
        outcome: "stop".into(),
        cause: None,
        prices: PRICES,
        bill: biller.bill(
            tokens,
            &priced,
            (
                &Pace::new(Duration::ZERO),
                Targets {
                    ttft: Duration::MAX,
                    tpot: Duration::MAX,
                },
            ),
            class,
        ),
    }
}

/// A run of whole minutes, in each of which one second is stalled and what the requests leave is idle.
pub fn write_run(
    path: &Path,
    (replica, model): (&str, &str),
    start_ms: i64,
    minutes: i64,
    entries: &[Entry],
) -> Writer {
    let mut backlog = Backlog::default();
    let options = Options {
        replica: replica.into(),
        ..options(path)
    };
    let mut writer = Writer::open(&options).unwrap();
    for at in (0..minutes).map(|minute| start_ms + minute * MINUTE_MS) {
        let within = entries
            .iter()
            .filter(|entry| (at..at + MINUTE_MS).contains(&entry.ended_ms));
        let busy: f64 = within.map(|entry| entry.bill.receipt.device_seconds).sum();
        for (state, seconds) in [
            (State::Busy, busy),
            (State::Stalled, 1.0),
            (State::Idle, 59.0 - busy),
        ] {
            backlog.add_time(0, at, time(state, seconds));
        }
        backlog.add_time(
            0,
            at,
            Totals {
                prompt_seconds: 0.25 * busy,
                output_seconds: 0.75 * busy,
                demand_seconds: busy,
                ..Totals::default()
            },
        );
    }
    entries
        .iter()
        .for_each(|entry| assert!(backlog.add_request(0, entry.clone())));
    let runs = one_run(about(model), start_ms);
    writer
        .commit(&runs, &backlog, start_ms + minutes * MINUTE_MS)
        .unwrap();
    writer
}

pub fn question(by: &str) -> Question {
    Question {
        by: by.split(',').map(|name| name.parse().unwrap()).collect(),
        period: Period::new(None, None, "UTC").unwrap(),
        spread: false,
        invoice_usd: None,
        allows_partial: false,
        prices: None,
        rates: None,
        focus: None,
        now_ms: i64::MAX,
    }
}

pub fn report(paths: &[&Path], question: Question) -> Report {
    let paths: Vec<PathBuf> = paths.iter().map(Into::into).collect();
    Report::new(&Ledgers::open(&paths).unwrap(), question).unwrap()
}

pub fn json(paths: &[&Path], question: Question) -> Value {
    let mut written = Vec::new();
    report(paths, question).write_json(&mut written).unwrap();
    serde_json::from_slice(&written).unwrap()
}

/// Of a field, over the lines that have all of `values`.
pub fn sum(report: &Value, values: &[&str], field: &str) -> f64 {
    let lines = report["lines"].as_array().unwrap().iter();
    let has = |line: &&Value| {
        values
            .iter()
            .all(|value| line.as_object().unwrap().values().any(|own| own == value))
    };
    lines
        .filter(has)
        .map(|line| line[field].as_f64().unwrap())
        .sum()
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64) {
    assert!(
        (found - expected).abs() <= 1e-9 * expected.abs().max(1.0),
        "{found} is not {expected}"
    );
}

pub fn billing() -> Billing {
    Billing {
        provider: "Acme".into(),
        account_id: "4711".into(),
        account_name: "Platform".into(),
    }
}

/// Takes out all that format 4 added.
pub fn take_back_to_the_third_format(path: &Path) {
    let mut undo =
        "DROP TABLE outcomes; DROP TABLE interval_blocks; DELETE FROM totals WHERE level > 2;
        PRAGMA user_version = 3;"
            .to_owned();
    for line in include_str!("../../src/format-4.sql").lines() {
        if let ["ALTER", "TABLE", table, "ADD", "COLUMN", column, ..] =
            Vec::from_iter(line.split(' '))[..]
        {
            undo += &format!("ALTER TABLE {table} DROP COLUMN {column};");
        }
    }
    let connection = rusqlite::Connection::open(path).unwrap();
    connection.execute_batch(&undo).unwrap();
}
