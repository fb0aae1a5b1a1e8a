use brim_meter::*;
use brim_step::Ceilings;

use crate::rig::*;

fn split(step: Observed, limits: &BatchLimits) -> Totals {
    let peaks = Ceilings {
        flops_per_second: 3e11,
        bytes_per_second: 4e10,
    };
    let model = fitted();
    let mut totals = Losses {
        model: model.current(),
        limits,
        most_rows: 2048,
        shape: &SMOLLM2_135M,
        peaks: Some(peaks),
    }
    .split(step);
    totals += time(State::Busy, step.seconds, &PRICES);
    Totals {
        flops: step.work.flops(&SMOLLM2_135M) as f64,
        ..totals
    }
}

#[test]
fn a_batch_limit_loses_what_the_requests_that_waited_would_have_won() {
    let seconds = |count| roofline(decodes(count, 100)).as_secs_f64();
    let step = Observed {
        work: decodes(2, 100),
        sequences: 2,
        seconds: seconds(2),
        starved_seconds: 0.0,
        demand: 3.0,
        held: Held::ByLimit,
    };
    let totals = split(
        step,
        &BatchLimits {
            sequences: 2,
            ..LIMITS
        },
    );
    assert_near(totals.limit_seconds, seconds(2) - seconds(6) / 3.0, 0.02);
    let first = Diagnosis::of(&totals).remedies[0];
    assert_eq!(first.cause, "batch_limit");
    assert_near(first.usd, 0.001 * totals.limit_seconds, 1e-9);
}

#[test]
fn the_waterfall_always_sums_to_the_bill() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..100 {
        let sequences = random.usize(1..100);
        let work = decodes(sequences, random.usize(..8000))
            + Work::positions(0, random.usize(..2) * random.usize(..3000));
        let seconds = roofline(work).as_secs_f64() * 3.0 * random.f64();
        let held = [Held::ByLimit, Held::ByKv, Held::ByTarget][random.usize(..3)];
        let mut totals = split(
            Observed {
                work,
                sequences,
                seconds,
                starved_seconds: seconds * random.f64(),
                demand: 1.0 + 20.0 * random.f64(),
                held,
            },
            &LIMITS,
        );
        totals += time(State::Idle, random.f64(), &PRICES);
        totals += time(State::Stalled, random.f64(), &PRICES);
        totals.wasted_flops = 1.2 * random.f64() * totals.flops;
        let parts = Diagnosis::of(&totals).waterfall;
        assert!(parts.iter().all(|part| part.usd >= 0.0));
        assert_near(parts.iter().map(|part| part.usd).sum(), totals.usd(), 1e-9);
    }
}

#[test]
fn a_lone_decode_waits_for_its_weights_and_its_cache_and_half_of_that_can_be_won() {
    let work = decodes(1, 4000);
    let step = Observed {
        work,
        sequences: 1,
        seconds: roofline(work).as_secs_f64(),
        starved_seconds: 0.0,
        demand: 1.0,
        held: Held::ByTarget,
    };
    let totals = split(
        step,
        &BatchLimits {
            kv_positions: 4001,
            ..LIMITS
        },
    );
    // 134,479,872 weights of two bytes, and 23,040 bytes of cache for each position.
    let reading = (2.0 * 134_479_872.0 + 4001.0 * 23_040.0) / 4e10;
    assert_near(
        totals.memory_seconds + totals.arithmetic_seconds,
        reading,
        1e-9,
    );
    assert_near(totals.kernel_seconds, step.seconds - reading, 1e-6);
    let first = Diagnosis::of(&totals).remedies[0];
    assert_eq!(first.cause, "precision");
    assert_near(first.usd, 0.001 * totals.memory_seconds / 2.0, 1e-9);
}
