use std::time::Duration;

use brim_meter::*;
use brim_step::ModelShape;

pub const SMOLLM2_135M: ModelShape = ModelShape {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    head_size: 64,
    vocabulary: 49_152,
    context: 8192,
    weight_bytes: 2,
    ..ModelShape::UNKNOWN
};

pub const PRICES: Prices = Prices::rented(3.6, PriceSource::Configured, [5.0, 20.0]);

pub const LIMITS: BatchLimits = BatchLimits {
    window_positions: None,
    states: None,
    sequences: 64,
    step_tokens: 512,
    kv_positions: 1 << 20,
    step_time: Duration::from_secs(10),
};

pub fn tokens(prompt: usize, cached: usize, output: usize) -> Tokens {
    Tokens {
        prompt,
        cached,
        output,
    }
}

pub fn decodes(count: usize, context: usize) -> Work {
    let one = Work {
        samples: 1,
        ..Work::positions(context, 1)
    };
    std::iter::repeat_n(one, count).sum()
}

/// A device that waits 8 ms for its weights, which hides up to 8 rows of 1 ms each.
pub fn roofline(work: Work) -> Duration {
    let ms = work.rows.max(8) as f64
        + 4e-4 * work.pairs as f64
        + 6e-4 * work.kv_reads as f64
        + 0.2 * work.samples as f64;
    Duration::from_secs_f64(ms / 1e3)
}

pub fn fitted() -> StepTimeModel {
    let prompts = (0..8).map(|power| Work {
        samples: 1,
        ..Work::positions(0, 1 << power)
    });
    let others = [decodes(16, 0), decodes(8, 1000), Work::positions(1000, 16)];
    let measurements: Vec<_> = prompts.chain(others).map(|w| (w, roofline(w))).collect();
    StepTimeModel::fit(&measurements)
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not {expected}"
    );
}

pub fn time(state: State, seconds: f64, prices: &Prices) -> Totals {
    Totals::of_time(
        state,
        seconds,
        EnergyMeter::default().power(state, prices),
        prices.source,
    )
}
