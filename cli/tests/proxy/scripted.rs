//! An engine that gives a set answer, and that a test can hold, slow or break.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brim_step::*;

use crate::tokenizers::{END, GO, OTHER_END, VOCABULARY};

/// In an answer, stands for logits that are not finite.
pub const NOT_FINITE: TokenId = TokenId::MAX;

pub const SHAPE: ModelShape = ModelShape {
    layers: 2,
    hidden: 32,
    intermediate: 64,
    heads: 2,
    kv_heads: 1,
    head_size: 16,
    vocabulary: VOCABULARY,
    context: 100_000,
    weight_bytes: 2,
    ..ModelShape::UNKNOWN
};

#[derive(Default)]
pub struct Script {
    /// Follows the last `GO` token. After it come end tokens, or `x` where one isn't allowed.
    /// In place of a token that a mask forbids, it takes an allowed one at random.
    pub answer: Mutex<Vec<TokenId>>,
    pub step_time: Mutex<Duration>,
    pub last_sampling: Mutex<Option<Sampling>>,
    pub last_adjustments: Mutex<Vec<Adjustment>>,
    pub steps: AtomicUsize,
    /// If not zero, the step with this number waits.
    pub hold_at: AtomicUsize,
    pub broken: AtomicBool,
    pub panics: AtomicBool,
    /// While set, the device draws this steadily, and reports it with an occupancy of a quarter.
    pub watts: Mutex<Option<f64>>,
}

pub struct ScriptedEngine {
    handshake: Handshake,
    script: Arc<Script>,
    /// For each position, how many tokens have followed `GO`.
    kv: Vec<usize>,
    started: Instant,
}

impl ScriptedEngine {
    pub fn new(capacity: Capacity, script: Arc<Script>) -> Self {
        let device = DeviceInfo {
            name: "scripted".into(),
            kind: DeviceKind::Cpu { threads: 1 },
            rated: None,
            execution: Default::default(),
            measured: Ceilings {
                flops_per_second: 1e9,
                bytes_per_second: 1e9,
            },
        };
        Self {
            handshake: Handshake {
                shape: SHAPE,
                end_tokens: vec![END, OTHER_END],
                capacity,
                device,
            },
            script,
            started: Instant::now(),
            kv: vec![0; capacity.kv_blocks * BLOCK_TOKENS],
        }
    }

    fn sample(
        &self,
        index: usize,
        sampling: Sampling,
        step: &Step,
        rules: Rules,
    ) -> Option<Sampled> {
        *self.script.last_sampling.lock().unwrap() = Some(sampling);
        *self.script.last_adjustments.lock().unwrap() =
            step.adjustments[rules.adjustments].to_vec();
        let mut token = match rules
            .forced
            .or(self.script.answer.lock().unwrap().get(index).copied())
            .unwrap_or(END)
        {
            NOT_FINITE => return None,
            END | OTHER_END if !sampling.may_end => b'x'.into(),
            token => token,
        };
        let mask = &step.masks[rules.mask];
        let is_allowed = |token: &TokenId| {
            mask.is_empty() || mask[*token as usize / 32] >> (token % 32) & 1 == 1
        };
        if !is_allowed(&token) {
            let allowed: Vec<_> = (0..VOCABULARY as TokenId).filter(is_allowed).collect();
            let closers: Vec<_> = b"\"}]>"
                .map(TokenId::from)
                .into_iter()
                .filter(is_allowed)
                .collect();
            let mut chance = fastrand::Rng::with_seed(sampling.seed ^ (index as u64) << 32);
            token = chance
                .choice(closers)
                .filter(|_| chance.u8(..4) == 0)
                .or(chance.choice(allowed))?;
        }
        let top = std::array::from_fn(|rank| Scored {
            token: (token + rank as TokenId) % VOCABULARY as TokenId,
            logprob: -0.5 - rank as f32,
        });
        Some(Sampled {
            chosen: top[0],
            top,
            top_len: sampling.logprobs.unwrap_or(0).into(),
        })
    }
}

impl Engine for ScriptedEngine {
    fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    fn counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        if let Some(watts) = *self.script.watts.lock().unwrap() {
            let reading = |value| {
                Some(Reading {
                    value,
                    age: Duration::from_millis(125),
                })
            };
            counters[Counter::SmOccupancy as usize] = reading(0.25);
            counters[Counter::EnergyJoules as usize] =
                reading(watts * self.started.elapsed().as_secs_f64());
        }
        counters
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        let (start, script) = (Instant::now(), self.script.clone());
        let number = script.steps.fetch_add(1, SeqCst) + 1;
        while script.hold_at.load(SeqCst) == number {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(!script.panics.load(SeqCst), "a kernel panicked");
        if script.broken.load(SeqCst) {
            return Err("the device is gone".into());
        }
        result.sampled.clear();
        for chunk in &step.chunks {
            let table = &step.blocks[chunk.blocks.clone()];
            let slot =
                |p: usize| table[p / BLOCK_TOKENS] as usize * BLOCK_TOKENS + p % BLOCK_TOKENS;
            let mut since_go = chunk.start.checked_sub(1).map_or(0, |p| self.kv[slot(p)]);
            for (position, &token) in (chunk.start..).zip(&step.tokens[chunk.tokens.clone()]) {
                since_go = if token == GO { 0 } else { since_go + 1 };
                self.kv[slot(position)] = since_go;
            }
            let sample = |(row, position, sampling)| {
                self.sample(
                    self.kv[slot(position - 1)],
                    sampling,
                    step,
                    step.rules(chunk, row),
                )
            };
            result.sampled.extend(chunk.sampled().map(sample));
        }
        let step_time = *script.step_time.lock().unwrap();
        std::thread::sleep(step_time);
        result.elapsed = start.elapsed();
        Ok(())
    }
}
