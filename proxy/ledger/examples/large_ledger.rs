//! Writes a made-up month that ends now, for timing reports and history: `large_ledger FILE REQUESTS USERS`.

use std::time::Duration;

use anyhow::{Result, bail};
use brim_ledger::{About, Backlog, Entry, Labels, Options, RunRecord, Writer};
use brim_meter::*;

const MINUTES: usize = 30 * 1440;
const TENANTS: usize = 20;
/// Of each minute.
const BUSY_SECONDS: f64 = 40.0;
const PRICES: Prices = Prices {
    rates: Some(Rates {
        prompt: 0.2,
        cached: 0.02,
        output: 0.8,
        priority: 2.0,
        flex: 0.5,
    }),
    ..Prices::rented(2.5, PriceSource::Example, [100.0, 500.0])
};

fn main() -> Result<()> {
    let [_, path, requests, users] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give a file, a count of requests and a count of users");
    };
    let (requests, users): (usize, usize) = (requests.parse()?, users.parse()?);
    let profile: Profile = serde_json::from_str(include_str!(
        "../../../loadtest/planner/tests/fixtures/profile-1.json"
    ))?;
    let start = jiff::Timestamp::now().as_millisecond() - 60_000 * MINUTES as i64;
    let runs = [RunRecord {
        key: 0,
        about: About {
            model: profile.model.clone(),
            device: profile.device.clone(),
            place: None,
            revision: None,
            asked_revision: None,
            prices: PRICES,
            profile: Some(profile.clone()),
        },
        started_ms: start,
        ended_ms: None,
    }];
    let mut writer = Writer::open(&Options {
        path: path.into(),
        replica: "made-up".into(),
        ..Options::default()
    })?;
    let (mut random, mut backlog, mut held) = (fastrand::Rng::with_seed(1), Backlog::default(), 0);
    for minute in 0..MINUTES {
        let at = start + 60_000 * minute as i64;
        let count = requests * (minute + 1) / MINUTES - requests * minute / MINUTES;
        for _ in 0..count {
            let user = random.usize(..users);
            let bill = bill(&profile, BUSY_SECONDS / count as f64, &mut random);
            backlog.add_time(0, at, work(&bill));
            backlog.add_request(0, entry(at, user, bill));
        }
        for (state, seconds) in [
            (State::Busy, BUSY_SECONDS),
            (State::Idle, 60.0 - BUSY_SECONDS),
        ] {
            let power = EnergyMeter::default().power(state, &PRICES);
            backlog.add_time(0, at, Totals::of_time(state, seconds, power, PRICES.source));
        }
        held += count;
        if held > 5000 || minute % 5000 == 0 || minute + 1 == MINUTES {
            writer.commit(&runs, &std::mem::take(&mut backlog), at + 60_000)?;
            writer.roll_up(at)?;
            held = 0;
        }
    }
    Ok(())
}

fn bill(profile: &Profile, seconds: f64, random: &mut fastrand::Rng) -> Bill {
    let tokens = Tokens {
        prompt: random.usize(100..900),
        cached: 64,
        output: random.usize(2..200),
    };
    let mut priced = PricedUsage::default();
    priced.add(seconds, EnergyMeter::default().power(State::Busy, &PRICES));
    priced.usage = RequestUsage {
        flops: Work::of_request(tokens).flops(&profile.shape),
        device_seconds: seconds,
        unbatched_seconds: 6.0 * seconds,
        ..RequestUsage::default()
    };
    // Latencies span a factor of 100, so that their histograms are as wide as real ones.
    let mut spread =
        |least_ms: f64| Duration::from_secs_f64(least_ms / 1e3 * 100f64.powf(random.f64()));
    let (mut pace, ttft) = (Pace::new(Duration::ZERO), spread(22.0));
    pace.token(ttft);
    pace.token(ttft + spread(1.0) * (tokens.output as u32 - 1));
    let targets = Targets {
        ttft: Duration::from_secs(2),
        tpot: Duration::from_millis(100),
    };
    let biller = Biller {
        shape: &profile.shape,
        prices: &PRICES,
        limits: BatchLimits {
            window_positions: None,
            states: None,
            sequences: 64,
            step_tokens: 256,
            kv_positions: 1 << 20,
            step_time: Duration::MAX,
        },
        step_time: &profile.step_seconds,
    };
    biller.bill(tokens, &priced, (&pace, targets), "default")
}

/// Half of a request's time goes to its prompt.
fn work(bill: &Bill) -> Totals {
    let (tokens, seconds) = (bill.tokens, bill.receipt.device_seconds);
    let mut totals = Totals {
        steps: tokens.output as f64 / 8.0,
        step_sequences: tokens.output as f64,
        flops: bill.receipt.useful_flops as f64,
        arithmetic_seconds: seconds,
        ..Totals::default()
    };
    let counts = [tokens.prompt - tokens.cached, tokens.output];
    for (kind, count) in TokenKind::ALL.into_iter().zip(counts) {
        let [tokens, busy, full_batch, serial] = totals.of_kind(kind);
        (*tokens, *busy) = (count as f64, seconds / 2.0);
        (*full_batch, *serial) = (bill.full_batch_seconds / 2.0, bill.serial_seconds / 2.0);
    }
    totals
}

fn entry(at_ms: i64, user: usize, bill: Bill) -> Entry {
    Entry {
        id: uuid::Uuid::now_v7(),
        arrived_ms: at_ms,
        ended_ms: at_ms,
        labels: Labels {
            tenant: format!("tenant-{}", user % TENANTS).into(),
            class: "default".into(),
            user: format!("user-{user}").into(),
            tags: format!(r#"{{"app":"app-{}"}}"#, user % 50).into(),
        },
        outcome: "stop".into(),
        cause: None,
        prices: PRICES,
        bill,
    }
}
