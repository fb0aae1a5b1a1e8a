//! Mixtures of experts. The fake engine takes 0.1 ms for each expert that a step touches.

use brim_batcher::*;
use brim_meter::{Tokens, Work};
use brim_step::{Costs, ExpertCosts, ModelShape};

use crate::rig::*;

fn rig(policy: Policy) -> Rig {
    let (dense, experts) = (
        PLAIN.costs(),
        ExpertCosts {
            layers: 24,
            count: 32,
            active: 8,
            weights: 1000,
        },
    );
    let costs = Costs {
        weights: dense.weights + 24 * 32 * 1000,
        row_flops: dense.row_flops + 2 * 24 * 8 * 1000,
        experts: Some(experts),
        ..dense
    };
    let shape = ModelShape {
        costs: Some(costs),
        ..PLAIN
    };
    Rig::of_shape(
        shape,
        capacity(400, 256, 32),
        Settings { policy, ..SETTINGS },
    )
}

#[test]
fn the_serial_estimate_from_a_busy_server_is_near_a_serial_run() {
    let [batched, serial] = [Policy::Fixed, Policy::Serial].map(|policy| {
        let mut rig = rig(policy);
        (0..32).for_each(|id| rig.submit(request(id, text(id as u32, 40), 60)).unwrap());
        rig.finish();
        rig
    });
    let tokens = Tokens {
        prompt: 40,
        cached: 0,
        output: 60,
    };
    let limits = SETTINGS.limits(&batched.engine.handshake);
    let estimate = 32.0 * batched.batcher.step_time().serial_seconds(tokens, &limits);
    let share = estimate / serial.busy.as_secs_f64();
    assert!(
        (0.95..1.05).contains(&share) && serial.busy > 3 * batched.busy,
        "{share}"
    );
}

#[test]
fn a_step_is_predicted_and_its_bytes_counted_by_the_experts_that_it_touched() {
    let [same, varied] = [vec![5; 16], text(1, 16)].map(|prompt| {
        let mut rig = rig(Policy::Fixed);
        rig.serve(0, prompt, 1);
        assert!(
            rig.batcher.accuracy().last_error < 0.05,
            "{:?}",
            rig.batcher.accuracy()
        );
        rig
    });
    let shape = &same.engine.handshake.shape;
    let one_row = Work::decode(16, None).step_bytes(shape);
    assert_eq!(same.totals.bytes, one_row as f64);
    assert!(
        varied.totals.bytes > 3.0 * same.totals.bytes && varied.totals.flops == same.totals.flops
    );
}
