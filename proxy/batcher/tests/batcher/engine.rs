//! A fake engine whose KV blocks hold token ids. Its next token is a hash of what it reads through
//! the block table, so a block that is lost, stale or overwritten changes the answer.
//! Its window blocks and its states hold the same hashes, and must agree with the KV blocks.

use std::collections::HashSet;
use std::time::Duration;

use brim_batcher::Request;
use brim_meter::Work;
use brim_step::*;

pub const END: TokenId = 0;
/// A sequence that holds this token gets logits that are not finite.
pub const POISON: TokenId = 99;
/// After a prompt with this token, most of the answer counts up from 1, as such a prompt does.
pub const QUOTE: TokenId = 98;

/// The engine dies in a step that has this token.
pub const DEADLY: TokenId = 97;

pub struct FakeEngine {
    pub handshake: Handshake,
    /// For each position, a hash of every token up to it, as real keys depend on all of them, and its own.
    kv: Vec<[(u64, TokenId); BLOCK_TOKENS]>,
    windows: Vec<[u64; BLOCK_TOKENS]>,
    states: Vec<u64>,
    /// Calibration's steps start from positions that nothing has computed.
    pub is_calibrating: bool,
}

impl FakeEngine {
    pub fn new(handshake: Handshake) -> Self {
        let capacity = handshake.capacity;
        Self {
            handshake,
            kv: vec![Default::default(); capacity.kv_blocks],
            windows: vec![Default::default(); capacity.window_blocks],
            states: vec![0; capacity.states],
            is_calibrating: false,
        }
    }

    /// `hash` is of the chunk's sequence, up to and with a position.
    fn run_window(&mut self, step: &Step, chunk: &Chunk, hash: impl Fn(usize) -> u64) {
        let (shape, table) = (
            self.handshake.shape,
            &step.window_blocks[chunk.window_blocks.clone()],
        );
        let Some(window) = shape.window else {
            return assert!(table.is_empty());
        };
        let (first, end) = (
            shape.first_window_block(chunk.start),
            chunk.start + chunk.tokens.len(),
        );
        assert_eq!(table.len(), end.div_ceil(BLOCK_TOKENS) - first);
        for block in &table[chunk.start / BLOCK_TOKENS - first..] {
            let holders = step.window_blocks.iter().filter(|&other| other == block);
            assert_eq!(
                holders.count(),
                1,
                "window block {block} is written while shared"
            );
        }
        for position in (chunk.start + 1).saturating_sub(window)..end {
            let block = table[position / BLOCK_TOKENS - first] as usize;
            let entry = &mut self.windows[block][position % BLOCK_TOKENS];
            if position >= chunk.start {
                *entry = hash(position);
            }
            assert!(
                self.is_calibrating || *entry == hash(position),
                "the window has lost position {position}"
            );
        }
    }

    fn run_state(&mut self, step: &Step, chunk: &Chunk, hash: impl Fn(usize) -> u64) {
        let saves = &step.saves[chunk.saves.clone()];
        if self.handshake.shape.costs().state_bytes == 0 {
            return assert!(saves.is_empty());
        }
        assert!(
            self.is_calibrating
                || chunk.start == 0
                || self.states[chunk.state as usize] == hash(chunk.start - 1),
            "state {} is not that of position {}",
            chunk.state,
            chunk.start
        );
        assert!(saves.is_sorted_by(|a, b| a.rows < b.rows) && saves[0].rows > 0);
        assert_eq!(saves[saves.len() - 1].rows, chunk.tokens.len());
        for save in saves {
            let writers = step.saves.iter().filter(|other| other.state == save.state);
            let mut readers = step.chunks.iter().filter(|other| other.state == save.state);
            assert!(writers.count() == 1 && readers.all(|reader| reader == chunk));
            self.states[save.state as usize] = hash(chunk.start + save.rows - 1);
        }
    }
}

/// A token always goes to the same experts.
fn touched_experts(tokens: &[TokenId], experts: ExpertCosts) -> u64 {
    let mut touched = HashSet::new();
    for (&token, layer) in tokens
        .iter()
        .flat_map(|token| (0..experts.layers).map(move |layer| (token, layer)))
    {
        let mut order = Vec::from_iter(0..experts.count as TokenId);
        order.sort_by_key(|&expert| fold(fold(fold(layer as u64, token), expert), 0));
        touched.extend(
            order[..experts.active]
                .iter()
                .map(|&expert| (layer, expert)),
        );
    }
    touched.len() as u64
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
        result.pooled.clear();
        for chunk in &step.chunks {
            assert!(!chunk.tokens.is_empty());
            assert!(
                !self.handshake.shape.needs_whole_prompts()
                    || chunk.start == 0 && chunk.sampling.is_some()
            );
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
            let kv = std::mem::take(&mut self.kv);
            self.run_window(step, chunk, |position| read(&kv, position).0);
            self.run_state(step, chunk, |position| read(&kv, position).0);
            self.kv = kv;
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
        let shape = &self.handshake.shape;
        if let Some(width) = shape.pooled_width() {
            // A vector is the token that would have come, over and over.
            let number =
                |sampled: Option<Sampled>| sampled.map_or(f32::NAN, |one| one.chosen.token as f32);
            result.pooled.extend(
                result
                    .sampled
                    .drain(..)
                    .flat_map(|one| vec![number(one); width]),
            );
        }
        let work = Work::of_step(step, shape);
        result.flops = work.flops(shape);
        result.experts =
            (shape.costs().experts).map_or(0, |experts| touched_experts(&step.tokens, experts));
        result.elapsed =
            Duration::from_micros(1000 * work.rows.max(8) + work.kv_reads + 100 * result.experts);
        Ok(())
    }
}
