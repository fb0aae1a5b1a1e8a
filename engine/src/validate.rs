//! Checks a step before any kernel sees it: kernels index memory with its numbers unchecked.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use brim_step::{
    BLOCK_TOKENS, BlockId, Capacity, Chunk, InvalidStep, MAX_ADJUSTMENTS, MAX_TOP_LOGPROBS,
    ModelShape, Sampling, Save, Step, TokenId,
};

/// A step that a [`Validator`] has passed.
#[derive(Clone, Copy)]
pub struct ValidStep<'a>(&'a Step);

/// A sequence's blocks in one of the two pools.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    /// How many of the sequence's blocks come before these.
    pub first: usize,
    pub blocks: &'a [BlockId],
}

impl<'a> Table<'a> {
    /// Of these blocks of the sequence.
    pub fn part(self, blocks: Range<usize>) -> &'a [BlockId] {
        &self.blocks[blocks.start - self.first..blocks.end - self.first]
    }

    pub fn block_of(self, position: usize) -> BlockId {
        self.blocks[position / BLOCK_TOKENS - self.first]
    }
}

impl<'a> ValidStep<'a> {
    pub fn saves(self, chunk: &Chunk) -> &'a [Save] {
        self.0.saves.get(chunk.saves.clone()).unwrap_or_default()
    }

    /// For a layer with the model's window, or for one with none. It ends with the chunk.
    pub fn table(self, chunk: &Chunk, window: Option<usize>) -> Table<'a> {
        let first = window.map_or(0, |window| {
            (chunk.start + 1).saturating_sub(window) / BLOCK_TOKENS
        });
        let blocks = match window {
            Some(_) => &self.0.window_blocks[chunk.window_blocks.clone()],
            None => &self.0.blocks[chunk.blocks.clone()],
        };
        let end = (chunk.start + chunk.tokens.len()).div_ceil(BLOCK_TOKENS);
        Table {
            first,
            blocks: &blocks[..end - first],
        }
    }
}

impl std::ops::Deref for ValidStep<'_> {
    type Target = Step;

    fn deref(&self) -> &Step {
        self.0
    }
}

pub struct Validator {
    shape: ModelShape,
    capacity: Capacity,
    /// For each block of each pool, the last step that wrote to it.
    written_in: [Vec<u64>; 2],
    /// For each state, the last step and chunk that saved to it.
    saved_in: Vec<(u64, usize)>,
    steps: u64,
}

impl Validator {
    pub fn new(shape: ModelShape, capacity: Capacity) -> Self {
        Self {
            shape,
            capacity,
            written_in: [capacity.kv_blocks, capacity.window_blocks].map(|blocks| vec![0; blocks]),
            saved_in: vec![(0, 0); capacity.states],
            steps: 0,
        }
    }

    pub fn check<'a>(&mut self, step: &'a Step) -> Result<ValidStep<'a>, InvalidStep> {
        check_bounds(step, &self.shape, &self.capacity)
            .and(check_rules(step, &self.shape, &self.capacity))
            .and_then(|()| check_windows(step, &self.shape, &self.capacity))
            .and_then(|()| self.check_writers(ValidStep(step)))
            .and_then(|()| self.check_states(step))
            .map(|()| ValidStep(step))
            .map_err(|error| InvalidStep(error.to_string()))
    }

    /// Two rows with one slot would be a race between threads.
    fn check_writers(&mut self, step: ValidStep) -> Result<()> {
        self.steps += 1;
        let windows = [None].into_iter().chain(self.shape.window.map(Some));
        for (window, written_in) in windows.zip(&mut self.written_in) {
            for chunk in &step.chunks {
                let table = step.table(chunk, window);
                for &block in &table.blocks[chunk.start / BLOCK_TOKENS - table.first..] {
                    let last = std::mem::replace(&mut written_in[block as usize], self.steps);
                    ensure!(last != self.steps, "a step writes twice to block {block}");
                }
            }
        }
        Ok(())
    }

    fn check_states(&mut self, step: &Step) -> Result<()> {
        let pool = self.saved_in.len();
        if self.shape.costs().state_bytes == 0 {
            ensure!(
                step.saves.is_empty(),
                "a step saves a state, but the model has none"
            );
            return Ok(());
        }
        let outside = || format!("a step has a state outside the pool of {pool}");
        for (index, chunk) in step.chunks.iter().enumerate() {
            let (saves, mut rows) = (ValidStep(step).saves(chunk), 0);
            for save in saves {
                ensure!(
                    save.rows > std::mem::replace(&mut rows, save.rows),
                    "a chunk's saves are out of order"
                );
                let saved_in = self
                    .saved_in
                    .get_mut(save.state as usize)
                    .with_context(outside)?;
                let (last, _) = std::mem::replace(saved_in, (self.steps, index));
                ensure!(
                    last != self.steps,
                    "a step saves twice to state {}",
                    save.state
                );
            }
            ensure!(
                rows == chunk.tokens.len(),
                "a chunk must save its state after its last row"
            );
        }
        for (index, chunk) in step
            .chunks
            .iter()
            .enumerate()
            .filter(|(_, chunk)| chunk.start > 0)
        {
            let &(last, saver) = self
                .saved_in
                .get(chunk.state as usize)
                .with_context(outside)?;
            ensure!(
                last != self.steps || saver == index,
                "a step saves to state {}, which another chunk starts from",
                chunk.state
            );
        }
        Ok(())
    }
}

fn check_windows(step: &Step, shape: &ModelShape, capacity: &Capacity) -> Result<()> {
    for chunk in step.chunks.iter().filter(|_| shape.window.is_some()) {
        let table = step
            .window_blocks
            .get(chunk.window_blocks.clone())
            .unwrap_or_default();
        let end = (chunk.start + chunk.tokens.len()).div_ceil(BLOCK_TOKENS);
        let needed = end - shape.first_window_block(chunk.start);
        ensure!(
            table.len() >= needed,
            "a chunk has {} of the {needed} window blocks that it needs",
            table.len()
        );
        ensure!(
            table
                .iter()
                .all(|&block| (block as usize) < capacity.window_blocks),
            "a step has a window block outside the pool of {}",
            capacity.window_blocks
        );
    }
    Ok(())
}

fn check_sampling(sampling: &Sampling) -> Result<()> {
    let alternatives = sampling.logprobs.unwrap_or(0);
    ensure!(
        usize::from(alternatives) <= MAX_TOP_LOGPROBS,
        "a chunk asks for {alternatives} alternatives; the most is {MAX_TOP_LOGPROBS}"
    );
    ensure!(
        (0.0..1e6).contains(&sampling.temperature)
            && [sampling.top_p, sampling.min_p]
                .iter()
                .all(|share| (0.0..=1.0).contains(share)),
        "a chunk's temperature, top_p or min_p is out of range"
    );
    Ok(())
}

fn check_rules(step: &Step, shape: &ModelShape, capacity: &Capacity) -> Result<()> {
    let is_token = |token: TokenId| (token as usize) < shape.vocabulary;
    ensure!(
        step.adjustments.len() <= capacity.step_sequences * MAX_ADJUSTMENTS.min(shape.vocabulary)
            && step.masks.len() <= capacity.step_sequences * shape.mask_words(),
        "a step has more adjustments or masks than its sequences could"
    );
    ensure!(
        step.adjustments
            .iter()
            .all(|a| is_token(a.token) && (1e-3..=1e3).contains(&a.damping) && a.shift.abs() < 1e9),
        "a step has an adjustment that is out of range"
    );
    for Chunk { rules, .. } in &step.chunks {
        ensure!(
            rules.forced.is_none_or(is_token)
                && step.adjustments.get(rules.adjustments.clone()).is_some()
                && step
                    .masks
                    .get(rules.mask.clone())
                    .is_some_and(|mask| [0, shape.mask_words()].contains(&mask.len())),
            "a chunk's rules lie outside its step or the vocabulary"
        );
    }
    Ok(())
}

fn check_bounds(step: &Step, shape: &ModelShape, capacity: &Capacity) -> Result<()> {
    let (rows, sequences) = (step.tokens.len(), step.chunks.len());
    ensure!(
        (1..=capacity.step_tokens).contains(&rows) && sequences <= capacity.step_sequences,
        "a step has {rows} tokens in {sequences} sequences; the engine takes 1 to {} in up to {}",
        capacity.step_tokens,
        capacity.step_sequences
    );
    ensure!(
        step.tokens.iter().all(|&t| (t as usize) < shape.vocabulary),
        "a step has a token outside the vocabulary of {}",
        shape.vocabulary
    );
    ensure!(
        step.blocks
            .iter()
            .all(|&b| (b as usize) < capacity.kv_blocks),
        "a step has a block outside the pool of {}",
        capacity.kv_blocks
    );

    let longest = shape.context.min(capacity.kv_blocks * BLOCK_TOKENS);
    let (mut next_row, mut samples) = (0, 0_usize);
    for chunk in &step.chunks {
        ensure!(
            chunk.tokens.start == next_row && (next_row + 1..=rows).contains(&chunk.tokens.end),
            "a step's chunks don't follow one another"
        );
        ensure!(
            chunk.drafts < chunk.tokens.len(),
            "a chunk has nothing but drafts"
        );
        ensure!(
            chunk.start == 0 || !shape.needs_whole_prompts(),
            "a chunk starts at {}, but the model takes only whole prompts",
            chunk.start
        );
        next_row = chunk.tokens.end;
        samples += chunk.sampling.map_or(0, |_| 1 + chunk.drafts);
        let table = (step.blocks.get(chunk.blocks.clone()))
            .context("a chunk's block table lies outside its step")?;
        let end = chunk.start.saturating_add(chunk.tokens.len());
        let room = longest.min(table.len() * BLOCK_TOKENS);
        ensure!(end <= room, "a chunk ends at {end} but has room for {room}");
        chunk.sampling.iter().try_for_each(check_sampling)?;
    }
    ensure!(next_row == rows, "a step's chunks don't cover its tokens");
    ensure!(
        samples <= capacity.step_sequences,
        "a step samples {samples} rows; the engine takes {}",
        capacity.step_sequences
    );
    Ok(())
}
