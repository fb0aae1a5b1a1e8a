//! Writes a made-up month for timing reports: `large_ledger FILE REQUESTS USERS`.

use std::time::Duration;

use anyhow::{Result, bail};
use brim_ledger::{About, Backlog, Entry, Labels, Options, RunRecord, Writer};
use brim_meter::*;

const MINUTES: usize = 30 * 1440;
const TENANTS: usize = 20;

fn main() -> Result<()> {
    let [_, path, requests, users] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give a file, a count of requests and a count of users");
    };
    let (requests, users): (usize, usize) = (requests.parse()?, users.parse()?);
    let profile: Profile = serde_json::from_str(include_str!(
        "../../../loadtest/planner/tests/fixtures/profile-1.json"
    ))?;
    let prices = Prices::rented(2.5, PriceSource::Example, [100.0, 500.0]);
    let (tokens, seconds) = (
        Tokens {
            prompt: 500,
            cached: 64,
            output: 100,
        },
        (40 * MINUTES) as f64 / requests as f64,
    );
    let priced = PricedUsage {
        usage: RequestUsage {
            flops: Work::of_request(tokens).flops(&profile.shape),
            device_seconds: seconds,
            ..RequestUsage::default()
        },
        joules: 500.0 * seconds,
        cost: prices.usd(seconds, 0.0),
        modelled_energy: false,
    };
    let limits = BatchLimits {
        window_positions: None,
        states: None,
        sequences: 64,
        step_tokens: 256,
        kv_positions: 1 << 20,
        step_time: Duration::MAX,
    };
    let biller = Biller {
        shape: &profile.shape,
        prices: &prices,
        limits,
        step_time: &profile.step_seconds,
    };
    let bill = biller.bill(
        tokens,
        &priced,
        (
            &Pace::new(Duration::ZERO),
            Targets {
                ttft: Duration::MAX,
                tpot: Duration::MAX,
            },
        ),
        "default",
    );

    let start = "2026-11-01T00:00Z"
        .parse::<jiff::Timestamp>()?
        .as_millisecond();
    let options = Options {
        path: path.into(),
        replica: "made-up".into(),
        ..Options::default()
    };
    let runs = [RunRecord {
        key: 0,
        about: About {
            model: profile.model.clone(),
            device: profile.device.clone(),
            place: None,
            revision: None,
            asked_revision: None,
            prices,
            profile: Some(profile),
        },
        started_ms: start,
        ended_ms: None,
    }];
    let mut writer = Writer::open(&options)?;
    let (mut random, mut backlog, mut held) = (fastrand::Rng::with_seed(1), Backlog::default(), 0);
    for minute in 0..MINUTES {
        let at = start + 60_000 * minute as i64;
        for _ in requests * minute / MINUTES..requests * (minute + 1) / MINUTES {
            let user = random.usize(..users);
            let labels = Labels {
                tenant: format!("tenant-{}", user % TENANTS).into(),
                class: "default".into(),
                user: format!("user-{user}").into(),
                tags: format!(r#"{{"app":"app-{}"}}"#, user % 50).into(),
            };
            let entry = Entry {
                id: uuid::Uuid::now_v7(),
                arrived_ms: at,
                ended_ms: at,
                labels,
                outcome: "stop".into(),
                prices,
                bill,
            };
            backlog.add_request(0, entry);
            held += 1;
        }
        for (state, seconds) in [(State::Busy, 40.0), (State::Idle, 20.0)] {
            backlog.add_time(
                0,
                at,
                Totals::of_time(
                    state,
                    seconds,
                    EnergyMeter::default().power(state, &prices),
                    prices.source,
                ),
            );
        }
        if held > 5000 || minute % 5000 == 0 || minute + 1 == MINUTES {
            writer.commit(&runs, &std::mem::take(&mut backlog), at + 60_000)?;
            held = 0;
        }
    }
    Ok(())
}
