//! What the batcher reports about its steps. The fake engine takes 1 ms a row, and at least 8 ms.

use std::collections::BTreeMap;

use brim_batcher::*;

use crate::rig::*;

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not {expected}"
    );
}

#[test]
fn totals_count_each_token_once_and_agree_with_the_requests_through_preemption() {
    let mut rig = Rig::new(
        capacity(8, 64, 8),
        Settings {
            prefix_cache: false,
            ..SETTINGS
        },
    );
    rig.padding_flops = 1000;
    (1..4).for_each(|id| rig.submit(request(id, vec![id as u32; 10], 80)).unwrap());
    rig.finish();
    let recomputed: u64 = (1..4).map(|id| rig.usage(id).recomputed_flops).sum();
    let totals = rig.totals;
    assert!(recomputed > 0);
    assert_eq!(totals.recomputed_flops, recomputed as f64);
    assert_eq!(totals.flops, rig.flops as f64);
    assert_eq!((totals.prompt_tokens, totals.output_tokens), (30.0, 240.0));
    assert_near(
        totals.prompt_seconds + totals.output_seconds,
        rig.busy.as_secs_f64(),
        1e-9,
    );
}

#[test]
fn a_step_is_prefill_when_it_has_over_two_rows_for_each_sample() {
    for (prompt_len, is_prefill) in [(1, false), (2, false), (3, true)] {
        let mut rig = Rig::new(capacity(64, 64, 8), SETTINGS);
        (0..4).for_each(|id| rig.submit(request(id, vec![1; prompt_len], 1)).unwrap());
        rig.step();
        let totals = rig.totals;
        let whole = [totals.flops, totals.bytes, rig.busy.as_secs_f64()];
        assert_eq!(
            [
                totals.prefill_flops,
                totals.prefill_bytes,
                totals.prefill_seconds
            ],
            if is_prefill { whole } else { [0.0; 3] }
        );
    }
}

#[test]
fn four_decodes_that_share_a_step_would_each_take_as_long_alone() {
    let mut rig = Rig::new(capacity(64, 64, 8), SETTINGS);
    (0..4).for_each(|id| rig.submit(request(id, vec![1], 11)).unwrap());
    rig.finish();
    let totals = rig.totals;
    assert_eq!((totals.steps, totals.step_sequences), (11.0, 44.0));
    assert_near(totals.output_seconds, 10.0 * 0.008, 0.02);
    assert_near(totals.output_serial_seconds, 40.0 * 0.008, 0.02);
    // A full batch has eight sequences, and takes no longer than four do.
    assert_near(totals.output_full_batch_seconds, 5.0 * 0.008, 0.02);
}

#[test]
fn each_tenant_is_reported_with_its_own_part_of_the_last_step() {
    let mut rig = Rig::new(capacity(64, 64, 8), SETTINGS);
    for (id, name, output) in [(0, "a", 2), (1, "b", 2), (2, "b", 2), (3, "done", 1)] {
        let tenant = Tenant {
            name: name.into(),
            weight: 1.0,
        };
        rig.submit(Request {
            tenant,
            ..request(id, vec![1], output)
        })
        .unwrap();
    }
    rig.step();
    let before = rig.busy;
    rig.step();
    let seconds = (rig.busy - before).as_secs_f64();
    let parts: BTreeMap<_, _> = rig.batcher.last_step_by_tenant().collect();
    assert_eq!(Vec::from_iter(parts.keys().copied()), ["a", "b"]);
    assert_near(parts["a"], seconds / 3.0, 1e-9);
    assert_near(parts["b"], seconds * 2.0 / 3.0, 1e-9);
}

#[test]
fn the_margin_and_the_error_shrink_while_steps_are_as_predicted() {
    let mut rig = Rig::new(capacity(64, 64, 8), SETTINGS);
    rig.submit(request(0, vec![1], 150)).unwrap();
    rig.finish();
    let accuracy = rig.batcher.accuracy();
    assert!((1.0..1.04).contains(&accuracy.margin), "{accuracy:?}");
    assert!(
        accuracy.median_error < 0.01 && accuracy.last_error < 0.01,
        "{accuracy:?}"
    );
}
