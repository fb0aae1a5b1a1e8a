use std::time::Duration;

use brim_meter::*;

use crate::rig::*;

#[test]
fn a_receipt_splits_useful_wasted_and_saved_flops() {
    let ms = Duration::from_millis;
    let model = fitted();
    let biller = Biller {
        shape: &SMOLLM2_135M,
        prices: &PRICES,
        limits: LIMITS,
        step_time: model.current(),
    };
    let flops = |tokens| Work::of_request(tokens).flops(&SMOLLM2_135M);
    let usage = PricedUsage {
        usage: RequestUsage {
            admitted: Some(ms(1010)),
            cached_tokens: 48,
            flops: flops(tokens(64, 48, 5)),
            device_seconds: 0.5,
            ..RequestUsage::default()
        },
        joules: 10.0,
        cost: 0.0005,
        modelled_energy: true,
        ..PricedUsage::default()
    };
    let mut pace = Pace::new(ms(1000));
    [1100, 1110, 1190]
        .into_iter()
        .for_each(|at| pace.token(ms(at)));
    let receipt = biller
        .bill(
            tokens(64, 48, 3),
            &usage,
            (
                &pace,
                Targets {
                    ttft: ms(200),
                    tpot: ms(50),
                },
            ),
            "default",
        )
        .receipt;

    assert_eq!(
        receipt.useful_flops + receipt.saved_flops,
        flops(tokens(64, 0, 3))
    );
    assert_eq!(
        receipt.wasted_flops,
        decodes(1, 66).flops(&SMOLLM2_135M) + decodes(1, 67).flops(&SMOLLM2_135M)
    );
    assert_eq!(
        receipt.wasted_flops_by_cause.undelivered,
        receipt.wasted_flops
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
    let mut second = Totals {
        prompt_tokens: 1000.0,
        prompt_seconds: 0.1,
        prompt_full_batch_seconds: 0.02,
        output_tokens: 100.0,
        output_seconds: 0.4,
        output_full_batch_seconds: 0.08,
        output_serial_seconds: 0.8,
        ..time(State::Busy, 0.5, &PRICES)
    };
    second += time(State::Idle, 0.5, &PRICES);
    let mut recent = Recent::default();
    recent.add(Duration::ZERO, second);
    let at = |seconds| recent.last_minute(Duration::from_secs(seconds));
    for (basis, usd) in [
        (Basis::Busy, 4.0),
        (Basis::AllIn, 8.0),
        (Basis::FullBatch, 0.8),
        (Basis::Serial, 8.0),
    ] {
        assert_near(
            at(59).usd_per_million(TokenKind::Output, basis).unwrap(),
            usd,
            1e-9,
        );
    }
    assert_near(at(59).capacity_used(), 0.1, 1e-9);
    assert_eq!(at(60).usd_per_million(TokenKind::Output, Basis::Busy), None);
    assert_eq!(at(60).capacity_used(), 0.0);
}

#[test]
fn an_owned_device_costs_its_annuity_its_operations_and_its_energy() {
    let owned = Ownership {
        capital_usd: 30_000.0,
        lifetime_years: 4.0,
        cost_of_capital: 0.08,
        ops_usd_per_year: 1500.0,
        usd_per_kwh: 0.1,
        pue: 1.4,
        host_watts: 200.0,
    };
    // A spreadsheet's PMT(8%, 4, 30000) is 9057.62.
    for (cost_of_capital, a_year) in [(0.08, 9057.62), (0.0, 7500.0), (1e-17, 7500.0)] {
        let prices = Prices::owned(
            Ownership {
                cost_of_capital,
                ..owned
            },
            [100.0, 600.0],
        );
        let mut hour = Totals {
            flops: 3e17,
            wasted_flops: 1e17,
            ..time(State::Busy, 900.0, &prices)
        };
        hour += time(State::Stalled, 100.0, &prices);
        hour += time(State::Idle, 2600.0, &prices);
        let usd = (a_year + 1500.0) / 8760.0 + (0.225 + 0.2) * 1.4 * 0.1;
        assert_near(hour.usd(), usd, 1e-6);
        assert_near(hour.usd_per_useful_pflop().unwrap(), usd / 200.0, 1e-6);
        assert_near(hour.useful_flops_per_kwh().unwrap(), 2e17 / 0.225, 1e-9);
        assert_near(hour.at(&PRICES).usd(), 3.6, 1e-9);
    }
}

#[test]
fn booked_joules_follow_a_coarse_counter_and_the_correction_closes_the_gap() {
    let mut meter = EnergyMeter::default();
    assert_eq!(
        meter.power(State::Busy, &PRICES),
        Power {
            watts: 20.0,
            source: EnergySource::Modelled,
            usd_per_second: 0.001,
            prices: PRICES.units(),
        }
    );
    meter.observe(Some(0.0), &PRICES);

    // Ticks of 10 ms at 70 or 600 W. The card counts every 100 ms, and is read every 250 ms.
    let (mut drawn, mut counted, mut booked, mut busy_booked, mut busy_drawn) =
        (0.0, 0.0, 0.0, 0.0, 0.0);
    let mut correction = 0.0;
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
            correction += meter.observe(Some(counted), &PRICES);
        }
    }
    assert_near(booked, drawn, 0.03);
    assert_near(busy_booked, busy_drawn, 0.03);
    assert_near(booked + correction, counted, 1e-9);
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

#[test]
fn a_charge_prices_each_kind_of_token_and_multiplies_by_the_class() {
    let rates = Rates {
        prompt: 3.0,
        cached: 0.5,
        output: 7.0,
        priority: 2.0,
        flex: 0.25,
    };
    for (class, usd) in [("default", 0.0034), ("priority", 0.0068), ("flex", 0.00085)] {
        assert_near(rates.charge([1000.0, 400.0, 200.0], class), usd, 1e-12);
    }
}

#[test]
fn totals_say_when_their_energy_was_modelled_or_their_price_an_example() {
    let power = Power {
        watts: 20.0,
        source: EnergySource::Measured,
        usd_per_second: 1.0,
        prices: PRICES.units(),
    };
    let sources = |totals: Totals| [totals.energy_source().name(), totals.price_source().name()];
    let mut totals = Totals::of_time(State::Busy, 3.0, power, PriceSource::Configured);
    assert_eq!(sources(totals), ["measured", "configured"]);
    totals += time(
        State::Idle,
        1.0,
        &Prices::rented(1.0, PriceSource::Example, [5.0, 20.0]),
    );
    assert_eq!(sources(totals), ["modelled", "example"]);
    assert_eq!(totals.busy_share(), 0.75);
}

#[test]
fn a_percentile_is_the_value_at_the_nearest_rank() {
    let found = [0, 25, 26, 50, 99].map(|percent| percentile(&[10.0, 20.0, 30.0, 40.0], percent));
    assert_eq!(found, [10.0, 10.0, 20.0, 20.0, 40.0].map(Some));
    assert_eq!(percentile(&[], 50), None);
}

#[test]
fn each_step_is_priced_at_its_own_power_and_a_finished_request_is_forgotten() {
    let power = |watts, usd_per_second, source| Power {
        watts,
        source,
        usd_per_second,
        prices: PRICES.units(),
    };
    let mut meter = CostMeter::default();
    meter.add_step(&[(1, 0.5)], power(20.0, 2.0, EnergySource::Modelled));
    meter.add_step(
        &[(1, 0.25), (2, 0.75)],
        power(100.0, 4.0, EnergySource::Measured),
    );
    let usage = RequestUsage {
        flops: 7,
        ..RequestUsage::default()
    };
    let found = [1, 2, 1].map(|id| {
        let priced = meter.finish(id, usage);
        assert_eq!(priced.usage, usage);
        (priced.joules, priced.cost, priced.modelled_energy)
    });
    assert_eq!(
        found,
        [(35.0, 2.0, true), (75.0, 3.0, false), (0.0, 0.0, false)]
    );
}

#[test]
fn steps_cost_the_same_at_their_mean_prices_and_a_steady_price_stays_exact() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut any_prices = || Prices {
        usd_per_hour: 3.0 * random.f64(),
        usd_per_kwh: random.f64() * f64::from(random.bool()),
        host_watts: 200.0 * random.f64(),
        busy_watts: 700.0 * random.f64() * f64::from(random.bool()),
        ..PRICES
    };
    for changes in (0..200).map(|round| round % 4) {
        let all = Vec::from_iter((0..=changes).map(|_| any_prices()));
        let (mut priced, mut seconds) = (PricedUsage::default(), 0.0);
        for (step, prices) in all.iter().flat_map(|prices| [prices; 7]).enumerate() {
            priced.add(
                0.013 * step as f64,
                EnergyMeter::default().power(State::Busy, prices),
            );
            seconds += 0.013 * step as f64;
        }
        let mean = priced.prices.over(all[0]);
        assert_near(mean.usd(seconds, priced.joules), priced.cost, 1e-12);
        assert_eq!(mean == all[0], changes == 0);
    }
}

#[test]
fn full_batches_are_the_floor_even_for_steps_larger_than_the_target_allows() {
    let totals = Totals {
        prompt_tokens: 1e6,
        prompt_seconds: 10.0,
        prompt_serial_seconds: 12.0,
        prompt_full_batch_seconds: 11.0,
        ..time(State::Busy, 10.0, &PRICES)
    };
    let cost = |basis| totals.usd_per_million(TokenKind::Prompt, basis);
    assert_eq!(cost(Basis::FullBatch), cost(Basis::Busy));
    assert_eq!(totals.batching_gain(), Some(1.2));
}

#[test]
fn histograms_add_up_and_give_percentiles_within_their_error() {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut whole, mut times) = (Histogram::default(), Vec::new());
    assert_eq!(whole.percentile(50), None);
    for _ in 0..50 {
        let (mut part, scale) = (Histogram::default(), 1e4f64.powf(random.f64()));
        for _ in 0..random.usize(..20) {
            times.push(scale * (0.1 + random.f64()));
            part.record(times[times.len() - 1]);
        }
        whole.add(&part);
    }
    times.sort_by(f64::total_cmp);
    for percent in 0..=100 {
        let exact = percentile(&times, percent).unwrap();
        assert_near(whole.percentile(percent as u64).unwrap(), exact, 0.045);
    }
}
