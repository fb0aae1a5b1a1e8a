//! Models with windowed layers beside those that attend to every position.

use brim_batcher::*;
use brim_step::{BLOCK_TOKENS, Capacity, ModelShape};

use crate::rig::*;

fn rig(window: usize, window_blocks: usize, step_tokens: usize) -> Rig {
    let shape = ModelShape {
        context: 40_000,
        ..layered(Some(window), false)
    };
    Rig::of_shape(
        shape,
        Capacity {
            window_blocks,
            ..capacity(4000, step_tokens, 8)
        },
        SETTINGS,
    )
}

#[test]
fn a_long_request_holds_only_the_blocks_of_its_window_and_one_chunk() {
    for plans_ahead in [false, true] {
        let mut rig = Rig {
            plans_ahead,
            ..rig(1024, 4000, 512)
        };
        rig.serve(0, text(1, 32_000), 20);
        // Planning ahead reserves the first position of the next chunk.
        assert_eq!(
            rig.most_window_blocks,
            (1024 + 512) / BLOCK_TOKENS + usize::from(plans_ahead)
        );
    }
}

#[test]
fn a_chunk_is_cut_to_the_window_blocks_that_are_free() {
    let mut rig = rig(32, 6, 512);
    rig.submit(request(0, text(1, 200), 1)).unwrap();
    assert_eq!((rig.step(), rig.limit), (vec![96], Limit::Kv));
    assert_eq!(rig.batcher.kv_usage(), 2.0 / 6.0);
    assert_eq!([rig.step(), rig.step()], [[64], [40]]);
}

#[test]
fn a_prompt_is_refused_only_if_neither_it_nor_a_window_fits() {
    let refusal = Refusal::PastPool {
        tokens: 65,
        pool: 64,
    };
    assert_eq!(
        rig(64, 4, 32).submit(request(0, text(1, 65), 1)),
        Err(refusal)
    );
    assert_eq!(rig(64, 5, 32).serve(0, text(1, 1000), 100).len(), 1100);
}

#[test]
fn a_long_prompt_does_not_push_a_chat_out_of_the_cache() {
    let mut rig = rig(64, 40, 64);
    let first = text(1, 500);
    rig.serve(0, first.clone(), 100);
    rig.serve(1, text(2, 5000), 1);
    // The template has dropped the answer's reasoning, and rewritten the end of the prompt.
    rig.serve(2, [&first[..496], &text(3, 50)].concat(), 1);
    assert!(rig.usage(2).cached_tokens >= 480, "{:?}", rig.usage(2));
}

#[test]
fn a_shared_beginning_is_kept_once_a_second_prompt_has_shown_where_it_ends() {
    let mut rig = rig(64, 30, 64);
    let cached = [0, 1, 2].map(|id| {
        rig.serve(id, [text(9, 320), text(id as u32, 1000)].concat(), 1);
        rig.usage(id).cached_tokens
    });
    assert_eq!(cached, [0, 0, 320]);
}
