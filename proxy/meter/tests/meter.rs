use std::time::Duration;

use brim_meter::*;
use brim_step::ModelShape;
use proptest::prelude::*;

const SMOLLM2_135M: ModelShape = ModelShape {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    head_size: 64,
    vocabulary: 49_152,
    context: 8192,
    weight_bytes: 2,
};

const PRICES: Prices = Prices {
    usd_per_hour: 3.6,
    source: PriceSource::Configured,
    idle_watts: 5.0,
    busy_watts: 20.0,
};

const LIMITS: BatchLimits = BatchLimits {
    sequences: 64,
    step_tokens: 512,
    kv_positions: 1 << 20,
    step_time: Duration::from_secs(10),
};

fn tokens(prompt: usize, cached: usize, output: usize) -> Tokens {
    Tokens {
        prompt,
        cached,
        output,
    }
}

fn decodes(count: usize, context: usize) -> Work {
    let one = Work {
        samples: 1,
        ..Work::positions(context, 1)
    };
    std::iter::repeat_n(one, count).sum()
}

/// A device that waits 8 ms for its weights, which hides up to 8 rows of 1 ms each.
fn roofline(work: Work) -> Duration {
    let ms = work.rows.max(8) as f64
        + 4e-4 * work.pairs as f64
        + 6e-4 * work.kv_reads as f64
        + 0.2 * work.samples as f64;
    Duration::from_secs_f64(ms / 1e3)
}

fn fitted() -> StepTimeModel {
    let prompts = (0..8).map(|power| Work {
        samples: 1,
        ..Work::positions(0, 1 << power)
    });
    let others = [decodes(16, 0), decodes(8, 1000), Work::positions(1000, 16)];
    let measurements: Vec<_> = prompts.chain(others).map(|w| (w, roofline(w))).collect();
    StepTimeModel::fit(&measurements)
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not {expected}"
    );
}

#[test]
fn flops_match_the_worked_example() {
    let work = Work::of_request(tokens(128, 0, 128));
    let only = |work: Work| work.flops(&SMOLLM2_135M);
    assert_eq!(
        only(Work {
            rows: work.rows,
            ..Work::default()
        }),
        54_145_843_200
    );
    assert_eq!(
        only(Work {
            pairs: work.pairs,
            ..Work::default()
        }),
        2_256_076_800
    );
    assert_eq!(
        only(Work {
            samples: work.samples,
            ..Work::default()
        }),
        7_247_757_312
    );
    assert_eq!(only(work), 63_649_677_312);
}

#[test]
fn attention_pairs_follow_the_causal_triangle() {
    assert_eq!((Work::positions(0, 10) + Work::positions(0, 20)).pairs, 265);
    assert_eq!(Work::positions(0, 64).pairs, 2080);
    assert_eq!(
        (Work::positions(0, 25) + Work::positions(25, 39)).pairs,
        2080
    );
    assert_eq!(Work::of_request(tokens(64, 48, 1)).pairs, 904);
}

#[test]
fn the_model_finds_the_knee_and_extends_past_its_measurements() {
    let model = fitted();
    for work in [
        decodes(1, 200),
        decodes(6, 50),
        decodes(48, 700),
        Work::positions(3000, 512),
    ] {
        assert_near(
            model.current().predict(work),
            roofline(work).as_secs_f64(),
            0.02,
        );
    }
}

#[test]
fn a_lone_request_follows_large_batches_only_through_a_large_and_lasting_change() {
    for (slowness, lone_slowness) in [(1.2, 1.0), (3.0, 3.0 / 1.3)] {
        let mut model = fitted();
        for step in 0..3000 {
            let work = decodes(40 + step % 24, 300);
            model.observe(work, roofline(work).mul_f64(slowness));
        }
        for (work, factor) in [
            (decodes(1, 200), lone_slowness),
            (decodes(50, 300), slowness),
        ] {
            assert_near(
                model.current().predict(work),
                factor * roofline(work).as_secs_f64(),
                0.1,
            );
        }
    }
}

#[test]
fn the_model_is_back_within_five_seconds_of_a_change_of_speed() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut model = fitted();
    for slowness in [1.0, 2.0, 1.0] {
        let (mut seconds, mut errors) = (0.0, Vec::new());
        while seconds < 8.0 {
            let work = decodes(random.usize(1..8), 200)
                + Work::positions(0, random.usize(..3) * random.usize(..100));
            let elapsed = roofline(work).mul_f64(slowness * (0.95 + 0.1 * random.f64()));
            if seconds > 5.0 {
                errors.push((model.current().predict(work) / elapsed.as_secs_f64() - 1.0).abs());
            }
            model.observe(work, elapsed);
            seconds += elapsed.as_secs_f64();
        }
        errors.sort_by(f64::total_cmp);
        assert!(
            errors[errors.len() / 2] < 0.05 && errors[errors.len() - 1] < 0.15,
            "{errors:?}"
        );
    }
}

#[test]
fn the_model_learns_a_change_that_drift_cannot_explain() {
    let slower_kv = |work: Work| roofline(work) + Duration::from_micros(2 * work.kv_reads);
    let mut random = fastrand::Rng::with_seed(3);
    let mut model = fitted();
    for _ in 0..3000 {
        let work = decodes(random.usize(1..64), random.usize(..2000));
        model.observe(work, slower_kv(work).mul_f64(0.95 + 0.1 * random.f64()));
    }
    for work in [decodes(32, 20), decodes(32, 1900), decodes(2, 100)] {
        assert_near(
            model.current().predict(work),
            slower_kv(work).as_secs_f64(),
            0.05,
        );
    }
}

#[test]
fn the_model_holds_through_a_long_noisy_day() {
    let (mut model, mut random) = (fitted(), fastrand::Rng::with_seed(4));
    for _ in 0..1_000_000 {
        let work = decodes(1, random.usize(..500));
        model.observe(work, roofline(work).mul_f64(0.5 + random.f64()));
    }
    for work in [decodes(1, 200), decodes(50, 300)] {
        assert_near(
            model.current().predict(work),
            roofline(work).as_secs_f64(),
            0.25,
        );
    }
}

#[test]
fn one_interrupted_step_barely_moves_the_model() {
    let (mut model, work) = (fitted(), decodes(8, 100));
    (0..50).for_each(|_| model.observe(work, roofline(work)));
    model.observe(work, Duration::from_secs(30));
    assert_near(
        model.current().predict(work),
        roofline(work).as_secs_f64(),
        0.06,
    );
}

#[test]
fn serial_time_is_the_sum_of_the_steps_taken_alone() {
    let mut steps = vec![
        Work::positions(16, 512),
        Work {
            samples: 1,
            ..Work::positions(528, 72)
        },
    ];
    steps.extend((600..649).map(|position| decodes(1, position)));
    let expected: Duration = steps.into_iter().map(roofline).sum();
    let found = fitted()
        .current()
        .serial_seconds(tokens(600, 16, 50), &LIMITS);
    assert_near(found, expected.as_secs_f64(), 0.01);
}

#[test]
fn a_full_batch_stops_at_whichever_limit_comes_first() {
    let (model, work) = (fitted(), decodes(1, 99));
    let among = |count: usize| roofline(decodes(count, 99)).as_secs_f64() / count as f64;
    for (limits, count) in [
        (LIMITS, 64),
        (
            BatchLimits {
                sequences: 2,
                ..LIMITS
            },
            2,
        ),
        (
            BatchLimits {
                step_tokens: 3,
                ..LIMITS
            },
            3,
        ),
        (
            BatchLimits {
                kv_positions: 400,
                ..LIMITS
            },
            4,
        ),
        (
            BatchLimits {
                step_time: roofline(decodes(5, 99)),
                ..LIMITS
            },
            5,
        ),
        (
            BatchLimits {
                step_time: Duration::from_millis(1),
                ..LIMITS
            },
            64,
        ),
    ] {
        assert_near(
            model.current().full_batch_seconds(work, 1, &limits),
            among(count),
            0.03,
        );
    }
}

#[test]
fn a_receipt_splits_useful_wasted_and_saved_flops() {
    let ms = Duration::from_millis;
    let biller = Biller {
        shape: SMOLLM2_135M,
        prices: PRICES,
        limits: LIMITS,
    };
    let flops = |tokens| Work::of_request(tokens).flops(&SMOLLM2_135M);
    let tab = Tab {
        admitted: Some(ms(1010)),
        cached_tokens: 48,
        flops: flops(tokens(64, 48, 5)),
        device_seconds: 0.5,
        joules: 10.0,
        cost: 0.0005,
        modelled_energy: true,
    };
    let mut pace = Pace::new(ms(1000));
    [1100, 1110, 1190]
        .into_iter()
        .for_each(|at| pace.token(ms(at)));
    let receipt = biller.receipt(
        tokens(64, 48, 3),
        &tab,
        (
            &pace,
            Targets {
                ttft: ms(200),
                tpot: ms(50),
            },
        ),
        fitted().current(),
    );

    assert_eq!(
        receipt.useful_flops + receipt.saved_flops,
        flops(tokens(64, 0, 3))
    );
    assert_eq!(
        receipt.wasted_flops,
        decodes(1, 66).flops(&SMOLLM2_135M) + decodes(1, 67).flops(&SMOLLM2_135M)
    );
    assert_eq!(receipt.joules, 10.0);
    assert_eq!(
        [
            receipt.queue_ms,
            receipt.ttft_ms,
            receipt.tpot_ms,
            receipt.longest_gap_ms
        ],
        [10.0, 100.0, 45.0, 80.0]
    );
    assert!(receipt.targets_met && receipt.full_batch_cost < receipt.serial_cost);
    assert!(!pace.meets(
        Targets {
            ttft: ms(200),
            tpot: ms(44)
        },
        3
    ));
    assert!(!pace.meets(
        Targets {
            ttft: ms(99),
            tpot: ms(50)
        },
        3
    ));
    assert!(pace.meets(
        Targets {
            ttft: ms(200),
            tpot: ms(0)
        },
        1
    ));
}

#[test]
fn recent_figures_cover_the_last_minute_only() {
    let spent = |tokens, busy: f64| Spent {
        tokens,
        busy,
        full_batch: busy / 5.0,
        serial: busy * 2.0,
    };
    let second = Totals {
        wall: 1.0,
        prompt: spent(1000.0, 0.1),
        output: spent(100.0, 0.4),
        ..Totals::default()
    };
    let mut recent = Recent::default();
    recent.add(Duration::ZERO, second);
    let price = |recent: &Recent, basis| {
        recent
            .totals()
            .usd_per_million(TokenKind::Output, basis, &PRICES)
    };
    for (basis, usd) in [
        (Basis::Busy, 4.0),
        (Basis::AllIn, 8.0),
        (Basis::FullBatch, 0.8),
        (Basis::Serial, 8.0),
    ] {
        assert_near(price(&recent, basis).unwrap(), usd, 1e-9);
    }
    assert_near(recent.totals().capacity_used(), 0.1, 1e-9);

    recent.add(
        Duration::from_secs(60),
        Totals {
            wall: 1.0,
            ..Totals::default()
        },
    );
    assert_eq!(price(&recent, Basis::Busy), None);
    assert_eq!(recent.totals().capacity_used(), 0.0);
}

#[test]
fn booked_joules_follow_a_coarse_counter_and_the_correction_closes_the_gap() {
    let mut meter = EnergyMeter::default();
    assert_eq!(
        meter.power(State::Busy, &PRICES),
        Power {
            watts: 20.0,
            source: EnergySource::Modelled,
            usd_per_second: 0.001
        }
    );
    meter.observe(Some(0.0), &PRICES);

    // Ticks of 10 ms at 70 or 600 W. The card counts every 100 ms, and is read every 250 ms.
    let (mut drawn, mut counted, mut booked, mut busy_booked, mut busy_drawn) =
        (0.0, 0.0, 0.0, 0.0, 0.0);
    for tick in 1..=12_000 {
        let busy = match tick / 3000 {
            0 => tick > 200,
            1 => tick % 40 < 8,
            2 => tick % 700 < 350,
            _ => true,
        };
        let joules = meter
            .spend(if busy { State::Busy } else { State::Idle }, 0.01, &PRICES)
            .watts
            * 0.01;
        booked += joules;
        drawn += if busy { 6.0 } else { 0.7 };
        if busy {
            (busy_booked, busy_drawn) = (busy_booked + joules, busy_drawn + 6.0);
        }
        if tick % 10 == 0 {
            counted = drawn;
        }
        if tick % 25 == 0 {
            meter.observe(Some(counted), &PRICES);
        }
    }
    assert_near(booked, drawn, 0.03);
    assert_near(busy_booked, busy_drawn, 0.03);
    assert_near(booked + meter.correction(), counted, 1e-9);
    assert_eq!(
        meter.power(State::Busy, &PRICES).source,
        EnergySource::Measured
    );
    meter.observe(None, &PRICES);
    assert_eq!(
        meter.power(State::Busy, &PRICES).source,
        EnergySource::Modelled
    );
}

#[test]
fn a_jump_of_the_counter_in_a_short_interval_is_not_taken_for_power() {
    let mut meter = EnergyMeter::default();
    meter.observe(Some(0.0), &PRICES);
    meter.spend(State::Idle, 1e-5, &PRICES);
    meter.observe(Some(7.0), &PRICES);
    assert_eq!(
        meter.power(State::Idle, &PRICES).source,
        EnergySource::Modelled
    );
    meter.spend(State::Idle, 0.3, &PRICES);
    meter.observe(Some(21.0), &PRICES);
    assert_near(meter.power(State::Idle, &PRICES).watts, 70.0, 1e-3);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shares_are_positive_and_sum_to_the_step(chunks in prop::collection::vec((0..4000usize, 1..300usize), 1..40)) {
        let model = fitted();
        let parts: Vec<_> = chunks.iter().map(|&(start, count)| Work::positions(start, count)).collect();
        let step: Work = parts.iter().copied().sum();
        let shares: Vec<_> = parts.iter().map(|&p| model.current().shares(step, parts.len())(p)).collect();
        prop_assert!(shares.iter().all(|&share| share > 0.0));
        assert_near(shares.iter().sum(), model.current().predict(step), 1e-9);
    }
}
