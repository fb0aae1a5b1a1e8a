use std::time::Duration;

use brim_batcher::*;
use brim_meter::Targets;
use brim_step::Capacity;
use proptest::prelude::*;

use crate::rig::*;

#[derive(Clone, Debug)]
enum Action {
    Submit(Request),
    Cancel(u64),
    Pause(u64),
    Resume(u64),
    Steps(usize),
    Crash,
    Configure(Settings),
}

/// The answer to the third quotes it.
fn beginning(family: u32, len: usize) -> Vec<u32> {
    match family {
        3 => [QUOTE]
            .into_iter()
            .chain((1..=50).cycle())
            .take(len)
            .collect(),
        _ => vec![family; len],
    }
}

/// Prompts share one of three beginnings, so that the cache is hit often.
fn any_request() -> impl Strategy<Value = Request> {
    let tail = prop::collection::vec(1..4u32, 0..20);
    (
        1..4u32,
        0..90usize,
        tail,
        1..70usize,
        0..10usize,
        any::<bool>(),
        any_targets(),
        prop::sample::select(&Class::ALL),
        1..4u8,
        (prop::bool::weighted(0.2), prop::bool::weighted(0.2)),
    )
        .prop_map(
            |(
                family,
                shared,
                tail,
                max_tokens,
                min_tokens,
                ignore_end,
                targets,
                class,
                tenant,
                (scores_prompt, shares_prompt),
            )| {
                Request {
                    targets,
                    class,
                    tenant: Tenant {
                        name: tenant.to_string().into(),
                        weight: tenant.into(),
                    },
                    min_tokens,
                    ignore_end,
                    extras: Extras {
                        scores_prompt,
                        shares_prompt,
                        ..Extras::default()
                    },
                    ..request(0, [beginning(family, shared), tail].concat(), max_tokens)
                }
            },
        )
}

/// From impossible to loose.
fn any_targets() -> impl Strategy<Value = Targets> {
    let time = || (0..14u32).prop_map(|power| Duration::from_micros(1100 << power));
    (time(), time()).prop_map(|(ttft, tpot)| Targets { ttft, tpot })
}

fn any_settings() -> impl Strategy<Value = Settings> {
    let policy = prop_oneof![6 => Just(Policy::Adaptive), 3 => Just(Policy::Fixed), 1 => Just(Policy::Serial)];
    let rarely = || prop::bool::weighted(0.2);
    (
        policy,
        1..12usize,
        1..100usize,
        0..20usize,
        0..30u64,
        rarely(),
        rarely(),
        any_targets(),
    )
        .prop_map(
            |(
                policy,
                max_sequences,
                max_step_tokens,
                max_queue,
                seconds,
                no_cache,
                refuse,
                targets,
            )| Settings {
                policy,
                max_sequences,
                max_step_tokens,
                max_queue,
                max_queue_time: Duration::from_secs(seconds),
                prefix_cache: !no_cache,
                overload: if refuse {
                    Overload::Refuse
                } else {
                    Overload::Queue
                },
                targets,
                ..SETTINGS
            },
        )
}

fn any_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        5 => any_request().prop_map(Action::Submit),
        4 => (1..25usize).prop_map(Action::Steps),
        1 => Just(Action::Crash),
        1 => any::<u64>().prop_map(Action::Cancel),
        1 => any_settings().prop_map(Action::Configure),
        1 => any::<u64>().prop_map(Action::Pause),
        1 => any::<u64>().prop_map(Action::Resume),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 9000,
        ..ProptestConfig::default()
    })]

    /// The rig itself checks that no request ends twice and nothing in a pool is leaked, lost or written while shared.
    #[test]
    fn every_request_ends_once_with_its_own_tokens_and_the_books_balance(
        kv_blocks in 1..24usize,
        window in prop::option::weighted(0.4, (1..70usize, 1..16usize)),
        states in prop::option::weighted(0.4, 1..14usize),
        step_tokens in 1..80usize,
        sequences in 1..10usize,
        padding_flops in 0..1000u64,
        plans_ahead in any::<bool>(),
        settings in any_settings(),
        actions in prop::collection::vec(any_action(), 1..60),
    ) {
        let shape = layered(window.map(|(window, _)| window), states.is_some());
        let capacity = Capacity {
            window_blocks: window.map_or(0, |(_, blocks)| blocks),
            states: states.unwrap_or(0),
            ..capacity(kv_blocks, step_tokens, sequences)
        };
        let mut rig = Rig::of_shape(shape, capacity, settings);
        (rig.padding_flops, rig.plans_ahead) = (padding_flops, plans_ahead);
        let mut accepted: Vec<Request> = Vec::new();
        for action in actions {
            let count = accepted.len() as u64;
            let recent = |pick: u64| count.saturating_sub(1 + pick % 5);
            match action {
                Action::Submit(request) => {
                    let request = Request { id: count, ..request };
                    accepted.extend(rig.submit(request.clone()).ok().map(|()| request));
                }
                Action::Configure(settings) => rig.batcher.configure(settings),
                Action::Crash => rig.dies = true,
                Action::Cancel(pick) => rig.cancel(recent(pick)),
                Action::Pause(pick) => rig.batcher.pause(recent(pick)),
                Action::Resume(pick) => rig.batcher.resume(recent(pick)),
                Action::Steps(steps) => (0..steps).for_each(|_| drop(rig.step())),
            }
        }
        accepted.iter().for_each(|request| rig.batcher.resume(request.id));
        rig.finish();

        for request in &accepted {
            let expected = expected_output(request, CONTEXT.min(capacity.longest_sequence(&shape) + 1));
            let found = &rig.answers[&request.id].tokens;
            match rig.ending(request.id) {
                Ending::Cancelled | Ending::Crashed => prop_assert!(expected.starts_with(found)),
                Ending::Expired | Ending::Displaced => prop_assert!(found.is_empty()),
                _ => prop_assert_eq!(found, &expected),
            }
            let scores = &rig.answers[&request.id].scores;
            let wanted = if request.extras.scores_prompt { &request.prompt[1..] } else { &[] };
            prop_assert!(scores == wanted || (found.is_empty() && wanted.starts_with(scores)));
            let usage = rig.usage(request.id);
            prop_assert_eq!(usage.device_seconds, rig.answers[&request.id].step_seconds);
            let explained = rig.useful_flops(request) + usage.padding_flops + usage.recomputed_flops + usage.rejected_flops;
            prop_assert!(usage.flops == explained || (found.is_empty() && usage.flops > explained));
        }
        let usages = || accepted.iter().map(|request| rig.usage(request.id));
        prop_assert_eq!(usages().map(|usage| usage.flops).sum::<u64>(), rig.flops);
        let charged: f64 = usages().map(|usage| usage.device_seconds).sum();
        prop_assert!((charged - rig.busy.as_secs_f64()).abs() < 1e-9);
    }
}
