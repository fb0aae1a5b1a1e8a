//! Models with recurrent layers.

use brim_batcher::*;
use brim_step::{Capacity, ModelShape};

use crate::rig::*;

fn rig(states: usize, settings: Settings) -> Rig {
    let shape = ModelShape {
        context: 8000,
        ..layered(None, true)
    };
    Rig::of_shape(
        shape,
        Capacity {
            states,
            ..capacity(2000, 500, 32)
        },
        settings,
    )
}

#[test]
fn the_second_turn_of_a_long_chat_computes_little_of_its_prompt() {
    // The template keeps the answer, or rewrites it and the last 4 tokens of the prompt.
    for (kept, cached) in [(4302, 4288), (3998, 3984)] {
        let mut rig = rig(4, SETTINGS);
        let first = rig.serve(0, text(1, 4002), 300);
        let second = [&first[..kept], &text(2, 100)].concat();
        rig.serve(1, second.clone(), 5);
        assert_eq!(rig.usage(1).cached_tokens, cached);
        assert!(10 * (second.len() - cached) < second.len());
    }
}

#[test]
fn a_request_pays_for_one_checkpoint_and_leaves_two() {
    let mut rig = rig(5, SETTINGS);
    let chat = rig.serve(0, text(1, 100), 60);
    rig.submit(request(1, text(2, 2000), 500)).unwrap();
    let mut extra_saves = 0;
    while !rig.step().is_empty() {
        extra_saves += rig.step.saves.len() - 1;
    }
    assert_eq!(extra_saves, 1);
    // So five states were enough to keep both of the earlier chat's.
    rig.serve(2, chat[..90].into(), 1);
    assert_eq!(rig.usage(2).cached_tokens, 80);
}

#[test]
fn a_shared_beginning_is_kept_once_a_second_prompt_has_shown_where_it_ends() {
    let mut rig = rig(8, SETTINGS);
    let cached = [0, 1, 2].map(|id| {
        rig.serve(id, [text(9, 320), text(id as u32, 100)].concat(), 1);
        rig.usage(id).cached_tokens
    });
    assert_eq!(cached, [0, 0, 320]);
}

#[test]
fn choices_share_even_a_short_prompt_with_the_prefix_cache_off() {
    for (shares_prompt, cached) in [(true, 16), (false, 0)] {
        let mut rig = rig(
            4,
            Settings {
                prefix_cache: false,
                ..SETTINGS
            },
        );
        let mut first = request(0, text(1, 30), 5);
        first.extras.shares_prompt = shares_prompt;
        rig.submit(first).unwrap();
        rig.step();
        assert_eq!(rig.step.saves.len(), 1 + usize::from(shares_prompt));
        rig.serve(1, text(1, 30), 5);
        assert_eq!(rig.usage(1).cached_tokens, cached);
    }
}

#[test]
fn requests_wait_for_a_state_and_the_usage_shows_it() {
    let mut rig = rig(2, SETTINGS);
    (0..3).for_each(|id| rig.submit(request(id, text(id as u32, 10), 5)).unwrap());
    assert_eq!((rig.step(), rig.limit), (vec![10, 10], Limit::Kv));
    assert_eq!(rig.batcher.kv_usage(), 1.0);
    rig.finish();
}

#[test]
fn each_draft_token_needs_a_free_state_and_changes_no_answer() {
    let prompt = [Vec::from_iter(1..=50), vec![QUOTE], vec![7; 20]].concat();
    let request = request(0, prompt, 100);
    let most_drafts = [1, 3].map(|states| {
        let mut rig = rig(
            states,
            Settings {
                policy: Policy::Adaptive,
                prefix_cache: false,
                ..SETTINGS
            },
        );
        rig.submit(request.clone()).unwrap();
        let mut most = 0;
        while !rig.step().is_empty() {
            most = most.max(rig.step.chunks[0].drafts);
        }
        assert_eq!(rig.answers[&0].tokens, expected_output(&request, 8000));
        assert_eq!(rig.usage(0).rejected_flops > 0, states > 1);
        most
    });
    assert_eq!(most_drafts, [0, 2]);
}
