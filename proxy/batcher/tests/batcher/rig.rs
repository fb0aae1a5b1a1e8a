//! A fake engine whose KV blocks hold token ids. Its next token is a hash of what it reads through
//! the block table, so a block that is lost, stale or overwritten changes the answer.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use brim_batcher::*;
use brim_meter::{RequestUsage, Targets, Tokens, Totals, Work};
use brim_step::*;

pub const END: TokenId = 0;
/// A sequence that holds this token gets logits that are not finite.
pub const POISON: TokenId = 99;
/// After a prompt with this token, most of the answer counts up from 1, as such a prompt does.
pub const QUOTE: TokenId = 98;

/// The engine dies in a step that has this token.
pub const DEADLY: TokenId = 97;

pub struct FakeEngine {
    handshake: Handshake,
    /// For each position, a hash of every token up to it, as real keys depend on all of them, and its own.
    kv: Vec<[(u64, TokenId); BLOCK_TOKENS]>,
}

fn fold(hash: u64, token: TokenId) -> u64 {
    (hash ^ u64::from(token) ^ 0x55)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

fn next_token(kv: &[(u64, TokenId)], may_end: bool) -> TokenId {
    let hashed = (kv.iter().map(|(hash, _)| *hash).fold(0, u64::wrapping_add) >> 8) as TokenId;
    let is_quoting = kv.iter().any(|(_, token)| *token == QUOTE) && !hashed.is_multiple_of(23);
    let token = if is_quoting {
        kv[kv.len() - 1].1 % 50 + 1
    } else {
        hashed % 60
    };
    if token == END && !may_end { 1 } else { token }
}

/// The answer that a request must get, however it is batched.
pub fn expected_output(request: &Request, room: usize) -> Vec<TokenId> {
    let mut known = request.prompt.clone();
    let start = known.len();
    while known.len() < room.min(start + request.max_tokens) {
        let hashes = known.iter().scan(0, |hash, &token| {
            *hash = fold(*hash, token);
            Some((*hash, token))
        });
        let token = next_token(
            &hashes.collect::<Vec<_>>(),
            known.len() - start >= request.min_tokens,
        );
        known.push(token);
        if token == END && !request.ignore_end {
            break;
        }
    }
    known.split_off(start)
}

impl Engine for FakeEngine {
    fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        let capacity = self.handshake.capacity;
        assert!((1..=capacity.step_tokens).contains(&step.tokens.len()));
        assert!(step.chunks.len() <= capacity.step_sequences);
        result.sampled.clear();
        for chunk in &step.chunks {
            assert!(!chunk.tokens.is_empty());
            let table = &step.blocks[chunk.blocks.clone()];
            for block in &table[chunk.start / BLOCK_TOKENS..] {
                let holders = step.blocks.iter().filter(|&other| other == block).count();
                assert_eq!(holders, 1, "block {block} is written while shared");
            }
            let at = |p: usize| (table[p / BLOCK_TOKENS] as usize, p % BLOCK_TOKENS);
            let read = |kv: &[[_; BLOCK_TOKENS]], p: usize| kv[at(p).0][at(p).1];
            for (position, &token) in (chunk.start..).zip(&step.tokens[chunk.tokens.clone()]) {
                let hash = position.checked_sub(1).map_or(0, |p| read(&self.kv, p).0);
                self.kv[at(position).0][at(position).1] = (fold(hash, token), token);
            }
            for (row, end, sampling) in chunk.sampled() {
                let (kv, mut sampled): (Vec<_>, _) = (
                    (0..end).map(|p| read(&self.kv, p)).collect(),
                    Sampled::default(),
                );
                sampled.chosen.token =
                    (step.rules(chunk, row).forced).unwrap_or(next_token(&kv, sampling.may_end));
                result.sampled.push(
                    kv.iter()
                        .all(|(_, token)| *token != POISON)
                        .then_some(sampled),
                );
            }
        }
        assert!(result.sampled.len() <= capacity.step_sequences);
        let work: Work = step.chunks.iter().map(Work::of_chunk).sum();
        result.flops = work.flops(&self.handshake.shape);
        result.elapsed = Duration::from_micros(1000 * work.rows.max(8) + work.kv_reads);
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub tokens: Vec<TokenId>,
    /// The prompt tokens that were scored.
    pub scores: Vec<TokenId>,
    /// The sum of the shares that were reported after each step.
    pub step_seconds: f64,
    pub end: Option<(Ending, RequestUsage)>,
}

fn record(answers: &mut BTreeMap<RequestId, Answer>, id: RequestId, event: Event) {
    let answer = answers.get_mut(&id).unwrap();
    assert!(
        answer.end.is_none(),
        "request {id} has an event after its end"
    );
    match event {
        Event::Token { sampled, .. } => answer.tokens.push(sampled.chosen.token),
        Event::Ended { ending, usage } => answer.end = Some((ending, usage)),
        Event::Scored(score) => answer.scores.push(score.chosen.token),
    }
}

pub struct Rig {
    pub batcher: Batcher,
    pub engine: FakeEngine,
    pub answers: BTreeMap<RequestId, Answer>,
    pub step: Step,
    pub limit: Limit,
    pub busy: Duration,
    pub full_batch_seconds: f64,
    pub totals: Totals,
    pub flops: u64,
    /// Added to every step.
    pub padding_flops: u64,
    /// Whether the next step is planned while this one runs.
    pub plans_ahead: bool,
    /// Whether the engine dies in the next step.
    pub dies: bool,
    /// The chunks in each step that it died in.
    pub crashes: Vec<usize>,
}

pub const TARGETS: Targets = Targets {
    ttft: Duration::from_secs(2),
    tpot: Duration::from_millis(100),
};

pub const SETTINGS: Settings = Settings {
    policy: Policy::Fixed,
    max_sequences: usize::MAX,
    max_step_tokens: usize::MAX,
    max_queue: 1000,
    max_queue_time: Duration::MAX,
    prefix_cache: true,
    speculation: true,
    overload: Overload::Queue,
    targets: TARGETS,
    occupancy: Occupancy::Plateau,
};

pub const CONTEXT: usize = 200;

pub fn capacity(kv_blocks: usize, step_tokens: usize, step_sequences: usize) -> Capacity {
    Capacity {
        kv_blocks,
        step_tokens,
        step_sequences,
    }
}

pub fn request(id: RequestId, prompt: Vec<TokenId>, max_tokens: usize) -> Request {
    Request {
        id,
        prompt,
        max_tokens,
        min_tokens: 0,
        ignore_end: true,
        sampling: Sampling::GREEDY,
        extras: Default::default(),
        arrived: Duration::ZERO,
        targets: TARGETS,
        class: Class::Default,
        tenant: Tenant::default(),
    }
}

impl Rig {
    pub fn new(capacity: Capacity, settings: Settings) -> Self {
        let handshake = Handshake {
            shape: ModelShape {
                layers: 2,
                hidden: 32,
                intermediate: 64,
                heads: 2,
                kv_heads: 1,
                head_size: 16,
                vocabulary: 100,
                context: CONTEXT,
                window: None,
                weight_bytes: 2,
                stored: None,
                kv_int8: false,
            },
            end_tokens: vec![END],
            capacity,
            device: DeviceInfo {
                name: "fake".into(),
                kind: DeviceKind::Cpu { threads: 1 },
                rated: None,
                execution: Default::default(),
                measured: Ceilings {
                    flops_per_second: 1e9,
                    bytes_per_second: 1e9,
                },
            },
        };
        let mut engine = FakeEngine {
            handshake: handshake.clone(),
            kv: vec![Default::default(); capacity.kv_blocks],
        };
        Self {
            batcher: Batcher::new(handshake, settings, calibrate(&mut engine).unwrap()),
            engine,
            answers: BTreeMap::new(),
            step: Step::default(),
            limit: Limit::Demand,
            busy: Duration::ZERO,
            full_batch_seconds: 0.0,
            totals: Totals::default(),
            flops: 0,
            padding_flops: 0,
            plans_ahead: false,
            dies: false,
            crashes: Vec::new(),
        }
    }

    pub fn submit(&mut self, request: Request) -> Result<(), Refusal> {
        let id = request.id;
        self.batcher.submit(
            Request {
                arrived: self.busy,
                ..request
            },
            self.busy,
        )?;
        self.answers.insert(id, Answer::default());
        Ok(())
    }

    pub fn cancel(&mut self, id: RequestId) {
        if let Some(usage) = self.batcher.cancel(id) {
            let before = self
                .answers
                .get_mut(&id)
                .unwrap()
                .end
                .replace((Ending::Cancelled, usage));
            assert!(before.is_none(), "request {id} ended twice");
        }
    }

    /// Runs one step, and gives the lengths of its chunks.
    pub fn step(&mut self) -> Vec<usize> {
        self.batcher
            .shed(self.busy, |id, event| record(&mut self.answers, id, event));
        if !self.batcher.has_work() {
            return Vec::new();
        }
        self.limit = self.batcher.plan(self.busy, &mut self.step).limit;
        let in_step: HashSet<_> = self.step.blocks.iter().collect();
        assert!(in_step.len() <= self.batcher.load().held_blocks);
        if self.plans_ahead {
            self.batcher.plan_ahead(self.busy);
        }
        if std::mem::take(&mut self.dies) || self.step.tokens.contains(&DEADLY) {
            self.engine.kv.fill(Default::default());
            self.crashes.push(self.step.chunks.len());
            self.batcher
                .crashed(|id, event| record(&mut self.answers, id, event));
            return vec![0];
        }
        let mut result = StepResult::default();
        self.engine.run(&self.step, &mut result).unwrap();
        self.busy += result.elapsed;
        result.padding_flops = self.padding_flops;
        self.flops += result.flops + result.padding_flops;
        let totals = self
            .batcher
            .apply(&self.step, &result, self.busy, |id, event| {
                record(&mut self.answers, id, event)
            });
        for (id, seconds) in self.batcher.last_step_by_request() {
            self.answers.get_mut(id).unwrap().step_seconds += seconds;
        }
        self.batcher.observe(&Counters::default(), self.busy);
        self.totals += totals;
        self.full_batch_seconds +=
            totals.prompt_full_batch_seconds + totals.output_full_batch_seconds;
        self.step
            .chunks
            .iter()
            .map(|chunk| chunk.tokens.len())
            .collect()
    }

    pub fn finish(&mut self) {
        for _ in 0..100_000 {
            if self.step().is_empty() {
                let load = self.batcher.load();
                assert_eq!((load.running, load.waiting, load.held_blocks), (0, 0, 0));
                return;
            }
        }
        panic!("the batcher never finished");
    }

    pub fn ending(&self, id: RequestId) -> Ending {
        self.answers[&id].end.unwrap().0
    }

    pub fn usage(&self, id: RequestId) -> RequestUsage {
        self.answers[&id].end.unwrap().1
    }

    pub fn useful_flops(&self, request: &Request) -> u64 {
        let tokens = Tokens {
            prompt: request.prompt.len(),
            cached: self.usage(request.id).cached_tokens,
            output: self.answers[&request.id].tokens.len(),
        };
        let scores = Work {
            samples: (self.answers[&request.id].scores.len() * tokens.output.min(1)) as u64,
            ..Work::NONE
        };
        (Work::of_request(tokens) + scores).flops(&self.engine.handshake.shape)
    }
}
