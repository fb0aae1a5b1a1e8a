//! Checks a step before any kernel sees it: kernels index memory with its numbers unchecked.

use anyhow::{Context, Result, ensure};
use brim_step::{BLOCK_TOKENS, Handshake, MAX_TOP_LOGPROBS, Step};

pub fn validate(step: &Step, handshake: &Handshake) -> Result<()> {
    let Handshake {
        shape, capacity, ..
    } = handshake;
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
            chunk.tokens.start == next_row && !chunk.tokens.is_empty(),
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
        let alternatives = chunk.sampling.and_then(|s| s.logprobs).unwrap_or(0);
        ensure!(
            usize::from(alternatives) <= MAX_TOP_LOGPROBS,
            "a chunk asks for {alternatives} alternatives; the most is {MAX_TOP_LOGPROBS}"
        );
    }
    ensure!(next_row == rows, "a step's chunks don't cover its tokens");
    ensure!(
        samples <= capacity.step_sequences,
        "a step samples {samples} rows; the engine takes {}",
        capacity.step_sequences
    );
    Ok(())
}
