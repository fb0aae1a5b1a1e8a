use brim_batcher::*;

use crate::rig::*;

fn prompt(first: u32, len: u32) -> Vec<u32> {
    (0..len).map(|i| 1 + (first + i * 7) % 90).collect()
}

#[test]
fn prompt_chunks_ride_with_decodes_under_one_budget() {
    let mut rig = Rig::new(capacity(64, 32, 8), SETTINGS);
    rig.submit(request(1, prompt(1, 10), 9)).unwrap();
    assert_eq!(rig.step(), [10]);
    rig.submit(request(2, prompt(2, 70), 2)).unwrap();
    rig.submit(request(3, prompt(3, 5), 9)).unwrap();
    assert_eq!(rig.step(), [1, 31]);
    assert_eq!(rig.step(), [1, 31]);
    assert_eq!(rig.step(), [1, 8, 5]);
    assert_eq!(rig.step(), [1, 1, 1]);
    assert_eq!(rig.step(), [1, 1]);
}

#[test]
fn serial_runs_one_request_at_a_time_in_order() {
    let settings = Settings {
        policy: Policy::Serial,
        ..SETTINGS
    };
    let mut rig = Rig::new(capacity(64, 32, 8), settings);
    rig.submit(request(1, prompt(1, 10), 2)).unwrap();
    rig.submit(request(2, prompt(2, 20), 2)).unwrap();
    assert_eq!([(); 4].map(|()| rig.step()), [[10], [1], [20], [1]]);
}

#[test]
fn a_repeated_prompt_is_cached_up_to_its_last_token() {
    for (prefix_cache, len, cached) in [
        (true, 64, 48),
        (true, 65, 64),
        (true, 15, 0),
        (false, 65, 0),
    ] {
        let mut rig = Rig::new(
            capacity(64, 128, 8),
            Settings {
                prefix_cache,
                ..SETTINGS
            },
        );
        for id in [1, 2] {
            rig.submit(request(id, prompt(1, len), 3)).unwrap();
            rig.finish();
        }
        assert_eq!(
            [rig.usage(1).cached_tokens, rig.usage(2).cached_tokens],
            [0, cached]
        );
        assert_eq!(rig.answers[&1].tokens, rig.answers[&2].tokens);
    }
}

#[test]
fn the_next_turn_of_a_chat_reuses_the_last_answer() {
    let mut rig = Rig::new(capacity(64, 128, 8), SETTINGS);
    rig.submit(request(1, prompt(1, 20), 30)).unwrap();
    rig.finish();
    let chat = [prompt(1, 20), rig.answers[&1].tokens.clone(), prompt(5, 9)].concat();
    rig.submit(request(2, chat, 1)).unwrap();
    rig.finish();
    assert_eq!(rig.usage(2).cached_tokens, 48);
}

#[test]
fn the_cache_drops_the_least_recently_used_prompt_from_its_end() {
    let mut rig = Rig::new(capacity(6, 128, 8), SETTINGS);
    for (id, first) in [(1, 1), (2, 2), (3, 1), (4, 3), (5, 1), (6, 2)] {
        rig.submit(request(id, prompt(first, 33), 1)).unwrap();
        rig.finish();
    }
    assert_eq!(
        [3, 5, 6].map(|id| rig.usage(id).cached_tokens),
        [32, 32, 16]
    );
}

#[test]
fn preempted_requests_resume_with_the_same_tokens() {
    let mut rig = Rig::new(capacity(8, 64, 8), SETTINGS);
    let requests = [1, 2, 3].map(|id| request(id, prompt(id as u32, 10), 80));
    requests.iter().for_each(|r| rig.submit(r.clone()).unwrap());
    rig.finish();
    assert!(rig.batcher.load().preemptions > 0);
    for request in &requests {
        assert_eq!(
            rig.answers[&request.id].tokens,
            expected_output(request, CONTEXT)
        );
    }
    assert_eq!(rig.usage(1).flops, rig.useful_flops(&requests[0]));
    assert!(rig.usage(3).flops > rig.useful_flops(&requests[2]));
}

#[test]
fn a_sequence_that_fills_the_pool_or_the_context_ends_with_length() {
    for (blocks, tokens) in [(2, 23), (64, CONTEXT - 10)] {
        let mut rig = Rig::new(capacity(blocks, 64, 8), SETTINGS);
        rig.submit(request(1, prompt(1, 10), usize::MAX)).unwrap();
        rig.finish();
        assert_eq!(
            (rig.ending(1), rig.answers[&1].tokens.len()),
            (Ending::Length, tokens)
        );
    }
}

#[test]
fn a_prompt_that_can_never_run_is_refused_with_both_numbers() {
    let mut rig = Rig::new(capacity(4, 64, 8), SETTINGS);
    for (prompt, refusal) in [
        (vec![], Refusal::Empty),
        (
            prompt(1, 65),
            Refusal::PastPool {
                tokens: 65,
                pool: 64,
            },
        ),
        (
            prompt(1, 200),
            Refusal::PastContext {
                tokens: 200,
                context: 200,
            },
        ),
        (
            vec![100],
            Refusal::UnknownToken {
                token: 100,
                vocabulary: 100,
            },
        ),
    ] {
        assert_eq!(rig.submit(request(1, prompt, 1)), Err(refusal));
    }
    assert!(!rig.batcher.has_work());
}

#[test]
fn the_queue_counts_only_requests_that_do_not_fit_the_batch() {
    let mut rig = Rig::new(
        capacity(64, 64, 2),
        Settings {
            max_queue: 1,
            ..SETTINGS
        },
    );
    let accepted = [1, 2, 3, 4].map(|id| rig.submit(request(id, prompt(1, 4), 1)));
    assert_eq!(
        accepted,
        [
            Ok(()),
            Ok(()),
            Ok(()),
            Err(Refusal::QueueFull { max_queue: 1 })
        ]
    );
    rig.step();
    assert_eq!(rig.submit(request(4, prompt(1, 4), 1)), Ok(()));
}

#[test]
fn a_paused_request_holds_nobody_up() {
    let mut rig = Rig::new(capacity(2, 64, 1), SETTINGS);
    let slow = request(1, prompt(1, 20), 10);
    rig.submit(slow.clone()).unwrap();
    rig.submit(request(2, prompt(2, 30), 1)).unwrap();
    rig.step();
    rig.batcher.pause(1);
    assert_eq!([rig.step(), rig.step()], [vec![30], vec![]]);
    rig.batcher.resume(1);
    rig.finish();
    assert_eq!(rig.answers[&1].tokens, expected_output(&slow, CONTEXT));
}

#[test]
fn bad_logits_fail_one_request_alone() {
    let mut rig = Rig::new(capacity(64, 64, 8), SETTINGS);
    rig.submit(request(1, vec![POISON, 3], 5)).unwrap();
    rig.submit(request(2, prompt(1, 4), 5)).unwrap();
    rig.finish();
    assert_eq!(
        [rig.ending(1), rig.ending(2)],
        [Ending::Failed, Ending::Length]
    );
}

#[test]
fn a_long_context_pays_for_its_kv_reads() {
    let mut rig = Rig::new(capacity(64, 256, 8), SETTINGS);
    rig.submit(request(1, prompt(1, 161), 1)).unwrap();
    rig.finish();
    rig.submit(request(2, prompt(1, 161), 30)).unwrap();
    rig.submit(request(3, prompt(2, 1), 30)).unwrap();
    rig.finish();
    let extra = rig.usage(2).device_seconds - rig.usage(3).device_seconds;
    assert!((extra / (30.0 * 160e-6) - 1.0).abs() < 0.1, "{extra}");
}

#[test]
fn a_slow_reader_recomputes_nothing_while_the_pool_has_room() {
    let mut rig = Rig::new(
        capacity(64, 64, 1),
        Settings {
            prefix_cache: false,
            ..SETTINGS
        },
    );
    let slow = request(1, prompt(1, 40), 10);
    rig.submit(slow.clone()).unwrap();
    for _ in 0..5 {
        rig.step();
        rig.batcher.pause(1);
        rig.batcher.resume(1);
    }
    rig.finish();
    assert_eq!(rig.usage(1).flops, rig.useful_flops(&slow));
}

#[test]
fn steps_that_miss_the_tpot_target_leave_no_headroom() {
    let used = |tpot_micros| {
        let mut settings = SETTINGS;
        settings.targets.tpot = std::time::Duration::from_micros(tpot_micros);
        let mut rig = Rig::new(capacity(640, 64, 64), settings);
        (0..6).for_each(|id| rig.submit(request(id, prompt(id as u32, 1), 190)).unwrap());
        rig.finish();
        rig.full_batch_seconds / rig.busy.as_secs_f64()
    };
    // One decode takes up to 8.2 ms, and six up to 9.2 ms.
    assert!(used(100_000) < 0.9 && used(8300) > 1.0);
}

#[test]
fn blocks_that_a_running_request_shares_need_no_room_in_the_pool() {
    let mut rig = Rig::new(capacity(7, 128, 8), SETTINGS);
    rig.submit(request(1, prompt(1, 65), 5)).unwrap();
    rig.step();
    rig.submit(request(2, prompt(1, 65), 5)).unwrap();
    assert_eq!(rig.step(), [1, 1]);
    assert_eq!(rig.batcher.load().held_blocks, 6);
}

#[test]
fn a_request_takes_no_blocks_while_the_token_budget_is_spent() {
    let mut rig = Rig::new(capacity(64, 32, 8), SETTINGS);
    rig.submit(request(1, prompt(1, 32), 5)).unwrap();
    rig.submit(request(2, prompt(2, 32), 5)).unwrap();
    assert_eq!((rig.step(), rig.limit), (vec![32], Limit::MaxStepTokens));
    assert_eq!(rig.batcher.load().held_blocks, 2);
}
