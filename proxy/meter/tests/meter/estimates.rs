//! How a receipt's estimates stand to its cost, whatever the host's speed.

use std::time::Duration;

use brim_meter::*;

use crate::rig::*;

/// The bills of requests on hosts from 5 times as fast as the model to 5 times as slow. Each
/// comes with the most that batching can have gained it, which `gain` draws.
fn bills(gain: fn(&mut fastrand::Rng) -> f64) -> impl Iterator<Item = (Bill, f64)> {
    let (mut chance, model) = (fastrand::Rng::with_seed(1), fitted());
    (0..2000).map(move |_| {
        let prompt = chance.usize(1..3000);
        let computed = tokens(prompt, chance.usize(..prompt), chance.usize(1..500));
        let slowdown = 5f64.powf(2.0 * chance.f64() - 1.0);
        let unbatched_seconds = slowdown * model.current().serial_seconds(computed, &LIMITS);
        let gain = gain(&mut chance);
        let priced = PricedUsage {
            usage: RequestUsage {
                flops: Work::of_request(computed).flops(&SMOLLM2_135M),
                device_seconds: unbatched_seconds / gain,
                unbatched_seconds,
                ..RequestUsage::default()
            },
            cost: chance.f64(),
            ..PricedUsage::default()
        };
        let biller = Biller {
            shape: &SMOLLM2_135M,
            prices: &PRICES,
            limits: LIMITS,
            step_time: model.current(),
        };
        // One caller in ten has left.
        let output = if chance.u8(..10) == 0 {
            0
        } else {
            computed.output
        };
        let (ttft, tpot) = (Duration::MAX, Duration::MAX);
        let timing = (&Pace::new(Duration::ZERO), Targets { ttft, tpot });
        let delivered = Tokens { output, ..computed };
        (biller.bill(delivered, &priced, timing, "default"), gain)
    })
}

#[test]
fn a_request_that_shared_no_step_has_a_serial_cost_equal_to_its_cost() {
    for (bill, _) in bills(|_| 1.0) {
        assert_eq!(bill.receipt.serial_cost, bill.cost, "{bill:?}");
    }
}

#[test]
fn the_full_batch_cost_is_a_floor_and_the_gain_is_no_more_than_its_steps_allow() {
    let mut gains = 0;
    for (bill, most_gain) in bills(|chance| 1.0 + 30.0 * chance.f64().powi(4)) {
        let (cost, receipt) = (bill.cost, bill.receipt);
        assert!(receipt.full_batch_cost <= cost, "{bill:?}");
        assert!((cost..=cost * most_gain * 1.000_001).contains(&receipt.serial_cost));
        gains += usize::from(receipt.serial_cost > 2.0 * cost);
    }
    assert!(gains > 200, "{gains}");
}
