//! The fake engine can copy: after a `QUOTE` token, its answer mostly follows its prompt.

use brim_batcher::*;

use crate::rig::*;

fn quoting(id: RequestId, quoted: usize, max_tokens: usize) -> Request {
    request(id, (1..=quoted as u32).chain([QUOTE]).collect(), max_tokens)
}

fn rig(speculation: bool, sequences: usize) -> Rig {
    Rig::new(
        capacity(640, 256, sequences),
        Settings {
            policy: Policy::Adaptive,
            speculation,
            ..SETTINGS
        },
    )
}

#[test]
fn an_answer_that_quotes_its_prompt_is_the_same_in_fewer_steps_and_wrong_guesses_are_waste() {
    let request = Request {
        prompt: [&quoting(1, 50, 0).prompt[..], &[7; 20]].concat(),
        ..quoting(1, 0, 70)
    };
    let [plain, guessing] = [false, true].map(|speculation| {
        let mut rig = rig(speculation, 32);
        rig.submit(request.clone()).unwrap();
        rig.finish();
        assert_eq!(rig.answers[&1].tokens, expected_output(&request, CONTEXT));
        assert_eq!(
            rig.usage(1).flops - rig.usage(1).rejected_flops,
            rig.useful_flops(&request)
        );
        (rig.busy, rig.usage(1).rejected_flops)
    });
    assert!(
        guessing.0 < plain.0.mul_f64(0.6) && plain.1 == 0 && guessing.1 > 0,
        "{plain:?} {guessing:?}"
    );
}

#[test]
fn nothing_is_guessed_while_requests_wait_or_rows_are_not_cheap() {
    for (max_sequences, requests) in [(2, 3), (256, 60)] {
        let mut rig = rig(true, max_sequences);
        (0..requests).for_each(|id| rig.submit(quoting(id, 20, 20)).unwrap());
        for _ in 0..15 {
            rig.step();
            assert!(rig.step.chunks.iter().all(|chunk| chunk.drafts == 0));
        }
    }

    // The same request does get draft tokens when it is alone.
    let mut rig = rig(true, 2);
    rig.submit(quoting(0, 20, 20)).unwrap();
    assert!((0..15).any(|_| !rig.step().is_empty() && rig.step.chunks[0].drafts > 0));
}

#[test]
fn no_draft_token_is_computed_past_max_tokens() {
    let mut drafts = 0;
    for max_tokens in 10..30 {
        let mut rig = rig(true, 32);
        rig.submit(quoting(0, 50, max_tokens)).unwrap();
        while !rig.step().is_empty() {
            let chunk = &rig.step.chunks[0];
            // The prompt has 51 tokens, and the last output token is never computed.
            assert!(chunk.start + chunk.tokens.len() < 51 + max_tokens);
            drafts += chunk.drafts;
        }
    }
    assert!(drafts > 0);
}

#[test]
fn a_request_with_a_bias_or_a_penalty_gets_no_draft_tokens_and_the_manual_says_so() {
    let changes: [fn(&mut LogitsParams); 2] = [
        |logits| logits.logit_bias = vec![(1, 0.5)],
        |logits| logits.presence_penalty = 0.5,
    ];
    for change in changes {
        let (mut rig, mut request) = (rig(true, 2), quoting(0, 20, 20));
        change(&mut request.extras.logits);
        rig.submit(request).unwrap();
        assert!((0..15).all(|_| rig.step().is_empty() || rig.step.chunks[0].drafts == 0));
    }
    let manual = include_str!("../../../../docs/api.md");
    assert!(manual.contains("a penalty, a bias, banned tokens or a schema gets no\n[speculation]"));
}
