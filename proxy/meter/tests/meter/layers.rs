//! Models whose layers differ: windows, recurrent states and experts.

use std::time::Duration;

use brim_meter::*;
use brim_step::*;

use crate::rig::*;

const EXPERTS: ExpertCosts = ExpertCosts {
    layers: 24,
    count: 32,
    active: 8,
    weights: 1000,
};
const COSTS: Costs = Costs {
    weights: 24 * 32 * 1000 + 32_000,
    row_flops: 2 * (24 * 8 * 1000 + 32_000),
    full: AttentionCosts {
        pair_flops: 100,
        cached: 10,
        vectors: 2,
        read: 10,
    },
    // Each cache serves two layers.
    windowed: AttentionCosts {
        pair_flops: 500,
        cached: 25,
        vectors: 5,
        read: 50,
    },
    experts: Some(EXPERTS),
    state_bytes: 7000,
    table_weights: 1 << 30,
};
const MIXED: ModelShape = ModelShape {
    window: Some(64),
    costs: Some(COSTS),
    hidden: 10,
    vocabulary: 100,
    ..SMOLLM2_135M
};

/// Waits for memory at 1 ns a byte, and then computes at 0.1 ns a FLOP.
fn time(work: Work) -> Duration {
    Duration::from_nanos(work.step_bytes(&MIXED) + work.flops(&MIXED) / 10)
}

fn model() -> StepTimeModel {
    let prompts = (0..8).map(|power| Work::positions(0, 1 << power));
    let same_experts = Work {
        experts: 24 * 8,
        ..Work::positions(0, 8)
    };
    let long = Work::positions(1000, 16).within(MIXED.window);
    let decodes = [1, 1000].map(|length| Work::decode(length, MIXED.window).times(16));
    let steps = prompts.chain(decodes).chain([same_experts, long]);
    StepTimeModel::fit_for(
        &MIXED,
        &Vec::from_iter(steps.map(|work| (work, time(work)))),
    )
}

#[test]
fn each_kind_of_layer_counts_its_own_flops_and_bytes() {
    let mut step = Step::default();
    step.push(100, &[1, 2, 3], &[], Some(Sampling::GREEDY));
    step.set_states(
        0,
        [1, 3].map(|rows| Save {
            rows,
            state: rows as StateId,
        }),
    );
    let work = Work {
        experts: 300,
        ..Work::of_step(&step, &MIXED)
    };
    assert_eq!(
        work.flops(&MIXED),
        3 * 448_000 + (101 + 102 + 103) * 100 + 3 * 64 * 500 + 2 * 1000
    );
    assert_eq!(work.weight_bytes(&MIXED), 2 * (32_000 + 300 * 1000 + 1000));
    assert_eq!(work.cache_bytes(&MIXED), 103 * 20 + 66 * 100 + 3 * 7000);
}

#[test]
fn experts_that_were_not_counted_are_expected_from_the_rows() {
    let experts = |rows| (Work::of_rows(rows).weight_bytes(&MIXED) / 2 - 32_000) / 24_000;
    assert_eq!([1, 2, 4096].map(experts), [8, 14, 32]);
}

#[test]
fn step_time_follows_windows_states_and_experts_far_past_its_measurements() {
    let model = model();
    let narrow = Work {
        experts: 250,
        ..Work::decode(50, MIXED.window).times(12)
    };
    for work in [
        Work::decode(30_000, MIXED.window),
        Work::positions(30_000, 100).within(MIXED.window),
        narrow,
    ] {
        assert_near(
            model.current().predict(work),
            time(work).as_secs_f64(),
            0.05,
        );
    }
}

#[test]
fn skewed_routing_is_learned_and_saved() {
    // As if `n` rows were `n^0.6`.
    let touched = |rows: u64| 768.0 * (1.0 - 0.75_f64.powf((rows as f64).powf(0.6)));
    let mut model = model();
    assert!(model.current().experts(8) > 1.3 * touched(8));
    for rows in [1, 4, 16, 500].into_iter().cycle().take(400) {
        let work = Work {
            experts: touched(rows).round() as u64,
            ..decodes(rows as usize, 10)
        };
        model.observe(work, time(work));
    }
    let saved = serde_json::to_string(model.current()).unwrap();
    let read = serde_json::from_str::<StepTime>(&saved)
        .unwrap()
        .for_shape(&MIXED);
    assert_near(read.experts(8), touched(8), 0.02);
    assert_near(
        read.predict(decodes(8, 10)),
        model.current().predict(decodes(8, 10)),
        1e-9,
    );
}

#[test]
fn decodes_beside_a_prompt_pay_for_experts_but_less_than_they_would_alone() {
    let (model, decode, prompt) = (*model().current(), decodes(1, 10), Work::positions(0, 64));
    let step = Work {
        experts: 768,
        ..prompt + decode.times(4)
    };
    let share = model.shares(step, [64, 1, 1, 1, 1].into_iter());
    assert_near(
        share(prompt) + 4.0 * share(decode),
        model.predict(step),
        1e-9,
    );
    // Alone, the four would touch as many experts as the prompt does, so they pay for half of them.
    assert_near(share(decode) / model.predict(decode), 0.55, 0.15);
}
