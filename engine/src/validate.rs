//! Checks a step before any kernel sees it: kernels index memory with its numbers unchecked.

use anyhow::{Context, Result, ensure};
use brim_step::{
    BLOCK_TOKENS, Capacity, Chunk, InvalidStep, MAX_ADJUSTMENTS, MAX_TOP_LOGPROBS, ModelShape,
    Sampling, Step, TokenId,
};

/// A step that a [`Validator`] has passed.
#[derive(Clone, Copy)]
pub struct ValidStep<'a>(&'a Step);

impl std::ops::Deref for ValidStep<'_> {
    type Target = Step;

    fn deref(&self) -> &Step {
        self.0
    }
}

pub struct Validator {
    shape: ModelShape,
    capacity: Capacity,
    /// For each block, the last step that wrote to it.
    written_in: Vec<u64>,
    steps: u64,
}

impl Validator {
    pub fn new(shape: ModelShape, capacity: Capacity) -> Self {
        Self {
            shape,
            capacity,
            written_in: vec![0; capacity.kv_blocks],
            steps: 0,
        }
    }

    pub fn check<'a>(&mut self, step: &'a Step) -> Result<ValidStep<'a>, InvalidStep> {
        check_bounds(step, &self.shape, &self.capacity)
            .and(check_rules(step, &self.shape, &self.capacity))
            .and_then(|()| self.check_writers(step))
            .map(|()| ValidStep(step))
            .map_err(|error| InvalidStep(error.to_string()))
    }

    /// Two rows with one slot would be a race between threads.
    fn check_writers(&mut self, step: &Step) -> Result<()> {
        self.steps += 1;
        for chunk in &step.chunks {
            let written = chunk.start / BLOCK_TOKENS
                ..(chunk.start + chunk.tokens.len()).div_ceil(BLOCK_TOKENS);
            for &block in &step.blocks[chunk.blocks.clone()][written] {
                let last = std::mem::replace(&mut self.written_in[block as usize], self.steps);
                ensure!(last != self.steps, "a step writes twice to block {block}");
            }
        }
        Ok(())
    }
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
