//! Single steps of the adaptive policy. The fake engine takes 1 ms a row, and at least 8 ms.

use std::time::Duration;

use brim_batcher::*;
use brim_meter::Targets;

use crate::rig::*;

fn targets(ttft_ms: u64, tpot_ms: u64) -> Targets {
    Targets {
        ttft: Duration::from_millis(ttft_ms),
        tpot: Duration::from_millis(tpot_ms),
    }
}

fn rig(kv_blocks: usize, sequences: usize, change: impl FnOnce(&mut Settings)) -> Rig {
    let mut settings = Settings {
        policy: Policy::Adaptive,
        occupancy: Occupancy::Ignored,
        prefix_cache: false,
        ..SETTINGS
    };
    change(&mut settings);
    Rig::new(capacity(kv_blocks, 256, sequences), settings)
}

fn ask(id: RequestId, prompt: usize, output: usize, targets: Targets) -> Request {
    Request {
        targets,
        ..request(id, vec![1; prompt], output)
    }
}

fn tenant(name: &str) -> Tenant {
    Tenant {
        name: name.into(),
        weight: 1.0,
    }
}

#[test]
fn a_prompt_fills_the_slack_before_a_streams_deadline() {
    let mut rig = rig(64, 8, |_| {});
    rig.submit(ask(1, 4, 100, targets(2000, 30))).unwrap();
    rig.step();
    rig.submit(ask(2, 190, 1, TARGETS)).unwrap();
    let first = rig.step();
    assert!(
        first[0] == 1 && (22..29).contains(&first[1]) && rig.limit == Limit::Tpot,
        "{first:?}"
    );
    rig.cancel(2);

    // Quick tokens earn slack, of which one gap may take two and a half targets' worth.
    (0..20).for_each(|_| drop(rig.step()));
    assert_eq!(rig.limit, Limit::Demand);
    rig.submit(ask(3, 190, 1, TARGETS)).unwrap();
    let later = rig.step();
    assert!((58..73).contains(&later[1]), "{later:?}");
}

#[test]
fn a_prompt_that_must_miss_gives_way_and_a_nearer_deadline_goes_first() {
    let mut rig = rig(64, 8, |settings| settings.max_step_tokens = 40);
    rig.submit(ask(1, 150, 1, targets(100, 100))).unwrap();
    rig.submit(ask(2, 35, 1, targets(900, 100))).unwrap();
    rig.submit(ask(3, 30, 1, targets(500, 100))).unwrap();
    assert_eq!([rig.step(), rig.step()], [[30, 10], [25, 15]]);
    assert_eq!(rig.limit, Limit::MaxStepTokens);
}

#[test]
fn a_late_prompt_finishes_though_others_never_stop_coming() {
    let mut rig = rig(640, 8, |settings| {
        (settings.max_step_tokens, settings.targets) = (20, targets(100, 100))
    });
    rig.submit(ask(0, 190, 1, targets(100, 100))).unwrap();
    for id in 1..100 {
        rig.submit(ask(id, 20, 1, targets(1000, 100))).unwrap();
        rig.step();
        assert!(id > 20 || rig.answers[&0].end.is_none());
    }
    assert_eq!(rig.ending(0), Ending::Length);
}

#[test]
fn priority_goes_first_and_flex_leaves_the_batch_at_once() {
    let mut rig = rig(64, 1, |_| {});
    let flex = Request {
        class: Class::Flex,
        ..ask(1, 10, 20, TARGETS)
    };
    rig.submit(flex.clone()).unwrap();
    assert_eq!([rig.step(), rig.step()], [[10], [1]]);
    rig.submit(ask(2, 12, 1, TARGETS)).unwrap();
    rig.submit(Request {
        class: Class::Priority,
        ..ask(3, 13, 1, TARGETS)
    })
    .unwrap();
    assert_eq!([rig.step(), rig.step(), rig.step()], [[13], [12], [1]]);
    rig.finish();
    assert_eq!(
        rig.usage(1).flops,
        rig.useful_flops(&flex),
        "it kept its blocks"
    );
}

#[test]
fn flex_gives_up_its_blocks_to_a_request_that_needs_them() {
    let mut rig = rig(4, 8, |_| {});
    let flex = Request {
        class: Class::Flex,
        ..ask(1, 40, 20, TARGETS)
    };
    rig.submit(flex.clone()).unwrap();
    rig.step();
    rig.submit(ask(2, 40, 2, TARGETS)).unwrap();
    assert_eq!([rig.step(), rig.step()], [[40], [1]]);
    assert_eq!(rig.limit, Limit::Kv);
    rig.finish();
    assert_eq!(rig.answers[&1].tokens, expected_output(&flex, CONTEXT));
}

#[test]
fn an_impossible_target_is_told_once_and_served_in_full_batches() {
    let impossible = targets(1, 1);
    for overload in [Overload::Queue, Overload::Refuse] {
        let mut rig = rig(640, 32, |settings| {
            (settings.targets, settings.overload) = (impossible, overload)
        });
        let mut told = Vec::new();
        for id in 0..20 {
            rig.submit(ask(id, 4, 100, impossible)).unwrap();
            told.extend(
                std::iter::from_fn(|| rig.batcher.take_impossible()).map(|found| found.target),
            );
            rig.step();
        }
        assert_eq!((told, rig.step().len()), (vec!["TTFT", "TPOT"], 20));
    }
}

#[test]
fn refuse_turns_away_what_would_miss_but_never_when_idle() {
    let mut rig = rig(640, 32, |settings| settings.overload = Overload::Refuse);
    let accepted = (0..10)
        .map(|id| rig.submit(ask(id, 100, 1, targets(500, 100))))
        .collect::<Vec<_>>();
    assert!(accepted[..3].iter().all(Result::is_ok));
    assert!(
        accepted[5..]
            .iter()
            .all(|refusal| matches!(refusal, Err(Refusal::Overloaded { .. })))
    );
    assert_eq!(rig.submit(ask(10, 100, 1, targets(5000, 100))), Ok(()));
    assert_eq!(
        rig.submit(Request {
            class: Class::Flex,
            ..ask(11, 100, 1, targets(500, 100))
        }),
        Ok(())
    );
    rig.finish();
    assert_eq!(rig.submit(ask(12, 199, 1, targets(1, 1))), Ok(()));
}

#[test]
fn a_request_expires_in_the_queue_but_a_reload_drops_none() {
    let mut rig = rig(64, 1, |settings| {
        settings.max_queue_time = Duration::from_millis(500)
    });
    (1..4).for_each(|id| rig.submit(ask(id, 4, 40, TARGETS)).unwrap());
    rig.batcher.configure(Settings {
        max_queue: 0,
        max_queue_time: Duration::ZERO,
        ..SETTINGS
    });
    rig.finish();
    assert_eq!(
        [1, 2, 3].map(|id| rig.ending(id)),
        [Ending::Length, Ending::Length, Ending::Expired]
    );
}

#[test]
fn a_backlog_that_fills_the_queue_shuts_nobody_else_out() {
    for (class, name) in [(Class::Flex, "same"), (Class::Default, "flood")] {
        let mut rig = rig(64, 1, |settings| settings.max_queue = 4);
        let flood = |id| Request {
            class,
            tenant: tenant(name),
            ..ask(id, 4, 1, TARGETS)
        };
        (0..5).for_each(|id| rig.submit(flood(id)).unwrap());
        assert!(rig.submit(flood(5)).is_err());
        rig.submit(Request {
            tenant: tenant("same"),
            ..ask(6, 4, 1, TARGETS)
        })
        .unwrap();
        rig.finish();
        assert_eq!(
            [3, 4, 6].map(|id| rig.ending(id)),
            [Ending::Length, Ending::Displaced, Ending::Length]
        );
    }
}

#[test]
fn no_tenant_hits_anothers_cache() {
    let mut rig = rig(64, 8, |settings| settings.prefix_cache = true);
    for (id, name) in [(1, "a"), (2, "b"), (3, "a")] {
        rig.submit(Request {
            tenant: tenant(name),
            ..ask(id, 40, 1, TARGETS)
        })
        .unwrap();
        rig.finish();
    }
    assert_eq!([2, 3].map(|id| rig.usage(id).cached_tokens), [0, 32]);
}

#[test]
fn a_very_tight_target_of_one_request_holds_nobody_up() {
    let mut rig = rig(640, 64, |_| {});
    (0..30).for_each(|id| rig.submit(ask(id, 1, 150, TARGETS)).unwrap());
    rig.step();
    rig.submit(ask(30, 4, 2, targets(400, 9))).unwrap();
    rig.submit(ask(31, 4, 1, TARGETS)).unwrap();
    rig.step();
    assert_eq!(rig.ending(31), Ending::Length);
    // Once it is late anyway, it is served at the server's own pace.
    (0..20).for_each(|_| drop(rig.step()));
    assert_eq!(rig.ending(30), Ending::Length);
}

#[test]
fn a_late_prompt_displaces_a_tenant_that_is_over_its_share() {
    let mut rig = rig(640, 4, |_| {});
    let of = |name, request| Request {
        tenant: tenant(name),
        ..request
    };
    (0..500).for_each(|id| rig.submit(of("flood", ask(id, 4, 190, TARGETS))).unwrap());
    (0..5).for_each(|_| drop(rig.step()));
    rig.submit(of("quiet", ask(500, 4, 1, targets(1, 100))))
        .unwrap();
    (0..5).for_each(|_| drop(rig.step()));
    assert_eq!(rig.ending(500), Ending::Length);
}

#[test]
fn a_prompt_that_was_begun_and_set_aside_expires_too() {
    let mut rig = rig(64, 1, |settings| {
        (settings.max_step_tokens, settings.max_queue_time) = (20, Duration::from_millis(300))
    });
    rig.submit(Request {
        class: Class::Flex,
        ..ask(1, 100, 1, TARGETS)
    })
    .unwrap();
    rig.step();
    rig.submit(ask(2, 4, 100, TARGETS)).unwrap();
    rig.finish();
    assert_eq!(
        [1, 2].map(|id| rig.ending(id)),
        [Ending::Expired, Ending::Length]
    );
}

#[test]
fn a_full_queue_never_trades_a_tenants_better_class_for_its_worse() {
    let mut rig = rig(64, 1, |settings| settings.max_queue = 4);
    (0..5).for_each(|id| {
        rig.submit(Request {
            class: Class::Priority,
            ..ask(id, 4, 1, TARGETS)
        })
        .unwrap()
    });
    assert_eq!(
        rig.submit(ask(5, 4, 1, TARGETS)),
        Err(Refusal::QueueFull { max_queue: 4 })
    );
}

#[test]
fn flex_and_late_prompts_leave_a_stream_the_slack_that_it_has_earned() {
    for (class, ttft_ms) in [(Class::Flex, 2000), (Class::Default, 1)] {
        let mut rig = rig(64, 8, |_| {});
        rig.submit(ask(1, 4, 100, targets(2000, 30))).unwrap();
        (0..20).for_each(|_| drop(rig.step()));
        rig.submit(Request {
            class,
            ..ask(2, 190, 1, targets(ttft_ms, 100))
        })
        .unwrap();
        // A prompt that is on time would get about 65 rows here.
        let step = rig.step();
        assert!((20..30).contains(&step[1]), "{class:?}: {step:?}");
    }
}

#[test]
fn a_late_prompt_that_holds_blocks_goes_before_one_that_does_not() {
    let mut rig = rig(64, 8, |settings| settings.max_step_tokens = 20);
    rig.submit(ask(1, 100, 1, targets(1, 100))).unwrap();
    rig.step();
    rig.submit(ask(2, 10, 1, targets(1, 100))).unwrap();
    assert_eq!(rig.step(), [20]);
}

#[test]
fn a_priority_request_displaces_a_default_stream_in_time_for_its_target() {
    let mut rig = rig(64, 1, |_| {});
    rig.submit(ask(1, 4, 190, TARGETS)).unwrap();
    rig.step();
    rig.submit(Request {
        class: Class::Priority,
        ..ask(2, 4, 1, targets(400, 100))
    })
    .unwrap();
    while rig.busy < Duration::from_millis(400) {
        rig.step();
    }
    assert_eq!(rig.answers[&2].tokens.len(), 1);
}

#[test]
fn a_prompt_that_is_in_every_step_does_not_expire() {
    let mut rig = rig(64, 1, |settings| {
        (settings.max_step_tokens, settings.max_queue_time) = (20, Duration::from_millis(50))
    });
    rig.submit(ask(1, 190, 1, TARGETS)).unwrap();
    rig.finish();
    assert_eq!(rig.ending(1), Ending::Length);
}

#[test]
fn refuse_counts_what_is_left_of_a_prompt_that_is_running() {
    let mut rig = rig(64, 8, |settings| {
        (settings.max_step_tokens, settings.overload) = (20, Overload::Refuse)
    });
    rig.submit(ask(1, 190, 1, TARGETS)).unwrap();
    rig.step();
    let newcomer = ask(2, 100, 1, targets(300, 100));
    assert!(matches!(
        rig.submit(newcomer.clone()),
        Err(Refusal::Overloaded { .. })
    ));
    (0..8).for_each(|_| drop(rig.step()));
    assert_eq!(rig.submit(newcomer), Ok(()));
}
