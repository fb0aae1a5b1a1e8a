//! Every family behind the real batcher, in each way that a request can be served.

use std::time::Duration;

use brim_batcher::{Batcher, Event, Policy, Request, Settings};
use brim_meter::{StepTimeModel, Work};
use brim_step::*;

use crate::rig::*;

/// Each request's tokens, with their alternatives and log-probabilities.
type Answers = Vec<Vec<Sampled>>;

#[derive(Debug, Default)]
struct Seen {
    drafts: usize,
    rows: usize,
    steps: usize,
    cached_tokens: usize,
}

struct Server<'a> {
    engine: &'a mut dyn Engine,
    batcher: Batcher,
    now: Duration,
}

impl<'a> Server<'a> {
    fn new(
        engine: &'a mut dyn Engine,
        settings: Settings,
        shrink: impl FnOnce(&mut Capacity),
    ) -> Self {
        let mut handshake = engine.handshake().clone();
        shrink(&mut handshake.capacity);
        // Further rows are nearly free, so that draft tokens always pay.
        let times = Vec::from_iter((0..9).map(|power| (Work::of_rows(1 << power), STEP)));
        Self {
            batcher: Batcher::new(handshake, settings, StepTimeModel::fit(&times)),
            engine,
            now: Duration::ZERO,
        }
    }

    /// Odd requests are sampled with a seed. With `restarts`, the caches are lost every so many steps.
    fn serve(&mut self, prompts: &[Vec<TokenId>], restarts: usize) -> (Answers, Seen) {
        for (id, prompt) in (0..).zip(prompts) {
            let request = Request {
                id,
                prompt: prompt.clone(),
                max_tokens: 40,
                min_tokens: 0,
                ignore_end: true,
                sampling: Sampling {
                    temperature: (id % 2) as f32,
                    seed: id,
                    ..SCORED
                },
                arrived: self.now,
                targets: Settings::default().targets,
                class: Default::default(),
                tenant: Default::default(),
                extras: Default::default(),
            };
            self.batcher.submit(request, self.now).unwrap();
        }
        let (mut answers, mut seen, mut step) = (
            vec![Vec::new(); prompts.len()],
            Seen::default(),
            Step::default(),
        );
        while self.batcher.has_work() {
            self.batcher.plan(self.now, &mut step);
            let result = StepResult {
                elapsed: STEP,
                ..run(self.engine, &step)
            };
            self.now += STEP;
            seen.drafts += step.chunks.iter().map(|chunk| chunk.drafts).sum::<usize>();
            (seen.rows, seen.steps) = (seen.rows + step.tokens.len(), seen.steps + 1);
            self.batcher
                .apply(&step, &result, self.now, |id, event| match event {
                    Event::Token { sampled, .. } => answers[id as usize].push(sampled),
                    Event::Ended { usage, .. } => seen.cached_tokens += usage.cached_tokens,
                    Event::Scored(_) | Event::Pooled { .. } => {}
                });
            if seen.steps.is_multiple_of(restarts) {
                self.batcher.forget_blocks();
            }
        }
        (answers, seen)
    }
}

const STEP: Duration = Duration::from_millis(1);

#[test]
fn every_family_answers_bit_for_bit_the_same_however_it_is_served() {
    let plain = Settings {
        speculation: false,
        ..Settings::default()
    };
    let serial = Settings {
        policy: Policy::Serial,
        prefix_cache: false,
        ..plain
    };
    let mut random = fastrand::Rng::with_seed(1);
    // With every token of the vocabulary, so that there is always a draft to take.
    let prompts = Vec::from_iter((0..4).map(|more| {
        let mut prompt = Vec::from_iter((0..101 + 9 * more).map(|at| at % 101));
        random.shuffle(&mut prompt);
        prompt
    }));
    let mut accepted = 0;
    for checkpoint in CHECKPOINTS {
        let engine = &mut *load(&folder(checkpoint)).unwrap();
        let (alone, _) = Server::new(engine, serial, |_| ()).serve(&prompts, 0);
        assert!(alone.iter().all(|answer| answer.len() == 40));
        let same = |how: &str, server: &mut Server, restarts| {
            let (answers, seen) = server.serve(&prompts, restarts);
            assert!(answers == alone, "{checkpoint}, {how}");
            seen
        };

        let server = &mut Server::new(engine, plain, |_| ());
        let batched = same("in a batch", server, 0);
        assert!(
            same("after a cache hit", server, 0).cached_tokens >= 4 * 80,
            "{checkpoint}"
        );
        let chunks = Settings {
            max_step_tokens: 7,
            ..plain
        };
        same("in chunks", &mut Server::new(engine, chunks, |_| ()), 0);
        let restarted = same(
            "across restarts",
            &mut Server::new(engine, plain, |_| ()),
            13,
        );
        assert!(restarted.rows > batched.rows, "{checkpoint}");

        let server = &mut Server::new(engine, plain, |capacity| capacity.kv_blocks = 17);
        same("preempted", server, 0);
        assert!(server.batcher.load().preemptions > 0, "{checkpoint}");
        let few = |pools: &mut Capacity| {
            (pools.window_blocks, pools.states) = (pools.window_blocks.min(7), pools.states.min(2));
        };
        same(
            "with few windows and states",
            &mut Server::new(engine, Settings::default(), few),
            0,
        );

        // A draft needs a pair of tokens that the prompt has too, so answers become prompts until one does.
        let (mut prompts, mut alone) = (prompts.clone(), alone.clone());
        let has_drafts = (0..20).any(|_| {
            for (prompt, answer) in prompts.iter_mut().zip(&alone) {
                prompt.extend(answer.iter().map(|sampled| sampled.chosen.token));
                prompt.drain(..prompt.len().saturating_sub(200));
            }
            let (expected, unguessed) = Server::new(engine, plain, |_| ()).serve(&prompts, 0);
            let (found, seen) = Server::new(engine, Settings::default(), |_| ()).serve(&prompts, 0);
            assert!(found == expected, "{checkpoint}, with draft tokens");
            // An accepted draft takes the place of a row, and a rejected one adds to them.
            accepted += unguessed.rows + seen.drafts - seen.rows;
            alone = expected;
            seen.drafts > 0
        });
        assert!(has_drafts, "{checkpoint}");
    }
    assert!(accepted > 0, "no draft token was ever accepted");
}
